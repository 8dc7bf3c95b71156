from importlib.util import find_spec

import numpy as np
import pytest
from scipy import sparse
from sklearn.manifold import trustworthiness

from helpers import blobs
from scfast import InputError, graph, metrics

INSTALLED = all(map(find_spec, ("cuml", "cugraph")))
needs_rapids = pytest.mark.skipif(not INSTALLED, reason="RAPIDS is not installed")


@pytest.mark.skipif(INSTALLED, reason="RAPIDS is installed")
def test_without_rapids_the_error_gives_the_install_command():
    for function in (graph.knn, graph.leiden, graph.louvain):
        with pytest.raises(InputError, match=r"pip install .*rapids-cu13"):
            function(np.ones((20, 20)), engine="rapids")


@needs_rapids
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_neighbours_match_with_duplicates_far_from_the_origin(metric):
    z = blobs(3000)[0] + np.float32(1e3 if metric == "euclidean" else 0)
    z[:40] = z[0]
    theirs, ours = (graph.knn(z, metric=metric, engine=name) for name in ("rapids", "scfast"))
    np.testing.assert_array_equal(theirs[0][:, 0], np.arange(len(z)))
    np.testing.assert_allclose(theirs[1], ours[1], rtol=1e-3, atol=1e-5)


@needs_rapids
@pytest.mark.parametrize("find", [graph.leiden, graph.louvain])
def test_clusters_match_and_a_lone_vertex_has_one(find):
    matrix = graph.connectivities(*graph.knn(blobs(3000, spread=6)[0]))
    matrix = sparse.block_diag([matrix, [[0]]], "csr")
    labels = find(matrix, 0.3, engine="rapids")
    assert metrics.ari(labels, find(matrix, 0.3)) > 0.99
    assert (labels == labels[-1]).sum() == 1


@needs_rapids
def test_the_layout_is_trustworthy():
    z = blobs(2000)[0]
    found = graph.knn(z)
    matrix = graph.connectivities(*found)
    theirs = graph.umap(matrix, z=z, neighbors=found, engine="rapids")
    assert trustworthiness(z, theirs) > trustworthiness(z, graph.umap(matrix)) - 0.02
