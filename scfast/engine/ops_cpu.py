"""The CPU kernels as operations.

Work is cut into tasks by shape alone, so that sums have one order on any number of threads.
"""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from scfast.engine.backend import Shape
from scfast.engine.ops_fused import FusedOps, build_likelihood, with_gradient
from scfast.engine.ops_plain import AdamScalars, OptimizerEntry, get_scales
from scfast.models.interface import CountForm, Likelihood, Minibatch, Tensor
from scfast_kernels.cpu import activation, adam, dense, inputs, likelihood, normal
from scfast_kernels.cpu.blocks import BLOCK

# For each task: enough to repay handing it out, and little enough to stay in cache.
_CELLS, _GENES, _COLUMNS, _ENTRIES = 16, 500, 256, 1 << 15
_MOST_TASKS = 64


def _tasks(total: int, each: int) -> int:
    return min(-(-total // each), _MOST_TASKS)


class CpuOps(FusedOps):
    device = "cpu"

    def totals(self, cells: Minibatch, marks: Tensor) -> Tensor:
        n_cells = cells.rows.shape[0]
        tasks = _tasks(n_cells, 4 * _CELLS)
        return self.call(inputs.totals, [tasks], [*cells.counts, marks], [(n_cells, 2)])[0]

    def gather(self, cells: Minibatch, scales: Tensor | None, n_genes: int) -> Tensor:
        scales = get_scales(cells, scales)
        shape = cells.rows.shape[0], n_genes
        tasks = _tasks(shape[0], _CELLS)
        return self.call(inputs.gather, [tasks], [*cells.counts, scales], [shape])[0]

    def project(self, cells: Minibatch, scales: Tensor | None, weights: Tensor) -> Tensor:
        scales = get_scales(cells, scales)
        n_cells, (n_genes, width) = cells.rows.shape[0], weights.shape
        tasks, operands = _tasks(n_cells, _CELLS), [*cells.counts, scales, weights]
        (out,) = self.call(inputs.input_layer, [tasks], operands, [(n_cells, width)])

        def backward(g: Tensor) -> Sequence[Tensor]:
            tasks, operands = _tasks(n_genes, _GENES), [*cells.counts, scales, g]
            return self.call(inputs.input_gradient, [tasks], operands, [(n_genes, width)])

        return with_gradient(out, [weights], backward)

    def dense(self, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        n_cells, (n_inputs, width) = x.shape[0], weights.shape
        down = dense.row_groups(n_cells)
        across = -(-max(_tasks(width, _COLUMNS), min(_tasks(width, 64), 2)) // down)
        tasks = down * across
        squares, shapes = -(-n_cells // BLOCK) * -(-n_inputs // BLOCK), list[Shape]()
        for n_lists, length in (n_cells, n_inputs), (n_inputs, n_cells):
            shape, room = (-(-length // BLOCK), n_lists), min(-(-length // 4) * 4, BLOCK)
            shapes += [shape, (*shape, room), (*shape, room)]
        lists = self.call(dense.compress, [squares], [x], shapes)
        fixed = ops.stop_gradient(weights)
        (out,) = self.call(dense.dense, [tasks], [*lists[:3], fixed, bias], [(n_cells, width)])

        def backward(g: Tensor) -> Sequence[Tensor]:
            operands = [*lists[3:], *lists[:2], fixed, g]
            shapes = [(across, n_cells, n_inputs), (down, n_inputs, width), (down, width)]
            terms = self.call(dense.dense_gradient, [tasks], operands, shapes)
            return [sum(ops.unstack(each)) for each in terms]

        return with_gradient(out, [x, weights, bias], backward)

    def squares(self, x: Tensor, centres: Tensor, scales: Tensor) -> Tensor:
        """As one product, which a GPU would round too coarsely."""
        weights = scales * scales
        terms = ops.concatenate([weights, -2 * weights * centres], axis=1)
        varying = ops.concatenate([x * x, x], axis=1) @ ops.transpose(terms)
        return varying + ops.sum(weights * centres * centres, axis=1)

    def activate(
        self, x: Tensor, gain: Tensor, leak: float, scale: Tensor, shift: Tensor
    ) -> Sequence[Tensor]:
        shapes = [tuple(x.shape), tuple(scale.shape), tuple(scale.shape)]
        slope = ops.full((1,), leak, "float32")
        fixed = [ops.stop_gradient(tensor) for tensor in (x, gain, slope, scale)]
        out, *moments = self._activation_kernel(False, [*fixed, shift], shapes)

        def backward(g: Tensor) -> Sequence[Tensor]:
            return self._activation_kernel(True, [*fixed, out, *moments, g], shapes)

        return with_gradient(out, [x, scale, shift], backward), *moments

    def _activation_kernel(
        self, backward: bool, operands: Sequence[Tensor], shapes: Sequence[Shape]
    ) -> Sequence[Tensor]:
        n_cells, width = shapes[0]
        tasks = min(_tasks(2 * n_cells * width, _ENTRIES), _tasks(width, 64))
        kernel = activation.activate_gradient if backward else activation.activate
        return self.call(kernel, [tasks], operands, shapes)

    def count_loss(
        self, cells: Minibatch, form: CountForm, logits: Tensor, log_theta: Tensor
    ) -> Likelihood:
        operands = [*cells.counts, logits, log_theta, -cells.weights]
        n_cells, width = logits.shape
        n_rows, n_genes = log_theta.shape
        tasks, in_place = _tasks(n_cells, _CELLS), {4: 1, 5: 2} if n_rows > 1 else {4: 1}
        shapes = [(n_cells,), (n_cells, width), (n_cells if n_rows > 1 else tasks, n_genes)]
        kernel = likelihood.count_likelihood(*form)
        log_prob, *gradients = self.call(kernel, [tasks], operands, shapes, in_place)
        return build_likelihood(cells, log_prob, [logits, log_theta], gradients)

    def normal_kernel(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        n_cells, n_genes = operands[-3].shape
        tasks = _tasks(n_cells, _CELLS)
        shapes = [(n_cells,), (n_cells, n_genes), (tasks, n_genes)]
        return self.call(normal.normal_likelihood, [tasks], operands, shapes, {8: 1})

    def sum_of_squares(self, x: Tensor) -> Tensor:
        tasks = _tasks(math.prod(x.shape), _ENTRIES)
        return ops.sum(self.call(adam.sum_of_squares, [tasks], [x], [(tasks,)])[0])

    def adam(self, entry: OptimizerEntry, s: AdamScalars) -> Sequence[Tensor]:
        shape = tuple(entry.weights.shape)
        scalars = ops.stack([ops.convert_to_tensor(value, "float32") for value in s])
        decayed_size = ops.convert_to_tensor(np.array([entry.decayed_size], np.uint32))
        operands = [*entry[:4], scalars, decayed_size]
        in_place = {0: 0, 1: 1, 2: 2}
        tasks = _tasks(math.prod(shape), _ENTRIES)
        return self.call(adam.adam, [tasks], operands, [shape] * 3, in_place)
