import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import scfast
from helpers import adata_of
from scfast import InputError, memory
from scfast.engine import needs
from scfast.monitor import Monitor
from scfast.options import Options
from scfast.training import run_training


def test_sizes():
    sizes = "3GB", "3 gb", "500M", "1.5GiB", 4096, 2e9
    assert [*map(memory.read_size, sizes)] == [3e9, 3e9, 5e8, 1.5 * 2**30, 4096, 2e9]
    for wrong in ("lots", "-1GB", "3 GBs", True):
        with pytest.raises(InputError, match="such as 8GB"):
            memory.read_size(wrong)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 2e9, "memory.max": 9e9}),
        ("0::/host/path", {"memory.high": 2e9}),  # as a container sees it
        ("5:cpu:/a\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 2e9}),
    ],
)
def test_the_limit_of_a_cgroup_holds(membership, files, tmp_path, monkeypatch):
    for name, value in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value if isinstance(value, str) else int(value)}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "held", lambda: 10**8)
    assert [memory.Budget.choose(size).limit for size in (None, "50GB", "1GB")] == [18e8, 18e8, 1e9]


def test_too_little_memory_is_refused_before_the_counts_are_read(cli, small_file, monkeypatch):
    monkeypatch.setattr("scfast.data.counts.canonical", None)
    status, text = cli("train", small_file, "-o", "run", "--max-memory", "100MB")
    assert (status, "the limit is 100 MB" in text) == (2, True)
    monkeypatch.setattr(needs, "_GRAPH_PER_CELL", 10**10)
    status, text = cli("train", small_file, "-o", "run")
    assert (status, "--no-cluster" in text) == (2, True)
    with pytest.raises(InputError, match="Training on 600 cells"):
        scfast.train(small_file, n_hidden=10**6)


def test_counts_stream_exactly_when_they_do_not_fit(small, small_file, stores, monkeypatch):
    monkeypatch.setattr(memory, "held", lambda: 0)
    monkeypatch.setattr(needs.Needs, "training", lambda *_: 10**9)
    monkeypatch.setattr("scfast.loading.window_bytes", lambda: 0)
    for extra, streamed in ((0, False), (-1, True)):
        options = Options(epochs=1, max_memory=10**9 + 8 * small.X.nnz + extra)
        loaded = run_training(small_file, options, Monitor()).loaded
        assert (loaded.cells.counts.in_memory is None) == streamed == any(stores.iterdir())


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_matrix, np.asarray])
def test_a_layer_is_packed_in_memory_that_does_not_follow_its_size(form, tmp_path, monkeypatch):
    sizes = {
        "matrix.CHUNK_VALUES": 20_000,
        "sorter.RUN_VALUES": 80_000,
        "disk.SCRATCH_IN_MEMORY": 0,
    }
    for name, size in (
        sizes
        | {
            "packed.WINDOW_VALUES": 40_000,
            "packed.BLOCK_VALUES": 9_000,
            "preparation._MOST_KEPT": 0,
        }
    ).items():
        monkeypatch.setattr(f"scfast.data.{name}", size)
    peaks = []
    for n in (2_000, 2_000, 8_000):  # the first may compile
        adata = adata_of(sparse.csr_matrix((n, 500)))
        adata.layers["counts"] = form(np.random.default_rng(0).poisson(2, (n, 500)).astype("f"))
        adata.write_h5ad(tmp_path / "a.h5ad")
        tracemalloc.start()
        scfast.pack(tmp_path / "a.h5ad", layer="counts", n_top_genes=400)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[2] - peaks[1]) / 6_000 < 400  # bytes a cell, where its counts have 3,500


@pytest.mark.filterwarnings("ignore:Labels come from", "ignore:Most of the query")
@pytest.mark.parametrize("job", ["annotate", "annotate by embedding", "de", "wilcoxon"])
def test_answers_take_memory_that_does_not_follow_the_counts(job, small, tmp_path, monkeypatch):
    for name, size in {
        "data.matrix.CHUNK_VALUES": 20_000,
        "data.packed.WINDOW_VALUES": 100_000,
        "engine.outputs._ROWS": {"cpu": 512, "cuda": 512},
        "metrics.residuals._LANDMARKS": 200,
        "transfer._VOTE_CHUNK_SIZE": 500,
        "labeling.query._MAX_WINDOW_SIZE": 600,
        "analysis.wilcoxon._LEAST_ROOM": 0,
        "memory.held": lambda: 0,
    }.items():
        monkeypatch.setattr(f"scfast.{name}", size)
    model, path = scfast.train(small, labels_key="cell_type", epochs=1), tmp_path / "a.h5ad"
    jobs = {
        "annotate": lambda: model.annotate(path),
        "annotate by embedding": lambda: replace(model, expression_reference=None).annotate(path),
        "de": lambda: scfast.analysis.de(path, "cell_type", model),
        "wilcoxon": lambda: scfast.analysis.de(path, "cell_type", max_memory="4MB"),
    }
    peaks = []
    for n in (2_400, 2_400, 9_600):  # the first may compile
        adata = adata_of(
            sparse.csr_matrix(np.random.default_rng(0).poisson(2, (n, 200)), dtype="f")
        )
        adata.var_names, adata.obs["cell_type"] = small.var_names, np.arange(n) % 3
        adata.write_h5ad(path)
        tracemalloc.start()
        jobs[job]()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (peaks[2] - peaks[1]) / 7_200 < 400  # bytes a cell, where its counts have 1,400
