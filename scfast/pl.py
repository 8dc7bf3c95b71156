"""Figures, as Matplotlib objects. Each function draws on `ax`, or on a new figure that it returns.

pyplot is never used, so nothing is shown or kept: call `savefig`, or display the figure. Users'
names are drawn as they are, and never as mathematics.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy import sparse

from scfast.analysis.factors import correlations
from scfast.analysis.predictions import log_normalised
from scfast.data.tables import as_text
from scfast.errors import InputError, listing
from scfast_kernels.jit import Array

__all__ = [
    "clusters_against_labels", "clusters_by_batch", "counterfactual", "curves", "dots",
    "embedding", "factors", "latent_against", "lisi", "stages", "stopping",
]  # fmt: skip

_MOST_NAMED, _MOST_POINTS, _LONGEST = 40, 100_000, 40
_PALETTE = [
    c
    for name in ("tab10", "Dark2", "tab20b")
    for c in colormaps[name](np.linspace(0, 1, colormaps[name].N))
]
COLOUR_COUNT = len(_PALETTE)
_MISSING = (0.85, 0.85, 0.85, 1.0)


def _axes(ax: Axes | None, width: float = 5, height: float = 3.6) -> tuple[Figure, Axes]:
    ax = ax or Figure((width, height), layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return cast(Figure, ax.figure), ax


def _plain(name: object) -> str:
    text = " ".join(str(name).split())
    return (text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…").replace("$", r"\$")


def _name_ticks(axis: Any, names: Sequence[Any], **style: Any) -> None:
    axis.set_ticks(range(len(names)), [*map(_plain, names)], fontsize=8, **style)


def palette(labels: Any) -> tuple[pd.Categorical, Array]:
    """The labels with the commonest first, and a colour for each. Colours repeat after 38.

    An ordered categorical keeps its order and its unused categories.
    """
    values = pd.Series(labels)
    labels = as_text(values)
    if isinstance(values.dtype, pd.CategoricalDtype) and values.cat.ordered:
        order = pd.unique(np.asarray(as_text(pd.Series(values.cat.categories))))
    else:
        order = labels.value_counts().sort_values(ascending=False, kind="stable").index
    return labels.set_categories(list(order)), np.resize(_PALETTE, (len(order), 4))


def curves(
    history: pd.DataFrame, columns: Sequence[str] | None = None, *, ax: Axes | None = None
) -> Figure:
    """Columns of `model.history` by epoch: by default the ELBO, or else the reconstruction loss."""
    usual = "train_elbo", "validation_elbo", "validation_reconstruction"
    if columns is None:
        columns = [name for name in usual if name in history]
        columns = columns if "train_elbo" in history else ["reconstruction_loss", *columns]
    if missing := [name for name in columns if name not in history]:
        raise InputError(f"The history has no {listing(missing)}; it has {listing(history)}.")
    figure, ax = _axes(ax)
    for name in columns:
        ax.plot(
            history["epoch"], history[name], marker="." if len(history) < 30 else "", label=name
        )
    ax.set(xlabel="epoch")
    ax.locator_params("x", integer=True)
    ax.legend(frameon=False)
    return figure


def stopping(history: pd.DataFrame, name: str = "score", *, ax: Axes | None = None) -> Figure:
    """The stopping metric at each check, with the epoch that was kept."""
    if "check_score" not in history:
        raise InputError("The history has no checks. Train with stop_on (--stop-on).")
    (figure, ax), checks = _axes(ax), history.dropna(subset="check_score")
    errors = checks["check_error"].fillna(0) if "check_error" in checks else None
    ax.errorbar(checks["epoch"], checks["check_score"], errors, marker="o")
    for epoch in history["epoch"][history["kept"]]:
        ax.axvline(epoch, color="grey", linestyle=":", label=f"kept: epoch {epoch}")
    ax.set(xlabel="epoch", ylabel=_plain(name))
    ax.locator_params("x", integer=True)
    ax.legend(frameon=False)
    return figure


def _draw_legend(ax: Axes, names: Sequence[str], colours: Array) -> None:
    marks = [Line2D([], [], color=each, marker="o", linestyle="") for each in colours[: len(names)]]
    texts = [f" {_plain(name)}" for name in names]
    layout: Any = {"loc": "center left", "ncols": 1 + (len(names) > 20), "fontsize": 7}
    ax.legend(marks, texts, bbox_to_anchor=(1, 0.5), frameon=False, **layout)


def _scatter(ax: Axes, xy: Any, colour: Any, legend: bool, log: bool = False) -> None:
    xy, values = np.asarray(xy, float), None if colour is None else pd.Series(colour)
    if xy.ndim != 2 or xy.shape[1] < 2 or (values is not None and len(values) != len(xy)):
        raise InputError(
            f"A plot needs two coordinates and one colour for each cell; it got {xy.shape}."
        )
    # In random order, so that no group is drawn over the rest.
    rows = np.random.default_rng(0).permutation(len(xy))[:_MOST_POINTS]
    style: Any = {"s": np.clip(30_000 / len(rows), 1, 20), "linewidths": 0, "rasterized": True}
    if values is None:
        ax.scatter(xy[rows, 0], xy[rows, 1], **style)
    elif values.dtype.kind in "iuf":
        numbers = values.to_numpy(float, na_value=np.nan)[rows]
        points = ax.scatter(
            xy[rows, 0], xy[rows, 1], c=numbers, norm="log" if log else None, **style
        )
        ax.figure.colorbar(points, ax=ax, shrink=0.7)
    else:
        labels, colours = palette(values)
        ax.scatter(
            xy[rows, 0], xy[rows, 1], c=np.vstack([colours, _MISSING])[labels.codes[rows]], **style
        )
        if legend:
            _draw_legend(ax, labels.categories[:_MOST_NAMED], colours)


def _draw_names(ax: Axes, xy: Array, values: Any) -> None:
    """Each name is on the cell nearest its label's median, which may itself lie between parts."""
    labels = palette(values)[0]
    is_drawn = np.isfinite(xy).all(axis=1)
    box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "alpha": 0.75, "linewidth": 0}
    style: Any = {"ha": "center", "va": "center", "weight": "bold", "bbox": box, "in_layout": False}
    for code, name in enumerate(labels.categories[:_MOST_NAMED]):
        points = xy[is_drawn & (labels.codes == code)]
        if len(points):
            x, y = points[np.abs(points - np.median(points, axis=0)).sum(axis=1).argmin()]
            ax.text(x, y, _plain(name), **style)


def embedding(
    xy: Any,
    colour: Any = None,
    *,
    legend: bool = True,
    log: bool = False,
    show_names: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Up to 100,000 cells, as in `obsm["X_umap"]`, coloured by a label or a number.

    `show_names` writes the first 40 labels on their cells.
    """
    if show_names and (colour is None or pd.Series(colour).dtype.kind in "iuf"):
        raise InputError("show_names needs labels as colour: text or categories, not numbers.")
    figure, ax = _axes(ax, 6 if legend else 4.4, 4)
    _scatter(ax, xy, colour, legend, log)
    if show_names:
        _draw_names(ax, np.asarray(xy, float)[:, :2], colour)
    ax.set_axis_off()
    return figure


def lisi(values: Mapping[str, Any], *, ax: Axes | None = None) -> Figure:
    """The distribution of each named result of `metrics.lisi`, with its median."""
    figure, ax = _axes(ax)
    known = {name: np.asarray(x)[np.isfinite(x)] for name, x in values.items()}
    edges = np.linspace(1, max([2, *(x.max(initial=1) for x in known.values())]), 50)
    shapes = [
        ax.stairs(np.histogram(x, edges)[0] / max(x.size, 1), edges, fill=True, alpha=0.6)
        for x in known.values()
    ]
    medians = (np.median(x) if x.size else np.nan for x in known.values())
    names = [f" {_plain(name)} (median {m:.2f})" for name, m in zip(known, medians, strict=True)]
    ax.legend(shapes, names, frameon=False)
    ax.set(
        xlabel="LISI: effective number of values among a cell's neighbours", ylabel="share of cells"
    )
    return figure


def clusters_against_labels(clusters: Any, labels: Any, *, ax: Axes | None = None) -> Figure:
    """The share of each cluster's cells that have each label, for the 40 largest of each."""
    (rows, _), (columns, _) = palette(labels), palette(clusters)
    if len(rows) != len(columns):
        raise InputError(f"There are {len(columns):,} clusters' cells and {len(rows):,} labels.")
    both, shape = (
        (rows.codes >= 0) & (columns.codes >= 0),
        (len(rows.categories), len(columns.categories)),
    )
    counts = sparse.csr_matrix(
        (np.ones(both.sum()), (rows.codes[both], columns.codes[both])), shape
    )
    totals = np.maximum(np.ravel(counts.sum(axis=0)), 1)[:_MOST_NAMED]
    shares = counts[:_MOST_NAMED, :_MOST_NAMED].toarray() / totals
    order: Any = np.argsort(shares.argmax(axis=0), kind="stable") if shares.size else []
    figure, ax = _axes(ax, max(5, 2.5 + 0.17 * shares.shape[1]), max(3.6, 1 + 0.17 * len(shares)))
    image = ax.imshow(shares[:, order], cmap="Blues", vmin=0, vmax=1, aspect="auto")
    _name_ticks(ax.xaxis, columns.categories[order], rotation=90)
    _name_ticks(ax.yaxis, rows.categories[:_MOST_NAMED])
    ax.set(xlabel="cluster")
    figure.colorbar(image, ax=ax, label="share of the cluster")
    return figure


def clusters_by_batch(
    clusters: Any, batches: Any, *, legend: bool = True, ax: Axes | None = None
) -> Figure:
    """The share of each batch in all cells, and in each of the 40 largest clusters.

    Batches past the 38th are drawn as one, in grey.
    """
    clusters = palette(clusters)[0]
    batches, colours = palette(batches)
    if len(clusters) != len(batches):
        raise InputError(f"clusters has {len(clusters):,} cells and batches {len(batches):,}.")
    colours = np.vstack([colours[:COLOUR_COUNT], _MISSING])
    has_both = (clusters.codes >= 0) & (batches.codes >= 0)
    indices = clusters.codes[has_both], np.minimum(batches.codes[has_both], COLOUR_COUNT)
    shape = len(clusters.categories), len(colours)
    by_cluster = sparse.csr_matrix((np.ones(has_both.sum()), indices), shape)
    counts = np.vstack([np.ravel(by_cluster.sum(axis=0)), by_cluster[:_MOST_NAMED].toarray()])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    figure, ax = _axes(ax, 6 if legend else 5, max(3.6, 1 + 0.17 * len(shares)))
    for index, widths in enumerate(shares):
        spans = list(zip(np.cumsum(widths) - widths, widths, strict=True))
        ax.broken_barh(spans, (index - 0.4, 0.8), facecolors=colours)
    _name_ticks(ax.yaxis, ["all cells", *clusters.categories[:_MOST_NAMED]])
    ax.set(xlim=(0, 1), ylim=(len(shares) - 0.5, -0.5), xlabel="share of cells", ylabel="cluster")
    if legend:
        _draw_legend(ax, batches.categories[:COLOUR_COUNT], colours)
    return figure


def stages(seconds: Mapping[str, float], *, ax: Axes | None = None) -> Figure:
    """The time of each stage, from the `seconds` of a run's `metrics.json`."""
    figure, ax = _axes(ax)
    ax.bar_label(ax.barh(range(len(seconds)), list(seconds.values())), fmt=" %.1f", fontsize=8)
    _name_ticks(ax.yaxis, list(seconds))
    ax.invert_yaxis()
    ax.set(xlabel="seconds")
    return figure


def _columns(genes: Sequence[str], wanted: Sequence[str], width: int) -> list[int]:
    places = {name: i for i, name in enumerate(genes)}
    if len(genes) != width:
        raise InputError(f"There are {len(genes):,} names for {width:,} genes.")
    if missing := [name for name in wanted if name not in places]:
        raise InputError(f"There is no gene {listing(missing)}.")
    return [places[name] for name in wanted]


def counterfactual(
    predicted: Any,
    real: Any,
    genes: Sequence[str],
    highlight: Sequence[str] = (),
    *,
    ax: Axes | None = None,
) -> Figure:
    """Each gene's mean log-normalised expression, predicted against real."""
    x, y = (
        np.ravel(each.mean(axis=0, dtype=float))
        for each in log_normalised({"real": real, "predicted": predicted}).values()
    )
    (figure, ax), chosen = _axes(ax, 4.4, 4), _columns(genes, highlight, x.size)
    ax.scatter(x, y, s=8, linewidths=0)
    ax.scatter(x[chosen], y[chosen], s=16, color="tab:red")
    for name, i in zip(highlight, chosen, strict=True):
        ax.annotate(_plain(name), (x[i], y[i]), (3, 3), textcoords="offset points", fontsize=8)
    slope, intercept = np.polyfit(x, y, 1)
    ax.axline((0, intercept), slope=slope, color="tab:orange", linewidth=1)
    ax.axline((0, 0), slope=1, color="grey", linestyle=":", linewidth=1)
    ax.set(xlabel="real", ylabel="predicted", title=f"R² = {np.corrcoef(x, y)[0, 1] ** 2:.3f}")
    return figure


def dots(
    groups: Mapping[str, Any], genes: Sequence[str], shown: Sequence[str], *, ax: Axes | None = None
) -> Figure:
    """For each named matrix of counts: colour is a gene's mean, and size its share of non-zeros.

    Expected counts are never zero, so predict with `sample=True`.
    """
    logs = log_normalised(groups)
    chosen = _columns(genes, shown, next(iter(logs.values())).shape[1])
    means = np.array([np.ravel(x[:, chosen].mean(axis=0, dtype=float)) for x in logs.values()])
    shares = np.array([np.ravel((x[:, chosen] > 0).mean(axis=0)) for x in logs.values()])
    (figure, ax), (y, x) = (
        _axes(ax, 3.5 + 0.35 * len(shown), 2 + 0.35 * len(logs)),
        np.indices(means.shape),
    )
    points = ax.scatter(
        x.ravel(),
        y.ravel(),
        200 * shares.ravel(),
        means.ravel(),
        cmap="Reds",
        edgecolors="grey",
        linewidths=0.3,
    )
    _name_ticks(ax.xaxis, shown, rotation=90)
    _name_ticks(ax.yaxis, list(logs))
    ax.set(xlim=(-0.6, len(shown) - 0.4), ylim=(len(logs) - 0.4, -0.6))
    marks = [
        Line2D([], [], color="grey", marker="o", linestyle="", markersize=(200 * s) ** 0.5)
        for s in (0.25, 0.5, 1)
    ]
    ax.legend(
        marks,
        ["25%", "50%", "100%"],
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=3,
        frameon=False,
    )
    figure.colorbar(points, ax=ax, label="mean")
    return figure


def factors(z: Any, factors: Any, *, ax: Axes | None = None) -> Figure:
    """|r| of each latent dimension with each factor, as in `analysis.correlations`."""
    (figure, ax), table = _axes(ax), correlations(z, factors).abs()
    width, places = 0.8 / table.shape[1], np.arange(len(table))
    bars = [
        ax.bar(places - 0.4 + width * (i + 0.5), table[name], width) for i, name in enumerate(table)
    ]
    ax.legend(bars, [f" {_plain(name)}" for name in table], frameon=False)
    ax.set(xlabel="latent dimension", ylabel="|r|", ylim=(0, 1))
    ax.locator_params("x", integer=True)
    return figure


def latent_against(
    z: Any, factor: Any, dimension: int | None = None, colour: Any = None, *, ax: Axes | None = None
) -> Figure:
    """One latent dimension against a numeric factor: by default, the one that follows it best."""
    values = pd.Series(factor)
    if values.dtype.kind not in "iuf":
        raise InputError(f"The factor must be numbers, not {values.dtype}.")
    r = correlations(z, values).iloc[:, 0]
    dimension = int(r.abs().fillna(0).argmax()) if dimension is None else dimension
    if dimension not in r.index:
        raise InputError(f"dimension must be from 0 to {len(r) - 1}, not {dimension!r}.")
    figure, ax = _axes(ax)
    _scatter(
        ax,
        np.column_stack([values.to_numpy(float, na_value=np.nan), np.asarray(z)[:, dimension]]),
        colour,
        True,
    )
    ax.set(
        xlabel=_plain(values.name or "factor"),
        ylabel=f"dimension {dimension}",
        title=f"r = {r[dimension]:.2f}",
    )
    return figure
