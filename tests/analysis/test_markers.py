import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy
from scipy import sparse, stats

import scfast
from helpers import adata_of
from scfast import InputError
from scfast.analysis import de, rank_genes_groups
from scfast.analysis.ranks import ranks
from scfast_bench.answers import markers


@pytest.mark.parametrize("seed", range(5))
def test_wins_are_scipys_in_any_number_of_passes(seed):
    rng = np.random.default_rng(seed)
    x, groups = rng.poisson(rng.gamma(0.5, 2, 30), (60, 30)) / 2, rng.integers(-1, 3, 60)
    chunks = [(rows, sparse.csr_matrix(x[rows], dtype="f")) for rows in (slice(25), slice(25, 60))]
    lengths = np.count_nonzero(x[groups >= 0], axis=0)
    found = ranks(lambda: chunks, lengths, groups, np.arange(3) == 2, 10**seed)
    for group in range(2):
        expected = stats.mannwhitneyu(x[groups == group], x[groups == 2]).statistic
        np.testing.assert_array_equal(found.wins[group], expected)
        np.testing.assert_allclose(found.sums[group], x[groups == group].sum(axis=0))


@pytest.mark.parametrize("options", [{}, {"groups": ["type_2"], "reference": "type_0"}])
def test_wilcoxon_is_scanpys(small, options, tmp_path):
    ours, theirs = small.copy(), small.copy()
    scanpy.pp.normalize_total(theirs)
    scanpy.pp.log1p(theirs)
    scanpy.tl.rank_genes_groups(theirs, "cell_type", method="wilcoxon", **options)
    ours.uns["rank_genes_groups"] = rank_genes_groups(de(small, "cell_type", **options))
    ours.write_h5ad(tmp_path / "a.h5ad")
    tables = (
        scanpy.get.rank_genes_groups_df(a, "type_2")
        for a in (anndata.read_h5ad(tmp_path / "a.h5ad"), theirs)
    )
    ours, theirs = tables
    assert ours["scores"].is_monotonic_decreasing
    ours, theirs = (table.set_index("names").sort_index() for table in (ours, theirs))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-3, atol=1e-4, check_index_type=False)


@pytest.fixture(scope="module")
def confounded(tmp_path_factory):
    adata = markers.confounded(tmp_path_factory.mktemp("data"), 8000, 300, seed=1)
    return adata, scfast.train(adata, batch_key="batch", epochs=40)


def test_the_false_discovery_rate_holds_where_types_and_batches_are_confounded(confounded):
    adata, model = confounded
    corrected = markers.against_truth(adata, model)
    assert corrected["false discovery rate"] <= 0.05
    assert corrected["power"] > 0.5
    assert corrected["within two errors"] > 0.85
    blind = markers.against_truth(adata, scfast.train(adata, epochs=10))
    assert blind["within two errors"] < corrected["within two errors"] - 0.05


@pytest.mark.backend
def test_a_covariate_that_names_the_groups_is_not_corrected_away(small, model):
    table = de(small, "batch", model, reference="batch_0", threshold=0).set_index("names")
    x = pd.DataFrame(small.X.toarray(), small.obs_names, small.var_names)
    second = small.obs["batch"] == "batch_1"
    change = np.log2(
        x[second].sum() / x[second].sum().sum() / (x[~second].sum() / x[~second].sum().sum())
    )
    common = x.columns[x.sum() > 500]
    np.testing.assert_allclose(table["logfoldchanges"][common], change[common], atol=0.01)


def test_a_gene_that_an_input_lacks_is_no_marker(small, model):
    small.obs["half"] = np.where(np.arange(600) < 300, "rest", "other")
    with pytest.warns(UserWarning, match="count as zero|genes that all inputs have"):
        table = de([small[:300], small[300:, 20:]], "half", model, reference="rest")
    assert set(table["names"]) == set(small.var_names[20:])
    assert (set(table["group"]), table["pvals_adj"].min() > 0.05) == ({"other"}, True)


def test_a_sorted_table_has_the_same_layout(small):
    table = de(small, "cell_type")
    first, second = (rank_genes_groups(each) for each in (table, table.sort_values("pvals")))
    np.testing.assert_array_equal(first["scores"], second["scores"])


def test_random_groups_give_no_discoveries_even_when_sampled(confounded):
    adata, model = confounded
    groups = pd.Series(
        np.random.default_rng(0).choice([1, 2, 10, np.nan], len(adata)), adata.obs_names
    )
    table = de(adata, groups, model, threshold=0, max_cells=300)
    assert (table["pvals"] < 0.05).mean() < 0.07
    assert (table["pvals_adj"] < 0.05).sum() <= 1


def test_the_command_takes_a_runs_clusters_and_keeps_names_as_text(cli, small):
    small.var_names = ["=1+1", *small.var_names[1:]]
    small.obs["leiden"] = "stale"
    small.write_h5ad("in.h5ad")
    assert cli("train", "in.h5ad", "-o", "run", "--epochs", 40)[0] == 0
    clusters = anndata.read_h5ad("run/embedding.h5ad").obs["leiden"].cat.categories.tolist()
    assert cli("de", "in.h5ad", "--run", "run", "-o", "out.csv")[0] == 0
    table = pd.read_csv("out.csv", dtype={"group": str})
    assert table["group"].unique().tolist() == clusters
    assert ("'=1+1" in set(table["names"]), table["scores"].dtype) == (True, float)
    assert cli("de", "in.h5ad", "--groupby", "phase", "-o", "out.h5ad", "-q") == (0, "")
    assert len(scanpy.get.rank_genes_groups_df(anndata.read_h5ad("out.h5ad"), None)) == 600
    assert cli("de", "in.h5ad", "--run", "run", "-o", "run/history.csv", "--overwrite")[0] == 2


def test_a_run_with_one_cluster_points_to_its_fine_clusters(cli):
    counts = np.random.default_rng(0).poisson(2, (400, 50))
    adata_of(counts).write_h5ad("in.h5ad")
    assert cli("train", "in.h5ad", "-o", "run", "--epochs", 5)[0] == 0
    status, text = cli("de", "in.h5ad", "--run", "run", "-o", "out.csv")
    assert status == 2
    assert "--groupby leiden_fine" in text
    assert cli("de", "in.h5ad", "--run", "run", "--groupby", "leiden_fine", "-o", "out.csv")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": "kind"}, "Leave out 'c'"),
        ({"groupby": "kind", "reference": "d"}, "no group 'd'"),
        ({"groupby": "one"}, "Each side"),
        ({"groupby": "each"}, "too many"),
        ({"groupby": "kind", "threshold": 1}, "with a model"),
    ],
)
def test_mistakes(options, message):
    adata = adata_of(np.ones((41, 3)), kind=[*"ab" * 20, "c"], one="x", each=range(41))
    with pytest.raises(InputError, match=message):
        de(adata, **options)
