"""Score the purity of a cell type that one batch alone has, and mixing on the intact data sets."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import numpy as np

from scfast.training import train
from scfast_bench import scores
from scfast_bench.confinement_cases import (
    LABELS_KEY,
    SOURCES,
    Case,
    confine_cell_type,
    list_cases,
    read_dataset,
)
from scfast_bench.peer import Peer
from scfast_bench.protocols import Scores
from scfast_bench.results import Results

STORED_SCVI = Path(__file__).parent / "peers" / "scvi_confined.json"
CELL_LINES = "cell lines"
BASELINES = "Harmony", "scvi-tools"
TOLERANCE = 0.05  # of purity, below the better baseline


def score_case(embedding: Any, adata: anndata.AnnData, case: Case) -> Scores:
    labels = adata.obs[LABELS_KEY]
    is_confined = (labels == case.cell_type).to_numpy()
    return {
        "purity": float(scores.purity(embedding, labels)[is_confined].mean()),
        "iLISI": scores.lisi(embedding, adata.obs[SOURCES[case.source].batch_key]),
    }


def _run_scvi(adata: anndata.AnnData, case: Case, peer: Peer, device: str) -> Results:
    with TemporaryDirectory() as directory:
        adata.write_h5ad(path := Path(directory) / "cells.h5ad")
        result = peer.run("defaults", path, batch_key=SOURCES[case.source].batch_key, device=device)
    return score_case(result["latent"], adata, case) | {"versions": result["versions"]}


def measure_case(
    adata: anndata.AnnData, case: Case, seed_count: int, keywords: dict[str, Any], peer: Peer | None
) -> Results:
    """scfast's medians over seeds, and the baselines on the same genes."""
    batch_key = SOURCES[case.source].batch_key
    runs = []
    for seed in range(seed_count):
        options: dict[str, Any] = keywords | {"seed": seed}
        model = train(adata, batch_key=batch_key, **options)
        runs.append(score_case(model.embed(adata), adata, case))
    harmony_embedding = scores.run_harmony(adata, batch_key, model.var_names)
    row = {
        "source": case.source,
        "scfast": {key: median(run[key] for run in runs) for key in runs[0]},
        "seeds": runs,
        "Harmony": score_case(harmony_embedding, adata, case),
    }
    if peer:
        selected = adata[:, model.var_names].copy()
        row["scvi-tools"] = _run_scvi(selected, case, peer, keywords["device"])
    return row


def measure_confinement(
    data_directory: Path, split: str, seed_count: int, keywords: dict[str, Any], peer: Peer | None
) -> dict[str, Results]:
    """Each case of `split`, by name. Without `peer`, scvi-tools' scores are the stored ones."""
    stored = json.loads(STORED_SCVI.read_text())
    rows = {}
    for source_name, source in SOURCES.items():
        intact = read_dataset(data_directory, source.dataset)
        for case in (case for case in list_cases(source_name, intact.obs) if case.split == split):
            print(case.name, file=sys.stderr)
            adata = confine_cell_type(intact, case)
            rows[case.name] = measure_case(adata, case, seed_count, keywords, peer)
            if case.name in stored:
                rows[case.name].setdefault("scvi-tools", stored[case.name])
    return rows


def summarize_cases(rows: Sequence[Results]) -> Scores:
    """The worst case of the cell lines, and the other cases against the better baseline."""
    cell_lines = [row for row in rows if row["source"] == CELL_LINES]
    margins = [
        row["scfast"]["purity"] - max(row[name]["purity"] for name in BASELINES if name in row)
        for row in rows
        if row["source"] != CELL_LINES
    ]
    return {
        "cell lines, lowest purity": min(row["scfast"]["purity"] for row in cell_lines),
        f"other cases, fraction within {TOLERANCE}": mean(
            np.greater_equal(margins, -TOLERANCE).tolist()
        ),
        "other cases, lowest margin": min(margins),
    }


def format_cases(rows: dict[str, Results]) -> list[list[str]]:
    """Table rows of "purity, iLISI" for each method, with scfast's lowest purity first."""
    return [
        [
            name,
            *(
                "{purity:.2f}, {iLISI:.2f}".format(**row[method]) if method in row else ""
                for method in ("scfast", *BASELINES)
            ),
        ]
        for name, row in sorted(rows.items(), key=lambda item: item[1]["scfast"]["purity"])
    ]
