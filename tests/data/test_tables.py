import anndata
import pandas as pd

from scfast.data.h5ad import write_h5ad
from scfast.data.tables import stack_tables


def test_unlike_tables_keep_their_values_and_can_be_saved(tmp_path):
    grade = pd.Categorical(["lo"], ["lo", "hi"], ordered=True)
    first = {
        "grade": grade,
        "n": pd.array([1], "Int64"),
        "id": [2**60 + 1],
        "ok": [True],
        "mix": [1],
    }
    second = {"grade": grade, "n": [0.5], "barcode": ["other"], "mix": ["a"]}
    tables = [
        pd.DataFrame(t, pd.Index([i], name="barcode"))
        for i, t in zip("xy", (first, second), strict=True)
    ]
    write_h5ad(anndata.AnnData(obs=stack_tables(tables)), tmp_path / "a.h5ad")
    obs = anndata.read_h5ad(tmp_path / "a.h5ad").obs
    assert obs["grade"].dtype == grade.dtype
    assert obs.astype(object).where(obs.notna(), None).to_dict("list") == {
        "grade": ["lo", "lo"],
        "n": [1, 0.5],
        "id": [2**60 + 1, None],
        "ok": [True, None],
        "mix": ["1", "a"],
        "barcode": [None, "other"],
    }
