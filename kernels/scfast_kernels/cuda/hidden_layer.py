"""A hidden layer in training, after its wide matrix product: one launch in each direction.

    x = addend + first_input @ first_kernel + second_input @ second_kernel
    output = dropout(leaky_relu(batch_norm(x)))

The two inputs are narrow, such as a latent sample and one-hot covariates, and each of the three
terms is optional. Activations are stored transposed, as (units, cells). A block then takes one
unit, reads its cells once and contiguously, and keeps them in registers. Any features are copied
to rows after the units, so that the next product takes both with no launch for a concatenation.
"""

import math
from functools import cache

import numpy as np
from numba import types

from scfast_kernels.cpu.activation import EPSILON
from scfast_kernels.cuda.intrinsics import WARP_SIZE, bits_to_float
from scfast_kernels.cuda.kernel import CudaKernel, cuda_kernel
from scfast_kernels.cuda.reduction import (
    MAX_WARP_COUNT,
    SCRATCH_SIZE,
    reduce_block,
    reduce_warp,
    sum_pair_over_block,
)
from scfast_kernels.cuda.toolkit import cuda, device_function
from scfast_kernels.elementary import ONE, ZERO
from scfast_kernels.hashing import hash_key
from scfast_kernels.jit import INDEX, MATRIX, VECTOR, Array, Float, Int, scalar

MAX_INPUT_WIDTH = 64  # of a narrow input
_MIN_WARP_COUNT = 8
_MIN_SLOT_COUNT = 4
_GROUP_SIZE = 4  # columns of a narrow input whose loads and reductions overlap
_COMMON_OPERANDS = VECTOR, VECTOR, INDEX, INDEX  # scale, shift, dropout keys, dropout salts


def choose_launch_shape(cell_count: int) -> tuple[int, int]:
    """The warps of a block, and the cells of a thread. Both are powers of two."""
    warp_count = _MIN_WARP_COUNT
    slot_count = _MIN_SLOT_COUNT
    while warp_count * WARP_SIZE * slot_count < cell_count:
        if warp_count < MAX_WARP_COUNT:
            warp_count *= 2
        else:
            slot_count *= 2
    return warp_count, slot_count


@scalar
def _get_dropout_factor(key: Int, salt: Int, threshold: Int, keep_factor: Float) -> Float:
    return keep_factor if hash_key(key, salt) >= np.uint32(threshold) else ZERO


@scalar
def _compute_inverse_std(variance: Float) -> Float:
    return ONE / np.float32(math.sqrt(variance + EPSILON))


@cache
def build_hidden_layer(warp_count: int, slot_count: int) -> tuple[CudaKernel, CudaKernel]:
    """The forward and backward kernels for a shape from `choose_launch_shape`."""
    thread_count = warp_count * WARP_SIZE
    partial_count = MAX_INPUT_WIDTH * warp_count
    options = {"threads": thread_count, "variant": (warp_count, slot_count)}

    @device_function
    def load_row(target: Array, matrix: Array, row: Int, cell_count: Int) -> None:
        """This thread's cells of one row, and 0 for those past the end."""
        for slot in range(slot_count):
            cell = cuda.threadIdx.x + slot * thread_count
            target[slot] = matrix[row * cell_count + cell] if cell < cell_count else ZERO

    @device_function
    def store_row(source: Array, matrix: Array, cell_count: Int) -> None:
        for slot in range(slot_count):
            cell = cuda.threadIdx.x + slot * thread_count
            if cell < cell_count:
                matrix[cuda.blockIdx.x * cell_count + cell] = source[slot]

    @device_function
    def add_product(x: Array, inputs: Array, kernel: Array, width: Int, cell_count: Int) -> None:
        for column in range(width):
            weight = kernel[column * cuda.gridDim.x + cuda.blockIdx.x]
            for slot in range(slot_count):
                cell = cuda.threadIdx.x + slot * thread_count
                value = inputs[column * cell_count + cell] if cell < cell_count else ZERO
                x[slot] += value * weight

    @device_function
    def apply_dropout(
        x: Array, keys: Array, salts: Array, threshold: Int, keep_bits: Int, cell_count: Int
    ) -> None:
        if threshold > 0:
            salt = salts[cuda.blockIdx.x]
            for slot in range(slot_count):
                key = keys[min(cuda.threadIdx.x + slot * thread_count, cell_count - 1)]
                x[slot] *= _get_dropout_factor(key, salt, threshold, bits_to_float(keep_bits))

    @device_function
    def write_kernel_gradient(
        partials: Array, grad_x: Array, inputs: Array, target: Array, width: Int, cell_count: Int
    ) -> None:
        """target[column, unit] = sum over cells of inputs[column, cell] * grad_x[cell]."""
        sums = cuda.local.array(_GROUP_SIZE, types.float32)
        thread = cuda.threadIdx.x
        for first_column in range(0, width, _GROUP_SIZE):
            for step in range(_GROUP_SIZE):
                offset = min(first_column + step, width - 1) * cell_count
                sums[step] = ZERO
                for slot in range(slot_count):
                    cell = thread + slot * thread_count
                    value = inputs[offset + cell] if cell < cell_count else ZERO
                    sums[step] += value * grad_x[slot]
            for step in range(_GROUP_SIZE):
                sums[step] = reduce_warp(sums[step], False)
            if thread % WARP_SIZE == 0:
                for step in range(_GROUP_SIZE):
                    index = thread // WARP_SIZE * MAX_INPUT_WIDTH + first_column + step
                    partials[index] = sums[step]
        cuda.syncthreads()
        for column in range(thread, width, thread_count):
            total = ZERO
            for warp in range(warp_count):
                total += partials[warp * MAX_INPUT_WIDTH + column]
            target[column * cuda.gridDim.x + cuda.blockIdx.x] = total

    @cuda_kernel(*[MATRIX] * 6, *_COMMON_OPERANDS, MATRIX, MATRIX, VECTOR, VECTOR, **options)  # type: ignore[arg-type]
    def hidden_layer(
        addend: Array,  # (units, cells)
        first_input: Array,  # (first_width, cells)
        first_kernel: Array,  # (first_width, units)
        second_input: Array,
        second_kernel: Array,
        features: Array,  # (feature_count, cells)
        scale: Array,
        shift: Array,
        keys: Array,
        salts: Array,
        output: Array,  # (units + feature_count, cells)
        preactivation: Array,  # x; written only if first_width > 0, as otherwise it is `addend`
        means: Array,
        variances: Array,
        cell_count: int,
        first_width: int,
        second_width: int,
        slope_bits: int,
        dropout_threshold: int,
        keep_bits: int,
        has_addend: int,
        feature_count: int,
    ) -> None:
        first_scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
        second_scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
        x = cuda.local.array(slot_count, types.float32)
        unit = cuda.blockIdx.x
        gamma = scale[unit]
        beta = shift[unit]
        load_row(x, addend, unit, cell_count if has_addend else 0)
        if first_width > 0:
            add_product(x, first_input, first_kernel, first_width, cell_count)
            add_product(x, second_input, second_kernel, second_width, cell_count)
            store_row(x, preactivation, cell_count)

        per_cell = ONE / np.float32(cell_count)
        total = ZERO
        for slot in range(slot_count):
            total += x[slot]
        mean = reduce_block(first_scratch, total, False, warp_count) * per_cell
        total = ZERO
        for slot in range(slot_count):
            is_valid = cuda.threadIdx.x + slot * thread_count < cell_count
            x[slot] = x[slot] - mean if is_valid else ZERO
            total += x[slot] * x[slot]
        variance = reduce_block(second_scratch, total, False, warp_count) * per_cell

        factor = gamma * _compute_inverse_std(variance)
        for slot in range(slot_count):
            value = x[slot] * factor + beta
            x[slot] = value if value > ZERO else value * bits_to_float(slope_bits)
        apply_dropout(x, keys, salts, dropout_threshold, keep_bits, cell_count)
        store_row(x, output, cell_count)
        if cuda.threadIdx.x == 0:
            means[unit] = mean
            variances[unit] = variance
        for row in range(unit, feature_count, cuda.gridDim.x):
            for cell in range(cuda.threadIdx.x, cell_count, thread_count):
                index = row * cell_count + cell
                output[cuda.gridDim.x * cell_count + index] = features[index]

    backward_operands = *[MATRIX] * 4, VECTOR, VECTOR, *_COMMON_OPERANDS

    @cuda_kernel(*backward_operands, MATRIX, MATRIX, MATRIX, VECTOR, VECTOR, **options)  # type: ignore[arg-type]
    def hidden_layer_gradient(
        grad_output: Array,  # (units + feature_count, cells)
        preactivation: Array,
        first_input: Array,
        second_input: Array,
        means: Array,
        variances: Array,
        scale: Array,
        shift: Array,
        keys: Array,
        salts: Array,
        grad_preactivation: Array,  # (units, cells)
        grad_first_kernel: Array,  # (first_width, units)
        grad_second_kernel: Array,
        grad_scale: Array,
        grad_shift: Array,
        cell_count: int,
        first_width: int,
        second_width: int,
        slope_bits: int,
        dropout_threshold: int,
        keep_bits: int,
    ) -> None:
        scratch = cuda.shared.array(SCRATCH_SIZE, types.float32)
        first_partials = cuda.shared.array(partial_count, types.float32)
        second_partials = cuda.shared.array(partial_count, types.float32)
        x = cuda.local.array(slot_count, types.float32)
        gradient = cuda.local.array(slot_count, types.float32)
        unit = cuda.blockIdx.x
        load_row(x, preactivation, unit, cell_count)
        load_row(gradient, grad_output, unit, cell_count)
        mean = means[unit]
        beta = shift[unit]
        inverse_std = _compute_inverse_std(variances[unit])
        factor = scale[unit] * inverse_std
        apply_dropout(gradient, keys, salts, dropout_threshold, keep_bits, cell_count)

        total = ZERO
        covariance = ZERO
        for slot in range(slot_count):
            x[slot] -= mean
            gradient[slot] *= ONE if x[slot] * factor + beta > ZERO else bits_to_float(slope_bits)
            total += gradient[slot]
            covariance += gradient[slot] * x[slot]
        total, covariance = sum_pair_over_block(scratch, total, covariance, warp_count)

        # Batch norm backward: factor * (g - mean(g) - x * mean(g * x) / variance), with x centred.
        per_cell = ONE / np.float32(cell_count)
        projection = covariance * inverse_std * inverse_std * per_cell
        for slot in range(slot_count):
            gradient[slot] = factor * (gradient[slot] - total * per_cell - x[slot] * projection)
        store_row(gradient, grad_preactivation, cell_count)
        if cuda.threadIdx.x == 0:
            grad_scale[unit] = covariance * inverse_std
            grad_shift[unit] = total
        if first_width > 0:
            write_kernel_gradient(
                first_partials, gradient, first_input, grad_first_kernel, first_width, cell_count
            )
        if second_width > 0:
            write_kernel_gradient(
                second_partials,
                gradient,
                second_input,
                grad_second_kernel,
                second_width,
                cell_count,
            )

    return hidden_layer, hidden_layer_gradient
