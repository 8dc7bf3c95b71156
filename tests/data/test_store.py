import json
import os
import shutil
from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
from scipy import sparse

import scfast
from helpers import adata_of
from scfast import InputError, open_counts
from scfast.data.formats import store
from scfast.data.preparation import pack_view
from scfast.data.rows import Rows
from scfast.errors import WriteError


@pytest.fixture
def data(small_file, tmp_path):
    return Path(shutil.copy(small_file, tmp_path / "in.h5ad"))


def weights(data, **options):
    model = scfast.train(data, **{"batch_key": "batch", "epochs": 1} | options)
    return b"".join(array.tobytes() for array in model.weights.values())


@pytest.mark.parametrize("seed", range(8))
def test_any_cells_in_any_order_equal_scipys(seed, tmp_path, tiny_buffers, monkeypatch):
    monkeypatch.setattr("scfast.data.packed.BLOCK_VALUES", 40)
    monkeypatch.setattr("scfast.data.packed.WINDOW_VALUES", 200)
    rng = np.random.default_rng(seed)
    n, width, top = rng.integers(1, 200), [9, 70_000][seed % 2], [255, 256, 65_536, 9][seed // 2]
    x = sparse.random(n, width, min(3 / width, 1), "csr", np.float32, random_state=seed)
    x.data = np.ceil(x.data * top) + 0.25 * (top == 9)
    x.data[:1] = top
    counts = open_counts(adata_of(x), fractional=True)
    stored = store.read_store(scfast.pack(counts, tmp_path / "s.h5", n_top_genes=None))[0]
    assert [t.char for t in stored.types] == [
        "BHff"[seed // 2],
        "Hi"[int(x.indices.max() > 65_535)],
    ]
    fresh = pack_view(counts.view())
    for packed in (stored, stored.loaded(), fresh, fresh.spilled()):
        places = rng.integers(n, size=50)
        out = Rows.empty(packed.lengths(places), np.float32, np.int32)
        packed.fill(places, out)
        assert (out.matrix(width) != x[packed.rows[places]]).nnz == 0
        assert (sparse.vstack(list(packed.chunks(np.arange(n)))) != x[packed.rows]).nnz == 0
    assert (open_counts(tmp_path / "s.h5", fractional=True).to_csr() != x).nnz == 0
    with h5py.File(tmp_path / "s.h5") as file:  # anyone can read it
        arrays = file["data"][:], file["indices"][:], file["indptr"][:]
        assert (sparse.csr_matrix(arrays, x.shape) != x[file["rows"][:]]).nnz == 0


def test_a_store_is_reused_and_never_once_its_source_has_changed(data, stores, monkeypatch):
    expected = weights(data, n_top_genes=50)
    assert not list(stores.iterdir())  # it fits
    path = scfast.pack(data, batch_key="batch", n_top_genes=50)
    assert (path.parent, path.stat().st_mode & 0o077) == (stores, 0)
    with monkeypatch.context() as patch:
        patch.setattr("scfast.data.counts.canonical", None)  # the source cannot be read
        assert (
            weights(data, n_top_genes=50) == weights(data, n_top_genes=50, stream=True) == expected
        )
    assert weights(data, n_top_genes=51) != expected

    before = data.stat()
    with h5py.File(data, "a") as file:
        file["X/data"][:500] = 9
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert data.stat().st_size == before.st_size
    changed = weights(data, n_top_genes=50, stream=True)
    assert expected != changed == weights(anndata.read_h5ad(data), n_top_genes=50)
    assert list(stores.glob("*.h5")) == [path]


def test_a_store_follows_its_metadata_and_filters(data, small, tmp_path):
    small.obs[["batch"]].add_prefix("my_").to_csv(table := tmp_path / "cells.csv")
    options = {"metadata": table, "batch_key": "my_batch", "n_top_genes": 30}
    first = scfast.pack(data, **options)
    assert scfast.pack(data, **options, min_genes=50) != first
    genes = store.read_store(first)[1].genes
    small.obs[["cell_type"]].set_axis(["my_batch"], axis=1).to_csv(table)
    assert store.read_store(scfast.pack(data, **options))[1].genes != genes


def test_a_named_store_stands_for_its_inputs(cli, data, tmp_path):
    options = "--batch-key", "batch", "--n-top-genes", 50, "--min-genes", 50
    assert cli("pack", data, "-o", "s.h5", *options)[0] == 0
    assert (
        cli("pack", data, "-o", "s.h5")[0] == cli("pack", data, "-o", data, "--overwrite")[0] == 2
    )
    assert cli("train", data, "-o", "direct", "--epochs", 1, *options)[0] == 0
    assert cli("train", "s.h5", "-o", "packed", "--epochs", 1, *options[:2])[0] == 0
    for name in ("embedding.h5ad", "model/model.json", "model/weights.npz"):
        assert (tmp_path / "direct" / name).read_bytes() == (
            tmp_path / "packed" / name
        ).read_bytes()
    model = scfast.load("packed")
    z = model.embed(data)
    with pytest.raises(InputError, match="packed with other n_top_genes"):
        scfast.train("s.h5", n_top_genes=20)
    data.write_bytes(data.read_bytes())
    with pytest.raises(InputError, match=r"s\.h5 is out of date: .*in\.h5ad has changed"):
        scfast.train("s.h5")
    data.unlink()
    np.testing.assert_array_equal(model.embed("s.h5"), z)


def test_damage_anywhere_in_a_store_is_found(data, tmp_path, small_windows):
    whole = scfast.pack(data, path := tmp_path / "s.h5").read_bytes()
    for place in [20, 60, *np.random.default_rng(0).integers(512, len(whole), 40), len(whole) - 1]:
        flipped = whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]
        for damaged in (flipped, whole[:place]):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match=r"s\.h5 is truncated or corrupt"):
                open_counts(path).to_csr()
    path.write_bytes(whole.replace(b'"format_version": 1', b'"format_version": 9'))
    with pytest.raises(InputError, match="newer scfast"):
        open_counts(path)


def test_a_damaged_automatic_store_is_named_and_made_again(data, small_windows):
    expected, path = weights(data), scfast.pack(data, batch_key="batch")
    whole = path.read_bytes()
    path.write_bytes(whole[:-10])
    with pytest.warns(UserWarning, match=f"{path.name} is truncated"):
        assert weights(data, stream=True) == expected
    place = json.loads(whole[13:512].rstrip(b"\0"))["bulk"][1][1] - 2
    path.write_bytes(whole[:place] + b"\xff\xff" + whole[place + 2 :])
    with pytest.raises(InputError, match=f"{path.name} is truncated or corrupt"):
        weights(data, stream=True)  # found by a reading thread


def test_a_failed_write_leaves_the_old_store_and_nothing_else(data, tmp_path, monkeypatch):
    whole = scfast.pack(data, path := tmp_path / "out/s.h5").read_bytes()

    def full(*_):
        raise OSError(28, "")

    monkeypatch.setattr(os, "pwrite", full)
    (tmp_path / "out/.s.h5.scfast-killed").mkdir()
    with pytest.raises(WriteError, match=r"s\.h5: No space left"):
        scfast.pack(data, path, overwrite=True, n_top_genes=10)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], whole)


def test_nothing_made_from_a_store_replaces_its_source_or_the_model(cli, data, model, tmp_path):
    model.save("model")
    before, path = data.read_bytes(), scfast.pack(data, "s.h5", min_genes=50)
    for command in (
        ("pack", path, "-o", data),
        ("embed", "model", path, "-o", data),
        ("embed", "model", data, "-o", "model/weights.npz"),
    ):
        status, text = cli(*command, "--overwrite")
        assert (status, "is an input" in text) == (2, True)
    assert data.read_bytes() == before
    with pytest.raises(InputError, match="packed with filters"):
        scfast.pack([path, data])


def test_a_store_of_a_store_follows_its_own_table(data, small, tmp_path):
    small.obs[["batch"]].add_prefix("my_").to_csv(table := tmp_path / "cells.csv")
    second = scfast.pack(scfast.pack(data, tmp_path / "a.h5"), tmp_path / "b.h5", metadata=table)
    table.write_text(table.read_text() + "\n")
    with pytest.raises(InputError, match=r"cells\.csv has changed"):
        scfast.open_counts(second)
