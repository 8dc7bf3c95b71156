"""One whole stopping check in a real training run, beside the same with scanpy and scikit-learn."""

import statistics
from pathlib import Path

import numpy as np
from scipy import sparse

from scfast.console import show_table
from scfast.monitor import Monitor
from scfast.options import Options
from scfast.training import run_training
from scfast_bench.peers import graph_tools
from scfast_bench.results import Results, fused_runtime
from scfast_bench.timing import best_of

_METRIC, _WARM_UP_CELLS = "davies-bouldin", 10_000
_RESOLUTIONS = 0.4, 0.8, 1.2  # numbers, since scanpy has no automatic clusters


def measure(path: Path, device: str, with_peer: bool) -> Results:
    runtime, monitor = fused_runtime(device), Monitor()
    options = Options(
        batch_key="batch",
        validation=0.2,
        stop_on=_METRIC,
        stop_resolutions=_RESOLUTIONS,
        device=device,
    )
    training = run_training(path, options, monitor)
    history, laps = training.model.history, monitor.laps
    results = {
        "runtime": str(runtime),
        "n_train": training.train.places.size,
        "n_validation": training.validator.part.places.size,
        "score": float(history.loc[history["kept"], "check_score"].iloc[0]),
        "seconds": {
            "epoch": statistics.median(training.epoch_seconds),
            "check": statistics.median(laps["check"]),
            "annealing, longest": max(laps["anneal"]),
            "annealing, mean": statistics.mean(laps["anneal"]),
        },
    }
    if with_peer:
        held, few = training.validator.part, slice(_WARM_UP_CELLS)
        z, codes = (
            training.of_all("embedding")[held.rows],
            held.feed.cells.covariates.codes[held.rows, 0],
        )
        counts = sparse.vstack(list(held.packed.chunks(held.places)))
        expression = graph_tools.dense_expression(counts, codes)
        resolutions = np.array(_RESOLUTIONS)
        graph_tools.scanpy_check(z[few], expression[few], resolutions[:1])
        seconds, score = best_of(graph_tools.scanpy_check, z, expression, resolutions)
        results |= {"peer_seconds": seconds, "peer_score": score}
    return results


def show(results: Results) -> None:
    seconds = dict(results["seconds"])
    if "peer_seconds" in results:
        seconds["scanpy and scikit-learn, with no embedding"] = results["peer_seconds"]
    rows = ([name, f"{s:,.2f}", f"{s / seconds['check']:.2f}"] for name, s in seconds.items())
    title = f"A check of {results['n_validation']:,} cells, training on {results['n_train']:,}"
    show_table(title, ["", "seconds", "checks"], rows)
