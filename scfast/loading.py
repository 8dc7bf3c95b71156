"""From the options of `train` to cells that are ready for the device, within the memory limit."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import anndata
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scfast import devices
from scfast.data.ahead import count_affordable_threads, run_in_background
from scfast.data.cells import Cells
from scfast.data.counts import Counts, open_as
from scfast.data.covariates import Covariates
from scfast.data.filters import usable
from scfast.data.formats.source import Reading
from scfast.data.genes import Genes
from scfast.data.labels import read_labels
from scfast.data.packed import WINDOW_VALUES, Packed
from scfast.data.preparation import Preparation, Prepared, pack_view
from scfast.data.split import check_validation
from scfast.engine.needs import Needs, window_bytes
from scfast.engine.stopping import Stopping
from scfast.errors import InputError
from scfast.memory import Budget
from scfast.metrics.selection import AGREEMENT
from scfast.model import MIN_OVERLAP
from scfast.models.conditions import roles
from scfast.models.settings import Settings
from scfast.monitor import Monitor
from scfast.options import Options

_MOST_RESIDENT = 2**31 - 1  # values; offsets on the device have 32 bits
_MOST_LABELS = 10_000
_GPU_SHARE = 0.5  # of its free memory, for counts
_BACKEND_BYTES = 1500 * 10**6  # of host memory, at most, once it has started


def _names(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else [] if names is None else list(names)


def _is_data(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, Counts | anndata.AnnData | str | os.PathLike)


class Loaded(NamedTuple):
    cells: Cells
    others: Cells | None  # a separate data set for validation
    genes: Genes
    quality: pd.DataFrame
    reading: Reading  # of the first inputs, if the data came as a store
    store: Path | None
    spare: int  # bytes that nothing else will need

    @property
    def usable(self) -> NDArray[np.bool_]:
        return np.asarray(usable(self.cells.counts.empty, self.quality))


class Loader:
    """Making one checks every name, which is instant. `load` reads every value."""

    def __init__(
        self,
        data: Any,
        options: Options,
        settings: Settings,
        stopping: Stopping | None,
        monitor: Monitor,
    ) -> None:
        o, self._monitor, self._budget = options, monitor, Budget.choose(options.max_memory)
        needs_labels = stopping is not None and stopping.stop_on in AGREEMENT
        if (needs_labels or settings.supervised) and o.labels_key is None:
            what = f"Stopping on {o.stop_on}" if needs_labels else "Supervised training"
            raise InputError(f"{what} needs cell types: give labels_key (--labels-key).")
        self._options, self.counts = o, open_as(data, o.reading)
        monitor.note(f"Data: {self.counts.summary()}")
        categorical, others = _names(o.batch_key) + _names(o.categorical), _names(o.covariates)
        self._columns = [*categorical, *others, o.labels_key]
        self.obs = obs = self.counts.obs_with(self._columns)
        self.covariates = Covariates.learn(obs, categorical, others)
        roles(settings, self.covariates.layout)  # so that a mistake in them shows now
        self._encoded = self.covariates.encode(obs)
        monitor.note(f"Covariates: {self.covariates}")
        self.labels: Any = None
        if o.labels_key is not None:
            self.labels = read_labels(obs, o.labels_key, o.unlabelled)
            monitor.note(f"Labels: {self.labels.count():,} cells have one in {o.labels_key}")
        self.n_labels = len(self.labels.cat.categories) if settings.supervised else 0
        if settings.supervised:
            if not 2 <= self.n_labels <= _MOST_LABELS:
                raise InputError(
                    f"Supervised training takes from 2 to {_MOST_LABELS:,} labels, and "
                    f"{o.labels_key!r} has {self.n_labels:,}."
                )
            numeric = np.column_stack([self._encoded.numeric, self.labels.cat.codes]).astype("f")
            self._encoded = self._encoded._replace(numeric=numeric)
        self.held = check_validation(None if _is_data(o.validation) else o.validation, obs.index)
        n_held = len(obs) * float(np.mean(self.held))
        if self._other:
            obs = self._other.obs_with(self._columns)
            self._other_encoded, n_held = self.covariates.encode(obs), len(obs)
        # Those of the cells that a stopping check scores.
        self.checked: Any = read_labels(obs, str(o.labels_key)) if needs_labels else None
        if self.checked is not None and o.unlabelled is not None:
            self.checked = self.checked.where(self.checked.isin(self.labels.cat.categories))
        training_count = len(self.obs) - (0 if self._other else int(n_held))
        n_checked = stopping.count_clustered_cells(int(n_held), training_count) if stopping else 0
        sizes = len(self.obs), sum(dict(self.covariates.layout).values()), o.batch_size, n_checked
        self._needs = Needs(settings, *sizes)
        self._preparation = Preparation(self.counts, o.choice, self._budget, monitor)
        self._background_read: Future[Prepared] | None = None

    @cached_property
    def _existing_store(self) -> Prepared | None:
        return self._preparation.find()

    @cached_property
    def gene_count(self) -> int:
        """Of the model. It is known before any count is read, unless `min_cells` lowers it."""
        choice = self._options.choice
        store = self._existing_store
        names = store.contents.genes.names if store else choice.genes
        input_count = self.counts.shape[1]
        return len(names or ()) or min(choice.n_top_genes or input_count, input_count)

    @cached_property
    def _other(self) -> Counts | None:
        data, own = self._options.validation, self.counts.reading
        if not _is_data(data):
            return None
        reading = Reading(fractional=own.fractional) if isinstance(data, Counts) else own
        return open_as(data, replace(reading, layer=None, metadata=None), own.layer)

    def _require(self, clustering: bool) -> int:
        """The bytes to leave for training."""
        n_genes = self.gene_count
        needed, n_cells = self._needs.training(n_genes), len(self.obs)
        windows = min(window_bytes(), 8 * n_cells * n_genes)
        what = f"Training on {n_cells:,} cells and {n_genes:,} genes"
        self._budget.require(needed + windows, what, "use fewer genes or a smaller --batch-size")
        if clustering:
            what = f"Clustering {n_cells:,} cells"
            self._budget.require(self._needs.clustering(), what, "leave it out with --no-cluster")
        return needed

    @property
    def _streams(self) -> bool:
        """One of several processes reads only its share of each epoch."""
        return self._options.stream or self._options.spread.size > 1

    def _fits(self, packed: Packed, reserve: int, device: str) -> bool:
        if self._streams:
            return False
        room: float = self._budget.room - reserve
        if device == "cuda":
            room = min(room, _GPU_SHARE * devices.free_gpu_memory())
        return packed.n_values <= _MOST_RESIDENT and 8 * packed.n_values <= room

    def _placed(self, found: Prepared, reserve: int, device: str) -> Prepared:
        if self._fits(found.packed, reserve, device):
            available_bytes = self._budget.room - 8 * found.packed.n_values
            thread_count = count_affordable_threads(available_bytes, 8 * WINDOW_VALUES)
            with self._monitor.stage("load cells"):
                return found._replace(packed=found.packed.loaded(thread_count))
        self._monitor.note("Streaming the counts from disk")
        return found if found.path else self._preparation.write(found)

    def has_spare_memory(self, clustering: bool) -> bool:
        """Whether the backend and training fit in the third of the budget that reading leaves."""
        needed_bytes = _BACKEND_BYTES + self._needs.training(self.gene_count) + window_bytes()
        needed_bytes += self._needs.clustering() if clustering else 0
        return 3 * needed_bytes < self._budget.room

    @contextmanager
    def read_in_background(self) -> Iterator[None]:
        """Choose genes and pack on other threads, so that the backend can start meanwhile."""
        if self._streams or self._existing_store:
            yield
            return
        with run_in_background(self._preparation.make) as self._background_read:
            yield

    def load(self, device: str, clustering: bool) -> Loaded:
        found = self._background_read.result() if self._background_read else self._existing_store
        self._background_read = None  # it would keep the scratch data in memory
        reserve = self._require(clustering)
        found = found or (self._preparation.store() if self._streams else self._preparation.make())
        packed, contents, path = self._placed(found, reserve, device)
        others = None
        if self._other:
            with self._monitor.stage("pack"):
                apart = pack_view(self._other.aligned(contents.genes, MIN_OVERLAP))
                fits = self._fits(apart, reserve + window_bytes(), device)
                others = Cells(apart.loaded() if fits else apart.spilled(), self._other_encoded)
        first = (
            Reading(**contents.recipe["reading"])
            if path in self.counts.files
            else self.counts.reading
        )
        spare = self._budget.room - reserve - window_bytes()
        cells = Cells(packed, self._encoded)
        return Loaded(cells, others, contents.genes, contents.quality, first, path, spare)
