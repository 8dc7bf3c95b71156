"""Multinomial logistic regression on a sparse matrix, with an L2 penalty."""

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import log_softmax

from scfast_kernels.jit import Array

_PENALTY = 10.0  # times half the squared weights, beside the cross-entropy summed over cells
_BIAS_PENALTY = 0.01  # keeps the bias of a label with no cell finite
_MAX_ITERATION_COUNT = 60
_TOLERANCE = 1e-4  # on the relative decrease of the loss in one iteration


def fit_logistic_regression(
    features: csr_matrix, codes: Array, cell_weights: Array, initial: Array
) -> Array:
    """The coefficients (features + 1, labels), with the biases last, by L-BFGS from `initial`."""
    from scipy.optimize import minimize  # slow to import

    rows = np.arange(len(codes))
    cell_weights = cell_weights.astype(np.float32)
    # Centred features make the problem far better conditioned.
    means = (features.T @ cell_weights) / cell_weights.sum()
    penalties = np.append(np.full(len(means), _PENALTY), _BIAS_PENALTY).astype(np.float32)[:, None]

    def compute_loss(flat: Array) -> tuple[float, Array]:
        parameters = flat.reshape(initial.shape).astype(np.float32)
        weights = parameters[:-1]
        biases = parameters[-1] - means @ weights
        log_probabilities = log_softmax(features @ weights + biases, axis=1)
        errors = np.exp(log_probabilities)
        errors[rows, codes] -= 1
        errors *= cell_weights[:, None]
        error_sums = errors.sum(axis=0)
        weight_gradient = features.T @ errors - np.outer(means, error_sums)
        gradient = np.vstack([weight_gradient, error_sums]) + penalties * parameters
        loss = -np.sum(cell_weights * log_probabilities[rows, codes], dtype=float)
        return loss + np.sum(
            penalties * np.square(parameters), dtype=float
        ) / 2, gradient.ravel().astype(float)

    start = initial.astype(float)
    start[-1] += means @ initial[:-1]
    options = {"maxiter": _MAX_ITERATION_COUNT, "ftol": _TOLERANCE, "maxcor": 5}
    result = minimize(compute_loss, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    coefficients = result.x.reshape(initial.shape).astype(np.float32)
    coefficients[-1] -= means @ coefficients[:-1]
    return coefficients
