import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import special

import scfast
from helpers import blobs
from model_formulas import Case, compute
from scfast import InputError
from scfast.engine.ops_cpu import CpuOps
from scfast.metrics.voting import Reference
from scfast.models.assembly import assemble


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """The reference lacks the first batch, which sorts before its own, and the last type."""
    path = tmp_path_factory.mktemp("data") / "cells.h5ad"
    adata = anndata.read_h5ad(
        scfast.simulate(path, 3000, 300, n_types=5, n_batches=3, n_conditions=1, depth=30)
    )
    new, unknown = adata.obs["batch"] == "batch_0", adata.obs["cell_type"] == "type_4"
    return adata[~new & ~unknown].copy(), adata[new].copy()


@pytest.fixture(scope="module")
def reference_model(cells):
    return scfast.train(cells[0], batch_key="batch", labels_key="cell_type", epochs=60)


@pytest.mark.backend
def test_a_query_with_missing_and_reordered_genes(cells, reference_model, tmp_path):
    (reference, query), model = cells, reference_model
    query = query[query.obs["cell_type"] != "type_4"].copy()[:, np.arange(270)[::-1]].copy()
    with pytest.raises(InputError, match=r"not seen 'batch_0'.*adapt"):
        model.embed(cells[1])
    with pytest.warns(UserWarning, match="270 of the model's 300"):  # noqa: PT031
        adapted = model.adapt(query)
        z, predicted = adapted.embed(query), adapted.predict(query)
        before = model.elbo(anndata.AnnData(query.X, query.obs.assign(batch="batch_1"), query.var))
        assert adapted.elbo(query).mean() > before.mean() + 5
    assert predicted[:, -30:].max() < 1e-3
    adapted.save(tmp_path / "model")
    again = scfast.load(tmp_path / "model")
    assert again.embed(reference).tobytes() == model.embed(reference).tobytes()
    np.testing.assert_allclose(again.predict(reference), model.predict(reference), rtol=1e-5)
    sides = np.repeat([0, 1], [len(z), len(reference)])
    assert np.median(scfast.metrics.lisi(np.vstack([z, model.embed(reference)]), sides)) > 1.5
    assert model.adapt(reference) is model


@pytest.mark.parametrize(
    "settings",
    [
        {
            "model": "scvae-chm",
            "z1_covariates": ["site"],
            "prior_covariates": ["batch"],
            "dispersion": "gene-batch",
        },
        {"model": "scaae"},
    ],
)
def test_known_cells_stay_exactly_as_categories_are_added_twice(small, settings):
    small.obs["site"] = [f"s{i % 300}" for i in range(600)]  # past the most for one product
    first = small[(np.arange(600) % 300 < 250) & (small.obs["batch"] == "batch_1")]
    second = small[np.arange(600) % 300 < 280]
    options = {"batch_key": "batch", "categorical": ["site"], "covariates": ["s_activity"]}
    model = scfast.train(first, epochs=2, n_layers=1, **options, **settings)
    once = model.adapt(second, epochs=2)
    twice = once.adapt(small, epochs=2)
    assert twice.embed(first).tobytes() == model.embed(first).tobytes()
    assert twice.embed(second).tobytes() == once.embed(second).tobytes()
    assert np.isfinite(twice.predict(small)).all()


def test_known_cells_stay_where_products_round_by_shape_as_on_a_gpu(small, monkeypatch):
    exact = CpuOps.dense
    monkeypatch.setattr(
        CpuOps, "dense", lambda self, x, w, b: exact(self, x, w * (1 + 1e-4 * w.shape[0]), b)
    )
    known = small[small.obs["batch"] == "batch_0"]
    model = scfast.train(known, batch_key="batch", epochs=2, n_hidden=23)  # no other test's program
    assert model.adapt(small, epochs=2).embed(known).tobytes() == model.embed(known).tobytes()


def test_the_command_labels_a_query_and_flags_a_new_type(cells, reference_model, cli):
    query = cells[1][
        (cells[1].obs["cell_type"] != "type_4") | (np.arange(len(cells[1])) < 300)
    ].copy()
    truth, x = query.obs["cell_type"].astype(str), query.X.toarray()
    x[0], query.obs = 0, query.obs[[]].assign(confidence=7)
    query.X = x
    query.write_h5ad("query.h5ad")
    reference_model.save("model")
    status, text = cli("annotate", "model", "query.h5ad", "-o", "out.h5ad")
    assert (status, "each input is a new batch" in text) == (0, True), text
    obs, known = anndata.read_h5ad("out.h5ad").obs, truth != "type_4"
    assert (obs["predicted_label"].astype(str) == truth)[known].mean() > 0.95
    assert obs["novel"][known].mean() < 0.06
    assert obs["novel"][~known].mean() > 0.7
    assert (pd.isna(obs["predicted_label"].iloc[0]), obs["confidence"].iloc[0]) == (True, 0)
    assert (obs["confidence_input"] == 7).all()
    assert cli("embed", "model", "query.h5ad", "-o", "z.h5ad")[0] == 2
    cells[1].write_h5ad("named.h5ad")
    assert cli("embed", "model", "named.h5ad", "-o", "z.h5ad", "--adapt")[0] == 0


def test_a_new_batch_with_a_known_name_is_adapted_to_and_reference_cells_stay(
    cells, reference_model, cli
):
    reference, query = cells
    query = query[query.obs["cell_type"] != "type_4"].copy()
    reference_model.save("model")
    embeddings = {}
    for name in ("batch_1", "new"):
        query.obs["batch"] = name
        anndata.concat([reference, query]).write_h5ad(f"{name}.h5ad")
        status, text = cli("annotate", "model", f"{name}.h5ad", "-o", f"{name}_labels.h5ad")
        assert (status, "'batch_1' do not fit" in text) == (0, name == "batch_1"), text
        result = anndata.read_h5ad(f"{name}_labels.h5ad")
        embeddings[name] = result.obsm["X_scfast"]
        assert result.obs["batch"].iloc[-1] == name
    np.testing.assert_array_equal(embeddings["batch_1"], embeddings["new"])
    expected = reference_model.embed(reference)
    np.testing.assert_allclose(embeddings["batch_1"][: len(reference)], expected, atol=1e-5)
    query.obs["batch"] = "batch_1"
    with pytest.warns(UserWarning, match="knows 'batch_1'.*Rename the batch"):
        assert reference_model.adapt(query) is reference_model


def test_new_cells_of_a_known_batch_are_not_a_new_batch(cells, reference_model):
    thinned = cells[0].copy()
    thinned.X.data = np.random.default_rng(0).binomial(thinned.X.data.astype(int), 0.7).astype("f")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert reference_model.adapt(thinned) is reference_model


def test_adapt_and_annotate_refuse_too_little_memory(cells, reference_model):
    for method in (reference_model.adapt, reference_model.annotate):
        with pytest.raises(InputError, match="limit is 100 MB"):
            method(cells[1], max_memory="100MB")


def test_adaptation_streams_cells_that_do_not_fit(cells, reference_model, monkeypatch):
    query = cells[1]
    expected = reference_model.adapt(query).elbo(query).mean()
    monkeypatch.setattr("scfast.data.packed.BLOCK_VALUES", 2_000)
    monkeypatch.setattr("scfast.data.packed.WINDOW_VALUES", 80_000)
    monkeypatch.setattr("scfast.memory.Budget.room", 0)
    monkeypatch.setattr("scfast.memory.Budget.require", lambda *_: None)
    monkeypatch.setattr("scfast.data.packed.Packed.loaded", None)
    assert reference_model.adapt(query).elbo(query).mean() == pytest.approx(expected, abs=1)


def test_the_embedding_vote_is_calibrated_where_types_overlap():
    z, labels = blobs(16_000, 4, 6, spread=1)
    votes = Reference(list("abcdef"), z[:8000], labels[:8000], np.ones(8000, bool)).vote(z[8000:])
    right = votes.codes == labels[8000:]
    gaps = pd.Series(right - votes.confidence).groupby(pd.qcut(votes.confidence, 4), observed=True)
    assert right.mean() < 0.85
    assert gaps.mean().abs().max() < 0.04
    assert (votes.remoteness > 1).mean() == pytest.approx(0.01, abs=0.005)


def test_only_the_labels_of_training_cells_shape_a_supervised_model(small):
    held = np.arange(600) % 5 == 0
    small.obs["label"] = np.where(np.arange(600) % 3, small.obs["phase"].astype(str), "Unknown")
    options = {"labels_key": "label", "unlabelled": "Unknown", "validation": held, "epochs": 20}
    plain, shaped = (scfast.train(small, supervised=s, **options) for s in (False, True))
    assert shaped.reference.names == ["G1", "G2M", "S"]
    assert (shaped.reference.unseen.sum(), len(shaped.reference.z)) == (80, 400)
    assert shaped.history["label_loss"].iloc[-1] < 0.7 * shaped.history["label_loss"].iloc[0]
    unlabelled = scfast.train(small, validation=held, epochs=20)
    assert plain.embed(small).tobytes() == unlabelled.embed(small).tobytes()
    small.obs.loc[held, "label"] = "G1"
    same = scfast.train(small, supervised=True, **options)
    assert same.embed(small).tobytes() == shaped.embed(small).tobytes()
    with pytest.raises(InputError, match="no labelled cells"):
        unlabelled.annotate(small)
    with pytest.raises(InputError, match="Supervised training needs cell types"):
        scfast.train(small, supervised=True)


def test_the_label_loss_is_the_cross_entropy_of_labelled_cells():
    case, rng = Case("vae"), np.random.default_rng(0)
    net, codes = assemble(case.settings, 30, (), 4).net, np.arange(20) % 5 - 1
    z, kernel, bias = (rng.standard_normal(shape, "f") for shape in [(20, 3), (3, 4), 4])
    given = (
        {"classifier.kernel": kernel, "classifier.bias": bias},
        case.cells._replace(numeric=np.float32(codes)[:, None]),
    )
    loss = compute(lambda w, cells, z: net.label_loss(case._pass(w, {}, cells), z), *given, z)
    logs = special.log_softmax(z @ kernel + bias, axis=1)[np.arange(20), codes]
    assert loss == pytest.approx(-logs[(codes >= 0) & (case.shares > 0)].mean(), rel=1e-5)
