"""Make the tables and show them."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import pandas as pd

from scfast.console import show_table
from scfast.errors import check_choice
from scfast_bench import scores
from scfast_bench.papers import clusters, cycling, kang, speed
from scfast_bench.papers.rows import Row
from scfast_bench.peer import Peer
from scfast_bench.protocols import Kang
from scfast_bench.results import Results, fused_runtime


def _tables(peer: Peer | None) -> dict[str, Callable[[], Iterable[Row]]]:
    return {
        "integration": kang.integration,
        "counterfactual": kang.counterfactual,
        "clusters": clusters.clusters,
        "stopping": clusters.stopping,
        "cycle": cycling.cycling,
        "schedules": lambda: chain(*(m.paper_schedule() for m in (kang, clusters, cycling))),
        "speed": partial(speed.speed, peer),
    }


def _measure(row: Row, folder: Path, part: str, seeds: int | None, device: str) -> Results:
    start, n = time.perf_counter(), min(row.seeds, seeds or row.seeds)
    runs = [row.score(folder, part, row.keywords | {"seed": i, "device": device}) for i in range(n)]
    lower, median, upper = (
        pd.DataFrame(runs).quantile([0.25, 0.5, 0.75]).to_dict("records") or [{}] * 3
    )
    print(f"{row.name}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
    figures = {"median": median, "quartiles": [lower, upper], "seeds": runs}
    return {"keywords": row.keywords, **figures, "published": row.published or {}}


def measure(
    folder: Path, only: Sequence[str], part: str, seeds: int | None, device: str, peer: Peer | None
) -> Results:
    tables = _tables(peer)
    for name in only:
        check_choice("--only", name, tables)
    check_choice("--cells", part, ("test", "validation"))
    Kang().check_folder(folder)
    scores.check_tools()
    runtime, results = fused_runtime(device), {}
    for name in only or tables:
        results[name] = {r.name: _measure(r, folder, part, seeds, device) for r in tables[name]()}
    return {"runtime": str(runtime), "cells": part, "tables": results}


def _text(row: Results, name: str) -> str:
    if (value := row["median"].get(name)) is None:
        return ""
    digits = 0 if name == "epoch" or value > 100 else 1 if value < -4 or name == "ratio" else 3
    published = f" ({row['published'][name]})" if name in row["published"] else ""
    return f"{value:,.{digits}f}{published}"


def show(results: Results) -> None:
    for table, rows in results["tables"].items():
        names = list(dict.fromkeys(name for row in rows.values() for name in row["median"]))
        texts = ([title, *(_text(row, name) for name in names)] for title, row in rows.items())
        title = f"{table}: medians on {results['cells']} cells, with published figures in brackets"
        show_table(title, ["", *names], texts)
