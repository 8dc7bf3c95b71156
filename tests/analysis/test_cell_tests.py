"""Cell-level tests: all genes, support in the counts, confounding, and a run's identity."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import scfast
from helpers import adata_of
from scfast import InputError
from scfast.analysis import de
from scfast.analysis.confounding import CellCovariates, measure_information
from scfast.analysis.contrasts import Contrasts
from scfast.analysis.run_columns import _are_libraries_of_same_cells


@pytest.fixture(scope="module")
def cells():
    """Type b is mostly in batch 1. Genes 0 to 99 are the model's, and 100 to 199 are not."""
    rng = np.random.default_rng(0)
    is_b = np.arange(2000) >= 1000
    batches = (rng.random(2000) < np.where(is_b, 0.8, 0.2)).astype(int)
    log_rates = rng.normal(0.5, 0.5, 200) + batches[:, None] * rng.normal(0, 0.5, 200)
    log_rates[np.ix_(is_b, [0, 1, 2, 100])] += np.log(16)
    counts = rng.poisson(np.exp(log_rates))
    counts[:, [5, 6, 105, 106]] = 0
    counts[0, [6, 106]] = 200
    adata = adata_of(sparse.csr_matrix(counts, dtype="f"), type=np.where(is_b, "b", "a"))
    adata.obs["lane"] = batches.astype(str)
    return adata


@pytest.fixture(scope="module")
def partial_model(cells):
    return scfast.train(cells[:, :100], batch_key="lane", epochs=30)


@pytest.mark.parametrize("options", [{"reference": "a"}, {"groups": ["b"], "max_cells": 700}])
def test_genes_outside_the_model_are_corrected_and_on_its_scale(cells, partial_model, options):
    table = de(cells, "type", partial_model, **options).set_index("names").loc[cells.var_names]
    changes = table["logfoldchanges"].to_numpy()
    unchanged = np.setdiff1d(np.arange(200), [0, 1, 2, 100, 5, 6, 105, 106])
    inside = changes[unchanged[unchanged < 100]]
    outside = changes[unchanged[unchanged >= 100]]
    assert abs(np.median(inside) - np.median(outside)) < 0.03
    assert outside.std() < 0.1  # 0.4 with no correction
    np.testing.assert_allclose(changes[[0, 1, 2, 100]] - np.median(outside), 4, atol=0.2)
    assert set(table["scores"].nlargest(4).index) == {"g0", "g1", "g2", "g100"}
    errors = table["logfoldchange_errors"].iloc[unchanged[unchanged >= 100]]
    assert 0.7 < ((outside - np.median(outside)) / errors).std() < 1.4


@pytest.mark.parametrize("has_model", [True, False])
def test_a_gene_with_counts_in_one_cell_or_none_is_not_called(cells, partial_model, has_model):
    groups = pd.Series(np.arange(2000) < 12, cells.obs_names)
    table = de(cells, groups, partial_model if has_model else None).set_index("names")
    assert table["pvals"][["g5", "g6", "g105", "g106"]].min() > 0.3
    assert not table["logfoldchanges"][["g5", "g105"]].any()


def test_kang_has_irf7_but_not_rrm2(shared):
    adata = anndata.read_h5ad(shared / "real/kang_ifnb.h5ad")
    genes = sorted(
        {*(shared / "reference/kang_genes.txt").read_text().split()[:300], "RRM2"} - {"IRF7"}
    )
    model = scfast.train(adata[::8, genes], batch_key="condition", epochs=10)
    with pytest.warns(UserWarning, match="cells are the replicates"):
        table = de(adata[adata.obs["cell_type"] == "B"], "condition", model, reference="control")
    table = table.set_index("names")
    assert len(table) == adata.n_vars
    assert table.loc["RRM2", ["logfoldchanges", "pvals_adj"]].tolist() == [0, 1]
    assert table.loc["IRF7", "logfoldchanges"] > 2
    assert table.loc["IRF7", "pvals_adj"] < 1e-10


def test_insulin_marks_beta_cells_although_the_model_lacks_it(shared):
    adata = anndata.read_h5ad(shared / "real/baron_mouse.h5ad")
    others = adata[:, ~adata.var_names.isin(["Ins1", "Ins2"])]
    model = scfast.train(others, batch_key="batch", n_top_genes=300, epochs=10)
    assert {"Ins1", "Ins2"} <= set(de(adata, "cell_type", model, groups="beta")["names"][:5])


def make_confounded_covariates(name, is_case, rng):
    donors = np.arange(2000) // 500
    noise = rng.normal(size=2000)
    return {
        "mislabeled": ({"donor": np.where(np.arange(2000) < 15, 3, donors)}, {}),
        "two categorical": ({"x": (noise > 0) + 0, "y": ((noise > 0) ^ is_case) + 0}, {}),
        "age": ({}, {"age": np.array([31.0, 35, 68, 72])[donors]}),
        "interleaved ages": ({}, {"age": np.array([30.0, 70, 40, 60])[donors]}),
        "threshold": ({}, {"score": np.where(is_case, 1, -1) * abs(noise)}),
        "two numeric": ({}, {"x": 5 * noise, "y": is_case - 5 * noise}),
    }[name]


@pytest.mark.parametrize(
    "name", ["mislabeled", "two categorical", "age", "interleaved ages", "threshold", "two numeric"]
)
def test_information_is_low_only_for_confounded_covariates(name):
    rng = np.random.default_rng(0)
    is_case = np.arange(2000) >= 1000
    covariates = CellCovariates(*make_confounded_covariates(name, is_case, rng))
    for labels, expected in (is_case, 0), (rng.permutation(is_case), 1):
        contrasts = Contrasts.of(pd.Series(labels), None, False, 1)
        assert measure_information(covariates, contrasts) == pytest.approx([expected], abs=0.07)


@pytest.mark.parametrize("covariate", ["donor", "age"])
def test_a_confounded_change_is_refused_for_cells_and_found_for_samples(covariate):
    donors = np.arange(2000) // 500
    means = np.tile(np.random.default_rng(0).gamma(2, 1, 100), (2000, 1))
    means[1000:, :5] *= 16
    adata = adata_of(
        sparse.csr_matrix(np.random.default_rng(1).poisson(means), dtype="f"),
        donor=donors.astype(str),
        age=np.array([31.0, 35, 68, 72])[donors],
        condition=np.where((donors >= 2) | (np.arange(2000) < 15), "case", "control"),
    )
    model = scfast.train(adata, covariates=[covariate], epochs=1)
    with pytest.raises(InputError, match=f"share no '{covariate}'.*conditions.*sample_key="):
        de(adata, "condition", model, reference="control", replicates="cells")
    with pytest.warns(UserWarning, match="15 cells have another|constant within"):
        table = de(adata, "condition", model, reference="control").set_index("names")
    np.testing.assert_allclose(table["logfoldchanges"][adata.var_names[:5]], 4, atol=0.3)


def test_a_condition_with_no_known_samples_gets_a_note(small):
    with pytest.warns(UserWarning, match="No samples of 'condition' are known"):
        assert de(small, "condition").attrs["replicates"] == "cells"
    with pytest.raises(InputError, match="sample_key="):
        de(small, "condition", replicates="samples")


def test_a_runs_clusters_need_its_counts_as_well_as_its_cell_names(cli):
    rng = np.random.default_rng(0)
    type_means = rng.gamma(1, 2, (3, 100)) * [[1], [5], [25]]

    def simulate_sample():
        """Every sample has the same sequence of types, which differ much in library size."""
        means = np.tile(type_means, (100, 1)) * rng.lognormal(0, 0.2, (300, 1))
        return adata_of(rng.poisson(means))

    cells = simulate_sample()
    cells.write_h5ad("in.h5ad")
    assert cli("train", "in.h5ad", "-o", "run", "--epochs", 40)[0] == 0
    shuffled = cells[rng.permutation(300)].copy()
    thinned = adata_of(rng.binomial(cells.X, 0.9))
    for adata, expected_status in (shuffled, 0), (thinned, 0), (simulate_sample(), 2):
        adata.write_h5ad("query.h5ad")
        status, text = cli("de", "query.h5ad", "--run", "run", "-o", "out.csv", "--overwrite")
        assert (status, "a run of other cells" in text) == (expected_status, bool(expected_status))


def test_two_samples_that_are_sorted_by_library_size_are_not_the_same_cells():
    rng = np.random.default_rng(0)
    stored, other = np.sort(rng.lognormal(8, 0.5, (2, 2000))).round()
    run_obs = pd.DataFrame({"scfast_library": stored, "leiden": rng.integers(30, size=2000)})
    assert _are_libraries_of_same_cells(run_obs, stored)
    assert not _are_libraries_of_same_cells(run_obs, other)
