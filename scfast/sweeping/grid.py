"""What a sweep is to train: every point of its grids, with every seed."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from itertools import product
from typing import Any

from scfast.engine.stopping import LOSSES, METRICS
from scfast.errors import InputError, check_choice, check_whole, listing
from scfast.models.settings import Settings
from scfast.options import Options

Keywords = dict[str, Any]
MOST_FITS = 100_000
_SAME_FOR_ALL = "seed", "validation"


def text_of(value: Any) -> str:
    """In JSON, which is also TOML, and is the same for the same values."""
    return json.dumps(value, sort_keys=True, default=str, ensure_ascii=False)


def _blocks(grid: Any) -> list[dict[str, list[Any]]]:
    blocks = grid if isinstance(grid, list) else [grid]
    if not (blocks and all(isinstance(block, Mapping) and block for block in blocks)):
        raise InputError(
            "A sweep needs a table [grid] of values to try, such as n_latent = [10, 20]."
        )
    return [
        {k.replace("-", "_"): [*v] if isinstance(v, list | tuple) else [v] for k, v in b.items()}
        for b in blocks
    ]


@dataclass(frozen=True)
class Grid:
    fixed: Keywords
    points: list[Keywords]
    seeds: list[int]
    choose_on: str | None  # by default, each model's own loss

    @classmethod
    def read(cls, plan: Mapping[str, Any]) -> "Grid":
        fixed = dict(plan)
        blocks, seeds = _blocks(fixed.pop("grid", None)), fixed.pop("seeds", None)
        if "seed" in fixed:
            raise InputError("Give a sweep its seeds as seeds = 3, or as a list.")
        if not isinstance(seeds, list | tuple):
            check_whole("seeds", seeds := 1 if seeds is None else seeds)
            seeds = range(min(seeds, MOST_FITS + 1))
        for seed in seeds or [None]:
            check_whole("Each of the seeds", seed, 0)
        if (metric := fixed.pop("choose_on", None)) is not None:
            check_choice("choose_on", metric := str(metric).lower().replace("_", "-"), METRICS)
        varied = {name for block in blocks for name in block}
        known = {field.name for kind in (Options, Settings) for field in fields(kind)}
        if unknown := sorted((varied | fixed.keys()) - known):
            raise InputError(f"{listing(unknown)} are neither options nor settings of train.")
        if wrong := sorted(varied.intersection(_SAME_FOR_ALL)):
            raise InputError(f"{listing(wrong)} cannot be in the grid. Put it above [grid].")
        sizes = [math.prod(map(len, block.values())) for block in blocks]
        if not (min(sizes) and sum(sizes) * len(seeds) <= MOST_FITS):
            raise InputError(
                f"Each list of the grid needs a value, and fits are limited to {MOST_FITS:,}."
            )
        points = [dict(zip(b, each, strict=True)) for b in blocks for each in product(*b.values())]
        distinct = {text_of(point): point for point in points}
        return cls(fixed, list(distinct.values()), list(dict.fromkeys(seeds)), metric)

    @property
    def by_loss(self) -> bool:
        return self.choose_on is None or self.choose_on in LOSSES

    def options(self, point: Keywords, seed: int = 0) -> Options:
        return Options.from_keywords(self.fixed | point | {"seed": seed})
