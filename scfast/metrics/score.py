"""A score: a float that can say why it is undefined, and how sure it is."""

import math
from typing import NamedTuple, Self


class WorstPopulation(NamedTuple):
    name: str
    value: float  # the same score, of this population's cells alone
    cell_count: int


class Score(float):
    """`reason` says why a score is NaN, or what it left out. An exact one has no standard error.

    A mean or median over populations or their cells has the lowest-scoring population in `worst`.
    """

    reason: str
    standard_error: float
    worst: WorstPopulation | None

    def __new__(
        cls,
        value: float,
        reason: str = "",
        standard_error: float = 0.0,
        worst: WorstPopulation | None = None,
    ) -> Self:
        self = super().__new__(cls, value)
        self.reason = reason
        self.standard_error = standard_error
        self.worst = worst
        return self

    def text(self) -> str:
        error = f" ± {self.standard_error:.4f}" if self.standard_error else ""
        return "undefined" if math.isnan(self) else f"{self:,.4f}{error}"

    def format_worst(self) -> str:
        return "" if self.worst is None else f"{self.worst.value:,.4f} ({self.worst.name})"


def undefined(reason: str) -> Score:
    return Score(math.nan, reason)


def left_out(n_missing: int) -> str:
    return f"{n_missing:,} cells with no label were left out" if n_missing else ""
