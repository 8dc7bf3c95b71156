"""The parts of label transfer, each against an independent reference."""

import numpy as np
import pytest
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression

from scfast.labeling.fingerprints import Fingerprints, hash_rows
from scfast.labeling.logistic_regression import fit_logistic_regression
from scfast.labeling.novelty import _compute_baselines
from scfast.labeling.profiles import estimate_profiles
from scfast.labeling.reference import _sample_labels


def test_logistic_regression_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    codes = rng.integers(4, size=600)
    features = np.log1p(rng.poisson(rng.gamma(8, 0.2, (4, 40))[codes])).astype("f")
    weights = rng.uniform(0.5, 1.5, 600)
    fitted = fit_logistic_regression(
        sparse.csr_matrix(features), codes, weights, np.zeros((41, 4), "f")
    )
    oracle = LogisticRegression(alpha=10, tol=1e-8, max_iter=1000).fit(features, codes, weights)
    probabilities = special.softmax(features @ fitted[:-1] + fitted[-1], axis=1)
    np.testing.assert_allclose(probabilities, oracle.predict_proba(features), atol=0.02)


def test_profiles_are_means_with_standard_errors_and_ignore_a_doublet():
    rng = np.random.default_rng(0)
    counts = rng.poisson(4, (90, 50)).astype("f")
    counts[:, 0] = 0
    groupings = np.column_stack([np.arange(90) % 2, np.where(np.arange(90) < 40, 2, -1)])

    def estimate_in_chunks():
        chunks = [
            (groupings[i : i + 30], sparse.csr_matrix(counts[i : i + 30])) for i in (0, 30, 60)
        ]
        return estimate_profiles(lambda: chunks, np.array([45, 45, 40]), 50)

    rates = 1e4 * counts / counts.sum(axis=1, keepdims=True)
    profiles = estimate_in_chunks()
    for group, rows in enumerate([rates[::2], rates[1::2], rates[:40]]):
        np.testing.assert_allclose(profiles.rates[group], rows.mean(axis=0), rtol=1e-5)
        errors = rows.std(axis=0, ddof=1) / np.sqrt(len(rows))
        assert np.median(profiles.errors[group, 1:] / errors[1:]) == pytest.approx(1, abs=0.1)
    counts[0, 0] = 200  # its plain mean would be a rate of 110
    assert estimate_in_chunks().rates[0, 0] < 3


@pytest.mark.parametrize("label_count", [2, 3, 4, 7])
def test_a_baseline_is_the_median_of_the_other_labels(label_count):
    values = np.random.default_rng(label_count).integers(4, size=(label_count, 200)).astype("f")
    labels = np.arange(label_count)[::-1]
    expected = [np.median(np.delete(values, label, axis=0), axis=0) for label in labels]
    np.testing.assert_array_equal(_compute_baselines(values, labels, 1), expected)


def test_the_sample_keeps_small_labels_whole_and_limits_large_ones_equally():
    codes = np.random.default_rng(0).permutation(np.repeat(range(4), [5, 4000, 95, 900]))
    assert np.bincount(codes[_sample_labels(codes, 1000)]).tolist() == [5, 450, 95, 450]
    assert _sample_labels(codes, 5000).all()


def test_fingerprints_match_identical_counts_only():
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.5, (3000, 100)).astype("f")
    codes = rng.integers(5, size=3000)
    fingerprints = Fingerprints.from_chunks(map(sparse.csr_matrix, np.split(counts, 3)), codes)
    np.testing.assert_array_equal(
        fingerprints.find_labels(hash_rows(sparse.csr_matrix(counts))), codes
    )
    counts[np.arange(3000), rng.integers(100, size=3000)] += 1
    assert (fingerprints.find_labels(hash_rows(sparse.csr_matrix(counts))) == -1).all()
