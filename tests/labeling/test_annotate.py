"""Labels and novelty. They do not depend on the network, so every model has one epoch."""

import warnings

import anndata
import numpy as np
import pandas as pd
import pytest

import scfast
from scfast_bench.answers import novelty

OPTIONS = {"batch_key": "batch", "labels_key": "cell_type", "epochs": 1, "n_top_genes": 500}


def simulate_cells(directory, seed):
    path = directory / f"{seed}.h5ad"
    options = {"n_types": 5, "n_batches": 3, "n_conditions": 1, "depth": 100, "seed": seed}
    return anndata.read_h5ad(scfast.simulate(path, 2400, 600, **options))


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    return simulate_cells(tmp_path_factory.mktemp("data"), 0)


@pytest.fixture(scope="module")
def reference(cells):
    return cells[(cells.obs["batch"] != "batch_0") & (cells.obs["cell_type"] != "type_4")].copy()


@pytest.fixture(scope="module")
def model(reference):
    return scfast.train(reference, **OPTIONS)


@pytest.fixture
def query(cells):
    return cells[cells.obs["batch"] == "batch_0"].copy()


def check_table(table, labels):
    is_known = (labels != "type_4").to_numpy()
    assert (table["predicted_label"].to_numpy(str) == labels.to_numpy(str))[is_known].mean() > 0.97
    assert table["novel"][is_known].mean() <= 0.05
    assert table["novel"][~is_known].mean() >= 0.8


def test_a_missing_type_is_flagged_with_a_low_confidence(model, query):
    table = model.annotate(query, probabilities=True)
    check_table(table, query.obs["cell_type"])
    probabilities = table[[f"probability_type_{i}" for i in range(4)]].to_numpy()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), table["predicted_label"].cat.codes)
    assert table["confidence"][table["novel"]].max() <= 0.5
    pd.testing.assert_frame_equal(table.iloc[:, :4], model.annotate(query))


def test_a_query_that_is_wholly_novel_is_flagged_and_reported(model, query, tmp_path):
    for cells in (query[query.obs["cell_type"] == "type_4"], simulate_cells(tmp_path, 1)):
        with pytest.warns(UserWarning, match="Most of the query is unlike the reference"):
            assert model.annotate(cells.copy())["novel"].mean() >= 0.9


@pytest.mark.parametrize("cell_count", [1, 5, 40, 1000])
def test_a_query_of_one_known_type_keeps_its_label(model, query, cell_count):
    table = model.annotate(query[query.obs["cell_type"] == "type_1"][:cell_count].copy())
    assert (table["predicted_label"] == "type_1").mean() > 0.97
    assert table["novel"].mean() <= 0.05


def test_a_type_that_differs_only_outside_the_models_genes_is_flagged(model, query):
    query = query[query.obs["cell_type"] != "type_4"].copy()
    counts = query.X.toarray()
    is_changed = (query.obs["cell_type"] == "type_0").to_numpy()
    totals = np.where(query.var_names.isin(model.var_names), np.inf, counts.sum(axis=0))
    columns = np.argsort(totals)[:10]
    rates = 0.005 * counts[is_changed].sum(axis=1, keepdims=True) * np.ones(10)
    counts[np.ix_(is_changed, columns)] = np.random.default_rng(0).poisson(rates)
    query.X = counts
    with warnings.catch_warnings(action="ignore"):
        is_novel = model.annotate(query)["novel"]
    assert is_novel[is_changed].mean() >= 0.8
    assert is_novel[~is_changed].mean() <= 0.05


def test_windows_several_inputs_and_missing_or_repeated_genes(model, query, monkeypatch):
    monkeypatch.setattr("scfast.labeling.query._MAX_WINDOW_SIZE", 450)
    others = np.flatnonzero(~query.var_names.isin(model.var_names))
    first = query[:300, ::-1][:, 40:].copy()
    second = query[300:].copy()
    names = second.var_names.to_numpy(object, copy=True)
    names[others[:2]] = names[others[0]]
    second.var_names = names
    with pytest.warns(UserWarning, match="count as zero"):
        check_table(model.annotate([first, second]), query.obs["cell_type"])


def test_reference_cells_keep_their_labels_through_saving(reference, query, tmp_path):
    reference = reference.copy()
    reference.obs.loc[reference.obs_names[:20], "cell_type"] = "type_0"  # some are now wrong
    model = scfast.train(reference, **OPTIONS)
    model.save(tmp_path / "model")
    loaded = scfast.load(tmp_path / "model")
    assert loaded.annotate(reference)["predicted_label"].tolist() == list(reference.obs.cell_type)
    pd.testing.assert_frame_equal(loaded.annotate(query), model.annotate(query))


def test_reference_cells_and_copies_do_not_change_the_other_cells(model, reference, query):
    query = query[:500].copy()
    mixed = anndata.concat([reference, query, query, query], index_unique="-")
    table = model.annotate(mixed)[-500:]
    pd.testing.assert_frame_equal(table.set_axis(query.obs_names), model.annotate(query))


def test_a_batch_like_the_reference_does_not_make_another_batch_novel(shared):
    cells = anndata.read_h5ad(shared / "real/baron_mouse.h5ad")
    is_reference = (cells.obs["batch"] == "mouse2") & (np.arange(cells.n_obs) % 2 == 0)
    model = scfast.train(cells[is_reference].copy(), **OPTIONS | {"n_top_genes": 2000})
    query = cells[~is_reference].copy()
    assert model.annotate(query)["novel"].groupby(query.obs["batch"]).mean().max() <= 0.05


def test_a_shallow_query_is_not_confidently_wrong(shared):
    cells = anndata.read_h5ad(shared / "real/baron_mouse.h5ad")
    is_query = cells.obs["batch"] == "mouse1"
    model = scfast.train(cells[~is_query].copy(), **OPTIONS | {"n_top_genes": 2000})
    query = cells[is_query].copy()
    query.X.data = np.random.default_rng(0).binomial(query.X.data.astype(int), 0.03).astype("f")
    table = model.annotate(query)
    is_correct = table["predicted_label"].to_numpy(str) == query.obs["cell_type"].to_numpy(str)
    assert is_correct.mean() > 0.7
    assert np.mean(~is_correct & (table["confidence"] > 0.9)) < 0.05


def test_the_command_writes_probabilities_of_a_label_with_a_slash(reference, cli):
    reference = reference.copy()
    reference.obs["cell_type"] = reference.obs["cell_type"].str.replace("_", "/")
    scfast.train(reference, **OPTIONS).save("model")
    reference.write_h5ad("query.h5ad")
    status, text = cli("annotate", "model", "query.h5ad", "-o", "out.h5ad", "--probabilities")
    assert status == 0, text
    obs = anndata.read_h5ad("out.h5ad").obs
    assert (obs["probability_type|1"] == (obs["predicted_label"] == "type/1")).all()


def test_one_label_and_a_label_with_no_usable_cell(reference, query):
    reference = reference[reference.obs["cell_type"] == "type_1"].copy()
    counts = reference.X.toarray()
    counts[0] = 0
    reference.X = counts
    reference.obs["cell_type"] = ["empty", *reference.obs["cell_type"][1:]]
    with warnings.catch_warnings(action="ignore"):
        table = scfast.train(reference, **OPTIONS).annotate(query, probabilities=True)
    assert set(table["predicted_label"]) == {"type_1"}
    assert not table["probability_empty"].any()
    assert not table["novel"][query.obs["cell_type"] == "type_1"].any()


def test_too_many_labels_use_the_embedding(reference, query, monkeypatch):
    for module in ("labeling.reference", "transfer"):
        monkeypatch.setattr(f"scfast.{module}.MAX_LABEL_COUNT", 3)
    with pytest.warns(UserWarning, match="embedding alone.*over 3 labels"):
        scfast.train(reference, **OPTIONS).annotate(reference[:50].copy())


def test_each_missing_pancreas_type_is_flagged(shared):
    rows = novelty.score_missing_types(shared, novelty.SPLITS["pancreas"], "validation", "cpu")
    assert len(rows) == 4
    assert min(row["flagged"] for row in rows.values()) >= 0.8
    assert max(row["others flagged"] for row in rows.values()) <= 0.05


def test_blood_is_foreign_to_the_pancreas(shared):
    assert novelty.score_foreign_tissue(shared, "baron_mouse", "cpu") >= 0.9
