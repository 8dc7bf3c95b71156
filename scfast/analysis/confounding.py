"""How much information about a comparison of cells is left once covariates are corrected for.

It is the fraction of the variance of the group's indicator that the covariates do not explain.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from scfast.analysis.contrasts import Contrasts
from scfast.errors import InputError, listing
from scfast_kernels.jit import Array

_MIN_INFORMATION = 0.2  # a variance inflation factor of 5
_MAX_BIN_COUNT = 10  # of a numeric covariate
_MIN_MEAN_LEVEL_SIZE = 20  # cells


class CellCovariates(NamedTuple):
    """Each cell's value of each covariate, by name."""

    categorical: dict[str, Array]
    numeric: dict[str, Array]

    def select_cells(self, mask: Array) -> "CellCovariates":
        return CellCovariates(*({name: x[mask] for name, x in part.items()} for part in self))

    def select_covariate(self, name: str) -> "CellCovariates":
        return CellCovariates(*({name: part[name]} if name in part else {} for part in self))


def _cross_codes(code_columns: list[Array], cell_count: int) -> Array:
    """A code from 0 for each combination that occurs."""
    combined = np.zeros(cell_count, np.int64)
    for codes in code_columns:
        combined = pd.factorize(combined * (int(codes.max()) + 1) + codes)[0]
    return combined


def compute_covariate_levels(covariates: CellCovariates, cell_count: int) -> Array:
    """A code for each combination of categories and of quantile bins of the numeric covariates."""
    levels = _cross_codes(list(covariates.categorical.values()), cell_count)
    if not covariates.numeric:
        return levels
    affordable_count = cell_count / (levels.max() + 1) / _MIN_MEAN_LEVEL_SIZE
    bin_count = int(np.clip(affordable_count ** (1 / len(covariates.numeric)), 1, _MAX_BIN_COUNT))
    bins = [
        (pd.Series(values).rank().to_numpy() * bin_count / (cell_count + 1)).astype(int)
        for values in covariates.numeric.values()
    ]
    return _cross_codes([levels, *bins], cell_count)


def _measure_information(indicator: Array, levels: Array, numeric: Array, orders: Array) -> float:
    """`numeric` is (covariates, cells), and `orders` sorts the cells by level and each of them."""
    sizes = np.bincount(levels)

    def subtract_level_means(values: Array) -> Array:
        return values - (np.bincount(levels, values) / np.maximum(sizes, 1))[levels]

    degrees_of_freedom = len(levels) - np.count_nonzero(sizes)
    if not degrees_of_freedom:
        return 0.0
    residuals = subtract_level_means(indicator)
    if 0 < len(numeric) < degrees_of_freedom:
        columns = np.column_stack([subtract_level_means(values) for values in numeric])
        residuals -= columns @ np.linalg.lstsq(columns, residuals)[0]
        degrees_of_freedom -= len(numeric)
    variances = [residuals @ residuals / degrees_of_freedom]
    # A decoder is not linear. Differences of neighbors (Rice 1984) allow any smooth function.
    for order in orders:
        differences = np.diff(indicator[order])[np.diff(levels[order]) == 0]
        variances.append(np.mean(differences**2) / 2)
    return float(min(variances) / indicator.var(ddof=1))


def measure_information(covariates: CellCovariates, contrasts: Contrasts) -> Array:
    """For each tested group: about 1 if the covariates are independent of it, 0 if they fix it."""
    cell_count = len(contrasts.codes)
    levels = _cross_codes(list(covariates.categorical.values()), cell_count)
    numeric = np.array(list(covariates.numeric.values()), float).reshape(-1, cell_count)
    # Ties are in random order, since inputs are often sorted by group.
    tie_breakers = np.random.default_rng(0).random(cell_count)
    orders = [np.lexsort((tie_breakers, values, levels)) for values in numeric]
    fractions = []
    for group in contrasts.tested:
        is_compared = contrasts.codes >= 0
        if contrasts.reference is not None:
            is_compared = np.isin(contrasts.codes, [group, contrasts.reference])
        indices = np.cumsum(is_compared) - 1
        fraction = _measure_information(
            (contrasts.codes[is_compared] == group).astype(float),
            levels[is_compared],
            numeric[:, is_compared],
            [indices[order[is_compared[order]]] for order in orders],
        )
        fractions.append(fraction)
    return np.array(fractions)


class ConfoundingError(InputError):
    """A model has corrected for what a comparison is about."""


def check_confounding(covariates: CellCovariates, contrasts: Contrasts) -> None:
    names = [*covariates.categorical, *covariates.numeric]
    if not names:
        return
    fractions = measure_information(covariates, contrasts)
    is_confounded = fractions < _MIN_INFORMATION
    if not is_confounded.any():
        return
    causes = [
        name
        for name in names
        if measure_information(covariates.select_covariate(name), contrasts).min()
        < _MIN_INFORMATION
    ]
    groups = listing(contrasts.names[group] for group in contrasts.tested[is_confounded])
    raise ConfoundingError(
        f"The groups {groups} of {contrasts.key!r} share no {listing(causes or names)} with what "
        "they are compared with, or too little: the model's correction leaves "
        f"{fractions.min():.0%} of the information, and a test needs {_MIN_INFORMATION:.0%}. To "
        "compare conditions, name the column of donors or samples with --sample-key (sample_key=), "
        f"which needs 2 of each. For markers, name other groups, or use Wilcoxon's test (no model, "
        "or --method wilcoxon), which corrects for nothing and describes only these cells."
    )
