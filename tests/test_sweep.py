import json
import os
import tomllib

import numpy as np
import pandas as pd
import pytest

import scfast
from scfast import InputError
from scfast.data import preparation
from scfast.sweeping import fits

PLAN = """
batch_key = "batch"
labels_key = "cell_type"
n_top_genes = 100
n_hidden = 16
epochs = 8
validation = 0.3
seeds = 3

[grid]
learning_rate = [1e-6, 1e-2, 1e30]
"""


def spy(monkeypatch, owner, name):
    results, function = [], getattr(owner, name)

    def recording(*arguments, **options):
        results.append(function(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(owner, name, recording)
    return results


@pytest.mark.filterwarnings("default:The fit .* failed")
def test_a_sweep_chooses_survives_a_failure_and_resumes(cli, small_file, tmp_path, monkeypatch):
    (tmp_path / "plan.toml").write_text(PLAN)
    command = "sweep", small_file, "--config", "plan.toml", "-o", "out"
    surveys, runs = spy(monkeypatch, preparation, "survey"), spy(monkeypatch, fits, "run_training")
    assert cli(*command)[0] == 0
    assert (len(surveys), len(runs)) == (1, 6)
    assert len({run.validator.part.rows.tobytes() for run in runs}) == 1

    table, each = pd.read_csv("out/table.csv"), pd.read_csv("out/fits.csv")
    assert (list(table["learning_rate"]), list(table["failed"])) == ([1e-2, 1e-6, 1e30], [0, 0, 3])
    assert each["error"].str.contains("stopped being finite").sum() == 3
    best = each[each["point"] == 1]
    np.testing.assert_allclose(
        table.loc[0, ["elbo_q1", "elbo", "elbo_q3"]], np.percentile(best["elbo"], [25, 50, 75])
    )
    assert best["elbo"].nunique() == 3
    assert best[["ari", "ilisi", "clisi"]].notna().all(axis=None)
    model = scfast.load(tmp_path / "out" / best["folder"].iloc[0])
    held = runs[0].validator.part.rows
    assert model.elbo(small_file)[held].mean() == pytest.approx(best["elbo"].iloc[0], rel=1e-5)
    assert (
        cli("train", small_file, "--config", "out/best.toml", "-o", "run", "--no-cluster")[0] == 0
    )
    assert scfast.load("run").embed(small_file).tobytes() == model.embed(small_file).tobytes()

    assert cli(*command)[0] == 2
    (tmp_path / "out" / best["folder"].iloc[1] / "scores.json").write_text("{")
    released_scores = tmp_path / "out" / best["folder"].iloc[2] / "scores.json"
    released_scores.write_text(released_scores.read_text().replace("default_resolution", "other"))
    (tmp_path / "plan.toml").write_text(PLAN.replace("1e30", "1e-3"))
    assert cli(*command, "--resume")[0] == 0
    assert (len(surveys), len(runs)) == (2, 11)  # the second survey was that of train
    assert pd.read_csv("out/table.csv").loc[0, "elbo"] == table.loc[0, "elbo"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"grid": {}}, "needs a table"),
        ({"grid": {"n_latnet": [2]}}, "neither options nor settings"),
        ({"grid": {"n_latent": []}}, "needs a value"),
        ({"grid": {"seed": [1]}}, "cannot be in the grid"),
        ({"grid": {"n_top_genes": [50, 99]}}, "cannot be compared"),
        ({"grid": {"model": ["vae", "cvae"]}}, "cannot be compared"),
        ({"grid": {"n_top_genes": [50, 99]}, "choose_on": "silhouette"}, "cannot be compared"),
        ({"covariates": ["typo"]}, "no column 'typo'"),
        ({"seeds": 10**12}, "limited to"),
        ({"choose_on": "ari", "labels_key": None}, "needs cell types"),
        ({"validation": 0}, "share above 0"),
    ],
)
def test_a_mistake_is_refused_before_any_work(change, cause, small_file, tmp_path):
    with pytest.raises(InputError, match=cause):
        scfast.sweep(small_file, tomllib.loads(PLAN) | change, tmp_path / "out")
    assert not os.listdir(tmp_path)


def test_a_folder_of_the_users_is_never_cleared(small_file, tmp_path):
    (tmp_path / "fits").mkdir()
    with pytest.raises(InputError, match="not part of a sweep"):
        scfast.sweep(small_file, tomllib.loads(PLAN), tmp_path, overwrite=True)


def test_a_dask_cluster_gives_the_same_table(tmp_path):
    distributed = pytest.importorskip("distributed")
    grid = [{"model": ["vae", "scaae"]}, {"beta": [3]}, {"learning_rate": [1e30]}]
    plan = tomllib.loads(PLAN) | {"grid": grid, "seeds": [5], "choose_on": "davies-bouldin"}
    # An embedding with no separate types is one automatic cluster, which has no score.
    plan |= {"epochs": 60, "n_top_genes": 0}
    path = scfast.simulate(
        tmp_path / "a.h5ad", 600, 400, n_types=4, n_conditions=1, cycling=0, depth=100
    )
    options = {
        "n_workers": 2,
        "threads_per_worker": 2,
        "dashboard_address": None,
        "host": "127.0.0.1",
    }
    with (
        distributed.LocalCluster(**options) as cluster,
        pytest.warns(UserWarning, match="Skipping|failed"),
    ):
        there = scfast.sweep(path, plan, tmp_path / "a", scheduler=cluster.scheduler_address)
    with pytest.warns(UserWarning, match="Skipping|failed"):
        here = scfast.sweep(path, plan, tmp_path / "b")
    assert list(there["failed"]) == [0, 0, 1, 1]
    assert there["davies-bouldin"].dropna().is_monotonic_increasing
    pd.testing.assert_frame_equal(
        *(t.loc[:, ~t.columns.str.startswith("seconds")] for t in (there, here))
    )
    assert json.loads((tmp_path / "a/sweep.json").read_text())["format_version"] == 2
