"""Every fused operation in plain `keras.ops`: the reference in tests, and the fallback on a GPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from keras import ops

from scfast.models import noise
from scfast.models.interface import (
    CountForm,
    Dropout,
    Likelihood,
    Minibatch,
    MixtureParameters,
    Products,
    Scaling,
    Tensor,
)
from scfast.models.likelihood import count_log_prob, normal_log_prob
from scfast.models.networks import append_columns, batch_norm, rectify
from scfast.models.priors import compute_mixture_kl
from scfast.models.transform import centres_of


class AdamScalars(NamedTuple):
    scale: Tensor  # of the gradient; 0 skips the step
    rate: Tensor  # with Adam's bias correction folded in
    shrink: Tensor  # weight decay, as a factor
    beta1: float
    beta2: Tensor
    epsilon: float


class UpdateScalars(NamedTuple):
    """The hyperparameters of one optimiser step, and the loss that it minimises."""

    clip_norm: Tensor  # 0 skips the step
    learning_rate: Tensor  # with Adam's bias correction folded in
    decay_factor: Tensor
    beta1: float
    beta2: Tensor
    epsilon: float
    loss: Tensor  # the step is skipped unless it is finite


class OptimizerEntry(NamedTuple):
    """One array of a model, with its Adam moments and its gradient."""

    weights: Tensor
    mean: Tensor
    square: Tensor
    gradient: Tensor
    decayed_size: int  # the leading elements that have weight decay


def _dense_counts(cells: Minibatch, n_genes: int) -> Tensor:
    rows = ops.cast(cells.rows, "int32")
    start, stop = (ops.cast(ops.take(cells.indptr, at), "int32") for at in (rows, rows + 1))
    places = start[:, None] + ops.arange(n_genes, dtype="int32")  # no row is longer than this
    inside = places < stop[:, None]
    places = ops.where(inside, places, 0)
    genes = ops.cast(ops.take(cells.indices, places), "int32")
    targets = genes + n_genes * ops.arange(rows.shape[0], dtype="int32")[:, None]
    values = ops.where(inside, ops.take(cells.values, places), 0.0)
    flat = ops.segment_sum(ops.ravel(values), ops.ravel(targets), rows.shape[0] * n_genes)
    return ops.reshape(flat, (rows.shape[0], n_genes))


def _weighted(cells: Minibatch, log_prob: Tensor) -> Likelihood:
    return Likelihood(-ops.sum(cells.weights * log_prob), ops.stop_gradient(log_prob))


def get_scales(cells: Minibatch, scales: Tensor | None) -> Tensor:
    return ops.ones(cells.rows.shape, "float32") if scales is None else scales


def concatenate_products(products: Products) -> tuple[Tensor, Tensor]:
    """One input and one kernel, whose product is the sum of those given."""
    inputs, kernels = zip(*products, strict=True)
    return ops.concatenate(list(inputs), axis=1), ops.concatenate(list(kernels), axis=0)


class PlainOps:
    """Implements `Operations`, and the optimiser's step."""

    def counts(self, cells: Minibatch, n_genes: int) -> Tensor:
        return _dense_counts(cells, n_genes)

    def totals(self, cells: Minibatch, marks: Tensor) -> Tensor:
        counts = self.counts(cells, marks.shape[0])
        return ops.stack([ops.sum(counts, axis=1), ops.sum(counts * marks, axis=1)], axis=1)

    def gather(self, cells: Minibatch, scales: Tensor | None, n_genes: int) -> Tensor:
        return ops.log1p(self.counts(cells, n_genes) * get_scales(cells, scales)[:, None])

    def project(self, cells: Minibatch, scales: Tensor | None, weights: Tensor) -> Tensor:
        return self.gather(cells, scales, weights.shape[0]) @ weights

    def dense(self, x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        return x @ weights + bias

    def squares(self, x: Tensor, centres: Tensor, scales: Tensor) -> Tensor:
        return ops.sum(ops.square((x[:, None] - centres) * scales), axis=2)

    def sum_products(self, addend: Tensor | None, products: Products) -> Tensor:
        if not products:
            return addend
        inputs, kernel = concatenate_products(products)
        total = self.dense(inputs, kernel, ops.zeros(kernel.shape[1], "float32"))
        return total if addend is None else addend + total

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
        x = self.sum_products(addend, products)
        mask = noise.dropout(dropout.keys, dropout.stream, x.shape[1], dropout.rate)
        output, *moments = self.activate(x, mask, negative_slope, scale, shift)
        return append_columns(output, features), *moments

    def activate(
        self, x: Tensor, gain: Tensor, leak: float, scale: Tensor, shift: Tensor
    ) -> Sequence[Tensor]:
        """gain * leaky ReLU of batch norm, and (with no gradient) the mean and variance of x."""
        mean = ops.mean(x, axis=0)
        variance = ops.mean(ops.square(x - mean), axis=0)
        return gain * rectify(batch_norm(x, mean, variance, scale, shift), leak), mean, variance

    def mixture_kl(self, z: Tensor, posterior_std: Tensor, prior: MixtureParameters) -> Tensor:
        return compute_mixture_kl(z, posterior_std, prior)

    def count_layer_loss(
        self,
        cells: Minibatch,
        form: CountForm,
        hidden: Tensor,
        kernel: Tensor,
        bias: Tensor,
        log_theta: Tensor,
    ) -> Likelihood:
        return self.count_loss(cells, form, self.dense(hidden, kernel, bias), log_theta)

    def count_loss(
        self, cells: Minibatch, form: CountForm, logits: Tensor, log_theta: Tensor
    ) -> Likelihood:
        counts = self.counts(cells, log_theta.shape[1])
        return _weighted(cells, count_log_prob(counts, form, logits, log_theta))

    def normal_loss(
        self, cells: Minibatch, scaling: Scaling, means: Tensor, log_std: Tensor
    ) -> Likelihood:
        values = self.gather(cells, scaling.by_cell, means.shape[1]) * scaling.by_gene
        return _weighted(cells, normal_log_prob(values - centres_of(scaling), means, log_std))

    def update_weights(
        self, entries: Sequence[OptimizerEntry], scalars: UpdateScalars
    ) -> tuple[Tensor, Sequence[Sequence[Tensor]]]:
        """Clip the gradients by their joint norm, and take an AdamW step.

        Returns whether the step was applied, and each entry's new weights and moments.
        """
        clip_norm, learning_rate, decay_factor, *adam_constants, loss = scalars
        norm = ops.sqrt(sum(self.sum_of_squares(entry.gradient) for entry in entries))
        is_applied = ops.logical_and(ops.isfinite(loss + norm), clip_norm > 0)
        scale = ops.where(is_applied, clip_norm / ops.maximum(norm, clip_norm), 0.0)
        coefficients = AdamScalars(scale, learning_rate, decay_factor, *adam_constants)
        return is_applied, [self.adam(entry, coefficients) for entry in entries]

    def sum_of_squares(self, x: Tensor) -> Tensor:
        return ops.sum(x * x)

    def adam(self, entry: OptimizerEntry, s: AdamScalars) -> Sequence[Tensor]:
        """New weights and moments."""
        weights, mean, square, gradient, decayed_size = entry
        indices = ops.reshape(ops.arange(math.prod(weights.shape), dtype="int32"), weights.shape)
        decay_factors = ops.where(indices < decayed_size, s.shrink, 1.0)
        clipped = s.scale * gradient
        first = s.beta1 * mean + (1 - s.beta1) * clipped
        second = s.beta2 * square + (1 - s.beta2) * clipped * clipped
        moved = decay_factors * weights - s.rate * first / (ops.sqrt(second) + s.epsilon)
        pairs = (moved, weights), (first, mean), (second, square)
        return tuple(ops.where(s.scale > 0, new, old) for new, old in pairs)
