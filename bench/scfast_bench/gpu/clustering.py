"""Time exact kNN, Leiden and UMAP on 50 dimensions, and score clusters against known labels."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from scfast import devices, graph, metrics
from scfast.monitor import Monitor
from scfast.options import Options
from scfast.training import run_training
from scfast_bench.gpu.datasets import BATCH_KEY, Dataset, import_array_module
from scfast_bench.graph import blobs
from scfast_bench.peers.exclusive import acquire_machine
from scfast_bench.results import Results
from scfast_kernels.arrays import on_gpu, to_host
from scfast_kernels.jit import Array

EMBEDDING_KINDS = ("trained", "blobs", "noise")
_DIMENSION_COUNT = 50
_WARM_UP_CELLS = 100_000
_MAX_RUNS = 3
_THIRD_RUN_BUDGET_SECONDS = 6
_RESOLUTIONS = (0.05, 0.1, 0.2, 0.4, 1.0)


def get_true_clusters(obs: pd.DataFrame) -> Array:
    """The model has no covariate for the simulated condition, so it splits each type in two."""
    return obs.groupby(["cell_type", "condition"], observed=True).ngroup().to_numpy()


def compute_ari(connectivities: Any, truth: Array) -> dict[str, float]:
    """Leiden's ARI at the default resolution, and at the best of a grid."""
    scores = [
        float(metrics.ari(to_host(graph.leiden(connectivities, resolution)), truth))
        for resolution in _RESOLUTIONS
    ]
    return {"ari": scores[-1], "best_ari": max(scores)}


def _create_embedding(kind: str, dataset: Dataset, device: str, duration: float) -> Array:
    if kind == "blobs":
        return blobs(dataset.cell_count, _DIMENSION_COUNT).z
    if kind == "noise":
        return np.random.default_rng(0).standard_normal((dataset.cell_count, _DIMENSION_COUNT), "f")
    settings = {"n_latent": _DIMENSION_COUNT, "duration": duration}
    options = Options(batch_key=BATCH_KEY, validation=0, device=device, settings=settings)
    return run_training(dataset.store_path, options, Monitor()).of_all("embedding")


def _time_stages(z: Array) -> tuple[dict[str, float], Array]:
    """Return the seconds of each stage, and the Leiden labels."""
    seconds: dict[str, float] = {}

    def run_stage(function: Any, *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments, **options)
        if on_gpu(z):
            devices.import_cupy().cuda.runtime.deviceSynchronize()
        seconds[function.__name__] = time.perf_counter() - start
        return result

    neighbors = run_stage(graph.knn, z, mode="exact")
    connectivities = run_stage(graph.connectivities, *neighbors)
    labels = run_stage(graph.leiden, connectivities)
    run_stage(graph.umap, connectivities, z=z)
    return seconds | {"total": sum(seconds.values())}, to_host(labels)


def measure_clustering(
    kind: str, dataset: Dataset, device: str, duration: float
) -> Iterator[Results]:
    """Report the fastest of two or three runs, and whether all gave the same labels."""
    devices.marker(device)
    z = import_array_module(device).asarray(_create_embedding(kind, dataset, device, duration))
    _time_stages(z[:_WARM_UP_CELLS])
    acquire_machine()
    runs: list[dict[str, float]] = []
    labelings: list[Array] = []
    while len(runs) < _MAX_RUNS:
        seconds, labels = _time_stages(z)
        runs.append(seconds)
        labelings.append(labels)
        yield {
            "seconds": min(runs, key=lambda run: run["total"]),
            "each_run_seconds": [run["total"] for run in runs],
            "cluster_count": int(labels.max()) + 1,
        }
        if len(runs) > 1:
            yield {"labels_repeat": all(np.array_equal(labels, other) for other in labelings)}
            if sum(run["total"] for run in runs) > _THIRD_RUN_BUDGET_SECONDS:
                return
