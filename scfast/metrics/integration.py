"""The batch scores of scIB (Luecken et al. 2022), as scib-metrics defines them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from scfast.errors import listing
from scfast.graph.components import components, strong_components
from scfast.graph.diffusion import diffusion_map
from scfast.graph.neighbors import knn
from scfast.inputs import Labels, as_labels
from scfast.metrics.dense_space import DenseSpace
from scfast.metrics.mixing import acceptance_rate
from scfast.metrics.score import Score, left_out, undefined
from scfast.metrics.separation import ONE_POINT, as_space, choose_cells, estimate, scatter, widths
from scfast.metrics.worst_population import attach_worst_population
from scfast_kernels.arrays import namespace, to_host
from scfast_kernels.groups import csr_arrays, group_by
from scfast_kernels.jit import Array

_LEAST_KBET_CELLS, _KBET_SIZES, _DIFFUSION_COMPONENTS = 10, (10, 70), 100


def each_label(labels: Labels) -> Iterator[tuple[str, Array]]:
    members, bounds = group_by(labels.codes, len(labels.names) + 1)
    edges = to_host(bounds).tolist()
    return ((name, members[edges[i] : edges[i + 1]]) for i, name in enumerate(labels.names))


def mean_of(scores: Sequence[Score], reason: str = "") -> Score:
    error = math.hypot(*(score.standard_error for score in scores)) / len(scores)
    return Score(math.fsum(scores) / len(scores), reason, error)


def _over_labels(scores: dict[str, Score | None], labels: Labels, need: str) -> Score:
    skipped = [name for name, score in scores.items() if score is None or math.isnan(score)]
    kept = {name: score for name, score in scores.items() if score is not None}
    kept = {name: score for name, score in kept.items() if not math.isnan(score)}
    if not kept:
        return undefined(f"no label has {need}")
    reason = f"skipped for lack of {need}: {listing(skipped)}" if skipped else ""
    return attach_worst_population(mean_of(list(kept.values()), reason), kept, labels)


def batch_silhouette(z: Array, labels: Labels, batches: Labels, seed: int) -> Score:
    """1 less the absolute silhouette width of batches, within each label."""
    xp, scores = namespace(z), dict[str, Score | None].fromkeys(labels.names)
    for name, rows in each_label(labels):
        within = as_labels(batches.codes[rows])
        if 1 < len(within.names) < len(rows):
            space = DenseSpace(z[rows])
            some = choose_cells(space, xp.arange(len(rows)), None, seed, len(rows) / len(z))
            scores[name] = estimate(1 - abs(widths(space, [within], some)[0]), len(rows))
    return _over_labels(scores, labels, "two batches and more cells than batches")


def connectivity(indices: Array, labels: Labels) -> Score:
    """The mean share of a label's cells that are in its largest strongly connected component."""
    xp, (n, k) = namespace(indices), indices.shape
    bounds = xp.arange(n + 1) * k
    low = strong_components((bounds[:-1], bounds[1:], indices.ravel().view("I")), labels.codes)
    largest = xp.zeros(len(labels.names), np.int32)
    xp.maximum.at(largest, labels.codes, xp.bincount(low, minlength=n).astype(np.int32))
    fractions = to_host(largest / labels.sizes)
    by_label = dict(zip(labels.names, fractions, strict=True))
    return attach_worst_population(Score(float(fractions.mean())), by_label, labels)


def _label_kbet(graph: Array, batches: Array, rng: np.random.Generator) -> float:
    xp, n = namespace(batches), len(batches)
    size = int(np.clip(n // len(as_labels(batches).names) // 4, *_KBET_SIZES))
    indptr, targets, _ = csr_arrays(graph)
    low = components((indptr[:-1], indptr[1:], targets), xp.zeros(n, np.uint32))
    sizes = xp.bincount(low)
    large = sizes >= min(3 * size, n)
    kept = xp.flatnonzero(large[low])
    present = as_labels(batches[kept])
    if len(kept) < 0.75 * n or len(present.names) < 2:
        return 0  # the label's cells are too scattered to count as mixed
    graph = graph[kept][:, kept] if len(kept) < n else graph
    places = diffusion_map(graph, int(large.sum()), _DIFFUSION_COMPONENTS, rng)
    return acceptance_rate(knn(places, min(size + 1, len(kept)))[0], present)


def kbet(graph: Array, labels: Labels, batches: Labels, seed: int) -> Score:
    """kBET's acceptance rate within each label, among neighbours by diffusion on the graph."""
    rng, scores = np.random.default_rng(seed), dict[str, Score | None].fromkeys(labels.names)
    for name, rows in each_label(labels):
        codes = batches.codes[rows]
        if len(rows) >= _LEAST_KBET_CELLS and (codes != codes[0]).any():
            scores[name] = Score(_label_kbet(graph[rows][:, rows], codes, rng))
    return _over_labels(scores, labels, f"two batches and {_LEAST_KBET_CELLS} cells")


def pcr(x: Any, batches: Any) -> Score:
    """The share of the variance that batches explain.

    It equals principal component regression over all components, which a rotation cannot change.
    """
    space = as_space(x)
    batches = as_labels(batches, space.like, space.n_cells)
    if len(batches.names) < 2:
        return undefined("there are fewer than two batches")
    found = scatter(space, batches)
    total = found.within + found.between
    return (
        Score(found.between / total, left_out(batches.n_missing)) if total else undefined(ONE_POINT)
    )


def pcr_comparison(before: Any, after: Array, batches: Labels) -> Score:
    """The share of the batches' variance that integration removed."""
    if before is None:
        return undefined("no unintegrated embedding, such as a PCA, was given")
    old, new = pcr(before, batches), pcr(after, batches)
    if not old > 0 or math.isnan(new):
        return undefined(old.reason or new.reason or "batches explained nothing to begin with")
    return Score(max(1 - new / old, 0))
