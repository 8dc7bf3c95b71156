"""Check an installation by using it."""

import os
import platform
import shutil
from collections.abc import Callable, Iterator
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from scfast import devices, graph, metrics
from scfast.engine import backend, runtime
from scfast_kernels.arrays import beside, to_host
from scfast_kernels.launch import n_threads

_PACKAGES = ("scfast", "tensorflow", "jax", "keras", "numba", "numba-cuda", "numpy", "anndata")


class Finding(NamedTuple):
    name: str
    good: bool
    detail: str


def versions() -> dict[str, str]:
    installed = {str(package.name).lower(): package.version for package in distributions()}
    chosen = {name: installed[name] for name in _PACKAGES if name in installed}
    return {"python": platform.python_version(), **chosen}


def _cpu_kernels() -> str:
    from scfast.engine.selftest import TOLERANCE, largest_error

    error = largest_error("cpu")
    if not error < TOLERANCE:
        raise RuntimeError(f"they differ from their twins by {error:.1e}")
    return f"within {error:.0e} of their twins, on {n_threads()} threads"


def _gpu() -> str:
    loaded = backend.load()
    cure = f"Install scfast with the extra {runtime.CUDA_EXTRAS[loaded.NAME]}."
    name = loaded.gpu_name()
    if name is None:
        if shutil.which("nvidia-smi") and os.path.exists("/dev/nvidiactl"):
            raise RuntimeError(
                f"an NVIDIA driver is running, but {loaded.NAME} sees no GPU. {cure}"
            )
        return "none found, so models run on the CPU"
    if not find_spec("numba_cuda"):
        raise RuntimeError(f"{name} needs numba-cuda for the fused kernels. {cure}")
    if not find_spec("cupy"):
        raise RuntimeError(f"{name} needs CuPy for graphs, scores and fast streaming. {cure}")
    runtime.select_runtime("cuda")  # the self-tests run on the GPU that it selects
    if failure := runtime.gpu_failure(again=True):
        raise RuntimeError(f"the fused kernels do not run on {name}: {failure}")
    if failure := devices.gpu_failure(again=True):
        raise RuntimeError(f"graphs and scores do not run on {name}: {failure}. {cure}")
    return f"{name}; the fused kernels match their twins, and graphs and scores match the CPU's"


def _training() -> str:
    from scfast.data.simulate import simulate
    from scfast.training import train

    with TemporaryDirectory() as folder:
        path = simulate(Path(folder) / "cells.h5ad", 1000, 300, depth=5)
        elbo = train(path, batch_key="batch", epochs=10, validation=0).history["train_elbo"]
    summary = f"the ELBO of simulated cells went from {elbo.iloc[0]:.1f} to {elbo.iloc[-1]:.1f}"
    if not elbo.iloc[-1] > elbo.iloc[0]:
        raise RuntimeError(summary)
    return summary


def _clustering(engine: str) -> str:
    rng, types = np.random.default_rng(0), np.arange(900) % 3
    z = (rng.normal(size=(900, 5)) + 10 * np.eye(5)[types]).astype(np.float32)
    found = graph.knn(beside(z, devices.marker("auto")), engine=engine)
    if not np.allclose(to_host(found[1]), KDTree(z).query(z, 15)[0], rtol=1e-3, atol=1e-4):
        raise RuntimeError("the neighbours differ from SciPy's")
    clusters = to_host(graph.leiden(graph.connectivities(*found), 0.05, engine=engine))
    if not (score := metrics.ari(clusters, types)) > 0.99:
        raise RuntimeError(f"Leiden found three plain groups with an ARI of only {score:.2f}")
    return "the neighbours match SciPy's, and Leiden finds three planted groups"


def _rapids() -> str:
    if not any(map(find_spec, ("cudf", "cuml", "cugraph"))):
        return (
            'not installed; for engine="rapids", run: pip install ".[cuda13,rapids-cu13]" (or 12)'
        )
    return _clustering("rapids")


def examine() -> Iterator[Finding]:
    checks: dict[str, Callable[[], str]] = {
        "Versions": lambda: ", ".join(map(" ".join, versions().items())),
        "Back end": lambda: backend.load().NAME,
        "CPU kernels": _cpu_kernels,
        "GPU": _gpu,
        "Training": _training,
        "Clustering": lambda: _clustering("scfast"),
        "RAPIDS": _rapids,
    }
    for name, check in checks.items():
        try:
            yield Finding(name, True, check())
        except Exception as error:  # whatever broke is the finding
            yield Finding(name, False, str(error))
