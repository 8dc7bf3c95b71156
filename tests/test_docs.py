"""The manual's examples, run as they stand."""

import re
from pathlib import Path

import numpy as np
import pytest

import scfast
from helpers import output_of
from scfast.engine import backend

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def run(small, model, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    known = (small.obs["batch"] == "batch_0").to_numpy()
    names = {"scfast": scfast, "np": np, "adata": small, "model": model}
    names |= {"reference": small[known].copy(), "query": small[~known].copy()}

    def run(page, holding=""):
        for block in blocks(page):
            if holding in block:
                exec(block, names)
        return names

    return run


def test_the_tutorial(run, shared):
    Path("kang_ifnb.h5ad").symlink_to(shared / "real/kang_ifnb.h5ad")
    names = run("tutorial.md")
    assert names["scores"]["r2_all"] > max(0.9, names["scores"]["no_change_all"])
    assert np.median(names["mixing"]) > 1.6
    assert "CD79A" in names["markers"].query("group == 'B'")["names"][:10].tolist()
    assert len(list(Path().glob("*.png"))) == 5


@pytest.mark.parametrize(
    ("page", "column"), [("from-scvi-tools.md", "cell_type"), ("labels.md", "predicted_label")]
)
def test_label_transfer(run, small, page, column):
    labels = run(page)["query"].obs[column].astype(str)
    assert (labels == small.obs["cell_type"][labels.index].astype(str)).mean() > 0.8


def test_markers_and_figures(run):
    assert set(run("markers.md")["change"]["group"]) == {"stimulated"}
    run("report.md")
    assert Path("curves.png").stat().st_size > 5000


def test_the_integration_check(run):
    table = run("integration-check.md")["table"]
    assert (table["n_cells"].sum(), table["is_flagged"].any()) == (600, False)


def test_callbacks(run, capsys):
    assert len(run("backend.md", "callbacks=")["early"].history) == 2
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_parameters_and_the_pipeline(run, small):
    names = run("backend.md", "scfast.tfp")
    assert names["samples"].shape == (5, 600, 10)
    np.testing.assert_allclose(names["counts"]["mean"].sum(axis=1), small.X.sum(axis=1).A1, 1e-4)
    assert run("backend.md", "pipeline")["accuracy"] > 0.9


@pytest.mark.backend
def test_results_on_the_device_and_a_model_of_ones_own(run, model, small):
    np.testing.assert_array_equal(run("backend.md", "on_device")["z"], model.embed(small))
    losses = run(
        "backend.md", {"jax": "@jax.jit", "tensorflow": "@tf.function"}[backend.load().NAME]
    )["losses"]
    assert np.mean(losses[-5:]) < 0.9 * np.mean(losses[:5])


def test_the_export_needs_no_scfast(run, cli, model, small, small_file):
    model.save("model")
    assert cli("export", "model", "-o", "encoder")[0] == 0
    (example,) = (block for block in blocks("backend.md") if "saved_model" in block)
    script = f"""
import sys
sys.modules["scfast"] = sys.modules["scfast_kernels"] = sys.modules["numba"] = None
import anndata, numpy
adata = anndata.read_h5ad({str(small_file)!r})
{example}
numpy.save("z.npy", z)
"""
    output_of("-c", script)
    np.testing.assert_allclose(np.load("z.npy"), model.embed(small), atol=1e-4)
