"""Label a query against an `ExpressionReference`, one window of consecutive cells at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from scipy.sparse import csr_matrix, vstack

from scfast.data.counts import View
from scfast.data.rows import Room, Rows, cut, regroup, take_columns
from scfast.data.variable_genes import Moments
from scfast.labeling.cell_graph import build_cell_graph
from scfast.labeling.fingerprints import hash_rows
from scfast.labeling.novelty import RATE_FLOOR, score_novelty
from scfast.labeling.predictions import Predictions
from scfast.labeling.profiles import RATE_SCALE, Profiles, estimate_profiles
from scfast.labeling.reference import ExpressionReference
from scfast.memory import Budget
from scfast.metrics.sparse_rows import row_totals
from scfast_kernels.jit import Array

_MAX_WINDOW_SIZE = 20_000  # cells
_WINDOW_VALUE_BOUNDS = 2_000_000, 40_000_000  # non-zero counts
_BYTES_PER_VALUE = 40  # of a window, with its copies
_BYTES_PER_PROFILE_ENTRY = 32
_MAX_CLUSTER_COUNT = 150  # of a window, as an estimate for the memory
_MIN_UNSPLIT_SIZE = 20  # cells of a cluster
_CHUNK_VALUE_COUNT = 1 << 21
_VARIABLE_GENE_COUNT = 1000  # of the query, which join the model's genes in its graph
# Probabilities are flattened as the novelty rises: it is evidence against every label.
_NOVELTY_KNOTS = 0.4, 0.65, 0.95, 1.0, 2.0
_TRUST_KNOTS = 1.0, 0.89, 0.85, 0.4, 0.1


def _select_columns(counts: csr_matrix, columns: Array) -> csr_matrix:
    targets = np.full(counts.shape[1], -1, np.int32)
    targets[columns] = np.arange(len(columns))
    return take_columns(counts, targets, len(columns))


def _read_windows(view: View, max_value_count: int) -> Iterator[csr_matrix]:
    """Of about equal sizes, as a small last window would have poor clusters."""
    cell_count, gene_count = view.shape
    chunks = (Rows.of(chunk) for _, chunk in view.chunks())
    first = next(chunks)
    values_per_cell = max(first.data.size / (len(first.indptr) - 1), 1)
    max_size = min(_MAX_WINDOW_SIZE, 0.8 * max_value_count / values_per_cell)
    window_size = math.ceil(cell_count / math.ceil(cell_count / max_size))
    room = Room(window_size, max(max_value_count, gene_count))
    for pieces in regroup(chain([first], chunks), room):
        window = vstack([piece.matrix(gene_count) for piece in pieces], "csr")
        pieces.clear()
        yield window


def _split_small_clusters(clusters: Array, labels: Array) -> Array:
    """By label. A small cluster can be a mixture of rare types, which matches no prototype."""
    is_small = np.bincount(clusters)[clusters] < _MIN_UNSPLIT_SIZE
    return np.unique(clusters + len(clusters) * labels * is_small, return_inverse=True)[1]


def _compute_batch_overlaps(clusters: Array, batches: Array) -> Array:
    """The Bhattacharyya coefficient between the batch compositions of each two clusters."""
    shares = csr_matrix((1 / np.bincount(clusters)[clusters], (clusters, batches))).sqrt()
    return (shares @ shares.T).toarray()


def align_query(reference: ExpressionReference, model_view: View) -> View:
    """From a view on the model's genes, one on all the reference's that every input has."""
    all_columns = []
    for part, model_columns in zip(model_view.parts, model_view.columns, strict=True):
        columns = reference.genes.locate_available(part.genes)
        columns[np.isin(columns, model_columns)] = -1
        columns[reference.model_columns] = model_columns
        all_columns.append(columns)
    is_shared = np.min(all_columns, axis=0) >= 0
    return View(model_view.parts, [np.where(is_shared, columns, -1) for columns in all_columns])


@dataclass(frozen=True)
class QueryLabeler:
    reference: ExpressionReference
    view: View  # from `align_query`
    seed: int

    @cached_property
    def _is_measured(self) -> Array:
        return self.view.columns[0] >= 0

    @cached_property
    def _prototypes(self) -> Profiles:
        """On all genes, as rates among those that the query has."""
        stored = self.reference.prototypes
        columns = self.reference.expressed_columns
        is_measured = self._is_measured[columns]
        missing_rates = stored.rates[:, ~is_measured].sum(axis=1, keepdims=True)
        scales = RATE_SCALE / np.maximum(RATE_SCALE - missing_rates, 1)
        rates, errors = np.zeros((2, len(scales), self.view.shape[1]), np.float32)
        rates[:, columns] = stored.rates * is_measured * scales
        errors[:, columns] = stored.errors * is_measured * scales
        return Profiles(rates, errors, stored.resolutions * scales)

    def _select_graph_genes(self, counts: csr_matrix) -> csr_matrix:
        """The markers of a novel type need not be among the model's genes."""
        columns = self.reference.model_columns
        if self._is_measured.sum() > len(columns):
            moments = Moments(1, counts.shape[1])
            moments.add(counts, np.zeros(counts.shape[0], np.int16))
            columns = np.union1d(columns, moments.choose(_VARIABLE_GENE_COUNT, self._is_measured))
        return _select_columns(counts, columns)

    def _score_clusters(self, counts: csr_matrix, clusters: Array, batches: Array) -> Array:
        def read_chunks() -> Iterator[tuple[Array, csr_matrix]]:
            for start, stop in cut(counts.indptr, Room(len(clusters), _CHUNK_VALUE_COUNT)):
                chunk = Rows.of(counts).between(start, stop).matrix(counts.shape[1])
                yield clusters[start:stop, None], chunk

        sizes = np.bincount(clusters)
        profiles = estimate_profiles(read_chunks, sizes, counts.shape[1])
        max_rates = np.maximum(profiles.rates.max(axis=0), self._prototypes.rates.max(axis=0))
        columns = np.flatnonzero(max_rates > RATE_FLOOR / 2)
        profiles = profiles.select_genes(columns)
        return score_novelty(
            profiles,
            sizes,
            self._prototypes.select_genes(columns),
            self.reference.prototype_labels,
            _compute_batch_overlaps(clusters, batches),
        )

    def _label_new_cells(
        self, counts: csr_matrix, model_counts: csr_matrix, batches: Array
    ) -> tuple[Array, Array]:
        """The probabilities and the novelty of cells that all have counts."""
        graph = build_cell_graph(self._select_graph_genes(counts), self.seed)
        is_measured = self._is_measured[self.reference.model_columns]
        probabilities = self.reference.classifier.predict(
            model_counts, is_measured, batches, graph.neighbors
        )
        clusters = _split_small_clusters(graph.clusters, probabilities.argmax(axis=1))
        novelty = self._score_clusters(counts, clusters, batches)[clusters]
        trust = np.interp(novelty, _NOVELTY_KNOTS, _TRUST_KNOTS).astype(np.float32)[:, None]
        return trust * probabilities + (1 - trust) / probabilities.shape[1], novelty

    def _choose_window_value_count(self, budget: Budget) -> int:
        profile_count = _MAX_CLUSTER_COUNT + len(self.reference.prototype_labels)
        profile_bytes = _BYTES_PER_PROFILE_ENTRY * profile_count * self.view.shape[1]
        minimum, maximum = _WINDOW_VALUE_BOUNDS
        budget.require(profile_bytes + _BYTES_PER_VALUE * minimum, "Labelling the cells")
        return int(np.clip((budget.room - profile_bytes) // _BYTES_PER_VALUE, minimum, maximum))

    def _label_window(self, counts: csr_matrix, batches: Array) -> tuple[Array, Array, Array]:
        """The indices of the cells that have counts, their probabilities, and their novelty.

        Copies of a cell and the reference's own cells are kept out of the clusters, where their
        lack of noise would make other cells look novel.
        """
        model_counts = _select_columns(counts, self.reference.model_columns)
        usable_rows = np.flatnonzero(row_totals(model_counts) > 0)
        hashes, first_indices, inverse = np.unique(
            hash_rows(model_counts)[usable_rows], return_index=True, return_inverse=True
        )
        known_labels = self.reference.fingerprints.find_labels(hashes)
        probabilities = np.equal.outer(known_labels, range(len(self.reference.label_codes)))
        probabilities = probabilities.astype(np.float32)
        novelty = np.zeros(len(hashes))
        new_indices = np.flatnonzero(known_labels < 0)
        new_indices = new_indices[np.argsort(first_indices[new_indices])]
        rows = usable_rows[first_indices[new_indices]]
        if rows.size:
            if rows.size < len(batches):
                counts = counts[rows]
                model_counts = model_counts[rows]
            probabilities[new_indices], novelty[new_indices] = self._label_new_cells(
                counts, model_counts, batches[rows]
            )
        return usable_rows, probabilities[inverse], novelty[inverse]

    def label_cells(self, batches: Array, predictions: Predictions, budget: Budget) -> None:
        """Fill `predictions` in. A cell of the reference itself keeps its label."""
        label_codes = self.reference.label_codes
        start = 0
        for counts in _read_windows(self.view, self._choose_window_value_count(budget)):
            stop = start + counts.shape[0]
            indices, probabilities, novelty = self._label_window(counts, batches[start:stop])
            rows = start + indices
            codes = label_codes[probabilities.argmax(axis=1)]
            predictions.set_labels(rows, codes, probabilities.max(axis=1), novelty)
            if predictions.has_probabilities:
                predictions.set_probabilities(rows, label_codes, probabilities)
            start = stop
