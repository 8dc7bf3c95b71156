"""Where a training starts: afresh, or from a checkpoint of the same data and settings."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from isal.isal_zlib import crc32

from scfast.engine.checkpoint import Checkpoint, Progress, read_identity
from scfast.engine.schedule import Schedule
from scfast.engine.stopping import LOSSES, Stopping
from scfast.engine.team import Team
from scfast.errors import InputError, listing
from scfast.loading import Loaded, Loader
from scfast.models.settings import FORMAT_1_SETTINGS
from scfast.options import Options
from scfast_kernels.jit import Array

if TYPE_CHECKING:
    from scfast.engine.feed import Part

Identity = dict[str, Any]


def data_identity(loader: Loader, loaded: Loaded, parts: list["Part"]) -> Identity:
    """Of the data as training sees it, so that it may move or change format."""

    def digest(*arrays: Array) -> list[int]:
        return [crc32(np.ascontiguousarray(array).ravel()) for array in arrays]

    sets = [part.feed.cells for part in parts]
    labels = [] if loader.checked is None else [pd.factorize(loader.checked)[0]]
    return {
        "counts": [cells.counts.digest for cells in sets],
        "genes": loaded.genes.names,
        "covariates": [asdict(loader.covariates), *(digest(*cells.covariates) for cells in sets)],
        "training and validation cells": digest(*(part.rows for part in parts)),
        "labels": digest(*labels),
    }


def plan_identity(schedule: Schedule, stopping: Stopping | None, seed: int) -> Identity:
    identity = asdict(schedule)
    identity |= identity.pop("settings")
    return identity | {"seed": seed, "stopping": stopping and asdict(stopping)}


def inherit_changed_defaults(options: Options, checkpoint: Path) -> Options:
    """Where a default differs between releases and is not given, take the checkpoint's value."""
    identity = read_identity(checkpoint)
    stored_settings = {name: identity[name] for name in FORMAT_1_SETTINGS if name in identity}
    options = replace(options, settings={**stored_settings, **options.settings})
    stopping = identity.get("stopping")
    checks_clusters = options.stop_on and str(options.stop_on).lower() not in LOSSES
    if stopping and checks_clusters and options.stop_resolutions is None:
        return replace(options, stop_resolutions=stopping["stop_resolutions"])
    return options


def taken_up(
    path: Path | None, resume: bool, identity: Identity, start: Progress, team: Team
) -> tuple[Progress, Checkpoint | None]:
    """Where training starts, which all processes must agree on, and where the lead saves it."""
    saver = None
    if path:
        saver = Checkpoint(path, identity)
        if resume and path.exists():
            start = saver.load(start.state)
        elif team.leads:
            path.unlink(missing_ok=True)
    own = identity | {"checkpoint": (len(start.history), start.epoch.calls)}
    sums = (crc32(json.dumps(x, default=lambda a: a.tolist()).encode()) for x in own.values())
    each = np.array(team.gather(list(sums)))
    if differing := [name for name, column in zip(own, each.T, strict=True) if np.ptp(column)]:
        raise InputError(
            f"The processes differ in {listing(differing)}. Give each the same inputs and options, "
            "and a run folder that all can read."
        )
    return start, saver if team.leads else None
