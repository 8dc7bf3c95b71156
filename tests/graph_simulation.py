"""Run graphs and scores by their GPU path, with no GPU. Arrays are those of `cupy_standin`.

With NUMBA_ENABLE_CUDASIM=1, each kernel runs on the simulator. Without it, each is compiled for
sm_90, and larger inputs run on `cuda_emulator`.
"""

import pkgutil
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import anndata
import numba
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial import KDTree

import cupy_standin
import scfast
import scfast_kernels.cuda
from cuda_emulator import Emulator
from scfast import devices, graph, metrics, runs
from scfast.engine import backend
from scfast.graph import cluster_merging
from scfast.graph.neighbors import query
from scfast.graph.network import Network
from scfast.metrics import selftest
from scfast.monitor import Monitor
from scfast.options import Options
from scfast.report import layouts
from scfast_kernels import launch
from scfast_kernels.cuda import (
    cooperative,
    driver,
    prefiltered_search,
    spreading,
    tensor_cores,
    toolkit,
)
from scfast_kernels.portable.layout import CERTAIN, NEGATIVE_SAMPLES, Epochs, Forces

cupy = cupy_standin.install()
launch.GPU_THREADS = 3
anndata.settings.allow_write_nullable_strings = True
launched_names = set()
MAX_LEIDEN_SYNCHRONIZATIONS = 24
MAX_CHECK_SYNCHRONIZATIONS = 72  # with a grid of three resolutions
# One Leiden run, and as many again for the neighbours, the merge and the score.
MAX_AUTO_CHECK_SYNCHRONIZATIONS = 2 * MAX_LEIDEN_SYNCHRONIZATIONS


def get_kernel_names():
    """Of every portable kernel, and of every CUDA kernel that takes a grid barrier."""
    names = {prefiltered_search._search_prefiltered.__name__}
    for name, module in list(sys.modules.items()):
        if name.startswith("scfast_kernels") and not name.startswith("scfast_kernels.cpu"):
            for value in vars(module).values():
                if isinstance(value, launch.Kernel):
                    names.add(value.gpu_body.__name__)
                elif type(value).__name__ == "function" and value.__code__.co_argcount:
                    is_cooperative = value.__code__.co_varnames[0].endswith("barrier")
                    names.update([value.__name__] * is_cooperative)
    return names


def record_launches(launch_grid):
    def record_launch(kernel, *arguments):
        launched_names.add(kernel.__name__)
        launch_grid(kernel, *arguments)

    spreading.launch_grid = record_launch


def blobs(n, d=6):
    rng = np.random.default_rng(1)
    types, batches = rng.integers(2, size=n), rng.integers(2, size=n)
    z = rng.normal(size=(n, d)) + 4 * np.eye(d)[types] + 0.5 * batches[:, None]
    return z.astype(np.float32), types, batches


def same_panel(n):
    z, types, batches = blobs(n)
    given = z, types, batches, z + batches[:, None]
    gpu, cpu = (
        metrics.scib(*each[:3], unintegrated=each[3])
        for each in ([*map(cupy.asarray, given)], given)
    )
    np.testing.assert_allclose(list(gpu.values()), list(cpu.values()), atol=0.01)


def assert_neighbors_match(z, k, **options):
    actual = graph.knn(cupy.asarray(z), k, **options)
    expected = graph.knn(z, k, **options)
    np.testing.assert_array_equal(actual[0].get(), expected[0])
    return actual, expected


def on_the_simulator():
    import warp_simulation

    sys.setswitchinterval(1e-5)  # the simulator's main thread polls, and holds the GIL
    prefix = "scfast_kernels.cuda."
    names = (each.name for each in pkgutil.iter_modules(scfast_kernels.cuda.__path__, prefix))
    modules = [module for module in map(import_module, names) if "device_function" in vars(module)]
    warp_simulation.install(set(modules) - {prefiltered_search, toolkit}, warp_size=2)
    warp_simulation.install([prefiltered_search, tensor_cores], warp_size=32)
    record_launches(warp_simulation.launch_grid)
    cupy_standin.multiprocessor_count[0] = 1
    driver.capability = lambda: (9, 0)
    assert_neighbors_match(blobs(30, 40)[0], 3)
    driver.capability = lambda: (7, 5)
    assert selftest.largest_error(45) < selftest.TOLERANCE
    same_panel(40)
    assert launched_names == get_kernel_names(), get_kernel_names() - launched_names


def check_neighbors():
    z = blobs(2600)[0]  # enough for four regions
    z[:400] = z[0]
    actual, expected = assert_neighbors_match(z, 20)
    assert abs(graph.connectivities(*actual).get() - graph.connectivities(*expected)).max() < 1e-5
    assert_neighbors_match(z[300:1700], 20, metric="cosine")
    assert graph.knn(cupy.asarray(z[400:1800]), mode="approximate").recall >= 0.99
    assert_neighbors_match(blobs(1300, 65)[0], 5)  # too wide for the tensor cores


def check_prefilter_margins():
    """Distances far below the rounding error of float16 still give the exact neighbours."""
    z = blobs(500, 64)[0]
    signs = np.resize(np.float32([-1, 1]), (len(z), 1))
    outlier = np.full((1, 64), 1e9, np.float32)
    for points in (z, z + 300 * signs, z + 3e3 * signs, z * 1e-25, np.vstack([z, outlier])):
        assert_neighbors_match(points, 10)


def create_hub_graph():
    """Vertex 0 has so many edges that a whole block takes its row."""
    network = graph.connectivities(*graph.knn(blobs(700)[0], 8)).tolil()
    network[0, 1:] = network[1:, 0] = 0.05
    return network.tocsr()


def check_communities():
    network = create_hub_graph()
    for matrix, find in [(network, graph.leiden), (sparse.triu(network, 0, "csr"), graph.louvain)]:
        cupy_standin.synchronizations.clear()
        labels = find(cupy_standin.csr_matrix(matrix), 2.0)
        assert cupy_standin.synchronizations.total() <= MAX_LEIDEN_SYNCHRONIZATIONS, (
            cupy_standin.synchronizations
        )
        np.testing.assert_array_equal(labels.get(), find(matrix, 2.0))


def check_degenerate_inputs():
    for matrix in (sparse.csr_matrix((1, 1)), sparse.csr_matrix((40, 40)), np.ones((40, 40))):
        on_device = cupy_standin.csr_matrix(sparse.csr_matrix(matrix))
        np.testing.assert_array_equal(graph.leiden(on_device).get(), graph.leiden(matrix))
        assert np.isfinite(graph.umap(on_device, epochs=3).get()).all()
    assert_neighbors_match(np.ones((1, 1), np.float32), 1)
    assert_neighbors_match(np.zeros((1400, 3), np.float32), 15)
    z = blobs(1500)[0]
    reference = z[:1400]
    queries = 50 * z[1400:]  # outside the range of the reference
    actual = query(cupy.asarray(reference), cupy.asarray(queries))
    np.testing.assert_array_equal(actual[0].get(), query(reference, queries)[0])
    np.testing.assert_allclose(actual[1].get(), KDTree(reference).query(queries, 15)[0], rtol=1e-6)


def check_layout():
    """Epochs are chaotic, so only the first two are compared with the CPU's."""
    matrix = create_hub_graph()
    rng = np.random.default_rng(0)
    vertex_count = matrix.shape[0]
    order = np.resize(rng.permutation(vertex_count), vertex_count + NEGATIVE_SAMPLES)
    epochs = Epochs(np.array([1, 2]), np.float32([0.02, 0.01]), order.astype(np.uint32))
    initial = rng.uniform(-5, 5, (vertex_count, 3)).astype(np.float32)
    scales = np.full(vertex_count, CERTAIN / 2**16, np.float32)

    def compute_steps(matrix, xp):
        network = Network.of(matrix)
        kernels = launch.import_kernels("layout", matrix)
        arrays = xp.asarray(scales), xp.asarray(initial.copy())
        options = Forces(*np.float32([0.6, 1.3, 5])), Epochs(*map(xp.asarray, epochs))
        positions = kernels.optimize_layout(network.graph, network.max_degree, *arrays, *options)
        return positions - xp.asarray(initial)

    actual = compute_steps(cupy_standin.csr_matrix(matrix), cupy).get()
    np.testing.assert_allclose(actual, compute_steps(matrix, np), atol=1e-4)
    layouts = []
    for block_count in (2, 1):
        cupy_standin.multiprocessor_count[0] = block_count
        layouts.append(graph.umap(cupy_standin.csr_matrix(matrix[:200, :200]), epochs=5).get())
    np.testing.assert_array_equal(*layouts)


def tools_store_host_arrays():
    z, types, _ = blobs(300)
    adata = anndata.AnnData(obs=pd.DataFrame(index=[*map(str, range(300))]), obsm={"X_scfast": z})
    for tool in (scfast.tl.neighbors, scfast.tl.leiden, scfast.tl.louvain, scfast.tl.umap):
        tool(adata, device="cuda")
    with TemporaryDirectory() as folder:
        adata.write_h5ad(Path(folder) / "cells.h5ad")
    assert metrics.ami(cupy.asarray(adata.obs["leiden"].cat.codes.to_numpy()), types) > 0.2


def check_stopping(path):
    """From the encoder to the score, a check stays on the device and rarely waits for it."""
    validation = import_module("scfast.engine.validation")
    find_clusters = validation.Validator.clusters
    counts = []

    def count_synchronizations(validator, parameters):
        cupy_standin.synchronizations.clear()
        result = find_clusters(validator, parameters)
        counts.append(cupy_standin.synchronizations.copy())
        return result

    validation.Validator.clusters = count_synchronizations
    options = {"labels_key": "cell_type", "batch_key": "batch", "validation": 0.5, "epochs": 2}
    numeric_grid = {"stop_resolutions": (0.4, 0.8, 1.2)}
    for metric in ("ami", "silhouette", "davies-bouldin"):
        cupy_standin.largest_transfer[0] = 0
        history = scfast.train(path, stop_on=metric, **numeric_grid, **options).history
        assert history["check_score"].notna().all()
        assert 0 < cupy_standin.largest_transfer[0] < 100
        assert counts[-1]["from_dlpack"] == 1
        assert counts[-1].total() <= MAX_CHECK_SYNCHRONIZATIONS, counts[-1]

    # Merging downloads a bounded sample of each initial cluster, and never the whole embedding.
    sample_size = 3
    options["epochs"] = 10
    for metric in ("ami", "davies-bouldin"):
        cupy_standin.largest_transfer[0] = 0
        with patch.object(cluster_merging, "_MAX_SAMPLE_SIZE", sample_size):
            model = scfast.train(path, stop_on=metric, stop_delay=10, **options)
            z = model.embed(path)
            initial, merged = graph.grid(z, resolutions=[1, "auto"])
        assert model.history["check_clusters"].iloc[-1] == merged.labels.max() + 1
        max_transfer = (initial.labels.max() + 1) * sample_size * z.shape[1]
        assert 0 < cupy_standin.largest_transfer[0] <= max_transfer < z.size / 10
        assert counts[-1]["from_dlpack"] == 1
        assert counts[-1].total() <= MAX_AUTO_CHECK_SYNCHRONIZATIONS, counts[-1]


def check_run(path):
    """A run uploads neither its embedding nor its graph, and stores the CPU's clusters."""
    cupy_standin.largest_upload[0] = 0
    layouts.UNINTEGRATED_DIMENSION_COUNT = 3  # these components are uploaded
    max_counts = int(np.quantile(np.asarray(anndata.read_h5ad(path).X.sum(axis=1)), 0.9))
    options = Options(batch_key="batch", epochs=2, max_counts=max_counts)
    record = runs.Run(path.parent / "run", [path], options, True, Monitor(), report=True).make()
    assert 0 < record["n_filtered"] < record["n_cells"] / 2, record["n_filtered"]
    assert 0 < cupy_standin.largest_upload[0] <= 3 * record["n_cells"]  # a layout's jitter
    adata = anndata.read_h5ad(path.parent / "run" / "embedding.h5ad")
    adata = adata[adata.obs["leiden"].notna()].copy()
    expected = graph.knn(adata.obsm["X_scfast"])
    assert abs(adata.obsp["connectivities"] - graph.connectivities(*expected)).max() < 1e-5
    expected_labels = graph.leiden(adata.obsp["connectivities"])
    np.testing.assert_array_equal(adata.obs["leiden_fine"].cat.codes, expected_labels)
    scfast.tl.leiden(adata, key_added="expected", device="cpu")
    np.testing.assert_array_equal(adata.obs["leiden"].cat.codes, adata.obs["expected"].cat.codes)


def check_training():
    devices.after_training_on = lambda _: "cuda"
    runs.prepare_graph_kernels = lambda *_: nullcontext()  # it starts self-tests
    backend.load()  # before Keras is imported
    inference = import_module("scfast.engine.inference")
    inference._ENTRIES_PER_CALL["cpu"] = 1 << 16  # so that an embedding takes several calls
    with TemporaryDirectory() as directory:
        path = scfast.simulate(Path(directory) / "cells.h5ad", 600, 100, n_types=3, depth=30)
        check_stopping(path)
        check_run(path)


def on_the_emulator():
    emulator = Emulator()
    emulator.install(cupy)
    record_launches(spreading.launch_grid)
    devices.gpu_failure = lambda: None
    cooperative._MIN_BLOCK_ROW_LENGTH = 300  # emulating 1,024 threads for a row is slow
    check_neighbors()
    check_prefilter_margins()
    check_communities()
    check_degenerate_inputs()
    check_layout()
    assert selftest.largest_error(300) < selftest.TOLERANCE
    same_panel(400)
    tools_store_host_arrays()
    check_training()
    assert launched_names == get_kernel_names(), get_kernel_names() - launched_names
    float32_kernels = "search", "nearest", "_search_prefiltered", "_optimize_layout", "_by_entries"
    for body, ptx in emulator.ptx_by_body.items():
        assert "NRT_" not in ptx, body
        assert body.__name__ not in float32_kernels or "fma.rn.f64" not in ptx, body


if __name__ == "__main__":
    on_the_simulator() if numba.config.ENABLE_CUDASIM else on_the_emulator()
    print(len(launched_names), "kernels")
