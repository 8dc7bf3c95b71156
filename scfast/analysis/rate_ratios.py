"""Fold changes between two sets of cells, and their tests, from weighted sums of counts."""

from typing import NamedTuple

import numpy as np
from scipy.special import betainc, expit

from scfast.analysis.contrasts import p_values
from scfast_kernels.jit import Array

_PRIOR_COUNT = 0.5  # which removes the bias of the logarithm of a Poisson count
_MIN_DETECTION_COUNT = 3  # cells with a count, on the side where the gene is higher
_MAX_EXACT_COUNT = 50  # the normal approximation suffices if both sides have more
# Added to a score's error (Tusher et al. 2001), or slight changes of abundant genes would rank
# above markers. It is a log2 fold change of 0.1.
_SCORE_ERROR_FLOOR = 0.1 * np.log(2)
EPSILON = 1e-30


class SideCounts(NamedTuple):
    """One side of each comparison. Arrays broadcast to (tested groups, genes)."""

    totals: Array  # weighted sums of counts
    exposures: Array  # a gene's corrected fraction of the counts is its total over this
    variances: Array  # of the totals
    count_weights: Array  # what one count typically adds to a total
    detection_counts: Array  # cells with a count


def compute_residual_squares(
    totals: Array, libraries: Array, squares: Array, products: Array, library_squares: Array
) -> Array:
    """The sum of squares about one fraction of each cell's library, and at least Poisson's.

    The arguments are sums over cells of x, l, x * x, x * l and l * l, for counts x and libraries l.
    """
    fractions = totals / np.maximum(libraries, EPSILON)
    return np.maximum(squares - 2 * fractions * products + fractions**2 * library_squares, totals)


def _compute_exact_p_values(sides: list[SideCounts], is_higher: Array, threshold: float) -> Array:
    """The conditional binomial test where a side has few independent counts, and 0 elsewhere.

    Both sides get the larger overdispersion: one may lack a gene's rare bursts only by chance.
    """
    overdispersions = [
        side.variances / (side.totals * side.count_weights + EPSILON) for side in sides
    ]
    overdispersion = np.maximum(*overdispersions).clip(1)
    counts = [side.totals / (side.count_weights * overdispersion) for side in sides]
    log_exposures = [np.log(side.exposures / side.count_weights) for side in sides]
    is_sparse = (np.minimum(*counts) < _MAX_EXACT_COUNT) & (np.maximum(*counts) > 0)
    higher = np.where(is_higher, *counts)[is_sparse]
    lower = np.where(is_higher, *counts[::-1])[is_sparse]
    log_odds = (np.where(is_higher, 1, -1) * np.subtract(*log_exposures))[is_sparse]
    tails = [
        betainc(higher + EPSILON, lower + 1, expit(log_odds + bound))
        for bound in {threshold, -threshold}
    ]
    exact = np.zeros(is_sparse.shape)
    exact[is_sparse] = np.minimum(2 * np.mean(tails, axis=0), 1)
    return exact


def compare_rates(
    sides: list[SideCounts], added_variance: Array, threshold: float
) -> dict[str, Array]:
    """The columns of the table, for a group and its reference. `threshold` is in log2."""
    group, reference = sides
    has_exposure = (group.exposures > 0) & (reference.exposures > 0)
    sides = [
        side._replace(
            exposures=np.where(has_exposure, side.exposures, 1),
            count_weights=np.where(has_exposure, side.count_weights, 1),
        )
        for side in (group, reference)
    ]
    pooled_rates = (group.totals + reference.totals) / (sides[0].exposures + sides[1].exposures)
    log_rates = []
    variance = added_variance
    for side in sides:
        # A side in which no count is expected must not seem higher for its prior count.
        prior = np.minimum(_PRIOR_COUNT * side.count_weights, pooled_rates * side.exposures)
        log_rates.append(np.log((side.totals + prior) / side.exposures + EPSILON))
        smoothed_variance = side.variances + side.count_weights**2
        variance = variance + smoothed_variance / (side.totals + side.count_weights) ** 2
    changes = np.where(has_exposure, np.subtract(*log_rates), 0)
    errors = np.where(has_exposure, np.sqrt(variance), np.inf)
    is_higher = np.asarray(changes > 0)
    detection_counts: Array = np.where(
        is_higher, group.detection_counts, reference.detection_counts
    )
    is_supported = has_exposure & (detection_counts >= _MIN_DETECTION_COUNT)
    threshold *= np.log(2)
    approximate = p_values(changes, errors, threshold)
    exact = _compute_exact_p_values(sides, is_higher, threshold)
    return {
        "scores": np.where(is_supported, changes / np.hypot(errors, _SCORE_ERROR_FLOOR), 0),
        "logfoldchanges": changes / np.log(2),
        "logfoldchange_errors": errors / np.log(2),
        "pvals": np.where(is_supported, np.maximum(approximate, exact), 1),
    }
