"""Drive the compiled loop through a schedule, keep the history, and perhaps stop early."""

import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, tee
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from scfast.data.rows import Room
from scfast.engine.checkpoint import Checkpoint, Epoch, Progress, Row
from scfast.engine.feed import Part
from scfast.engine.resident import Resident
from scfast.engine.schedule import Schedule, Steps, merge_calls
from scfast.engine.stopping import Patience
from scfast.engine.team import Team
from scfast.engine.validation import Validator
from scfast.errors import InputError, TeamError, Terminated, TrainingError
from scfast.graph.communities import AUTO_RESOLUTION, get_numeric_resolution
from scfast.models.interface import Parameters, State, Weights
from scfast.models.phases import Family
from scfast.monitor import Monitor

_MOST_SKIPPED = 10  # steps of an epoch, or a hundredth of them if that is more
_CALLS_AHEAD = {"cpu": 0, "cuda": 1}  # so that a GPU never waits for the host
# Of resident cells. A GPU trains on one window in less time than the host takes to dispatch it.
MAX_CELLS_PER_CALL = {"cpu": 1, "cuda": 1 << 18}


class Fitted(NamedTuple):
    weights: Weights
    statistics: Weights
    history: pd.DataFrame
    epoch_seconds: list[float]


def on_host(parameters: Parameters) -> Parameters:
    weights, statistics = ({k: np.array(part[k]) for k in sorted(part)} for part in parameters)
    return weights, statistics


class _DivergedError(TrainingError):
    pass


def _diverged(epoch: int) -> TrainingError:
    return _DivergedError(
        f"The loss stopped being finite in epoch {epoch}, so no model was kept. "
        "Try a lower learning_rate."
    )


@dataclass
class Trainer:
    """Epochs are counted from 1."""

    family: Family
    team: Team
    train: Part
    validator: Validator
    schedule: Schedule
    seed: int
    monitor: Monitor
    checkpoint: Checkpoint | None = None
    on_epoch: Callable[[Progress], bool] | None = None  # True ends the training
    _progress: Progress = field(init=False)
    _prepared_calls: dict[int, Iterator[Steps]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.validator.training_cells = self.train

    @cached_property
    def _room(self) -> Room:
        n_cells = self.schedule.cells_per_call // self.team.n_devices
        return self.train.packed.room(self.train.places, n_cells)

    @cached_property
    def _program(self) -> Callable[..., tuple[State, Any]]:
        return self.team.program(self.family)

    @cached_property
    def _group_size(self) -> int:
        is_resident = self.train.packed.in_memory is not None
        max_cells = MAX_CELLS_PER_CALL[self.team.runtime.device] if is_resident else 1
        return self.schedule.choose_group_size(max_cells)

    def _run(self, state: State, calls: Iterable[Steps]) -> Iterator[tuple[State, Steps, Any]]:
        """The state after each call, and its figures. Later calls' cells load meanwhile."""
        calls, asked = tee(calls)
        windows = self.team.serve(self.train.feed, (steps.rows for steps in asked), self._room)
        running = deque[tuple[State, Steps, Any, Resident]]()  # a call's cells must outlive it

        def finished(leave: int) -> Iterator[tuple[State, Steps, Any]]:
            while len(running) > leave:
                after, steps, figures = running[0][:3]
                figures = np.asarray(figures)
                running.popleft()
                yield after, steps, figures

        with closing(windows), self.team.watching():
            for steps, (resident, rows) in zip(calls, windows, strict=True):
                state, figures = self._program(state, resident, steps._replace(rows=rows))
                running.append((state, steps, figures, resident))
                del resident  # before the next but one is made
                yield from finished(_CALLS_AHEAD[self.team.runtime.device])
            yield from finished(0)

    def _build_calls(self, epoch: int, first_call: int = 0) -> Iterator[Steps]:
        calls = self.schedule.calls(epoch - 1, self.train.places, self.seed)
        return merge_calls(islice(calls, first_call, None), self._group_size)

    def _iterate_calls(self, epoch: int, first_call: int) -> Iterator[Steps]:
        """While the device runs the epoch's last call, this builds the next epoch's first."""
        yield from self._prepared_calls.pop(epoch, None) or self._build_calls(epoch, first_call)
        if epoch < self.schedule.epochs:
            following = self._build_calls(epoch + 1)
            self._prepared_calls[epoch + 1] = chain([next(following)], following)

    def _reach(self, **changes: Any) -> None:
        self._progress = self._progress._replace(**changes)
        if self.checkpoint:
            self.checkpoint.save_if_due(self._progress)

    def _epoch(self, epoch: int) -> Row:
        schedule, per_epoch = self.schedule, self.schedule.steps_per_epoch
        now, start = self._progress.epoch, time.perf_counter() - self._progress.epoch.seconds
        calls = self._iterate_calls(epoch, now.calls)
        for state, steps, figures in self._run(self._progress.state, calls):
            taken, *sums = np.add(now.sums or 0, figures, dtype=float).tolist()
            tried, seconds = now.tried + int(steps.used), time.perf_counter() - start
            now = Epoch(math.ceil(tried / schedule.steps_per_call), tried, [taken, *sums], seconds)
            if not taken or tried - taken > max(_MOST_SKIPPED, per_epoch // 100):
                raise _diverged(epoch)
            self._reach(state=state, epoch=now)
            speed = schedule.n_cells * tried / per_epoch / seconds
            done, loss = (epoch - 1) * per_epoch + tried, sum(sums[:2]) / taken
            self.monitor.advance(done, schedule.total_steps, speed, loss)
        return self._row(epoch, now)

    def _row(self, epoch: int, whole: Epoch) -> Row:
        taken, *sums = whole.sums
        row: Row = {name: x / taken for name, x in zip(self.family.figures, sums, strict=True)}
        if "kl" in row:
            last = np.array([epoch * self.schedule.steps_per_epoch - 1])
            row = {"train_elbo": -row["reconstruction_loss"] - row["kl"]} | row
            row["kl_weight"] = float(self.schedule.rates(last).kl_weight[0])
        return {"epoch": epoch, **row, "skipped_steps": whole.tried - int(taken)}

    @property
    def _headline(self) -> str:
        return self.schedule.settings.headline

    def _check(self, state: State, epoch: int, metric: str) -> tuple[Parameters, Row]:
        """Judge a finished model: a copy, annealed to a rate of 0. Training goes on without it."""
        with self.monitor.stage("anneal"):
            calls = self.schedule.annealing(epoch, self.train.places, self.seed)
            for after in self._run(state, merge_calls(calls, self._group_size)):
                state = after[0]
        parameters = self.team.local(state)
        with self.monitor.stage("validate"):
            losses = self.validator.losses(parameters)
        with self.monitor.stage("check"):
            best = self.validator.clusters(parameters)
        row = {"check_score": losses.get(metric, math.nan) if best is None else float(best.score)}
        row[f"check_{self._headline}"], detail = losses[self._headline], ""
        if best is not None:
            row |= {"check_error": best.score.standard_error, "check_k": best.k}
            scored = not math.isnan(best.score)
            resolution = get_numeric_resolution(best.resolution) if scored else math.nan
            row |= {"check_resolution": resolution, "check_clusters": best.n_clusters}
            row["check_auto"] = float(best.resolution == AUTO_RESOLUTION) if scored else math.nan
            detail = f" ({best.n_clusters:,} clusters)" if scored else f" ({best.score.reason})"
        row = self.team.gather(row)[0]  # only the lead clusters
        self.monitor.note(f"Epoch {epoch}: {metric} {row['check_score']:,.4f}{detail}")
        return parameters, row

    def _patience(self, history: Iterable[Row]) -> tuple[bool, int | None]:
        """Whether it has ended, and the best epoch. The history is all the state that it needs."""
        if not self.validator.stopping:
            return False, None
        patience = Patience(self.validator.stopping)
        checks = (row for row in history if "check_score" in row)
        best = [row["epoch"] for row in checks if patience.prefers(row["check_score"])]
        return patience.ended, best[-1] if best else None

    def _epochs(self) -> None:
        stopping = self.validator.stopping
        checks = stopping.epochs(self.schedule) if stopping else set()
        for epoch in range(len(self._progress.history) + 1, self.schedule.epochs + 1):
            if self._patience(self._progress.history)[0]:
                break
            with self.monitor.stage("train"):
                row = self._epoch(epoch)
            state, now, history, seconds, kept = self._progress
            if self.validator.part.places.size:
                with self.monitor.stage("validate"):
                    losses = self.validator.losses(self.team.local(state))
                shown = ["elbo"] if "elbo" in losses else losses
                row |= {f"validation_{name}": losses[name] for name in shown}
            if stopping and epoch in checks:
                annealed, scores = self._check(state, epoch, stopping.stop_on)
                row |= scores
                kept = annealed if self._patience([*history, row])[1] == epoch else kept
            past = {"history": (*history, row), "epoch_seconds": (*seconds, now.seconds)}
            self._reach(epoch=Epoch(), kept=kept, **past)
            if self.on_epoch and any(self.team.gather(self.on_epoch(self._progress))):
                break

    def _result(self) -> Fitted:
        state, _, history, seconds, kept = self._progress
        table, best = pd.DataFrame(history), self._patience(history)[1] or len(history)
        if stopping := self.validator.stopping:
            table["kept"] = table["epoch"] == best
            self.monitor.note(
                f"Kept epoch {best} of {len(history)}, from a plan of {self.schedule.epochs}"
            )
            if kept is None:
                warnings.warn(
                    f"No check had a {stopping.stop_on} score, so the last model was kept. If the "
                    "checks found one cluster, raise epochs or give numeric stop_resolutions.",
                    stacklevel=1,
                )
        weights, statistics = on_host(kept or state[:2])
        losses = [x for name, x in history[best - 1].items() if name.endswith(self._headline)]
        final: list[Any] = [*weights.values(), *statistics.values(), losses]
        if not all(np.isfinite(array).all() for array in final):
            raise _diverged(best)
        return Fitted(weights, statistics, table, list(seconds))

    def fit(self, start: Progress) -> Fitted:
        """`start` is on the host."""
        self._progress = start._replace(state=self.team.put(start.state))
        del start
        with self.monitor.stage("compile"):
            idle = next(self._build_calls(1))._replace(used=np.array(0, np.int32))
            list(self._run(self._progress.state, [idle]))
        try:
            self._epochs()
        except _DivergedError:
            if self._progress.kept is None:
                raise
            warnings.warn(
                f"The loss stopped being finite in epoch {len(self._progress.history) + 1}, so "
                "the best model before that was kept.",
                stacklevel=1,
            )
        except (KeyboardInterrupt, Terminated, InputError, MemoryError, TeamError):
            if self.checkpoint:
                self.checkpoint.save(self._progress)
            raise
        fitted = self._result()
        if self.checkpoint:
            self.checkpoint.save(self._progress)
        return fitted
