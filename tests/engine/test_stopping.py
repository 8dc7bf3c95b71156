import json
import math

import anndata
import numpy as np
import pandas as pd
import pytest

import scfast
from scfast import InputError, graph, metrics
from scfast.cli.options import read_assignments
from scfast.engine.schedule import Schedule
from scfast.engine.stopping import Patience, Stopping
from scfast.metrics.selection import Selection
from scfast.models.settings import Settings
from scfast.monitor import Monitor
from scfast.options import Options, planned
from scfast.runs import Run

HELD = np.arange(600) % 3 == 0


def train(data, stop_on, **options):
    defaults = {"batch_key": "batch", "labels_key": "cell_type", "validation": HELD, "epochs": 20}
    return scfast.train(data, stop_on=stop_on, **defaults | options)


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        pytest.param("ari", {}, marks=pytest.mark.backend),
        ("ami", {"stop_algorithm": "louvain", "stop_neighbors": [5, 20]}),
        ("ari", {"stop_resolutions": [3, "auto"]}),
        ("silhouette", {"stop_resolutions": [0.1, 2]}),
        ("silhouette", {"stop_space": "latent"}),
        ("calinski-harabasz", {}),
        ("davies-bouldin", {"model": "scvi"}),
    ],
)
def test_the_model_returned_has_the_best_score_in_the_history(small, metric, options):
    model, held = train(small, metric, **options), small[HELD].copy()
    best = min if metric == "davies-bouldin" else max
    resolutions = options.get("stop_resolutions", ["auto"])
    is_clustered = HELD | ("auto" in resolutions)
    z = model.embed(small)
    grid = options.get("stop_neighbors", [15]), resolutions
    found = graph.grid(z[is_clustered], *grid, algorithm=options.get("stop_algorithm", "leiden"))
    space = z[HELD] if "stop_space" in options else metrics.GeneSpace(held.X, held.obs["batch"])
    first = held.obs["cell_type"] if metric in ("ari", "ami") else space
    function = getattr(metrics, metric.replace("-", "_"))
    candidates = [clustering.labels[HELD[is_clustered]] for clustering in found]
    score = best(function(first, labels) for labels in candidates if labels.any())
    checks = model.history.dropna(subset="check_score")
    assert checks["check_score"][checks["kept"]].item() == best(checks["check_score"])
    assert score == pytest.approx(best(checks["check_score"]), rel=1e-5)
    assert (checks["kl_weight"] == 1).all()


def test_overfitting_stops_early_with_an_annealed_model(small, tmp_path):
    options = {"validation": np.arange(600) >= 130, "epochs": 300, "kl_warmup": 0.1}
    model, whole = train(small, "elbo", patience=2, **options), train(small, None, **options)
    history, (kept,) = model.history, model.history[model.history["kept"]].itertuples()
    assert history.dropna()["epoch"].tolist() == list(range(30, kept.epoch + 31, 15))
    assert len(history) < 200
    elbo = model.elbo(small)[130:].mean()
    assert elbo == pytest.approx(kept.check_score, rel=1e-5)
    assert elbo > whole.elbo(small)[130:].mean()
    # Checks leave the course of training alone.
    pd.testing.assert_frame_equal(history[whole.history.columns], whole.history[: len(history)])
    model.save(tmp_path / "model")
    json.loads((tmp_path / "model/model.json").read_text(), parse_constant=pytest.fail)
    pd.testing.assert_frame_equal(scfast.load(tmp_path / "model").history, history)


@pytest.mark.parametrize("loss", ["reconstruction", "kl"])
def test_a_loss_is_minimised_after_the_delay_and_at_the_interval(small, loss):
    checks = train(small, loss, stop_delay=11, stop_interval=4).history.dropna()
    assert checks["epoch"].tolist() == [11, 15, 19, 20]
    assert checks["check_score"][checks["kept"]].item() == checks["check_score"].min()
    assert (checks["check_score"] < 20).all() == (loss == "kl")


def test_annealing_improves_on_weights_from_the_middle_of_a_run(small):
    checks = train(small, "elbo", epochs=40, learning_rate=0.05, patience=40).history.dropna()
    gains = checks["check_elbo"] - checks["validation_elbo"]
    assert gains[:4].mean() > 0
    assert gains.iloc[-1] == 0


@pytest.mark.parametrize("n_cells", [10, 1000, 300_000])
def test_annealing_fades_from_the_current_rate_to_nothing(n_cells):
    schedule, rows = Schedule(n_cells, min(n_cells, 256), 100, Settings()), np.arange(n_cells)
    rates = np.concatenate(
        [s.rates.learning_rate[: s.used] for s in schedule.annealing(50, rows, 0)]
    )
    assert len(rates) == pytest.approx(0.05 * schedule.total_steps, abs=1)
    assert rates[0] == next(schedule.calls(50, rows, 0)).rates.learning_rate[0]
    assert (np.diff(rates) < 0).all()
    assert rates[-1] < 1.1 * rates[0] / len(rates)
    assert not list(schedule.annealing(100, rows, 0))


def test_patience_waits_for_a_first_score_and_takes_ties_as_no_progress():
    patience = Patience(Stopping("ari", patience=2))
    steps = [
        (patience.prefers(x), patience.ended)
        for x in [math.nan] * 3 + [0.5, 0.4, 0.6, 0.6, math.nan]
    ]
    assert [kept for kept, _ in steps] == [0, 0, 0, 1, 0, 1, 1, 0]
    assert [ended for _, ended in steps] == [0] * 7 + [1]


def test_one_cluster_never_wins(small, tmp_path):
    options = {"stop_resolutions": 1e-6, "stop_neighbors": 150, "epochs": 5, "patience": 1}
    with pytest.warns(UserWarning, match="No check had"):
        model = train(small, "davies-bouldin", **options)
    assert model.history["kept"].tolist() == [False] * 4 + [True]
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(scfast.load(tmp_path / "model").history, model.history)


def test_separate_validation_cells_with_some_labels(small):
    held = small[HELD].copy()
    held.obs.loc[held.obs_names[::2], "cell_type"] = None
    training_cells = small[~HELD].copy()
    model = train(training_cells, "ari", validation=held)
    z = np.concatenate([model.embed(training_cells), model.embed(held)])
    labels = graph.grid(z, resolutions=["auto"])[0].labels
    score = metrics.ari(labels[training_cells.n_obs :], held.obs["cell_type"])
    assert model.history["check_score"].max() == pytest.approx(score)


@pytest.mark.parametrize(
    ("max_count", "resolutions", "expected_count"),
    [(350, ["auto", 1], 350), (100, ["auto", 1], 200), (350, 1, 200)],
)
def test_a_check_clusters_a_bounded_number_of_cells_with_every_validation_cell(
    small, monkeypatch, max_count, resolutions, expected_count
):
    calls = []
    find_candidates = Selection.find_candidates

    def record_call(selection, z, scored_indices):
        calls.append((z, scored_indices))
        return find_candidates(selection, z, scored_indices)

    monkeypatch.setattr(Selection, "find_candidates", record_call)
    monkeypatch.setattr("scfast.engine.stopping.MAX_CLUSTERED_CELL_COUNT", max_count)
    model = train(small, "ari", stop_resolutions=resolutions, stop_delay=20, stream=True)
    ((z, scored_indices),) = calls
    assert len(z) == expected_count
    np.testing.assert_allclose(z[np.sort(scored_indices)], model.embed(small)[HELD], atol=1e-4)


def test_a_run_delivers_the_clusters_that_its_kept_check_scored(small_file, small, tmp_path):
    """30 validation cells are too few to cluster alone, and filtered cells are never clustered."""
    is_validation = np.arange(600) % 20 == 0
    options = Options(
        labels_key="cell_type",
        validation=is_validation,
        max_counts=int(np.quantile(np.asarray(small.X.sum(axis=1)), 0.9)),
        epochs=20,
        stop_on="ari",
        seed=3,
    )
    record = Run(tmp_path / "run", [small_file], options, True, Monitor()).make()
    obs = anndata.read_h5ad(tmp_path / "run/embedding.h5ad").obs
    kept = pd.read_csv(tmp_path / "run/history.csv").query("kept").iloc[0]
    assert (kept["check_k"], kept["check_resolution"], kept["check_auto"]) == (15, 1, 1)
    assert kept["check_clusters"] == obs["leiden"].nunique() < obs["leiden_fine"].nunique()
    expected_score = metrics.ari(obs["leiden"][is_validation], obs["cell_type"][is_validation])
    assert record["stopping"]["score"] == pytest.approx(expected_score)


def test_a_run_delivers_the_grid_point_that_its_kept_check_chose(cli, small_file, tmp_path):
    grid = "stop_resolutions=6,0.3", "stop_neighbors=8", "stop_algorithm=louvain"
    arguments = [argument for assignment in grid for argument in ("--set", assignment)]
    arguments += [
        "--labels-key",
        "cell_type",
        "--stop-on",
        "ari",
        "--epochs",
        20,
        "--batch-key",
        "batch",
    ]
    assert cli("train", small_file, "-o", "run", *arguments)[0] == 0
    adata = anndata.read_h5ad("run/embedding.h5ad")
    record = json.loads((tmp_path / "run/metrics.json").read_text())["stopping"]
    expected_options = {"n_neighbors": 8, "resolutions": [0.3], "algorithm": "louvain"}
    assert record["clustering"] == expected_options
    assert adata.uns["neighbors"]["params"]["n_neighbors"] == 8
    assert "n_iterations" not in adata.uns["leiden"]["params"]  # only Leiden has them
    (expected,) = graph.grid(adata.obsm["X_scfast"], [8], [0.3], algorithm="louvain")
    np.testing.assert_array_equal(adata.obs["leiden"].cat.codes, expected.labels)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"model": "scaae", "stop_on": "ari"}, ["auto", 0.2, 0.5, 1.0]),
        ({"model": "scaae", "stop_on": "ari", "stop_resolutions": "auto"}, ["auto"]),
        ({"model": "scaae", "stop_on": "silhouette"}, ["auto"]),
        ({"stop_on": "ari"}, ["auto"]),
    ],
)
def test_labels_choose_the_resolution_of_scaae_by_default(keywords, expected):
    assert list(Stopping.read(*planned(Options(**keywords))).stop_resolutions) == expected


def test_set_reads_auto_in_a_list_of_numbers():
    values = read_assignments(["stop_resolutions=auto, 0.5", "latent_covariates=auto,donor"])
    assert values == {"stop_resolutions": ["auto", 0.5], "latent_covariates": "auto,donor"}


def test_clustering_options_come_from_a_history_row():
    get_options = Stopping("ari").get_clustering_options
    released_row = {"check_k": 5.0, "check_resolution": 1.0}  # 0.1.0 had no check_auto
    assert get_options(released_row)["resolutions"] == [1.0]
    assert get_options(released_row | {"check_auto": math.nan})["resolutions"] == [1.0]
    assert get_options(released_row | {"check_auto": 1.0})["resolutions"] == ["auto"]
    assert get_options({"check_k": math.nan}) == get_options({}) == {}


@pytest.mark.parametrize(
    ("stop_on", "options", "message"),
    [
        ("accuracy", {}, "'davies-bouldin'"),
        (None, {"patience": 3}, "without stop_on"),
        ("elbo", {"stop_space": "latent"}, "do nothing"),
        ("elbo", {"validation": 0}, "needs validation cells"),
        ("elbo", {"stop_delay": 21}, "the run has 20"),
        ("elbo", {"patience": 0}, "at least 1"),
        ("ari", {"labels_key": None}, "--labels-key"),
        ("ari", {"validation": 0.01}, "only 6"),
        ("ari", {"stop_resolutions": []}, "at least one"),
        ("ari", {"stop_resolutions": "best"}, '"auto" or a number'),
        ("ari", {"labels_key": "same"}, "two labels"),
    ],
)
def test_mistakes_are_named(small, stop_on, options, message):
    small.obs["same"] = "cell"
    with pytest.raises(InputError, match=message):
        train(small, stop_on, **options)
