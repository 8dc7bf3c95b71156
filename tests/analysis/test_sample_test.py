"""Differential expression with samples as the replicates, through `de` and the command."""

import tracemalloc
from pathlib import Path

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
from scfast.analysis.samples import pseudobulk
from scfast_bench.answers import pseudobulk as benchmark
from scfast_bench.answers.donor_simulation import (
    SCENARIOS,
    Scenario,
    score_scenario,
    score_table,
    simulate_donors,
)


@pytest.fixture
def unpaired():
    return simulate_donors(Scenario(), 4, 4, seed=0, gene_count=300)


@pytest.fixture
def paired():
    adata = simulate_donors(Scenario(is_paired=True), 4, 4, seed=0, gene_count=300)
    adata.obs["type"] = np.where(np.arange(len(adata)) % 2, "odd", "even")
    return adata


@pytest.fixture(scope="module")
def kang(shared):
    return benchmark.read_kang_donors(shared)


def compare_cases(adata, model=None, sample_key="sample", **options):
    return de(adata, "condition", model, reference="control", sample_key=sample_key, **options)


def get_numbers(adata, key):
    return adata.obs[key].astype(str).str.rpartition("_")[2].astype(int)


def assert_tables_close(actual, expected):
    actual, expected = (table.set_index("names").sort_index() for table in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("group_size", [2, 3])
def test_the_false_discovery_rate_and_the_intervals_hold(name, group_size):
    scores = score_scenario(SCENARIOS[name], group_size, group_size, repetition_count=4)
    assert scores["false discovery rate"] < 0.075  # 0.05, and two standard errors of 4 repetitions
    assert scores["coverage"] >= 0.93


@pytest.mark.parametrize("group_size", [2, 3])
def test_shrinkage_finds_far_more_than_a_t_test(group_size):
    adata = simulate_donors(Scenario(), group_size, group_size, seed=0)
    sums = adata.to_df().groupby(adata.obs["sample"]).sum().to_numpy() + 0.5
    log_fractions = np.log(sums / sums.sum(axis=1, keepdims=True))
    p_values = stats.ttest_ind(*np.split(log_fractions, 2)).pvalue
    baseline_count = (stats.false_discovery_control(p_values) < 0.05).sum()
    assert (compare_cases(adata)["pvals_adj"] < 0.05).sum() > max(2 * baseline_count, 50)


def test_changes_of_one_sign_do_not_shift_the_other_genes():
    adata = simulate_donors(Scenario(upregulated_fraction=1), 20, 20, seed=0, gene_count=1000)
    table = compare_cases(adata)
    is_unchanged = adata.var["log2_fold_change"][table["names"]].to_numpy() == 0
    assert abs(table["logfoldchanges"][is_unchanged].median()) < 0.015


def test_fold_changes_with_covariates_are_those_of_pydeseq2():
    adata = simulate_donors(Scenario(size_std=0.5), 6, 6, seed=1, gene_count=150)
    numbers = get_numbers(adata, "sample")
    adata.obs["age"] = np.random.default_rng(0).normal(size=12)[numbers] + (numbers < 6)
    adata.obs["site"] = np.array(list("aaaabcabbccc"))[numbers]
    design = "~ age + site + condition"
    table = compare_cases(adata, design=design).set_index("names")
    sums = adata.to_df().groupby(adata.obs["sample"]).sum()[table.index]
    expected = benchmark.run_pydeseq2(sums, adata.obs.groupby("sample").first(), design, "case")
    assert np.corrcoef(table["logfoldchanges"], expected["log2FoldChange"])[0, 1] > 0.995
    assert np.median(abs(table["logfoldchanges"] - expected["log2FoldChange"])) < 0.05
    assert 0.9 < np.median(table["logfoldchange_errors"] / expected["lfcSE"]) < 1.25
    detected = (adata[adata.obs["condition"] == "case"].to_df() > 0).mean()
    np.testing.assert_allclose(table["pct_nz_group"], detected[table.index])


def test_splits_of_kangs_control_donors_give_no_discoveries(kang):
    discoveries = benchmark.count_null_discoveries(kang[kang.obs["cell_type"] == "DC"], "auto")
    assert (len(discoveries), discoveries["DC"].median()) == (35, 0)
    monocytes = kang[kang.obs.eval("cell_type == 'CD14+ Monocytes' and condition == 'control'")]
    halves = (monocytes.obs["donor"].cat.codes < 4).rename("half")
    with pytest.warns(UserWarning, match="'half' is constant within each 'donor'"):
        assert (de(monocytes, halves, reference=False)["pvals_adj"] < 0.05).sum() < 5
    by_cells = de(monocytes, halves, reference=False, replicates="cells")
    assert (by_cells["pvals_adj"] < 0.05).sum() > 40


def test_irf7_responds_to_interferon_in_each_kang_type(kang):
    table = compare_cases(kang, design="~ donor + condition", within="cell_type")
    rows = table[table["names"] == "IRF7"]
    assert set(rows["cell_type"]) == set(kang.obs["cell_type"])
    assert rows["logfoldchanges"].min() > 2
    assert rows["pvals_adj"].max() < 1e-3


def test_equivalent_paired_designs_give_one_result(paired):
    paired.obs["ind"] = 100 + get_numbers(paired, "donor") ** 2
    paired.obs["Donor's name (x)"] = paired.obs["donor"]
    paired.obs["sex"] = get_numbers(paired, "donor") < 2
    paired.obs["constant"] = 1.5
    paired.obs["donor.code"] = paired.obs["ind"]
    expected = compare_cases(paired, design="~ donor + condition")
    assert (
        score_table(expected, paired)["power"] > score_table(compare_cases(paired), paired)["power"]
    )
    assert_tables_close(compare_cases(paired, sample_key="donor"), expected)
    for design in (
        "~ C(ind) + condition",
        "~ C(donor.code) + condition",
        "~ ind + C(condition)",
        "condition + `Donor's name (x)`",
        "~ 0 + C(`Donor's name (x)`) + condition",
        "~ sex + donor + constant + sex:donor + condition",
    ):
        assert_tables_close(compare_cases(paired, design=design), expected)


def test_a_numeric_covariate_may_have_any_offset_and_scale(unpaired):
    unpaired.obs["age"] = np.array([3.5, 1, 4, 1, 5, 9, 2, 6])[get_numbers(unpaired, "sample")]
    unpaired.obs["time"] = 1e12 + 1e3 * unpaired.obs["age"]
    expected = compare_cases(unpaired, design="~ age + condition")
    assert_tables_close(compare_cases(unpaired, design="~ time + condition"), expected)


def test_each_group_against_the_rest_is_a_test_of_two_groups(unpaired):
    unpaired.obs["arm"] = np.array(list("aabbcccc"))[get_numbers(unpaired, "sample")]
    table = de(unpaired, "arm", sample_key="sample")
    for reference, cells in ("rest", unpaired), ("a", unpaired[unpaired.obs["arm"] != "c"]):
        labels = cells.obs["arm"].where(cells.obs["arm"] == "b", "other")
        expected = de(cells, labels, reference="other", sample_key="sample")
        actual = de(unpaired, "arm", reference=reference, sample_key="sample").query("group == 'b'")
        assert_tables_close(actual.drop(columns="group"), expected.drop(columns="group"))
    unpaired.uns["rank_genes_groups"] = rank_genes_groups(table)
    stored = scanpy.get.rank_genes_groups_df(unpaired, "c").set_index("names")
    rows = table[table["group"] == "c"]
    np.testing.assert_array_equal(stored["pvals"][rows["names"]], rows["pvals"])


@pytest.mark.parametrize("replicates", ["samples", "cells"])
def test_within_equals_a_test_of_each_subset_and_skips_a_small_one(paired, replicates):
    paired.obs.loc[paired.obs_names[:12], "type"] = "rare"
    with pytest.warns(UserWarning, match="no rows for 'case' against 'control' in 'rare'"):
        table = compare_cases(paired, within="type", replicates=replicates)
    assert list(table["type"].cat.categories) == ["even", "odd"]
    expected = compare_cases(paired[paired.obs["type"] == "odd"], replicates=replicates)
    columns = ["names", "scores", "pvals_adj", "pct_nz_group", "pct_nz_reference"]
    actual = table[table["type"] == "odd"]
    pd.testing.assert_frame_equal(
        *(rows[columns].set_index("names").sort_index() for rows in (actual, expected)), atol=0.01
    )
    assert rank_genes_groups(actual)["names"].dtype.names == ("case",)
    with pytest.raises(InputError, match="one value of 'type'"):
        rank_genes_groups(table)


def test_a_threshold_leaves_only_larger_changes():
    unpaired = simulate_donors(Scenario(), 12, 12, seed=0, gene_count=300)
    table = compare_cases(unpaired, threshold=2).set_index("names")
    called = table.index[table["pvals_adj"] < 0.05]
    assert called.size
    assert unpaired.var["log2_fold_change"][called].abs().min() > 2
    is_small = table["logfoldchanges"].abs() < 1.5
    assert table["pvals"][is_small].min() > 0.5


def test_a_runs_batches_are_the_replicates_of_conditions_but_not_of_clusters(cli, unpaired):
    unpaired.obs = unpaired.obs.rename(columns={"sample": "lane"}).drop(columns="donor")
    unpaired.obs["cluster"] = unpaired.obs["condition"]
    unpaired.write_h5ad("in.h5ad")
    assert cli("train", "in.h5ad", "-o", "run", "--batch-key", "lane", "--epochs", 1)[0] == 0
    expected = compare_cases(unpaired, sample_key="lane")
    pd.testing.assert_frame_equal(compare_cases(unpaired, scfast.load("run"), None), expected)
    command = "de", "in.h5ad", "--run", "run", "--overwrite", "--reference", "control", "--groupby"
    status, text = cli(*command, "condition", "-o", "out.h5ad")
    assert (status, "samples of 'lane'" in text) == (0, True)
    stored = scanpy.get.rank_genes_groups_df(anndata.read_h5ad("out.h5ad"), "case")
    np.testing.assert_array_equal(stored["pvals"], expected["pvals"])
    status, text = cli(*command, "cluster", "--method", "wilcoxon", "-o", "out.csv")
    assert (status, "Cells are the replicates" in text) == (0, True)


def test_donors_are_preferred_to_fewer_lanes_that_pool_them(unpaired):
    expected = compare_cases(unpaired)
    lanes = 2 * (unpaired.obs["condition"] == "case") + np.arange(len(unpaired)) % 2
    unpaired.obs = unpaired.obs[["condition", "donor"]].assign(batch=lanes)
    with pytest.warns(UserWarning, match="constant within each 'donor'"):
        assert_tables_close(compare_cases(unpaired, sample_key=None), expected)


def test_batches_that_hold_whole_donors_are_preferred_to_them(unpaired):
    unpaired.obs["batch"] = get_numbers(unpaired, "sample") // 2
    with pytest.warns(UserWarning, match="constant within each 'batch'"):
        compare_cases(unpaired, sample_key=None)


@pytest.mark.parametrize("design", [None, "~ donor + condition"])
def test_lanes_of_a_donor_as_replicates_get_a_warning(paired, design):
    paired.obs["lane"] = paired.obs["sample"].astype(str) + paired.obs["type"]
    with pytest.warns(UserWarning, match="samples of 'lane' have the same 'donor'"):
        compare_cases(paired, sample_key="lane", design=design)


@pytest.mark.parametrize(
    ("groupby", "donor_key"),
    [
        ("arm", "participant_id"),
        ("arm", "subject-id"),
        ("arm", "donor_uuid"),
        ("arm", "Mouse No"),
        ("arm", "ind"),
        ("arm", "library_id"),
        ("patient_cluster", "donor"),
        ("disease_annotation", "donor"),
    ],
)
def test_donors_are_found_under_common_column_names(unpaired, groupby, donor_key):
    unpaired.obs = unpaired.obs[["condition", "donor"]].set_axis([groupby, donor_key], axis=1)
    with pytest.warns(UserWarning, match="those are the replicates"):
        assert de(unpaired, groupby, reference="control").attrs["sample_key"] == donor_key


@pytest.mark.parametrize("donor_key", ["donor", "replicate"])
def test_a_test_of_cells_names_the_donors_that_span_its_groups(paired, donor_key):
    paired.obs = paired.obs[["condition", "donor"]].set_axis(["arm", donor_key], axis=1)
    with pytest.warns(UserWarning, match=f"'arm' varies within '{donor_key}', so cells are"):
        assert de(paired, "arm").attrs["replicates"] == "cells"


def test_pairing_that_drops_most_samples_gets_a_warning():
    adata = simulate_donors(Scenario(is_paired=True), 8, 8, seed=0, gene_count=300)
    donors = adata.obs["donor"].astype("category").cat.codes
    is_kept = (donors < 2) | (donors % 2 == (adata.obs["condition"] == "case"))
    with pytest.warns(UserWarning, match="uses 4 samples, and drops 6"):
        compare_cases(adata[is_kept], sample_key="donor")


def test_the_command_adapts_within_max_memory(cli, paired):
    paired.obs["cell_type"] = paired.obs["type"]
    paired.write_h5ad("in.h5ad")
    scfast.train(paired[paired.obs["condition"] == "case"], batch_key="sample", epochs=1).save("m")
    command = "de in.h5ad --run m --groupby cell_type --adapt --max-memory 1MB -o out.csv"
    status, text = cli(*command.split())
    assert (status, "Adapting" in text) == (2, True)


def test_mislabeled_and_unassigned_cells_are_excluded(unpaired):
    expected = compare_cases(unpaired[15:])
    unpaired.obs.loc[unpaired.obs_names[:12], "condition"] = "control"
    unpaired.obs.loc[unpaired.obs_names[12:15], "sample"] = None
    with pytest.warns(UserWarning, match="12 cells have another|3 cells have no") as records:
        pd.testing.assert_frame_equal(compare_cases(unpaired), expected)
    assert len(records) == 2


@pytest.mark.parametrize("sample_key", [None, "sample"])
def test_too_few_samples_are_refused_unless_each_group_is_one(unpaired, sample_key):
    numbers = get_numbers(unpaired, "sample")
    unpaired.obs = unpaired.obs.drop(columns="donor")
    with pytest.raises(InputError, match=r'have 1 and 4.*replicates="cells"'):
        compare_cases(unpaired[numbers >= 3], sample_key=sample_key)
    two_samples = unpaired[numbers.isin([3, 4])]
    with pytest.warns(UserWarning, match="one sample, so cells are the replicates"):
        table = compare_cases(two_samples, sample_key=sample_key)
    pd.testing.assert_frame_equal(table, compare_cases(two_samples, replicates="cells"))
    with pytest.raises(InputError, match="have 1 and 1"):
        compare_cases(two_samples, sample_key=sample_key, replicates="samples")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"design": "~ donor + condition"}, "'donor' determine the group"),
        ({"design": "~ dose + condition"}, "'dose' determine the group"),
        ({"design": "~ noise + condition"}, "'noise' in design varies within a sample"),
        ({"design": "~ gaps + condition"}, "'gaps' is missing"),
        ({"design": "~ absent + condition"}, "no column 'absent'"),
        ({"design": "~ x1+x2+x3+x4+x5+x6 + condition"}, "no residual degrees of freedom"),
        ({"design": "~ x1"}, "lacks groupby"),
        ({"design": "~ x1 * condition"}, "interaction.*--within"),
        ({"design": "x1 ~ condition"}, "one side"),
        ({"design": "~ condition + (1 | donor)"}, "design"),
        ({"design": "~ my column + condition"}, "backticks"),
        ({"design": "~ condition + (x1"}, "not a formula"),
        ({"design": "~ condition + ."}, "design"),
        ({"design": ""}, "lacks groupby"),
        ({"design": ["condition"]}, "must be a string"),
        ({"design": "~ condition + open('evaluated', 'w')"}, "may only name columns"),
        ({"design": "~ condition + {open('evaluated', 'w')}"}, "may only name columns"),
        ({"design": "~ condition + C(open('evaluated', 'w'))"}, "may only name columns"),
        ({"design": "~ condition", "replicates": "cells"}, "design is for a test of samples"),
        ({"replicates": "donors"}, "replicates must be"),
        ({"sample_key": "absent"}, "no column 'absent'"),
        ({"sample_key": "empty"}, "missing for every"),
        ({"sample_key": ["sample"]}, "name of a column"),
        ({"min_cells": 1000}, r"1000 cells \(min_cells"),
        ({"within": "donor"}, "No comparison can be tested"),
        ({"within": "condition"}, "both 'condition'"),
        ({"within": "group"}, "a column of the result"),
        ({"max_memory": "1MB"}, "max-memory"),
    ],
)
def test_invalid_input_is_refused(unpaired, options, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    numbers = get_numbers(unpaired, "sample")
    unpaired.obs = unpaired.obs.assign(
        dose=np.where(numbers < 4, 0.1, 0.7),
        noise=rng.random(len(numbers)),
        gaps=numbers.where(numbers > 0),
        empty=np.nan,
        group="a",
        **{f"x{index}": rng.random(8)[numbers] for index in range(1, 7)},
    )
    with pytest.raises(InputError, match=message):
        compare_cases(unpaired, **options)
    assert not Path("evaluated").exists()


def test_the_command_takes_the_same_options(cli, paired):
    expected = compare_cases(paired, design="~ donor + condition", within="type")
    paired.obs.to_csv("cells.csv")
    anndata.AnnData(paired.X, paired.obs[[]], paired.var).write_h5ad("in.h5ad")
    command = (
        "de in.h5ad --metadata cells.csv --groupby condition --reference control --within type"
    )
    command = *command.split(), "--replicates", "samples", "--sample-key", "sample", "--design"
    assert cli(*command, "~ donor + condition", "-o", "out.csv")[0] == 0
    actual = pd.read_csv("out.csv")
    assert list(actual) == list(expected)
    np.testing.assert_allclose(actual["pvals"], expected["pvals"])
    for design, output in ("~ sample + condition", "other.csv"), ("~ condition", "other.h5ad"):
        status, text = cli(*command, design, "-o", output)
        assert (status, text.startswith("Error: "), Path(output).exists()) == (2, True, False)


def test_sums_that_exceed_max_memory_take_several_passes(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.permutation(2400)
    counts = sparse.csr_matrix(rng.poisson(np.repeat([20, 0.02], [50, 1950]), (2400, 2000)))
    obs = {"sample": codes % 60, "type": codes // 60 % 20}
    adata = adata_of(counts, condition=np.where(codes % 2, "case", "control"), **obs)
    adata.write_h5ad(tmp_path / "in.h5ad")
    expected = compare_cases(adata, within="type", min_cells=2)
    monkeypatch.setattr("scfast.memory.held", lambda: 0)
    monkeypatch.setattr("scfast.data.matrix.CHUNK_VALUES", 10_000)
    monkeypatch.setattr("scfast.analysis.samples.comparisons._BYTES_PER_THREAD", 0)
    pass_bytes = []
    sum_pseudobulks = pseudobulk.sum_pseudobulks

    def record_pass(*arguments):
        sums = sum_pseudobulks(*arguments)
        pass_bytes.append(sums.counts.nbytes)
        return sums

    monkeypatch.setattr(pseudobulk, "sum_pseudobulks", record_pass)
    tracemalloc.start()
    actual = compare_cases(tmp_path / "in.h5ad", within="type", min_cells=2, max_memory="27MB")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    pd.testing.assert_frame_equal(actual, expected)
    assert len(pass_bytes) > 2
    assert peak_bytes < sum(pass_bytes) / 2


def test_a_group_with_too_few_samples_does_not_fail_the_others(paired):
    paired.obs.loc[paired.obs_names[:3], "type"] = "rare"
    with pytest.warns(UserWarning, match="no rows for.*rare"):
        assert set(de(paired, "type", sample_key="sample")["group"]) == {"odd", "even"}
