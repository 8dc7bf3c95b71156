"""The folder that stores a model: JSON and plain arrays."""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scfast.data.covariates import Covariates
from scfast.data.genes import Genes
from scfast.errors import InputError, TrainingError, listing
from scfast.files import check_output, replacing
from scfast.labeling.reference import ExpressionReference
from scfast.metrics.voting import Reference
from scfast.models.interface import Weights
from scfast.models.settings import FORMAT_1_SETTINGS, Settings

FORMAT_VERSION = 3
FILES = _DESCRIPTION, _ARRAYS = "model.json", "weights.npz"
_ARRAY_GROUPS = "weights", "statistics", "reference", "expression"


@dataclass(frozen=True)
class Origin:
    """How a model's training data was read, and how it was trained."""

    preset: str
    layer: str | None
    fractional: bool
    batch_key: str | None
    labels_key: str | None
    seed: int
    batch_size: int


_RECORDS = {"settings": Settings, "origin": Origin, "covariates": Covariates, "genes": Genes}


def check_model_folder(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        others = [item.name for item in path.iterdir() if item.name not in FILES]
        if others:
            raise InputError(
                f"{path} holds {listing(sorted(others), 5)}, which saving a model there would "
                "remove. Choose a new or empty folder."
            )
    check_output(path, overwrite, folder=True)


def write_model(path: Path, fields: Mapping[str, Any], overwrite: bool) -> None:
    """`fields` are those of a `Model`."""
    check_model_folder(path, overwrite)
    reference, history = fields["reference"], fields["history"]
    groups = {name: fields[name] for name in ("weights", "statistics")}
    if reference:
        groups["reference"] = {name: getattr(reference, name) for name in ("z", "codes", "unseen")}
    if expression := fields["expression_reference"]:
        groups["expression"] = expression.to_arrays()
    arrays = {f"{group}/{name}": x for group, each in groups.items() for name, x in each.items()}
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise TrainingError("The model's weights are not finite, so it was not saved.")
    description = {
        "format_version": FORMAT_VERSION,
        **{name: asdict(fields[name]) for name in _RECORDS},
        "labels": reference and reference.names,
        "reference_genes": expression and asdict(expression.genes),
        "history": {
            name: [None if pd.isna(x) else x for x in column]
            for name, column in history.to_dict("list").items()
        },
    }
    with replacing(path) as folder:
        folder.mkdir()
        (folder / _DESCRIPTION).write_text(json.dumps(description, indent=1), "utf-8")
        np.savez(folder / _ARRAYS, **arrays)


def read_model(path: Path) -> dict[str, Any]:
    """The fields of a `Model`, from its folder or a run."""
    folder = path if (path / _DESCRIPTION).exists() else path / "model"
    if not (folder / _DESCRIPTION).exists():
        raise InputError(f"{path} is neither a model folder nor a run: it has no {_DESCRIPTION}.")
    file = folder / _DESCRIPTION
    try:
        stored = json.loads(file.read_text("utf-8"))
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"it has format {stored['format_version']}, from a newer scfast")
        if stored["format_version"] == 1:
            stored["settings"] = FORMAT_1_SETTINGS | stored["settings"]
        fields: dict[str, Any] = {name: kind(**stored[name]) for name, kind in _RECORDS.items()}
        history = pd.DataFrame(stored["history"])
        history = history.astype(dict.fromkeys(history.columns[history.isna().all()], float))
        file = folder / _ARRAYS
        groups: dict[str, Weights] = {name: {} for name in _ARRAY_GROUPS}
        with file.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            for key in arrays:
                group, name = key.split("/")
                groups[group][name] = arrays[key]
        if len(groups["weights"]["encoder.0.kernel"]) != len(fields["genes"].names):
            raise InputError("it belongs to another model")
        cells, labels = groups.pop("reference"), stored.get("labels")
        fields["reference"] = Reference(labels, **cells) if labels else None
        expression = groups.pop("expression")
        if genes := stored.get("reference_genes"):
            fields["expression_reference"] = ExpressionReference.from_arrays(
                Genes(**genes), expression
            )
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{file} cannot be loaded: {error}.") from error
    return fields | groups | {"history": history}
