import random

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import silhouette_score

import scfast
from helpers import adata_of
from scfast import InputError, TrainingError
from scfast.engine import fit
from scfast_bench.scores import purity


def quick(data, **options):
    return scfast.train(data, **{"batch_key": "batch", "epochs": 2} | options)


@pytest.mark.backend
def test_it_finds_cell_types(model, small):
    z = model.embed(small)
    assert z.shape == (600, 10)
    assert z.dtype == np.float32
    assert purity(z, small.obs["cell_type"]).mean() > 0.75  # seeds give 0.79 to 0.86
    history = model.history
    assert history["validation_elbo"].iloc[-1] > history["validation_elbo"].iloc[0] + 5
    assert history["kl_weight"].iloc[0] < history["kl_weight"].iloc[-1] == 1
    assert model.elbo(small).mean() == pytest.approx(history["train_elbo"].iloc[-1], rel=0.02)


def test_a_batch_key_removes_the_batch(small):
    second = (small.obs["batch"] == "batch_1").to_numpy()[:, None]
    small.X = np.random.default_rng(0).binomial(
        small.X.toarray().astype(int), np.where(second & (np.arange(200) % 3 == 0), 0.2, 1)
    )
    corrected, plain = (
        quick(small, batch_key=key, epochs=None).embed(small) for key in ("batch", None)
    )
    assert purity(corrected, small.obs["batch"]).mean() < 0.7  # chance is 0.5
    assert purity(plain, small.obs["batch"]).mean() > 0.9


def test_the_scvi_preset_learns_and_embeds_without_covariates(small):
    model = scfast.train(small, model="scvi", batch_key="batch", epochs=40)
    z = model.embed(small)
    assert silhouette_score(z, small.obs["cell_type"]) > 0.03
    small.obs["batch"] = "a new one"
    np.testing.assert_array_equal(model.embed(small), z)
    with pytest.raises(InputError, match="not seen 'a new one'"):
        model.elbo(small)


@pytest.mark.backend
def test_a_seed_fixes_the_bytes_and_nothing_else_is_touched(model, small, capfd):
    before = small.copy()
    states = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
    again = quick(small, epochs=40, labels_key="cell_type")
    assert again.embed(small).tobytes() == model.embed(small).tobytes()
    pd.testing.assert_frame_equal(again.history, model.history, check_exact=True)
    assert not np.allclose(quick(small, seed=1).embed(small), quick(small).embed(small))
    assert states == (random.getstate(), np.random.get_state()[1].tolist())  # noqa: NPY002
    assert (small.X != before.X).nnz == 0
    pd.testing.assert_frame_equal(small.obs, before.obs)
    assert capfd.readouterr() == ("", "")


def test_the_twins_train_the_same_model(small, monkeypatch):
    fused = quick(small).history
    monkeypatch.setenv("SCFAST_KERNELS", "plain")
    pd.testing.assert_frame_equal(quick(small).history, fused, rtol=1e-3)


@pytest.mark.parametrize(
    "setting",
    [{"learning_rate": 1e-3}, {"weight_decay": 0}, {"clip_norm": 1e-9}, {"kl_warmup": 0.9}],
)
def test_optimiser_settings_take_effect(small, setting):
    assert not np.allclose(
        quick(small, **setting).embed(small), quick(small).embed(small), atol=1e-4
    )


def test_several_covariates_and_network_settings(small):
    small.obs["plate"] = np.arange(600) % 3
    model = quick(
        small,
        covariates=["condition", "s_activity", "library_size"],
        categorical=["plate"],
        genes=small.var_names[:-51:-1],
        n_hidden=16,
        n_layers=3,
        n_latent=np.int64(4),
    )
    assert list(model.var_names) == list(small.var_names[:-51:-1])
    z = model.embed(small)
    assert z.shape == (600, 4)
    for name in ("batch", "condition", "plate", "s_activity", "library_size"):
        changed = small.copy()
        changed.obs[name] = small.obs[name].to_numpy()[::-1]
        assert not np.allclose(model.embed(changed), z), name


def test_validation_cells_never_shape_the_weights(small):
    mask = np.arange(600) >= 540
    masked = quick(small, validation=mask)
    spoilt, outside = small.copy(), small[mask].copy()[:, ::-1]
    spoilt.X = np.where(mask[:, None], 7, small.X.toarray())
    apart, alone = (quick(small[~mask], validation=other) for other in (outside, 0))
    for one, other in ((masked, quick(spoilt, validation=mask)), (apart, alone)):
        for name, array in one.weights.items():
            np.testing.assert_array_equal(array, other.weights[name])
    last = masked.history["validation_elbo"].iloc[-1]
    assert last == pytest.approx(masked.elbo(small)[mask].mean(), rel=1e-5)
    last = apart.history["validation_elbo"].iloc[-1]
    assert last == pytest.approx(apart.elbo(small[mask]).mean(), rel=1e-5)


@pytest.mark.parametrize("n_cells", [1, 2, 129])
def test_any_number_of_cells_trains(small, n_cells):
    model = quick(small[:n_cells], batch_size=128, validation=0, model="scvi")
    assert "validation_elbo" not in model.history
    assert np.isfinite(model.elbo(small[:n_cells])).all()


def test_empty_cells_and_a_batch_of_one_cell(small):
    x = small.X.toarray()
    x[5], x[6, :100] = 0, 0  # the second is empty only in the chosen genes
    adata = adata_of(x, batch=["alone"] + ["a"] * 599)
    model = quick(adata, genes=adata.var_names[:100], validation=0.9)
    assert np.isfinite(model.embed(adata)).all()
    assert np.isfinite(model.elbo(adata)).all()
    assert np.abs(model.weights["decoder.categories"][1]).max() > 0  # it was not held out
    with pytest.raises(InputError, match="No cell is left"):
        scfast.train(adata_of(sparse.csr_matrix((5, 4))))


def test_a_wide_deep_model_survives_extreme_libraries():
    rng = np.random.default_rng(0)
    x = np.vstack([rng.multinomial(total, rng.dirichlet(np.ones(40)), 32) for total in (1, 10**6)])
    model = scfast.train(adata_of(x), n_layers=4, n_hidden=1024, epochs=15, validation=0)
    assert model.history["skipped_steps"].sum() == 0
    assert np.isfinite(model.elbo(adata_of(x))).all()


@pytest.mark.backend
def test_a_bad_step_is_skipped_and_a_bad_run_is_an_error(small, monkeypatch):
    calls = fit.Schedule.calls

    def spoil(places):
        def spoilt(*arguments):
            for steps in calls(*arguments):
                steps.rates.kl_weight[places] = np.inf
                yield steps

        monkeypatch.setattr(fit.Schedule, "calls", spoilt)

    spoil(2)
    model = quick(small)
    assert model.history["skipped_steps"].tolist() == [1, 1]
    assert np.isfinite(model.elbo(small)).all()
    spoil(slice(None))
    with pytest.raises(TrainingError, match="finite"):
        quick(small)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "scVAE"}, "models are 'scfast', 'scvi'"),
        ({"n_latnet": 3}, "Unknown setting 'n_latnet'.*'n_latent'"),
        ({"n_latent": 0}, "n_latent must be"),
        ({"n_hidden": 1.5}, "n_hidden must be"),
        ({"dropout": 1}, "dropout must be"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"kl_warmup": 2}, "kl_warmup must be"),
        ({"likelihood": "gamma"}, "'nb', 'zinb'"),
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 1}, "batch_size must be"),
        ({"fractional": "no"}, "true or false"),
        ({"covariates": 3}, "list of names"),
        ({"validation": pd.Series(False, [f"cell_{599 - i}" for i in range(600)])}, "their order"),
        ({"seed": -1}, "seed must be"),
        ({"device": "gpu"}, "'cuda'"),
        ({"validation": 1.0}, "share"),
        ({"validation": [True]}, "each of the 600 cells"),
        ({"validation": np.ones(600, bool)}, "No cell is left"),
        ({"batch_key": "donor"}, "no column 'donor'.*'batch'"),
        ({"labels_key": "kind"}, "no column 'kind'"),
        ({"genes": ["gene_1", "CD4"]}, "lacks 1 .*'CD4'"),
    ],
)
def test_mistakes_are_named(small, options, message):
    with pytest.raises(InputError, match=message):
        quick(small, **options)
