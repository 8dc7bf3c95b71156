"""The output of `scfast de`: the table as CSV or h5ad."""

from pathlib import Path

import pandas as pd

from scfast.analysis.markers import rank_genes_groups
from scfast.data.h5ad import make_adata, write_h5ad
from scfast.data.tables import as_text
from scfast.errors import InputError
from scfast.files import replacing, write_csv

_PER_FIELD, _FIELD_BYTES = 80, 64_000


def check_storable(path: Path, groups: pd.Series) -> None:
    """scanpy's layout has a field for each group, and HDF5 has little room for their names."""
    size = sum(len(name.encode()) + _PER_FIELD for name in as_text(groups).categories)
    if path.suffix.lower() != ".csv" and size > _FIELD_BYTES:
        raise InputError("An h5ad file cannot hold so many groups with these names. Write a .csv.")


def write(path: Path, table: pd.DataFrame, groups: pd.Series) -> None:
    """As CSV, or as an h5ad file of the cells' groups and scanpy's layout."""
    if path.suffix.lower() == ".csv":
        write_csv(path, table)
        return
    obs = pd.DataFrame({str(groups.name): as_text(groups)}, groups.index.rename(None))
    with replacing(path) as scratch:
        write_h5ad(
            make_adata(obs=obs, uns={"rank_genes_groups": rank_genes_groups(table)}), scratch
        )
