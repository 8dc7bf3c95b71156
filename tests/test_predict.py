import anndata
import numpy as np
import pytest
from scipy import special, stats

import scfast
from scfast import InputError
from scfast.engine.prediction import Sampler
from scfast_kernels.cpu.activation import EPSILON


def by_hand(model, adata, **changes):
    w, s = model.weights, model.statistics
    codes, numeric = model.covariates.encode(adata.obs.assign(**changes))
    x = model.embed(adata).astype(float)
    for i in range(model.settings.n_layers):
        name = f"decoder.{i}"
        x = x @ w[f"{name}.kernel"]
        if not i:
            x += w["decoder.categories"][codes].sum(axis=1) + numeric @ w["decoder.numeric"]
        x = (x - s[f"{name}.mean"]) / np.sqrt(s[f"{name}.variance"] + EPSILON)
        x = np.maximum(x * w[f"{name}.scale"] + w[f"{name}.shift"], 0)
    one_hot = np.eye(len(w["decoder.categories"]))[codes].sum(axis=1)
    logits = np.hstack([x, 3 * one_hot, numeric]) @ w["output.kernel"] + w["output.bias"]
    means = special.softmax(logits[:, :200], axis=1) * np.asarray(adata.X.sum(axis=1))
    return means * (1 - special.expit(logits[:, 200:])) if logits.shape[1] > 200 else means


@pytest.mark.backend
@pytest.mark.parametrize("likelihood", ["nb", "zinb"])
def test_expected_counts_follow_the_formula(small, likelihood, small_windows):
    options = {"batch_key": "batch", "covariates": ["condition", "s_activity"], "epochs": 5}
    model = scfast.train(small, likelihood=likelihood, **options)
    for changes in ({}, {"condition": "stimulated"}, {"batch": "batch_0", "s_activity": 0.5}):
        expected = by_hand(model, small, **changes)
        np.testing.assert_allclose(model.predict(small, changes), expected, rtol=1e-3)


def test_the_command_writes_in_chunks_what_python_returns(
    cli, model, small, small_file, small_windows
):
    model.save("model")
    assert max(map(len, model.stream(small, "counts"))) < 300
    assert cli("predict", "model", small_file, "-o", "out.h5ad", "--as", "batch=batch_1")[0] == 0
    result = anndata.read_h5ad("out.h5ad")
    np.testing.assert_array_equal(result.X, model.predict(small, {"batch": "batch_1"}))
    assert list(result.var_names) == list(model.var_names)
    assert list(result.obs_names) == list(small.obs_names)
    for change, message in {
        "batch": "NAME=VALUE",
        "donor=a": "no covariate",
        "batch=z": "not seen",
    }.items():
        status, text = cli("predict", "model", small_file, "-o", "no.h5ad", "--as", change)
        assert (status, message in text) == (2, True)


def test_a_result_that_cannot_fit_is_refused(model, small, monkeypatch):
    monkeypatch.setattr("scfast.engine.outputs._TRIFLE", 0)
    monkeypatch.setattr("scfast.memory.Budget.room", 4 * 600 * 200 - 1)
    with pytest.raises(InputError, match=r"model\.stream"):
        model.predict(small)


def test_genes_and_library_size(cli, model, small, small_file):
    whole, genes = model.predict(small), ["gene_7", "gene_2"]
    expected = (whole * 1e4 / whole.sum(axis=1, keepdims=True))[:, [7, 2]]
    np.testing.assert_allclose(
        model.predict(small, genes=genes, library_size=1e4), expected, rtol=1e-4
    )
    model.save("model")
    options = "--gene", "gene_7", "--gene", "gene_2", "--library-size", 1e4
    assert cli("predict", "model", small_file, "-o", "out.h5ad", *options)[0] == 0
    result = anndata.read_h5ad("out.h5ad")
    np.testing.assert_allclose(result.X, expected, rtol=1e-4)
    assert list(result.var_names) == genes
    for options, cause in (({"genes": ["x"]}, "The model lacks"), ({"library_size": 0}, "above 0")):
        with pytest.raises(InputError, match=cause):
            model.predict(small, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "scvae-ch", "likelihood": "zinb", "dispersion": "gene-cell"},
        {"likelihood": "poisson", "constrained": False},
    ],
)
def test_samples_have_the_mean_of_many_draws_and_repeat(small, settings, monkeypatch):
    model, cell = scfast.train(small, batch_key="batch", epochs=20, **settings), small[:1]
    many, change = small[np.zeros(4000, int)], {"batch": "batch_1"}
    counts = model.predict(many, change, sample=True)
    assert (counts == counts.round()).all()
    mean = model.predict(cell, change, draws=2000)[0]
    errors = (counts.mean(axis=0) - mean) / np.sqrt(np.maximum(counts.var(axis=0), mean) / 4000)
    assert np.abs(errors).max() < 4.5
    assert (counts != model.predict(many, change, sample=True, seed=1)).any()
    monkeypatch.setattr("scfast.data.packed.WINDOW_VALUES", 50_000)
    assert (counts == model.predict(many, change, sample=True)).mean() > 0.999
    size = cell.X.sum()
    doubled = model.predict(cell, library_size=2 * size)
    np.testing.assert_allclose(doubled, 2 * model.predict(cell), rtol=1e-4)


def test_sampled_counts_have_the_likelihoods_distribution():
    parameters = np.tile(np.float32([3, 2, 0.25]), (20_000, 1))
    counts = Sampler(0)(parameters).astype(int).ravel()
    expected = 0.75 * stats.nbinom.pmf(range(6), 2, 2 / 5) + 0.25 * (np.arange(6) == 0)
    np.testing.assert_allclose(np.bincount(counts)[:6] / counts.size, expected, atol=0.008)


@pytest.mark.parametrize("kind", ["log-normalised", "standardised"])
def test_a_normal_model_predicts_on_the_scale_of_counts(small, kind):
    model = scfast.train(small, "cvae", n_hidden=32, input=kind, epochs=30)
    scale = model.statistics["data.median_library"] / small.X.sum(axis=1).A
    means = [np.log1p(x * scale).mean(axis=0) for x in (model.predict(small), small.X.toarray())]
    np.testing.assert_allclose(*means, atol=0.1)


def test_a_covariate_that_only_the_prior_takes_cannot_be_changed(small):
    roles = {"latent_covariates": [], "prior_covariates": ["condition"]}
    model = scfast.train(small, "vae", batch_key="condition", epochs=1, n_hidden=8, **roles)
    with pytest.raises(InputError, match="No decoder takes 'condition'"):
        model.predict(small, {"condition": "stimulated"})
