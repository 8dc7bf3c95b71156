"""The handler for CPU kernels: it shares a kernel's tasks among XLA's own threads.

numba's thread pool aborts when two threads enter it, and would compete with XLA's for cores.
Here the calling thread works too, so a call ends even if no helper ever starts.
"""

import time
from functools import cache
from typing import Any

import numpy as np
from numba import types

from scfast_kernels.ffi import abi
from scfast_kernels.ffi.frame import KERNELS, PROCEED, admit, ask, kernel_in, plan_of, slots
from scfast_kernels.ffi.native import call, define_symbol, fetch_add, record, symbol, words
from scfast_kernels.jit import callback, loop

# A job is these words on the heap, then a claim on each task. A helper may start after the call
# has returned, so whoever leaves last frees it.
_ARRIVED, _DONE, _USERS, _WORKERS, _TASKS, _KERNEL, _FRAME, _JOB_WORDS = range(8)

_NANOSECONDS = np.zeros_like(KERNELS)  # by slot, for profiles
define_symbol("scfast_nanoseconds", _NANOSECONDS.ctypes.data)
_MONOTONIC = time.CLOCK_MONOTONIC


def kernel_seconds() -> dict[str, float]:
    """The wall-clock time that this process has spent in each CPU kernel."""
    return {name: float(_NANOSECONDS[slot]) / 1e9 for name, slot in slots().items()}


@loop
def _now() -> Any:
    clock = np.zeros(2, np.int64)
    call(symbol("clock_gettime"), (_MONOTONIC, clock.ctypes.data))
    return clock[0] * 1_000_000_000 + clock[1]


@loop
def _work(job: int, worker: int) -> None:
    """Each worker starts on its own share, which is still in its cache from the last kernel."""
    fields = words(job, _JOB_WORDS)
    tasks, workers = fields[_TASKS], fields[_WORKERS]
    home, end = tasks * worker // workers, tasks * (worker + 1) // workers
    for i in range(tasks):  # then it takes over the others', from their far ends
        task = home + i if home + i < end else (end - 1 - i) % tasks
        if fetch_add(job + 8 * (_JOB_WORDS + task), 1) == 0:
            call(fields[_KERNEL], (fields[_FRAME], task, tasks))
            fetch_add(job + 8 * _DONE, 1)


@loop
def _leave(job: int) -> None:
    if fetch_add(job + 8 * _USERS, -1) == 1:
        call(symbol("free"), (job,))


def _help(job: int) -> None:
    _work(job, 1 + fetch_add(job + 8 * _ARRIVED, 1))
    _leave(job)


@loop
def _call_helpers(frame: Any, job: int, tasks: int) -> None:
    api = record(frame.api, abi.API)
    threads = np.ones(1, np.int64)
    question = np.zeros(1, abi.NUM_THREADS)
    question[0].struct_size = question.itemsize
    question[0].ctx = frame.ctx
    question[0].num_threads = threads.ctypes.data
    ask(api.XLA_FFI_ThreadPool_NumThreads, question)  # with no pool, the answer stays 1
    request = np.zeros(1, abi.SCHEDULE)
    request[0].struct_size = request.itemsize
    request[0].ctx = frame.ctx
    request[0].task = symbol("scfast_help")
    request[0].data = job
    workers = words(job, _JOB_WORDS)[_WORKERS] = max(min(threads[0], tasks), 1)
    for _ in range(workers - 1):
        fetch_add(job + 8 * _USERS, 1)
        if ask(api.XLA_FFI_ThreadPool_Schedule, request):
            _leave(job)


def _handle(address: int) -> Any:
    frame = record(address, abi.CALL_FRAME)
    answer = admit(frame, 0)
    if answer != PROCEED:
        return answer
    plan = plan_of(frame)
    tasks, start = plan[1], _now()
    job = call(symbol("calloc"), (_JOB_WORDS + tasks, 8))
    fields = words(job, _JOB_WORDS)
    fields[_USERS], fields[_WORKERS], fields[_TASKS] = 1, 1, tasks
    fields[_KERNEL], fields[_FRAME] = kernel_in(plan[0]), address
    if tasks > 1:
        _call_helpers(frame, job, tasks)
    _work(job, 0)
    while fetch_add(job + 8 * _DONE, 0) < tasks:
        call(symbol("sched_yield"), ())
    _leave(job)
    fetch_add(symbol("scfast_nanoseconds") + 8 * plan[0], _now() - start)
    return 0


@cache
def _callbacks() -> tuple[Any, Any]:
    helper = callback(types.void(types.int64), _help)
    define_symbol("scfast_help", helper.address)
    return helper, callback(types.int64(types.int64), _handle)


def handler() -> int:
    """The address of the XLA handler that serves every CPU kernel."""
    return int(_callbacks()[1].address)
