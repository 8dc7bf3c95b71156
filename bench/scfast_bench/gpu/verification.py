"""Correctness on the device: the GPU tests, and compute-sanitizer on a small workload.

`python -m scfast_bench.gpu.verification WORKLOAD DEVICE` runs one workload.
"""

import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from scipy.sparse import csr_matrix

import scfast
from scfast import devices, graph, metrics
from scfast.engine.runtime import Runtime
from scfast.errors import TrainingError
from scfast.monitor import Monitor
from scfast.options import Options
from scfast.training import run_training
from scfast_bench.gpu.datasets import BATCH_KEY, import_array_module
from scfast_bench.results import Results, require_fused_kernels
from scfast_kernels.arrays import beside
from scfast_kernels.launch import n_threads

CHECKOUT_DIRECTORY = Path(scfast.__file__).parent.parent
TEST_DIRECTORY = CHECKOUT_DIRECTORY / "tests" / "gpu"
SANITIZER = "compute-sanitizer"


class _TrainingWorkload(NamedTuple):
    gene_count: int
    batch_size: int
    settings: dict[str, Any]


# Together these launch every training kernel: with several cells in a block, with several tiles of
# genes, and with a large minibatch. No size is a multiple of a block size.
_TRAINING_WORKLOADS = {
    "nb": _TrainingWorkload(2003, 601, {}),
    "zinb": _TrainingWorkload(
        9001, 67, {"likelihood": "zinb", "constrained": False, "dispersion": "gene-cell"}
    ),
    "normal": _TrainingWorkload(
        101, 4201, {"likelihood": "normal", "variance": "learnt", "input": "standardised"}
    ),
}
WORKLOADS = (*_TRAINING_WORKLOADS, "graph")


def _run_training_workload(workload: _TrainingWorkload, device: str) -> Runtime:
    """Two steps, and one validation pass."""
    gene_count, batch_size, settings = workload
    with TemporaryDirectory() as directory:
        path = scfast.simulate(Path(directory) / "cells.h5ad", 2 * batch_size, gene_count, depth=3)
        options = Options(
            batch_key=BATCH_KEY,
            n_top_genes=None,
            epochs=1,
            batch_size=batch_size,
            device=device,
            settings=settings,
        )
        return run_training(path, options, Monitor()).runtime


def _run_graph_workload(device: str) -> None:
    xp = import_array_module(device)
    rng = np.random.default_rng(0)
    types = np.arange(1501) % 3
    labels = xp.asarray(types)
    for dimension_count in (10, 50):
        centres = 8 * np.eye(dimension_count)[types]
        z = xp.asarray(rng.normal(centres), "f")
        connectivities = graph.connectivities(*graph.knn(z, mode="exact"))
    graph.leiden(connectivities)
    graph.louvain(connectivities)
    graph.umap(connectivities, z=z, epochs=3)
    metrics.lisi(z, labels, 5)
    counts = beside(csr_matrix(rng.poisson(0.3 + np.eye(3, 9)[types]).astype("f")), z)
    for space in (z, metrics.GeneSpace(counts, xp.arange(len(types)) % 2)):
        for compute_score in (metrics.silhouette, metrics.davies_bouldin):
            compute_score(space, labels)


def run_workload(name: str, device: str) -> Iterator[Results]:
    """As a prerequisite of other jobs, this fills the kernel cache once for all of them."""
    if name == "graph":
        devices.marker(device)
        _run_graph_workload(device)
        yield {}
    else:
        runtime = _run_training_workload(_TRAINING_WORKLOADS[name], device)
        yield {"runtime": str(runtime)}
        require_fused_kernels(runtime.kernels)


def run_sanitizer(tool: str, workload: str, device: str) -> Iterator[Results]:
    command = [
        *(SANITIZER, "--tool", tool, "--kernel-name", "kns=scfast_", "--error-exitcode", "1"),
        *("--target-processes", "application-only", "--report-api-errors", "no"),
        *("--print-limit", "10", "--launch-timeout", "0", "--show-backtrace", "device"),
        *(sys.executable, "-m", __name__, workload, device),
    ]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(process.stdout)
    summaries = [line.strip("= ") for line in process.stdout.splitlines() if "SUMMARY" in line]
    yield {"summary": "; ".join(summaries)}
    if process.returncode or not summaries:
        raise TrainingError(f"{tool} exited with status {process.returncode}: {summaries}")


def run_tests(device: str) -> Iterator[Results]:
    with TemporaryDirectory() as directory:
        report_path = Path(directory) / "report.xml"
        command = [sys.executable, "-m", "pytest", str(TEST_DIRECTORY), "-v", "--tb=short"]
        command += ["--durations=10", "-p", "no:cacheprovider", f"--junitxml={report_path}"]
        if device == "cuda":
            command.append("--require-gpu")
        if find_spec("xdist"):
            command += ["-n", str(max(n_threads() // 3, 1))]
        exit_status = subprocess.run(command, cwd=CHECKOUT_DIRECTORY, check=False).returncode
        cases = ElementTree.parse(report_path).findall(".//testcase")
    failures = {
        case.get("name"): outcome.get("message", "")[:500]
        for case in cases
        for outcome in case
        if outcome.tag in ("failure", "error")
    }
    skipped_count = sum(case.find("skipped") is not None for case in cases)
    passed_count = len(cases) - skipped_count - len(failures)
    yield {"passed_count": passed_count, "skipped_count": skipped_count, "failures": failures}
    if exit_status:
        raise TrainingError(f"pytest exited with status {exit_status}: {len(failures)} failures")


if __name__ == "__main__":
    list(run_workload(*sys.argv[1:]))
