"""`scfast check-integration`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from scfast.cli import options as shared
from scfast.cli.apply import Adapt, MinOverlap, Trained


def check_integration(
    run: Trained,
    inputs: shared.Inputs,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.csv", help="Save the whole table.")
    ] = None,
    clusters_key: Annotated[
        str | None,
        Option(
            help="A column of the data's obs, or else of the run's. Default: the run's clusters "
            "if it has these cells, or else new ones."
        ),
    ] = None,
    batch_key: Annotated[str | None, Option(help="Batches. Default: the model's.")] = None,
    seed: Annotated[int | None, Option(help="Of new clusters. Default: the model's.")] = None,
    layer: shared.Layer = None,
    fractional: shared.Fractional = False,
    metadata: shared.Metadata = None,
    genome: shared.Genome = None,
    orientation: shared.Orientation = None,
    cell_names: shared.CellNames = None,
    gene_names: shared.GeneNames = None,
    min_overlap: MinOverlap = 0.8,
    adapt: Adapt = False,
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
) -> None:
    """Flag cells that differ from their cluster by far more than their batch's effect."""
    flags = dict(locals())
    from scfast.analysis import integration_check
    from scfast.analysis.run_columns import RunColumns
    from scfast.data.counts import open_as
    from scfast.files import check_not_input, check_output, write_csv
    from scfast.model import load
    from scfast.run_files import files_of

    model = load(run, device=device)
    counts = model.open(open_as(inputs, shared.reading(flags), model.origin.layer))
    if output:
        check_not_input(output, [*counts.protected, *files_of(run)])
        check_output(output, overwrite)
    run_columns = RunColumns(counts, run, model)
    if clusters_key is None:
        clusters = run_columns.read_clusters()
    else:
        clusters = run_columns.read_groups(clusters_key, allow_one_cluster=True)
    if adapt and clusters is None:
        model = model.adapt(counts, min_overlap=min_overlap, seed=seed or 0)
    table = integration_check.check_integration(
        counts,
        model,
        clusters_key=clusters,
        batch_key=batch_key,
        min_overlap=min_overlap,
        seed=seed,
    )
    if clusters is None:
        print(f"{run} has no clusters of these cells, so the cluster numbers below are new.")
    print(integration_check.format_check(table))
    if output:
        write_csv(output, table)
