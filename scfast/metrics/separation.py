"""How well clusters are separated, in an embedding or in gene space.

Each score takes a dense matrix, a sparse one, a list of sparse chunks, or a `GeneSpace`. Only a
`GeneSpace` is normalised. Cells with no label are left out.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from scfast.errors import check_whole
from scfast.inputs import Labels, as_labels
from scfast.metrics.dense_space import DenseSpace
from scfast.metrics.gene_space import GeneSpace
from scfast.metrics.score import Score, left_out, undefined
from scfast.metrics.worst_population import aggregate_by_label, attach_worst_population
from scfast_kernels.arrays import namespace, on_gpu, read_scalars
from scfast_kernels.groups import group_sums
from scfast_kernels.jit import Array

_AFFORDABLE = 5e11  # values read by an exact silhouette, unpruned: 100,000 cells x 50 dimensions
_GPU_FACTOR, _LEAST_SAMPLE = 20, 2000
_PAIRS_AT_ONCE = 1 << 22
ONE_POINT = "all cells are at one point"


class Space(Protocol):
    like: Array  # any array on the space's device
    n_cells: int
    query_cost: float  # of one cell's distances to all

    def sums(self, codes: Array, n_groups: int) -> Array: ...

    def squares_to(self, centres: Array, codes: Array) -> Array: ...

    def mean_distances(self, each: Sequence[Labels], rows: Array) -> list[tuple[Array, Array]]:
        """For each labelling, the rows' mean distances to their own cluster and the nearest."""


def as_space(x: Any) -> Space:
    if isinstance(x, DenseSpace | GeneSpace):
        return x
    sparse = hasattr(x[0] if isinstance(x, list | tuple) and x else x, "nnz")
    return GeneSpace(x, normalise=False) if sparse else DenseSpace(x)


def _fault(labels: Labels) -> str:
    if len(labels.names) < 2:
        return "there are fewer than two clusters"
    alone = len(labels.names) == len(labels.codes) - labels.n_missing
    return "every cell is a cluster of its own" if alone else ""


class Scatter(NamedTuple):
    centres: Array  # about the mean of the labelled cells
    mean_distances: Array  # of each cluster's cells from its centre
    within: float  # sums of squares
    between: float


def scatter(space: Space, labels: Labels) -> Scatter:
    xp, count = namespace(space.like), len(labels.names)
    centres = space.sums(labels.codes, count + 1)
    middle = centres[:count].sum(axis=0) / labels.sizes.sum()
    centres[:count] /= labels.sizes[:, None]
    squares = space.squares_to(centres, labels.codes)
    totals = group_sums(xp.stack([squares, xp.sqrt(squares)], 1), labels.codes, count + 1)[:count]
    centres = centres[:count] - middle
    sums = read_scalars(totals[:, 0].sum(), ((centres**2).sum(axis=1) * labels.sizes).sum())
    return Scatter(centres, totals[:, 1] / labels.sizes, *sums)


def calinski_harabasz(x: Any, labels: Any) -> Score:
    """The variance between clusters over that within them. Higher is better."""
    space = as_space(x)
    labels = as_labels(labels, space.like, space.n_cells)
    if fault := _fault(labels):
        return undefined(fault)
    found, count = scatter(space, labels), len(labels.names)
    if not found.within:
        return undefined("each cluster is at one point")
    freedom = (space.n_cells - labels.n_missing - count) / (count - 1)
    return Score(found.between / found.within * freedom, left_out(labels.n_missing))


def davies_bouldin(x: Any, labels: Any) -> Score:
    """The mean, over clusters, of the worst ratio of spread to separation. Lower is better."""
    space = as_space(x)
    labels = as_labels(labels, space.like, space.n_cells)
    if fault := _fault(labels):
        return undefined(fault)
    xp, (centres, spreads, within, between) = namespace(space.like), scatter(space, labels)
    if between <= 1e-20 * within:
        return undefined("all clusters have the same centre")
    lengths, total, step = (centres**2).sum(axis=1), 0.0, max(_PAIRS_AT_ONCE // len(centres), 1)
    for some in (slice(first, first + step) for first in range(0, len(centres), step)):
        sums = lengths[some, None] + lengths
        squares = sums - 2 * centres[some] @ centres.T
        # As in scikit-learn, clusters with one centre are not compared.
        apart = xp.sqrt(xp.where(squares > 1e-13 * sums, squares, np.inf))
        total += float(((spreads[some, None] + spreads) / apart).max(axis=1).sum())
    return Score(total / len(centres), left_out(labels.n_missing))


def choose_cells(
    space: Space, codes: Array, sample: int | None, seed: int, share: float = 1
) -> Array:
    """Of the cells with these codes, all or as many as are affordable, in order."""
    check_whole("seed", seed, 0)
    if sample is None:
        budget = share * _AFFORDABLE * (_GPU_FACTOR if on_gpu(codes) else 1)
        sample = max(int(budget / space.query_cost), int(share * _LEAST_SAMPLE), 100)
    check_whole("sample", sample, 2)
    if sample >= len(codes):
        return codes
    chosen = np.random.default_rng(seed).choice(len(codes), sample, replace=False)
    return codes[namespace(codes).asarray(np.sort(chosen))]


def widths(space: Space, each: Sequence[Labels], rows: Array) -> list[Array]:
    """Each row's silhouette width among all cells. It is NaN where both distances are 0."""
    xp, results = namespace(rows), []
    for labels, (inside, outside) in zip(each, space.mean_distances(each, rows), strict=True):
        larger = xp.maximum(inside, outside)
        ratio = (outside - inside) / xp.where(larger > 0, larger, np.nan)
        results.append(xp.where((labels.sizes[labels.codes[rows]] > 1) | (larger == 0), ratio, 0))
    return results


def estimate(values: Array, n_cells: int, reason: str = "") -> Score:
    """The mean width of `n_cells`, from a sample of them."""
    xp, size = namespace(values), len(values)
    if xp.isnan(values).all():
        return undefined(ONE_POINT)
    values = xp.nan_to_num(values)
    variance = float(values.var(ddof=1)) * (1 / size - 1 / n_cells) if size < n_cells else 0
    return Score(float(values.mean()), reason, math.sqrt(variance))


def silhouettes(x: Any, each: Sequence[Any], sample: int | None, seed: int) -> list[Score]:
    """Of several labellings that lack the same cells. In gene space they share their distances."""
    space = as_space(x)
    each = [as_labels(labels, space.like, space.n_cells) for labels in each]
    valid = [labels for labels in each if not _fault(labels)]
    scores: Iterator[Score] = iter(())
    if valid:
        known = namespace(space.like).flatnonzero(valid[0].codes < len(valid[0].names))
        found = widths(space, valid, choose_cells(space, known, sample, seed))
        scores = (estimate(values, len(known), left_out(valid[0].n_missing)) for values in found)
    return [undefined(_fault(labels)) if _fault(labels) else next(scores) for labels in each]


def silhouette(x: Any, labels: Any, *, sample: int | None = None, seed: int = 0) -> Score:
    """The mean silhouette width. Higher is better.

    Where all cells would take too long, or if `sample` is less than their number, it is the mean
    over a seeded sample, each measured against all cells. `.standard_error` is then above 0.
    """
    space = as_space(x)
    labels = as_labels(labels, space.like, space.n_cells)
    if fault := _fault(labels):
        return undefined(fault)
    xp = namespace(space.like)
    labelled_rows = xp.flatnonzero(labels.codes < len(labels.names))
    rows = choose_cells(space, labelled_rows, sample, seed)
    (values,) = widths(space, [labels], rows)
    mean = estimate(values, len(labelled_rows), left_out(labels.n_missing))
    by_label = aggregate_by_label(values, labels.codes[rows], labels, "mean")
    return attach_worst_population(mean, by_label, labels)
