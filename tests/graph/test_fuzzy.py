import numpy as np
import pytest
from scanpy.neighbors._connectivity import umap as scanpy_graph

from helpers import blobs
from scfast import InputError, graph


def test_the_example_from_scanpy():
    found = graph.connectivities(*graph.knn([[1, 0], [3, 0], [5, 6], [0, 4]], 3)).toarray()
    pairs = found[[0, 0, 2, 1, 1, 0], [1, 3, 3, 2, 3, 2]]
    np.testing.assert_allclose(pairs, [1, 1, 1, 0.58497, 0.82774, 0], atol=1e-5)


@pytest.mark.parametrize(("k", "scale"), [(2, 1), (4, 1), (15, 1), (15, 1e-5), (16, 1e5), (90, 1)])
def test_it_equals_scanpy_with_duplicates_and_a_hub(k, scale):
    z = blobs(1100, 40, 1)[0]
    z[0], z[10:50], z[60:63] = z.mean(axis=0), z[10], z[60]
    indices, distances = graph.knn(z * np.float32(scale), k)
    ours = graph.connectivities(indices, distances)
    theirs = scanpy_graph(indices, distances, n_obs=len(z), n_neighbors=k)
    assert abs(ours - theirs).max() < 2e-5
    assert (ours.dtype, ours.format) == (np.float32, "csr")
    assert ours.has_canonical_format
    assert ours.data.min() > 0
    assert not ours.diagonal().any()
    assert not (ours != ours.T).nnz


@pytest.mark.parametrize(
    ("place", "index", "distance", "message"),
    [
        ((3, 4), -1, 9, "no padding"),
        ((3, 4), 3, 9, "repeat none"),
        ((3, 0), 49, 0, "start with its own"),
        ((3, 4), None, 0, "rising order"),
        ((3, 4), None, np.nan, "finite"),
    ],
)
def test_broken_neighbours_are_refused(place, index, distance, message):
    indices, distances = graph.knn(np.arange(50)[:, None], 5)
    indices[place], distances[place] = indices[place] if index is None else index, distance
    with pytest.raises(InputError, match=message):
        graph.connectivities(indices, distances)
