"""Decoders in which a covariate's effect is free only as far as all cells share it.

A decoder f(z, batch) can give one z as different cell types in different batches, and so merge
populations that never share a batch. With an interaction penalty, the decoder has two paths:

    output = hidden(z, covariates) @ kernel + features(covariates) @ offset_kernel

In training, the hidden layers of a random subset of cells get another cell's covariates. To second
order, the expected loss then rises by the swap probability times sum(w d^2) / 2, where d is the
change of the outputs and w their Fisher information. The offsets keep the cell's own covariates, so
a shift that does not depend on z costs nothing. No second pass through the decoder is needed.

A category that holds one population has no other cell type to confirm its offsets. Its cells swap
the covariates of both paths, with a probability that follows the category's homogeneity.
"""

from dataclasses import dataclass, replace

import numpy as np
from keras import ops

from scfast.models import noise
from scfast.models.conditions import Conditions
from scfast.models.interface import Tensor, Weights
from scfast.models.networks import Pass, Stack, add_covariate_effects, codes_of, encode_one_hot

HOMOGENEITY = "data.homogeneity"  # (categories,), from 0 to 1
_MAX_FULL_RANK = 24  # categories; above this, they share offsets of `_LOW_RANK`
_LOW_RANK = 8
_FEATURE_SCALE = 3.0  # multiplies the learning rate of the offsets


def _swap_covariates(run: Pass, is_swapped: Tensor) -> Pass:
    """Where `is_swapped` (cells, 1), take the previous cell's covariates. The order is random."""
    codes, numeric = (
        ops.where(is_swapped, ops.roll(table, 1, axis=0), table) if table.shape[1] else table
        for table in (run.cells.codes, run.cells.numeric)
    )
    return replace(run, cells=run.cells._replace(codes=codes, numeric=numeric))


@dataclass(frozen=True)
class PenalizedDecoder(Stack):
    """Its output is the last hidden layer, followed by the covariates' features."""

    interaction_penalty: float = 0.0

    @property
    def table_name(self) -> str:
        """Of the categories' features. Without this weight, they are one-hot."""
        return f"{self.name}_offsets.categories"

    @property
    def feature_count(self) -> int:
        category_count = self.conditions.n_categories
        rank = category_count if category_count <= _MAX_FULL_RANK else _LOW_RANK
        return rank + len(self.conditions.numeric)

    def initial(self, rng: np.random.Generator) -> Weights:
        weights = super().initial(rng)
        if self.conditions.n_categories > _MAX_FULL_RANK:
            shape = self.conditions.n_categories, _LOW_RANK
            weights[self.table_name] = rng.normal(size=shape) / _LOW_RANK
        return weights

    def _compute_features(self, run: Pass) -> Tensor:
        conditions = self.conditions
        parts = []
        if self.table_name in run.weights:
            categorical = Conditions(
                conditions.categorical, conditions.shifts, conditions.n_categories
            )
            parts.append(add_covariate_effects(run, f"{self.name}_offsets", categorical))
        elif conditions.n_categories:
            parts.append(encode_one_hot(codes_of(run, conditions), conditions.n_categories))
        parts = [_FEATURE_SCALE * part for part in parts]
        parts += [run.cells.numeric[:, column, None] for column in conditions.numeric]
        return ops.concatenate(parts, axis=1)

    def _draw_swaps(self, run: Pass) -> tuple[Pass, Pass]:
        """The passes of the hidden layers and of the offsets.

        Both swap probabilities fall to 0 with the learning rate. Populations merge while that is
        high, and the last steps then align the batches within each population.
        """
        odds = self.interaction_penalty * ops.square(run.annealing)
        draws = noise.uniform(run.cells.keys, f"{self.name} swaps", 1)
        is_hidden_swapped = draws * (1 + odds) < odds
        if not self.conditions.n_categories:
            return _swap_covariates(run, is_hidden_swapped), run
        codes = ops.stack([run.cells.codes[:, i] for i in self.conditions.categorical], axis=1)
        homogeneity = ops.max(ops.take(run.statistics[HOMOGENEITY], codes), axis=1, keepdims=True)
        is_offset_swapped = draws < homogeneity * ops.sqrt(run.annealing)
        is_hidden_swapped = ops.logical_or(is_hidden_swapped, is_offset_swapped)
        return _swap_covariates(run, is_hidden_swapped), _swap_covariates(run, is_offset_swapped)

    def __call__(self, run: Pass, x: Tensor | None = None) -> Tensor:
        hidden_run, offset_run = self._draw_swaps(run) if run.training else (run, run)
        return self.apply_layers(hidden_run, x, self._compute_features(offset_run))
