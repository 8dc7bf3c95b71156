"""What follows training, beside scvi-tools and scanpy. Each part prints its figures as it ends."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import numpy as np

from scfast.analysis import de
from scfast.data.h5ad import write_h5ad
from scfast.data.simulate import simulate
from scfast.errors import check_choice
from scfast.model import Model
from scfast.training import train
from scfast_bench.answers import donor_simulation, markers, novelty, pseudobulk, transfer
from scfast_bench.commands import run_command
from scfast_bench.peer import Peer
from scfast_bench.protocols import Kang
from scfast_bench.results import Results, fused_runtime, run_parts
from scfast_bench.timing import best_of

NAMES: tuple[str, ...] = "transfer", "novelty", "composition", "applying", "wilcoxon", "truth"
NAMES += "report", "splits", "paired", "donors", "atlas"
_NETWORK = {"n_hidden": 128, "n_layers": 2, "n_latent": 10}
_REPORT_CELLS, _COPIES = 100_000, 10


def _beside(ours: float, theirs: float, name: str) -> Results:
    return {"scfast": ours, name: theirs, "ratio": theirs / ours}


@dataclass(frozen=True)
class Suite:
    data: Path
    scratch: Path
    part: str
    peer: Peer
    rerun_peer: bool
    device: str

    def transfer(self) -> Results:
        """Label transfer to a batch that was held out"""
        results: Results = {}
        for name in transfer.CASES:
            rows = {
                "scfast": transfer.ours(self.data, name, self.part, self.device),
                "logistic regression": transfer.run_logistic_regression(self.data, name, self.part),
            }
            rows["scfast"]["in one process"] = transfer.one_process(self.data, name, self.device)
            if self.part == "test":
                rows["scANVI"] = transfer.theirs(
                    self.data, name, self.peer if self.rerun_peer else None, self.device
                )
            results[name] = rows
        return results

    def novelty(self) -> Results:
        """A type that the reference lacks"""
        results = {
            name: novelty.score_missing_types(self.data, split, self.part, self.device)
            for name, split in novelty.SPLITS.items()
        }
        results["blood, flagged on"] = {
            dataset: novelty.score_foreign_tissue(self.data, dataset, self.device)
            for dataset in ("baron_mouse", "mixology")
        }
        return results

    def composition(self) -> Results:
        """The accuracy of a query of one known type"""
        return {
            dataset: novelty.score_single_types(self.data, dataset, self.part, self.device)
            for dataset in transfer.CASES
        }

    def applying(self) -> Results:
        """Seconds to embed the Kang cells, and to compare each of their 8 types with the rest"""
        adata, path = Kang().read(self.data), self.scratch / "kang.h5ad"
        write_h5ad(adata, path)
        job: Any = {"batch_key": "condition", "device": self.device}
        model: Model = train(adata, **job)
        many, job["copies"] = anndata.concat([adata] * _COPIES, index_unique="-"), _COPIES
        start = time.perf_counter()
        de(adata, "cell_type", model)
        first = time.perf_counter() - start
        ours = {
            "embed": best_of(model.embed, adata).seconds,
            "embed, many copies": best_of(model.embed, many).seconds,
            "de": best_of(de, adata, "cell_type", model).seconds,
        }
        theirs = self.peer.run("applying", path, network=_NETWORK, labels_key="cell_type", **job)
        rows = {
            name: _beside(seconds, theirs[name], "scvi-tools") for name, seconds in ours.items()
        }
        return rows | {"de, with compiling": _beside(first, theirs["de"], "scvi-tools")}

    def wilcoxon(self) -> Results:
        """Seconds for Wilcoxon's test of the 8 Kang types on all 14,053 genes"""
        import scanpy

        adata = anndata.read_h5ad(self.data / Kang.file)
        seconds, table = best_of(de, adata, "cell_type")
        scanpy.pp.normalize_total(adata)
        scanpy.pp.log1p(adata)
        peer = best_of(lambda: scanpy.tl.rank_genes_groups(adata, "cell_type", method="wilcoxon"))
        both = table.merge(scanpy.get.rank_genes_groups_df(adata, None), on=["group", "names"])
        gap = float(abs(both["scores_x"] - both["scores_y"]).max())
        return _beside(seconds, peer.seconds, "scanpy") | {"largest difference in z": gap}

    def truth(self) -> Results:
        """Fold changes at a false discovery rate of 0.05, with types and batches confounded"""
        results: Results = {}
        for seed, n_cells in enumerate([2000, 20_000], 4):
            adata = markers.confounded(self.scratch, n_cells, 2000, seed)
            models = {"corrected": "batch", "with no batch_key": None}
            results[f"{len(adata):,} cells"] = {
                name: markers.against_truth(adata, train(adata, batch_key=key, device=self.device))
                for name, key in models.items()
            }
        return results

    def splits(self) -> Results:
        """Discoveries between halves of Kang's 8 control donors, over all 35 splits"""
        return pseudobulk.measure_null_splits(self.data)

    def paired(self) -> Results:
        """Stimulated against control in each Kang type, with ~ donor + condition"""
        return pseudobulk.compare_with_pydeseq2(self.data)

    def donors(self) -> Results:
        """Simulated donors, at a false discovery rate of 0.05 and with 95% intervals"""
        return donor_simulation.measure_calibration()

    def atlas(self) -> Results:
        """CPU minutes to fit 50 types of 500 samples and 20,000 genes, extrapolated"""
        return pseudobulk.measure_atlas_cost()

    def report(self) -> Results:
        """The report of a default run on 100,000 simulated cells"""
        data, run = simulate(self.scratch / "cells.h5ad", _REPORT_CELLS, 4000), self.scratch / "run"
        keys = "--batch-key=batch", "--labels-key=cell_type", "--device", self.device
        whole = run_command("train", data, "-o", run, *keys)
        seconds = json.loads((run / "metrics.json").read_text())["seconds"]["report"]
        size = np.round((run / "report.html").stat().st_size / 1e6, 2)
        return {"run": whole, "report": seconds, "added": seconds / (whole - seconds), "MB": size}


def measure(
    names: Sequence[str], data: Path, part: str, peer: Peer, rerun_peer: bool, device: str
) -> Results:
    for name in names:
        check_choice("--only", name, NAMES)
    check_choice("--cells", part, ("test", "validation"))
    Kang().check_folder(data)
    runtime = fused_runtime(device)
    with TemporaryDirectory() as scratch:
        return run_parts(
            Suite(data, Path(scratch), part, peer, rerun_peer, runtime.device), names, runtime
        )
