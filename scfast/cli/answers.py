"""`scfast de`, `scfast report` and `scfast export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from scfast.cli import options as shared
from scfast.cli.apply import Adapt, MinOverlap, Trained
from scfast.errors import InputError, check_choice


def de(
    inputs: shared.Inputs,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="A .csv table, or an .h5ad for scanpy.")
    ],
    groupby: Annotated[
        str, Option(help="A column of the data's obs, or else of the run's.")
    ] = "leiden",
    run: Annotated[
        Path | None, Option(help="A run or model folder, of these cells or others.")
    ] = None,
    method: Annotated[
        str | None, Option(help="For cells: model (the default with --run) or wilcoxon.")
    ] = None,
    groups: Annotated[
        list[str] | None, Option("--group", help="Test only this group; may be repeated.")
    ] = None,
    reference: Annotated[
        str | None, Option(help="The group to compare with. Default: the rest.")
    ] = None,
    sample_key: Annotated[
        str | None, Option(help="The column of samples or donors, which are then the replicates.")
    ] = None,
    design: Annotated[
        str | None, Option(help="For samples: a formula, such as '~ donor + condition'.")
    ] = None,
    within: Annotated[
        str | None, Option(help="Test each value of this column, such as a cell type, separately.")
    ] = None,
    replicates: Annotated[
        str, Option(help="samples, cells, or auto: samples if the groups are a property of them.")
    ] = "auto",
    min_cells: Annotated[
        int, Option(help="For samples: leave out one with fewer cells in a comparison.")
    ] = 10,
    threshold: Annotated[
        float | None,
        Option(help="The log2 fold change to exceed (default: 0 for samples, 0.25 for model)."),
    ] = None,
    max_cells: Annotated[
        int | None, Option(help="For model: sample a larger group down to this (default 20,000).")
    ] = None,
    seed: shared.Seed = 0,
    layer: shared.Layer = None,
    fractional: shared.Fractional = False,
    metadata: shared.Metadata = None,
    genome: shared.Genome = None,
    orientation: shared.Orientation = None,
    cell_names: shared.CellNames = None,
    gene_names: shared.GeneNames = None,
    min_overlap: MinOverlap = 0.8,
    adapt: Adapt = False,
    max_memory: shared.MaxMemory = None,
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
    quiet: shared.Quiet = False,
) -> None:
    """Find the genes that differ between groups of samples, or of cells."""
    flags, method = dict(locals()), method or ("model" if run else "wilcoxon")
    check_choice("--method", method, ("model", "wilcoxon"))
    check_choice("The output's suffix", output.suffix.lower(), (".csv", ".h5ad"))
    if method == "model" and run is None:
        raise InputError("The method model needs --run.")
    if within is not None and output.suffix.lower() != ".csv":
        raise InputError("scanpy's layout cannot hold a test for each --within. Write a .csv.")
    from scfast.analysis import marker_files
    from scfast.analysis.de_plan import DeOptions, DePlan
    from scfast.analysis.run_columns import RunColumns
    from scfast.data.counts import open_as
    from scfast.files import check_not_input, check_output
    from scfast.model import load
    from scfast.run_files import files_of

    check_output(output, overwrite)
    model = load(run, device=device) if run else None
    counts = open_as(inputs, shared.reading(flags), model.origin.layer if model else None)
    counts = model.open(counts) if model else counts
    check_not_input(output, [*counts.protected, *(files_of(run) if run else ())])
    run_columns = RunColumns(counts, run, model)
    labels = run_columns.read_groups(groupby)
    marker_files.check_storable(output, labels)
    flags["groupby"] = labels
    for name in ("sample_key", "within"):
        flags[name] = None if flags[name] is None else run_columns.read_column(flags[name])
    options = DeOptions(**{name: flags[name] for name in DeOptions.__dataclass_fields__})
    plan = DePlan(counts, options, list(model.covariates.categories) if model else [])
    if model and adapt and method == "model" and plan.sample_key is None:
        model = model.adapt(
            counts, min_overlap=min_overlap, seed=seed, max_memory=max_memory, progress=not quiet
        )
    table = plan.run(model if method == "model" else None)
    marker_files.write(output, table, labels)
    if not quiet:
        found = f"{(table['pvals_adj'] < 0.05).sum():,} of {len(table):,}"
        print(f"{found} tests pass at a false discovery rate of 0.05; see {output}")
        if plan.sample_key is None:
            print("Cells are the replicates: the tests describe these cells, not other samples.")
        else:
            print(f"The replicates are the samples of {plan.sample_key!r}.")


def report(
    run: Annotated[Path, Argument(help="A finished run.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.html", help="Default: RUN/report.html.")
    ] = None,
    overwrite: shared.Overwrite = False,
) -> None:
    """Write a run's report: one HTML file that opens offline."""
    from scfast.files import check_not_input, check_output
    from scfast.report.page import report_run
    from scfast.run_files import REPORT, files_of

    output = output or run / REPORT
    check_output(output, overwrite)
    check_not_input(output, [path for path in files_of(run) if path.name != REPORT])
    report_run(run, output)
    print(f"The report is {output}")


def export(
    run: Trained,
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="The SavedModel.")],
    overwrite: shared.Overwrite = False,
) -> None:
    """Write the encoder as a TensorFlow SavedModel, which runs with no scfast."""
    from scfast.interop.export import export as write
    from scfast.model import load

    write(load(run, device="cpu"), output, overwrite=overwrite)
    print(f"The encoder is in {output}")
