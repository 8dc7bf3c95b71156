// The runtime of cuda_emulator.py: every CUDA thread is a coroutine of one CPU thread.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { WARP_SIZE = 32, MAX_BLOCK_SIZE = 1024, MAX_BLOCKS = 4, STACK_BYTES = 1 << 16 };
enum { MAX_SHARED_BYTES = 48 << 10, MAX_COPIES = 8 };

typedef struct { int arrived, generation; } Barrier;

typedef struct {
  void *context[5];
  int is_created, is_finished, exchange_count, vote_count, copy_count;
  Barrier *awaited;
  int awaited_generation;
  struct { void *destination; const void *source; } copies[MAX_COPIES];
} Thread;

typedef struct {
  Thread threads[MAX_BLOCK_SIZE];
  Barrier barrier, warp_barriers[MAX_BLOCK_SIZE / WARP_SIZE];
  uint32_t exchanged[2][MAX_BLOCK_SIZE][6];
  int votes[3], index, running_count;
  char shared[MAX_SHARED_BYTES];
} Block;

static Block blocks[MAX_BLOCKS], *block;
static Thread *thread;
static void *scheduler[5];
static int block_count, block_size, is_sleeping;
static void (*kernel)(void **);
static void **parameters;

static void fail(const char *message) {
  fprintf(stderr, "CUDA emulator: %s\n", message);
  abort();
}

int emulate_tid_x(void) { return thread - block->threads; }
int emulate_ntid_x(void) { return block_size; }
int emulate_ctaid_x(void) { return block->index; }
int emulate_nctaid_x(void) { return block_count; }

static __attribute__((noinline)) void jump_to(void **context) { __builtin_longjmp(context, 1); }

static __attribute__((noinline)) void suspend(void) {
  if (!__builtin_setjmp(thread->context)) jump_to(scheduler);
}

static void wait_at(Barrier *barrier, int size) {
  thread->awaited = barrier;
  thread->awaited_generation = barrier->generation;
  if (++barrier->arrived == size) *barrier = (Barrier){0, barrier->generation + 1};
  suspend();
}

void emulate_barrier0(void) { wait_at(&block->barrier, block_size); }
void emulate_membar_gl(void) {}
float fast_fdividef(float numerator, float denominator) { return numerator / denominator; }

void emulate_bar_warp_sync(int mask) {
  if (mask != -1) fail("a warp instruction has a partial mask");
  wait_at(&block->warp_barriers[emulate_tid_x() / WARP_SIZE], WARP_SIZE);
}

int emulate_barrier0_or(int predicate) {
  int index = thread->vote_count++ % 3;
  block->votes[index] |= predicate != 0;
  block->votes[(index + 1) % 3] = 0;
  emulate_barrier0();
  return block->votes[index];
}

void emulate_nanosleep(int duration) {
  is_sleeping = 1;
  suspend();
}

// Returns the words of every lane of the warp.
static uint32_t (*exchange(int mask, const uint32_t *words, int word_count))[6] {
  int index = emulate_tid_x();
  uint32_t (*buffer)[6] = block->exchanged[thread->exchange_count++ % 2];
  memcpy(buffer[index], words, 4 * word_count);
  emulate_bar_warp_sync(mask);
  return buffer + index / WARP_SIZE * WARP_SIZE;
}

uint32_t emulate_shuffle(int mask, int mode, uint32_t value, int operand) {
  if (mode != 0 && mode != 3) fail("only the idx and bfly shuffles are emulated");
  int source = mode ? emulate_tid_x() ^ operand : operand;
  return exchange(mask, &value, 1)[source % WARP_SIZE][0];
}

uint32_t emulate_ballot(int mask, uint32_t predicate) {
  uint32_t (*lanes)[6] = exchange(mask, &predicate, 1);
  uint32_t ballot = 0;
  for (int lane = 0; lane < WARP_SIZE; lane++) ballot |= lanes[lane][0] << lane;
  return ballot;
}

static float get_half(uint32_t word, int index) {
  uint32_t bits = word >> 16 * (index % 2);
  uint32_t widened = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
  float value;
  memcpy(&value, &widened, 4);
  return value * 0x1p112f;
}

// mma.m16n8k16, by the fragment layouts of the PTX manual. Like the hardware, it truncates sums.
void emulate_product(const uint32_t *words, float *sums) {
  uint32_t (*lanes)[6] = exchange(-1, words, 6);
  int lane = emulate_tid_x() % WARP_SIZE;
  for (int i = 0; i < 4; i++) {
    int row = lane / 4 + 8 * (i / 2), column = 2 * (lane % 4) + i % 2;
    double sum = sums[i];
    for (int k = 0; k < 16; k++)
      sum += get_half(lanes[4 * (row % 8) + k % 8 / 2][row / 8 + 2 * (k / 8)], k) *
             get_half(lanes[4 * column + k % 8 / 2][4 + k / 8], k);
    uint64_t bits;
    memcpy(&bits, &sum, 8);
    bits &= ~0ull << 29;
    memcpy(&sum, &bits, 8);
    sums[i] = sum;
  }
}

// The destination is invalid until the wait, as it may be on a GPU.
void emulate_copy(void *destination, const void *source) {
  if (((uintptr_t)destination | (uintptr_t)source) % 16) fail("a copy is misaligned");
  if (thread->copy_count == MAX_COPIES) fail("too many copies are pending");
  memset(destination, 0xFF, 16);
  thread->copies[thread->copy_count].destination = destination;
  thread->copies[thread->copy_count++].source = source;
}

void emulate_wait_for_copies(void) {
  while (thread->copy_count--)
    memcpy(thread->copies[thread->copy_count].destination,
           thread->copies[thread->copy_count].source, 16);
  thread->copy_count = 0;
}

static void run_thread(void) {
  for (;;) {
    kernel(parameters);
    thread->is_finished = 1;
    block->running_count--;
    suspend();
  }
}

static __attribute__((noinline)) void resume(void) {
  if (__builtin_setjmp(scheduler)) return;
  if (thread->is_created) jump_to(thread->context);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp =
      mmap(0, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = STACK_BYTES - emulate_tid_x() % 32 * 384;  // avoids cache conflicts
  makecontext(&context, run_thread, 0);
  thread->is_created = 1;
  setcontext(&context);
}

// Runs one warp as far as it can go, so that a missing barrier between warps changes results.
static int run_warp(int first) {
  int has_run = 0;
  for (int has_progressed = 1; has_progressed && !is_sleeping; has_run |= has_progressed) {
    has_progressed = 0;
    for (int lane = WARP_SIZE - 1; lane >= 0; lane--) {
      thread = &block->threads[first + lane];
      if (thread->is_finished) continue;
      if (thread->awaited && thread->awaited->generation == thread->awaited_generation) continue;
      thread->awaited = 0;
      resume();
      has_progressed = 1;
    }
  }
  return has_run;
}

// Runs the block until it ends or waits for another block.
static void run_block(char *shared, long shared_bytes) {
  memcpy(shared, block->shared, shared_bytes);
  for (is_sleeping = 0; block->running_count && !is_sleeping;) {
    int has_progressed = 0;
    for (int first = block_size - WARP_SIZE; first >= 0; first -= WARP_SIZE)
      has_progressed |= run_warp(first);
    if (!has_progressed) fail("deadlock: some threads do not reach a barrier");
  }
  memcpy(block->shared, shared, shared_bytes);
}

void launch(void *function, int grid_size, int thread_count, int is_cooperative, void *arguments,
            char *shared, long shared_bytes) {
  kernel = function, parameters = arguments, block_count = grid_size, block_size = thread_count;
  int resident_count = is_cooperative ? grid_size : 1;
  if (resident_count > MAX_BLOCKS || shared_bytes > MAX_SHARED_BYTES) fail("the launch is too large");
  for (int first = grid_size - resident_count; first >= 0; first -= resident_count) {
    for (block = blocks; block < blocks + resident_count; block++) {
      block->index = first + (block - blocks);
      block->running_count = block_size;
      memset(block->votes, 0, sizeof block->votes);
      memset(block->shared, 0xFF, shared_bytes);
      for (thread = block->threads; thread < block->threads + block_size; thread++)
        thread->is_finished = thread->exchange_count = thread->vote_count = 0;
    }
    for (int running_count = 1; running_count;) {
      running_count = 0;
      for (block = blocks + resident_count - 1; block >= blocks; block--) {
        run_block(shared, shared_bytes);
        running_count += block->running_count;
      }
    }
  }
}
