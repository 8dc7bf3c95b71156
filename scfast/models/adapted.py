"""A finished model in which only the tables' rows for new categories learn (as in scArches)."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from keras import ops

from scfast.models.interface import Tensor, Weights
from scfast.models.networks import Pass
from scfast.models.outputs import OFFSETS
from scfast.models.phases import Family, Figures, Pace, Phase

# Before a table's name: how its new rows have moved, in what units, from where, and their places.
MOVE, UNIT, FIRST, ORDER = "move.", "unit.", "first.", "order."
_FEW_CELLS = 2000.0  # in training, at which moving a layer by a standard deviation costs a nat
_DECODER_PENALTY = 30.0  # nats a cell, for moving a decoder's layer by a standard deviation
_OFFSET_PENALTY = 0.01  # nats a cell, for each gene and unit of its offset
_OFFSET_SMOOTHING = 0.1  # below this size, an offset's penalty is quadratic


def with_new_rows(weights: Weights, statistics: Weights) -> Weights:
    """The whole model, from the new rows and all that stays as it was."""
    helpers = UNIT, FIRST, ORDER
    whole = {name: array for name, array in statistics.items() if not name.startswith(helpers)}
    for key, move in weights.items():
        name = key.removeprefix(MOVE)
        unit, first, order = (statistics[kind + name] for kind in helpers)
        rows = ops.concatenate([whole[name], first + unit * move])
        whole[name] = ops.take(rows, ops.cast(order, "int32"), axis=0)
    return whole


def _penalize_move(name: str, move: Tensor, reference_cell_count: Tensor) -> Tensor:
    """The cost for each cell of moving the new rows of the table `name`.

    It does not vanish as a query grows. In a query of one population, more cells do not show
    whether a difference is a batch effect, so the smallest effect that fits must be preferred.
    """
    if name == OFFSETS:
        sizes = ops.sqrt(ops.square(move) + _OFFSET_SMOOTHING**2)
        return _OFFSET_PENALTY * ops.mean(ops.sum(sizes, axis=1))
    if name.startswith("encoder"):
        # A model of few cells has overfitted, and would gain by moving all new ones to one point.
        return ops.square(_FEW_CELLS / reference_cell_count) * ops.mean(ops.square(move))
    return _DECODER_PENALTY * ops.mean(ops.square(move)) if name.startswith("decoder") else 0.0


class Table(NamedTuple):
    """One table's part in an adaptation."""

    first: Tensor  # the new rows, to start from
    order: Tensor

    @classmethod
    def of(cls, rows: Tensor, before: list[int], after: list[int]) -> "Table":
        """For covariates of these sizes. A new category starts as the mean of its covariate's."""
        old = np.split(np.arange(len(rows)), np.cumsum(before)[:-1])
        added = np.subtract(after, before)
        new = np.split(len(rows) + np.arange(added.sum()), np.cumsum(added)[:-1])
        first = np.repeat([rows[own].mean(axis=0) for own in old], added, axis=0)
        order = np.concatenate([part for pair in zip(old, new, strict=True) for part in pair])
        return cls(first, order.astype(np.uint32))


@dataclass(frozen=True)
class Adapted(Family):
    """Its weights are the new rows. The rest of the model is among its statistics."""

    variational: bool

    @property
    def phases(self) -> list[Phase]:
        return [Phase("adaptation", self._loss)]

    @property
    def figures(self) -> tuple[str, ...]:
        return "reconstruction_loss", *["kl"] * self.variational

    def _terms(self, run: Pass) -> tuple[Tensor, list[Tensor]]:
        """Batch norm keeps the reference's statistics, and there is no dropout."""
        weights = with_new_rows(run.weights, run.statistics)
        run = replace(run, weights=weights, training=False, adapting=True)
        run, layers = self.net.encode(self.net.measured(run), True)
        total, each = self.net.likelihood(run, layers[0].z)
        kl = [sum(self.net.divergences(run, layers))] if self.variational else []
        return total, [-each, *kl]

    def _loss(self, run: Pass, _pace: Pace) -> tuple[Tensor, Figures]:
        total, (_, *kl) = self._terms(run)
        terms = [total, *(ops.sum(run.cells.weights * each) for each in kl)]
        penalty = sum(
            _penalize_move(key.removeprefix(MOVE), move, run.statistics["data.n_cells"])
            for key, move in run.weights.items()
        )
        return sum(terms, penalty), dict(zip(self.figures, terms, strict=True))

    def losses(self, run: Pass) -> list[Tensor]:
        return self._terms(run)[1]
