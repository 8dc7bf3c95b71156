"""`scfast sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from scfast.cli import options as shared

_SHOWN = 20  # settings


def sweep(
    inputs: shared.Inputs,
    config: Annotated[
        Path,
        Option(metavar="FILE.toml", help="As for train, with seeds, choose_on and a table grid."),
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="For the results.")],
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler. Default: run here.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Keep the fits that are made, and make the rest.")
    ] = False,
    overwrite: shared.Overwrite = False,
    quiet: shared.Quiet = False,
) -> None:
    """Train a grid of settings and seeds, and choose the best on validation cells."""
    from scfast.console import show_table
    from scfast.files import check_not_input
    from scfast.sweeping.sweep import sweep as run

    check_not_input(output / "best.toml", [config])
    flags = {"resume": resume, "overwrite": overwrite, "progress": not quiet}
    table = run(inputs, shared.read_config(config), output, scheduler=scheduler, **flags)
    metric, varied = table.attrs["choose_on"], list(table.loc[:, :"fits"])[:-1]
    rows = (
        [*(str(row[name]) for name in (*varied, "failed"))]
        + [f"{row[metric + ending]:,.4f}" for ending in ("", "_q1", "_q3")]
        for row in table.head(_SHOWN).fillna(dict.fromkeys(varied, "")).to_dict("records")
    )
    header = [*varied, "failed", "median", "lower quartile", "upper quartile"]
    show_table(f"Validation {metric}, best first; all are in {output / 'table.csv'}", header, rows)
    print(f"To train the best, give train --config {output / 'best.toml'}")
