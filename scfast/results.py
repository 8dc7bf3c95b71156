"""A model's results for some cells, as h5ad files."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from scfast.data.filters import EMPTY
from scfast.data.h5ad import make_adata, writable, write_h5ad, write_rows, write_slots
from scfast.data.tables import make_room
from scfast.engine.outputs import Outputs
from scfast.engine.prediction import Prediction
from scfast.files import replacing
from scfast.model import Model
from scfast.run_files import FORMAT_VERSION


def record_of(model: Model) -> dict[str, Any]:
    return {"scfast": {"format_version": FORMAT_VERSION, "model": model.origin.preset}}


def write_outputs(
    path: Path, model: Model, obs: pd.DataFrame, outputs: Outputs, asked: Prediction | None
) -> None:
    """An h5ad file of predicted counts, or else an embedding, which is never all in memory."""
    uns, genes = record_of(model), None
    if asked:
        genes = model.genes.var.iloc[asked.columns(model.genes)]
        uns["scfast"]["prediction"] = json.dumps(asdict(asked))  # obs has the true covariates
    with replacing(path) as scratch, writable(scratch) as file:
        write_rows(file, "X" if asked else "obsm/X_scfast", outputs.shape, outputs)
        table = obs.assign(**{EMPTY: outputs.empty})
        write_slots(file, make_adata(obs=table, var=genes, uns=uns))


def write_annotation(
    path: Path, model: Model, obs: pd.DataFrame, table: pd.DataFrame, z: Any
) -> None:
    obs = obs.copy(deep=False)
    obs[EMPTY] = table["predicted_label"].isna().to_numpy()
    for name, column in table.items():
        key = name.replace("/", "|")  # h5ad cannot store a slash in a column's name
        make_room(obs, key)
        obs[key] = column.array
    with replacing(path) as scratch:
        write_h5ad(make_adata(obs=obs, obsm={"X_scfast": z}, uns=record_of(model)), scratch)
