"""The check and the markers, on simulated counts whose clusters are given."""

import shutil
import tracemalloc
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import scfast
from helpers import adata_of
from scfast import InputError
from scfast.analysis import check_integration
from scfast.analysis.cluster_markers import find_cluster_markers
from scfast.analysis.group_moments import compute_group_profiles
from scfast.analysis.integration_check import check_clusters, format_check
from scfast.data.cell_reader import CellReader
from scfast.data.disk import Scratch
from scfast.data.filters import FILTERED
from scfast.data.packed import pack

GENE_COUNT = 400
GENE_NAMES = [f"g{index}" for index in range(GENE_COUNT)]
MARKER_COUNT = 30  # type t has the markers from 30 t


def simulate_counts(types, batches, batch_strength=0.3, response_by_type=(1,) * 6):
    rng = np.random.default_rng(0)
    type_terms = 2.0 * (np.arange(GENE_COUNT) // MARKER_COUNT == np.arange(6)[:, None])
    batch_terms = rng.normal(0, batch_strength, (batches.max() + 1, GENE_COUNT))
    responses = np.array(response_by_type)[types, None] * batch_terms[batches]
    rates = np.exp(type_terms[types] + responses - 1)
    return sparse.csr_matrix(rng.poisson(rates), dtype=np.float32)


def make_reader(counts):
    return CellReader.from_view(scfast.open_counts(adata_of(counts)).view())


def run_check(counts, clusters, batches):
    return check_clusters(
        make_reader(counts), *map(pd.Categorical, (clusters, batches)), GENE_NAMES
    )


def list_flagged(table):
    return table.loc[table["is_flagged"], ["cluster", "batch"]].to_numpy().tolist()


def make_design(batch_count, cells_per_group):
    """Types 0 to 3 in every batch."""
    return np.indices((4, batch_count)).reshape(2, -1).repeat(cells_per_group, axis=1)


@pytest.mark.parametrize(("batch_count", "expected"), [(2, [[0, 0], [0, 1]]), (5, [[0, 1]])])
def test_another_type_in_a_cluster_is_flagged_with_its_markers(batch_count, expected):
    clusters, batches = make_design(batch_count, 40)
    types = np.where((clusters == 0) & (batches == 1), 5, clusters)
    table = run_check(simulate_counts(types, batches), clusters, batches)
    assert list_flagged(table) == expected
    assert (len(table), set(table["n_cells"])) == (4 * batch_count, {40})
    for column, cell_type in {"higher_genes": 5, "lower_genes": 0}.items():
        genes = table.loc[1, column].split(", ")
        assert [GENE_NAMES.index(gene) // MARKER_COUNT for gene in genes] == [cell_type] * 5
    assert "cluster 0, batch 1: 40 cells" in format_check(table)


@pytest.mark.parametrize("batch_count", [2, 5])
def test_a_batch_effect_larger_than_the_types_differences_is_not_flagged(batch_count):
    types, batches = make_design(batch_count, 40)
    counts = simulate_counts(types, batches, 0.7, response_by_type=(2, 1, 1, 0.7))
    table = run_check(counts, types, batches)
    assert table["score"].max() < 1


@pytest.mark.parametrize("cluster_count", [1, 3])
def test_a_sorted_batch_cannot_pass_for_a_batch_effect(cluster_count):
    clusters, batches = make_design(5, 30)
    types = np.where(batches == 4, 5, clusters)
    clusters = np.where(batches == 4, np.arange(len(types)) % cluster_count, clusters)
    table = run_check(simulate_counts(types, batches), clusters, batches)
    assert list_flagged(table) == [[cluster, 4] for cluster in range(cluster_count)]


def test_sampling_noise_is_removed_from_small_groups():
    types, batches = make_design(60, 5)
    table = run_check(simulate_counts(types, batches, batch_strength=0), types, batches)
    assert table["score"].notna().all()
    assert table["score"].max() < 0.6


def test_one_cluster_and_untested_groups():
    batches = np.arange(12).repeat(30)
    types = np.where(batches == 3, 5, 0)
    assert list_flagged(run_check(simulate_counts(types, batches, 0.2), 0 * types, batches)) == [
        [0, 3]
    ]
    batches = np.repeat([0, 1, 2], [100, 20, 4])
    counts = simulate_counts(0 * batches, batches)
    assert run_check(counts, 0 * batches, batches)["score"].isna().tolist() == [True, False, True]
    assert "nothing was tested" in format_check(run_check(counts, batches, batches))


def test_many_batches_are_projected_and_need_no_dense_table(monkeypatch):
    monkeypatch.setattr("scfast.analysis.group_moments._MAX_PROFILE_VALUES", 1)
    monkeypatch.setattr("scfast.data.matrix.CHUNK_VALUES", 50_000)
    clusters, batches = make_design(400, 8)
    types = np.where((clusters == 2) & (batches == 77), 5, clusters)
    counts = simulate_counts(types, batches, 0.2)
    counts.resize(len(types), 20_000)
    reader = make_reader(counts)
    tracemalloc.start()
    table = check_clusters(reader, *map(pd.Categorical, (clusters, batches)), ["g"] * 20_000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list_flagged(table) == [[2, 77]]
    assert peak_bytes < 4 * 1600 * 20_000 / 4


def test_profiles_and_markers_equal_dense_calculations():
    types = np.random.default_rng(0).choice(3, 300, p=[0.6, 0.3, 0.1])
    counts = simulate_counts(types, 0 * types)
    values = np.log1p(1000 * counts.toarray() / counts.sum(axis=1).A)
    profiles = compute_group_profiles(make_reader(counts), types, 3, 300)
    markers = find_cluster_markers(make_reader(counts), pd.Categorical(types), GENE_NAMES)
    for code in range(3):
        inside = values[types == code]
        outside = values[types != code]
        np.testing.assert_allclose(profiles.means[code], inside.mean(axis=0), rtol=1e-4)
        noise = inside.var(axis=0, ddof=1).sum() / len(inside)
        assert profiles.noise[code] == pytest.approx(noise, rel=1e-3)
        deviations = np.sqrt((inside.var(axis=0) + outside.var(axis=0)) / 2 + 0.01)
        effect_sizes = (inside.mean(axis=0) - outside.mean(axis=0)) / deviations
        top = np.argsort(-effect_sizes)[:10]
        rows = markers[markers["cluster"] == code]
        assert rows["gene"].tolist() == [GENE_NAMES[gene] for gene in top]
        np.testing.assert_allclose(rows["effect_size"], effect_sizes[top], rtol=1e-3)
        fractions = (outside[:, top] > 0).mean(axis=0)
        np.testing.assert_allclose(rows["fraction_elsewhere"], fractions, rtol=1e-4)


def test_packed_counts_and_inputs_give_the_same_sample(small_windows):
    codes = np.repeat([0, 1, -1, 2], [200, 8, 50, 100])
    counts = simulate_counts(codes, 0 * codes)
    packed = pack([(slice(0, len(codes)), counts)], counts.shape, Scratch()).loaded()
    readers = make_reader(counts), *map(CellReader.from_packed, (packed, packed.spilled()))
    expected_mask = readers[0].sample_groups(codes, 20)
    assert np.bincount(codes[expected_mask]).tolist() == [20, 8, 20]
    for reader in readers:
        np.testing.assert_array_equal(reader.sample_groups(codes, 20), expected_mask)
        rows, chunks = zip(*reader.read_cells(expected_mask), strict=True)
        assert (sparse.vstack(chunks) != counts[np.concatenate(rows)]).nnz == 0


def test_the_command_equals_the_function(cli, model, small):
    is_misplaced = (small.obs["batch"] == "batch_0") & (small.obs["cell_type"] == "type_2")
    small = small[is_misplaced | (small.obs["cell_type"] != "type_2")].copy()
    small = small[(small.obs["batch"] != "batch_0") | (small.obs["cell_type"] != "type_0")].copy()
    small.obs["merged"] = np.where(small.obs["cell_type"] == "type_1", "other", "=merged")
    small.write_h5ad("in.h5ad")
    model.save("model")
    command = "check-integration", "model", "in.h5ad"
    status, text = cli(*command, "--clusters-key", "merged", "-o", "table.csv")
    assert (status, "cluster =merged, batch batch_0" in text) == (0, True), text
    expected = check_integration(small, model, clusters_key="merged")
    np.testing.assert_allclose(pd.read_csv("table.csv")["score"], expected["score"])
    assert "'=merged" in Path("table.csv").read_text()
    assert cli(*command, "-o", "table.csv")[0] == 2
    assert cli(*command, "-o", "in.h5ad", "--overwrite")[0] == 2
    assert cli(*command)[0] == 0


@pytest.fixture
def stored_run(tmp_path):
    """A run with filtered cells, and its input in both orders."""
    frozen_directory = Path(__file__).parents[1] / "frozen" / "format-2"
    run_directory = shutil.copytree(frozen_directory / "run", tmp_path / "run")
    cells = anndata.read_h5ad(frozen_directory / "cells.h5ad")
    cells.write_h5ad(tmp_path / "in.h5ad")
    cells[::-1].copy().write_h5ad(tmp_path / "reversed.h5ad")
    cells[10:].copy().write_h5ad(tmp_path / "subset.h5ad")
    embedding = anndata.read_h5ad(run_directory / "embedding.h5ad")
    is_filtered = np.arange(embedding.n_obs) < 7
    embedding.obs[FILTERED] = is_filtered
    embedding.obs["leiden"] = pd.Categorical.from_codes(np.where(is_filtered, -1, 0), ["only"])
    embedding.write_h5ad(run_directory / "embedding.h5ad")
    return run_directory


@pytest.mark.parametrize(
    "options", [(), ("--clusters-key", "leiden"), ("--clusters-key", "leiden_fine")]
)
def test_the_command_reads_run_clusters_in_any_cell_order(cli, stored_run, options):
    tables = []
    for name in ("in", "reversed"):
        status, text = cli(
            "check-integration", stored_run, f"{name}.h5ad", *options, "-o", f"{name}.csv"
        )
        assert (status, "are new" in text) == (0, False), text
        tables.append(pd.read_csv(f"{name}.csv"))
    pd.testing.assert_frame_equal(*tables, rtol=1e-2, atol=1e-2)


def test_the_command_says_when_it_finds_new_clusters(cli, stored_run):
    status, text = cli("check-integration", stored_run, "subset.h5ad")
    assert (status, "cluster numbers below are new" in text) == (0, True), text


def test_bad_input(model, small):
    small.obs["one"] = "same"
    small.obs["none"] = np.nan
    for options, message in [
        ({"batch_key": "one"}, "needs two batches"),
        ({"batch_key": "none"}, "is missing"),
        ({"clusters_key": "absent"}, "no column 'absent'"),
        ({"clusters_key": "none"}, "no cluster for any cell"),
        ({"clusters_key": small.obs["cell_type"][::-1]}, "names in their order"),
        ({"seed": -1}, "seed must be"),
    ]:
        with pytest.raises(InputError, match=message):
            check_integration(small, model, **options)
    with pytest.raises(InputError, match="must be a Model"):
        check_integration(small, "run")
