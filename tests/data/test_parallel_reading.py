"""Reading on many threads, and beside the backend's start."""

import threading
import zlib
from itertools import count

import h5py
import numpy as np
import pytest
from scipy import sparse

import scfast
from helpers import adata_of
from scfast.data import ahead, disk, preparation
from scfast.data.filters import Filters
from scfast.data.formats import store
from scfast.data.packed import pack
from scfast.data.rows import Rows
from scfast.data.survey import Choice, survey
from scfast.engine import team


@pytest.mark.usefixtures("tiny_buffers")
def test_the_thread_count_changes_no_gene_flag_or_digest(small, monkeypatch):
    monkeypatch.setattr(ahead, "n_threads", lambda: 5)
    small.X[::50, 3] = 5000  # outliers, which are clipped
    counts = scfast.open_counts(small)
    choice = Choice(60, filters=Filters(min_genes=int(np.median(small.X.getnnz(axis=1)))))
    batches = small.obs["batch"].cat.codes.to_numpy()
    serial = survey(counts, choice, batches)
    parallel = survey(counts, choice, batches, thread_count=5)
    assert parallel.genes == serial.genes
    assert parallel.quality.equals(serial.quality)
    expected = small.X[:, serial.genes.columns]
    packed = pack(parallel.chunks, expected.shape, disk.Scratch(), 5).loaded(5)
    assert (packed.in_memory.matrix(60) != expected[packed.rows]).nnz == 0
    expected.sort_indices()
    arrays = expected.data, expected.indices, np.diff(expected.indptr)
    assert packed.digest == "".join(f"{zlib.crc32(array):08x}" for array in arrays)


def test_slices_of_a_dataset_whose_chunks_are_partly_adjacent(tmp_path):
    values = np.arange(1003, dtype=np.int32)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        datasets = [file.create_dataset(name, (1003,), "i", chunks=(10,)) for name in "ab"]
        for start in range(0, 1003, 70):
            for dataset in datasets:
                dataset[start : start + 70] = values[start : start + 70]
                file.flush()
    with h5py.File(tmp_path / "a.h5") as file:
        vector = disk.unlocked(file["b"])
    for start, stop in [(0, 0), (0, 1003), (69, 71), (70, 140), (75, 75), (5, 999), (1003, 1003)]:
        np.testing.assert_array_equal(vector[start:stop], values[start:stop])


@pytest.mark.usefixtures("small_windows")
def test_whole_blocks_are_read_natively_and_checked(small, tmp_path):
    path = scfast.pack(small, tmp_path / "store.h5", n_top_genes=None)
    packed = store.read_store(path)[0]
    block_indices = np.array([0, 2, 3, (len(packed) - 1) // packed.block])
    indices = packed.list_block_cells(block_indices)
    out = Rows.empty(packed.lengths(indices), *packed.types)
    assert packed.try_read_blocks(block_indices, out)
    assert (out.matrix(small.n_vars) != small.X[packed.rows[indices]]).nnz == 0
    with h5py.File(path) as file:
        last_index_offset = file["indices"].id.get_offset() + file["indices"].nbytes - 1
    with path.open("r+b") as file:
        file.seek(last_index_offset)
        file.write(b"\xff")
    with pytest.raises(store.DamagedStoreError):
        packed.fill_blocks(block_indices, out)


def test_a_failed_backend_start_cancels_the_read_that_overlaps_it(monkeypatch):
    is_reading = threading.Event()

    def read_forever(*_):
        for _ in ahead.ahead(abs, count(), 1):
            is_reading.set()

    def fail_to_start(*_, **__):
        assert is_reading.wait(timeout=60)
        raise scfast.InputError("no device")

    monkeypatch.setattr(preparation, "survey", read_forever)
    monkeypatch.setattr(team, "select_runtime", fail_to_start)
    monkeypatch.setattr("scfast.loading._BACKEND_BYTES", 0)
    with pytest.raises(scfast.InputError, match="no device"):
        scfast.train(adata_of(sparse.csr_matrix(np.ones((5, 3)))))
