import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import silhouette_samples
from sklearn.neighbors import NearestNeighbors

from helpers import adata_of, blobs
from scfast import InputError, metrics


@pytest.fixture(scope="module")
def cells():
    """Type 1 is split by batch, and type 4 is in one batch and overlaps type 0."""
    z, codes = blobs(1500, 6, 4, spread=6)
    rng = np.random.default_rng(1)
    batches = rng.choice(3, 1500, p=[0.6, 0.3, 0.1])
    z[codes == 1, 0] += 5 * batches[codes == 1]
    codes[np.flatnonzero((codes == 0) & (batches == 1))[:60]] = 4
    return z, np.char.add("type ", codes.astype(str)), batches


def test_purity_and_mixing_equal_a_direct_calculation(cells):
    z, labels, batches = cells
    table = metrics.score_populations(z, labels, batches).set_index("population")
    neighbors = NearestNeighbors(n_neighbors=15).fit(z).kneighbors()[1]
    for name, row in table.iterrows():
        members = np.flatnonzero(labels == name)
        observed_count = 0
        expected_count = 0
        for cell in members:
            peers = neighbors[cell][labels[neighbors[cell]] == name]
            observed_count += (batches[peers] != batches[cell]).sum()
            other_batch_count = (batches[members] != batches[cell]).sum()
            expected_count += len(peers) * other_batch_count / (len(members) - 1)
        mixing = observed_count / expected_count if expected_count else np.nan
        purity = (labels[neighbors[members]] == name).mean()
        expected = [len(members), len(set(batches[members])), purity, mixing]
        assert row.tolist() == pytest.approx(expected, nan_ok=True)
    assert table.index[:2].tolist() == ["type 1", "type 4"]
    assert table.loc["type 2", "mixing"] == pytest.approx(1, abs=0.05)


def test_sampled_populations_are_scored_against_all_cells(cells, monkeypatch):
    exact = metrics.score_populations(*cells)
    monkeypatch.setattr("scfast.metrics.populations._MAX_QUERIES_PER_POPULATION", 100)
    sampled = metrics.score_populations(*cells).set_index("population").loc[exact["population"]]
    assert 0 < np.abs(sampled["purity"].to_numpy() - exact["purity"]).max() < 0.05
    assert sampled["n_cells"].tolist() == exact["n_cells"].tolist()


def test_small_populations_duplicates_and_missing_labels():
    z = np.repeat([[0.0], [10], [20], [10]], [40, 3, 1, 30], axis=0)
    table = metrics.score_populations(z, ["a"] * 40 + ["b"] * 3 + ["c"] + [None] * 30)
    assert table["population"].tolist() == ["a", "b", "c"]
    np.testing.assert_array_equal(table["purity"], [1, 1, np.nan])
    assert table["mixing"].isna().all()
    with pytest.raises(InputError, match="2 cells with labels"):
        metrics.score_populations(z, [None] * 74)
    with pytest.raises(InputError, match="74 cells have no batch"):
        metrics.score_populations(z, ["a"] * 74, [None] * 74)


def test_the_panel_names_the_worst_population(cells):
    z, labels, batches = cells
    labels = labels.astype(object)
    labels[:2] = "too small"
    scores = metrics.scib(z, labels, batches)
    widths = pd.Series(silhouette_samples(z, labels)).groupby(labels).mean().drop("too small")
    worst = metrics.silhouette(z, labels).worst
    assert (worst.name, worst.value) == (widths.idxmin(), pytest.approx(widths.min(), abs=1e-5))
    assert scores["label_silhouette"].worst.value == pytest.approx(widths.min() / 2 + 0.5, abs=1e-5)
    for name in ("ilisi", "kbet", "batch_silhouette"):
        assert scores[name].worst.name == "type 1"
    assert scores["clisi"] > 0.99
    lisi = np.median(metrics.lisi(z, labels)[labels == "type 4"])
    assert scores["clisi"].worst[:2] == ("type 4", pytest.approx(1 - (lisi - 1) / 5))
    assert scores["total"].worst is None


def test_evaluate_prints_and_saves_the_worst_population(cells, cli, tmp_path):
    z, labels, batches = cells
    adata = adata_of(np.zeros((len(z), 1), "f"), label=labels, batch=batches)
    adata.obsm["X_scfast"] = z
    adata.write_h5ad("in.h5ad")
    status, text = cli("evaluate", "in.h5ad", "--labels-key=label", "--batch-key=batch", "-o", "s")
    scores = json.loads((tmp_path / "s").read_text())["embeddings"]["X_scfast"]
    purity = metrics.score_populations(z, labels)["purity"]
    assert scores["purity"]["value"] == pytest.approx(purity.mean())
    assert scores["purity"]["worst"] == {"name": "type 4", "value": purity.min(), "cell_count": 60}
    assert scores["mixing"]["worst"]["name"] == scores["median_batch_lisi"]["worst"]["name"]
    assert scores["mixing"]["worst"]["name"] == "type 1"
    assert (status, f"{purity.min():.4f} (type 4)" in text) == (0, True)
