"""A row of a table: what to train, how often, and how to score it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scfast_bench.protocols import Scores

Keywords = dict[str, Any]


class Row(NamedTuple):
    name: str
    score: Callable[[Path, str, Keywords], Scores]  # of the data's folder, and test or validation
    keywords: Keywords
    seeds: int = 1
    published: Mapping[str, float] | None = None


def label(keywords: Keywords) -> str:
    """The preset, and what is set beside it."""
    rest = (f"{name}={value}" for name, value in keywords.items() if name != "model")
    return " ".join([keywords.get("model", "scfast"), *rest])
