import math
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sklearn

from scfast import InputError, metrics

PAIRS = {
    metrics.ari: sklearn.adjusted_rand_score,
    metrics.ami: sklearn.adjusted_mutual_info_score,
    metrics.nmi: sklearn.normalized_mutual_info_score,
}


def check(a, b):
    for ours, theirs in PAIRS.items():
        assert ours(a, b) == pytest.approx(theirs(a, b), abs=1e-8)


@pytest.mark.parametrize("seed", range(10))
def test_random_labellings_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(20, 3000))
    a = rng.geometric(rng.uniform(0.02, 0.7), n) - 2
    check(a, np.where(rng.random(n) < rng.random(), a // 2, rng.integers(40, size=n)).astype(str))


def test_large_and_trivial_labellings_equal_scikit_learn():
    a = np.arange(200_000) % 2
    check(a, a ^ (np.random.default_rng(0).random(a.size) < 0.1))
    for pair in ([0], [5]), ([0, 0, 0], [1, 1, 1]), ([0, 0, 0], [0, 1, 2]), ([0, 0, 1], [1, 1, 0]):
        check(*pair)


def test_unlabelled_cells_are_left_out_and_counted():
    a = pd.Categorical(["x", "x", None, "y", "y", "nan"], ["x", "y", "nan", "unused"])
    score = pickle.loads(pickle.dumps(metrics.ari(a, [0, 0, 0, 1, np.nan, 1])))
    assert score == pytest.approx(sklearn.adjusted_rand_score([0, 0, 1, 2], [0, 0, 1, 1]))
    assert score.reason.startswith("2 cells")
    nothing = metrics.ami([None, "a"], [1, None])
    assert math.isnan(nothing)
    assert "no cell" in nothing.reason
    with pytest.raises(InputError, match="2 cells but 3 labels"):
        metrics.nmi([0, 1], [0, 1, 2])
