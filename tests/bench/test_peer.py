import json
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd

from scfast_bench import quality, scores, throughput
from scfast_bench.profiling import KernelEvent, summarise_kernels
from scfast_bench.protocols import EVALUATIONS


def test_the_peer_is_credited_with_its_fastest_setup_and_not_charged_for_warming_up():
    class Peer:
        def run(self, _kind, _path, runs, **_):
            timed = ({"epoch_seconds": [50, *[2 - run["dense"]] * 3]} for run in runs)
            failed = {"failed": "no compiler"}
            runs = [failed if run["compile"] else t for run, t in zip(runs, timed, strict=True)]
            return {"runs": runs, "versions": {}}

    result, cut_short = throughput.theirs(Peer(), None, 1000, [8, 2], device="cpu")
    assert (result["setup"], result["median"], cut_short["median"]) == ("dense", 1000, 320)
    assert result["setups"]["dense + compile"] == {"failed": "no compiler"}


def test_a_gpu_table_has_both_baselines_and_the_profile(monkeypatch, capsys):
    class Peer:
        def run(self, _kind, _path, script="scvi_job.py", **job):
            versions = {"versions": {"torch": "2.11", "scvi-tools": "1.5"}}
            if script == "pytorch_job.py":
                assert (job["settings"]["n_hidden"], job["batch_size"]) == (7, 50)
                timing = {"cells_per_epoch": 100, "epoch_seconds": [9, 0.25], "epoch_losses": []}
                return timing | versions
            return {"runs": [{"epoch_seconds": [9, 2]} for _ in job["runs"]]} | versions

    profile = summarise_kernels([KernelEvent("scfast_gather", 0, 1000)], 1)
    profile["untraced_step_microseconds"] = 1
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setattr(throughput, "fused_runtime", lambda device: SimpleNamespace(device=device))
    monkeypatch.setattr(throughput, "ours", lambda *_: {"median": 1000, "stage_seconds": {}})
    monkeypatch.setattr(throughput.profiling, "profile_training", lambda *_: profile)
    network = {"n_hidden": 7, "n_layers": 1}
    workload = throughput.Workload(100, 20, None, None, (50,), network, "cuda")
    throughput.show(throughput.measure(workload, Peer(), profile=True))
    text = capsys.readouterr().out
    assert re.findall(r"ratio +(\S+)", text) == ["20.0x", "2.5x"]
    assert "scfast_gather" in text


def test_stored_runs_say_where_they_came_from():
    stored = json.loads(quality.STORED.read_text())
    assert set(stored) == {*EVALUATIONS, quality.TIME}
    assert all({"versions", "hardware", "split", "scores"} <= set(run) for run in stored.values())
    assert all(stored[name]["split"] == EVALUATIONS[name].split for name in EVALUATIONS)


def test_purity_leaves_out_the_cell_itself():
    z = np.concatenate([np.arange(16.0), 1000 + np.arange(16.0)])[:, None]
    labels = pd.Series(["odd"] + ["a"] * 15 + ["b"] * 16)
    np.testing.assert_allclose(scores.purity(z, labels), [0] + [14 / 15] * 15 + [1] * 16)
