"""The CUDA kernels as operations. XLA's own products and fusions serve for the rest.

Several kernels take matrices with the cells last. XLA folds those transposes into its products.
"""

import math
from collections.abc import Sequence

from keras import ops

from scfast.engine.ops_fused import FusedOps, build_likelihood, with_gradient
from scfast.engine.ops_plain import OptimizerEntry, UpdateScalars, concatenate_products
from scfast.models import noise
from scfast.models.interface import (
    CountForm,
    Dropout,
    Likelihood,
    Minibatch,
    MixtureParameters,
    Products,
    Tensor,
)
from scfast.models.priors import MIN_LOG_STD
from scfast_kernels.cuda import (
    count_likelihood,
    hidden_layer,
    inputs,
    mixture,
    normal_likelihood,
    optimizer,
)
from scfast_kernels.cuda.intrinsics import WARP_SIZE
from scfast_kernels.cuda.kernel import THREAD_COUNT, WARP_COUNT, float_to_bits


def _split_narrow_products(products: Products) -> tuple[Products, Products]:
    """At most two products for the hidden layer's kernel, and the others, which XLA computes."""
    products = [products[0], concatenate_products(products[1:])] if products[2:] else products
    narrow = [pair for pair in products if pair[1].shape[0] <= hidden_layer.MAX_INPUT_WIDTH]
    wide = [pair for pair in products if pair[1].shape[0] > hidden_layer.MAX_INPUT_WIDTH]
    return narrow, wide


class CudaOps(FusedOps):
    device = "cuda"

    def totals(self, cells: Minibatch, marks: Tensor) -> Tensor:
        n_cells = cells.rows.shape[0]
        return self.call(inputs.totals, [n_cells], [*cells.counts, marks], [(n_cells, 2)])[0]

    def gather(self, cells: Minibatch, scales: Tensor | None, n_genes: int) -> Tensor:
        shape = (cells.rows.shape[0], n_genes)
        operands = [*cells.counts, cells.values if scales is None else scales]
        return self.call(inputs.gather, [*shape, int(scales is not None)], operands, [shape])[0]

    def dense(self, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        """A narrow layer's bias is added by halves, so that it fuses into the kernel that follows.

        Added whole to a product that is stored transposed, XLA would broadcast it in a launch of
        its own.
        """
        product = x @ weights
        width = weights.shape[1]
        if not 1 < width <= hidden_layer.MAX_INPUT_WIDTH:
            return product + bias
        halves = slice(width // 2), slice(width // 2, width)
        output = ops.concatenate([product[:, half] + bias[half] for half in halves], axis=1)
        return with_gradient(
            ops.stop_gradient(output), [product, bias], lambda grad: [grad, ops.sum(grad, axis=0)]
        )

    def hidden_layer(
        self,
        addend: Tensor | None,
        products: Products,
        scale: Tensor,
        shift: Tensor,
        negative_slope: float,
        dropout: Dropout,
        features: Tensor | None = None,
    ) -> Sequence[Tensor]:
        narrow, wide = _split_narrow_products(products)
        for layer_input, kernel in wide:
            addend = layer_input @ kernel if addend is None else addend + layer_input @ kernel
        unit_count = scale.shape[0]
        cell_count = dropout.keys.shape[0]
        forward_kernel, backward_kernel = hidden_layer.build_hidden_layer(
            *hidden_layer.choose_launch_shape(cell_count)
        )

        # An absent operand is replaced by one that the kernel does not read.
        placeholder = ops.stop_gradient(ops.reshape(scale, (1, unit_count)))
        padding = [placeholder] * (2 - len(narrow))
        narrow_inputs = [ops.stop_gradient(ops.transpose(x)) for x, _ in narrow] + padding
        kernels = [ops.stop_gradient(kernel) for _, kernel in narrow] + padding
        widths = [kernel.shape[0] for _, kernel in narrow] + [0] * len(padding)
        transposed = placeholder if addend is None else ops.stop_gradient(ops.transpose(addend))
        common = [ops.stop_gradient(scale), ops.stop_gradient(shift), dropout.keys]
        common.append(noise.make_salts(dropout.stream, unit_count))
        launch = [unit_count, cell_count, *widths, float_to_bits(negative_slope)]
        launch.append(noise.compute_dropout_threshold(dropout.rate))
        launch.append(float_to_bits(1 / (1 - dropout.rate)))
        shape = unit_count, cell_count
        feature_count = 0 if features is None else features.shape[1]
        feature_rows = placeholder if features is None else ops.transpose(features)
        terms = [transposed, narrow_inputs[0], kernels[0], narrow_inputs[1], kernels[1]]
        output_shape = unit_count + feature_count, cell_count

        output, preactivation, *moments = self.call(
            forward_kernel,
            [*launch, int(addend is not None), feature_count],
            [*terms, feature_rows, *common],
            [output_shape, shape if narrow else (1, 1), (unit_count,), (unit_count,)],
        )
        saved = [preactivation if narrow else transposed, *narrow_inputs, *moments, *common]

        def compute_gradients(grad_output: Tensor) -> Sequence[Tensor]:
            shapes = [shape, *(tuple(kernel.shape) for kernel in kernels), *[(unit_count,)] * 2]
            grad_transposed, *grad_kernels, grad_scale, grad_shift = self.call(
                backward_kernel, launch, [ops.transpose(grad_output), *saved], shapes
            )
            gradients = [grad_scale, grad_shift]
            gradients += [] if features is None else [grad_output[:, unit_count:]]
            for index in range(len(narrow)):
                gradients += [ops.transpose(kernels[index] @ grad_transposed), grad_kernels[index]]
            return gradients if addend is None else [*gradients, ops.transpose(grad_transposed)]

        parameters = [scale, shift] if features is None else [scale, shift, features]
        parameters += [tensor for pair in narrow for tensor in pair]
        parameters += [] if addend is None else [addend]
        return with_gradient(ops.transpose(output), parameters, compute_gradients), *moments

    def mixture_kl(self, z: Tensor, posterior_std: Tensor, prior: MixtureParameters) -> Tensor:
        cell_count, dimension_count = z.shape
        component_count = prior.logits.shape[0]
        sizes = cell_count, component_count, dimension_count, float_to_bits(MIN_LOG_STD)
        operands = [ops.transpose(z), ops.transpose(posterior_std), *prior]
        operands = [ops.stop_gradient(operand) for operand in operands]
        kl, *saved = self.call(
            mixture.mixture_kl,
            [math.ceil(cell_count / WARP_COUNT), *sizes],
            operands,
            [(cell_count,), (component_count, cell_count), (cell_count,)],
        )

        def compute_gradients(grad_kl: Tensor) -> Sequence[Tensor]:
            block_count = component_count * dimension_count
            block_count += math.ceil(cell_count * dimension_count / THREAD_COUNT)
            grad_z, grad_std, *grad_prior = self.call(
                mixture.mixture_kl_gradient,
                [block_count, *sizes],
                [grad_kl, *operands, *saved],
                [tuple(operand.shape) for operand in operands],
            )
            return [ops.transpose(grad_z), ops.transpose(grad_std), *grad_prior]

        return with_gradient(kl, [z, posterior_std, *prior], compute_gradients)

    def _compute_count_likelihood(
        self, cells: Minibatch, form: CountForm, logits: Tensor, log_theta: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Log-likelihoods, and the gradients of the logits, log theta and a bias of the logits."""
        cell_count = logits.shape[0]
        gene_count = log_theta.shape[1]
        has_cell_dispersion = log_theta.shape[0] > 1
        block_count, *shape = count_likelihood.choose_launch_shape(cell_count, gene_count)
        theta_row_count = cell_count if has_cell_dispersion else block_count
        log_prob, grad_logits, grad_log_theta, bias_terms = self.call(
            count_likelihood.build_count_likelihood(*form, has_cell_dispersion, *shape),
            [block_count, cell_count, gene_count],
            [*cells.counts, logits, log_theta, cells.weights],
            [
                (cell_count,),
                tuple(logits.shape),
                (theta_row_count, gene_count),
                (block_count, gene_count),
            ],
            {4: 1},
        )
        sums = self.call(
            count_likelihood.sum_partial_rows,
            [2 * math.ceil(gene_count / WARP_SIZE), block_count, gene_count],
            [bias_terms, bias_terms if has_cell_dispersion else grad_log_theta],
            [(gene_count,), (1, gene_count)],
        )
        grad_bias = sums[0]
        if form.inflated:
            grad_bias = ops.concatenate([grad_bias, ops.sum(grad_logits[:, gene_count:], axis=0)])
        return log_prob, grad_logits, grad_log_theta if has_cell_dispersion else sums[1], grad_bias

    def count_loss(
        self, cells: Minibatch, form: CountForm, logits: Tensor, log_theta: Tensor
    ) -> Likelihood:
        log_prob, *gradients, _ = self._compute_count_likelihood(cells, form, logits, log_theta)
        return build_likelihood(cells, log_prob, [logits, log_theta], gradients)

    def count_layer_loss(
        self,
        cells: Minibatch,
        form: CountForm,
        hidden: Tensor,
        kernel: Tensor,
        bias: Tensor,
        log_theta: Tensor,
    ) -> Likelihood:
        """The kernel sums the bias's gradient, which saves a pass over that of the logits."""
        logits = self.dense(hidden, kernel, ops.stop_gradient(bias))
        log_prob, *gradients = self._compute_count_likelihood(cells, form, logits, log_theta)
        return build_likelihood(cells, log_prob, [logits, log_theta, bias], gradients)

    def normal_kernel(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        shape = tuple(operands[-3].shape)
        kernel = normal_likelihood.normal_likelihood
        return self.call(kernel, shape, operands, [shape[:1], shape, shape])

    def update_weights(
        self, entries: Sequence[OptimizerEntry], scalars: UpdateScalars
    ) -> tuple[Tensor, Sequence[Sequence[Tensor]]]:
        array_count = len(entries)
        if array_count > optimizer.MAX_ARRAY_COUNT:
            return super().update_weights(entries, scalars)
        weights, means, squares, gradients, decayed_sizes = zip(*entries, strict=True)
        shapes = [tuple(array.shape) for array in weights]
        sizes = [math.prod(shape) for shape in shapes]
        block_count, chunk_size = optimizer.choose_launch_shape(sizes)
        launch = [block_count, *sizes, chunk_size]
        norm_kernel, update_kernel = optimizer.build_optimizer(array_count)
        (partial_sums,) = self.call(norm_kernel, launch, gradients, [(block_count,)])
        packed_scalars = ops.stack([ops.convert_to_tensor(value, "float32") for value in scalars])
        *updated, is_applied = self.call(
            update_kernel,
            [*launch, *decayed_sizes],
            [*weights, *means, *squares, *gradients, partial_sums, packed_scalars],
            [*shapes * 3, ()],
            {index: index for index in range(3 * array_count)},
        )
        return is_applied > 0, [updated[index::array_count] for index in range(array_count)]
