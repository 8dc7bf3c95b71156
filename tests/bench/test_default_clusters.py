import numpy as np
import pandas as pd

from scfast_bench import default_clusters


def test_type_recovery_counts_large_types_with_a_matching_cluster():
    # a has F1 0.8 and b 0.5 in their joint cluster, c has its own, and d is too small to count.
    labels = pd.Series(np.repeat(list("abcd"), [80, 40, 30, 10]), dtype="category")
    clusters = pd.Series(np.repeat([0, 0, 1, 2], [80, 40, 30, 10]), dtype="category")
    assert default_clusters.compute_type_recovery(clusters, labels, labels.notna()) == 2 / 3


def test_a_file_is_scored_at_both_resolutions(small_file):
    keywords = {"device": "cpu", "epochs": 40}
    scores = default_clusters._score_file(small_file, "batch", "test", 2, keywords)
    assert scores["clusters, auto"] <= scores["clusters, resolution 1"]
    assert scores["type recovery, auto"] == 1
    assert scores["ARI between seeds, auto"] >= scores["ARI between seeds, resolution 1"]
