"""From inputs to packed counts: reuse a store, or make the two passes and perhaps write one."""

import fcntl
import hashlib
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from scfast.data.ahead import count_affordable_threads
from scfast.data.counts import Counts, View
from scfast.data.covariates import batch_codes
from scfast.data.disk import Scratch, store_folder
from scfast.data.formats import store
from scfast.data.packed import Packed, pack
from scfast.data.survey import Choice, survey
from scfast.data.variable_genes import MOST_GROUPS
from scfast.errors import InputError
from scfast.files import writing
from scfast.memory import Budget, size_text
from scfast.monitor import Monitor

_BUFFERS = 450 * 10**6  # bytes, for the chunks under way and the sorter
_BYTES_PER_THREAD = 150 * 10**6  # of each further thread: its chunks and its outliers
_PER_CELL, _PER_MOMENT, _LEAST_PER_VALUE = 50, 24, 3
_MOST_KEPT = 1 << 29  # of an input, to save reading it twice


class Prepared(NamedTuple):
    packed: Packed
    contents: store.Contents
    path: Path | None = None  # of its store


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    with writing(path):
        lock = path.with_suffix(".lock").open("a")
    with lock:
        with suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def pack_view(view: View) -> Packed:
    return pack(view.chunks(), view.shape, Scratch())


@dataclass(frozen=True)
class Preparation:
    counts: Counts
    choice: Choice
    budget: Budget
    monitor: Monitor

    @cached_property
    def _recipe(self) -> dict[str, Any]:
        """All that decides a store, but for what its inputs hold."""
        layer = self.counts.reading.layer
        reading = replace(self.counts.reading, metadata=None, layer=None if layer == "X" else layer)
        files = json.dumps([os.path.realpath(file) for file in self.counts.files])
        recipe = {
            "inputs": [
                os.path.realpath(s.name) if s.files else s.name for s in self.counts.sources
            ],
            "files": hashlib.sha256(files.encode()).hexdigest(),
            "reading": asdict(reading),
            "choice": asdict(self.choice),
        }
        return dict(json.loads(json.dumps(recipe, default=lambda number: number.item())))

    @cached_property
    def _automatic(self) -> Path:
        """A store of changed inputs has the same name, so the new one replaces it."""
        digest = hashlib.sha256(json.dumps(self._recipe).encode()).hexdigest()
        return store_folder(make=False) / f"{digest[:24]}.h5"

    def _given(self) -> Prepared | None:
        source, *others = self.counts.sources
        if others or not isinstance(source, store.StoreSource):
            for each in self.counts.sources:
                if isinstance(each, store.StoreSource) and each.contents.quality.size:
                    raise InputError(
                        f"{each.name} was packed with filters, which hold only for it alone. Pack "
                        "the original inputs together."
                    )
            return None
        own, asked = source.contents.recipe["choice"], self._recipe["choice"]
        unset = asdict(Choice())
        if clash := [k for k in own if k != "batch_key" and asked[k] not in (own[k], unset[k])]:
            raise InputError(
                f"{source.name} was packed with other {' and '.join(clash)}. Leave them out, or "
                "pack the inputs again."
            )
        tables = {name: stamp for name, stamp in self.counts.stamps.items() if name != source.name}
        contents = replace(source.contents, stamps=source.contents.stamps | tables)
        return Prepared(source.packed, contents, Path(source.name))

    def _stored(self) -> Prepared | None:
        if not (self.counts.on_disk and os.path.exists(self._automatic)):
            return None
        try:
            packed, contents = store.read_store(self._automatic)
        except InputError as error:
            warnings.warn(f"{error} Packing now.", stacklevel=1)
            return None
        fresh = contents.stamps == self.counts.stamps
        return Prepared(packed, contents, self._automatic) if fresh else None

    def find(self) -> Prepared | None:
        with self.monitor.stage("open"):
            found = self._given() or self._stored()
        if found:
            self.monitor.note(f"Store: {found.path}, packed earlier")
        return found

    def make(self) -> Prepared:
        """What does not fit in memory waits in scratch space."""
        counts, key, batches = self.counts, self.choice.batch_key, None
        if key is not None:
            batches = batch_codes(counts.obs_with([key]), key)
        n_groups = 1 if batches is None else min(int(batches.max()) + 1, MOST_GROUPS)
        moment_bytes = _PER_MOMENT * n_groups * counts.shape[1]
        needed = _BUFFERS + _PER_CELL * counts.shape[0] + moment_bytes
        self.budget.require(needed, "Reading the counts")
        spare = (self.budget.room - needed) // 3
        thread_count = count_affordable_threads(spare, _BYTES_PER_THREAD + moment_bytes)
        with self.monitor.stage("choose genes"):
            found = survey(counts, self.choice, batches, min(spare, _MOST_KEPT), thread_count)
        if (least := _LEAST_PER_VALUE * found.n_values) > self.budget.room:
            store.check_space(self._automatic, 2 * least)
        with self.monitor.stage("pack"):
            scratch = Scratch(None if least > spare else min(spare, _MOST_KEPT))
            shape = counts.shape[0], len(found.genes.names)
            packed = pack(found.chunks, shape, scratch, thread_count)
        contents = store.Contents(found.genes, found.quality, self._recipe, counts.stamps)
        return Prepared(packed, contents)

    def write(self, prepared: Prepared, path: Path | None = None) -> Prepared:
        """With no `path`, it goes where later runs look, and holds nothing but counts."""
        with self.monitor.stage("write store"):
            if path:
                store.write_store(path, prepared.packed, prepared.contents, self.counts.obs)
                return self._written(path)
            if not self.counts.on_disk:  # nothing could tell a later run that it is unchanged
                return prepared._replace(packed=prepared.packed.spilled())
        return self.store(prepared)

    def store(self, prepared: Prepared | None = None) -> Prepared:
        """Where later runs look. Of those that start together, one makes it and the rest wait."""
        if not self.counts.on_disk:
            return prepared or self.make()
        store_folder()
        with _alone(self._automatic):
            with warnings.catch_warnings(action="ignore"):
                if meanwhile := self._stored():
                    return meanwhile
            prepared = prepared or self.make()
            with self.monitor.stage("write store"):
                store.write_store(self._automatic, prepared.packed, prepared.contents)
                return self._written(self._automatic)

    def _written(self, path: Path) -> Prepared:
        self.monitor.note(f"Store: {path}, {size_text(path.stat().st_size)}")
        return Prepared(*store.read_store(path), path)
