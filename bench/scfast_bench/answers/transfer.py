"""Label transfer to a batch that the model has not seen, beside scANVI with scArches."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import anndata
import numpy as np
import pandas as pd

from scfast.data.counts import open_counts
from scfast.data.covariates import batch_codes
from scfast.data.h5ad import write_h5ad
from scfast.data.survey import N_TOP_GENES, choose_genes
from scfast.metrics.sparse_rows import log_normalise
from scfast_bench.commands import run_command, run_python
from scfast_bench.peer import Peer
from scfast_bench.protocols import half_of
from scfast_bench.results import Results, hardware

STORED = Path(__file__).parents[1] / "peers" / "scanvi.json"
_BINS = 10
_SCRIPT = """
import sys, scfast
reference, query, batch, labels, device = sys.argv[1:]
scfast.train(reference, batch_key=batch, labels_key=labels, device=device).annotate(query)
"""


class Case(NamedTuple):
    batch_key: str
    held_out: str
    labels_key: str


CASES = {
    "baron_mouse": Case("batch", "mouse1", "cell_type"),
    "mixology": Case("batch", "dropseq", "cell_type"),
    "kang_ifnb": Case("condition", "stimulated", "cell_type_fine"),
}


@contextmanager
def files(folder: Path, name: str) -> Iterator[tuple[Path, Path, pd.Series]]:
    """The reference, the query with no labels, and those labels."""
    adata, case = anndata.read_h5ad(folder / f"real/{name}.h5ad"), CASES[name]
    held = (adata.obs[case.batch_key] == case.held_out).to_numpy()
    reference, query = adata[~held].copy(), adata[held].copy()
    truth, query.obs = query.obs[case.labels_key], query.obs[[case.batch_key]]
    with TemporaryDirectory() as scratch:
        paths = Path(scratch) / "reference.h5ad", Path(scratch) / "query.h5ad"
        write_h5ad(reference, paths[0])
        write_h5ad(query, paths[1])
        yield *paths, truth


def compute_calibration_error(is_correct: Any, confidence: Any) -> float:
    """The expected calibration error, in bins of equal width."""
    bins = (confidence * _BINS).astype(int).clip(max=_BINS - 1)
    return float(np.abs(np.bincount(bins, is_correct - confidence)).sum() / len(bins))


def scores(truth: pd.Series, labels: Any, part: str, confidence: Any = None) -> Results:
    own = half_of(len(truth), part)
    right = pd.Series(np.asarray(labels, str) == truth.to_numpy(str))[own]
    by_type = right.groupby(truth.to_numpy(str)[own]).mean()
    found = {"accuracy": right.mean(), "mean over types": by_type.mean()}
    if confidence is not None:
        found["calibration error"] = compute_calibration_error(
            right.to_numpy(), np.asarray(confidence)[own]
        )
    return {name: float(value) for name, value in found.items()}


def ours(folder: Path, name: str, part: str, device: str) -> Results:
    """Both commands, each from start to exit."""
    case = CASES[name]
    with files(folder, name) as (reference, query, truth):
        run, out = query.with_name("run"), query.with_name("out.h5ad")
        keys = "--batch-key", case.batch_key, "--labels-key", case.labels_key, "--device", device
        seconds = run_command("train", reference, "-o", run, *keys, "--no-cluster", "--no-report")
        seconds += run_command("annotate", run, query, "-o", out, "--device", device)
        obs = anndata.read_h5ad(out).obs
    return scores(truth, obs["predicted_label"], part, obs["confidence"]) | {"seconds": seconds}


def one_process(folder: Path, name: str, device: str) -> float:
    """The seconds of the same from Python, from start to exit, as the peer is run."""
    with files(folder, name) as (reference, query, _):
        keys = CASES[name].batch_key, CASES[name].labels_key
        return run_python("-c", _SCRIPT, reference, query, *keys, device)


def run_logistic_regression(folder: Path, name: str, part: str) -> Results:
    """scikit-learn's defaults on the log-normalised counts of the same 2,000 genes."""
    from sklearn.linear_model import LogisticRegression

    case = CASES[name]
    with files(folder, name) as (reference_path, query_path, truth):
        reference = open_counts(reference_path)
        genes = choose_genes(reference, N_TOP_GENES, batch_codes(reference.obs, case.batch_key))
        reference_features, query_features = (
            log_normalise(counts.to_csr(), 1e4)[:, genes]
            for counts in (reference, open_counts(query_path))
        )
    classifier = LogisticRegression(max_iter=1000)
    classifier.fit(reference_features, reference.obs[case.labels_key])
    return scores(truth, classifier.predict(query_features), part)


def theirs(folder: Path, name: str, peer: Peer | None, device: str) -> Results:
    """On the test cells. With no peer to run, it is the stored run."""
    if peer is None:
        return dict(json.loads(STORED.read_text())[name])
    with files(folder, name) as (reference, query, truth):
        job = CASES[name]._asdict() | {"query": str(query), "device": device}
        result = peer.run("transfer", reference, **job)
    record = {"seconds": result["seconds"], "versions": result["versions"], "hardware": hardware()}
    return scores(truth, result["labels"], "test") | record
