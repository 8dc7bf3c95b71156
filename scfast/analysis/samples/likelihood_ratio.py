"""Test the last column of a design in each gene of a (samples, genes) matrix of counts.

The statistic is the signed root of the likelihood ratio. Its p-value is averaged over the posterior
of the gene's dispersion, which for normal data would give the moderated t-test.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri_exp

from scfast.analysis.samples import dispersions, glm
from scfast.analysis.samples.dispersions import DISPERSION_GRID
from scfast.analysis.samples.normalization import compute_size_factors, estimate_null_effect
from scfast.data.ahead import ahead
from scfast_kernels.jit import Array

CHUNK_VALUES = 1 << 16  # of the arrays that one thread works on
MAX_THREADS = 16
_INITIAL_DISPERSION = 0.05
_PRIOR_COUNT = 2.0  # over all samples, so that a group with no counts has a finite estimate
_MAX_SQUARED_RESIDUAL = 25.0  # in a sample's noise level, which a few genes must not determine
_SANDWICH_PRIOR_DEGREES_OF_FREEDOM = 2
_MAX_SHIFT_IN_ERRORS = 1.5  # by which removing one sample may move an effect toward zero
_MIN_CHECKED_SHIFT_IN_ERRORS = 0.4  # by the linear approximation, which underestimates large shifts
_REMOVED_WEIGHT = 1e-6


class Effects(NamedTuple):
    """Each is (genes,), and natural logarithms are used."""

    estimates: Array
    errors: Array
    scores: Array  # the z whose two-sided p-value is that of a test against no change
    p_values: Array


class _GeneFits(NamedTuple):
    """Genes are the last axis."""

    log_means: Array
    effects: Array
    poisson_variances: Array  # an effect's variance is this plus the dispersion times the next
    variance_slopes: Array
    variance_fractions: Array  # (samples, genes): each sample's part of that variance
    squared_residuals: Array  # (samples, genes): standardized
    shifts: Array  # how far the effect moves toward zero without its most influential sample


def _map_gene_chunks(
    function: Callable[[slice], tuple[Array, ...]], design: glm.BlockDesign, gene_count: int
) -> list[Array]:
    """Call `function` on threads, and concatenate each of its results along the last axis."""
    sample_count, column_count = design.columns.shape
    chunk_size = max(CHUNK_VALUES // max(sample_count, design.columns.size // 4, 32), 1)
    chunk_size = min(chunk_size, max(16 * CHUNK_VALUES // column_count**2, 1))
    chunks = (slice(start, start + chunk_size) for start in range(0, gene_count, chunk_size))
    results = zip(*ahead(function, chunks, MAX_THREADS), strict=True)
    return [np.concatenate(arrays, axis=-1) for arrays in results]


def _refit_genes(
    design: glm.BlockDesign, counts: Array, dispersion: Array, log_means: Array, effects: Array
) -> _GeneFits:
    log_means, changes = glm.fit_glm(design, counts, dispersion, log_means)
    effects = effects + changes[-1]
    means = np.exp(log_means)
    weights = glm.compute_fisher_weights(means, dispersion)
    sensitivities, leverages = glm.NormalEquations(design, weights).compute_influence()
    residuals = counts / means - 1
    residual_fractions = np.maximum(1 - leverages, 1e-3)
    variance_terms = sensitivities**2 / weights
    variances = variance_terms.sum(axis=0)

    linear_shifts = np.sign(effects) * sensitivities * residuals / residual_fractions
    is_checked = linear_shifts.max(axis=0) > _MIN_CHECKED_SHIFT_IN_ERRORS * np.sqrt(variances)
    genes = np.flatnonzero(is_checked)
    shifts = np.zeros_like(effects)
    if genes.size:
        sample_weights = np.ones((len(counts), genes.size))
        sample_weights[linear_shifts.argmax(axis=0)[genes], np.arange(genes.size)] = _REMOVED_WEIGHT
        _, changes = glm.fit_glm(
            design, counts[:, genes], dispersion[genes], log_means[:, genes], sample_weights
        )
        shifts[genes] = (-np.sign(effects[genes]) * changes[-1]).clip(0)
    return _GeneFits(
        log_means=log_means,
        effects=effects,
        poisson_variances=(sensitivities**2 / means).sum(axis=0),
        variance_slopes=(sensitivities**2).sum(axis=0),
        variance_fractions=(variance_terms / variances).astype(np.float32),
        squared_residuals=(residuals**2 * weights / residual_fractions).astype(np.float32),
        shifts=shifts,
    )


def _compute_variance_inflation(fits: _GeneFits, degrees_of_freedom: int) -> Array:
    """A factor of at least 1 for what the negative binomial misses of each effect's variance.

    Noisy samples may have more than their share of the weight, and a gene's counts may have a
    heavier tail, which its sandwich variance shows if there are enough `degrees_of_freedom`.
    """
    noise_levels = np.minimum(fits.squared_residuals, _MAX_SQUARED_RESIDUAL).mean(axis=1) + 1e-12
    sample_factors = (noise_levels / noise_levels.mean()) @ fits.variance_fractions
    sandwich_factors = np.einsum("sg,sg->g", fits.variance_fractions, fits.squared_residuals)
    weight = degrees_of_freedom / (degrees_of_freedom + _SANDWICH_PRIOR_DEGREES_OF_FREEDOM)
    return np.maximum(sample_factors, 1 + weight * (sandwich_factors - 1).clip(0)).astype(float)


def _compute_log_tail(statistics: Array, variance_ratios: Array, posterior: Array) -> Array:
    """The log probability that a normal exceeds `statistics`, averaged over its variance."""
    scaled = -statistics[:, None] / np.sqrt(variance_ratios)
    tails = np.einsum("gk,gk->g", posterior, ndtr(scaled))
    # The fallback orders the genes whose p-value underflows.
    typical = log_ndtr(np.einsum("gk,gk->g", posterior, scaled))
    return np.log(tails, out=typical, where=tails > 0)


def estimate_effects(design: glm.BlockDesign, counts: Array, threshold: float = 0) -> Effects:
    """Fit each gene, and test whether its effect exceeds `threshold` in absolute value."""
    gene_count = counts.shape[1]
    size_factors = compute_size_factors(counts)[:, None]
    prior_counts = _PRIOR_COUNT * size_factors / size_factors.sum()
    block_sizes = design.indicator @ size_factors

    def fit_initial(genes: slice) -> tuple[Array, ...]:
        smoothed = counts[:, genes] + prior_counts
        block_rates = design.indicator @ smoothed / block_sizes
        initial = np.log(block_rates[design.blocks] * size_factors)
        dispersion = np.full(smoothed.shape[1], _INITIAL_DISPERSION)
        log_means, coefficients = glm.fit_glm(design, smoothed, dispersion, initial)
        profile = dispersions.compute_profile_likelihood(
            design, counts[:, genes], np.exp(log_means)
        )
        return log_means, coefficients[-1], profile

    log_means, effects, profile = _map_gene_chunks(fit_initial, design, gene_count)
    posterior = dispersions.compute_posterior(profile, np.log(counts.sum(axis=0) + 1))
    dispersion = np.exp(posterior @ np.log(DISPERSION_GRID))

    def refit(genes: slice) -> _GeneFits:
        smoothed = counts[:, genes] + prior_counts
        return _refit_genes(
            design, smoothed, dispersion[genes], log_means[:, genes], effects[genes]
        )

    fits = _GeneFits(*_map_gene_chunks(refit, design, gene_count))
    inflation = _compute_variance_inflation(fits, design.residual_degrees_of_freedom)
    variances = fits.poisson_variances + fits.variance_slopes * (posterior @ DISPERSION_GRID)
    min_errors = np.maximum(fits.shifts / _MAX_SHIFT_IN_ERRORS, 1e-9)
    errors = np.maximum(np.sqrt(inflation * variances), min_errors)
    estimates = fits.effects - estimate_null_effect(fits.effects, errors)
    null_design = glm.BlockDesign(design.blocks, design.columns[:, :-1])

    def compute_log_tails(genes: slice) -> tuple[Array, ...]:
        smoothed = counts[:, genes] + prior_counts
        alpha = dispersion[genes]
        signs = np.where(estimates[genes] < 0, -1, 1)
        maximum = glm.compute_log_likelihood(smoothed, fits.log_means[:, genes], alpha)
        log_tails = []
        for bound in boundaries:
            excess = abs(estimates[genes]) - bound
            initial = fits.log_means[:, genes] - design.columns[:, -1:] * signs * excess
            null_fit, _ = glm.fit_glm(null_design, smoothed, alpha, initial)
            deviances = 2 * (maximum - glm.compute_log_likelihood(smoothed, null_fit, alpha))
            statistics = np.sign(excess) * np.sqrt(deviances.clip(0) / inflation[genes])
            # The statistic's variance is linear in the dispersion, and is 1 at the fitted value.
            weights = glm.compute_fisher_weights(np.exp(null_fit), alpha)
            slopes = (weights**2).sum(axis=0) / weights.sum(axis=0)
            ratios = 1 + slopes[:, None] * (DISPERSION_GRID - alpha[:, None])
            log_tail = _compute_log_tail(statistics, ratios.clip(1e-9), posterior[genes])
            outlier_floor = np.where(excess > 0, log_ndtr(-excess / min_errors[genes]), -np.inf)
            log_tails.append(np.maximum(log_tail, outlier_floor))
        return tuple(log_tails)

    boundaries = (0.0, threshold, -threshold) if threshold else (0.0,)
    log_tails = _map_gene_chunks(compute_log_tails, design, gene_count)
    scores = np.sign(estimates) * abs(ndtri_exp(log_tails[0]))
    p_values = np.exp(log_tails[1:]).sum(axis=0) if threshold else 2 * np.exp(log_tails[0])
    return Effects(estimates, errors, scores, np.minimum(p_values, 1))
