"""`scfast evaluate`: every score that a file's columns allow, for each of its embeddings."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator, svds

from scfast import devices, graph, metrics
from scfast.data.counts import View, open_as
from scfast.data.covariates import batch_codes, column
from scfast.data.disk import Scratch
from scfast.data.embeddings import embedding_names, read_embeddings
from scfast.data.filters import passing
from scfast.data.formats.source import Reading
from scfast.data.labels import read_labels
from scfast.data.rows import Rows
from scfast.data.survey import choose_genes
from scfast.errors import InputError, check_whole
from scfast.graph.communities import (
    AUTO_RESOLUTION,
    Communities,
    Resolution,
    get_numeric_resolution,
)
from scfast.graph.fuzzy import fuzzy_graph
from scfast.inputs import as_labels, as_matrix
from scfast.metrics.mixing import summarize_lisi
from scfast.metrics.score import Score, undefined
from scfast.metrics.separation import as_space
from scfast.metrics.sparse_rows import SparseRows
from scfast.metrics.worst_population import attach_worst_population
from scfast.monitor import Monitor
from scfast_kernels.arrays import beside, to_host
from scfast_kernels.jit import Array

Scores = dict[str, Score]
FORMAT_VERSION = 1
_GENES, _COMPONENTS, _PCA_CELLS, _NEIGHBOURS = 2000, 50, 20_000, 15
_AGREEMENT = metrics.ari, metrics.ami, metrics.nmi
_SEPARATION = metrics.calinski_harabasz, metrics.davies_bouldin


class _Spooled:
    """Some cells and genes of an input, in scratch space, to be read in many passes."""

    def __init__(self, view: View, wanted: Array, like: Array) -> None:
        view, keep = replace(view, mask=wanted), Scratch().keep
        self._like, self.shape = like, view.shape
        self._parts = [Rows(*map(keep, Rows.of(chunk).narrowed())) for _, chunk in view.chunks()]

    def chunks(self) -> Iterator[tuple[None, Array]]:
        for part in self._parts:
            yield (
                None,
                beside(Rows(*(array[:] for array in part)).matrix(self.shape[1]), self._like),
            )


def principal_components(counts: Any, seed: int) -> Array:
    """Of log-normalised counts. The axes come from a sample of the cells."""
    rng, values = np.random.default_rng(seed), SparseRows(counts, True)
    if min(counts.shape) <= _COMPONENTS + 1:
        return np.concatenate([to_host(chunk).toarray() for _, chunk in values])
    chosen = rng.permutation(counts.shape[0]) < _PCA_CELLS
    sample = sparse.vstack([to_host(chunk)[chosen[rows]] for rows, chunk in values])
    ones, means = np.ones((sample.shape[0], 1), np.float32), np.asarray(sample.mean(axis=0))
    centred = aslinearoperator(sample) - aslinearoperator(ones) @ aslinearoperator(means)
    axes = svds(centred, _COMPONENTS, v0=rng.random(min(sample.shape), np.float32))[2].T
    return np.concatenate([to_host(chunk) @ axes for _, chunk in values])


@dataclass(frozen=True)
class Evaluation:
    use_rep: Sequence[str] = ("X_scfast",)
    labels_key: str | None = None
    batch_key: str | None = None
    clusters_key: str | None = None
    resolution: Resolution = AUTO_RESOLUTION
    unintegrated: str | None = None
    counts: Sequence[Path] = ()
    reading: Reading = field(default_factory=Reading)
    seed: int = 0
    device: str = "auto"
    unlabelled: Any = None

    def _read_counts(self, obs: pd.DataFrame, wanted: Array, batches: Any, like: Array) -> _Spooled:
        counts = open_as(list(self.counts), self.reading)
        if list(counts.obs.index) != list(obs.index):
            raise InputError(
                f"The counts ({counts.shape[0]:,} cells) must have the embedding's {len(obs):,} "
                "cells, by the same names and in the same order."
            )
        groups = np.full(len(obs), -1)
        groups[wanted] = 0 if batches is None else batches
        return _Spooled(counts.view(choose_genes(counts, _GENES, groups)), wanted, like)

    def _find_clusters(self, z: Array) -> Array:
        resolution = get_numeric_resolution(self.resolution)
        neighbors = graph.knn(z, max(min(_NEIGHBOURS, len(z)), 2), seed=self.seed)
        communities = Communities(fuzzy_graph(*neighbors))
        labels = communities.find("leiden", resolution, self.seed)
        is_automatic = self.resolution == AUTO_RESOLUTION
        return communities.merge_by_density(labels, z) if is_automatic else labels

    def _of_clusters(self, z: Array, clusters: Any, labels: Any, genes: Any) -> Scores:
        clusters = self._find_clusters(z) if clusters is None else clusters
        scores = {} if labels is None else {f.__name__: f(clusters, labels) for f in _AGREEMENT}
        for prefix, space in (("", as_space(z)), ("gene_", genes)):
            if space is not None:
                scores[f"{prefix}silhouette"] = metrics.silhouette(space, clusters, seed=self.seed)
                scores |= {prefix + f.__name__: f(space, clusters) for f in _SEPARATION}
        return scores

    def _of_batches(self, z: Array, batches: Any, labels: Any) -> Scores:
        populations = None if labels is None else as_labels(labels)
        median = summarize_lisi(metrics.lisi(z, batches), populations, as_labels(batches))
        return {"median_batch_lisi": median, "batch_variance_share": metrics.pcr(z, batches)}

    def _score_populations(self, z: Array, labels: Any, batches: Any) -> Scores:
        """Means in which each population counts once."""
        table = metrics.score_populations(z, labels, batches, seed=self.seed)
        populations = as_labels(labels)

        def compute_mean(column_name: str, requirement: str) -> Score:
            values = table.set_index("population")[column_name].dropna()
            mean = Score(values.mean()) if len(values) else undefined(f"no label has {requirement}")
            return attach_worst_population(mean, values.to_dict(), populations)

        scores = {"purity": compute_mean("purity", "two cells")}
        if batches is not None:
            scores["mixing"] = compute_mean("mixing", "two batches")
        return scores

    def run(self, path: Path, monitor: Monitor) -> dict[str, Scores]:
        check_whole("seed", self.seed, 0)
        with monitor.stage("open"):
            like = devices.marker(self.device)
            has_pca = "X_pca" in embedding_names(path) and not self.counts
            has_pca &= self.batch_key is not None and self.labels_key is not None
            before_key = self.unintegrated or ("X_pca" if has_pca else None)
            whole = adata = read_embeddings(path, [*self.use_rep, *filter(None, [before_key])])
            wanted = np.ones(whole.n_obs, bool)
            if (rows := passing(whole.obs)) is not None:
                monitor.note(
                    f"Left out: {whole.n_obs - rows.size:,} cells that are filtered or empty"
                )
                adata, wanted = whole[rows], np.isin(np.arange(whole.n_obs), rows)
            key = self.labels_key
            labels = None if key is None else read_labels(whole.obs, key, self.unlabelled)[wanted]
            clusters = None if self.clusters_key is None else column(adata.obs, self.clusters_key)
            batches = None if self.batch_key is None else batch_codes(adata.obs, self.batch_key)
        before, genes = adata.obsm.get(before_key), None
        if self.counts:
            with monitor.stage("load counts"):
                counts = self._read_counts(whole.obs, wanted, batches, like)
                genes = metrics.GeneSpace(counts, batches)
                if before is None and batches is not None and labels is not None:
                    before = principal_components(counts, self.seed)
        results = {}
        for key in self.use_rep:
            with monitor.stage("score"):
                z = beside(as_matrix(adata.obsm[key], repr(key)), like)
                scores = self._of_clusters(z, clusters, labels, genes)
                if batches is not None:
                    scores |= self._of_batches(z, batches, labels)
                if labels is not None:
                    scores |= metrics.scib(z, labels, batches, unintegrated=before, seed=self.seed)
                    scores |= self._score_populations(z, labels, batches)
                results[key] = scores
        return results


def as_json(results: dict[str, Scores]) -> dict[str, Any]:
    def entry(score: Score) -> dict[str, Any]:
        value = None if math.isnan(score) else float(score)
        return {
            "value": value,
            "standard_error": score.standard_error,
            "reason": score.reason,
            "worst": None if score.worst is None else score.worst._asdict(),
        }

    scores = {key: {name: entry(s) for name, s in each.items()} for key, each in results.items()}
    return {"format_version": FORMAT_VERSION, "embeddings": scores}
