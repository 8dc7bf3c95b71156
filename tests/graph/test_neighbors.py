import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import pairwise_distances

from helpers import blobs
from scfast import InputError, graph
from scfast.graph import neighbors
from scfast.graph.index import Index


def check_exact(z, k, metric="euclidean", atol=0):
    indices, distances = found = graph.knn(z, k, metric=metric)
    z = np.asarray(z, float)
    full = cdist(z, z) if metric == "euclidean" else pairwise_distances(z, metric=metric)
    assert (found.exact, found.recall) == (True, 1)
    assert (indices.dtype, distances.dtype) == (np.int32, np.float32)
    np.testing.assert_array_equal(indices[:, 0], np.arange(len(z)))
    assert (np.diff(np.sort(indices), axis=1) > 0).all()
    np.testing.assert_allclose(distances, np.sort(full)[:, :k], rtol=2e-5, atol=atol)
    np.testing.assert_allclose(
        distances, np.take_along_axis(full, indices, 1), rtol=2e-5, atol=atol
    )


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_is_exact(seed):
    rng = np.random.default_rng(seed)
    n, d = int(rng.integers(1, 2500)), int(rng.choice([1, 2, 3, 10, 33, 70]))
    z = blobs(n, d, int(rng.integers(1, 20)), rng.uniform(0, 8), seed)[0]
    check_exact(z * rng.lognormal(0, 1, (n, 1)).astype("f"), int(rng.integers(1, min(n, 100) + 1)))


@pytest.mark.parametrize(
    "change",
    [
        lambda z: z + np.float32(1e4),
        lambda z: z.astype(float) + 1e9,
        lambda z: z + np.float32(1e4) * (np.arange(len(z)) % 2 * 2 - 1).astype("f")[:, None],
        lambda z: z * np.float32(1e-25),
        lambda z: z * np.float32(1e25),
        lambda z: np.vstack([z, np.full((1, 10), 1e7, "f")]),
        lambda z: np.vstack([z, np.full((1, 10), 1e9)]),
        lambda z: pd.DataFrame(z).astype("Float32"),
        lambda z: z.round().astype(int),
        lambda z: pd.DataFrame(np.asfortranarray(z)[::2]),
    ],
)
def test_offsets_scales_and_types(change):
    check_exact(change(blobs(1200)[0]), 15)


def test_cosine_with_vectors_of_no_length():
    z = blobs(900)[0] * np.geomspace(1e-3, 1e3, 900)[:, None]
    z[5] = 0
    check_exact(z, 15, "cosine", atol=1e-6)


def test_duplicates_keep_the_cell_first_and_then_go_by_index():
    z = blobs(1000)[0]
    z[100:300] = z[100]
    check_exact(z, 15)
    indices = graph.knn(z, 15)[0]
    assert indices[299].tolist() == [299, *range(100, 114)]
    assert indices[102].tolist() == [102, 100, 101, *range(103, 115)]
    check_exact(np.zeros((500, 3)), 15)
    check_exact(z[:15], 15)
    check_exact(z, np.uint8(200))


def test_work_grows_far_slower_than_the_square():
    def work(n):
        z = blobs(n, 4, 20)[0]
        return n * Index(z, np.random.default_rng(0)).search(15).work

    assert work(80_000) < 8**1.5 * work(10_000)
    same = Index(np.zeros((20_000, 2), "f"), np.random.default_rng(0)).search(15)
    assert same.work < 1000


def test_approximation_takes_over_and_reports_its_true_recall(monkeypatch):
    z = (blobs(20_000, 30, 1)[0] * np.geomspace(1, 0.15, 30)).astype("f")
    exact = graph.knn(z)
    assert exact.exact
    monkeypatch.setattr(neighbors, "_AFFORDABLE", 1e8)
    found = graph.knn(z)
    recall = (found[0][:, 1:, None] == exact[0][:, None]).any(axis=2).mean()
    assert not found.exact
    assert 0.99 <= recall < 1
    assert found.recall == pytest.approx(recall, abs=0.003)
    assert graph.knn(z, mode="exact").exact
    assert graph.knn(z[:, :10]).exact
    assert (graph.knn(z, seed=1)[0] != found[0]).any()


def test_the_transformer_matches_scikit_learn_on_new_cells():
    from sklearn.base import clone
    from sklearn.neighbors import KNeighborsTransformer

    z = blobs(1500)[0]
    ours = clone(graph.NeighborsTransformer().set_params(n_neighbors=7)).fit(z[:1000])
    ours = ours.transform(z[1000:])
    theirs = KNeighborsTransformer(n_neighbors=7).fit(z[:1000]).transform(z[1000:])
    np.testing.assert_array_equal(ours.indices, theirs.indices)
    np.testing.assert_allclose(ours.data, theirs.data, rtol=1e-5)


@pytest.mark.parametrize(
    ("z", "options", "message"),
    [
        (np.zeros((5, 2)), {}, "there are 5"),
        (np.zeros(50), {}, "cells by dimensions"),
        (np.full((50, 2), np.nan), {}, "NaN or infinite for 50"),
        (np.zeros((50, 2)), {"k": 0}, "at least 1"),
        (np.zeros((50, 2)), {"metric": "manhattan"}, "'cosine'"),
        (np.zeros((50, 2)), {"engine": "cuml"}, "'rapids'"),
    ],
)
def test_mistakes_are_named(z, options, message):
    with pytest.raises(InputError, match=message):
        graph.knn(z, **options)
