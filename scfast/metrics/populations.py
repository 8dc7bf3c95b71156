"""Purity and batch mixing of each labelled population, from its cells' nearest neighbors."""

from typing import Any

import numpy as np
import pandas as pd

from scfast.errors import InputError, check_whole
from scfast.graph.neighbors import query
from scfast.inputs import as_labels, as_matrix
from scfast.metrics.worst_population import MIN_POPULATION_SIZE
from scfast_kernels.arrays import beside, to_host
from scfast_kernels.jit import Array

NEIGHBOR_COUNT = 15
_MAX_QUERIES_PER_POPULATION = 2000


def _find_other_neighbors(z: Array, rows: Array) -> Array:
    """The indices of each row's nearest cells, without the row itself, on the host."""
    column_count = min(NEIGHBOR_COUNT + 1, len(z))
    indices = to_host(query(z, z[beside(rows, z)], column_count)[0])
    is_excluded = indices == rows[:, None]
    is_excluded[~is_excluded.any(axis=1), -1] = True  # duplicates can displace the row itself
    return indices[~is_excluded].reshape(len(rows), column_count - 1)


def _divide_sums(codes: Array, numerators: Array, denominators: Array) -> Array:
    """For each code, the ratio of the two sums; NaN where the second is 0."""
    totals = np.bincount(codes, denominators)
    return np.bincount(codes, numerators) / np.where(totals > 0, totals, np.nan)


def score_populations(z: Any, labels: Any, batches: Any = None, *, seed: int = 0) -> pd.DataFrame:
    """A row for each label, worst first: `population`, `n_cells`, `n_batches`, `purity`, `mixing`.

    `purity` is the fraction of a cell's 15 nearest cells that have its label. `mixing` is the
    number of those same-label neighbors that are from another batch, over the number expected if
    the population's batches were perfectly mixed. It is NaN for a population in one batch.

    Rows are sorted by the lower of the two, with populations of under 10 cells last. Cells with no
    label are left out. About 2,000 cells of a larger population are scored, against all cells.
    """
    check_whole("seed", seed, 0)
    z = as_matrix(z)
    populations = as_labels(labels, None, len(z))
    batch_labels = as_labels(np.zeros(len(z), int) if batches is None else batches, None, len(z))
    if batch_labels.n_missing:
        raise InputError(f"{batch_labels.n_missing:,} cells have no batch. Fill those values in.")
    codes = to_host(populations.codes)
    labelled_rows = np.flatnonzero(codes < len(populations.names))
    if len(labelled_rows) < 2:
        raise InputError(f"Purity needs 2 cells with labels; there are {len(labelled_rows)}.")
    if populations.n_missing:
        z = z[beside(labelled_rows, z)]
    codes = codes[labelled_rows]
    batch_codes = to_host(batch_labels.codes)[labelled_rows]
    sizes = to_host(populations.sizes)

    random_values = np.random.default_rng(seed).random(len(codes))
    rows = np.flatnonzero(random_values * sizes[codes] < _MAX_QUERIES_PER_POPULATION)
    neighbors = _find_other_neighbors(z, rows)
    row_codes = codes[rows]
    peer_counts = sizes[row_codes] - 1
    has_same_label = codes[neighbors] == row_codes[:, None]
    # A population of n cells can fill only the first n - 1 columns.
    is_counted = np.arange(neighbors.shape[1]) < peer_counts[:, None]
    purity = _divide_sums(
        row_codes, (has_same_label & is_counted).sum(axis=1), is_counted.sum(axis=1)
    )

    batch_count = len(batch_labels.names)
    group_indices, group_keys = pd.factorize(codes.astype(np.int64) * batch_count + batch_codes)
    group_sizes = np.bincount(group_indices)[group_indices[rows]]
    expected_fractions = (sizes[row_codes] - group_sizes) / np.maximum(peer_counts, 1)
    is_other_batch = batch_codes[neighbors] != batch_codes[rows, None]
    mixing = _divide_sums(
        row_codes,
        (has_same_label & is_other_batch).sum(axis=1),
        has_same_label.sum(axis=1) * expected_fractions,
    )
    table = pd.DataFrame(
        {
            "population": populations.names,
            "n_cells": sizes,
            "n_batches": np.bincount(group_keys // batch_count),
            "purity": purity,
            "mixing": mixing,
        }
    )
    order = np.lexsort((np.fmin(purity, mixing), sizes < MIN_POPULATION_SIZE))
    return table.iloc[order].reset_index(drop=True)
