import json
import math

import numpy as np
import pytest

import scfast
from scfast import graph, metrics
from scfast.engine.stopping import Stopping
from scfast_bench import stopping


def test_a_replay_ends_after_patience_checks_and_ignores_later_scores():
    scores = [0.5, 0.7, 0.6, 0.6, 0.9]
    assert stopping.replay_rule(Stopping("ari", patience=2), scores) == (1, 3)
    assert stopping.replay_rule(Stopping("ari", patience=3), scores) == (4, 4)
    assert stopping.replay_rule(Stopping("davies-bouldin", patience=2), scores) == (0, 2)
    assert stopping.replay_rule(Stopping("ari"), [math.nan] * 6) == (5, 5)


def test_an_interval_is_that_of_a_paired_t_test():
    assert stopping.format_difference([0.1, 0.2, 0.3]) == "+0.200±0.248"


def test_a_replayed_rule_equals_a_run_that_stops_without_the_test_cells(small, capsys):
    keywords = {"epochs": 40, "patience": 2, "validation": 0.3, "n_top_genes": None}
    record = stopping.record_run(small, keywords, seed=1)
    is_test = np.random.default_rng([1, 1]).random(small.n_obs) < 0.2
    model = scfast.train(small[~is_test].copy(), stop_on="silhouette", seed=1, **keywords)
    history = model.history
    scores = history.dropna(subset="check_elbo")["check_score"]
    np.testing.assert_allclose(
        np.array(record["scores"]["silhouette"][: len(scores)], float), scores
    )
    outcome = record["outcomes"]["silhouette"]
    assert outcome["kept"] == history["epoch"][history["kept"]].item()
    assert outcome["epochs"] == len(history)
    labels = graph.grid(model.embed(small), resolutions=["auto"], seed=1)[0].labels
    expected_ari = metrics.ari(labels[is_test], small.obs["cell_type"][is_test])
    assert outcome["ARI"] == pytest.approx(expected_ari)
    stopping.show({"cases": {"small": [json.loads(json.dumps(record, allow_nan=False))] * 2}})
    assert "+0.000±0.000" in capsys.readouterr().out
