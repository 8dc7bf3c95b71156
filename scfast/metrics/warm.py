"""Compile a run's graph kernels in subprocesses, while it reads its input and trains."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_matrix

from scfast import devices, graph, metrics
from scfast.metrics.selection import AGREEMENT, METRICS
from scfast.metrics.sparse_rows import log_normalise
from scfast_kernels.jit import cache_folder, can_cache

if TYPE_CHECKING:
    from scfast.models.settings import Settings
    from scfast.options import Options

UNINTEGRATED_DIMENSION_COUNT = 20  # principal components, for the layout before integration
_MARK = "clustering-compiled"


@contextmanager
def _compile_cpu_kernels_in_background() -> Iterator[None]:
    """The other process only fills the kernel cache, so nothing depends on its success."""
    if not can_cache() or (cache_folder() / _MARK).exists():
        yield
        return
    command, quiet = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet) as process:
        try:
            yield
        except BaseException:
            process.kill()
            raise


def _list_selftest_cases(
    options: "Options", n_latent: int, cluster: bool, report: bool
) -> list[str]:
    stop_on = str(options.stop_on).lower().replace("_", "-")
    checks_clusters = stop_on in METRICS
    is_used = {
        f"knn:{n_latent}": cluster or report or checks_clusters,
        "connectivities": cluster or report or checks_clusters,
        "leiden": cluster or checks_clusters,
        "louvain": options.stop_algorithm == "louvain",
        "umap": cluster or report,
        "lisi": report,
        "ari": stop_on in AGREEMENT or (report and options.labels_key is not None),
        "separation": checks_clusters and stop_on not in AGREEMENT,
    }
    if options.batch_key is not None and (cluster or report):
        is_used[f"knn:{UNINTEGRATED_DIMENSION_COUNT}"] = True
    return [case for case in is_used if is_used[case]]


def prepare_graph_kernels(
    options: "Options", settings: "Settings", cluster: bool, report: bool
) -> AbstractContextManager[None]:
    """The context must last until the run's last use of a graph or score."""
    # Under SLURM, CUDA must not start before the task's own GPUs are selected.
    if options.device != "cpu" and options.spread.size == 1 and devices.has_cupy_and_gpu():
        cases = _list_selftest_cases(options, settings.n_latent, cluster, report)
        return devices.run_selftest_in_background(cases, options.max_memory)
    return _compile_cpu_kernels_in_background() if cluster or report else nullcontext()


if __name__ == "__main__":
    z = np.random.default_rng(0).random((200, 2), np.float32)
    graph.leiden(network := graph.connectivities(*graph.knn(z)))
    graph.umap(network, z=z, epochs=2)
    metrics.lisi(z, z[:, 0] < 0.5)
    metrics.score_populations(z, z[:, 0] < 0.5)
    log_normalise(csr_matrix(z), 1)
    (cache_folder() / _MARK).touch()
