"""A report's figures, as PNG images. Legends are HTML text, so that every script has a font."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from scfast import pl
from scfast.report.elements import Image


def render_figure(caption: str, figure: Figure, legend: Sequence[tuple[str, str]] = ()) -> Image:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|.* does not support .* natively")
        figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return Image(caption, base64.b64encode(buffer.getvalue()).decode(), legend)


def make_legend(values: pd.Series) -> list[tuple[str, str]]:
    labels, colours = pl.palette(values)
    names = labels.categories[: pl.COLOUR_COUNT]
    legend = list(zip(names, map(to_hex, colours), strict=False))
    if len(colours) > len(names):
        legend.append((f"and {len(colours) - len(names):,} more", ""))
    return legend


def render_layout(caption: str, xy: Any, values: pd.Series, show_names: bool = False) -> Image:
    figure = pl.embedding(xy, values, legend=False, show_names=show_names)
    return render_figure(caption, figure, make_legend(values))


def render_training(history: pd.DataFrame, record: Mapping[str, Any]) -> Iterator[Image]:
    yield render_figure("Learning curves", pl.curves(history))
    shown = ("epoch", "train_elbo", "reconstruction_loss", "kl_weight", "skipped_steps", "kept")
    rest = [c for c in history if c not in shown and not c.startswith(("check_", "validation_"))]
    yield render_figure("Other terms of the loss", pl.curves(history, rest))
    if record["stopping"] and "check_score" in history:
        name = record["stopping"]["stop_on"]
        yield render_figure(f"Stopping on {name}", pl.stopping(history, name))
    # A run draws this before it knows the report's own time.
    seconds = {stage: value for stage, value in record["seconds"].items() if stage != "report"}
    yield render_figure("Seconds by stage", pl.stages(seconds))
