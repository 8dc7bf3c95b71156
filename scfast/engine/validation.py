"""Score weights on the validation cells.

On a GPU, the host receives only the scores, and the sample from which clusters are merged.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from scfast import devices
from scfast.engine.feed import Part
from scfast.engine.inference import Inference, Output
from scfast.engine.stopping import LOSSES, Stopping
from scfast.engine.team import Team
from scfast.errors import InputError
from scfast.inputs import as_labels
from scfast.metrics import GeneSpace, Score
from scfast.metrics.selection import AGREEMENT, Candidate, Selected, Selection
from scfast.models.interface import Parameters
from scfast.models.phases import Family
from scfast.models.settings import Settings
from scfast_kernels.arrays import beside, namespace
from scfast_kernels.jit import Array

_HELD_PER_VALUE = 12  # bytes, of counts and their logarithms


class _Expression(NamedTuple):
    """The counts of some cells, read again for each pass."""

    part: Part
    like: Array

    def chunks(self) -> Iterator[tuple[None, Array]]:
        for chunk in self.part.packed.chunks(self.part.places):
            yield None, beside(chunk, self.like)


def _gene_space(part: Part, like: Array, room: int) -> GeneSpace:
    # The model removes every categorical covariate, so a batch is a combination of them.
    batches = np.zeros(part.places.size, np.int64)
    for codes in part.feed.cells.covariates.codes[part.rows].T:
        batches = np.unique(batches * (codes.max() + 1) + codes, return_inverse=True)[1]
    lazy = _Expression(part, like)
    fits = _HELD_PER_VALUE * part.packed.lengths(part.places).sum() < room
    return GeneSpace([chunk for _, chunk in lazy.chunks()] if fits else lazy, batches)


def _selection(
    stopping: Stopping, part: Part, labels: Any, like: Array, seed: int, room: int
) -> Selection:
    rows = part.rows
    s, known, genes = stopping, None, None
    if rows.size <= max(s.stop_neighbors):
        raise InputError(
            f"Stopping on {s.stop_on} needs more validation cells than stop_neighbors, "
            f"{max(s.stop_neighbors)}, and there are only {rows.size}. Raise validation "
            "(--set validation=0.2)."
        )
    if s.stop_on in AGREEMENT:
        known = as_labels(labels.iloc[rows], like)
        if len(known.names) < 2:
            raise InputError(
                f"Stopping on {s.stop_on} needs two labels among the validation cells, but "
                f"{labels.name!r} has {len(known.names)} there. Stop on davies-bouldin, which "
                "needs none, or raise the validation share."
            )
    elif s.stop_space == "genes":
        genes = _gene_space(part, like, room)
    grid = s.stop_neighbors, s.stop_resolutions, s.stop_algorithm
    return Selection(s.stop_on, *grid, seed, known, genes)


class _ClusteredCells(NamedTuple):
    parts: list[Part]
    order: Array  # sorts the parts' cells into input order, since clusters depend on the order
    validation_indices: Array  # into the sorted cells


def _choose_clustered_cells(
    stopping: Stopping, validation: Part, training: Part | None, like: Array
) -> _ClusteredCells:
    """The validation cells, and a random sample of training cells, which are stored shuffled."""
    validation_count = validation.places.size
    training_count = training.places.size if training else 0
    added_count = stopping.count_clustered_cells(validation_count, training_count)
    added_count -= validation_count
    validation_rows = validation.rows
    if training is None or not added_count:
        parts = [validation]
        rows = validation_rows
    elif training.feed is validation.feed:
        parts = [Part(training.feed, np.union1d(training.places[:added_count], validation.places))]
        rows = parts[0].rows
    else:  # a separate validation data set, whose cells are sorted after the input's
        parts = [Part(training.feed, training.places[:added_count]), validation]
        validation_rows = validation_rows.astype(np.int64) + len(training.packed)
        rows = np.concatenate([parts[0].rows, validation_rows])
    order = np.argsort(rows)
    validation_indices = np.searchsorted(rows[order], validation_rows)
    return _ClusteredCells(parts, beside(order, like), beside(validation_indices, like))


class Validator:
    def __init__(self, family: Family, settings: Settings, team: Team, part: Part) -> None:
        self._family, self._names, self._team, self.part = family, settings.losses, team, part
        self._own = Part(part.feed, np.array_split(part.places, team.spread.size)[team.spread.rank])
        self.xp: Any = np
        self.selection: Selection | None = None
        self.training_cells: Part | None = None  # clustered beside the validation cells
        self._clustered_cells: _ClusteredCells | None = None
        self.stopping: Stopping | None = None

    def prepare(self, stopping: Stopping, labels: Any, seed: int, room: int) -> None:
        """Get ready to check, within `room` bytes. `labels` is a column of the input, or None."""
        if not self.part.places.size:
            raise InputError(
                "Early stopping needs validation cells. Raise validation (--set validation=0.2)."
            )
        self.stopping = stopping
        if stopping.stop_on not in LOSSES and self._team.leads:
            like = devices.marker(devices.after_training_on(self._team.runtime.device))
            self.xp = namespace(like)
            self.selection = _selection(stopping, self.part, labels, like, seed, room)
            self._clustered_cells = None

    def _infer(self, output: Output, parameters: Parameters, part: Part) -> Array:
        inference = Inference(self._family, self._team.runtime, output, parameters, xp=self.xp)
        return self.xp.concatenate(list(inference.of_part(part)))

    def embedding(self, parameters: Parameters) -> Array:
        return self._infer("embedding", parameters, self.part)

    def losses(self, parameters: Parameters) -> dict[str, float]:
        """Each process takes its share of the cells."""
        sums = [0.0] * len(self._names)
        if self._own.places.size:
            sums = self._infer("losses", parameters, self._own).sum(axis=0, dtype=float).tolist()
        means = (np.sum(self._team.gather(sums), axis=0) / self.part.places.size).tolist()
        losses = dict(zip(self._names, means, strict=True))
        return losses | ({"elbo": -sum(means)} if "kl" in losses else {})

    def find_candidates(self, parameters: Parameters) -> tuple[Array, list[Candidate]] | None:
        """The validation cells' embedding and clusterings. None if the embedding is not finite."""
        assert self.stopping is not None
        assert self.selection is not None
        if self._clustered_cells is None:
            self._clustered_cells = _choose_clustered_cells(
                self.stopping, self.part, self.training_cells, self.xp.empty(0)
            )
        parts, order, validation_indices = self._clustered_cells
        embeddings = [self._infer("embedding", parameters, part) for part in parts]
        z = self.xp.concatenate(embeddings)[order]
        del embeddings
        if not self.xp.isfinite(z).all():
            return None
        return z[validation_indices], self.selection.find_candidates(z, validation_indices)

    def clusters(self, parameters: Parameters) -> Selected | None:
        if self.selection is None:
            return None
        if (result := self.find_candidates(parameters)) is None:
            return Selected(Score(np.nan, "the embedding is not finite"))
        return self.selection.choose_best(*result)
