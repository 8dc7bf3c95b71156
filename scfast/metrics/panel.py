"""The scIB panel: what an embedding keeps of biology, and what it removes of batches."""

import math
from typing import Any

import numpy as np

from scfast.errors import InputError, listing
from scfast.graph.communities import Communities
from scfast.graph.fuzzy import fuzzy_graph
from scfast.graph.neighbors import Neighbors, knn
from scfast.inputs import Labels, as_labels, as_matrix
from scfast.metrics import integration
from scfast.metrics.agreement import ari, nmi
from scfast.metrics.dense_space import DenseSpace
from scfast.metrics.mixing import inverse_simpson, neighbor_weights, summarize_lisi
from scfast.metrics.score import Score, left_out, undefined
from scfast.metrics.separation import ONE_POINT, choose_cells, estimate, widths
from scfast.metrics.worst_population import attach_worst_population
from scfast_kernels.arrays import beside, namespace
from scfast_kernels.jit import Array

BIOLOGY = ("isolated_labels", "leiden_nmi", "leiden_ari", "label_silhouette", "clisi")
BATCH = ("batch_silhouette", "ilisi", "kbet", "graph_connectivity", "pcr_comparison")
_GRAPH_K, _KBET_K, _LISI_K = 15, 50, 90
_RESOLUTIONS = [step / 5 for step in range(1, 11)]
_BIOLOGY_WEIGHT, _LEAST_CELLS = 0.6, 6


def _label_silhouettes(z: Array, labels: Labels, batches: Labels, seed: int) -> dict[str, Score]:
    """Of all cells, and of the labels that the fewest batches have. Both run from 0 to 1."""
    if len(labels.names) == len(z):
        return dict.fromkeys(("label_silhouette", "isolated_labels"), undefined("no label repeats"))
    xp, space, groups = namespace(z), DenseSpace(z), list(integration.each_label(labels))
    # Each label is sampled apart, so that rare ones are measured well too.
    share = [max(len(rows) / len(z), 0.1 / len(groups)) for _, rows in groups]
    chosen = [choose_cells(space, g[1], None, seed, s) for g, s in zip(groups, share, strict=True)]
    order, values = xp.sort(xp.concatenate(chosen)), xp.zeros(len(z))
    values[order] = xp.nan_to_num(widths(space, [labels], order)[0]) / 2 + 0.5
    means = [estimate(values[some], len(g[1])) for some, g in zip(chosen, groups, strict=True)]
    spans = [len(xp.unique(batches.codes[rows])) for _, rows in groups]
    weighted = [(mean, len(g[1]) / len(z)) for mean, g in zip(means, groups, strict=True)]
    error = math.hypot(*(mean.standard_error * weight for mean, weight in weighted))
    by_label = dict(zip(labels.names, means, strict=True))
    isolated = {
        name: by_label[name]
        for name, span in zip(labels.names, spans, strict=True)
        if span == min(spans)
    }
    overall_mean = Score(math.fsum(mean * w for mean, w in weighted), "", error)
    isolated_mean = integration.mean_of(list(isolated.values()))
    return {
        "label_silhouette": attach_worst_population(overall_mean, by_label, labels),
        "isolated_labels": attach_worst_population(isolated_mean, isolated, labels),
    }


def _leiden_agreement(neighbors: Neighbors, labels: Labels, seed: int) -> dict[str, Score]:
    communities = Communities(fuzzy_graph(*neighbors.nearest(_GRAPH_K)))
    best = max(communities.descend(_RESOLUTIONS, seed), key=lambda found: nmi(labels, found))
    return {"leiden_nmi": nmi(labels, best), "leiden_ari": ari(labels, best)}


def _scale_lisi(indices: Array, weights: Array, labels: Labels) -> Array:
    """Each cell's LISI, from 0 for one label among its neighbors to 1 for all labels alike."""
    return (inverse_simpson(indices, weights, labels) - 1) / (len(labels.names) - 1)


def _totals(scores: dict[str, Score], note: str) -> dict[str, Score]:
    totals = {}
    for name, parts in {"bio_conservation": BIOLOGY, "batch_correction": BATCH}.items():
        missing = [part for part in parts if math.isnan(scores[part])]
        defined = [scores[part] for part in parts if part not in missing]
        lack = f"without {listing(missing)}" if missing else ""
        totals[name] = integration.mean_of(defined, lack) if defined else scores[parts[0]]
    biology, batch = totals.values()
    total = _BIOLOGY_WEIGHT * biology + (1 - _BIOLOGY_WEIGHT) * batch
    error = _BIOLOGY_WEIGHT * biology.standard_error + (1 - _BIOLOGY_WEIGHT) * batch.standard_error
    notes = "; ".join(dict.fromkeys(filter(None, [biology.reason, batch.reason, note])))
    return totals | {"total": Score(total, notes, error)}


def scib(
    z: Any, labels: Any, batches: Any = None, *, unintegrated: Any = None, seed: int = 0
) -> dict[str, Score]:
    """Ten scores from 0 to 1, the mean of each five, and their total, weighted 0.6 and 0.4.

    `unintegrated` is an embedding from before integration, such as a PCA, for `pcr_comparison`.
    Cells with no label are left out. An undefined score is NaN, and is left out of its mean.
    """
    z = as_matrix(z)
    xp, labels = namespace(z), as_labels(labels, z, len(z))
    batches = as_labels(xp.zeros(len(z), np.int32) if batches is None else batches, z, len(z))
    if batches.n_missing:
        raise InputError(f"{batches.n_missing:,} cells have no batch. Fill those values in.")
    known, note = labels.codes < len(labels.names), left_out(labels.n_missing)
    if unintegrated is not None:
        unintegrated = beside(as_matrix(unintegrated, "The unintegrated embedding"), z)
        if len(unintegrated) != len(z):
            raise InputError(f"The embeddings have {len(z):,} and {len(unintegrated):,} cells.")
        unintegrated = unintegrated[known]
    z, batches = z[known], as_labels(batches.codes[known])
    labels = labels._replace(codes=labels.codes[known], n_missing=0)
    if len(z) < _LEAST_CELLS:
        raise InputError(f"The panel needs {_LEAST_CELLS} cells with labels; there are {len(z)}.")

    if (z == z[0]).all():
        nothing = dict.fromkeys(BIOLOGY + BATCH, undefined(ONE_POINT))
        return nothing | _totals(nothing, note)

    neighbors = knn(z, min(_LISI_K, len(z)), seed=seed)
    indices, weights = neighbors[0], neighbor_weights(neighbors[1], neighbors[0].shape[1] // 3)
    scores = dict.fromkeys(BIOLOGY, undefined("there are fewer than two labels"))
    scores |= dict.fromkeys(BATCH, undefined("there are fewer than two batches"))
    if len(labels.names) > 1:
        scores |= _label_silhouettes(z, labels, batches, seed)
        scores |= _leiden_agreement(neighbors, labels, seed)
        scores["clisi"] = summarize_lisi(1 - _scale_lisi(indices, weights, labels), labels)
    if len(batches.names) > 1:
        graph = fuzzy_graph(*neighbors.nearest(_KBET_K))
        scores["batch_silhouette"] = integration.batch_silhouette(z, labels, batches, seed)
        scores["ilisi"] = summarize_lisi(_scale_lisi(indices, weights, batches), labels, batches)
        scores["kbet"] = integration.kbet(graph, labels, batches, seed)
        nearest = neighbors.nearest(_GRAPH_K)[0]
        scores["graph_connectivity"] = integration.connectivity(nearest, labels)
        scores["pcr_comparison"] = integration.pcr_comparison(unintegrated, z, batches)
    return scores | _totals(scores, note)
