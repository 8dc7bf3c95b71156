"""The values of `within`: subsets of the cells that are tested separately."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from scfast.analysis.contrasts import COLUMNS, Contrasts, read_ordered_labels
from scfast.errors import InputError, warn_caller
from scfast_kernels.jit import Array

_MAX_STRATUM_COUNT = 10_000
_MAX_LISTED_COMPARISONS = 10


@dataclass(frozen=True)
class Strata:
    key: str | None  # None is one stratum of all cells
    names: list[str]
    codes: Array  # of each cell; -1 is in no stratum

    @classmethod
    def from_column(cls, within: pd.Series | None, groupby: str, cell_count: int) -> "Strata":
        if within is None:
            return cls(None, [""], np.zeros(cell_count, np.int8))
        key = str(within.name)
        if key.lower() == groupby.lower():
            raise InputError(f"within and groupby are both {key!r}. Name another column.")
        if key in COLUMNS:
            raise InputError(f"within is {key!r}, which is a column of the result. Rename it.")
        labels = read_ordered_labels(within)
        if not 0 < len(labels.categories) <= _MAX_STRATUM_COUNT:
            raise InputError(
                f"within must have 1 to {_MAX_STRATUM_COUNT:,} values; {key!r} has "
                f"{len(labels.categories):,}."
            )
        return cls(key, list(labels.categories), labels.codes)

    def describe(self, stratum: int, comparison: str) -> str:
        return comparison if self.key is None else f"{comparison} in {self.names[stratum]!r}"

    def concatenate_tables(
        self, tables: Sequence[tuple[int, pd.DataFrame]], contrasts: Contrasts
    ) -> pd.DataFrame:
        """One table from pairs of a stratum and a table. The strata are its last column."""
        if len(tables) == 1 and self.key is None:
            return tables[0][1]
        table = pd.concat([part for _, part in tables], ignore_index=True)
        group_names = [contrasts.names[group] for group in contrasts.tested]
        table["group"] = pd.Categorical(table["group"], group_names).remove_unused_categories()
        if self.key is not None:
            codes = np.repeat([stratum for stratum, _ in tables], [len(part) for _, part in tables])
            labels = pd.Categorical.from_codes(codes, self.names)
            table[self.key] = labels.remove_unused_categories()
        return table


def report_skipped(reasons: Mapping[str, str], has_results: bool) -> None:
    """Warn of the comparisons that could not be tested, or raise if no other could."""
    if not reasons:
        return
    labels = list(reasons)
    details = f"Cannot test {labels[0]}. {reasons[labels[0]]}"
    if not has_results:
        raise InputError(f"No comparison can be tested. {details}")
    omitted_count = len(labels) - _MAX_LISTED_COMPARISONS
    listed = "; ".join(labels[:_MAX_LISTED_COMPARISONS])
    listed += f"; and {omitted_count:,} more" if omitted_count > 0 else ""
    warn_caller(f"The result has no rows for {listed}. {details}")
