"""Early stopping: its options, when it checks, and when its patience ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

from scfast.engine.schedule import Schedule
from scfast.errors import InputError, check_choice, check_whole, listing
from scfast.graph.communities import AUTO_RESOLUTION, Resolution
from scfast.graph.search import check_grid
from scfast.metrics import selection
from scfast.models.settings import Settings

LOSSES = ("elbo", "reconstruction", "kl", "discriminator", "generator")
METRICS = (*LOSSES, *selection.METRICS)
LOWER_IS_BETTER = (*LOSSES[1:], *selection.LOWER_IS_BETTER)
_GRID = ("stop_neighbors", "stop_resolutions", "stop_algorithm", "stop_space")
# Of the run, for a model with no KL warm-up: its first few clusters would score unfairly well.
_ADVERSARIAL_DELAY = {"fast": 0.4, "paper": 10 / 200}
_CHECKS_PER_RUN = 20  # at most, had they started with the first epoch
# Automatic clusters merge too many types in an adversarial model's embedding.
# Labels can choose a better resolution; the scores that need none do not do so reliably.
ADVERSARIAL_RESOLUTIONS = AUTO_RESOLUTION, 0.2, 0.5, 1.0
# A check adds training cells to the validation cells until it clusters this many.
MAX_CLUSTERED_CELL_COUNT = 50_000


def read_metric(option: str, value: object, settings: Settings) -> str:
    metric, own = str(value).lower().replace("_", "-"), {settings.headline, *settings.losses}
    check_choice(option, metric, METRICS)
    if metric in LOSSES and metric not in own:
        raise InputError(f"This model has no {metric}. Its losses are {listing(sorted(own))}.")
    return metric


@dataclass(frozen=True)
class Stopping:
    """`docs/stopping.md` explains each option."""

    stop_on: str
    patience: int = 4
    stop_delay: int = 0
    stop_interval: int | None = None
    stop_neighbors: Sequence[int] = (15,)
    stop_resolutions: Sequence[Resolution] = (AUTO_RESOLUTION,)
    stop_algorithm: str = "leiden"
    stop_space: str = "genes"

    @classmethod
    def read(cls, options: Any, settings: Settings) -> "Stopping | None":
        """From attributes of the same names, where None means not given."""
        given = {f.name: v for f in fields(cls) if (v := getattr(options, f.name)) is not None}
        if "stop_on" not in given:
            if given:
                raise InputError(f"{listing(given)} would do nothing without stop_on (--stop-on).")
            return None
        metric = given["stop_on"] = read_metric("stop_on", given["stop_on"], settings)
        unused = _GRID if metric in LOSSES else _GRID[-1:] if metric in selection.AGREEMENT else ()
        if idle := [name for name in unused if name in given]:
            raise InputError(f"{listing(idle)} would do nothing when stopping on {metric}.")
        for name in given.keys() & _GRID[:2]:
            given[name] = [given[name]] if isinstance(given[name], Real | str) else given[name]
        if settings.adversarial and metric in selection.AGREEMENT:
            given.setdefault("stop_resolutions", ADVERSARIAL_RESOLUTIONS)
        return cls(**given)

    def __post_init__(self) -> None:
        check_whole("patience", self.patience)
        check_whole("stop_delay", self.stop_delay, 0)
        if self.stop_interval is not None:
            check_whole("stop_interval", self.stop_interval)
        check_grid(self.stop_neighbors, self.stop_resolutions, self.stop_algorithm, 0)
        check_choice("stop_space", self.stop_space, ("genes", "latent"))

    def count_clustered_cells(self, validation_count: int, training_count: int) -> int:
        """A grid of numbers clusters the validation cells alone, as in the scAAE paper."""
        if self.stop_on in LOSSES:
            return 0
        if AUTO_RESOLUTION not in list(self.stop_resolutions):
            return validation_count
        cell_count = min(validation_count + training_count, MAX_CLUSTERED_CELL_COUNT)
        return max(cell_count, validation_count)

    def get_clustering_options(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The clustering that the check in this history row chose. Empty if it chose none."""
        if math.isnan(row.get("check_k", math.nan)):
            return {}
        is_auto = row.get("check_auto") == 1
        return {
            "n_neighbors": int(row["check_k"]),
            "resolutions": [AUTO_RESOLUTION if is_auto else float(row["check_resolution"])],
            "algorithm": self.stop_algorithm,
        }

    def within(self, schedule: Schedule) -> "Stopping":
        """With the delay and interval that this run will have."""
        if self.stop_delay > schedule.epochs:
            raise InputError(
                f"stop_delay is {self.stop_delay:,} epochs, but the run has {schedule.epochs:,}. "
                "Shorten the delay, or give more epochs."
            )
        s = schedule.settings
        share = _ADVERSARIAL_DELAY[s.schedule] if s.adversarial else s.kl_warmup
        warmed = math.ceil(share * schedule.epochs)
        interval = self.stop_interval or math.ceil(schedule.epochs / _CHECKS_PER_RUN)
        return replace(self, stop_delay=max(self.stop_delay, warmed, 1), stop_interval=interval)

    def epochs(self, schedule: Schedule) -> set[int]:
        """Those that end in a check, counted from 1."""
        plan = self.within(schedule)
        return {*range(plan.stop_delay, schedule.epochs, plan.stop_interval or 1), schedule.epochs}


class Patience:
    def __init__(self, stopping: Stopping) -> None:
        self._sign = -1 if stopping.stop_on in LOWER_IS_BETTER else 1
        self._allowed, self._best, self._waited = stopping.patience, -math.inf, 0

    def prefers(self, score: float) -> bool:
        """Whether to keep this model. A tie goes to the longer trained, but is no progress."""
        value, before = self._sign * score, self._best
        if value > before:
            self._best, self._waited = value, 0
        elif before > -math.inf:  # until there is a score, there is nothing to fall back on
            self._waited += 1
        return value >= before

    @property
    def ended(self) -> bool:
        return self._waited >= self._allowed
