import math
import sys

import pandas as pd
import pytest

import scfast
from scfast.cli import app
from scfast_bench.commands import Cost
from scfast_bench.features import cases
from scfast_bench.features.command_lines import COMMANDS
from scfast_bench.features.functions import FUNCTIONS, SCVI
from scfast_bench.features.worker import Worker

SCRIPT = """
import threading
from scfast_bench.peers import gauge
features = {
    "fills": lambda latent: b"x" * latent,
    "waits": lambda: threading.Event().wait(),
    "fails": lambda: print("noise") or 1 / 0,
}
gauge.serve(features, gauge.Fixtures)
"""


def test_a_worker_measures_memory_and_outlives_a_cut_off_and_a_failure(tmp_path):
    worker = Worker([sys.executable, "-c", SCRIPT], tmp_path / "log")
    case = {"latent": 80_000_000, "folder": ""}
    assert worker.time("waits", case, 0.05).seconds == math.inf
    assert worker.time("fails", case, None).failure.startswith("ZeroDivisionError")
    assert worker.time("fills", case, None).megabytes == pytest.approx(80, abs=5)
    assert worker.time("fills", case | {"latent": 1}, None).megabytes < 5
    worker.close()


def test_every_command_and_every_named_peer_is_timed():
    from scfast_bench.peers.scanpy_features import FEATURES

    commands = {command.callback.__name__ for command in app.registered_commands}
    timed_commands = {command.line.split()[0].replace("-", "_") for command in COMMANDS.values()}
    assert commands <= timed_commands
    assert {name for name, f in FUNCTIONS.items() if f.peer not in ("", SCVI)} == set(FEATURES)
    timed = " ".join(FUNCTIONS)
    left = {
        name for m in (scfast.analysis, scfast.metrics) for name in m.__all__ if name not in timed
    }
    assert left == {"Score", "rank_genes_groups"}


def test_the_table(cli, monkeypatch, tmp_path, small_file):
    monkeypatch.setattr(cases.Case, "write", lambda _, path: path.symlink_to(small_file))
    only = "--only", "open_counts*", "--only", "scfast --help", "--case", cases.COLD
    frozen = scfast.load(__file__.replace("bench/test_features.py", "frozen/format-1/run"))
    frozen.save(tmp_path / "3,000-cells/run/model")
    status, text = cli("bench", "features", *only, "--folder", tmp_path, "-o", "out.csv")
    table = pd.read_csv("out.csv", index_col="feature")
    assert (status, list(table.index)) == (0, ["scfast --help", "open_counts, to_csr"]), text
    assert (table[["first seconds", "seconds"]] > 0).all(axis=None)
    assert table["peer"].iloc[1] == "anndata"
    assert table["ratio"].iloc[1] > 0

    more = "--only", "metrics.pcr", "--no-peer", "--folder", tmp_path, "-o", "out.csv", "--resume"
    monkeypatch.setattr(cases.Case, "write", lambda *_: None)
    monkeypatch.setattr(Worker, "time", lambda *_: Cost(7.0, 1.0))
    status, text = cli("bench", "features", *only, *more)
    assert status == 0, text
    resumed = pd.read_csv("out.csv", index_col="feature")["seconds"]
    assert resumed.to_dict() == table["seconds"].to_dict() | {"metrics.pcr": 7}
