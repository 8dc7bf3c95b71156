"""The disentanglement table: whether one or two latent dimensions follow the cell cycle."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata
import numpy as np

from scfast.analysis import cell_cycle, disentanglement
from scfast.data.simulate import simulate
from scfast.training import train
from scfast_bench.papers.rows import Keywords, Row
from scfast_bench.protocols import Scores

MODELS = "vae", "beta-vae", "dip-vae", "beta-tcvae"
_REAL = {"pancreas": "pancreas_endocrinogenesis", "mESC": "buettner_mesc_cellcycle"}
_TRAINING, _HELD = 6000, 2000


def _scores(z: Any, factors: Any) -> Scores:
    table = disentanglement(z, factors).set_axis(["S", "G2M"])
    singles = {f"|r| {name}": abs(r) for name, r in table["r"].items()}
    return singles | {f"pair {name}": r for name, r in table["pair_r"].items()}


def _simulated(_folder: Path, part: str, keywords: Keywords) -> Scores:
    """Against the true activities, in cells that the model never saw."""
    options: Any = {"n_types": 4, "n_batches": 1, "n_conditions": 1, "cycling": 1, "depth": 4}
    with TemporaryDirectory() as scratch:
        path = simulate(Path(scratch) / "cells.h5ad", _TRAINING + 2 * _HELD, **options)
        adata = anndata.read_h5ad(path)
    model = train(adata[:_TRAINING].copy(), validation=0, **keywords)
    held = adata[_TRAINING + _HELD * (part == "test") + np.arange(_HELD)].copy()
    return _scores(model.embed(held), held.obs[["s_activity", "g2m_activity"]])


def _real(name: str, folder: Path, _part: str, keywords: Keywords) -> Scores:
    """Against scores from gene lists. These sets are too small to hold cells out of training."""
    path, lists = folder / f"real/{name}.h5ad", folder / "reference"
    genes = [
        (lists / f"cell_cycle_tirosh2016_{p}_genes.txt").read_text().split() for p in ("s", "g2m")
    ]
    z = train(path, validation=0, **keywords).embed(path)
    return _scores(z, cell_cycle(path, *genes).iloc[:, :2])


def cycling() -> Iterator[Row]:
    sets: Any = {"simulated": _simulated} | {k: partial(_real, v) for k, v in _REAL.items()}
    for name, score in sets.items():
        yield from (Row(f"{name}: {model}", score, {"model": model}) for model in MODELS)


def paper_schedule() -> Iterator[Row]:
    keywords = {"model": "beta-tcvae", "schedule": "paper", "n_top_genes": 300}
    yield Row("simulated: beta-tcvae, 300 genes", _simulated, keywords)
