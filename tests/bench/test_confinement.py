import anndata
import numpy as np
import pandas as pd
import pytest

from scfast_bench.confinement import summarize_cases
from scfast_bench.confinement_cases import confine_cell_type, list_cases


@pytest.mark.parametrize(
    ("source", "expected_counts"),
    [("pancreas", [[40, 0], [50, 10]]), ("sorted pancreas", [[40, 0], [0, 10]])],
)
def test_a_type_is_confined_to_each_batch_with_30_of_its_cells(source, expected_counts):
    sizes = [40, 30, 50, 10]
    batches = np.repeat(["x", "y", "x", "y"], sizes)
    columns = {"cell_type": np.repeat([*"aabb"], sizes), "batch": batches, "library": batches}
    adata = anndata.AnnData(obs=pd.DataFrame(columns).rename(index=str))
    cases = list(list_cases(source, adata.obs))
    assert [case[1:] for case in cases] == [
        ("a", "x", "test"),
        ("a", "y", "validation"),
        ("b", "x", "validation"),
    ]
    obs = confine_cell_type(adata, cases[0]).obs
    assert pd.crosstab(obs["cell_type"], obs["batch"]).to_numpy().tolist() == expected_counts


def test_the_summary_compares_with_the_better_baseline():
    def make_row(source, *purities):
        methods = zip(("scfast", "Harmony", "scvi-tools"), purities, strict=False)
        return {"source": source} | {name: {"purity": value} for name, value in methods}

    rows = [
        make_row("cell lines", 0.9, 1),
        make_row("kang", 0.7, 0.6, 0.9),
        make_row("kang", 0.7, 0.72),
    ]
    assert list(summarize_cases(rows).values()) == pytest.approx([0.9, 0.5, -0.2])
