"""The sample-level test against the truth of simulated donors."""

from dataclasses import dataclass
from typing import Literal

import anndata
import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from scipy.special import ndtri

from scfast.analysis import de
from scfast_bench.results import Results

FALSE_DISCOVERY_RATE = 0.05
_CHANGED_FRACTION = 0.1
_CELL_SHAPE = 2.0  # of the gamma noise among a sample's cells
_GROUP_SIZES = (2, 2), (3, 3), (2, 8), (8, 8), (20, 20)
_REPETITION_COUNT = 20


@dataclass(frozen=True)
class Scenario:
    """Donors vary by a log-normal factor, which is not the distribution that the test assumes."""

    size_std: float = 0.2  # of the logs of a sample's cell count and of its depth
    donor_std: float = 0.2  # of a typical gene's log expression
    outlier: Literal["noisy", "spiked"] | None = None  # the first case sample
    is_paired: bool = False
    upregulated_fraction: float = 0.5


SCENARIOS = {
    "plain": Scenario(),
    "unequal libraries": Scenario(size_std=0.8),
    "variable donors": Scenario(donor_std=0.5),
    "noisy sample": Scenario(outlier="noisy"),
    "spiked sample": Scenario(outlier="spiked"),
    "all changes up": Scenario(upregulated_fraction=1),
    "paired": Scenario(size_std=0.5, is_paired=True),
}


def simulate_donors(
    scenario: Scenario, case_count: int, control_count: int, seed: int, gene_count: int = 2000
) -> anndata.AnnData:
    """Cells with obs "condition", "donor" and "sample", and the truth in var "log2_fold_change"."""
    rng = np.random.default_rng(seed)
    is_case = np.arange(case_count + control_count) < case_count
    donors = np.arange(len(is_case))
    shape = len(is_case), gene_count
    signs = np.where(rng.random(gene_count) < scenario.upregulated_fraction, 1, -1)
    changes = signs * rng.uniform(1, 3, gene_count) * (rng.random(gene_count) < _CHANGED_FRACTION)
    gene_stds = scenario.donor_std * rng.lognormal(0, 0.35, gene_count)
    log_rates = rng.normal(size=shape) * gene_stds
    if scenario.outlier == "noisy":
        log_rates[0] *= 3
    if scenario.outlier == "spiked":  # 5% of the genes, by a factor of 5 to 50
        log_rates[0] += (rng.random(gene_count) < 0.05) * np.log(rng.uniform(5, 50, gene_count))
    if scenario.is_paired:
        donors %= case_count
        log_rates += rng.normal(0, 0.5, shape)[donors]
    log_rates += rng.normal(-1, 1.5, gene_count) + np.log(2) * changes * is_case[:, None]
    log_rates += rng.normal(0, scenario.size_std, (len(is_case), 1))
    cell_counts = np.maximum(40 * rng.lognormal(0, scenario.size_std, len(is_case)), 10).astype(int)
    samples = np.arange(len(is_case)).repeat(cell_counts)
    means = np.exp(log_rates)[samples] * rng.lognormal(0, 0.3, (len(samples), 1))
    counts = rng.negative_binomial(_CELL_SHAPE, _CELL_SHAPE / (_CELL_SHAPE + means))
    obs = pd.DataFrame(
        {
            "condition": np.where(is_case, "case", "control")[samples],
            "donor": [f"donor_{donor}" for donor in donors[samples]],
            "sample": [f"sample_{sample}" for sample in samples],
        },
        index=[f"cell_{index}" for index in range(len(samples))],
    )
    var = pd.DataFrame({"log2_fold_change": changes}, [f"gene_{i}" for i in range(gene_count)])
    return anndata.AnnData(csr_matrix(counts, dtype=np.float32), obs, var)


def score_table(table: pd.DataFrame, adata: anndata.AnnData) -> pd.Series:
    """A gene that was not tested counts against the power."""
    truth = adata.var["log2_fold_change"][table["names"]].to_numpy()
    is_called = (table["pvals_adj"] < FALSE_DISCOVERY_RATE).to_numpy()
    is_correct = np.sign(table["logfoldchanges"]) == np.sign(truth)
    half_widths = ndtri(0.975) * table["logfoldchange_errors"]
    return pd.Series(
        {
            "false discovery rate": (is_called & ~is_correct).sum() / max(is_called.sum(), 1),
            "coverage": (abs(table["logfoldchanges"] - truth) < half_widths).mean(),
            "power": (is_called & is_correct).sum() / (adata.var["log2_fold_change"] != 0).sum(),
        }
    )


def score_scenario(
    scenario: Scenario, case_count: int, control_count: int, repetition_count: int
) -> Results:
    """Means over the repetitions."""
    design = "~ donor + condition" if scenario.is_paired else None
    scores = []
    for repetition in range(repetition_count):
        seed = 1000 * (100 * case_count + control_count) + repetition
        adata = simulate_donors(scenario, case_count, control_count, seed)
        table = de(adata, "condition", reference="control", sample_key="sample", design=design)
        scores.append(score_table(table, adata))
    return dict(pd.DataFrame(scores).mean().to_dict())


def measure_calibration() -> Results:
    results = {
        f"{name}, {case_count} against {control_count}": score_scenario(
            scenario, case_count, control_count, _REPETITION_COUNT
        )
        for name, scenario in SCENARIOS.items()
        for case_count, control_count in _GROUP_SIZES
        if case_count == control_count or not scenario.is_paired
    }
    table = pd.DataFrame(results).T
    worst = {
        "false discovery rate": float(table["false discovery rate"].max()),
        "coverage": float(table["coverage"].min()),
    }
    return results | {"worst": worst}
