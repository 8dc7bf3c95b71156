"""The files of a run: `model/`, `embedding.h5ad`, `history.csv`, `metrics.json` and a report."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from scfast.errors import InputError
from scfast.files import check_not_input, check_output
from scfast.storage import FILES as MODEL_FILES
from scfast.storage import check_model_folder

FORMAT_VERSION = 1
CHECKPOINT, REPORT = "checkpoint.npz", "report.html"
RESULTS = METRICS, EMBEDDING, HISTORY = "metrics.json", "embedding.h5ad", "history.csv"
# Entries of the embedding's `uns`. The two tables describe the clusters of obs["leiden"].
MARKERS_KEY = "scfast_markers"
INTEGRATION_CHECK_KEY = "scfast_integration_check"
SAMPLE_LAYOUTS_KEY = "scfast_sample_layouts"


def files_of(run: Path) -> list[Path]:
    """Of a run or a model folder."""
    own = [folder / name for folder in (run, run / "model") for name in MODEL_FILES]
    return own + [run / name for name in (*RESULTS, REPORT, CHECKPOINT)]


def check_run(run: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Only a run's own files count: others in the folder are never touched."""
    if (run / CHECKPOINT).exists() and not overwrite:
        raise InputError(
            f"{run} holds an unfinished run. Go on with --resume, or start again with --overwrite."
        )
    check_model_folder(run / "model", overwrite)
    for name in (*RESULTS, REPORT, CHECKPOINT):
        check_output(run / name, overwrite)
        check_not_input(run / name, inputs)


def read_metrics(run: Path) -> dict[str, Any]:
    path = run / METRICS
    if not path.exists():
        raise InputError(f"{run} is not a finished run: it has no metrics.json.")
    try:
        return dict(json.loads(path.read_text("utf-8")))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is truncated or corrupt: {error}.") from error
