import json
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import scfast
import scfast_kernels
from helpers import output_of, python
from scfast_bench.scores import purity


def test_help_and_import_load_nothing_heavy():
    script = """
import sys, scfast.cli
try:
    scfast.cli.app(["train", "--help"])
except SystemExit:
    print({"numpy", "numba", "pandas", "keras", "tensorflow", "jax"} & set(sys.modules))
"""
    assert output_of("-c", script).endswith("set()\n")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_runs_are_quiet_and_equal_with_any_cores_and_kernel_cache(tmp_path):
    script = """
import os, scfast.cli
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(os.environ["CORES"])])
scfast.cli.main()
"""
    data, results = scfast.simulate(tmp_path / "a.h5ad", 2000, 1200, depth=3), []
    compiled = []
    for cores in ("1", "64"):  # the first run compiles the kernels, and the second loads them
        options = "--batch-key", "batch", "--epochs", 2, "--batch-size", 512, "-o", tmp_path / cores
        done = python(
            "-c", script, "train", data, *options, CORES=cores, SCFAST_CACHE=str(tmp_path)
        )
        assert done.returncode == 0, done.stderr
        starts = {line.split()[0] for line in (done.stdout + done.stderr).splitlines()}
        assert starts == {
            "Data:",
            "Covariates:",
            "Device:",
            "Model:",
            "train",
            "Clusters:",
            "Integration",
            "Done",
            "The",
        }
        assert "cells/s" in done.stderr
        results.append(anndata.read_h5ad(tmp_path / cores / "embedding.h5ad").obsm["X_scfast"])
        compiled.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nbc")})
    assert results[0].tobytes() == results[1].tobytes()
    assert compiled[0] == compiled[1] != {}
    assert not any(Path(scfast_kernels.__file__).parent.rglob("*.nbc"))


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    script = "import scfast; print(scfast.metrics.ami([0, 0, 1, 2], [0, 0, 1, 1]) > 0)"
    done = python("-c", script, SCFAST_CACHE=str(tmp_path / "file/cache"))
    assert (done.stdout, done.stderr.count("another folder in SCFAST_CACHE")) == ("True\n", 1)
    assert not any(Path(scfast_kernels.__file__).parent.rglob("*.nbc"))


def test_a_run_holds_every_cell_in_order(cli, small, tmp_path):
    x = small.X.toarray()
    x[7] = 0
    small.X, small.obs["[bold]:smile:"] = x, small.obs.pop("batch")
    small.write_h5ad("in.h5ad")
    status, text = cli(
        "train", "in.h5ad", "-o", "run", "--batch-key", "[bold]:smile:", "--epochs", 2
    )
    assert status == 0
    assert "[bold]:smile: (2 categories)" in text
    result = anndata.read_h5ad("run/embedding.h5ad")
    assert np.flatnonzero(result.obs.pop("scfast_empty")).tolist() == [7]
    for name in ("leiden", "leiden_fine"):
        assert np.flatnonzero(result.obs.pop(name).isna()).tolist() == [7]
    np.testing.assert_array_equal(result.obs.pop("scfast_library"), x.sum(axis=1))
    pd.testing.assert_frame_equal(result.obs, anndata.read_h5ad("in.h5ad").obs)
    np.testing.assert_allclose(result.obsm["X_scfast"], scfast.load("run").embed(small), atol=1e-5)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (metrics["kernels"], metrics["n_empty"]) == ("fused", 1)
    assert metrics["n_train"] + metrics["n_validation"] == 599
    assert pd.read_csv("run/history.csv")["epoch"].tolist() == [1, 2]

    shutil.copy("in.h5ad", "copy.h5ad")
    assert cli("embed", "run", "in.h5ad", "copy.h5ad", "-o", "out.h5ad")[0] == 0
    twice = np.tile(result.obsm["X_scfast"], (2, 1))
    np.testing.assert_allclose(anndata.read_h5ad("out.h5ad").obsm["X_scfast"], twice, atol=1e-5)
    assert cli("embed", "run", "in.h5ad", "-o", "out.h5ad")[0] == 2
    status, text = cli("embed", "run", "in.h5ad", "-o", "in.h5ad", "--overwrite")
    assert (status, "inputs are never changed" in text) == (2, True)


def test_flags_win_over_set_and_config_and_a_run_is_replaced_only_on_request(
    cli, small_file, tmp_path
):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("mine")
    config = 'batch-key = "batch"\r\nepochs = 9\r\nweight_decay = 0.5\r\nlearning_rate = 1\r\n'
    (tmp_path / "c.toml").write_text(config, "utf-8-sig")
    command = "train", small_file, "-o", "run", "--config", "c.toml", "-q", "--epochs", 1
    assert cli(*command, "--set", "learning_rate=1e-3") == (0, "")
    status, text = cli(*command)
    assert (status, "--overwrite" in text) == (2, True)
    model = scfast.load("run")
    assert (len(model.history), model.origin.batch_key) == (1, "batch")
    assert (model.settings.learning_rate, model.settings.weight_decay) == (1e-3, 0.5)
    assert cli(*command, "--set", "learning_rate=.002", "--overwrite")[0] == 0
    assert scfast.load("run").settings.learning_rate == 0.002
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--batch-key", "donor"], "'cell_type', 'batch'"),
        (["--layer", "counts"], "it has 'X'"),
        (["--set", "n_latent"], "NAME=VALUE"),
        (["--set", "n_latent=ten"], "whole number"),
        (["--config", "none.toml"], "none.toml"),
        (["missing.h5ad"], "missing.h5ad does not exist"),
    ],
)
def test_a_mistake_exits_with_2_and_leaves_nothing(cli, small_file, tmp_path, options, message):
    status, text = cli("train", small_file, "-o", "run", *options)
    assert status == 2
    assert message in text
    assert not list(tmp_path.iterdir())


def test_the_demo_never_replaces_an_earlier_one(cli, tmp_path):
    (tmp_path / "scfast-demo").mkdir()
    assert cli("demo")[0] == 0
    assert not list((tmp_path / "scfast-demo").iterdir())
    result = anndata.read_h5ad("scfast-demo-2/embedding.h5ad")
    assert purity(result.obsm["X_scfast"], result.obs["cell_type"]).mean() > 0.98
    assert result.obs["leiden"].nunique() == 8
    assert scfast.metrics.ari(result.obs["leiden"], result.obs["cell_type"]) > 0.97


def test_simulate_and_doctor(cli):
    assert cli("simulate", "-o", "s.h5ad", "--cells", 30, "--genes", 20, "--batches", 3)[0] == 0
    counts = scfast.open_counts("s.h5ad")
    assert (counts.shape, counts.obs["batch"].nunique()) == ((30, 20), 3)
    status, text = cli("doctor")
    assert status == 0, text
    assert "ok     CPU kernels" in text


def test_doctor_reports_a_fault(cli, monkeypatch):
    monkeypatch.setattr("scfast.engine.selftest.largest_error", lambda _: float("nan"))
    status, text = cli("doctor")
    assert (status, "FAILED CPU kernels" in text) == (1, True)


def test_bench_train_profiles_and_refuses_the_twins(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))  # --profile adds to it
    command = "bench", "train", "--cells", 300, "--genes", 100, "--batch-size", 64, "--no-peer"
    status, text = cli(*command, "--profile", "-o", "out.json")
    assert status == 0, text
    results = json.loads((tmp_path / "out.json").read_text())
    stages = results["runs"][0]["scfast"]["stage_seconds"]
    assert 0 < stages["train: cnb_likelihood"] < stages["train"]
    assert {"hardware", "versions"} <= set(results)
    monkeypatch.setenv("SCFAST_KERNELS", "plain")
    assert cli(*command)[0] == 1


def test_bench_stream(cli, tmp_path):
    peer = "--peer" if find_spec("annbatch") else "--no-peer"
    command = "bench", "stream", "--cells", 1500, "--genes", 200
    # scanpy cannot choose genes from so few cells.
    assert "cells, gzip" in cli(*command, "--only", "preparation", "--no-peer")[1]
    parts = "--only", "training", "--only", "loading", "--only", "limit"
    status, text = cli(*command, *parts, peer, "-o", "o.json")
    assert status == 0, text
    results = json.loads((tmp_path / "o.json").read_text())
    assert [row["name"] for row in results["training"]["rows"]] == ["memory", "warm", "cold"]
    assert all(("ratio" in row) == (peer == "--peer") for row in results["loading"]["rows"])
    (run,) = results["limit"]["runs"]
    assert run["training"] <= run["whole"] < run["peak"] < 3e9


def test_bench_papers(cli, shared, monkeypatch, tmp_path):
    from scfast_bench.papers import cycling

    row = next(row for row in cycling.cycling() if row.name == "mESC: vae")
    brief = row._replace(keywords={"epochs": 20}, seeds=3, published={"|r| S": 0.26})
    monkeypatch.setattr(cycling, "cycling", lambda: [brief])
    status, text = cli("bench", "papers", "--data", shared, "--only", "cycle", "-o", "o.json")
    assert (status, "(0.26)" in text) == (0, True)
    result = json.loads((tmp_path / "o.json").read_text())["tables"]["cycle"][row.name]
    assert result["median"]["|r| G2M"] == sorted(run["|r| G2M"] for run in result["seeds"])[1]
