import itertools

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from helpers import adata_of
from scfast import InputError, open_counts

FORMS = [np.asarray, sparse.csr_matrix, sparse.csc_matrix, sparse.csr_array]


pytestmark = pytest.mark.usefixtures("tiny_buffers")


def saved(adata, folder, name="a.h5ad"):
    adata.write_h5ad(folder / name)
    return folder / name


def dense(data, **options):
    return open_counts(data, **options).to_csr().toarray()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_every_storage_gives_the_same_counts(form, seed, tmp_path):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 70)  # square, so that reading CSC as CSR would not raise
    x = rng.poisson(rng.choice([0.02, 0.3, 4]), (n, n)).astype(rng.choice(["f4", "f8", "u2", "i8"]))
    adata = adata_of(form(x))
    path = saved(adata, tmp_path)
    for data in (adata, path, str(path), anndata.read_h5ad(path, backed="r")):
        counts = open_counts(data)
        assert counts.shape == x.shape
        assert list(counts.obs.index) == list(adata.obs_names)
        for _ in range(2):  # the second pass may come from memory
            np.testing.assert_array_equal(counts.to_csr().toarray(), x)
    columns = np.append(rng.permutation(n)[:5], -1)
    expected = x[:, columns] * (columns >= 0)
    np.testing.assert_array_equal(counts.to_csr(columns).toarray(), expected)
    np.testing.assert_array_equal(dense(adata[::-2]), x[::-2])


def test_chunks_are_bounded(tmp_path):
    path = saved(adata_of(sparse.csr_matrix(np.ones((100, 7)))), tmp_path)
    assert max(chunk.nnz for _, chunk in open_counts(path).chunks()) == 49


def test_duplicates_are_summed_and_the_callers_matrix_is_left_alone():
    arrays = np.array([200, 5, 100, 0], np.uint8), [2, 0, 2, 1], [0, 4]
    adata = adata_of(sparse.csr_matrix(arrays, shape=(1, 3)))
    result = open_counts(adata).to_csr()
    assert (result.indices.tolist(), result.data.tolist()) == ([0, 2], [5, 300])
    assert (adata.X.indices.tolist(), adata.X.data.tolist()) == ([2, 0, 2, 1], [200, 5, 100, 0])


def rewritten(folder, **arrays):
    path = saved(adata_of(sparse.csr_matrix(np.eye(3))), folder)
    with h5py.File(path, "a") as file:
        for name, array in arrays.items():
            del file[f"X/{name}"]
            file[f"X/{name}"] = array
    return path


@pytest.mark.parametrize("kinds", list(itertools.product(["i4", "i8", "u4"], repeat=2)))
def test_any_index_types(kinds, tmp_path):
    path = rewritten(
        tmp_path, indptr=np.arange(4, dtype=kinds[0]), indices=np.arange(3, dtype=kinds[1])
    )
    np.testing.assert_array_equal(dense(path), np.eye(3))


@pytest.mark.parametrize(
    "damage",
    [
        {"indptr": [0, 5, -2147483000, 3]},
        {"indices": [0, 1, 3]},
        {"indices": [-1, 1, 2]},
        {"data": [1]},
    ],
)
def test_a_corrupt_matrix_is_named(damage, tmp_path):
    with pytest.raises(InputError, match=r"a\.h5ad is corrupt"):
        dense(rewritten(tmp_path, **damage))


def test_huge_counts_and_far_genes_are_exact():
    values, genes = [2049, 70_000, 2**24 + 1], [0, 300, 70_000]
    x = sparse.csr_matrix((values, genes, [0, 3]), shape=(1, 70_001))
    result = open_counts(adata_of(x)).to_csr()
    assert (result.data.tolist(), result.indices.tolist()) == (values, genes)


@pytest.mark.parametrize("form", FORMS[:3])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (-2, "negative"),
        (np.nan, "not finite"),
        (np.inf, "not finite"),
        (0.69, "fractions"),
        (1e30, "limit"),
    ],
)
def test_one_bad_value_at_the_very_end_is_found(form, value, cause, tmp_path):
    x = np.ones((300, 4), np.float32)
    x[299, 2] = value
    with pytest.raises(InputError, match=f"{cause}.*row 299, column 2"):
        dense(saved(adata_of(form(x)), tmp_path))


def test_the_error_names_the_matrices_that_hold_counts(tmp_path):
    x = np.arange(12.0).reshape(4, 3)
    adata = adata_of(np.log1p(x))
    adata.layers["scaled"], adata.layers["umis"] = x - 5, sparse.csr_matrix(x)
    adata.raw = adata_of(np.ones((4, 5)))
    for data in (adata, saved(adata, tmp_path)):
        with pytest.raises(InputError, match="Counts are in 'raw', 'umis'"):
            dense(data)
        np.testing.assert_array_equal(dense(data, layer="umis"), x)
        np.testing.assert_array_equal(dense(data, layer="raw"), np.ones((4, 5)))
        with pytest.raises(InputError, match=r"no matrix 'counts'.*'scaled', 'umis'"):
            open_counts(data, layer="counts")


def test_fractions_need_the_option_and_are_not_rounded():
    adata = adata_of(np.array([[0.2, 0.8, 3]], np.float32))
    with pytest.raises(InputError, match="--fractional"):
        dense(adata)
    np.testing.assert_array_equal(dense(adata, fractional=True), adata.X)


def test_things_that_are_not_data():
    with pytest.raises(InputError, match="not ndarray"):
        open_counts(np.eye(3))
    with pytest.raises(InputError, match="0 cells"):
        open_counts(adata_of(np.eye(3))[:0])


def test_inputs_are_stacked_by_gene_name_and_category_value(tmp_path):
    first = adata_of(np.array([[1, 2, 3]]), ["a", "b", "c"], donor=pd.Categorical(["1"]))
    second = adata_of(np.array([[6, 4], [9, 7]]), ["c", "a"], donor=[2, 1])
    counts = open_counts([saved(first, tmp_path), second])
    with pytest.warns(UserWarning, match="2 genes"):
        assert list(counts.var_names) == ["a", "c"]
    assert counts.to_csr().toarray().tolist() == [[1, 3], [4, 6], [7, 9]]
    assert list(counts.obs["donor"]) == ["1", "2", "1"]
    with pytest.raises(InputError, match="share only 0 genes"):
        dense([first, adata_of(np.eye(2), ["ENSG1", "ENSG2"])])
