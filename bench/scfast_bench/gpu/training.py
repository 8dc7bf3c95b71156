"""Jobs that train through `run_training`. `keywords` are those of `scfast.train`."""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from scfast import graph, metrics
from scfast.engine.callbacks import EpochEnd
from scfast.errors import TrainingError
from scfast.monitor import Monitor
from scfast.options import Options
from scfast.training import Training, run_training
from scfast_bench import profiling
from scfast_bench.gpu.clustering import compute_ari, get_true_clusters
from scfast_bench.gpu.datasets import import_array_module
from scfast_bench.peers.exclusive import acquire_machine, release_machine
from scfast_bench.results import Results, require_fused_kernels
from scfast_kernels.arrays import to_host

Keywords = dict[str, Any]
_WARM_UP_EPOCHS = 2
_TIMED_EPOCHS = 8
_SCORED_CELLS = 100_000
_PRECISION_SEEDS = range(5)


class _ExclusiveMonitor(Monitor):
    """Acquires the machine before `stage_name` starts, after `warm_up_count` runs of it."""

    def __init__(self, stage_name: str, warm_up_count: int = 0) -> None:
        super().__init__()
        self._stage_name = stage_name
        self._warm_up_count = warm_up_count

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        if name == self._stage_name and len(self.laps.get(name, ())) == self._warm_up_count:
            acquire_machine()
        with super().stage(name):
            yield


def _train_model(path: Path, keywords: Keywords, monitor: Monitor, **arguments: Any) -> Training:
    options = Options.from_keywords({"n_top_genes": None} | keywords)
    training = run_training(path, options, monitor, **arguments)
    require_fused_kernels(training.runtime.kernels)
    if training.loaded.cells.counts.in_memory is None and not options.stream:
        raise TrainingError(f"The counts of {path.name} were streamed for lack of free memory.")
    return training


def _get_validation_elbo(training: Training) -> float:
    return float(training.model.history["validation_elbo"].iloc[-1])


def measure_throughput(path: Path, keywords: Keywords) -> Iterator[Results]:
    """Wall-clock speed over whole epochs, which includes the shuffle and all other host work."""
    end_times: list[float] = []

    def record_epoch_end(event: EpochEnd) -> None:
        if event.epoch == 1:
            acquire_machine()
        if event.epoch >= _WARM_UP_EPOCHS:
            end_times.append(time.perf_counter())

    fixed = {"validation": 0, "epochs": _WARM_UP_EPOCHS + _TIMED_EPOCHS}
    training = _train_model(path, keywords | fixed, Monitor(), callbacks=[record_epoch_end])
    epoch_seconds = np.diff(end_times)
    yield {
        "cells_per_second": len(training.obs) / epoch_seconds.mean(),
        "cell_count": len(training.obs),
        "epoch_seconds": epoch_seconds.tolist(),
        "train_elbo": float(training.model.history["train_elbo"].iloc[-1]),
    }


def profile_step(path: Path, keywords: Keywords) -> Iterator[Results]:
    profiling.enable_command_buffer_profiling()
    yield profiling.profile_training(path, keywords)


def measure_quality(
    path: Path, keywords: Keywords, durations: Sequence[float]
) -> Iterator[Results]:
    """A whole schedule for each of `durations`, which are multiples of the default length."""
    xp = import_array_module(keywords["device"])
    for duration in durations:
        monitor = _ExclusiveMonitor("train")
        training = _train_model(path, keywords | {"duration": duration}, monitor)
        release_machine()
        z = xp.asarray(training.of_all("embedding")[:_SCORED_CELLS])
        truth = get_true_clusters(training.obs)[:_SCORED_CELLS]
        yield {
            f"{len(training.model.history)} epochs": {
                "train_seconds": monitor.seconds["train"],
                "validation_elbo": _get_validation_elbo(training),
                **compute_ari(graph.connectivities(*graph.knn(z)), truth),
            }
        }
        del training


def measure_stopping_check(path: Path, keywords: Keywords) -> Iterator[Results]:
    """Five epochs have four checks. The first compiles, and the median of the rest is reported."""
    monitor = _ExclusiveMonitor("check", warm_up_count=1)
    fixed = {"validation": 0.5, "stop_on": "davies-bouldin", "epochs": 5}
    fixed["stop_resolutions"] = 0.4, 0.8, 1.2  # the same work as the CPU's benchmark
    training = _train_model(path, keywords | fixed, monitor)
    check_seconds = monitor.laps["check"][1:]
    yield {
        "cell_count": int(training.obs.shape[0] * 0.5),
        "check_seconds": statistics.median(check_seconds),
        "each_check_seconds": check_seconds,
        "validation_seconds": monitor.laps["validate"][-1],
        "scores": training.model.history["check_score"].dropna().tolist(),
    }


def measure_kang_scores(path: Path, device: str) -> Iterator[Results]:
    """The default run for each seed, on one split, at the precision that the environment sets."""
    xp = import_array_module(device)
    runs: list[Results] = []
    for seed in _PRECISION_SEEDS:
        keywords = {"batch_key": "condition", "n_top_genes": 2000, "device": device, "seed": seed}
        training = _train_model(path, keywords, Monitor(), split_seed=0)
        z = xp.asarray(training.of_all("embedding"))
        cell_types, conditions = (
            training.obs[key].factorize()[0] for key in ("cell_type", "condition")
        )
        runs.append(
            {
                "validation_elbo": _get_validation_elbo(training),
                "ilisi": float(np.nanmedian(to_host(metrics.lisi(z, xp.asarray(conditions))))),
                **compute_ari(graph.connectivities(*graph.knn(z)), cell_types),
            }
        )
        means = {name: statistics.mean(run[name] for run in runs) for name in runs[0]}
        yield {"mean": means, "seeds": runs}
