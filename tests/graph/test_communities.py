import random

import igraph
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import adjusted_rand_score

from helpers import blobs, output_of
from scfast import InputError, graph
from scfast.graph.components import strong_components
from scfast.graph.network import Network

both = pytest.mark.parametrize("find", [graph.leiden, graph.louvain])


def knn_graph(z):
    return graph.connectivities(*graph.knn(z))


def as_igraph(matrix):
    edges = sparse.triu(matrix).tocoo()
    network = igraph.Graph(matrix.shape[0], np.c_[edges.row, edges.col])
    return network, edges.data.tolist()


def n_pieces(matrix, labels):
    edges = matrix.tocoo()
    edges.data = edges.data * (labels[edges.row] == labels[edges.col])
    edges.eliminate_zeros()
    return connected_components(edges)[0]


@pytest.fixture(scope="module")
def shapeless():
    return knn_graph(blobs(3000, 6, 1)[0])


def test_100_000_cells_are_clustered_as_well_as_by_igraph():
    matrix = knn_graph(blobs(100_000, 10, 20, spread=1.3)[0])
    network, weights = as_igraph(matrix)
    igraph.set_random_number_generator(random.Random(0))
    for resolution in (0.1, 2):
        ours = graph.leiden(matrix, resolution)
        theirs = network.community_leiden("modularity", weights, resolution, n_iterations=2)
        quality, reference = (
            network.modularity(x, weights, resolution) for x in (ours, theirs.membership)
        )
        assert quality > reference - 0.002
        assert graph.modularity(matrix, ours, resolution) == pytest.approx(quality, abs=1e-5)
        assert ours.max() + 1 == pytest.approx(len(theirs), rel=0.3)
        assert n_pieces(matrix, ours) == ours.max() + 1
        np.testing.assert_array_equal(graph.leiden(matrix, resolution), ours)


def test_louvain_is_as_good_as_igraphs(shapeless):
    network, weights = as_igraph(shapeless)
    igraph.set_random_number_generator(random.Random(0))
    theirs = network.community_multilevel(weights).modularity
    assert network.modularity(graph.louvain(shapeless), weights) > theirs - 0.002


@both
@pytest.mark.parametrize("seed", range(6))
def test_clusters_of_random_graphs_are_connected_and_numbered_by_size(find, seed):
    rng = np.random.default_rng(seed)
    matrix = sparse.random(400, 400, rng.uniform(0.001, 0.03), random_state=seed)
    labels = find(matrix, rng.choice([0.3, 1, 5]), seed)
    assert n_pieces(matrix, labels) == labels.max() + 1
    order = list(zip(-np.bincount(labels), np.unique(labels, return_index=True)[1], strict=True))
    assert order == sorted(order)


@both
def test_cliques_are_found_in_any_order_and_lone_vertices_stay_alone(find):
    truth = np.r_[np.repeat(np.arange(12), 6), 12, 13]
    matrix = (truth[:, None] == truth).astype(int)
    matrix[np.arange(0, 72, 6), (np.arange(0, 72, 6) + 7) % 72] = 1  # a ring, one way only
    order = np.random.default_rng(0).permutation(len(truth))
    assert adjusted_rand_score(find(sparse.coo_array(matrix[order][:, order])), truth[order]) == 1
    assert find(sparse.csr_matrix((3, 3))).tolist() == [0, 1, 2]
    assert find([[0]]).tolist() == [0]
    assert find([[0, 0, 0], [0, 0, 1], [0, 1, 0]]).tolist() == [1, 0, 0]


def test_refinement_makes_connected_parts_and_tracks_their_cuts(shapeless, monkeypatch):
    from scfast.graph import network as module

    states, make = [], module.Refinement
    monkeypatch.setattr(module, "Refinement", lambda *a: (states.append(make(*a)), states[-1])[1])
    network, rng = Network.of(shapeless), np.random.default_rng(0)
    labels = rng.integers(2, size=network.n).astype(np.uint32)  # two communities, in many pieces
    parts = network.refine(network.partition(labels), 0.2 / network.graph.volumes.sum(), rng)
    assert n_pieces(shapeless, parts) == len(set(parts)) < network.n / 2
    assert (labels[parts] == labels).all()
    a, b = shapeless.tocoo().coords
    cut = network.graph.weights * ((labels[a] == labels[b]) & (parts[a] != parts[b]))
    np.testing.assert_array_equal(states[0].leaving[parts], np.bincount(parts[a], cut)[parts])


def test_merging_sums_the_edges_between_groups_of_any_degree():
    matrix, rng = knn_graph(blobs(6000, 30, 1)[0]), np.random.default_rng(0)
    network = Network.of(matrix)
    codes = np.unique((3000 * rng.random(6000) ** 3).astype(int), return_inverse=True)[1]
    merged = network.merge(codes.astype(np.uint32))[0].graph
    whole = sparse.csr_matrix((network.graph.weights, matrix.indices, matrix.indptr))
    members = sparse.csr_matrix((np.ones(6000, int), (np.arange(6000), codes)))
    expected = (members.T @ whole @ members).toarray()
    np.testing.assert_array_equal(merged.volumes, expected.sum(axis=1))
    np.fill_diagonal(expected, 0)
    for row, start, end in zip(expected, merged.starts, merged.ends, strict=True):
        row[merged.targets[start:end]] -= merged.weights[start:end]
    assert not expected.any()


def test_one_heavy_edge_does_not_erase_the_rest():
    z, truth = blobs(1000, spread=6)
    matrix = sparse.block_diag([knn_graph(z), [[0, 1e6], [1e6, 0]]])
    assert adjusted_rand_score(graph.leiden(matrix)[:1000], truth) == 1


@both
def test_each_option_changes_the_result(find, shapeless):
    assert len({find(shapeless, seed=seed).tobytes() for seed in range(5)}) == 5
    assert find(shapeless, 0.5).max() < find(shapeless).max() < find(shapeless, 3).max()


def test_more_iterations_gain_modularity(shapeless):
    found = [
        graph.modularity(shapeless, graph.leiden(shapeless, n_iterations=n)) for n in (1, 2, -1)
    ]
    assert found[0] < found[1] < found[2]


def test_threads_change_nothing_and_no_back_end_is_loaded():
    script = """
import hashlib, sys, numpy as np
from scfast import graph, metrics
z = np.random.default_rng(0).normal(size=(30_000, 30)).astype("f")
found = graph.knn(z)
matrix = graph.connectivities(*found)
labels = graph.leiden(matrix)
scores = np.array([metrics.silhouette(z, labels), metrics.davies_bouldin(z, labels)])
arrays = *found, matrix.data, labels, graph.louvain(matrix), graph.umap(matrix, epochs=10), scores
print(hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest())
assert not {"tensorflow", "jax", "keras"} & set(sys.modules)
"""
    assert len({output_of("-c", script, NUMBA_NUM_THREADS=n) for n in "128"}) == 1


def test_a_grid_gives_what_separate_calls_would():
    z = blobs(1500)[0]
    found = graph.grid(z, [5, 20], [0.5, 2], seed=3)
    assert [each[:2] for each in found] == [(5, 0.5), (5, 2), (20, 0.5), (20, 2)]
    for k, resolution, labels in found:
        alone = graph.leiden(graph.connectivities(*graph.knn(z, k)), resolution, 3)
        np.testing.assert_array_equal(labels, alone)


@pytest.mark.parametrize("seed", range(4))
def test_strong_components_match_scipy(seed):
    matrix = sparse.random(500, 500, 0.002 * (seed + 1), "csr", random_state=seed)
    groups = np.random.default_rng(seed).random(500) < 0.2
    bounds = matrix.indptr.astype(np.int64)
    ours = strong_components((bounds[:-1], bounds[1:], matrix.indices.view("I")), groups)
    within = sparse.csr_matrix(matrix.toarray() * (groups[:, None] == groups))
    assert adjusted_rand_score(ours, connected_components(within, connection="strong")[1]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((3, 4)),), "square"),
        ((-np.ones((3, 3)),), "not negative"),
        ((np.full((3, 3), np.nan),), "finite"),
        ((np.ones((3, 3)), 0), "resolution"),
        ((np.ones((3, 3)), 1, -1), "seed"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        graph.leiden(*arguments)
