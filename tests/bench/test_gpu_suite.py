"""`scfast bench gpu` on the CPU, and the parts of it that only a GPU otherwise runs."""

import json
import math
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from scipy import sparse

from scfast.data.simulate import SimulatedAtlas
from scfast_bench.gpu import datasets, plan
from scfast_bench.gpu.summary import summarise_records


def test_every_part_runs_on_the_cpu_and_resumes(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("SCFAST_BACKEND", "jax")
    monkeypatch.delenv("SCFAST_DATA", raising=False)
    monkeypatch.setattr(plan, "_CACHE_VARIABLES", ())  # compiling every kernel takes a minute
    command = "bench", "gpu", "--device", "cpu", "--cells", 2000, "-o", "gpu.json"
    command += "--peer-python", sys.executable
    status, text = cli(*command, "--timeout", 1)
    assert (status, "did not pass" in text) == (1, True)
    status, text = cli(*command, "--resume")
    assert status == 0, text + (tmp_path / "gpu.log").read_text()
    results = json.loads((tmp_path / "gpu.json").read_text())
    for name, record in results["jobs"].items():
        is_baseline = "/pytorch/" in name or "/scvi-tools/" in name
        is_skipped = name.startswith(("sanitizer", "precision"))
        if not (is_baseline and find_spec("torch")):
            assert record["status"] == ("skipped" if is_baseline or is_skipped else "passed"), name
    summary = results["summary"]
    assert set(summary["graph, trained: seconds"]) >= {"knn", "leiden", "umap"}
    assert summary["graph, trained: labels repeat"] is True
    assert summary["atlas, long"]["best_ari"] > 0.3
    jobs = {name: record.get("results") for name, record in results["jobs"].items()}
    assert math.ceil(jobs["atlas/long"]["epochs"] / 10) == jobs["atlas/default"]["warm"]["epochs"]
    assert jobs["stream/streamed"]["train_elbo"] == jobs["stream/resident"]["train_elbo"]

    assert cli(*command, "--resume", "--only", "atlas")[0] == 0
    assert json.loads((tmp_path / "gpu.json").read_text())["jobs"] == results["jobs"]
    assert cli(*command)[0] == 2
    status, text = cli(*command, "--resume", "--cells", 3000)
    assert (status, "has cells 2000, not 3000" in text) == (2, True)


def test_the_device_sampler_has_the_distribution_of_the_cpu_sampler(monkeypatch):
    monkeypatch.setattr(datasets, "_ENTRIES_PER_CHUNK", 100_000)
    atlas = SimulatedAtlas(30_000, 40, 3, 2, 2, cycling=1 / 3, depth=50, seed=0)
    actual = sparse.vstack(list(datasets.sample_chunks(atlas, np))).toarray()
    expected = sparse.vstack(list(atlas.chunks())).toarray()
    for threshold in (0, 2, 20):
        shares = [(counts > threshold).mean(axis=0) for counts in (actual, expected)]
        np.testing.assert_allclose(*shares, atol=0.015)
    assert np.corrcoef(actual.sum(axis=1), atlas.obs["library_size"])[0, 1] > 0.7


def test_a_baseline_is_credited_with_its_fastest_setup_at_the_same_batch_size():
    speeds = {
        "train/scfast/1024": 600,
        "train/scvi-tools/1024/dense": 2,
        "train/scvi-tools/1024/resident": 3,
        "train/scvi-tools/10240/resident": 50,
        "train/pytorch/1024": 400,
    }
    records = {name: {"results": {"cells_per_second": x}} for name, x in speeds.items()}
    summary = summarise_records(records | {"train/scfast/2048": {"status": "not started"}})
    assert summary["train, batch 1024: speed-up over scvi-tools"] == pytest.approx(200)
    assert summary["train, batch 1024: speed-up over pytorch"] == pytest.approx(1.5)
