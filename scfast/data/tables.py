"""Tables of cells: categories by value, and several tables as one."""

from collections.abc import Sequence
from itertools import count

import numpy as np
import pandas as pd

_COMMON_TYPES = ("b", "boolean"), ("u", "UInt64"), ("iu", "Int64"), ("iuf", "float64")


def as_text(values: pd.Series) -> pd.Categorical:
    """Categories by value: 1, 1.0 and "1" are the same one, and missing values stay missing."""
    codes, distinct = pd.factorize(values)
    names = [
        str(int(v)) if isinstance(v, float | np.floating) and float(v).is_integer() else str(v)
        for v in distinct
    ]
    merged, categories = pd.factorize(np.array(names, object), sort=True)
    return pd.Categorical.from_codes(np.append(merged, -1)[codes], categories)


def rows_by_label(labels: pd.Categorical) -> dict[str, np.ndarray]:
    """For each label that occurs."""
    return dict(pd.Series(labels).groupby(labels, observed=True).indices)


def mask_first_rows(codes: np.ndarray, max_count: int) -> np.ndarray:
    """A mask of the first `max_count` rows of each code but -1."""
    ranks = pd.Series(codes).groupby(codes).cumcount().to_numpy()
    return np.asarray((ranks < max_count) & (codes >= 0))


def sample_by_code(codes: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """A mask of up to `most` random rows for each code but -1."""
    order, mask = rng.permutation(codes.size), np.empty(codes.size, bool)
    mask[order] = mask_first_rows(codes[order], most)
    return mask


def find_column(table: pd.DataFrame, names: Sequence[str]) -> str | None:
    """The first of these names that the table has, in any letter case."""
    present = {str(name).lower(): name for name in table.columns[::-1]}
    return next((present[name.lower()] for name in names if name.lower() in present), None)


def make_room(table: pd.DataFrame, name: str) -> str | None:
    """Rename the column, if there is one, so that another can take its name."""
    if name not in table:
        return None
    kept = next(key for i in count(1) if (key := name + "_input" * i) not in table)
    table.columns = table.columns.where(table.columns != name, kept)
    return kept


def make_unused_names(names: pd.Index, taken_names: Sequence[str]) -> pd.Index:
    """`names`, with as many asterisks appended as keep them all out of `taken_names`."""
    candidates = (names + "*" * length for length in count(1))
    return next(candidate for candidate in candidates if not candidate.isin(taken_names).any())


def _stack_column(name: str, tables: Sequence[pd.DataFrame]) -> pd.Series:
    present = [table[name] for table in tables if name in table]
    dtypes = {part.dtype for part in present}
    if len(dtypes) == 1 and len(present) == len(tables) and present[0].dtype != object:
        return pd.concat(present, ignore_index=True)
    # Otherwise the type must hold every value, and gaps, and be one that h5ad can store.
    kinds = {dtype.kind for dtype in dtypes}
    common = next((name for within, name in _COMMON_TYPES if kinds <= set(within)), "object")
    parts = [table.get(name, pd.Series(np.nan, table.index)).astype(common) for table in tables]
    values = pd.concat(parts, ignore_index=True)
    return pd.Series(as_text(values)) if common == "object" else values


def stack_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    if len(tables) == 1:
        return tables[0]
    names = dict.fromkeys(name for table in tables for name in table.columns)
    index = tables[0].index.append([table.index for table in tables[1:]])
    if index.name in names:  # h5ad would store the two in one place
        index = index.rename(None)
    return pd.DataFrame({name: _stack_column(name, tables).array for name in names}, index=index)
