import dataclasses
import json

import numpy as np
import pandas as pd
import pytest

import scfast
from scfast import InputError
from scfast.data import matrix
from scfast.engine import inference


@pytest.mark.parametrize("rows", [[2, 0, 1], [0, 2, 2], [599]])
@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_each_row_belongs_to_its_cell(model, small, rows):
    np.testing.assert_allclose(model.embed(small[rows].copy()), model.embed(small)[rows], atol=1e-5)


def test_results_do_not_depend_on_files_chunks_or_minibatches(model, small, tmp_path, monkeypatch):
    z, elbo = model.embed(small), model.elbo(small)
    paths = [tmp_path / "a.h5ad", tmp_path / "b.h5ad"]
    for part, path in zip([small[:170].copy(), small[170:, ::-1].copy()], paths, strict=True):
        part.obs_names = [f"barcode{i}" for i in range(part.n_obs)]
        part.write_h5ad(path)
    monkeypatch.setattr(matrix, "CHUNK_VALUES", 14_000)
    monkeypatch.setitem(inference._ENTRIES_PER_CALL, "cpu", 64 * 200)
    np.testing.assert_allclose(model.embed(paths), z, atol=1e-5)
    np.testing.assert_allclose(model.elbo(paths), elbo, rtol=1e-5)


def test_genes_that_one_input_lacks_are_not_taken_from_another(model, small):
    with pytest.warns(UserWarning, match="170 of the model's 200 genes"):
        z = model.embed([small, small[:50, 30:]])
    np.testing.assert_allclose(z[:600], model.embed(small), atol=1e-5)


def test_genes_are_matched_by_name(model, small):
    np.testing.assert_array_equal(model.embed(small[:, ::-1]), model.embed(small))
    zeroed = small.copy()
    zeroed.X = small.X.toarray() * (np.arange(200) >= 20)
    with pytest.warns(UserWarning, match="180 of the model's 200 genes"):
        np.testing.assert_array_equal(model.embed(small[:, 20:]), model.embed(zeroed))
    with pytest.raises(InputError, match=r"100 of the model's 200 genes.*min_overlap"):
        model.embed(small[:, 100:])
    with pytest.warns(UserWarning, match="count as zero"):
        assert np.isfinite(model.embed(small[:, 100:], min_overlap=0.5)).all()
    small.var_names = [f"ENSG{i}" for i in range(200)]
    with pytest.raises(InputError, match=r"has 0 of.*'gene_0'.*'ENSG0'"):
        model.embed(small)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_repeated_gene_names_train_but_are_never_guessed_at(small):
    expected = scfast.train(small, batch_key="batch", epochs=1).embed(small)
    small.var_names = ["A", "A", *small.var_names[2:]]
    model = scfast.train(small, batch_key="batch", epochs=1)
    np.testing.assert_array_equal(model.embed(small), expected)
    with pytest.raises(InputError, match="'A' are repeated"):
        model.embed(small[:, ::-1])


def test_a_model_reads_its_layer_and_never_falls_back_to_x(small):
    plain = small.copy()
    small.layers["counts"], small.X = small.X, small.X * 2
    model = scfast.train(small, layer="counts", batch_key="batch", epochs=1)
    np.testing.assert_array_equal(model.embed(small), model.embed(scfast.open_counts(plain, "X")))
    np.testing.assert_array_equal(model.embed(small), model.embed(scfast.open_counts(small)))
    with pytest.raises(InputError, match="no matrix 'counts'"):
        model.embed(plain)


def test_an_unseen_or_absent_batch_is_an_error(model, small):
    small.obs["batch"] = "a"
    with pytest.raises(InputError, match=r"not seen 'a'.*knows 'batch_0', 'batch_1'"):
        model.embed(small)
    del small.obs["batch"]
    with pytest.raises(InputError, match="no column 'batch'"):
        model.embed(small)


def test_save_and_load(model, small, tmp_path):
    model.save(tmp_path / "model")
    for path in (tmp_path / "model", tmp_path):
        loaded = scfast.load(path)
        np.testing.assert_array_equal(loaded.elbo(small), model.elbo(small))
        pd.testing.assert_frame_equal(loaded.history, model.history, check_exact=True)
        assert (loaded.settings, loaded.origin) == (model.settings, model.origin)


def test_saving_loses_nothing(model, tmp_path):
    path = tmp_path / "model"
    model.save(path)
    with pytest.raises(InputError, match="already exists"):
        model.save(path)
    broken = dataclasses.replace(model, weights=model.weights | {"latent.bias": np.array([np.nan])})
    with pytest.raises(scfast.TrainingError, match="not saved"):
        broken.save(path, overwrite=True)
    assert np.isfinite(scfast.load(path).weights["latent.bias"]).all()
    model.save(path, overwrite=True)
    (path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        model.save(path, overwrite=True)
    assert [item.name for item in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("name", ["model.json", "weights.npz"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_named(model, tmp_path, name, share):
    model.save(tmp_path)
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(InputError, match=name):
        scfast.load(tmp_path)


def test_a_newer_format_is_refused(model, tmp_path):
    with pytest.raises(InputError, match="neither a model folder nor a run"):
        scfast.load(tmp_path)
    model.save(tmp_path)
    stored = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(stored | {"format_version": 99}))
    with pytest.raises(InputError, match="newer scfast"):
        scfast.load(tmp_path)
