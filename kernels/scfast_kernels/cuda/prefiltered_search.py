"""Exact nearest neighbours, with a float16 product on tensor cores that rejects most candidates.

Points are centred, scaled and rounded to float16. With r(x) the rounded x, a candidate c of a
query q whose k-th squared distance so far is L is rejected only if

    (1 - _NORM_MARGIN) (|r(q)|^2 + |r(c)|^2) - 2 r(q).r(c) > _LIMIT_FACTOR L + _ABSOLUTE_MARGIN.

That implies |q - c|^2 > L. Rounding moves a point by at most 2^-11 of its norm plus 2^-11, so by
Young's inequality with t = 2^-7, |r(q) - r(c)|^2 <= (1 + t) |q - c|^2 + 9.3e-5 (|q|^2 + |c|^2) +
4e-4. The float32 sums add at most 2.2e-5 of the squared norms and of L. Every other candidate gets
its float32 distance, so the result is that of `cuda.distances.search`.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from scfast_kernels.cuda import driver, spreading
from scfast_kernels.cuda.cooperative import FULL_MASK
from scfast_kernels.cuda.distances import compute_square, insert_key, is_region_reachable
from scfast_kernels.cuda.intrinsics import WARP_SIZE
from scfast_kernels.cuda.tensor_cores import (
    append_sign_bit,
    copy_async,
    multiply_accumulate,
    wait_for_copies,
)
from scfast_kernels.cuda.tiles import load_four
from scfast_kernels.cuda.toolkit import cuda, device_function
from scfast_kernels.elementary import HALF, ONE, ZERO
from scfast_kernels.jit import Array, Float, Int, inlined
from scfast_kernels.launch import Kernel, Span
from scfast_kernels.portable.blocks import (
    BLOCK,
    FARTHEST,
    Blocks,
    Regions,
    key_square,
    make_key,
    write_neighbours,
)
from scfast_kernels.portable.integers import fetch_add

_MAX_DIMENSIONS = 64
_MIN_CAPABILITY = (8, 0)
_NORM_MARGIN = np.float32(1.5e-4)
_LIMIT_FACTOR = np.float32(1.01)
_ABSOLUTE_MARGIN = np.float32(1e-3)
_SCALED_MAGNITUDE = np.float32(2**14)  # so that a centred value is at most 2^15
_MIN_MAGNITUDE = np.float32(1e-6)
_MIN_THRESHOLD = np.float32(-1e20)  # every point passes
_MAX_THRESHOLD = np.float32(1e30)  # no point passes

# A block's record has two planes of 16 words for each point, and then the points' norm terms.
_PLANE_WORDS = 16 * BLOCK
_NORMS_START = 2 * _PLANE_WORDS
_RECORD_WORDS = _NORMS_START + BLOCK
_BUFFER_WORDS = 2 * _RECORD_WORDS
_QUERY_BLOCKS = 4  # that share each record in shared memory
_THREADS = _QUERY_BLOCKS * BLOCK
_LAUNCH_BOUNDS = _THREADS, 2  # one block multiplies while the other computes exact distances
_MAX_PENDING = 8  # candidates of a query, whose distances the warp computes together


class _Quantizer(NamedTuple):
    origin: Array  # (dimensions,) float32, within the points' bounding box
    magnitude: Array  # (1,) float32: the largest absolute value of the points and queries


@inlined
def _get_scale(quantizer: _Quantizer) -> Float:
    return _SCALED_MAGNITUDE / max(quantizer.magnitude[0], _MIN_MAGNITUDE)


@inlined
def _round_to_half(value: Float) -> tuple[Int, Float]:
    """The float16 bits and the magnitude that they stand for. Subnormal values become 0."""
    bits = np.int64(np.float32(value).view(np.int32))
    magnitude = (bits & 0x7FFFFFFF) + 0x1000 >> 13
    if magnitude < 113 << 10:
        return np.int64(0), ZERO
    half_bits = bits >> 16 & 0x8000 | magnitude - (112 << 10)
    return half_bits, np.int32(magnitude << 13).view(np.float32)


@inlined
def _get_norm_index(column: Int) -> Int:
    """The four norm terms that a lane needs for 16 columns are adjacent."""
    return _NORMS_START + (column & 0x31 | (column & 6) << 1 | (column & 8) >> 2)


@Kernel
def _pack_records(span: Span, blocks: Blocks, quantizer: _Quantizer, records: Array) -> None:
    scale = _get_scale(quantizer)
    for item in range(*span):
        block = item // BLOCK
        column = item % BLOCK
        is_point = blocks.ids[block, column] >= 0
        norm = ZERO
        for word_index in range(_MAX_DIMENSIONS // 2):
            word = 0
            for axis in range(2 * word_index, min(2 * word_index + 2, len(quantizer.origin))):
                value = (blocks.points[block, axis, column] - quantizer.origin[axis]) * scale
                bits, magnitude = _round_to_half(value if is_point else ZERO)
                word |= bits << 16 * (axis % 2)
                norm += magnitude * magnitude
            index = word_index // 16 * _PLANE_WORDS + 16 * column + word_index % 16
            records[block * _RECORD_WORDS + index] = word
        term = -HALF * (ONE - _NORM_MARGIN) * norm if is_point else -_MAX_THRESHOLD
        records[block * _RECORD_WORDS + _get_norm_index(column)] = np.float32(term).view(np.uint32)


def _pack_blocks(blocks: Blocks, quantizer: _Quantizer) -> Array:
    records = sys.modules["cupy"].empty(len(blocks.ids) * _RECORD_WORDS, np.uint32)
    _pack_records(blocks.ids.size, blocks, quantizer, records)
    return records.view(np.float32)


@device_function
def _get_bits(value: Float) -> Int:
    return np.float32(value).view(np.uint32)


@device_function
def _load_words(records: Array, start: Int) -> tuple[Int, ...]:
    """The 8 words of one point that a lane multiplies. A product ignores the order of axes."""
    a, b, c, d = load_four(records, start)
    e, f, g, h = load_four(records, start + _PLANE_WORDS)
    first = _get_bits(a), _get_bits(b), _get_bits(c), _get_bits(d)
    return first + (_get_bits(e), _get_bits(f), _get_bits(g), _get_bits(h))  # noqa: RUF005


@device_function
def _test_tile(queries: Any, thresholds: Any, words: Any, norms: Any, masks: Any) -> Any:
    """For 2 queries and 2 candidates in each lane, append a bit to `masks`: 1 for rejected."""
    a, b = queries
    sums = (
        norms[0] - thresholds[0],
        norms[1] - thresholds[0],
        norms[0] - thresholds[1],
        norms[1] - thresholds[1],
    )
    sums = multiply_accumulate((a[0], b[0], a[1], b[1], words[0], words[1]), sums)
    sums = multiply_accumulate((a[2], b[2], a[3], b[3], words[2], words[3]), sums)
    sums = multiply_accumulate((a[4], b[4], a[5], b[5], words[4], words[5]), sums)
    sums = multiply_accumulate((a[6], b[6], a[7], b[7], words[6], words[7]), sums)
    return (
        append_sign_bit(append_sign_bit(masks[0], _get_bits(sums[0])), _get_bits(sums[1])),
        append_sign_bit(append_sign_bit(masks[1], _get_bits(sums[2])), _get_bits(sums[3])),
    )


@device_function
def _filter_record(buffer: Array, start: Int, queries: Any, thresholds: Any, lane: Int) -> Int:
    """The mask of the record's points that pass for this thread's query. See `_get_column`.

    Each four lanes hold the words and thresholds of their four queries.
    """
    first_masks = second_masks = np.uint32(0), np.uint32(0)
    for column in (0, 16, 32, 48):
        norms = load_four(buffer, start + _NORMS_START + column + 4 * (lane & 3))
        words = _load_words(buffer, start + 16 * column + 4 * lane)
        first_masks = _test_tile(queries[:2], thresholds[:2], words, norms[:2], first_masks)
        second_masks = _test_tile(queries[2:], thresholds[2:], words, norms[:2], second_masks)
        words = _load_words(buffer, start + 16 * (column + 8) + 4 * lane)
        first_masks = _test_tile(queries[:2], thresholds[:2], words, norms[2:], first_masks)
        second_masks = _test_tile(queries[2:], thresholds[2:], words, norms[2:], second_masks)
    first = np.int32(np.int64(first_masks[0]) | np.int64(first_masks[1]) << 16)
    second = np.int32(np.int64(second_masks[0]) | np.int64(second_masks[1]) << 16)
    passed = 0
    if cuda.any_sync(FULL_MASK, np.int32(first & second) != -1):
        for source in range(4):
            from_first = cuda.shfl_sync(FULL_MASK, first, lane & ~3 | source)
            from_second = cuda.shfl_sync(FULL_MASK, second, lane & ~3 | source)
            rejected = np.int64(from_second if lane & 2 else from_first) >> 16 * (lane & 1)
            passed |= (~rejected & 0xFFFF) << 16 * source
    return passed


@device_function
def _get_column(bit: Int) -> Int:
    """A mask has 16 bits from each of four lanes, and the first column of a lane is highest."""
    index = 15 - (bit & 15)
    return (index >> 1) * 8 + (bit >> 4) * 2 + (index & 1)


@device_function
def _share_thresholds(norm_term: Float, limit: Float, scale: Float, is_active: bool) -> Any:
    threshold = -norm_term - HALF * (_LIMIT_FACTOR * limit * scale * scale + _ABSOLUTE_MARGIN)
    threshold = max(threshold, _MIN_THRESHOLD) if is_active else _MAX_THRESHOLD
    first_lane = cuda.threadIdx.x & (WARP_SIZE - 4)
    return (
        cuda.shfl_sync(FULL_MASK, threshold, first_lane),
        cuda.shfl_sync(FULL_MASK, threshold, first_lane + 1),
        cuda.shfl_sync(FULL_MASK, threshold, first_lane + 2),
        cuda.shfl_sync(FULL_MASK, threshold, first_lane + 3),
    )


@device_function
def _start_copy(buffer: Array, records: Array, block: Int) -> None:
    """Consecutive blocks alternate between the two halves of `buffer`."""
    for first in range(0, _RECORD_WORDS, 4 * _THREADS):
        index = first + 4 * cuda.threadIdx.x
        if index < _RECORD_WORDS:
            destination = (block & 1) * _RECORD_WORDS + index
            copy_async(buffer, destination, records, block * _RECORD_WORDS + index)


def _search_prefiltered(
    points: Array,
    queries: Blocks,
    data: Blocks,
    regions: Regions,
    stretch: Float,
    quantizer: _Quantizer,
    records: tuple[Array, Array],
    results: tuple[Array, Array, Array],
    all_keys: Array,
) -> None:
    """A thread has one query, and a CUDA block has up to _QUERY_BLOCKS blocks of one region."""
    buffer = cuda.shared.array(_BUFFER_WORDS, np.float32, alignment=16)
    pending = cuda.shared.array((_MAX_PENDING, _THREADS), np.uint32)
    query_records, data_records = records
    indices, squares, work = results
    home = queries.groups[cuda.blockIdx.x]
    if (cuda.blockIdx.x - queries.first[home]) % _QUERY_BLOCKS:
        return
    thread = np.int64(cuda.threadIdx.x)
    lane = thread & (WARP_SIZE - 1)
    column = thread & (BLOCK - 1)
    block = min(cuda.blockIdx.x + thread // BLOCK, queries.first[home + 1] - 1)
    is_query = block == cuda.blockIdx.x + thread // BLOCK and queries.ids[block, column] >= 0
    query = queries.points[block, :, column]
    keys = all_keys[block, :, column]
    for index in range(len(keys) if is_query else 0):
        keys[index] = FARTHEST
    start = block * _RECORD_WORDS + 16 * (column & ~3) + 4 * (lane & 3)
    query_words = (
        _load_words(query_records, start),
        _load_words(query_records, start + 16),
        _load_words(query_records, start + 32),
        _load_words(query_records, start + 48),
    )
    norm_term = query_records[block * _RECORD_WORDS + _get_norm_index(column)]
    scale = _get_scale(quantizer)
    home_square = compute_square(query, regions.centres[home])
    limit = np.float32(np.inf)
    scanned_count = 0
    for rank in range(len(regions.radii)):
        is_active = is_query and is_region_reachable(
            query, regions, home, rank, home_square, limit, stretch
        )
        first = data.first[regions.others[home, rank]]
        stop = data.first[regions.others[home, rank] + 1]
        if not cuda.syncthreads_or(np.int32(is_active)) or first == stop:
            continue
        scanned_count += stop - first if is_active else 0
        is_warp_active = cuda.any_sync(FULL_MASK, is_active)
        thresholds = _share_thresholds(norm_term, limit, scale, is_active)
        pending_count = 0
        _start_copy(buffer, data_records, first)
        for candidates in range(first, stop):
            wait_for_copies()
            cuda.syncthreads()
            is_last = candidates + 1 == stop
            if not is_last:
                _start_copy(buffer, data_records, candidates + 1)
            if not is_warp_active:
                continue
            start = (candidates & 1) * _RECORD_WORDS
            passed = _filter_record(buffer, start, query_words, thresholds, lane)
            if passed and limit == ZERO and make_key(ZERO, data.ids[candidates, 0]) > keys[0]:
                passed = 0  # a block is in order of index, so none of its duplicates can win
            while True:
                while passed and pending_count < _MAX_PENDING:
                    bit = np.int64(cuda.ffs(passed)) - 1
                    pending[pending_count, thread] = candidates * BLOCK + _get_column(bit)
                    pending_count += 1
                    passed ^= 1 << bit
                if not cuda.any_sync(FULL_MASK, passed != 0 or (is_last and pending_count > 0)):
                    break
                for index in range(pending_count):
                    position = pending[index, thread]
                    row = data.ids[position // BLOCK, position % BLOCK]
                    square = compute_square(query, points[row])
                    if square <= limit:
                        insert_key(keys, len(keys), make_key(square, row))
                        limit = key_square(keys[0])
                pending_count = 0
                thresholds = _share_thresholds(norm_term, limit, scale, is_active)
    if is_query:
        fetch_add(work, block, scanned_count)
        write_neighbours(keys, len(keys) - 1, queries.ids[block, column], indices, squares)


def is_supported(dimension_count: int) -> bool:
    return dimension_count <= _MAX_DIMENSIONS and driver.capability() >= _MIN_CAPABILITY


def find_neighbors(
    query_points: Array,
    queries: Blocks,
    points: Array,
    data: Blocks,
    regions: Regions,
    stretch: float,
    results: tuple[Array, Array, Array],
) -> None:
    """`queries` and `data` are the blocks of `query_points` and `points`."""
    cupy = sys.modules["cupy"]
    magnitude = abs(points).max()
    if queries is not data:
        magnitude = cupy.maximum(magnitude, abs(query_points).max())
    origin = cupy.sort(regions.centres.T)[:, len(regions.centres) // 2].copy()
    quantizer = _Quantizer(origin, magnitude.reshape(1))
    data_records = _pack_blocks(data, quantizer)
    query_records = data_records if queries is data else _pack_blocks(queries, quantizer)
    keys = cupy.empty((len(queries.ids), results[0].shape[1], BLOCK), np.int64)
    records = query_records, data_records
    arguments = points, queries, data, regions, np.float32(stretch), quantizer, records
    spreading.launch_grid(
        _search_prefiltered, len(queries.ids), _LAUNCH_BOUNDS, (*arguments, results, keys)
    )
