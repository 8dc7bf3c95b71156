import json
import time

import pytest
from sklearn.manifold import trustworthiness

from helpers import blobs
from scfast_bench import graph_tasks
from scfast_bench.peers.graph_tools import Cells
from scfast_bench.timing import PeerProcess


def test_a_peer_is_cut_off_and_the_next_still_runs():
    process = PeerProcess(cutoff=3)
    assert process.time(time.sleep, (600,), (0,), None) is None
    assert process.time(abs, (-2,), (0,), None).result == 2
    process.close()


def test_trustworthiness_is_scikit_learns():
    z = blobs(300)[0]
    found = graph_tasks.trustworthiness(Cells(z, None, None), z[:, :2])
    assert found == pytest.approx(trustworthiness(z, z[:, :2], n_neighbors=15), abs=1e-4)


def test_the_command_runs_without_peers(cli, tmp_path):
    options = "--cells", 1000, "--data", "blobs", "--no-peer", "-o", "out.json"
    status, text = cli("bench", "graph", *options, "--only", "knn", "--only", "leiden")
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (status, "modularity" in text) == (0, True)
    assert [row["programs"]["scfast"][1] for row in rows] == pytest.approx([1, 0.96], abs=0.01)
