"""How long to train, in what minibatches, and at what rates."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scfast.models.settings import Settings

BETA1, _BETA2 = 0.9, {"fast": 0.99, "paper": 0.999}
_NOISE_DECAY, _PAPER_RATE_DECAY = 0.99, 1e-6  # an epoch, and a step; both are scAAE's
_BATCH_SIZES = (4_000, 128), (50_000, 256), (200_000, 512), (math.inf, 1024)  # under so many cells
_RATE_WARMUP_STEPS = 50
_LEAST_MOMENTUM = 0.02  # the share of a minibatch in batch norm's running statistics
_ANNEALING = 0.1  # the share of the run that it takes to anneal from the highest rate


def default_batch_size(n_cells: int) -> int:
    """Larger data takes more steps anyway, so it can afford larger, faster ones."""
    return next(size for most, size in _BATCH_SIZES if n_cells < most)


def default_epochs(n_cells: int) -> int:
    """The cells shown grow as the square root of the data: 90 epochs of 8,000, 9 of a million."""
    return min(max(math.ceil(90 * math.sqrt(8_000 / n_cells)), 3), 200)


class Rates(NamedTuple):
    """One value for each step."""

    learning_rate: NDArray[np.float32]
    decay: NDArray[np.float32]  # of the weights
    beta2: NDArray[np.float32]
    kl_weight: NDArray[np.float32]
    noise: NDArray[np.float32]
    annealing: NDArray[np.float32]
    momentum: NDArray[np.float32]
    clip_norm: NDArray[np.float32]


class Steps(NamedTuple):
    """The work of one XLA call. Every call has the same shapes, and runs `used` steps."""

    used: NDArray[np.int32]
    rows: NDArray[np.int32]  # (steps, batch size)
    sizes: NDArray[np.int32]  # how many rows of each step count; the rest are filler
    keys: NDArray[np.uint32]
    rates: Rates


def merge_calls(calls: Iterable[Steps], group_size: int) -> Iterator[Steps]:
    """The same steps in the same order, with `group_size` calls in each, padded to one shape."""
    for group in batched(calls, group_size):
        step_counts = [int(call.used) for call in group]
        step_capacity = group_size * len(group[0].sizes)
        fields = []
        for arrays in zip(*((*call[1:4], *call.rates) for call in group), strict=True):
            used_parts = [array[:count] for array, count in zip(arrays, step_counts, strict=True)]
            shape = step_capacity, *arrays[0].shape[1:]
            fields.append(np.resize(np.concatenate(used_parts), shape))
        rows, sizes, keys, *rates = fields
        yield Steps(np.array(sum(step_counts), np.int32), rows, sizes, keys, Rates(*rates))


@dataclass(frozen=True)
class Schedule:
    n_cells: int
    batch_size: int
    epochs: int
    settings: Settings
    block: int = 1  # neighbouring places that are read together
    window: int = 1 << 16  # cells a call: enough to hide its cost, and few enough for Ctrl-C

    @classmethod
    def choose(
        cls, n_cells: int, settings: Settings, epochs: int | None, batch_size: int | None
    ) -> "Schedule":
        batch_size = min(int(batch_size or default_batch_size(n_cells)), n_cells)
        epochs = epochs or math.ceil(settings.duration * default_epochs(n_cells))
        return cls(n_cells, batch_size, int(epochs), settings)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.n_cells // self.batch_size)

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def steps_per_call(self) -> int:
        """Calls are of equal length, so the last is no poorer a sample than the rest."""
        calls = -(-self.steps_per_epoch // max(self.window // self.batch_size, 1))
        return -(-self.steps_per_epoch // (1 if self.window >= self.n_cells else calls))

    @property
    def cells_per_call(self) -> int:
        return self.steps_per_call * self.batch_size

    def choose_group_size(self, max_cells: int) -> int:
        """The calls to merge into one of at most `max_cells`, so that padding costs least."""
        call_count = math.ceil(self.steps_per_epoch / self.steps_per_call)
        largest = min(max(max_cells // self.cells_per_call, 1), call_count)
        return min(range(largest, largest // 2, -1), key=lambda size: -call_count % size)

    def _decay(self, steps: Any) -> Any:
        return 0.5 * (1 + np.cos(np.pi * steps / self.total_steps))

    def rates(self, steps: NDArray[np.int64], fade: Any = 1) -> Rates:
        """Warm-ups are shares of this run, so they finish however short it is."""
        s, total, done = self.settings, self.total_steps, steps + 1
        if s.schedule == "paper":
            rate = s.learning_rate / (1 + s.adversarial * _PAPER_RATE_DECAY * steps)
        else:
            rise = np.minimum(done / max(min(_RATE_WARMUP_STEPS, total // 4), 1), 1)
            rate = s.learning_rate * rise * fade * self._decay(steps)
        beta2 = _BETA2[s.schedule]
        values = (
            rate * np.sqrt(1 - beta2**done) / (1 - BETA1**done),
            rate * s.weight_decay,
            np.full(steps.size, beta2),
            np.minimum(done / max(s.kl_warmup * total, 1), 1),
            _NOISE_DECAY ** (steps // self.steps_per_epoch),
            fade * self._decay(steps),
            np.maximum(1 / done, _LEAST_MOMENTUM),
            np.full(steps.size, s.clip_norm),
        )
        return Rates(*(value.astype(np.float32) for value in values))

    def _dealt(self, cells: Any, sizes: Any, rng: np.random.Generator) -> Any:
        """A row for each step. Each column is a run of neighbouring cells, in random order.

        A device takes some columns, and so reads only their blocks, while a minibatch is the same
        on any number of devices. Blocks are random samples, so a step is one too.
        """
        columns, full = np.arange(self.batch_size), int(sizes.min())
        rows, counting = np.empty((sizes.size, columns.size), cells.dtype), columns < sizes[:, None]
        rows.T[counting.T] = cells
        rows[:, :full] = rng.permuted(rows[:, :full], axis=0)
        filler = np.roll(rows, 1, axis=0)[:, (columns[full:] + full - columns.size) % full]
        rows[:, full:] = np.where(counting[:, full:], rows[:, full:], filler)
        return rows

    def calls(self, epoch: int, places: NDArray[np.int32], seed: int) -> Iterator[Steps]:
        """One epoch, in which each of `places` counts exactly once. They must rise.

        Blocks come in random order, and each call shuffles the cells of its blocks. The cells are
        shared evenly among the steps, so there is no tiny last minibatch. A step short of cells
        is filled with others, which serve batch norm and have no weight.
        """
        rng = np.random.default_rng([seed, epoch])
        starts = np.arange(0, int(places[-1]) + 1, self.block, dtype=places.dtype)
        blocks = np.split(places, np.searchsorted(places, starts[1:]))
        order = np.concatenate([blocks[i] for i in rng.permutation(len(blocks))])
        per_epoch, per_call = self.steps_per_epoch, self.steps_per_call
        shape = per_call, self.batch_size
        for first in range(0, per_epoch, per_call):
            steps = np.arange(first, first + per_call)
            edges = np.append(steps, steps[-1] + 1) * self.n_cells // per_epoch
            own, used = order[edges[0] : edges[-1]], min(per_call, per_epoch - first)
            if per_call < per_epoch:
                rows = np.resize(self._dealt(own, np.diff(edges)[:used], rng), shape)
            else:
                slots = edges[:-1, None] + np.arange(self.batch_size)
                rows = rng.permutation(own)[slots % own.size]
            yield Steps(
                np.array(used, np.int32),
                rows.astype(np.int32),
                np.diff(edges).astype(np.int32),
                rng.integers(2**32, size=per_call, dtype=np.uint32),
                self.rates(epoch * per_epoch + steps),
            )

    def annealing(self, epochs_done: int, places: NDArray[np.int32], seed: int) -> Iterator[Steps]:
        """The steps that would come next, with their rate faded to 0: fewer, the lower it is."""
        if self.settings.schedule == "paper":  # it judges the weights as they are
            return
        first, done = epochs_done * self.steps_per_epoch, 0
        length = math.ceil(_ANNEALING * self.total_steps * self._decay(first))
        for epoch in range(epochs_done, self.epochs):
            for steps in self.calls(epoch, places, seed):
                if done >= length:
                    return
                since = done + np.arange(len(steps.sizes))
                rates = self.rates(first + since, np.maximum(1 - since / length, 0))
                used = min(int(steps.used), length - done)
                yield steps._replace(used=np.array(used, np.int32), rates=rates)
                done += used
