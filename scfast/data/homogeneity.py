"""Find the categories of covariates whose cells are one population, such as a sorted sample."""

import numpy as np
from scipy.sparse import csr_matrix

from scfast.data.cells import Cells
from scfast.data.principal_axes import estimate_principal_axes
from scfast.data.tables import mask_first_rows
from scfast_kernels.jit import Array

_SAMPLE_SIZE = 6000  # cells of one covariate, shared among its categories
_CATEGORY_SAMPLE_BOUNDS = 30, 500
_BASIS_VALUE_COUNT = 1 << 20  # non-zero counts from which the principal axes are estimated
_COMPONENT_COUNT = 10
_MAX_DEPTH_RATIO = 20  # between the median library size and the common depth
_PRIOR_CELL_COUNT = 4  # shrinks the variance of a small category towards the reference
_REFERENCE_QUANTILE = 0.75
_VARIANCE_RATIO_BOUNDS = 0.35, 0.55  # at which the homogeneity is 1 and 0


def _compute_detection(counts: csr_matrix, depth: float) -> csr_matrix:
    """The probability that each gene has a count after thinning each cell to `depth` counts.

    Unlike that of log-normalised counts, its expectation does not depend on the library size.
    """
    library_sizes = np.asarray(counts.sum(axis=1)).ravel()
    log_drop = np.log1p(-np.minimum(depth / library_sizes, np.float32(1 - 1e-6)))
    values = -np.expm1(counts.data * np.repeat(log_drop, np.diff(counts.indptr)))
    return csr_matrix((values, counts.indices, counts.indptr), counts.shape)


def _score_sample(cells: Cells, indices: Array, codes: Array, rng: np.random.Generator) -> Array:
    """Principal component scores at the depth of the shallowest category."""
    packed = cells.counts
    library_sizes = np.concatenate([chunk.sum(axis=1).A1 for chunk in packed.chunks(indices)])
    sizes = np.bincount(codes)
    mean_logs = np.bincount(codes, np.log(library_sizes))[sizes > 0] / sizes[sizes > 0]
    depth = float(max(np.exp(mean_logs.min()), np.median(library_sizes) / _MAX_DEPTH_RATIO))
    stride = -(-int(packed.lengths(indices).sum()) // _BASIS_VALUE_COUNT)
    basis_counts = next(packed.chunks(indices[::stride]))
    axes = estimate_principal_axes(_compute_detection(basis_counts, depth), _COMPONENT_COUNT, rng)
    return np.concatenate(
        [_compute_detection(chunk, depth) @ axes for chunk in packed.chunks(indices)], dtype=float
    )


def _compute_variance_ratios(scores: Array, codes: Array, category_sizes: Array) -> Array:
    """Each category's variance of `scores`, over that of a diverse category.

    The reference is a quantile over categories, weighted by their `category_sizes` in all cells.
    """
    counts = np.bincount(codes, minlength=category_sizes.size)
    sums = np.zeros((category_sizes.size, scores.shape[1]))
    np.add.at(sums, codes, scores)
    residuals = scores - sums[codes] / counts[codes, None]
    squares = np.bincount(codes, np.square(residuals).sum(axis=1), category_sizes.size)
    freedom = np.maximum(counts - 1, 0)
    if not squares.any():
        return np.ones(category_sizes.size)
    reference = np.quantile(
        squares / np.maximum(freedom, 1),
        _REFERENCE_QUANTILE,
        weights=category_sizes * (squares > 0),
        method="inverted_cdf",
    )
    return (squares / reference + _PRIOR_CELL_COUNT) / (freedom + _PRIOR_CELL_COUNT)


def estimate_homogeneity(cells: Cells, indices: Array, category_count: int) -> Array:
    """For each category, 1 if its cells vary far less than other categories' do, falling to 0.

    `indices` are the sorted shuffled indices of the training cells, which all have counts.
    """
    homogeneity = np.zeros(category_count)
    rng = np.random.default_rng(0)
    for column in cells.covariates.codes.T:
        codes = column[cells.counts.rows[indices]]
        category_sizes = np.bincount(codes, minlength=category_count)
        if (present_count := np.count_nonzero(category_sizes)) < 2:
            continue
        max_size = int(np.clip(_SAMPLE_SIZE // present_count, *_CATEGORY_SAMPLE_BOUNDS))
        # The cells are shuffled, so a category's first ones are a random sample in few blocks.
        is_sampled = mask_first_rows(codes, max_size)
        scores = _score_sample(cells, indices[is_sampled], codes[is_sampled], rng)
        ratios = _compute_variance_ratios(scores, codes[is_sampled], category_sizes)
        homogeneity += np.interp(ratios, _VARIANCE_RATIO_BOUNDS, (1, 0))
    return homogeneity.round(2)  # so that BLAS's rounding does not change the model
