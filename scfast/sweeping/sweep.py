"""Prepare the data once, make the fits that are not yet made, and write the tables."""

import hashlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scfast.console import make_monitor
from scfast.data.counts import Counts, open_counts
from scfast.data.formats.store import is_store
from scfast.engine.stopping import LOWER_IS_BETTER, Stopping, read_metric
from scfast.errors import InputError, TrainingError
from scfast.files import PathLike, check_output, replacing, write_csv, write_json
from scfast.loading import Loader
from scfast.metrics.selection import AGREEMENT
from scfast.models.settings import FORMAT_1_SETTINGS
from scfast.monitor import Monitor
from scfast.options import Options, planned
from scfast.packing import run_packing
from scfast.sweeping.fits import (
    FORMAT_VERSION,
    Fit,
    Outcome,
    already_read,
    failure,
    inputs_of,
    on_cluster,
)
from scfast.sweeping.grid import Grid, Keywords, text_of

_MARK, _FOLDERS, _FILES = "sweep.json", ("fits", "stores"), ("table.csv", "fits.csv", "best.toml")
_QUARTILES = {"": 0.5, "_q1": 0.25, "_q3": 0.75}


def _digest(value: Any) -> str:
    return hashlib.sha256(text_of(value).encode()).hexdigest()[:16]


def _cell(value: Any) -> Any:
    """Other text is quoted, so that no spreadsheet takes it for a formula."""
    plain = isinstance(value, int | float) or (isinstance(value, str) and re.match(r"\w", value))
    return value if plain else text_of(value)


def _read_format_version(directory: Path) -> int:
    try:
        return int(json.loads((directory / _MARK).read_text("utf-8"))["format_version"])
    except (OSError, KeyError, TypeError, ValueError):
        return FORMAT_VERSION


def _claim(folder: Path, inputs: list[Path], resume: bool, overwrite: bool) -> None:
    ours = (folder / _MARK).exists()
    if ours and not (resume or overwrite):
        raise InputError(
            f"{folder} holds a sweep. Go on with --resume, or replace it with --overwrite."
        )
    for name in (*_FOLDERS, *_FILES):
        if not ours and (folder / name).exists():
            raise InputError(
                f"{folder / name} exists, and is not part of a sweep. Choose another folder."
            )
        if any(path.resolve().is_relative_to((folder / name).resolve()) for path in inputs):
            raise InputError(f"An input is in {folder / name}, which is the sweep's own.")
    check_output(folder / _MARK, overwrite=True)


@dataclass(frozen=True)
class Sweep:
    inputs: list[Path]
    grid: Grid
    folder: Path
    monitor: Monitor
    _opened: dict[str, Counts] = field(default_factory=dict)

    def _checked(self, point: Keywords) -> tuple[str, str]:
        """The metric, and what must be the same for its values to be compared."""
        options, s = planned(self.grid.options(point))
        stopping = Stopping.read(options, s)
        metric = read_metric("choose_on", self.grid.choose_on or s.headline, s)
        if metric in AGREEMENT and options.labels_key is None:
            raise InputError(f"Choosing on {metric} needs cell types: give labels_key.")
        if not isinstance(options.validation, float) or not 0 < options.validation < 1:
            raise InputError("A sweep's validation must be a share above 0, such as 0.1.")
        Loader(self._open(options), already_read(options), s, stopping, Monitor())  # checks names
        if metric in AGREEMENT:
            return metric, text_of(options.labels_key)
        values = (s.input, s.regress_out) if s.likelihood == "normal" else "counts"
        centring = options.batch_key, options.categorical, options.covariates
        return metric, text_of([self._store(options), values if self.grid.by_loss else centring])

    def _open(self, options: Options) -> Counts:
        if (key := text_of(reading := asdict(options.reading))) not in self._opened:
            self._opened[key] = open_counts(self.inputs, **reading)
        return self._opened[key]

    def _store(self, options: Options) -> Path:
        # A store that was packed from memory has no source whose change would show.
        packed = [
            path.stat().st_mtime_ns for path in self.inputs if path.is_file() and is_store(path)
        ]
        recipe = self.inputs, packed, asdict(options.reading), asdict(options.choice)
        return self.folder / "stores" / f"{_digest(recipe)}.h5"

    def _fit(self, point: Keywords, seed: int, implied_settings: Keywords) -> Fit:
        options = self.grid.options(point, seed)
        store, metric = self._store(options), None if self.grid.by_loss else self.grid.choose_on
        name = _digest([store.name, options.recipe, metric])
        options = replace(options, settings={**implied_settings, **options.settings})
        return Fit(self.folder / "fits" / name, store, options, metric)

    def _plan(self) -> tuple[str, dict[int, Outcome]]:
        """The metric, and the points that cannot be trained."""
        kinds, refused = set(), {}
        for i, point in enumerate(self.grid.points):
            try:
                kinds.add(self._checked(point))
            except InputError as error:
                refused[i] = failure(error)
                if len(refused) == len(self.grid.points):
                    raise
        for i, outcome in refused.items():
            warnings.warn(
                f"Skipping {text_of(self.grid.points[i])}. {outcome['error']}", stacklevel=1
            )
        if len(kinds) > 1:
            raise InputError(
                "These settings' scores cannot be compared, as their genes, cells, values or kinds "
                "of loss differ. Set choose_on to ari or ami, with one labels_key."
            )
        return kinds.pop()[0], refused

    def _make(self, fits: list[Fit], scheduler: str | None) -> dict[Path, Outcome]:
        outcomes: dict[Path, Outcome] = {}
        for store, options in {fit.store: fit.options for fit in fits}.items():
            own = [fit for fit in fits if fit.store == store]
            try:
                if not store.exists():
                    run_packing(self.inputs, store, options, False, self.monitor)
            except InputError as error:
                outcomes |= {fit.folder: failure(error) for fit in own}
                if all("error" in outcomes.get(fit.folder, ()) for fit in fits):
                    raise
                warnings.warn(f"Skipping the fits of one store. {error}", stacklevel=1)
                continue
            inputs = inputs_of(open_counts(store))  # it refuses one whose inputs have changed
            outcomes |= {fit.folder: found for fit in own if (found := fit.stored(inputs))}
        left = list({fit.folder: fit for fit in fits if fit.folder not in outcomes}.values())
        self.monitor.note(f"Fits: {len(left):,} to make, {len(outcomes):,} made earlier")
        ended = on_cluster(left, scheduler) if scheduler else ((fit, fit()) for fit in left)
        for done, (fit, outcome) in enumerate(ended, 1):
            outcomes[fit.folder] = outcome
            if "error" in outcome:
                warnings.warn(f"The fit {fit.folder.name} failed. {outcome['error']}", stacklevel=1)
            else:
                self.monitor.note(
                    f"Fit {done:,} of {len(left):,}: {outcome['scores']['seconds']:,.1f} s"
                )
        return outcomes

    def _table(self, fits: pd.DataFrame, names: list[str], metric: str) -> pd.DataFrame:
        """Best first. A setting with a failed seed ranks below all that have none."""
        points = [{name: _cell(x) for name, x in point.items()} for point in self.grid.points]
        table, groups = pd.DataFrame(points, dtype=object), fits.groupby("point")
        table["fits"], table["failed"] = len(self.grid.seeds), groups["error"].count()
        for name in dict.fromkeys([metric, *names]):
            for ending, share in _QUARTILES.items():
                table[name + ending] = groups[name].quantile(share)
        ranks = table[metric] * (1 if metric in LOWER_IS_BETTER else -1)
        return table.iloc[np.lexsort((ranks, table["failed"] > 0, ranks.isna()))].rename_axis(
            "point"
        )

    def run(self, scheduler: str | None, resume: bool, overwrite: bool) -> pd.DataFrame:
        folder, grid, (metric, refused) = self.folder, self.grid, self._plan()
        _claim(folder, self.inputs, resume, overwrite)
        self._opened.clear()
        for name in () if resume else _FOLDERS:
            shutil.rmtree(folder / name, ignore_errors=True)
        for name in _FILES:
            (folder / name).unlink(missing_ok=True)
        # A resumed sweep keeps its format's defaults, so that its fits can be compared.
        format_version = _read_format_version(folder) if resume else FORMAT_VERSION
        implied_settings = FORMAT_1_SETTINGS if format_version == 1 else {}
        write_json(folder / _MARK, {"format_version": format_version, "choose_on": metric})
        pairs = [(i, seed) for i in range(len(grid.points)) for seed in grid.seeds]
        fits = {
            (i, seed): self._fit(grid.points[i], seed, implied_settings)
            for i, seed in pairs
            if i not in refused
        }
        outcomes, rows, names = self._make(list(fits.values()), scheduler), [], {metric: None}
        for i, seed in pairs:
            outcome = refused.get(i) or outcomes[fits[i, seed].folder]
            scores, error = outcome.get("scores", {}), outcome.get("error")
            place = None if error else f"fits/{fits[i, seed].folder.name}"
            rows.append(
                {"point": i, "seed": seed, "folder": place, "error": error, metric: None} | scores
            )
            names |= dict.fromkeys(scores)
        each = pd.DataFrame(rows).astype(dict.fromkeys(names, float))
        table = self._table(each, list(names), metric)
        for name, frame in {"table.csv": table, "fits.csv": each.set_index("point")}.items():
            write_csv(folder / name, frame, index=True)
        if table[metric].isna().all():
            raise TrainingError(f"No fit has a score for {metric}. See {folder / 'fits.csv'}.")
        best = implied_settings | grid.fixed | grid.points[table.index[0]]
        with replacing(folder / "best.toml") as scratch:
            lines = (f"{name} = {text_of(x)}\n" for name, x in best.items() if x is not None)
            scratch.write_text("".join(lines), "utf-8")
        table.attrs = {"choose_on": metric, "best": best}
        return table


def sweep(
    data: Any,
    plan: Mapping[str, Any],
    folder: PathLike,
    *,
    scheduler: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """Train every setting of a grid with every seed, and return their table, best first.

    Parameters
    ----------
    data
        A path, or a list of them.
    plan
        Keywords of `train` for every fit, with "grid" (a dict of lists, or a list of such dicts),
        "seeds" (a number or a list) and "choose_on" (as `stop_on`; by default the model's loss).
    scheduler
        The address of a Dask scheduler. By default the fits run here, one at a time.
    resume
        Keep the fits that the folder has, and make the rest.
    """
    paths = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("A sweep reads files. Write the data with scfast.pack(data, path) first.")
    inputs = [Path(path).expanduser().absolute() for path in paths]
    with closing(make_monitor(progress)) as monitor:
        work = Sweep(inputs, Grid.read(plan), Path(folder).expanduser().absolute(), monitor)
        return work.run(scheduler, resume, overwrite)
