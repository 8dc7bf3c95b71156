"""`scfast demo`, `scfast simulate` and `scfast doctor`."""

from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Exit, Option

from scfast.cli import options as shared
from scfast.cli.train import run_and_report


def demo(
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="RUN", help="Default: a new folder, scfast-demo."),
    ] = None,
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
    quiet: shared.Quiet = False,
) -> None:
    """Simulate a small atlas, then train, embed, cluster and report. Needs no file."""
    from scfast.data.simulate import simulate as write
    from scfast.run_files import check_run

    names = (Path("scfast-demo" + f"-{n}" * (n > 1)) for n in count(1))
    output = output or next(name for name in names if overwrite or not name.exists())
    check_run(output, overwrite)
    if not quiet:
        print("Simulating 8 cell types in 4 batches and 2 conditions")
    values = {"batch_key": "batch", "covariates": ["condition"], "labels_key": "cell_type"}
    with TemporaryDirectory() as folder:
        # Simulated types differ a little in every gene, so selecting 2,000 of more genes would
        # discard most of the difference. This depth gives the Kang data's library, about 1,700.
        data = write(Path(folder) / "simulated.h5ad", 6_000, 2_000, depth=7)
        run_and_report([data], output, values | {"device": device, "epochs": 30}, overwrite, quiet)


def simulate(
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.h5ad", help="The result.")],
    cells: Annotated[int, Option(help="The number of cells.")] = 10_000,
    genes: Annotated[int, Option(help="The number of genes.")] = 14_000,
    types: Annotated[int, Option(help="The number of cell types.")] = 8,
    batches: Annotated[int, Option(help="The number of batches.")] = 4,
    conditions: Annotated[int, Option(help="1 or 2.")] = 2,
    cycling: Annotated[
        float, Option(help="The share of cells in the cell cycle.", show_default="a third")
    ] = 1 / 3,
    depth: Annotated[float, Option(help="Scales libraries; at 1, 5% of counts are non-zero.")] = 1,
    seed: shared.Seed = 0,
    overwrite: shared.Overwrite = False,
) -> None:
    """Write simulated counts with known cell types, batches, condition and cell cycle."""
    from scfast.data.simulate import simulate as write

    sizes = {"n_types": types, "n_batches": batches, "n_conditions": conditions}
    write(
        output, cells, genes, **sizes, cycling=cycling, depth=depth, seed=seed, overwrite=overwrite
    )
    print(f"Wrote {cells:,} simulated cells x {genes:,} genes to {output}")


def doctor() -> None:
    """Check the back end, the kernels and the GPU by running them."""
    from scfast.doctor import examine

    healthy = True
    for finding in examine():
        print(f"{'ok' if finding.good else 'FAILED':7}{finding.name}: {finding.detail}")
        healthy &= finding.good
    raise Exit(0 if healthy else 1)
