"""The main figures of `scfast bench gpu`, derived from whichever jobs have results."""

from collections.abc import Iterator
from typing import Any

from scfast_bench.results import Results

Figures = Iterator[tuple[str, Any]]


def _select_results(records: Results, prefix: str) -> Results:
    """Map the rest of each job's name, after `prefix`, to its results."""
    return {
        name.removeprefix(prefix): record["results"]
        for name, record in records.items()
        if name.startswith(prefix) and record.get("results")
    }


def _iter_throughput(records: Results, part: str) -> Figures:
    for size, results in _select_results(records, f"{part}/scfast/").items():
        label = f"{part}, batch {size}"
        speed = results["cells_per_second"]
        yield f"{label}: cells a second", speed
        for baseline in ("pytorch", "scvi-tools"):
            setups = _select_results(records, f"{part}/{baseline}/")
            speeds = [x["cells_per_second"] for n, x in setups.items() if n.split("/")[0] == size]
            if speeds:
                yield f"{label}: {baseline}, cells a second", max(speeds)
                yield f"{label}: speed-up over {baseline}", speed / max(speeds)


def _iter_figures(records: Results) -> Figures:
    for part in ("train", "wide", "genes"):
        yield from _iter_throughput(records, part)
    for size, profile in _select_results(records, "profile/").items():
        names = "step_microseconds", "idle_microseconds", "launch_count"
        yield f"profile, batch {size}", {name: profile[name] for name in names}
    for label, results in records.get("kernel", {}).get("results", {}).items():
        if isinstance(results, dict):
            yield f"kernel, {label}", {k: v for k, v in results.items() if k.endswith("share")}
    if len(stream := _select_results(records, "stream/")) == 2:
        speeds = {name: results["cells_per_second"] for name, results in stream.items()}
        yield "stream: share of the resident speed", speeds["streamed"] / speeds["resident"]
    for kind, results in _select_results(records, "graph/").items():
        yield f"graph, {kind}: seconds", results["seconds"]
        yield f"graph, {kind}: labels repeat", results.get("labels_repeat")
    for results in _select_results(records, "check").values():
        yield "check: seconds", results["check_seconds"]
    for name, results in _select_results(records, "precision/").items():
        yield f"precision, {name}", results["mean"]
    for name, results in _select_results(records, "atlas/").items():
        for cache in sorted(results.keys() & {"cold", "warm"}):
            yield f"atlas, {cache}: seconds", results[cache]["seconds"]
        yield f"atlas, {name}", {key: results[key] for key in ("ari", "best_ari") if key in results}


def summarise_records(records: Results) -> Results:
    return dict(_iter_figures(records))
