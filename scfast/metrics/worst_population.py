"""Find the population that scores worst, which a mean or median over cells would hide."""

import math
from collections.abc import Mapping

import pandas as pd

from scfast.inputs import Labels
from scfast.metrics.score import Score, WorstPopulation
from scfast_kernels.arrays import to_host
from scfast_kernels.jit import Array

MIN_POPULATION_SIZE = 10  # the score of fewer cells is mostly sampling noise


def aggregate_by_label(
    values: Array, codes: Array, labels: Labels, statistic: str
) -> dict[str, float]:
    """A pandas `statistic`, such as "mean", for each label. `codes` has each value's label."""
    by_code = pd.Series(to_host(values)).groupby(to_host(codes)).agg(statistic)
    return {
        labels.names[code]: value for code, value in by_code.items() if code < len(labels.names)
    }


def attach_worst_population(score: Score, by_label: Mapping[str, float], labels: Labels) -> Score:
    """A copy of `score` whose `worst` is the lowest defined value of `by_label`.

    Labels with fewer than `MIN_POPULATION_SIZE` cells count only if no larger one has a value.
    """
    sizes = dict(zip(labels.names, to_host(labels.sizes).tolist(), strict=True))
    candidates = [
        WorstPopulation(name, float(value), sizes[name])
        for name, value in by_label.items()
        if not math.isnan(value)
    ]
    large_candidates = [each for each in candidates if each.cell_count >= MIN_POPULATION_SIZE]
    worst = min(large_candidates or candidates, key=lambda each: each.value, default=None)
    return Score(score, score.reason, score.standard_error, worst)
