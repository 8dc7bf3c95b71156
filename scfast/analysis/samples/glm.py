"""Negative binomial regression with a log link, for many genes at once.

Arrays are (samples, genes). The variance of a count is `mean + dispersion * mean**2`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from scfast_kernels.jit import Array

_MAX_ITERATIONS = 60
_MAX_STEP = 2.0  # in any log mean: a longer Newton step can overshoot and oscillate
_TOLERANCE = 1e-3  # of the last step, after which the error is about its square
_RIDGE = 1e-10
_MAX_EINSUM_COLUMNS = 3  # batched matrix products are faster for more


@dataclass(frozen=True)
class BlockDesign:
    """A design matrix of one intercept for each block of samples, and dense columns.

    The intercepts are eliminated analytically, so a paired design costs time linear in the pairs.
    """

    blocks: Array  # (samples,) codes from 0, all of which occur
    columns: Array  # (samples, columns)

    @property
    def block_count(self) -> int:
        return int(self.blocks.max()) + 1

    @property
    def residual_degrees_of_freedom(self) -> int:
        return int(len(self.blocks) - self.block_count - self.columns.shape[1])

    @cached_property
    def indicator(self) -> csr_array:
        """(blocks, samples)."""
        sample_count = len(self.blocks)
        return csr_array((np.ones(sample_count), (self.blocks, np.arange(sample_count))))

    @cached_property
    def columns_by_block(self) -> csr_array:
        """(blocks * columns, samples): each column, restricted to each block."""
        sample_count, column_count = self.columns.shape
        rows = self.blocks[:, None] * column_count + np.arange(column_count)
        indices = rows.ravel(), np.arange(sample_count).repeat(column_count)
        shape = self.block_count * column_count, sample_count
        return csr_array((self.columns.ravel(), indices), shape)

    @cached_property
    def column_products(self) -> Array:
        """(samples, columns * columns)."""
        products = self.columns[:, :, None] * self.columns[:, None, :]
        return products.reshape(len(self.blocks), -1)


class NormalEquations:
    """Weighted least squares on one design, with different weights for each gene."""

    def __init__(self, design: BlockDesign, weights: Array) -> None:
        column_count = design.columns.shape[1]
        gene_count = weights.shape[1]
        self._design = design
        self._weights = weights
        self._block_weights = design.indicator @ weights
        block_sums = design.columns_by_block @ weights
        block_sums = block_sums.reshape(design.block_count, column_count, gene_count)
        self._block_means = block_sums / self._block_weights[:, None]
        if column_count <= _MAX_EINSUM_COLUMNS:
            between_blocks = np.einsum("big,bjg->gij", self._block_means, block_sums)
        else:
            between_blocks = self._block_means.T @ block_sums.transpose(2, 0, 1)
        total = (weights.T @ design.column_products).reshape(between_blocks.shape)
        self._information = total - between_blocks + _RIDGE * np.eye(column_count)

    def solve(self, weighted_response: Array) -> tuple[Array, Array]:
        """Return the fitted values, and the dense columns' coefficients as (columns, genes)."""
        design = self._design
        block_sums = design.indicator @ weighted_response
        right_side = design.columns.T @ weighted_response
        right_side -= np.einsum("big,bg->ig", self._block_means, block_sums)
        coefficients = np.linalg.solve(self._information, right_side.T[:, :, None])[:, :, 0].T
        intercepts = block_sums / self._block_weights
        intercepts -= np.einsum("big,ig->bg", self._block_means, coefficients)
        return intercepts[design.blocks] + design.columns @ coefficients, coefficients

    def compute_log_determinant(self) -> Array:
        """Of each gene's whole information matrix."""
        return np.log(self._block_weights).sum(axis=0) + np.linalg.slogdet(self._information)[1]

    def compute_influence(self) -> tuple[Array, Array]:
        """Return the last coefficient's derivative by each response, and each sample's leverage."""
        blocks = self._design.blocks
        centered = (self._design.columns[:, :, None] - self._block_means[blocks]).transpose(2, 0, 1)
        solved = centered @ np.linalg.inv(self._information)
        leverages = 1 / self._block_weights[blocks] + np.einsum("gsi,gsi->sg", solved, centered)
        return self._weights * solved[:, :, -1].T, self._weights * leverages


def compute_fisher_weights(means: Array, dispersions: Array) -> Array:
    """The reciprocal variance of `count / mean`."""
    return means / (1 + dispersions * means)


def fit_glm(
    design: BlockDesign,
    counts: Array,
    dispersions: Array,
    initial_log_means: Array,
    sample_weights: Array | None = None,
) -> tuple[Array, Array]:
    """Maximize the likelihood by Newton's method. `counts` must be positive.

    Return the log means, and the change of the dense columns' coefficients from those of
    `initial_log_means`, whose part outside the span of the design acts as an offset.
    """
    log_means = np.empty_like(initial_log_means)
    coefficients = np.zeros((design.columns.shape[1], counts.shape[1]))
    active_genes = np.arange(counts.shape[1])
    current = initial_log_means.copy()
    curvatures = 1 + dispersions * counts
    for _ in range(_MAX_ITERATIONS):
        means = np.exp(current)
        damping = 1 / (1 + dispersions * means)
        gradients = (counts - means) * damping
        weights = means * curvatures * damping * damping
        if sample_weights is not None:
            gradients *= sample_weights
            weights *= sample_weights
        steps, coefficient_steps = NormalEquations(design, weights).solve(gradients)
        step_lengths = abs(steps).max(axis=0)
        step_scales = _MAX_STEP / np.maximum(step_lengths, _MAX_STEP)
        current += steps * step_scales
        coefficients[:, active_genes] += coefficient_steps * step_scales
        is_active = step_lengths > _TOLERANCE
        if is_active.all():
            continue
        log_means[:, active_genes[~is_active]] = current[:, ~is_active]
        active_genes = active_genes[is_active]
        dispersions = dispersions[is_active]
        current = current.compress(is_active, axis=1)
        counts = counts.compress(is_active, axis=1)
        curvatures = curvatures.compress(is_active, axis=1)
        if sample_weights is not None:
            sample_weights = sample_weights.compress(is_active, axis=1)
        if not active_genes.size:
            break
    log_means[:, active_genes] = current
    return log_means, coefficients


def compute_log_likelihood(counts: Array, log_means: Array, dispersions: Array) -> Array:
    """Each gene's log likelihood, without the terms that do not depend on the means."""
    log_terms = np.log1p(dispersions * np.exp(log_means))
    return (counts * log_means - (counts + 1 / dispersions) * log_terms).sum(axis=0)
