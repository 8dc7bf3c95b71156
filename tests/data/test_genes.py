import anndata
import numpy as np
import pandas as pd
import pytest

import scfast
import writers
from scfast import InputError, open_counts

pytestmark = pytest.mark.filterwarnings("ignore:.* names are not unique")


def cells(values, names, **columns):
    return anndata.AnnData(np.array([values]), var=pd.DataFrame(columns, index=names))


@pytest.mark.parametrize("names", [["A", "A", "A-1"], ["A", "A-2", "A-1"]])
def test_ids_win_over_names(names):
    first = cells([1, 2, 3], names, gene_ids=["e1", "e2", "e3"])
    second = cells([20, 10, 30], names, gene_ids=["e2", "e1", "e3"])
    assert open_counts([first, second]).to_csr().toarray().tolist() == [[1, 2, 3], [10, 20, 30]]


def test_ids_meet_names_and_versions_do_not_matter():
    a, b = writers.ids(2)
    inputs = [
        cells([1, 2], ["A", "B"], gene_ids=[a, b]),
        cells([4, 3], [b + ".5", a + ".11"]),
        cells([6, 5], ["B", "A"]),
        cells([8, 7], ["x", "y"], feature_name=["B", "A"]),
    ]
    assert open_counts(inputs).to_csr().toarray().ravel().tolist() == [*range(1, 9)]


def test_repeated_names_with_no_ids_are_listed():
    with pytest.raises(InputError, match="'A' are repeated"):
        open_counts([cells([1, 2, 3], list("AAB")), cells([1, 2, 3], list("BAA"))]).to_csr()


def test_a_saved_model_finds_its_genes_by_id(small, tmp_path):
    adata = writers.annotated(small.X)
    scfast.train(adata, n_top_genes=50, epochs=1).save(tmp_path)
    model = scfast.load(tmp_path)
    by_id, renamed = adata[:, ::-1].copy(), adata[:, ::-1].copy()
    by_id.var = by_id.var.set_index("gene_ids")
    renamed.var_names = adata.var_names  # the same names in the same order, on other genes
    for other in (by_id, renamed):
        np.testing.assert_array_equal(model.embed(other), model.embed(adata))


def test_the_file_is_a_covariate(small, tmp_path):
    paths = []
    for name, part in {
        "b/cells": small[:200],
        "a/cells": small[200:400],
        "a/more": small[400:],
    }.items():
        paths.append(tmp_path / f"{name}.h5ad")
        paths[-1].parent.mkdir(exist_ok=True)
        part.copy().write_h5ad(paths[-1])
    model = scfast.train(paths, batch_key="file", epochs=1)
    assert model.covariates.categories == {"file": ["a/cells", "b/cells", "more"]}
    z = model.embed(paths)
    np.testing.assert_allclose(model.embed(paths[2]), z[400:], atol=1e-5)
    np.testing.assert_allclose(model.embed(paths[1:]), z[200:], atol=1e-5)
    store = scfast.pack(paths[0], tmp_path / "s.h5")
    np.testing.assert_allclose(model.embed(store), z[:200], atol=1e-5)


@pytest.mark.parametrize("column", ["feature_id", "feature_name"])
def test_row_numbers_never_match_genes(column):
    first, second = (cells([1, 2, 3], list("012"), **{column: [*g]}) for g in ("ABC", "CBD"))
    with pytest.warns(UserWarning, match="Only the 2 genes"):
        assert open_counts([first, second]).to_csr().toarray().tolist() == [[2, 3], [2, 1]]


def test_a_genome_is_chosen_by_prefix_and_never_ignored():
    assert list(open_counts(cells([1, 2], ["hg19_A", "mm10_B"]), genome="mm10").var_names) == [
        "mm10_B"
    ]
    with pytest.raises(InputError, match="no genome 'mm10'"):
        open_counts(cells([1, 2], ["A", "B"]), genome="mm10")
