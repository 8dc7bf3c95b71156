"""UMAP layouts of the sample of cells that a report draws, before and after integration."""

import numpy as np
import pandas as pd
from scipy import sparse

from scfast import graph
from scfast.data.cell_reader import CellReader
from scfast.data.filters import passing
from scfast.data.packed import make_shuffled_indices
from scfast.metrics.sparse_rows import log_normalise, median_library, row_totals
from scfast.metrics.warm import UNINTEGRATED_DIMENSION_COUNT
from scfast_kernels.arrays import beside, to_host
from scfast_kernels.jit import Array

SAMPLE_SIZE = 10_000
MIN_CELL_COUNT = 10  # a report draws no cells if there are fewer
_EPOCH_COUNT = 200
_NEIGHBOR_COUNT = 15
_EXTRA_COMPONENT_COUNT = 12
_POWER_ITERATION_COUNT = 3


def list_usable_rows(obs: pd.DataFrame) -> Array:
    """The cells that are neither filtered nor empty."""
    rows = passing(obs)
    return np.arange(len(obs)) if rows is None else rows


def sample_rows(obs: pd.DataFrame) -> Array:
    """A sorted random sample of the usable cells, which lies in the first blocks of a store."""
    rows = list_usable_rows(obs)
    if len(rows) <= SAMPLE_SIZE:
        return rows
    shuffled_indices = make_shuffled_indices(len(obs))[rows]
    return np.sort(rows[np.argpartition(shuffled_indices, SAMPLE_SIZE)[:SAMPLE_SIZE]])


def compute_layout(points: Array) -> Array:
    """On the device of `points`. The result is on the host."""
    connectivities = graph.connectivities(*graph.knn(points, min(_NEIGHBOR_COUNT, len(points))))
    return to_host(graph.umap(connectivities, z=points, epochs=_EPOCH_COUNT))


def compute_principal_components(counts: sparse.csr_matrix) -> Array:
    """Of log-normalised counts, by randomized SVD (Halko, Martinsson and Tropp 2011)."""
    values = log_normalise(counts, median_library(row_totals(counts)))
    means = np.ravel(values.mean(axis=0))
    column_count = UNINTEGRATED_DIMENSION_COUNT + _EXTRA_COMPONENT_COUNT
    axes = np.random.default_rng(0).standard_normal((len(means), column_count), np.float32)
    for _ in range(_POWER_ITERATION_COUNT):
        # The scores have zero mean, so the second product needs no centering.
        axes = np.linalg.qr(values.T @ (values @ axes - means @ axes))[0]
    scores = values @ axes - means @ axes
    rotation = np.linalg.svd(scores, full_matrices=False)[2]
    return scores @ rotation[:UNINTEGRATED_DIMENSION_COUNT].T


def compute_unintegrated_layout(reader: CellReader, rows: Array, device_array: Array) -> Array:
    """Of the principal components of these cells' counts, on the device of `device_array`."""
    mask = np.zeros(len(reader.shuffled_rows), bool)
    mask[rows] = True
    row_chunks, count_chunks = zip(*reader.read_cells(mask), strict=True)
    components = compute_principal_components(sparse.vstack(count_chunks, format="csr"))
    return compute_layout(beside(components[np.argsort(np.concatenate(row_chunks))], device_array))
