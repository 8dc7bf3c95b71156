"""The numerical parts of the sample-level test, against dense or SciPy calculations."""

import numpy as np
import pytest
from scipy import optimize, stats

from scfast.analysis.samples import dispersions, glm
from scfast.analysis.samples.likelihood_ratio import estimate_effects
from scfast.analysis.samples.normalization import compute_size_factors


def make_problem(seed):
    """A block design, its dense matrix, and counts of 5 genes."""
    rng = np.random.default_rng(seed)
    blocks = rng.permutation(np.arange(24) % (1 + seed))
    columns = rng.normal(size=(24, seed))
    dense = np.column_stack([np.eye(1 + seed)[blocks], columns])
    means = np.exp(dense @ rng.normal(0, 0.5, (dense.shape[1], 5)) + [0, 1, 3, 6, 9])
    return glm.BlockDesign(blocks, columns), dense, rng.negative_binomial(3, 3 / (3 + means)) + 0.0


@pytest.mark.parametrize("seed", range(6))
def test_the_fit_maximizes_the_likelihood(seed):
    design, dense, counts = make_problem(seed)
    counts += 0.1
    dispersion = np.array([0.01, 0.1, 5, 0.3, 1])
    log_means, coefficients = glm.fit_glm(design, counts, dispersion, np.zeros_like(counts))
    for gene, shape in enumerate(1 / dispersion):

        def compute_loss(parameters, y=counts[:, gene], shape=shape):
            predictor = dense @ parameters
            return ((y + shape) * np.logaddexp(predictor, np.log(shape)) - y * predictor).sum()

        expected = optimize.minimize(compute_loss, np.zeros(dense.shape[1]), jac="3-point").x
        np.testing.assert_allclose(log_means[:, gene], dense @ expected, atol=1e-3)
        np.testing.assert_allclose(coefficients[:, gene], expected[1 + seed :], atol=1e-3)


@pytest.mark.parametrize("seed", range(1, 6))
def test_influence_and_profile_likelihood_equal_dense_calculations(seed):
    design, dense, counts = make_problem(seed)
    means = np.random.default_rng(seed).uniform(0.5, 2, counts.shape) * (counts + 1)
    sensitivities, leverages = glm.NormalEquations(design, means).compute_influence()
    profile = dispersions.compute_profile_likelihood(design, counts, means)
    for gene, mean in enumerate(means.T):
        projection = np.linalg.solve(dense.T * mean @ dense, dense.T * mean)
        np.testing.assert_allclose(sensitivities[:, gene], projection[-1], atol=1e-7)
        np.testing.assert_allclose(leverages[:, gene], np.diag(dense @ projection), atol=1e-7)
        expected = [
            stats.nbinom.logpmf(counts[:, gene], 1 / alpha, 1 / (1 + alpha * mean)).sum()
            - np.linalg.slogdet(dense.T * (mean / (1 + alpha * mean)) @ dense)[1] / 2
            for alpha in dispersions.DISPERSION_GRID[::8]
        ]
        np.testing.assert_allclose(np.diff(profile[:, gene]), np.diff(expected), atol=1e-4)


def test_size_factors_need_no_gene_that_every_sample_has():
    rng = np.random.default_rng(0)
    expected = rng.lognormal(0, 1, 200)
    counts = rng.poisson(expected[:, None] * rng.lognormal(2, 1, 400)).astype(float)
    counts[np.arange(400) % 200, np.arange(400)] = 0
    counts[:100, 0] *= 1000  # one gene then has most of these samples' counts
    errors = np.log(compute_size_factors(counts) / expected)
    assert abs(errors[:100].mean() - errors[100:].mean()) < 0.05
    assert errors.std() < 0.1


@pytest.mark.parametrize("group_size", [3, 20])
def test_one_sample_makes_no_discovery_but_an_absent_gene_does(group_size):
    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(30, 30 / 130, (2 * group_size, 600)).astype(float)
    counts[0, :3] *= [20, 100, 10_000]
    counts[1:, 3] = 0
    counts[:group_size, 4] = 0
    is_tested = np.arange(2 * group_size)[:, None] < group_size
    design = glm.BlockDesign(np.zeros(2 * group_size, int), is_tested - 0.5)
    effects = estimate_effects(design, counts)
    assert effects.p_values[:4].min() > 0.01
    assert effects.p_values[4] < 1e-4
    assert np.isfinite(effects).all()
