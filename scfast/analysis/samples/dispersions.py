"""The posterior distribution of each gene's dispersion, by empirical Bayes.

The likelihood is Cox and Reid's adjusted profile likelihood, on a grid. The prior on the log
dispersion is a normal plus a wide component for outliers, fitted to genes of similar abundance.
"""

from functools import cache

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import gammaln, softmax

from scfast.analysis.samples.glm import BlockDesign, NormalEquations
from scfast_kernels.jit import Array

_LOG_KNOTS = np.linspace(-9, 4, 14)  # where the likelihood is evaluated
_LOG_GRID = np.linspace(-9, 4, 105)  # where it is interpolated
DISPERSION_GRID = np.exp(_LOG_GRID)

_MIN_BIN_SIZE = 250  # genes that share a prior
_MAX_BIN_COUNT = 12
_OUTLIER_SHIFT = 2.0  # of the wide component's mean from the main one's
_OUTLIER_STD = 2.0
# The prior's mean, standard deviation and outlier fraction. Few samples cannot show that the last
# two are smaller than these lower bounds.
_PRIOR_BOUNDS = (-8.0, 2.0), (0.5, 3.0), (0.005, 0.3)
_INITIAL_PRIOR = -3.0, 1.0, 0.02


def compute_profile_likelihood(design: BlockDesign, counts: Array, means: Array) -> Array:
    """The log likelihood at each knot, up to a constant for each gene: (knots, genes)."""
    sample_count, gene_count = counts.shape
    shapes = np.exp(-_LOG_KNOTS)
    # Counts repeat, so the gamma function is evaluated once for each distinct value.
    values, value_indices = np.unique(counts.T.ravel(), return_inverse=True)
    indptr = np.arange(gene_count + 1) * sample_count
    occurrences = csr_array((np.ones(counts.size), value_indices, indptr))
    gamma_terms = gammaln(values[:, None] + shapes) - gammaln(shapes) + shapes * np.log(shapes)
    log_likelihood = (occurrences @ gamma_terms).T.copy()
    for row, shape in zip(log_likelihood, shapes, strict=True):
        totals = means + shape
        row -= np.einsum("sg,sg->g", counts + shape, np.log(totals))
        row -= NormalEquations(design, shape * means / totals).compute_log_determinant() / 2
    return log_likelihood


@cache
def _make_interpolation_matrix() -> Array:
    return CubicSpline(_LOG_KNOTS, np.eye(_LOG_KNOTS.size))(_LOG_GRID).T


def _evaluate_prior(mean: Array, std: Array, outlier_fraction: Array) -> Array:
    """Probabilities on the grid, which is the last axis."""
    main = softmax(-0.5 * ((_LOG_GRID - mean) / std) ** 2, axis=-1)
    wide = softmax(-0.5 * ((_LOG_GRID - mean - _OUTLIER_SHIFT) / _OUTLIER_STD) ** 2, axis=-1)
    return main + outlier_fraction * (wide - main)


def _fit_prior(likelihood: Array) -> Array:
    """The prior's parameters that maximize the marginal likelihood of (genes, grid) values."""
    step = 1e-6
    perturbations = step * np.eye(4, 3, -1)

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        priors = _evaluate_prior(*(parameters + perturbations).T[:, :, None])
        losses = -np.log(likelihood @ priors.T).mean(axis=0)
        return losses[0], (losses[1:] - losses[0]) / step

    options = {"ftol": 1e-6}
    return minimize(compute_loss, _INITIAL_PRIOR, jac=True, bounds=_PRIOR_BOUNDS, options=options).x


def compute_posterior(profile_likelihood: Array, log_abundances: Array) -> Array:
    """Each gene's probability of each value of `DISPERSION_GRID`: (genes, grid)."""
    relative = profile_likelihood - profile_likelihood.max(axis=0)
    posterior = softmax(relative.T @ _make_interpolation_matrix(), axis=1)
    bin_count = np.clip(len(posterior) // _MIN_BIN_SIZE, 1, _MAX_BIN_COUNT)
    bins = np.array_split(np.argsort(log_abundances, kind="stable"), bin_count)
    centers = [np.median(log_abundances[genes]) for genes in bins]
    bin_parameters = np.array([_fit_prior(posterior[genes]) for genes in bins])
    for genes in bins:
        abundances = log_abundances[genes, None]
        parameters = (np.interp(abundances, centers, values) for values in bin_parameters.T)
        posterior[genes] *= _evaluate_prior(*parameters)
    posterior /= posterior.sum(axis=1, keepdims=True)
    return posterior
