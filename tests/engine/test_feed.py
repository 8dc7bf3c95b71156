import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import scfast
from helpers import adata_of
from scfast.data.cells import Encoded
from scfast.data.rows import Room, Rows
from scfast.engine import feed, inference, resident, step
from scfast.engine.runtime import get_runtime


@pytest.fixture
def calls(monkeypatch):
    """What each call of the compiled loop is given, on the host."""
    seen, compiled = [], step.training_program

    def spy(*key):
        def program(state, cells, steps):
            seen.append((resident.Resident(*(np.array(x) for x in cells)), steps))
            return compiled(*key)(state, cells, steps)

        return program

    monkeypatch.setattr(step, "training_program", spy)
    return seen


def minibatches(calls):
    for cells, steps in calls:
        for i in range(steps.used):
            yield cells, steps.rows[i, : steps.sizes[i]]


@pytest.mark.backend
@pytest.mark.parametrize(("threads", "whole_block_devices"), [(1, set()), (3, {"cpu"})])
def test_disk_and_memory_give_the_same_bytes(
    small, small_file, small_windows, threads, whole_block_devices, monkeypatch
):
    monkeypatch.setitem(feed.READERS, "cpu", threads)
    monkeypatch.setattr(feed, "WHOLE_BLOCK_DEVICES", whole_block_devices)
    monkeypatch.setattr("scfast.data.ahead.n_threads", lambda: threads)
    options = {"batch_key": "batch", "covariates": ["s_activity"], "epochs": 3, "batch_size": 32}
    options |= {"stop_on": "davies-bouldin", "stop_resolutions": ["auto", 0.8], "validation": 0.3}
    held = scfast.train(small_file, **options)
    monkeypatch.setattr("scfast.engine.validation._HELD_PER_VALUE", 1e12)
    for data in (small_file, small):
        streamed = scfast.train(data, stream=True, **options)
        pd.testing.assert_frame_equal(streamed.history, held.history, check_exact=True)
        assert streamed.embed(small).tobytes() == held.embed(small).tobytes()


@pytest.mark.parametrize(
    ("seed", "whole_block_devices"), [(0, set()), (1, {"cpu"}), (2, set()), (3, {"cpu"})]
)
def test_each_cell_comes_once_an_epoch_with_its_own_counts_in_one_shape(
    seed, whole_block_devices, calls, small_windows, monkeypatch
):
    monkeypatch.setattr(feed, "WHOLE_BLOCK_DEVICES", whole_block_devices)
    rng = np.random.default_rng(seed)
    n = rng.integers(700, 1500)
    x = rng.poisson(rng.gamma(0.5, 2, (n, 1)), (n, 60))
    x[:, 0] = np.arange(n) + 1
    held, batches = rng.random(n) < [0, 0.1, 0.5, 0.9][seed], np.arange(n) % 3
    adata = adata_of(sparse.csr_matrix(x), batch=batches)
    parts = [adata[: n // 3], adata[n // 3 :]]
    scfast.train(parts, batch_key="batch", epochs=2, batch_size=50, validation=held, stream=True)
    assert len({tuple(a.shape for a in (*cells, steps.rows)) for cells, steps in calls}) == 1
    seen = []
    for cells, rows in minibatches(calls):
        used = cells.indptr[-1]
        window = Rows(cells.values[:used], cells.indices[:used], cells.indptr.astype(int)).matrix(
            60
        )
        np.testing.assert_array_equal(window[rows].toarray(), x[cells.ids[rows]])
        np.testing.assert_array_equal(cells.codes[rows, 0], batches[cells.ids[rows]])
        seen += cells.ids[rows].tolist()
    first, second = np.split(np.array(seen), 2)
    assert sorted(first) == sorted(second) == np.flatnonzero(~held).tolist()
    assert (first != second).mean() > 0.9


def test_a_sorted_file_trains_as_well_as_a_shuffled_one(tmp_path, calls, small_windows):
    counts = scfast.open_counts(
        scfast.simulate(tmp_path / "a.h5ad", 6000, 100, n_types=4, depth=20)
    )
    shuffled = adata_of(counts.to_csr(), **{k: counts.obs[k].array for k in ("batch", "cell_type")})
    groups = shuffled.obs.groupby(["batch", "cell_type"], observed=True).ngroup().to_numpy()
    spreads, elbos = [], []
    for order in (np.arange(6000), np.argsort(groups, kind="stable")):
        calls.clear()
        model = scfast.train(
            shuffled[order], batch_key="batch", epochs=4, batch_size=64, stream=True
        )
        tallies = [
            np.bincount(groups[order][c.ids[r]], minlength=16) for c, r in minibatches(calls)
        ]
        expected = np.mean(tallies, axis=0)
        spreads.append(np.mean((tallies - expected) ** 2 / (expected * (1 - expected / 64))))
        elbos.append(model.elbo(shuffled).mean())
    assert spreads == pytest.approx([1, 1], abs=0.1)  # as for independent draws
    assert elbos[1] == pytest.approx(elbos[0], abs=0.3)


def test_no_chunk_size_gives_inference_another_shape(model, small, monkeypatch):
    shapes, compiled, z = set(), inference._program, model.embed(small)

    def spy(*key):
        def program(parameters, cells, rows, *rest):
            shapes.add(tuple(tuple(x.shape) for x in (*cells, rows)))
            return compiled(*key)(parameters, cells, rows, *rest)

        return program

    monkeypatch.setattr(inference, "_program", spy)
    monkeypatch.setattr("scfast.data.packed.WINDOW_VALUES", 9_000)
    for size in (300, 7_777, 10**6):
        monkeypatch.setattr("scfast.data.matrix.CHUNK_VALUES", size)
        np.testing.assert_allclose(model.embed([small[:71], small[71:]]), z, atol=1e-5)
    assert len(shapes) == 1


@pytest.mark.backend
def test_a_window_keeps_its_memory_while_it_is_in_use():
    carrier, nothing = resident.Carrier(get_runtime("cpu")), np.empty((1, 0))

    def window(value):
        cargo = resident.Cargo(np.array([0, 4]), "fi", lambda out: out.data.fill(value))
        return carrier.window(cargo, np.array([0]), Encoded(nothing, nothing), Room(1, 64))

    kept = [window(1), window(2)]
    for value in range(3, 9):
        assert np.array(window(value).values)[0] == value
    assert [np.array(each.values)[0] for each in kept] == [1, 2]


def test_the_gpu_route_sends_compact_counts_from_pinned_memory_on_its_own_stream(monkeypatch):
    events, pinned = [], []

    class Device(np.ndarray):
        def set(self, host, stream):
            assert any(np.shares_memory(host, array) for array in pinned)
            assert (host.dtype, host.shape, stream) == (self.dtype, self.shape, own)
            self[...] = host
            events.append(f"copy {host.nbytes}")

    class Stream:
        def __enter__(self):
            events.append("enter")

        def __exit__(self, *_):
            events.append("exit")

        def synchronize(self):
            events.append("wait")

    def empty_pinned(size, dtype):
        pinned.append(np.empty(size, dtype))
        return pinned[-1]

    def adopt(array):
        events.append("adopt")
        return np.array(array)

    own, x = Stream(), sparse.csr_matrix([[0, 300, 1], [2, 0, 0]])
    cupy = SimpleNamespace(cuda=SimpleNamespace(Stream=lambda non_blocking: non_blocking and own))
    cupy.zeros = cupy.empty = lambda *shape: np.zeros(*shape).view(Device)
    monkeypatch.setitem(sys.modules, "cupyx", SimpleNamespace(empty_pinned=empty_pinned))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    runtime = SimpleNamespace(device="cuda", put=np.array, backend=SimpleNamespace(adopt=adopt))
    indptr, nothing = x.indptr.astype(np.int64), np.empty((2, 0))
    cargo = resident.Cargo(indptr, "HH", lambda out: Rows.of(x).copy_to(out, slice(None), indptr))
    cells = resident.carrier_for(runtime).window(
        cargo, np.arange(2), Encoded(nothing, nothing), Room(2, 5)
    )
    assert events == ["enter", "copy 6", "copy 6", "wait", "adopt", "adopt", "exit"]
    assert (cells.values.tolist(), cells.indices.tolist()) == ([300, 1, 2, 0, 0], [1, 2, 0, 0, 0])
    assert (cells.values.dtype, cells.indices.dtype) == (np.float32, np.uint32)


def test_sixty_thousand_genes_and_forty_thousand_batches():
    rng = np.random.default_rng(0)
    wide = sparse.random(64, 60_000, 0.01, "csr", random_state=0, data_rvs=np.ones)
    tall = adata_of(1 + rng.poisson(2, (80_000, 10)), batch=np.arange(80_000) // 2)
    tall_options = {"n_top_genes": 5, "batch_key": "batch", "batch_size": 4096}
    for adata, options in (
        (adata_of(wide), {"n_top_genes": None}),
        (tall, tall_options),
        # With a penalty, both cells of a batch can be swapped in the only epoch.
        (tall, tall_options | {"interaction_penalty": 0}),
    ):
        model = scfast.train(adata, epochs=1, n_hidden=8, stream=True, **options)
        assert np.isfinite(model.elbo(adata)).all()
    assert np.abs(model.weights["decoder.categories"]).max(axis=1).min() > 0
