"""Clusterings over a grid of neighbourhood sizes and resolutions."""

from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from scfast.errors import InputError, check_whole
from scfast.graph.communities import (
    AUTO_RESOLUTION,
    Communities,
    Resolution,
    check_clustering,
    get_numeric_resolution,
)
from scfast.graph.fuzzy import fuzzy_graph
from scfast.graph.neighbors import knn
from scfast_kernels.jit import Array


class Clustering(NamedTuple):
    k: int
    resolution: Resolution
    labels: Array


def check_grid(
    ks: Sequence[int], resolutions: Sequence[Resolution], algorithm: str, seed: int
) -> None:
    if not all(isinstance(each, Collection) and len(each) for each in (ks, resolutions)):
        raise InputError("A grid needs two lists, of at least one k and one resolution.")
    for k in ks:
        check_whole("The number of neighbours", k, 2)
    for resolution in resolutions:
        check_clustering(algorithm, get_numeric_resolution(resolution), seed)


def grid(
    z: Any,
    ks: Sequence[int] = (15,),
    resolutions: Sequence[Resolution] = (0.4, 0.8, 1.2),
    *,
    algorithm: str = "leiden",
    metric: str = "euclidean",
    seed: int = 0,
    engine: str = "scfast",
) -> list[Clustering]:
    """A clustering for each k and resolution, from one search and one graph for each k.

    The resolution "auto" gives the automatic clusters of `tl.leiden`.
    """
    check_grid(ks, resolutions, algorithm, seed)
    neighbors, found = knn(z, max(ks), metric=metric, seed=seed, engine=engine), []
    for k in ks:
        communities = Communities(fuzzy_graph(*neighbors.nearest(k)))
        find_labels = cache(partial(communities.find, algorithm, seed=seed, engine=engine))
        for resolution in resolutions:
            if resolution == AUTO_RESOLUTION:
                labels = find_labels(get_numeric_resolution(resolution))
                labels = communities.merge_by_density(labels, z, metric)
                found.append(Clustering(int(k), AUTO_RESOLUTION, labels))
            else:
                found.append(Clustering(int(k), float(resolution), find_labels(float(resolution))))
    return found
