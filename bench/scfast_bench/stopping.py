"""`scfast bench stopping`: the test-cell ARI of the clusters that each stopping rule delivers.

Checks never change the course of training, so one run to the last epoch records the weights of
every check, and each rule is replayed from their scores.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import anndata
import numpy as np
import pandas as pd
from scipy import stats

from scfast import graph, metrics
from scfast.console import show_table
from scfast.data.simulate import simulate
from scfast.engine.fit import on_host
from scfast.engine.stopping import ADVERSARIAL_RESOLUTIONS, Patience, Stopping
from scfast.engine.validation import Validator
from scfast.errors import check_choice, check_whole
from scfast.graph.communities import AUTO_RESOLUTION, Resolution
from scfast.metrics.score import Score
from scfast.metrics.selection import METRICS, Selected
from scfast.models.interface import Parameters
from scfast.monitor import Monitor
from scfast.options import Options, planned
from scfast.training import Training, run_training
from scfast_bench.results import Results, require_fused_kernels

NO_STOPPING = "none"
_LABELS_KEY = "cell_type"
_TEST_FRACTION = 0.2
_GENE_COUNT = 1000
_MAX_PATIENCE = 10**6
_GRID = ADVERSARIAL_RESOLUTIONS
_CLUSTER_RULES = {
    **{metric: Stopping(metric) for metric in METRICS},
    "silhouette, latent": Stopping("silhouette", stop_space="latent"),
    "ari, grid": Stopping("ari", stop_resolutions=_GRID),
    "silhouette, grid": Stopping("silhouette", stop_resolutions=_GRID),
    "silhouette, latent, grid": Stopping("silhouette", stop_resolutions=_GRID, stop_space="latent"),
    "davies-bouldin, grid": Stopping("davies-bouldin", stop_resolutions=_GRID),
}
# The control for "ari, grid": labels choose the resolution, but not the epoch.
LAST_EPOCH_GRID = "ari, grid, last epoch"


class Case(NamedTuple):
    read: Callable[[Path], anndata.AnnData]
    keywords: dict[str, Any]


def _read_real(name: str, data_directory: Path) -> anndata.AnnData:
    return anndata.read_h5ad(data_directory / f"real/{name}.h5ad")


def _read_simulated(cell_count: int, gene_count: int, depth: float, _: Path) -> anndata.AnnData:
    """16 shallow types, so that no model's clusters are perfect."""
    options: dict[str, Any] = {"n_types": 16, "n_batches": 1, "n_conditions": 1, "depth": depth}
    with TemporaryDirectory() as directory:
        path = simulate(Path(directory) / "cells.h5ad", cell_count, gene_count, **options)
        return anndata.read_h5ad(path)


_read_sorted = partial(_read_real, "zheng_facs_pbmc")
_read_pbmc3k = partial(_read_real, "pbmc3k")
_read_pancreas = partial(_read_real, "pancreas_endocrinogenesis")
CASES = {
    "pbmc3k": Case(_read_pbmc3k, {}),
    "pbmc3k-long": Case(_read_pbmc3k, {"duration": 4}),
    "pancreas-long": Case(_read_pancreas, {"duration": 4}),
    "sorted-scaae": Case(_read_sorted, {"model": "scaae"}),
    "pbmc3k-scaae": Case(_read_pbmc3k, {"model": "scaae"}),
    "pbmc3k-scaae-paper": Case(_read_pbmc3k, {"model": "scaae", "schedule": "paper"}),
    "simulated-large": Case(partial(_read_simulated, 100_000, 500, 3.0), {}),
}


def replay_rule(stopping: Stopping, scores: Sequence[float]) -> tuple[int, int]:
    """The indices of the check that is kept, and of the last one that runs."""
    tracker = Patience(stopping)
    kept_index = len(scores) - 1
    for index, score in enumerate(scores):
        if tracker.prefers(score):
            kept_index = index
        if tracker.ended:
            return kept_index, index
    return kept_index, len(scores) - 1


def _train_with_snapshots(
    adata: anndata.AnnData, options: Options
) -> tuple[Training, list[Parameters]]:
    """A snapshot is the annealed copy that a check scores."""
    snapshots: list[Parameters] = []
    with patch.object(Validator, "clusters", lambda _, copy: snapshots.append(on_host(copy))):
        return run_training(adata, options, Monitor()), snapshots


def _score_snapshots(
    training: Training, snapshots: Sequence[Parameters], seed: int
) -> dict[str, list[Selected]]:
    """Each cluster rule's result at each check. The rules share the clusterings of `_GRID`."""
    validator = training.validator
    selections: dict[str, Any] = {}
    for name, stopping in _CLUSTER_RULES.items():
        validator.prepare(stopping, training.labels, seed, training.loaded.spare)
        selections[name] = validator.selection
    validator.prepare(_CLUSTER_RULES["ari, grid"], training.labels, seed, training.loaded.spare)
    results: dict[str, list[Selected]] = {name: [] for name in selections}
    for snapshot in snapshots:
        weights, statistics = map(training.runtime.put_all, snapshot)
        z, candidates = validator.find_candidates((weights, statistics)) or (None, [])
        for name, selection in selections.items():
            subset = [each for each in candidates if each.resolution in selection.resolutions]
            results[name].append(selection.choose_best(z, subset))
    return results


def record_run(adata: anndata.AnnData, keywords: dict[str, Any], seed: int) -> Results:
    """The scores of every check, and each rule's outcome. `seed` also chooses the test cells."""
    is_test = np.random.default_rng([seed, 1]).random(adata.n_obs) < _TEST_FRACTION
    keywords = {"n_top_genes": _GENE_COUNT} | keywords | {"seed": seed, "labels_key": _LABELS_KEY}
    patience = keywords.pop("patience", Stopping.patience)
    loss = planned(Options.from_keywords(keywords))[1].headline
    options = Options.from_keywords(keywords | {"stop_on": loss, "patience": _MAX_PATIENCE})
    training, snapshots = _train_with_snapshots(adata[~is_test].copy(), options)
    require_fused_kernels(training.runtime.kernels)
    checks = training.model.history.dropna(subset="check_score")
    epochs = checks["epoch"].tolist()
    last_index = len(epochs) - 1
    results = {loss: [Selected(Score(score)) for score in checks["check_score"]]}
    results |= _score_snapshots(training, snapshots, seed)
    scores = {name: [float(result.score) for result in results[name]] for name in results}

    @cache
    def score_delivered_clusters(index: int, resolution: Resolution) -> dict[str, Any]:
        weights, statistics = snapshots[index]
        z = replace(training.model, weights=weights, statistics=statistics).embed(adata)
        labels = graph.grid(z, resolutions=[resolution], seed=seed)[0].labels
        ari = metrics.ari(labels[is_test], adata.obs[_LABELS_KEY][is_test])
        return {"ARI": float(ari), "clusters": int(labels.max()) + 1, "resolution": resolution}

    def compute_outcome(rule: str, kept_index: int, final_index: int) -> dict[str, Any]:
        result = results[rule][kept_index]
        resolution = AUTO_RESOLUTION if math.isnan(result.k) else result.resolution
        epoch_counts = {"kept": epochs[kept_index], "epochs": epochs[final_index]}
        return score_delivered_clusters(kept_index, resolution) | epoch_counts

    outcomes = {NO_STOPPING: compute_outcome(loss, last_index, last_index)}
    for name, rule_scores in scores.items():
        stopping = replace(_CLUSTER_RULES.get(name) or Stopping(name), patience=patience)
        outcomes[name] = compute_outcome(name, *replay_rule(stopping, rule_scores))
    outcomes[LAST_EPOCH_GRID] = compute_outcome("ari, grid", last_index, last_index)
    json_scores = {
        name: [None if math.isnan(score) else score for score in rule_scores]
        for name, rule_scores in scores.items()
    }
    return {"loss": loss, "check_epochs": epochs, "scores": json_scores, "outcomes": outcomes}


def measure(
    data_directory: Path, only: list[str] | None, seed_count: int, keywords: dict[str, Any]
) -> Results:
    check_whole("seeds", seed_count)
    for name in only or ():
        check_choice("--only", name, CASES)
    records: Results = {}
    for name in only or CASES:
        adata = CASES[name].read(data_directory)
        records[name] = []
        for seed in range(seed_count):
            print(f"{name}, seed {seed}", file=sys.stderr)
            records[name].append(record_run(adata, CASES[name].keywords | keywords, seed))
    return {"settings": keywords, "cases": records}


def format_difference(differences: Sequence[float]) -> str:
    """The mean of paired differences, and the half-width of its 95% t interval."""
    text = f"{np.mean(differences):+.3f}"
    if len(differences) < 2:
        return text
    return f"{text}±{stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences):.3f}"


def _show_case(name: str, records: Sequence[Results]) -> None:
    baselines = NO_STOPPING, records[0]["loss"]
    ari_rows = []
    count_rows = []
    for rule in records[0]["outcomes"]:
        outcomes = pd.DataFrame([record["outcomes"][rule] for record in records])
        row = [rule, f"{outcomes['ARI'].mean():.3f}"]
        for baseline in baselines:
            baseline_aris = [record["outcomes"][baseline]["ARI"] for record in records]
            differences = (outcomes["ARI"] - baseline_aris).tolist()
            row.append("" if rule == baseline else format_difference(differences))
        ari_rows.append(row)
        counts = outcomes[["clusters", "kept", "epochs"]].mean()
        count_rows.append([rule, *(f"{count:.0f}" for count in counts)])
    title = f"{name}: means over {len(records)} seeds"
    header = ["stop on", "ARI", *(f"minus {baseline}" for baseline in baselines)]
    show_table(f"{title} on test cells, with 95% intervals", header, ari_rows)
    show_table(title, ["stop on", "clusters", "epoch kept", "epochs run"], count_rows)


def show(results: Results) -> None:
    for name, records in results["cases"].items():
        _show_case(name, records)
