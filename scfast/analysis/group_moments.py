"""Moments of log-normalised expression within groups of cells, from a sample of each group."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from scfast.data.cell_reader import CellReader
from scfast.metrics.sparse_rows import log_normalise
from scfast_kernels.jit import Array

_TARGET_LIBRARY_SIZE = 1000  # over the model's genes
_MAX_PROFILE_VALUES = 1 << 22  # groups x dimensions
_MIN_DIMENSION_COUNT = 128


class GeneMoments(NamedTuple):
    """Each is (groups, genes)."""

    means: Array
    mean_squares: Array
    detected_fractions: Array


class GroupProfiles(NamedTuple):
    means: Array  # (groups, dimensions)
    noise: Array  # the expected squared distance of each mean from its true value


def make_indicator(codes: Array, code_count: int, weights: Array = 1) -> csr_matrix:
    """The (codes, items) matrix whose product with a matrix sums its weighted rows by code."""
    values = np.broadcast_to(weights, codes.shape).astype(np.float32)
    return csr_matrix((values, (codes, np.arange(len(codes)))), (code_count, len(codes)))


def _read_sample(
    reader: CellReader, codes: Array, sample_size: int
) -> Iterator[tuple[Array, csr_matrix]]:
    """The codes and the log-normalised expression of each chunk."""
    for rows, chunk in reader.read_cells(reader.sample_groups(codes, sample_size)):
        yield codes[rows], log_normalise(chunk.astype(np.float32, copy=False), _TARGET_LIBRARY_SIZE)


def _add_rows(sums: Array, codes: Array, values: csr_matrix) -> None:
    present_codes, local_codes = np.unique(codes, return_inverse=True)
    sums[present_codes] += (make_indicator(local_codes, len(present_codes)) @ values).toarray()


def compute_gene_moments(
    reader: CellReader, codes: Array, group_count: int, sample_size: int
) -> GeneMoments:
    """`codes` has each cell's group, or -1."""
    sums = np.zeros((3, group_count, reader.gene_count), np.float32)
    cell_counts = np.zeros(group_count, np.float32)
    for chunk_codes, values in _read_sample(reader, codes, sample_size):
        cell_counts += np.bincount(chunk_codes, minlength=group_count)
        for total, terms in zip(sums, (values, values.power(2), values.sign()), strict=True):
            _add_rows(total, chunk_codes, terms)
    return GeneMoments(*(sums / np.maximum(cell_counts, 1)[:, None]))


def _make_count_sketch(gene_count: int, dimension_count: int) -> csr_matrix:
    """A (genes, dimensions) projection that preserves inner products in expectation."""
    rng = np.random.default_rng(0)
    dimensions = rng.permutation(gene_count) % dimension_count
    return make_indicator(dimensions, dimension_count, rng.choice([-1, 1], gene_count)).T.tocsr()


def compute_group_profiles(
    reader: CellReader, codes: Array, group_count: int, sample_size: int
) -> GroupProfiles:
    """The dimensions are the genes, or a random projection of them if there are many groups."""
    dimension_count = max(_MAX_PROFILE_VALUES // group_count, _MIN_DIMENSION_COUNT)
    dimension_count = min(dimension_count, reader.gene_count)
    is_projected = dimension_count < reader.gene_count
    sketch = _make_count_sketch(reader.gene_count, dimension_count)
    means = np.zeros((group_count, dimension_count), np.float32)
    squared_norms = np.zeros(group_count)
    cell_counts = np.zeros(group_count)
    for chunk_codes, gene_values in _read_sample(reader, codes, sample_size):
        values = gene_values @ sketch if is_projected else gene_values
        _add_rows(means, chunk_codes, values)
        cell_norms = csr_matrix((values.data**2, values.indices, values.indptr), values.shape)
        squared_norms += np.bincount(chunk_codes, np.ravel(cell_norms.sum(axis=1)), group_count)
        cell_counts += np.bincount(chunk_codes, minlength=group_count)
    cell_counts = np.maximum(cell_counts, 1)
    means /= cell_counts[:, None]
    variances = squared_norms / cell_counts - np.einsum("ij,ij->i", means, means)
    return GroupProfiles(means, np.maximum(variances, 0) / np.maximum(cell_counts - 1, 1))
