"""`scfast bench train`: cells a second, beside scvi-tools at its fastest."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import numpy as np

from scfast.console import show_table
from scfast.data.counts import open_counts
from scfast.data.covariates import Covariates, column
from scfast.data.h5ad import write_h5ad
from scfast.data.simulate import simulate
from scfast.data.survey import choose_genes
from scfast.errors import check_whole
from scfast.monitor import Monitor
from scfast.options import Options, planned
from scfast.training import run_training
from scfast_bench import profiling
from scfast_bench.peer import Peer, PeerError
from scfast_bench.results import Results, fused_runtime, require_fused_kernels
from scfast_kernels.ffi.host import kernel_seconds

DEPTH = 3.3  # makes 11% of the simulated counts non-zero
_PEER_EPOCHS, _PEER_STEPS = 6, 160  # the steps of an epoch, at most
PEER_SETUPS = {
    "cpu": [(), ("dense",), ("dense", "compile")],
    "cuda": [
        ("dense",),
        ("sparse_transfer",),
        ("resident",),
        ("resident", "compile"),
    ],
}
_PEER_FLAGS = "dense", "compile", "sparse_transfer", "resident"


@dataclass(frozen=True)
class Workload:
    n_cells: int
    n_genes: int
    data: Path | None
    batch_key: str | None
    batch_sizes: tuple[int, ...]
    network: dict[str, int]
    device: str

    @contextmanager
    def file(self) -> Iterator[tuple[Path, str | None]]:
        """The one file that both programs read, and its batch key."""
        check_whole("genes", self.n_genes)
        with TemporaryDirectory() as folder:
            path = Path(folder) / "cells.h5ad"
            if self.data is None:
                yield simulate(path, self.n_cells, self.n_genes, depth=DEPTH), "batch"
                return
            counts, keys = open_counts(self.data), [self.batch_key] if self.batch_key else []
            Covariates.learn(counts.obs, keys, ())
            matrix = counts.to_csr(choose_genes(counts, self.n_genes, None))
            obs = {key: column(counts.obs, key).to_numpy() for key in keys}
            write_h5ad(anndata.AnnData(matrix, obs=obs)[np.diff(matrix.indptr) > 0].copy(), path)
            yield path, self.batch_key


def summarise_speed(n_cells: int, epoch_seconds: list[float]) -> Results:
    """The first epoch is left out, as it may compile."""
    speeds = [n_cells / seconds for seconds in epoch_seconds[1:]]
    return {"median": statistics.median(speeds), "least": min(speeds), "most": max(speeds)}


def ours(path: Path, keywords: dict[str, Any]) -> Results:
    options = Options.from_keywords({"n_top_genes": None, "validation": 0} | keywords)
    monitor, before = Monitor(), kernel_seconds()
    training = run_training(path, options, monitor)
    require_fused_kernels(training.runtime.kernels)
    kernels = {
        f"train: {name.removeprefix('scfast_cpu_')}": seconds - before.get(name, 0)
        for name, seconds in kernel_seconds().items()
        if seconds > before.get(name, 0)
    }
    stages = dict(monitor.seconds)
    if kernels:
        stages |= kernels | {"train: XLA's own operations": stages["train"] - sum(kernels.values())}
    return summarise_speed(training.train.places.size, training.epoch_seconds) | {
        "stage_seconds": stages
    }


def _fastest(setups: dict[str, Results], n_cells: int) -> Results:
    if "failed" in (plainest := next(iter(setups.values()))):
        raise PeerError(f"scvi-tools failed: {plainest['failed']}")
    for name, result in setups.items():
        if "failed" in result:
            print(f"scvi-tools with {name} failed: {result['failed']}", file=sys.stderr)
        else:
            setups[name] = summarise_speed(n_cells, result["epoch_seconds"])
    best = max(setups, key=lambda name: setups[name].get("median", 0))
    return {**setups[best], "setup": best, "setups": setups}


def theirs(
    peer: Peer,
    path: Path,
    n_cells: int,
    sizes: Sequence[int],
    only: Any = None,
    epoch_count: int = _PEER_EPOCHS,
    **job: Any,
) -> list[Results]:
    """For each batch size, the fastest of every way of setting scvi-tools up, or `only` some."""
    print("scvi-tools", file=sys.stderr)
    setups = {" + ".join(each) or "sparse": each for each in only or PEER_SETUPS[job["device"]]}
    runs = [
        {"batch_size": size} | {s: s in setup for s in _PEER_FLAGS}
        for size in sizes
        for setup in setups.values()
    ]
    job |= {"cell_count": n_cells, "epochs": epoch_count, "steps": _PEER_STEPS}
    result = peer.run("throughput", path, runs=runs, **job)
    timed, versions = iter(result["runs"]), {"versions": result["versions"]}
    return [
        _fastest({name: next(timed) for name in setups}, min(n_cells, _PEER_STEPS * size))
        | versions
        for size in sizes
    ]


def measure_pytorch(
    peer: Peer, path: Path, keywords: dict[str, Any], epoch_count: int = _PEER_EPOCHS
) -> Results:
    """Time the PyTorch baseline on the model that `keywords` of `scfast.train` define."""
    options, settings = planned(Options.from_keywords(keywords))
    result = peer.run(
        "throughput",
        path,
        "pytorch_job.py",
        settings=asdict(settings),
        batch_key=options.batch_key,
        batch_size=options.batch_size,
        device=options.device,
        epochs=epoch_count,
    )
    details = {name: result[name] for name in ("epoch_losses", "versions")}
    return summarise_speed(result["cells_per_epoch"], result["epoch_seconds"]) | details


def measure(workload: Workload, peer: Peer | None, profile: bool) -> Results:
    if profile:
        profiling.enable_command_buffer_profiling()
    runtime = fused_runtime(workload.device)
    rows: list[Results] = []
    with workload.file() as (path, key):
        matrix = open_counts(path).to_csr()
        n_cells, n_genes = matrix.shape
        job: dict[str, Any] = {"batch_key": key, "device": runtime.device}
        for size in workload.batch_sizes:
            print(f"scfast, batch {size}", file=sys.stderr)
            keywords = {"model": "scvi", "likelihood": "nb", "batch_size": size} | workload.network
            rows.append({"batch_size": size, "scfast": ours(path, keywords | job)})
            if not profile:
                del rows[-1]["scfast"]["stage_seconds"]
            if runtime.device == "cuda" and profile:
                rows[-1]["profile"] = profiling.profile_training(path, keywords | job)
            if runtime.device == "cuda" and peer:
                print(f"PyTorch, batch {size}", file=sys.stderr)
                rows[-1]["pytorch"] = measure_pytorch(peer, path, keywords | job)
        if peer:
            sizes = workload.batch_sizes
            others = theirs(peer, path, n_cells, sizes, network=workload.network, **job)
            for row, other in zip(rows, others, strict=True):
                row |= {"scvi-tools": other, "ratio": row["scfast"]["median"] / other["median"]}
    data = {"name": workload.data.name if workload.data else "simulated", "cells": n_cells}
    data |= {"genes": n_genes, "non_zero": matrix.nnz / n_cells / n_genes}
    return {"runtime": str(runtime), "data": data, "network": workload.network, "runs": rows}


def show(results: Results) -> None:
    runs, data, network = results["runs"], results["data"], results["network"]
    header = ["", *(f"batch {run['batch_size']:,}" for run in runs)]
    rows = [["scfast", *(f"{run['scfast']['median']:,.0f}" for run in runs)]]
    if "ratio" in runs[0]:
        peers = [run["scvi-tools"] for run in runs]
        name = f"scvi-tools {peers[0]['versions']['scvi-tools']}"
        rows.append([name, *(f"{peer['median']:,.0f}" for peer in peers)])
        rows.append(["its fastest setup", *(peer["setup"] for peer in peers)])
        rows.append(["ratio", *(f"{run['ratio']:.1f}x" for run in runs)])
    if "pytorch" in runs[0]:
        name = f"PyTorch {runs[0]['pytorch']['versions']['torch']}, CUDA graph"
        rows.append([name, *(f"{run['pytorch']['median']:,.0f}" for run in runs)])
        ratios = (run["scfast"]["median"] / run["pytorch"]["median"] for run in runs)
        rows.append(["ratio", *(f"{ratio:.1f}x" for ratio in ratios)])
    title = (
        f"Cells a second: {data['name']}, {data['cells']:,} cells x {data['genes']:,} genes, "
        f"{data['non_zero']:.0%} non-zero; {network['n_layers']} x {network['n_hidden']}, NB; "
        f"{results['runtime']}"
    )
    show_table(title, header, rows)
    if "stage_seconds" in runs[0]["scfast"]:
        stages = [run["scfast"]["stage_seconds"] for run in runs]
        rows = [[name, *(f"{times.get(name, 0):.2f}" for times in stages)] for name in stages[0]]
        show_table("Seconds by stage, over a run of the default length", header, rows)
    for run in runs:
        if "profile" in run:
            profiling.show_profile(f"One step at batch {run['batch_size']:,}", run["profile"])
