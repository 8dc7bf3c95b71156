import math
import tracemalloc

import numpy as np
import pytest
import scanpy
from scipy import sparse
from sklearn import metrics as sklearn

import scfast
from helpers import blobs
from scfast import InputError, metrics
from scfast.metrics import separation

PAIRS = {
    metrics.silhouette: sklearn.silhouette_score,
    metrics.calinski_harabasz: sklearn.calinski_harabasz_score,
    metrics.davies_bouldin: sklearn.davies_bouldin_score,
}


def check(space, dense, labels, known=slice(None)):
    for ours, theirs in PAIRS.items():
        score = ours(space, labels)
        expected = theirs(dense[known].astype(float), np.asarray(labels)[known])
        assert score == pytest.approx(expected, rel=1e-5, abs=2e-6)
        assert score.standard_error == 0


@pytest.mark.parametrize("seed", range(8))
def test_dense_and_sparse_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    n, d = int(rng.integers(50, 1200)), int(rng.choice([1, 2, 10, 70]))
    z, labels = blobs(n, d, int(rng.integers(2, 25)), rng.uniform(0, 4), seed)
    labels[0], z[1:4] = 99, z[1]  # a cluster of one, and duplicates
    check(z, z, labels)
    if d > 2:
        z *= rng.random(z.shape) < 0.4
        check(sparse.csc_matrix(z), z, labels)
        check([sparse.csr_array(part) for part in np.split(z, [7, 7, 40])], z, labels)


def test_offsets_outliers_and_scales():
    z, labels = blobs(800)
    far = z + np.float32(1e5)
    check(far, far - np.float32(1e5), labels)
    check(sparse.csr_matrix(z * 1e-8), z, labels)
    check(np.vstack([z, np.full(10, 1e11)]), z, [*labels, None], slice(800))


def test_gene_space_is_log_normalised_and_centred_by_batch(small, small_file):
    counts, batches, labels = small.X.copy(), small.obs["batch"], small.obs["cell_type"].copy()
    scanpy.pp.normalize_total(small)
    dense = np.log1p(small.X.toarray())
    for batch in batches.unique():
        dense[batches == batch] -= dense[batches == batch].mean(axis=0)
    for data in (counts, scfast.open_counts(small_file)):
        check(metrics.GeneSpace(data, batches), dense, labels)
    labels.iloc[::3] = None
    for space in (dense, metrics.GeneSpace(counts, batches)):
        check(space, dense, labels, labels.notna().to_numpy())
    assert metrics.silhouette(dense, labels).reason.startswith("200 cells")
    with pytest.raises(InputError, match="negative"):
        metrics.GeneSpace(-counts)


def test_gene_space_is_never_dense():
    n, genes, rng = 40_000, 20_000, np.random.default_rng(0)
    entries = np.ones(5 * n), (np.arange(5 * n) // 5, rng.integers(genes, size=5 * n))
    counts, labels = sparse.csr_matrix(entries, shape=(n, genes)), rng.integers(4, size=n)
    tracemalloc.start()
    space = metrics.GeneSpace(counts, np.arange(n) % 3)
    scores = metrics.davies_bouldin(space, labels), metrics.silhouette(space, labels, sample=200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.isfinite(scores).all()
    assert peak < n * genes * 4 / 20


def test_a_sampled_silhouette_is_seeded_and_knows_its_error(monkeypatch):
    z, labels = blobs(5000, spread=1)
    exact = metrics.silhouette(z, labels)
    samples = [metrics.silhouette(z, labels, sample=300, seed=seed) for seed in range(60)]
    misses = np.array([(score - exact) / score.standard_error for score in samples])
    assert abs(misses.mean()) < 0.4
    assert 0.7 < misses.std() < 1.3
    assert metrics.silhouette(z, labels, sample=300) == samples[0]
    monkeypatch.setattr(separation, "_AFFORDABLE", 1e6)
    assert 0 < metrics.silhouette(z, labels).standard_error < samples[0].standard_error


@pytest.mark.parametrize("score", PAIRS)
@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_matrix])
def test_an_undefined_score_is_nan_with_a_reason(score, kind):
    z = blobs(30)[0]
    for x, labels in (z, np.zeros(30)), (z, np.arange(30)), (z * 0 + 0.3, np.arange(30) % 2):
        found = score(kind(x), labels)
        assert math.isnan(found)
        assert found.reason
