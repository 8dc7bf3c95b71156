"""How far training has got, and the file from which it can go on."""

import json
import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scfast.engine.stopping import LOSSES, Stopping
from scfast.errors import InputError, listing
from scfast.files import replacing
from scfast.models.interface import Parameters, State, Weights
from scfast.models.settings import FORMAT_1_SETTINGS

FORMAT_VERSION = 2
LEAST_SECONDS = 10  # between checkpoints
_MOST_SHARE = 0.01  # of the time, for writing them
_KEPT = "kept_weights", "kept_statistics"
Row = dict[str, Any]


class Epoch(NamedTuple):
    """The one under way."""

    calls: int = 0
    tried: int = 0  # steps
    sums: Sequence[float] = ()  # over the steps: 1 for each that was taken, then its figures
    seconds: float = 0


class Progress(NamedTuple):
    """Never changed in place, so that it is whole at whatever moment training is interrupted."""

    state: State
    epoch: Epoch = Epoch()
    history: tuple[Row, ...] = ()
    epoch_seconds: tuple[float, ...] = ()  # apart from the history, which a seed repeats exactly
    kept: Parameters | None = None  # the best model of a stopping check


_READ_ERRORS = OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile


def read_identity(path: Path) -> dict[str, Any]:
    """Empty if the file is absent or unreadable, which `Checkpoint.load` then reports."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return _migrate_identity(json.loads(arrays["record"].tobytes()))
    except _READ_ERRORS:
        return {}


def _migrate_identity(record: Mapping[str, Any]) -> dict[str, Any]:
    identity = dict(record["identity"])
    if record["format_version"] > 1:
        return identity
    stopping = identity.get("stopping")
    if stopping and stopping["stop_on"] in LOSSES:  # it stored a default that it did not use
        identity["stopping"] = stopping | {"stop_resolutions": list(Stopping.stop_resolutions)}
    return FORMAT_1_SETTINGS | identity


class Checkpoint:
    """`identity` names all that decides the result, so that no other run takes this one up."""

    def __init__(self, path: Path, identity: Mapping[str, Any]) -> None:
        self.path, self._saved = path, None
        self._identity = json.loads(json.dumps(identity, default=lambda value: value.tolist()))
        self._due = time.monotonic() + LEAST_SECONDS

    def save_if_due(self, progress: Progress) -> None:
        if time.monotonic() >= self._due:
            self.save(progress)

    def save(self, progress: Progress) -> None:
        place: Any = len(progress.history), progress.epoch.calls
        if place == self._saved:
            return
        start = time.monotonic()
        groups = progress.state._asdict() | dict(zip(_KEPT, progress.kept or (), strict=False))
        arrays = {f"{g}/{k}": np.asarray(v) for g, each in groups.items() for k, v in each.items()}
        record = {"format_version": FORMAT_VERSION, "identity": self._identity}
        record |= {"epoch": progress.epoch._asdict(), "history": progress.history}
        text = json.dumps(
            record | {"epoch_seconds": progress.epoch_seconds, "kept": bool(progress.kept)},
            default=lambda number: number.item(),
        )
        with replacing(self.path) as scratch, scratch.open("wb") as file:
            np.savez(
                file, record=np.frombuffer(text.encode(), np.uint8), allow_pickle=False, **arrays
            )
        now, self._saved = time.monotonic(), place
        self._due = now + max(LEAST_SECONDS, (now - start) / _MOST_SHARE)

    def _read(self, like: State) -> Progress:
        groups: dict[str, Weights] = {}
        with self.path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if zipfile.ZipFile(file).testzip():
                raise ValueError("a checksum is wrong")
            record = json.loads(arrays["record"].tobytes())
            if record["format_version"] > FORMAT_VERSION:
                raise InputError(f"The checkpoint {self.path} is from a newer scfast.")
            self._check_identity(_migrate_identity(record))
            wanted = like._asdict()
            if record["kept"]:
                wanted |= dict(zip(_KEPT, like, strict=False))
            for group, names in wanted.items():
                groups[group] = {name: arrays[f"{group}/{name}"] for name in names}
        kept = (groups.pop(_KEPT[0]), groups.pop(_KEPT[1])) if _KEPT[0] in groups else None
        past = tuple(record["history"]), tuple(record["epoch_seconds"])
        return Progress(State(**groups), Epoch(**record["epoch"]), *past, kept)

    def _check_identity(self, stored: Mapping[str, Any]) -> None:
        if differing := [name for name in stored if stored[name] != self._identity.get(name)]:
            raise InputError(
                f"The checkpoint {self.path} is of a run that differs in {listing(differing)}. "
                "Give the same inputs and options, or start again (--overwrite, with no --resume)."
            )

    def load(self, like: State) -> Progress:
        """On the host."""
        try:
            return self._read(like)
        except InputError:
            raise
        except _READ_ERRORS as error:
            raise InputError(
                f"The checkpoint {self.path} is truncated or corrupt ({error}). Remove it to start "
                "again."
            ) from error
