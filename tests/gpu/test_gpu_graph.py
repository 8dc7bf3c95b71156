"""Graphs and scores on CuPy arrays."""

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial import KDTree
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

from helpers import blobs
from scfast import graph, metrics
from scfast.metrics import selftest
from scfast_kernels.arrays import to_host

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("d", "k"), [(2, 3), (10, 15), (50, 90), (64, 15), (70, 15)])
def test_neighbours_match_scipy(cupy, d, k):
    z = blobs(6000, d)[0]
    z[:40] = z[0]
    indices, distances = (array.get() for array in graph.knn(cupy.asarray(z), k))
    np.testing.assert_allclose(distances, KDTree(z).query(z, k)[0], rtol=1e-4, atol=1e-5)
    actual = np.linalg.norm(z[indices] - z[:, None], axis=2)
    np.testing.assert_allclose(distances, actual, rtol=1e-4, atol=1e-5)
    assert (indices[:, 0] == np.arange(len(z))).all()
    assert (np.diff(np.sort(indices)) > 0).all()


def test_clusters_are_those_of_the_cpu_on_every_run(cupy):
    from cupyx.scipy.sparse import csr_matrix

    network = graph.connectivities(*graph.knn(cupy.asarray(blobs(20_000, spread=1)[0]))).get()
    for each in (network, sparse.triu(network, format="csr")):
        for find in (graph.leiden, graph.louvain):
            expected = find(each, 2.0)
            for _ in range(2):
                np.testing.assert_array_equal(find(csr_matrix(each), 2.0).get(), expected)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (300, 1), (3000, 1), (0, 1e-25)])
def test_the_float16_prefilter_rejects_no_neighbor(cupy, offset, scale):
    """Two clusters at +-`offset`, so that float16 rounding errors can exceed the distances."""
    signs = np.resize(np.float32([-1, 1]), (20_000, 1))
    z = (blobs(20_000, 50, 1)[0] + offset * signs) * np.float32(scale)
    z[:400] = z[0]
    actual = graph.knn(cupy.asarray(z), mode="exact")
    expected = graph.knn(z, mode="exact")
    np.testing.assert_allclose(actual[1].get(), expected[1], rtol=1e-6)
    assert (actual[0].get() != expected[0]).mean() < 1e-4  # the last digit can decide a tie


def test_clusters_of_a_graph_with_hubs_are_those_of_the_cpu(cupy):
    from cupyx.scipy.sparse import csr_matrix

    z = blobs(60_000, 50, 1)[0]
    z[0] = z.mean(axis=0)
    network = graph.connectivities(*graph.knn(cupy.asarray(z))).get()
    assert network.has_canonical_format
    assert np.diff(network.indptr).max() > 10_000
    np.testing.assert_array_equal(graph.leiden(csr_matrix(network)).get(), graph.leiden(network))


def test_a_layout_is_as_trustworthy_as_that_of_the_cpu(cupy):
    z = load_digits().data.astype(np.float32)
    scores = []
    for points in (cupy.asarray(z), z):
        layout = graph.umap(graph.connectivities(*graph.knn(points)), z=points)
        scores.append(trustworthiness(z, to_host(layout), n_neighbors=15))
    assert scores[0] > scores[1] - 0.003


def test_a_layout_repeats(cupy):
    z = cupy.asarray(blobs(3000)[0])
    network = graph.connectivities(*graph.knn(z))
    np.testing.assert_array_equal(*(graph.umap(network, epochs=20).get() for _ in range(2)))


def test_scores_match_the_cpu():
    assert selftest.largest_error() < selftest.TOLERANCE


def test_the_integration_panel_matches_the_cpu(cupy):
    (z, types), batches = blobs(1200, 6, 2), np.arange(1200) % 2
    given = z, types, batches, z + batches[:, None]
    gpu, cpu = (
        metrics.scib(*each[:3], unintegrated=each[3])
        for each in ([*map(cupy.asarray, given)], given)
    )
    np.testing.assert_allclose(list(gpu.values()), list(cpu.values()), atol=0.01)
