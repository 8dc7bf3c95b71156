"""One HTML file with no scripts, that needs nothing else."""

from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from jinja2 import Template

from scfast.data.embeddings import embedding_names, read_embeddings, read_uns_entries
from scfast.errors import InputError
from scfast.files import replacing
from scfast.graph.communities import format_resolution
from scfast.model import Model, load
from scfast.report.sections import make_sections
from scfast.run_files import (
    EMBEDDING,
    INTEGRATION_CHECK_KEY,
    MARKERS_KEY,
    SAMPLE_LAYOUTS_KEY,
    read_metrics,
)
from scfast_kernels.jit import Array

_COUNTS = {
    "Cells": "n_cells",
    "For training": "n_train",
    "For validation": "n_validation",
    "With no counts": "n_empty",
    "Filtered": "n_filtered",
    "Genes of the model": "n_genes",
}


def _tables(model: Model, record: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    s, loss, names = model.settings, record["headline"], record.get("inputs", [])
    data = {"Inputs": ", ".join(names[:5]) + f" and {len(names) - 5:,} more" * (len(names) > 5)}
    data |= {"Layer": record["layer"] or "X"}
    data |= {name: f"{record[key]:,}" for name, key in _COUNTS.items() if record[key]}
    data |= {"Covariates": str(model.covariates), "Labels": record["labels_key"] or "none"}
    run = {
        "Model": record["preset"],
        "Network": f"{s.n_layers} x {s.n_hidden}, latent {s.n_latent}, {s.likelihood}",
        "Epochs": f"{record['epochs']:,}, in minibatches of {record['batch_size']:,}",
        "Seed": record["seed"],
        "Device": f"{record['device']}, {record['backend']}, {record['kernels']} kernels",
        "Speed": f"{record['cells_per_second']:,.0f} cells a second in training",
        "Version": record["scfast_version"],
    }
    for part in ("train", "validation"):
        if (value := record[f"{part}_{loss}"]) is not None:
            run[f"{part.title()} {'ELBO' if loss == 'elbo' else loss}"] = f"{value:,.1f}"
    if clusters := record["clusters"]:
        resolution = format_resolution(clusters["resolution"])
        run["Clusters"] = f"{clusters['n_clusters']:,}, at resolution {resolution}"
    return {"Data": data, "Run": run}


def write_page(
    path: Path,
    title: str,
    model: Model,
    adata: AnnData,
    record: Mapping[str, Any],
    embedding: Array,
) -> None:
    """Purity, mixing and LISI are computed on the device of `embedding`."""
    template = Template(
        files("scfast.report").joinpath("page.html").read_text("utf-8"), autoescape=True
    )
    parts = make_sections(adata, pd.DataFrame(model.history), record, embedding)
    text = template.render(
        title=title, tables=_tables(model, record), settings=record["settings"], sections=parts
    )
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8", errors="replace")


def report_run(run: Path, path: Path) -> None:
    record = read_metrics(run)
    source = run / EMBEDDING
    adata = read_embeddings(source, ["X_scfast", *{"X_umap"}.intersection(embedding_names(source))])
    adata.uns = read_uns_entries(source, [INTEGRATION_CHECK_KEY, MARKERS_KEY, SAMPLE_LAYOUTS_KEY])
    try:
        write_page(
            path, run.resolve().name, load(run), adata, record, np.asarray(adata.obsm["X_scfast"])
        )
    except KeyError as error:
        raise InputError(f"The files of {run} have been changed: {error} is missing.") from error
