"""What earlier releases stored opens whole, and gives what it gave then."""

import json
import shutil
from pathlib import Path

import anndata
import numpy as np
import pytest

import scfast
from freeze import SMALL, add_one_count
from scfast.models.presets import PRESETS

RELEASES = sorted((Path(__file__).parent / "frozen").iterdir())
FORMAT_1 = RELEASES[0]
MODELS = sorted(
    path.parent for folder in RELEASES for path in folder.glob("*/model*") if path.stem == "model"
)
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


def expected(folder, name):
    with np.load(folder / "expected.npz") as arrays:
        return arrays[name]


def test_every_preset_is_frozen():
    assert {scfast.load(path).origin.preset for path in MODELS} == set(PRESETS)


@pytest.mark.backend
@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_model_gives_the_same_results(path):
    model, cells = scfast.load(path, device="cpu"), anndata.read_h5ad(path.parent / "cells.h5ad")
    for name, found in {"embed": model.embed(cells), "predict": model.predict(cells[:4])}.items():
        np.testing.assert_allclose(found, expected(path.parent, f"{path.name}/{name}"), 1e-3, 1e-4)


@each_release
@pytest.mark.filterwarnings("ignore:Labels come from")
def test_a_run_still_labels_and_reports(folder, cli):
    labels = scfast.load(folder / "run").annotate(folder / "cells.h5ad")["predicted_label"]
    assert labels.tolist() == expected(folder, "labels").tolist()
    assert cli("report", folder / "run", "-o", "report.html")[0] == 0


def test_a_format_3_classifier_labels_cells_that_it_has_not_seen():
    directory = FORMAT_1.with_name("format-3")
    cells = anndata.read_h5ad(directory / "cells.h5ad")
    table = scfast.load(directory / "run").annotate(add_one_count(cells))
    assert (table["confidence"] < 1).all()
    assert (
        np.mean(table["predicted_label"].to_numpy(str) == expected(directory, "new labels")) > 0.95
    )


def test_a_format_1_model_says_what_it_cannot_check_and_gives_probabilities():
    model = scfast.load(FORMAT_1 / "run")
    with pytest.warns(UserWarning, match="cannot check for a novel type.*earlier scfast"):
        table = model.annotate(FORMAT_1 / "cells.h5ad", probabilities=True)
    probabilities = table.filter(like="probability_").to_numpy()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    chosen = probabilities[np.arange(len(table)), table["predicted_label"].cat.codes]
    np.testing.assert_allclose(chosen[~table["novel"]], table["confidence"][~table["novel"]])


@each_release
def test_a_store_holds_its_cells(folder):
    store, cells = scfast.open_counts(folder / "store.h5"), anndata.read_h5ad(folder / "cells.h5ad")
    np.testing.assert_array_equal(store.to_csr().toarray(), cells.X.toarray())
    assert store.obs["cell_type"].to_dict() == cells.obs["cell_type"].to_dict()


@each_release
def test_a_checkpoint_goes_on_to_the_model_of_an_unbroken_run(folder, tmp_path):
    path, cells, epochs = (
        shutil.copy(folder / "checkpoint.npz", tmp_path),
        folder / "cells.h5ad",
        [],
    )
    model = scfast.train(
        cells, checkpoint=path, callbacks=[lambda end: epochs.append(end.epoch)], **SMALL
    )
    assert epochs == [5, 6, 7, 8]
    np.testing.assert_allclose(model.embed(cells), expected(folder, "run/embed"), atol=0.02)


def test_a_format_1_checkpoint_keeps_its_settings_through_a_second_interruption(tmp_path):
    path = shutil.copy(FORMAT_1 / "checkpoint.npz", tmp_path)
    cells = FORMAT_1 / "cells.h5ad"
    with pytest.raises(scfast.InputError, match="differs in 'interaction_penalty'"):
        scfast.train(cells, checkpoint=path, interaction_penalty=0.4, **SMALL)
    scfast.train(cells, checkpoint=path, callbacks=[lambda end: end.epoch == 6], **SMALL)
    model = scfast.train(cells, checkpoint=path, **SMALL)
    assert (len(model.history), model.settings.interaction_penalty) == (8, 0)


@pytest.mark.parametrize("stop_on", ["elbo", "silhouette"])
def test_a_format_1_checkpoint_resumes_with_its_stopping_grid(small, tmp_path, stop_on):
    path = tmp_path / "checkpoint.npz"
    old_grid = [0.4, 0.8, 1.2]
    options = SMALL | {"stop_on": stop_on, "checkpoint": path}
    grid = {} if stop_on == "elbo" else {"stop_resolutions": old_grid}
    expected_model = scfast.train(small, interaction_penalty=0, **options, **grid)
    with np.load(path) as file:
        arrays = dict(file)
    record = json.loads(arrays["record"].tobytes()) | {"format_version": 1}
    del record["identity"]["interaction_penalty"]
    record["identity"]["stopping"]["stop_resolutions"] = old_grid
    np.savez(path, **arrays | {"record": np.frombuffer(json.dumps(record).encode(), np.uint8)})
    np.testing.assert_array_equal(
        scfast.train(small, **options).embed(small), expected_model.embed(small)
    )


def test_a_format_1_sweep_resumes_without_an_interaction_penalty(tmp_path):
    (tmp_path / "sweep.json").write_text('{"format_version": 1, "choose_on": "elbo"}')
    plan = SMALL | {"grid": {"learning_rate": [0.01]}}
    for _ in range(2):
        table = scfast.sweep(FORMAT_1 / "cells.h5ad", plan, tmp_path, resume=True)
        assert table.attrs["best"]["interaction_penalty"] == 0
    (fit_directory,) = (tmp_path / "fits").iterdir()
    assert scfast.load(fit_directory).settings.interaction_penalty == 0
