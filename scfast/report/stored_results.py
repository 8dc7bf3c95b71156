"""The parts of a report that need the counts, which a run computes and stores in `uns`."""

import pandas as pd
from anndata import AnnData

from scfast.analysis.cluster_markers import find_cluster_markers
from scfast.analysis.integration_check import check_clusters, format_check
from scfast.data.cell_reader import CellReader
from scfast.data.genes import Genes
from scfast.monitor import Monitor
from scfast.report import layouts
from scfast.run_files import INTEGRATION_CHECK_KEY, MARKERS_KEY, SAMPLE_LAYOUTS_KEY
from scfast_kernels.arrays import beside
from scfast_kernels.jit import Array


def add_cluster_tables(
    adata: AnnData,
    reader: CellReader,
    batches: pd.Categorical | None,
    genes: Genes,
    monitor: Monitor,
) -> None:
    """Store the markers of `obs["leiden"]` and, with `batches`, its integration check."""
    clusters = adata.obs["leiden"].array
    gene_names = genes.symbols or genes.names
    if len(clusters.categories) > 1:
        with monitor.stage("markers"):
            adata.uns[MARKERS_KEY] = find_cluster_markers(reader, clusters, gene_names)
    if batches is not None:
        with monitor.stage("check integration"):
            table = check_clusters(reader, clusters, batches, gene_names)
        adata.uns[INTEGRATION_CHECK_KEY] = table
        monitor.note(format_check(table))


def add_sample_layouts(
    adata: AnnData, reader: CellReader, embedding: Array, has_batches: bool, monitor: Monitor
) -> None:
    """Store the sample's `rows`, and each layout of it that `obsm` lacks."""
    rows = layouts.sample_rows(adata.obs)
    if len(rows) < layouts.MIN_CELL_COUNT:
        return
    sample = {"rows": rows}
    with monitor.stage("sample layouts"):
        if "X_umap" not in adata.obsm:
            sample["integrated"] = layouts.compute_layout(embedding[beside(rows, embedding)])
        if has_batches:
            sample["unintegrated"] = layouts.compute_unintegrated_layout(reader, rows, embedding)
    adata.uns[SAMPLE_LAYOUTS_KEY] = sample
