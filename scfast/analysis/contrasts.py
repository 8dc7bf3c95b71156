"""Which groups of cells are compared, and the table that a comparison gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from scfast.data.labels import read_labels
from scfast.data.tables import as_text
from scfast.errors import InputError, listing
from scfast_kernels.jit import Array

REST, _LEAST_CELLS, _MOST_ENTRIES = "rest", 2, 10**8
_FRACTION_COLUMNS = "pct_nz_group", "pct_nz_reference"
_STATISTIC_COLUMNS = "scores", "logfoldchanges", "logfoldchange_errors", "pvals", "pvals_adj"
COLUMNS = "group", "names", *_STATISTIC_COLUMNS, *_FRACTION_COLUMNS


def read_ordered_labels(values: pd.Series) -> pd.Categorical:
    """As categories of text, in the order of any that `values` has, so that 2 is before 10."""
    labels = read_labels(values.to_frame("labels"), "labels").array
    if not hasattr(values, "cat"):
        return labels
    order = dict.fromkeys(as_text(pd.Series(values.cat.categories)))
    return labels.reorder_categories([name for name in order if name in labels.categories])


@dataclass(frozen=True)
class Contrasts:
    key: str  # the name of the groups' column
    names: list[str]  # of all groups
    codes: Array  # of each cell; -1 takes no part
    all_codes: Array  # the same, with the groups that no comparison has
    tested: Array  # groups
    reference: int | None  # None is the rest

    @classmethod
    def of(
        cls, values: pd.Series, groups: Sequence[Any] | None, reference: Any, n_genes: int
    ) -> "Contrasts":
        key = str(values.name)
        labels = read_ordered_labels(values)
        names, codes = list(labels.categories), labels.codes.astype(np.int32)
        if len(names) * n_genes > _MOST_ENTRIES or len(names) > max(len(values) / 2, 20):
            raise InputError(f"{key!r} has {len(names):,} values, which is too many for groups.")

        def find(requested: Sequence[Any]) -> Array:
            wanted = list(as_text(pd.Series(list(requested), dtype=object)))
            if unknown := [name for name in wanted if name not in names]:
                raise InputError(
                    f"{key!r} has no group {listing(unknown)}; it has {listing(names)}."
                )
            return pd.unique(pd.Index(names).get_indexer(wanted))

        rest = reference is None or (reference == REST and REST not in names)
        other = None if rest else int(find([reference])[0])
        groups = [groups] if np.isscalar(groups) else groups
        tested = np.arange(len(names)) if groups is None else find(groups)
        tested = tested[tested != other]
        if other is not None:
            codes[~np.isin(codes, [other, *tested])] = -1
        contrasts = cls(key, names, codes, labels.codes, tested, other)
        if not tested.size:
            contrasts.check_sizes()
        return contrasts

    def check_sizes(self) -> None:
        own, others = self.sides(self.sizes)
        if not self.tested.size or min(own.min(), others.min()) < _LEAST_CELLS:
            small = [self.names[i] for i in self.tested[own < _LEAST_CELLS]]
            raise InputError(
                f"Each side of a comparison needs {_LEAST_CELLS} cells. "
                + (f"Leave out {listing(small)}, by naming the other groups. " if small else "")
                + f"The groups of {self.key!r}: {listing(self.names)}."
            )

    @property
    def sizes(self) -> Array:
        return np.bincount(self.codes[self.codes >= 0], minlength=len(self.names))

    def describe(self, group: int) -> str:
        reference = "the rest" if self.reference is None else repr(self.names[self.reference])
        return f"{self.names[group]!r} against {reference}"

    def select_cells(self, mask: Array) -> "Contrasts":
        """The comparisons for which the cells in `mask` suffice. Other cells take no part."""
        selected = replace(self, codes=np.where(mask, self.codes, -1))
        is_testable = np.minimum(*selected.sides(selected.sizes)) >= _LEAST_CELLS
        return replace(selected, tested=self.tested[is_testable])

    def sides(self, sums: Array) -> tuple[Array, Array]:
        """From sums for all groups: those of each tested one, and of what it is compared with."""
        own = sums[self.tested]
        if self.reference is None:
            return own, sums.sum(axis=0) - own
        return own, np.broadcast_to(sums[self.reference], own.shape)

    def table(self, genes: Sequence[str], stored: Array, **columns: Array) -> pd.DataFrame:
        """`stored` counts each group's cells with a count. Columns are (tested groups, genes)."""
        fractions = list(map(np.divide, self.sides(stored), self.sides(self.sizes[:, None])))
        return make_table([self.names[group] for group in self.tested], genes, fractions, columns)


def make_table(
    groups: Sequence[str], genes: Sequence[str], fractions: list[Array], columns: dict[str, Array]
) -> pd.DataFrame:
    """Arrays are (groups, genes). Genes go by falling score within a group.

    `fractions` are those of the cells with a count, in the group and in its reference.
    """
    from scipy.stats import false_discovery_control  # slow to import

    columns = columns | {"pvals_adj": false_discovery_control(columns["pvals"], axis=1)}
    columns |= dict(zip(_FRACTION_COLUMNS, fractions, strict=True))
    order = np.argsort(-columns["scores"], axis=1, kind="stable")
    keys = {
        "group": pd.Categorical.from_codes(np.repeat(np.arange(len(groups)), len(genes)), groups),
        "names": np.asarray(genes, object)[order.ravel()],
    }
    values = {name: np.take_along_axis(x, order, 1).ravel() for name, x in columns.items()}
    return pd.DataFrame(keys | values)


def p_values(effect: Array, error: Array, threshold: float = 0) -> Array:
    """Two-sided, against an effect of at most `threshold` (McCarthy and Smyth 2009)."""
    return np.minimum(
        ndtr((threshold - abs(effect)) / error) + ndtr((-threshold - abs(effect)) / error), 1
    )
