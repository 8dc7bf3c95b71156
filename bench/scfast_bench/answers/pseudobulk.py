"""The sample-level test on Kang's donors, and beside PyDESeq2."""

import time
import warnings
from itertools import combinations
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from scfast.analysis import de
from scfast.data.metadata import join
from scfast_bench.answers.donor_simulation import FALSE_DISCOVERY_RATE
from scfast_bench.protocols import Kang
from scfast_bench.results import Results
from scfast_kernels.launch import n_threads

PAIRED_DESIGN = "~ donor + condition"
_MIN_CELLS = 10
_ATLAS_TYPE_COUNT = 50
_ATLAS_SAMPLE_COUNT = 500
_ATLAS_GENE_COUNT = 20_000
_ATLAS_BASELINE_GENE_COUNTS = {"~ age + site + condition": 500, PAIRED_DESIGN: 10}


def read_kang_donors(data_directory: Path) -> anndata.AnnData:
    adata = anndata.read_h5ad(data_directory / Kang.file)
    adata.obs = join(adata.obs, data_directory / "reference/kang_donors.csv.gz", None)
    adata.obs["donor"] = adata.obs["donor"].astype(str).astype("category")
    return adata


def count_null_discoveries(adata: anndata.AnnData, replicates: str) -> pd.DataFrame:
    """Discoveries for each split of the control donors into halves (rows), in each cell type."""
    control = adata[adata.obs["condition"] == "control"].copy()
    first, *others = control.obs["donor"].unique()
    rows = []
    for partners in combinations(others, len(others) // 2):
        halves = control.obs["donor"].isin([first, *partners]).rename("half")
        table = de(
            control,
            halves,
            reference=False,
            sample_key="donor",
            within="cell_type",
            replicates=replicates,
        )
        is_called = table["pvals_adj"] < FALSE_DISCOVERY_RATE
        rows.append(is_called.groupby(table["cell_type"], observed=True).sum())
    return pd.DataFrame(rows)


def measure_null_splits(data_directory: Path) -> Results:
    adata = read_kang_donors(data_directory)
    by_samples = count_null_discoveries(adata, "auto")
    by_cells = count_null_discoveries(adata, "cells")
    results = {
        name: {
            "splits": int(discoveries.count()),
            "median": float(discoveries.median()),
            "maximum": int(discoveries.max()),
            "splits with any": int((discoveries > 0).sum()),
            "median of Wilcoxon's test": float(by_cells[name].median()),
        }
        for name, discoveries in by_samples.items()
    }
    return results | {"median of the worst type": float(by_samples.median().max())}


def run_pydeseq2(
    counts: pd.DataFrame, obs: pd.DataFrame, design: str, group: str, process_count: int = 1
) -> pd.DataFrame:
    """Its table for `group` against "control" in obs "condition", with default settings."""
    from pydeseq2.dds import DeseqDataSet
    from pydeseq2.ds import DeseqStats

    options = {"quiet": True, "n_cpus": process_count}
    # Threaded BLAS makes its many small fits several times slower.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        dataset = DeseqDataSet(counts=counts.astype(int), metadata=obs, design=design, **options)
        dataset.deseq2()
        statistics = DeseqStats(dataset, ["condition", group, "control"], **options)
        statistics.summary()
    return statistics.results_df


def _run_baseline(adata: anndata.AnnData, genes_by_type: pd.Series) -> pd.DataFrame:
    """scanpy's sums and PyDESeq2, on the samples and genes that scfast tests."""
    import scanpy

    sums = scanpy.get.aggregate(adata, ["cell_type", "donor", "condition"], "sum")
    sums = sums[sums.obs["n_obs_aggregated"] >= _MIN_CELLS]
    sums = sums[sums.obs.duplicated(["cell_type", "donor"], keep=False)]
    tables = {}
    for cell_type, genes in genes_by_type.items():
        subset = sums[sums.obs["cell_type"] == cell_type, list(genes)]
        given = subset.to_df("sum"), subset.obs.astype(str), PAIRED_DESIGN
        tables[cell_type] = run_pydeseq2(*given, "stimulated", n_threads())
    return pd.concat(tables, names=["cell_type", "names"])


def compare_with_pydeseq2(data_directory: Path) -> Results:
    import pydeseq2.ds  # noqa: F401  # the baseline's imports are not timed
    import scanpy  # noqa: F401

    adata = read_kang_donors(data_directory)
    options: Results = {"sample_key": "sample", "design": PAIRED_DESIGN, "within": "cell_type"}
    start = time.perf_counter()
    table = de(adata, "condition", reference="control", **options)
    seconds = time.perf_counter() - start
    start = time.perf_counter()
    baseline = _run_baseline(adata, table.groupby("cell_type", observed=True)["names"].unique())
    baseline_seconds = time.perf_counter() - start
    joined = table.join(baseline, on=["cell_type", "names"])
    results = {
        name: {
            "genes": len(rows),
            "correlation": float(np.corrcoef(rows["logfoldchanges"], rows["log2FoldChange"])[0, 1]),
            "discoveries": int((rows["pvals_adj"] < FALSE_DISCOVERY_RATE).sum()),
            "PyDESeq2's discoveries": int((rows["padj"] < FALSE_DISCOVERY_RATE).sum()),
        }
        for name, rows in joined.groupby("cell_type", observed=True)
    }
    return results | {
        "correlation in the worst type": min(row["correlation"] for row in results.values()),
        "seconds": {"scfast": seconds, "scanpy and PyDESeq2": baseline_seconds},
        "ratio": baseline_seconds / seconds,
    }


def _simulate_atlas_type() -> anndata.AnnData:
    """One row for each sample, which stands for the sum of its cells."""
    rng = np.random.default_rng(0)
    samples = np.arange(_ATLAS_SAMPLE_COUNT)
    obs = pd.DataFrame(
        {
            "sample": samples,
            "donor": (samples // 2).astype(str),
            "condition": np.where(samples % 2, "case", "control"),
            "age": rng.uniform(20, 80, samples.size),
            "site": rng.choice(list("abcd"), samples.size),
        },
        index=samples.astype(str),
    )
    means = rng.lognormal(0, 0.5, (samples.size, 1)) * rng.lognormal(3, 1.5, _ATLAS_GENE_COUNT)
    return anndata.AnnData(rng.negative_binomial(10, 10 / (10 + means)).astype(np.float32), obs)


def measure_atlas_cost() -> Results:
    """CPU minutes for all types, from one type; and for PyDESeq2, from some of its genes."""
    import pydeseq2.ds  # noqa: F401  # the baseline's imports are not timed

    adata = _simulate_atlas_type()
    results = {}
    for design, gene_count in _ATLAS_BASELINE_GENE_COUNTS.items():
        start = time.process_time()
        de(adata, "condition", reference="control", sample_key="sample", design=design, min_cells=1)
        seconds = time.process_time() - start
        start = time.process_time()
        run_pydeseq2(adata[:, :gene_count].to_df(), adata.obs, design, "case")
        baseline_seconds = (time.process_time() - start) * _ATLAS_GENE_COUNT / gene_count
        results[design] = {
            "scfast": seconds * _ATLAS_TYPE_COUNT / 60,
            "PyDESeq2": baseline_seconds * _ATLAS_TYPE_COUNT / 60,
            "ratio": baseline_seconds / seconds,
        }
    return results
