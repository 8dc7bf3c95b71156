"""Label probabilities from a cell's counts, and from those of its neighbours in the query.

The classifier is linear in log-normalised counts, so a cell's own evidence does not depend on
the rest of the query. Only two things do: the vote of its nearest neighbours, and the removal of
shifts that are too large for any mixture of the reference's types to explain.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix, vstack
from scipy.special import softmax

from scfast.labeling.cell_graph import normalize_counts
from scfast.labeling.logistic_regression import fit_logistic_regression
from scfast_kernels.groups import group_sums
from scfast_kernels.jit import Array

_FOLD_COUNT = 3
# Each cell is also shown with a random fraction of its counts, so that shallow queries work.
_THINNING_BOUNDS = 0.02, 0.5
_THINNED_WEIGHT = 0.15
_MIN_VOTE = 0.01  # added to the neighbours' probability, so that a rare type can outvote them
_VOTE_WEIGHT = 0.5
_LABEL_ERROR_RATE = 1e-3  # bounds the influence of one mislabelled cell on the calibration
_CALIBRATION_PRIOR_WEIGHT = 5.0
# A gene's shift of this size, in log-normalised counts, is half removed, and a larger one fully.
_SHIFT_SCALE = 0.7
_SHIFT_NOISE_VARIANCE = 10.0  # over the number of cells, it is added to the square of that scale
_MIN_BATCH_SIZE = 10  # smaller batches share one shift


def _thin_counts(counts: csr_matrix) -> csr_matrix:
    """Binomially, by a log-uniform fraction for each cell."""
    rng = np.random.default_rng(0)
    low, high = np.log(_THINNING_BOUNDS)
    fractions = np.exp(rng.uniform(low, high, counts.shape[0]))
    thinned = counts.copy()
    thinned.data[:] = rng.binomial(
        np.rint(counts.data).astype(np.int64), np.repeat(fractions, np.diff(counts.indptr))
    )
    thinned.eliminate_zeros()
    return thinned


def _compute_votes(logits: Array, neighbors: Array) -> Array:
    """The log of the neighbours' mean probabilities."""
    probabilities = softmax(logits, axis=1)
    total = sum((probabilities[column] for column in neighbors.T), np.zeros_like(probabilities))
    return np.log(total / max(neighbors.shape[1], 1) + _MIN_VOTE)


def _combine_evidence(logits: Array, votes: Array, exponents: Array) -> Array:
    return softmax(exponents[0] * logits + exponents[1] * votes, axis=1)


def _fit_exponents(logits: Array, votes: Array, codes: Array, cell_weights: Array) -> Array:
    """Of the two terms, by the likelihood of labels that the `logits` were not fitted to."""
    from scipy.optimize import minimize  # slow to import

    prior = np.array([1, _VOTE_WEIGHT])

    def compute_loss(exponents: Array) -> float:
        probabilities = _combine_evidence(logits, votes, exponents)[np.arange(len(codes)), codes]
        penalty = _CALIBRATION_PRIOR_WEIGHT * np.square(exponents - prior).sum()
        return float(penalty - cell_weights @ np.log(probabilities + _LABEL_ERROR_RATE))

    return minimize(compute_loss, prior, bounds=[(0.1, 3), (0, _VOTE_WEIGHT)], tol=1e-4).x


@dataclass(frozen=True)
class Classifier:
    coefficients: Array  # (genes + 1, labels), with the biases last
    label_means: Array  # (labels, genes), of log-normalised counts
    gene_means: Array  # (genes,), which stand in for genes that a query lacks
    exponents: Array  # of a cell's own probabilities, and of its neighbours'

    @classmethod
    def fit(
        cls, counts: csr_matrix, codes: Array, label_sizes: Array, neighbors: Array
    ) -> "Classifier":
        """`counts` are a sample of a reference that has `label_sizes` cells of each code.

        A label's total weight is the square root of its size. That keeps rare types from being
        absorbed, and assumes little about the composition of a query.
        """
        features = normalize_counts(counts)
        sample_sizes = np.bincount(codes)
        cell_weights = (np.sqrt(label_sizes) / sample_sizes)[codes]
        cell_weights /= cell_weights.mean()
        all_features = vstack([features, normalize_counts(_thin_counts(counts))], "csr")
        all_codes = np.tile(codes, 2)
        all_weights = np.concatenate([cell_weights, _THINNED_WEIGHT * cell_weights])
        initial = np.zeros((features.shape[1] + 1, len(label_sizes)), np.float32)
        folds = np.argsort(np.argsort(codes, kind="stable")) % _FOLD_COUNT
        held_out_logits = np.empty((len(codes), len(label_sizes)), np.float32)
        fold_sum = np.zeros_like(initial)
        for fold in np.unique(folds):
            is_held_out = folds == fold
            rows = np.flatnonzero(~np.tile(is_held_out, 2))
            fitted = fit_logistic_regression(
                all_features[rows], all_codes[rows], all_weights[rows], initial
            )
            held_out_logits[is_held_out] = features[is_held_out] @ fitted[:-1] + fitted[-1]
            fold_sum += fitted
        votes = _compute_votes(held_out_logits, neighbors)
        sums = group_sums(features, codes, len(label_sizes))
        return cls(
            fit_logistic_regression(all_features, all_codes, all_weights, fold_sum / _FOLD_COUNT),
            (sums / sample_sizes[:, None]).astype(np.float32),
            (sums.sum(axis=0) / len(codes)).astype(np.float32),
            _fit_exponents(held_out_logits, votes, codes, cell_weights),
        )

    def _compute_probabilities(self, logits: Array, neighbors: Array) -> Array:
        votes = _compute_votes(logits, neighbors)
        return _combine_evidence(logits, votes, self.exponents.astype(np.float32))

    def predict(
        self, counts: csr_matrix, is_measured: Array, batches: Array, neighbors: Array
    ) -> Array:
        """Probabilities (cells, labels). Genes that are not `is_measured` have no counts."""
        features = normalize_counts(counts)
        weights = self.coefficients[:-1]
        biases = self.coefficients[-1] + (self.gene_means * ~is_measured) @ weights
        logits = features @ weights + biases
        is_large = np.bincount(batches)[batches] >= _MIN_BATCH_SIZE
        batches = np.unique(np.where(is_large, batches, -1), return_inverse=True)[1]
        sizes = np.bincount(batches)[:, None]
        observed_means = group_sums(features, batches, len(sizes)) / sizes
        squared_scales = _SHIFT_SCALE**2 + _SHIFT_NOISE_VARIANCE / sizes
        probabilities = self._compute_probabilities(logits, neighbors)
        # One step: more could run away in a query of one type, as each moves its composition.
        compositions = group_sums(probabilities, batches, len(sizes)) / sizes
        expected_means = (compositions @ self.label_means) * is_measured
        # A lower depth lowers every mean, and is no shift of single genes.
        ratios = observed_means.sum(axis=1) / np.maximum(expected_means.sum(axis=1), 1e-6)
        residuals = observed_means - ratios[:, None] * expected_means
        squares = np.square(residuals)
        shifts = (residuals * squares / (squares + squared_scales)).astype(np.float32)
        shifted_logits = logits - (shifts @ weights)[batches]
        return self._compute_probabilities(shifted_logits, neighbors)
