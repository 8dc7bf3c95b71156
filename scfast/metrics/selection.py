"""The best clustering of an embedding over a grid, by one score."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from scfast.graph import grid
from scfast.graph.communities import Resolution
from scfast.inputs import Labels, as_labels
from scfast.metrics.agreement import ami, ari
from scfast.metrics.gene_space import GeneSpace
from scfast.metrics.score import Score, undefined
from scfast.metrics.separation import (
    as_space,
    calinski_harabasz,
    choose_cells,
    davies_bouldin,
    silhouettes,
)
from scfast_kernels.jit import Array

AGREEMENT = {"ari": ari, "ami": ami}
_SCATTER = {"calinski-harabasz": calinski_harabasz, "davies-bouldin": davies_bouldin}
METRICS = (*AGREEMENT, "silhouette", *_SCATTER)
LOWER_IS_BETTER = ("davies-bouldin",)
ONE_CLUSTER = "every clustering had one cluster"
_SILHOUETTE_SHARE = 0.25  # of the work allowed to a single silhouette


class Candidate(NamedTuple):
    k: int
    resolution: Resolution
    cluster_count: int  # among all clustered cells
    labels: Labels  # of the scored cells


class Selected(NamedTuple):
    score: Score
    k: float = math.nan
    resolution: Resolution = math.nan
    n_clusters: float = math.nan


@dataclass(frozen=True)
class Selection:
    """With no `genes`, the scores that need no labels are taken in the embedding itself."""

    metric: str
    ks: Sequence[int]
    resolutions: Sequence[Resolution]
    algorithm: str
    seed: int
    labels: Labels | None = None
    genes: GeneSpace | None = None

    def _scores(self, z: Array, each: list[Labels]) -> list[Score]:
        if self.metric in AGREEMENT:
            return [AGREEMENT[self.metric](self.labels, clusters) for clusters in each]
        space = self.genes or as_space(z)
        if self.metric == "silhouette":
            # The same cells at every check, so that sampling does not decide among them.
            sample = len(choose_cells(space, each[0].codes, None, self.seed, _SILHOUETTE_SHARE))
            return silhouettes(space, each, sample, self.seed)
        return [_SCATTER[self.metric](space, clusters) for clusters in each]

    def find_candidates(self, z: Array, scored_indices: Array) -> list[Candidate]:
        """Cluster all rows of `z`. The candidates have the labels of `scored_indices` alone."""
        candidates = []
        options: Any = {"algorithm": self.algorithm, "seed": self.seed}
        for k, resolution, labels in grid(z, self.ks, self.resolutions, **options):
            scored_labels = as_labels(labels[scored_indices])
            is_subset = len(scored_indices) < len(z)
            cluster_count = int(labels.max()) + 1 if is_subset else len(scored_labels.names)
            candidates.append(Candidate(k, resolution, cluster_count, scored_labels))
        return candidates

    def choose_best(self, scored_z: Array, candidates: Sequence[Candidate]) -> Selected:
        """`scored_z` is the embedding of the cells that the candidates have labels for."""
        candidates = [candidate for candidate in candidates if len(candidate.labels.names) > 1]
        if not candidates:
            return Selected(undefined(ONE_CLUSTER))
        scores = self._scores(scored_z, [candidate.labels for candidate in candidates])
        results = [
            Selected(score, candidate.k, candidate.resolution, candidate.cluster_count)
            for score, candidate in zip(scores, candidates, strict=True)
        ]
        choose: Callable[..., Selected] = min if self.metric in LOWER_IS_BETTER else max
        defined = (result for result in results if not math.isnan(result.score))
        return choose(defined, key=lambda result: result.score, default=Selected(scores[0]))
