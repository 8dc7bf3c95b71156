"""One fit of a sweep, in this process or on a worker: train it, score it, and save both."""

import hashlib
import json
import math
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from scfast.data.counts import Counts
from scfast.data.covariates import column
from scfast.data.formats.store import StoreSource
from scfast.engine.stopping import LOSSES, Stopping
from scfast.errors import InputError
from scfast.files import write_json
from scfast.graph.communities import AUTO_RESOLUTION
from scfast.metrics import lisi
from scfast.metrics.selection import AGREEMENT, ONE_CLUSTER
from scfast.metrics.selection import METRICS as CLUSTER_METRICS
from scfast.monitor import Monitor
from scfast.options import Options
from scfast.run_files import CHECKPOINT
from scfast.training import Training, run_training

FORMAT_VERSION = 2
SCORES = "scores.json"
Outcome = dict[str, Any]  # "scores", or an "error"
_ALONE = threading.Lock()  # a fit takes every core, however many threads its worker has
_LEAST_FOR_LISI = 91  # cells: three times the perplexity, and itself


def already_read(options: Options) -> Options:
    """For data to which the options for reading have been applied."""
    done: Any = dict.fromkeys(["metadata", "genome", "orientation", "cell_names", "gene_names"])
    return replace(options, **done)


def inputs_of(store: Counts) -> str:
    """A digest of the state of the files that it was packed from."""
    (source,) = store.sources
    assert isinstance(source, StoreSource)
    return hashlib.sha256(json.dumps(source.contents.stamps).encode()).hexdigest()[:16]


def _scores(training: Training, o: Options, metric: str | None) -> dict[str, float]:
    validator, model = training.validator, training.model
    if not validator.part.places.size:
        raise InputError("A sweep chooses on validation cells, and there are none.")
    parameters = model.inference("losses").parameters
    scores = validator.losses(parameters)
    labels = training.labels
    for name in dict.fromkeys([metric, None if labels is None else "ari"]):
        if name and name not in LOSSES:
            own = training.stopping if o.stop_on == name else None
            try:
                validator.prepare(own or Stopping(name), labels, 0, training.loaded.spare)
            except InputError:  # too few cells or labels, which matters only if this decides
                if name == metric:
                    raise
                continue
            best = validator.clusters(parameters)
            scores[name] = float(best.score) if best else math.nan
            if best and name in AGREEMENT and best.score.reason == ONE_CLUSTER:
                scores[name] = 0.0  # its true value; the median over seeds would skip a NaN
    batches, rows = column(training.obs, o.batch_key) if o.batch_key else None, validator.part.rows
    columns = {"ilisi": batches, "clisi": labels}
    own_rows = {name: x.iloc[rows] for name, x in columns.items() if x is not None}
    if enough := {name: x for name, x in own_rows.items() if x.count() >= _LEAST_FOR_LISI}:
        z = validator.embedding(parameters)
        scores |= {name: float(validator.xp.nanmedian(lisi(z, x))) for name, x in enough.items()}
    return scores


@dataclass(frozen=True)
class Fit:
    folder: Path
    store: Path
    options: Options
    metric: str | None

    def stored(self, inputs: str) -> Outcome | None:
        """One that cannot be read, or is of other `inputs`, is none: it can be made again."""
        try:
            outcome = dict(json.loads((self.folder / SCORES).read_text("utf-8")))
        except (OSError, TypeError, ValueError):
            return None
        if outcome.get("format_version", 0) > FORMAT_VERSION:
            raise InputError(f"{self.folder} is from a newer scfast.")
        # Release 0.1.0 scored other clusters, so its cluster scores cannot be ranked with these.
        has_cluster_scores = any(name in outcome.get("scores", ()) for name in CLUSTER_METRICS)
        if has_cluster_scores and outcome.get("default_resolution") != AUTO_RESOLUTION:
            return None
        return outcome if outcome.get("inputs") == inputs else None

    def _train(self) -> Outcome:
        start, checkpoint = time.perf_counter(), self.folder / CHECKPOINT
        options = already_read(self.options)
        training = run_training(self.store, options, Monitor(), checkpoint, split_seed=0)
        scores = _scores(training, options, self.metric) | {"seconds": time.perf_counter() - start}
        training.model.save(self.folder / "model", overwrite=True)
        finite = {name: x if math.isfinite(x) else None for name, x in scores.items()}
        outcome = {"format_version": FORMAT_VERSION, "scores": finite}
        outcome["inputs"] = inputs_of(training.counts)
        outcome["default_resolution"] = AUTO_RESOLUTION
        write_json(self.folder / SCORES, outcome)
        checkpoint.unlink()
        return outcome

    def __call__(self) -> Outcome:
        try:
            with _ALONE:
                return self._train()
        except Exception as error:  # whatever ends one fit must not end the rest
            return failure(error)


def failure(error: BaseException) -> Outcome:
    return {"error": f"{type(error).__name__}: {error}"}


def on_cluster(fits: Iterable[Fit], scheduler: str) -> Iterator[tuple[Fit, Outcome]]:
    """As they end. The workers need scfast, and the sweep's folder at the same path."""
    try:
        import distributed
    except ImportError as error:
        raise InputError(
            '--scheduler needs Dask. In the checkout, run: pip install ".[dask]"'
        ) from error
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {scheduler}: {error}") from error
    with client:
        futures = {client.submit(fit, key=f"scfast-{fit.folder}-{client.id}"): fit for fit in fits}
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except Exception as error:  # such as a worker that died
                outcome = failure(error)
            yield futures[future], outcome
