"""The sections of a report, from the contents of a run's files."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from scfast import metrics, pl
from scfast.analysis.integration_check import select_flagged_groups, summarize_check
from scfast.data.covariates import CLUSTER_COLUMNS, column
from scfast.data.filters import LIBRARY
from scfast.data.labels import read_labels
from scfast.report import layouts, tables
from scfast.report.elements import Section
from scfast.report.figures import make_legend, render_figure, render_layout, render_training
from scfast.run_files import INTEGRATION_CHECK_KEY, MARKERS_KEY, SAMPLE_LAYOUTS_KEY
from scfast_kernels.arrays import beside, to_host
from scfast_kernels.jit import Array

Groupings = dict[str, pd.Series]  # by role: "cluster", "batch" or "label"


def _read_groupings(obs: pd.DataFrame, record: Mapping[str, Any]) -> Groupings:
    """Categories are ordered, so that a value has one colour in every figure."""

    def get_column_name(key: str) -> str:
        """A column of the input may have been renamed for one of the run's own."""
        return (key in CLUSTER_COLUMNS and record.get(f"input_{key}")) or key

    def order_by_size(values: pd.Series, name: str) -> pd.Series:
        return pd.Series(pl.palette(values)[0].as_ordered(), name=name)

    groupings = {"cluster": obs["leiden"].cat.as_ordered()} if record["clusters"] else {}
    if (key := record["batch_key"]) is not None:
        groupings["batch"] = order_by_size(column(obs, get_column_name(key)), key)
    if (key := record["labels_key"]) is not None:
        labels = read_labels(obs, get_column_name(key), record.get("unlabelled"))
        groupings["label"] = order_by_size(labels, key)
    return {role: values for role, values in groupings.items() if values.notna().any()}


def _make_check_section(check: pd.DataFrame | None) -> Section:
    title = "Integration check"
    if check is None:
        note = "This run has none. To make it from the counts: scfast check-integration RUN INPUT"
        return Section(title, note)
    summary = summarize_check(check)
    summary = f"{summary[0].upper()}{summary[1:]}."
    note = "The cells of each cluster and batch are compared with the rest of their cluster."
    flagged = select_flagged_groups(check)
    if flagged.empty:
        return Section(title, f"{note} {summary}")
    note += (
        " A score above 1 is flagged. If the genes below mark another cell type or state, analyse "
        "those cells apart, or train again with a higher interaction_penalty."
    )
    return Section(title, note, table=tables.format_flagged_groups(flagged), warning=summary)


def _make_population_section(
    groupings: Groupings, embedding: Array, usable_rows: Array, has_batches: bool
) -> Section | None:
    populations = {
        role: groupings[role].iloc[usable_rows]
        for role in ("label", "cluster")
        if role in groupings
    }
    role = next((role for role, values in populations.items() if values.count() > 1), None)
    if role is None:
        return None
    if len(usable_rows) < len(embedding):
        embedding = embedding[beside(usable_rows, embedding)]
    batches = groupings["batch"].iloc[usable_rows] if has_batches else None
    scores = metrics.score_populations(embedding, populations[role], batches)
    note = (
        f"Purity is the fraction of a cell's 15 nearest cells that have its {role}: a low value "
        f"means that the population overlaps another. It is highlighted below {tables.MIN_PURITY}."
    )
    if has_batches:
        note += (
            " Mixing is 1 if the population's batches are evenly mixed, 0 if they lie apart, and "
            f"n/a if it is in one batch. It is highlighted below {tables.MIN_MIXING}."
        )
    note += " Populations of under 10 cells come last."
    table = tables.format_populations(scores, role.title(), has_batches)
    return Section("Populations, worst first", note, table=table)


def _make_cluster_section(adata: AnnData, groupings: Groupings, flagged: pd.DataFrame) -> Section:
    clusters = groupings["cluster"]
    images = []
    if "batch" in groupings:
        figure = pl.clusters_by_batch(clusters, groupings["batch"], legend=False)
        images.append(render_figure("Clusters by batch", figure, make_legend(groupings["batch"])))
    if "label" in groupings:
        pair = clusters, groupings["label"]
        caption = f"Clusters against labels, on all cells: ARI {metrics.ari(*pair):.2f}"
        images.append(render_figure(caption, pl.clusters_against_labels(*pair)))
    markers = adata.uns.get(MARKERS_KEY)
    note = "" if markers is None else "Markers are the model's genes of the largest effect size. "
    note += "For a test of each gene, run scfast de."
    note += "" if flagged.empty else " A highlighted cluster has flagged cells."
    table = tables.format_clusters(groupings, markers, set(flagged["cluster"]))
    return Section("Clusters", note, images, table)


def _mark_flagged_cells(groupings: Groupings, flagged: pd.DataFrame) -> pd.Series:
    """Each cell's flagged group, or no value."""
    flagged_keys = pd.MultiIndex.from_frame(flagged[["cluster", "batch"]].astype(str))
    keys = pd.MultiIndex.from_arrays([groupings[role].to_numpy() for role in ("cluster", "batch")])
    names = [f"cluster {cluster}, {batch}" for cluster, batch in flagged_keys]
    return pd.Series(pd.Categorical.from_codes(flagged_keys.get_indexer(keys), names, ordered=True))


def _make_sample_sections(
    adata: AnnData, groupings: Groupings, flagged: pd.DataFrame, embedding: Array, cell_count: int
) -> list[Section]:
    """The UMAPs and LISI, which are of a sample so that their cost is bounded."""
    stored = adata.uns.get(SAMPLE_LAYOUTS_KEY, {})
    rows = stored["rows"] if stored else layouts.sample_rows(adata.obs)
    z = embedding[beside(rows, embedding)]
    xy = adata.obsm["X_umap"][rows] if "X_umap" in adata.obsm else stored.get("integrated")
    xy = layouts.compute_layout(z) if xy is None else xy
    sample = {role: values.iloc[rows] for role, values in groupings.items()}
    images = [
        render_layout(f"By {role}: {values.name}", xy, values, role == "cluster")
        for role, values in sample.items()
    ]
    if not flagged.empty:
        images.append(render_layout("Flagged cells", xy, _mark_flagged_cells(sample, flagged)))
    if LIBRARY in adata.obs:
        figure = pl.embedding(xy, adata.obs[LIBRARY].iloc[rows], legend=False, log=True)
        images.append(render_figure("By library size, over the model's genes", figure))
    note = f"A random {len(rows):,} of {cell_count:,} cells." if len(rows) < cell_count else ""
    sections = [Section("UMAP", note, images)]

    if (xy := stored.get("unintegrated")) is not None:
        images = [
            render_layout(f"Before integration, by {role}: {values.name}", xy, values)
            for role, values in sample.items()
        ]
        note = "The same cells, from the principal components of their log-normalised counts."
        sections.append(Section("Before integration", note, images))

    images = []
    for role, aim in {"batch": "higher is better mixed", "label": "1 keeps them apart"}.items():
        values = sample.get(role, pd.Series())
        if values.nunique() > 1 and values.count() >= layouts.MIN_CELL_COUNT:
            lisi = to_host(metrics.lisi(z, values, min(30, values.count() / 3)))
            images.append(render_figure(f"LISI by {role}: {aim}", pl.lisi({values.name: lisi})))
    return [*sections, Section("Mixing of all cells", images=images)] if images else sections


def make_sections(
    adata: AnnData, history: pd.DataFrame, record: Mapping[str, Any], embedding: Array
) -> list[Section]:
    groupings = _read_groupings(adata.obs, record)
    has_batches = "batch" in groupings and len(groupings["batch"].cat.categories) > 1
    check = adata.uns.get(INTEGRATION_CHECK_KEY)
    flagged = pd.DataFrame(columns=["cluster"]) if check is None else select_flagged_groups(check)
    sections = [_make_check_section(check)] if has_batches else []
    usable_rows = layouts.list_usable_rows(adata.obs)
    if len(usable_rows) >= layouts.MIN_CELL_COUNT:
        sample_sections = _make_sample_sections(
            adata, groupings, flagged, embedding, len(usable_rows)
        )
        if section := _make_population_section(groupings, embedding, usable_rows, has_batches):
            sections.append(section)
        if "cluster" in groupings:
            sections.append(_make_cluster_section(adata, groupings, flagged))
        sections += sample_sections
    return [*sections, Section("Training", images=list(render_training(history, record)))]
