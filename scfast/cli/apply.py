"""`scfast embed`, `scfast predict` and `scfast annotate`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from scfast.cli import options as shared
from scfast.errors import InputError

if TYPE_CHECKING:
    from scfast.data.counts import Counts
    from scfast.model import Model

Trained = Annotated[Path, Argument(help="A run, or a model folder.")]
Adapt = Annotated[bool, Option("--adapt", help="First learn the batches that are new.")]
Result = Annotated[Path, Option("--output", "-o", metavar="OUT.h5ad", help="The result.")]
MinOverlap = Annotated[
    float, Option(help="The share of the model's genes that the data must have.")
]


def _opened(flags: dict[str, Any]) -> tuple["Model", "Counts"]:
    from scfast.data.counts import open_as
    from scfast.files import check_not_input, check_output
    from scfast.memory import read_size
    from scfast.model import load
    from scfast.run_files import files_of

    output = flags["output"]
    if flags["max_memory"] is not None:
        read_size(flags["max_memory"])
    check_not_input(output, flags["inputs"])
    check_output(output, flags["overwrite"])
    model = load(flags["run"], device=flags["device"])
    counts = open_as(flags["inputs"], shared.reading(flags), model.origin.layer)
    check_not_input(output, [*counts.protected, *files_of(flags["run"])])
    return model, model.open(counts)


def _apply(flags: dict[str, Any], prediction: dict[str, Any] | None = None) -> None:
    from scfast.console import make_monitor
    from scfast.engine.prediction import Prediction
    from scfast.results import write_outputs

    (model, counts), output = _opened(flags), flags["output"]
    if flags["adapt"]:
        given = {"min_overlap": flags["min_overlap"], "seed": flags.get("seed", 0)}
        model = model.adapt(
            counts, **given, max_memory=flags["max_memory"], progress=not flags["quiet"]
        )
    kind = "counts" if prediction else model.level(flags["level"])
    outputs = model.stream(counts, kind, flags["min_overlap"], **prediction or {})
    asked = Prediction(**prediction) if prediction else None
    with closing(make_monitor(not flags["quiet"])) as monitor:
        monitor.note(f"Data: {len(counts.obs):,} cells\nDevice: {model.get_runtime()}")
        with monitor.stage(kind):
            obs = counts.obs_with(model.covariates.categories)
            write_outputs(output, model, obs, outputs, asked)
    result = "The predicted counts are X" if asked else 'The embedding is obsm["X_scfast"]'
    monitor.note(f"{result} in {output}")


def embed(
    run: Trained,
    inputs: shared.Inputs,
    output: Result,
    level: Annotated[
        str | None, Option(help="z1 or z2 (default), of a hierarchical model.")
    ] = None,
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
    """Embed cells with a trained model. The layer is by default the one that training read."""
    _apply(locals())


def predict(
    run: Trained,
    inputs: shared.Inputs,
    output: Result,
    changes: Annotated[
        list[str] | None,
        Option("--as", metavar="NAME=VALUE", help="Decode every cell with this covariate value."),
    ] = None,
    genes: Annotated[
        list[str] | None, Option("--gene", help="Give only this gene; may be repeated.")
    ] = None,
    library_size: Annotated[
        float | None,
        Option(help="Predict at this library, over the model's genes. Default: the cell's."),
    ] = None,
    draws: Annotated[
        int, Option(help="Average over so many samples of the posterior; 0 takes its mean.")
    ] = 0,
    sample: Annotated[
        bool, Option("--sample", help="Draw counts, in place of their means.")
    ] = False,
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
    """Write each cell's expected counts of the model's genes, as it is or in another condition."""
    flags = dict(locals())
    if wrong := [change for change in changes or () if "=" not in change]:
        raise InputError(f"--as takes NAME=VALUE, such as condition=stimulated, not {wrong[0]!r}.")
    asked = {name: flags[name] for name in ("genes", "library_size", "draws", "sample", "seed")}
    _apply(flags, asked | {"covariates": dict(change.split("=", 1) for change in changes or ())})


def annotate(
    run: Trained,
    inputs: shared.Inputs,
    output: Result,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column probability_LABEL for each label.")
    ] = False,
    seed: shared.Seed = 0,
    layer: shared.Layer = None,
    fractional: shared.Fractional = False,
    metadata: shared.Metadata = None,
    genome: shared.Genome = None,
    orientation: shared.Orientation = None,
    cell_names: shared.CellNames = None,
    gene_names: shared.GeneNames = None,
    min_overlap: MinOverlap = 0.8,
    max_memory: shared.MaxMemory = None,
    device: shared.Device = "auto",
    overwrite: shared.Overwrite = False,
    quiet: shared.Quiet = False,
) -> None:
    """Label cells from a model that was trained with --labels-key, and flag novel types."""
    from scfast.memory import Budget

    budget = Budget.choose(max_memory)
    model, counts = _opened(locals())
    from scfast.console import make_monitor
    from scfast.results import write_annotation
    from scfast.transfer import Transfer

    with closing(make_monitor(not quiet)) as monitor:
        transfer = Transfer(model, counts, min_overlap, seed, budget, monitor)
        transfer.check_embeddable()
        table = transfer.annotate(probabilities)
        write_annotation(output, model, counts.obs, table, transfer.embedding.z)
    monitor.note(
        f'The labels are obs["predicted_label"] in {output}; {table["novel"].sum():,} of '
        f"{len(table):,} cells are unlike the reference"
    )
