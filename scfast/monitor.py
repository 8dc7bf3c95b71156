"""What a run tells whoever is watching: stages and their times, notes, and progress."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import nvtx


class Monitor:
    """Keeps the time of each stage, and shows nothing."""

    def __init__(self) -> None:
        self.laps: dict[str, list[float]] = {}

    @property
    def seconds(self) -> dict[str, float]:
        return {name: sum(laps) for name, laps in self.laps.items()}

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a stage, inside an NVTX range of the same name. Stages of one thread do not nest."""
        start = time.perf_counter()
        with nvtx.annotate(name, domain="scfast"):
            yield
        self.laps.setdefault(name, []).append(time.perf_counter() - start)

    def note(self, text: str) -> None:
        """Something that the user would want to know."""

    def advance(self, steps: int, total: int, cells_per_second: float, loss: float) -> None:
        """Training has made `steps` steps of its `total`."""

    def close(self) -> None:
        """The work has ended, well or badly."""
