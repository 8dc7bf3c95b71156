"""`scfast bench quality`: scores and whole time with defaults, beside stored runs of the peer."""

import json
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from scfast.console import show_table
from scfast.errors import check_choice, check_whole
from scfast_bench import confinement, scores
from scfast_bench.commands import run_command
from scfast_bench.default_clusters import score_default_clusters
from scfast_bench.integration_check import score_integration_check
from scfast_bench.peer import Peer
from scfast_bench.protocols import EVALUATIONS, Defaults, Kang
from scfast_bench.results import Results, fused_runtime, hardware

STORED = Path(__file__).parent / "peers" / "scvi_defaults.json"
TIME = "time"
CLUSTERS = "clusters"
CONFINED = "confined"
CHECK = "check"


def peer_record(name: str, folder: Path, result: Results, device: str) -> Results:
    """What is stored of one of the peer's long runs."""
    record = {key: result[key] for key in ("versions", "epochs")}
    record |= {"hardware": hardware(), "device": device, "seed": 0}
    if name == TIME:
        return record | {"split": "the whole file", "scores": {"seconds": result["seconds"]}}
    evaluation = EVALUATIONS[name]
    return record | {"split": evaluation.split, "scores": evaluation.score_peer(folder, result)}


def _whole_command(folder: Path, keywords: dict[str, Any], cold: bool = False) -> float:
    """Seconds from start to exit. A cold run has an empty kernel cache, as after installing."""
    with TemporaryDirectory() as scratch:
        command = ["train", folder / Kang.file, "--batch-key", "condition", "-o", f"{scratch}/run"]
        command += [f"--set={name}={value}" for name, value in keywords.items()]
        return run_command(*command, **{"SCFAST_CACHE": f"{scratch}/cache"} if cold else {})


def measure(
    folder: Path,
    only: list[str] | None,
    part: str,
    seeds: int,
    keywords: dict[str, Any],
    peer: Peer | None,
) -> Results:
    names = [*EVALUATIONS, TIME, CLUSTERS, CONFINED, CHECK]
    for name in only or ():
        check_choice("--only", name, names)
    check_choice("--cells", part, ("test", "validation"))
    Kang().check_folder(folder)
    check_whole("seeds", seeds)
    scores.check_tools()
    runtime = fused_runtime(keywords["device"])
    stored = json.loads(STORED.read_text())
    results: Results = {}
    for name in only or names:
        print(name, file=sys.stderr)
        if name == CLUSTERS:
            results[name] = {"scfast": score_default_clusters(folder, part, seeds, keywords)}
            continue
        if name == CHECK:
            results[name] = {"scfast": score_integration_check(folder, part)}
            continue
        if name == CONFINED:
            cases = confinement.measure_confinement(folder, part, seeds, keywords, peer)
            summary = confinement.summarize_cases(list(cases.values()))
            results[name] = {"scfast": summary, "cases": cases}
            continue
        seeded = [keywords | {"seed": seed} for seed in range(seeds)]
        if name == TIME:
            runs = [{"seconds": _whole_command(folder, each)} for each in seeded]
        else:
            runs = [EVALUATIONS[name].ours(folder, part, each) for each in seeded]
        medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        if name == TIME:
            medians["seconds, first run"] = _whole_command(folder, seeded[0], cold=True)
        if peer:
            evaluation = EVALUATIONS.get(name, Defaults(Kang.file, "condition"))
            result = evaluation.run_peer(folder, peer, runtime.device)
            stored[name] = peer_record(name, folder, result, runtime.device)
        results[name] = {"scfast": medians, "seeds": runs, "scvi-tools": stored[name]}
        if name != TIME:
            results[name]["Harmony"] = EVALUATIONS[name].score_harmony(folder, part)
    return {"runtime": str(runtime), "cells": part, "settings": keywords, "data": results}


def show(results: Results) -> None:
    rows = []
    for name, result in results["data"].items():
        has_baseline = "scvi-tools" in result and results["cells"] == "test"
        theirs = result["scvi-tools"]["scores"] if has_baseline else {}
        for key, value in result["scfast"].items():
            baselines = result.get("Harmony", {}), theirs
            others = [f"{baseline[key]:,.3f}" if key in baseline else "" for baseline in baselines]
            rows.append([f"{name}: {key}", f"{value:,.3f}", *others])
    title = f"Medians over seeds, on {results['cells']} cells; {results['runtime']}"
    header = ["", "scfast", *confinement.BASELINES]
    show_table(title, header, rows)
    if CONFINED in results["data"]:
        rows = confinement.format_cases(results["data"][CONFINED]["cases"])
        show_table("Purity of the confined type, and iLISI", header, rows)
    timed = results["data"].get(TIME, {}).get("scvi-tools")
    if timed and timed["hardware"] != results["hardware"]:
        print(f"scvi-tools was timed on other hardware ({timed['hardware']}); see --rerun-peer.")
