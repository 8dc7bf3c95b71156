"""Options that several commands share, and settings from `--config` and `--set`."""

import tomllib
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from scfast.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

    from scfast.data.formats.source import Reading

Inputs = Annotated[
    list[Path],
    Argument(
        metavar="INPUT...",
        help="Raw counts: h5ad, zarr, 10x, STARsolo, kallisto, loom, CSV, TSV or a packed store.",
    ),
]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
Seed = Annotated[int, Option(help="Of every random choice.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show only warnings and errors.")]


def _reading(help_: str, *flags: str, **more: Any) -> Any:
    return Option(*flags, help=help_, rich_help_panel="Reading", **more)


def _filter(help_: str) -> Any:
    return Option(help=help_, rich_help_panel="Filters, which flag cells and keep their rows")


Layer = Annotated[str | None, _reading("The matrix of counts: a layer's name, raw, or X.")]
Fractional = Annotated[
    bool, _reading("Accept estimated counts that are not whole numbers.", "--fractional")
]
Metadata = Annotated[
    list[Path] | None,
    _reading("A table of cells to join by name; or repeat it, once for each input."),
]
Genome = Annotated[str | None, _reading("The genome to keep, where an input has several.")]
Orientation = Annotated[str | None, _reading("cells-by-genes or genes-by-cells, for a table.")]
CellNames = Annotated[str | None, _reading("The obs column or loom attribute that names cells.")]
GeneNames = Annotated[str | None, _reading("The var column or loom attribute that names genes.")]
MinGenes = Annotated[int | None, _filter("The fewest genes that a cell may have.")]
MaxGenes = Annotated[int | None, _filter("The most genes that a cell may have.")]
MinCounts = Annotated[int | None, _filter("The fewest counts that a cell may have.")]
MaxCounts = Annotated[int | None, _filter("The most counts that a cell may have.")]
MaxMito = Annotated[float | None, _filter("The largest mitochondrial share, such as 0.2.")]
MinCells = Annotated[int | None, _filter("Choose only genes that are counted in this many cells.")]
BatchKey = Annotated[
    str | None, Option(help="The obs column of batches, or the word 'file' for each input's name.")
]
TopGenes = Annotated[
    int | None, Option(help="Variable genes to keep (default 2000); 0 keeps every gene.")
]
MaxMemory = Annotated[
    str | None, Option(metavar="SIZE", help="Such as 8GB. Default: 90% of what the job can have.")
]
Config = Annotated[
    Path | None, Option(metavar="FILE.toml", help="Options and settings; flags win over it.")
]
Json = Annotated[
    Path | None, Option("--output", "-o", metavar="OUT.json", help="Save the figures.")
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="Any keyword of scfast.train, such as n_latent=20."),
]


def read_config(path: Path | None) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig")) if path else {}
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"Cannot read {path} as TOML in UTF-8: {error}") from error
    return {name.replace("-", "_"): value for name, value in table.items()}


def _value(text: str) -> Any:
    if "," in text:
        values = [_value(part.strip()) for part in text.split(",")]
        if all(value == "auto" or not isinstance(value, str) for value in values):
            return values
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text


def read_assignments(assignments: list[str] | None) -> dict[str, Any]:
    values = {}
    for assignment in assignments or ():
        name, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, such as n_latent=20, not {assignment!r}.")
        values[name.strip().replace("-", "_")] = _value(text.strip())
    return values


def keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `scfast.train`, from a command's arguments, `--set` and `--config`."""
    from scfast.options import Options

    values = read_config(flags["config"]) | read_assignments(flags["assignments"])
    for name, value in flags.items():
        if name in Options.__dataclass_fields__ and value is not None and value is not False:
            values[name] = value
    return values


def record[Record: DataclassInstance](kind: type[Record], flags: dict[str, Any]) -> Record:
    """A dataclass, from the arguments of a command that have the names of its fields."""
    return kind(**{f.name: flags[f.name] for f in fields(kind) if f.name in flags})


def reading(flags: dict[str, Any]) -> "Reading":
    from scfast.data.formats.source import Reading

    return record(Reading, flags)
