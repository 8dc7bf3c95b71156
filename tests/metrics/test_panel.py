import math

import numpy as np
import pandas as pd
import pytest
from sklearn.neighbors import NearestNeighbors

from helpers import blobs
from scfast import InputError, metrics
from scfast.metrics import separation


def test_lisi_equals_its_authors_values(shared):
    names = "x", "metadata", "lisi"
    x, labels, expected = (
        pd.read_table(shared / f"reference/lisi_{name}.tsv.gz") for name in names
    )
    found = np.c_[metrics.lisi(x, labels["label1"]), metrics.lisi(x, labels["label2"])]
    np.testing.assert_allclose(found, expected.iloc[:, -2:], rtol=1e-5)


def test_lisi_ignores_scale_unused_categories_and_unlabelled_cells():
    z, rng = blobs(600)[0], np.random.default_rng(0)
    labels = pd.Categorical(rng.choice(5, 600, p=[0.5, 0.2, 0.1, 0.1, 0.1]), range(9))
    values = metrics.lisi(z, labels)
    assert 1 <= values.min() < values.max() <= 5
    for scale in (1e-6, 1e6):
        np.testing.assert_allclose(metrics.lisi(z * scale, labels), values, rtol=1e-4)
    assert metrics.lisi(z, labels, perplexity=5).mean() < values.mean()
    labels[:100] = None
    values = metrics.lisi(z, labels)
    assert np.isnan(values[:100]).all()
    np.testing.assert_array_equal(values[100:], metrics.lisi(z[100:], labels[100:]))


def test_lisi_with_few_cells_and_with_ties():
    z, labels = blobs(300)
    with pytest.warns(UserWarning, match="lowered to 16.7"):
        assert np.isfinite(metrics.lisi(z[:50], labels[:50])).all()
    z[:120], z[120:160], z[160:165] = 100, -100, z[160:165] + 1e4
    values = metrics.lisi(z, labels)
    np.testing.assert_array_equal(np.isnan(values), np.arange(300) < 120)
    with pytest.raises(InputError, match="4 cells"):
        metrics.lisi(z[:3], labels[:3])


@pytest.fixture(scope="module")
def cells():
    """Batches that mix in part. One label is in one batch, and another is in two pieces."""
    z, labels = blobs(2000, 8, 4, spread=2)
    rng = np.random.default_rng(1)
    batches = np.where(labels == 3, 0, rng.choice(3, 2000, p=[0.5, 0.3, 0.2]))
    z[:, 0] += 0.5 * batches
    z[(labels == 2) & (rng.random(2000) < 0.4)] += 20
    return z, labels, batches, np.c_[z, batches].astype("f")


def test_the_panel_equals_scib_metrics(cells, monkeypatch):
    from scib_metrics.nearest_neighbors import NeighborsResults

    from scfast_bench.peers.graph_tools import Cells, scib_panel

    def exact(x, n_neighbors, **_):
        return NeighborsResults(
            *NearestNeighbors(n_neighbors=n_neighbors).fit(x).kneighbors(x)[::-1]
        )

    for home in ("nearest_neighbors", "benchmark._core"):
        monkeypatch.setattr(f"scib_metrics.{home}.pynndescent", exact)
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    given = Cells(*cells[:3])
    ours, theirs = metrics.scib(*given[:3], unintegrated=given.unintegrated), scib_panel(given)
    assert ours.keys() == theirs.keys()
    for name, score in ours.items():
        tolerance = 0.01 if name in ("kbet", "leiden_nmi", "leiden_ari") else 1e-4
        tolerance = (
            0.003 if name in ("bio_conservation", "batch_correction", "total") else tolerance
        )
        assert score == pytest.approx(theirs[name], abs=tolerance), name
    assert ours["kbet"].reason.endswith("'3'")


def test_sampled_silhouettes_are_near_the_exact_ones(cells, monkeypatch):
    exact = metrics.scib(*cells[:3])
    monkeypatch.setattr(separation, "_AFFORDABLE", 1)
    monkeypatch.setattr(separation, "_LEAST_SAMPLE", 500)
    sampled = metrics.scib(*cells[:3])
    for name in ("label_silhouette", "batch_silhouette", "isolated_labels", "total"):
        assert 0 < abs(sampled[name] - exact[name]) < 4 * sampled[name].standard_error


def test_undefined_scores_have_reasons_and_spare_the_rest(cells):
    z, labels, batches, _ = (part[:300].copy() for part in cells)
    one_batch = metrics.scib(z, labels)
    assert math.isnan(one_batch["total"])
    assert "two batches" in one_batch["ilisi"].reason
    assert 0 < one_batch["bio_conservation"] < 1

    labels[:3], batches[:3] = [7, 7, 8], [0, 1, 0]
    scores = metrics.scib(z, np.where(np.arange(300) < 290, labels, np.nan), batches)
    assert "'7.0', '8.0'" in scores["batch_silhouette"].reason
    assert "'pcr_comparison'" in scores["total"].reason
    assert "10 cells" in scores["total"].reason
    assert [name for name in scores if math.isnan(scores[name])] == ["pcr_comparison"]

    collapsed = metrics.scib(z * 0, labels, batches, unintegrated=z)
    assert all(math.isnan(score) and "one point" in score.reason for score in collapsed.values())
