"""From a large h5ad file to a finished run with its report, as one command with its defaults."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import anndata

from scfast import metrics
from scfast.devices import marker
from scfast_bench.commands import run_command
from scfast_bench.gpu.clustering import compute_ari, get_true_clusters
from scfast_bench.gpu.datasets import BATCH_KEY
from scfast_bench.peers.exclusive import acquire_machine
from scfast_bench.results import Results, require_fused_kernels
from scfast_kernels.arrays import beside


def _time_command(
    path: Path, run_directory: Path, device: str, duration: float, *options: str
) -> Results:
    """Each run has its own store directory, so that it reads the h5ad file."""
    options += (f"--set=duration={duration}",)
    arguments = "-o", run_directory, "--batch-key", BATCH_KEY, "--device", device, *options
    seconds = run_command("train", path, *arguments, SCFAST_STORES=f"{run_directory}-stores")
    record = json.loads((run_directory / "metrics.json").read_text())
    require_fused_kernels(record["kernels"])
    return {
        "seconds": seconds,
        "stage_seconds": record["seconds"],  # reading overlaps the start of the backend
        **{name: record[name] for name in ("epochs", "batch_size", "streamed", "validation_elbo")},
    }


def _score_run(run_directory: Path, device: str) -> Results:
    adata = anndata.read_h5ad(run_directory / "embedding.h5ad")
    truth = get_true_clusters(adata.obs)
    scores = compute_ari(beside(adata.obsp["connectivities"], marker(device)), truth)
    return scores | {"ari": float(metrics.ari(adata.obs["leiden"], truth))}


def measure_default_run(path: Path, device: str, duration: float) -> Iterator[Results]:
    """Run the command twice, with `path` in the page cache both times.

    The job's environment must name empty compilation caches.
    """
    with path.open("rb") as source, open(os.devnull, "wb") as sink:
        shutil.copyfileobj(source, sink)
    acquire_machine()
    for name in ("cold", "warm"):
        yield {name: _time_command(path, path.parent / name, device, duration)}
    yield _score_run(path.parent / "warm", device)


def measure_long_run(path: Path, device: str, duration: float) -> Iterator[Results]:
    """Ten times `duration`. It runs beside other jobs, so its time is not reported."""
    run_directory = path.parent / "long"
    run = _time_command(path, run_directory, device, 10 * duration, "--no-report")
    yield {name: run[name] for name in ("epochs", "validation_elbo")}
    yield _score_run(run_directory, device)
