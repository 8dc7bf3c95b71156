"""Make a run: train, embed, cluster and report. It can go on from a checkpoint."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import numpy as np
import pandas as pd

from scfast import __version__, devices
from scfast.analysis.integration_check import count_checked_cells
from scfast.clustering import Clustering
from scfast.data.cell_reader import CellReader
from scfast.data.counts import Counts, open_as
from scfast.data.covariates import CLUSTER_COLUMNS, FINE_CLUSTERS, read_batches
from scfast.data.filters import EMPTY, FILTERED, LIBRARY
from scfast.data.h5ad import make_adata, write_h5ad
from scfast.data.tables import as_text, make_room
from scfast.engine.needs import graph_bytes
from scfast.errors import InputError, TeamError, Terminated, WriteError
from scfast.files import (
    check_not_input,
    remove_leftovers,
    replacing,
    write_csv,
    write_json,
)
from scfast.memory import release
from scfast.metrics.warm import prepare_graph_kernels
from scfast.model import Model
from scfast.monitor import Monitor
from scfast.options import Options, planned
from scfast.report.stored_results import add_cluster_tables, add_sample_layouts
from scfast.results import record_of
from scfast.run_files import (
    CHECKPOINT,
    EMBEDDING,
    FORMAT_VERSION,
    HISTORY,
    INTEGRATION_CHECK_KEY,
    METRICS,
    REPORT,
    RESULTS,
    check_run,
    read_metrics,
)
from scfast.training import Training, run_training
from scfast_kernels.arrays import namespace, on_gpu, to_host
from scfast_kernels.jit import Array

_COMPONENT = "scfast_component"
# A layout's time grows with the cells, and the default training's with their square root.
_MAX_CPU_UMAP_CELLS = 50_000
_MAX_GPU_UMAP_CELLS = 1_000_000


class _TrainedRun(NamedTuple):
    model: Model
    adata: anndata.AnnData
    metrics: dict[str, Any]
    embedding: Array  # on the device that the graph will use
    reader: CellReader | None  # None if the run has neither clusters nor a report
    batches: pd.Categorical | None  # None unless there are at least two


def _make_reader(training: Training) -> CellReader:
    """The counts move to scratch space if the graph needs their memory."""
    packed = training.loaded.cells.counts
    needed_bytes = graph_bytes(len(packed), training.model.settings.n_latent)
    if packed.in_memory is not None and training.loaded.spare < needed_bytes:
        packed = packed.spilled()
    return CellReader.from_packed(packed)


def _read_batches(training: Training) -> pd.Categorical | None:
    key = training.model.origin.batch_key
    batches = None if key is None else read_batches(training.obs, key)
    return batches if batches is not None and len(batches.categories) > 1 else None


def _stopping(training: Training) -> dict[str, Any]:
    """The validation loss is that of the model that was kept."""
    history, loss = training.model.history, training.model.settings.headline
    name = f"validation_{loss}"
    if training.stopping is None:
        return {name: history.iloc[-1].get(name), "stopping": None}
    (kept,) = history[history["kept"]].to_dict("records")
    score = None if math.isnan(kept["check_score"]) else kept["check_score"]
    record = asdict(training.stopping) | {"kept_epoch": kept["epoch"], "score": score}
    record["clustering"] = training.stopping.get_clustering_options(kept)
    return {name: kept[f"check_{loss}"], "stopping": record}


def _latent(training: Training, embedding: Array) -> tuple[dict[str, Any], dict[str, Any]]:
    """For `obsm` and for `obs`."""
    s, obs = training.model.settings, {}
    obsm = {"X_scfast": to_host(embedding)}
    if s.hierarchical:
        obsm["X_scfast_z1"] = training.of_all("z1")
    if s.n_components > 1 and training.model.origin.preset != "scfast":  # it has far too many
        codes = training.of_all("components", lambda chunk: chunk.argmax(axis=1))
        obs[_COMPONENT] = as_text(pd.Series(codes))
    return obsm, obs


def _clusters(adata: anndata.AnnData) -> dict[str, Any] | None:
    if "neighbors" not in adata.uns:
        return None
    return {
        "n_clusters": len(adata.obs["leiden"].cat.categories),
        "resolution": adata.uns["leiden"]["params"]["resolution"],
        "modularity": adata.uns["leiden"]["modularity"],
        "recall": adata.uns["neighbors"]["recall"],
    }


def _metrics(training: Training) -> dict[str, Any]:
    model, runtime, last = training.model, training.runtime, training.model.history.iloc[-1]
    loaded, n_train = training.loaded, training.train.places.size
    return {
        "format_version": FORMAT_VERSION,
        "scfast_version": __version__,
        **asdict(model.origin),
        "settings": asdict(model.settings),
        "backend": runtime.backend.NAME,
        "device": runtime.device,
        "kernels": runtime.kernels,
        "streamed": loaded.cells.counts.in_memory is None,
        "store": loaded.store and str(loaded.store),
        "n_cells": len(training.obs),
        "n_genes": len(model.genes.names),
        "n_train": n_train,
        "n_validation": training.validator.part.places.size,
        "n_empty": int(loaded.cells.counts.empty.sum()),
        "n_filtered": int(np.sum(loaded.quality.get(FILTERED, 0))),
        "epochs": len(model.history),
        "headline": model.settings.headline,
        f"train_{model.settings.headline}": last.get("train_elbo", last["reconstruction_loss"]),
        **_stopping(training),
        "cells_per_second": n_train * len(model.history) / sum(training.epoch_seconds),
    }


@dataclass(frozen=True)
class Run:
    """`metrics.json` is written last and the checkpoint then removed, which marks the end."""

    folder: Path
    inputs: list[Path]
    options: Options
    cluster: bool
    monitor: Monitor
    report: bool = False

    def _request(self, counts: Counts) -> str:
        """A digest of what was asked for, and of the state of the inputs."""
        files = [(Path(name).name, stamp[:2]) for name, stamp in counts.stamps.items()]
        text = json.dumps([self.options.recipe, self.cluster, files], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    def _finished(self) -> dict[str, Any] | None:
        """The metrics of this very run, if it has come to its end already."""
        whole = all((self.folder / name).exists() for name in (*RESULTS, "model"))
        if (self.folder / CHECKPOINT).exists() or not whole:
            return None
        metrics = read_metrics(self.folder)
        same = metrics.get("request") == self._request(open_as(self.inputs, self.options.reading))
        return metrics if same else None

    def _train(self, resume: bool) -> _TrainedRun:
        """Saves the model. Training's buffers are freed on return, to leave room for the graph."""
        run, monitor = self.folder, self.monitor
        given = self.inputs, self.options, monitor, run / CHECKPOINT
        training = run_training(*given, resume=resume, clustering=self.cluster)
        model, loaded = training.model, training.loaded
        for name in (*RESULTS, REPORT):
            check_not_input(run / name, training.counts.protected)
        with monitor.stage("write"):  # the model goes first, as the rest can be made again from it
            for name in (*RESULTS, REPORT):  # never leave an earlier run's beside this model
                (run / name).unlink(missing_ok=True)
            model.save(run / "model", overwrite=True)
            write_csv(run / HISTORY, model.history)
        with monitor.stage("embed"):
            is_graph_needed = self.cluster or self.report
            device = devices.after_training_on(
                training.runtime.device if is_graph_needed else "cpu"
            )
            embedding = training.of_all("embedding", xp=namespace(devices.marker(device)))
            obsm, flags = _latent(training, embedding)
            flags |= {EMPTY: loaded.cells.counts.empty, LIBRARY: loaded.cells.counts.libraries()}
        flags |= {name: values.to_numpy() for name, values in loaded.quality.items()}
        obs = training.obs.copy(deep=False)
        if _COMPONENT in flags:
            self._make_room(obs, _COMPONENT)
        obs = obs.assign(**flags)
        if FILTERED not in flags:  # an earlier run's flags would keep cells out of the clusters
            self._make_room(obs, FILTERED)
        metrics = _metrics(training) | {"request": self._request(training.counts)}
        metrics |= {"n_processes": self.options.spread.size, "n_devices": self.options.n_devices}
        metrics |= {
            "inputs": [path.name for path in self.inputs],
            "unlabelled": self.options.unlabelled,
        }
        adata = make_adata(obs=obs, obsm=obsm, uns=record_of(model))
        reader = _make_reader(training) if is_graph_needed else None
        return _TrainedRun(model, adata, metrics, embedding, reader, _read_batches(training))

    def _make_room(self, obs: pd.DataFrame, name: str) -> str | None:
        if kept := make_room(obs, name):
            self.monitor.note(f'The input\'s obs["{name}"] is kept as obs["{kept}"]')
        return kept

    def _complete(self, resume: bool) -> dict[str, Any]:
        model, adata, metrics, embedding, reader, batches = self._train(resume)
        release()
        if self.cluster:
            for name in CLUSTER_COLUMNS:
                metrics[f"input_{name}"] = self._make_room(adata.obs, name)
            max_umap_cells = _MAX_GPU_UMAP_CELLS if on_gpu(embedding) else _MAX_CPU_UMAP_CELLS
            has_umap = adata.n_obs <= max_umap_cells
            clustering = Clustering(seed=self.options.seed, fine_key=FINE_CLUSTERS, umap=has_umap)
            if stopping := metrics["stopping"]:  # the method that the kept check scored
                clustering = replace(clustering, key_added="leiden", **stopping["clustering"])
            clustering.apply(adata, self.monitor, embedding)
        if reader is not None:
            if self.cluster:
                add_cluster_tables(adata, reader, batches, model.genes, self.monitor)
            add_sample_layouts(adata, reader, embedding, batches is not None, self.monitor)
        check = adata.uns.get(INTEGRATION_CHECK_KEY)
        metrics["integration_check"] = None if check is None else count_checked_cells(check)
        with self.monitor.stage("write"), replacing(self.folder / EMBEDDING) as scratch:
            write_h5ad(adata, scratch)
        metrics |= {"seconds": self.monitor.seconds, "clusters": _clusters(adata)}
        if self.report:
            with self.monitor.stage("report"):
                from scfast.report.page import write_page  # Matplotlib is slow to load

                title = self.folder.resolve().name
                record = json.loads(json.dumps(metrics))  # as `scfast report` will read it
                write_page(self.folder / REPORT, title, model, adata, record, embedding)
            metrics["seconds"] = self.monitor.seconds
        write_json(self.folder / METRICS, metrics)
        remove_leftovers(self.folder / CHECKPOINT)
        (self.folder / CHECKPOINT).unlink()
        return metrics

    def make(self, overwrite: bool = False, resume: bool = False) -> dict[str, Any]:
        """Train, write the run, and return its metrics. Of several processes, one writes."""
        checkpoint, tables = self.folder / CHECKPOINT, self.options.metadata or []
        if resume and (metrics := self._finished()):
            self.monitor.note(f"{self.folder} is finished already")
            return metrics
        if resume and not (overwrite or checkpoint.exists()) and (self.folder / METRICS).exists():
            raise InputError(
                f"{self.folder} holds a finished run of other inputs or options, or one that has "
                "lost a file. Choose another folder, or replace it with --overwrite."
            )
        tables = map(Path, tables if isinstance(tables, list) else [tables])
        check_run(
            self.folder, overwrite or (resume and checkpoint.exists()), [*self.inputs, *tables]
        )
        if self.options.spread.rank:
            run_training(self.inputs, self.options, self.monitor, checkpoint, resume=resume)
            return {}
        try:
            with prepare_graph_kernels(*planned(self.options), self.cluster, self.report):
                return self._complete(resume)
        except (KeyboardInterrupt, Terminated, WriteError, TeamError):
            if checkpoint.exists():
                self.monitor.note("Stopped. To go on, give the same command with --resume.")
            raise
