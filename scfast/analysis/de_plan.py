"""Check the options of a differential expression test, choose the test, and run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from scfast.analysis import replicates
from scfast.analysis.confounding import ConfoundingError
from scfast.analysis.contrasts import REST, Contrasts
from scfast.analysis.fold_changes import fold_changes
from scfast.analysis.samples.formula import parse_covariate_terms
from scfast.analysis.strata import Strata, report_skipped
from scfast.analysis.wilcoxon import wilcoxon
from scfast.data.counts import Counts
from scfast.data.covariates import column
from scfast.data.formats.store import StoreSource
from scfast.errors import InputError, check_choice, check_positive, check_whole
from scfast.memory import Budget
from scfast.model import Model

_MODEL_THRESHOLD = 0.25
_MAX_CELLS = 20_000


@dataclass(frozen=True)
class DeOptions:
    """The parameters of `de` with these names."""

    groupby: str | pd.Series
    groups: Sequence[Any] | None
    reference: Any
    sample_key: str | pd.Series | None
    design: str | None
    within: str | pd.Series | None
    replicates: str
    min_cells: int
    threshold: float | None
    max_cells: int | None
    min_overlap: float
    max_memory: int | str | None
    seed: int

    def __post_init__(self) -> None:
        check_choice("replicates", self.replicates, replicates.CHOICES)
        if self.replicates == "cells" and self.design is not None:
            raise InputError('design is for a test of samples, not for replicates="cells".')
        if self.threshold:
            check_positive("threshold", self.threshold)
        if self.max_cells is not None:
            check_whole("max_cells", self.max_cells, 2)
        check_whole("min_cells", self.min_cells)
        check_whole("seed", self.seed, 0)


def _read_column(counts: Counts, parameter: str, key: str | pd.Series | None) -> pd.Series | None:
    if key is None:
        return None
    if isinstance(key, str):
        return column(counts.obs_with([key]), key).rename(key)
    if not isinstance(key, pd.Series):
        raise InputError(f"{parameter} must be the name of a column or a Series, not {key!r}.")
    if not key.index.equals(counts.obs.index):
        raise InputError(f"The index of {parameter} is not the cells' names in their order.")
    return key.rename(parameter if key.name is None else str(key.name))


class DePlan:
    """The comparisons and their replicates, from `obs` alone.

    `batch_keys` are the categorical covariates of a model of these cells, if there is one.
    """

    def __init__(self, counts: Counts, options: DeOptions, batch_keys: Sequence[str]) -> None:
        labels = _read_column(counts, "groupby", options.groupby)
        if labels is None:
            raise InputError("groupby must be the name of a column or a Series, not None.")
        samples = _read_column(counts, "sample_key", options.sample_key)
        within = _read_column(counts, "within", options.within)
        self._counts = counts
        self._options = options
        self._contrasts = Contrasts.of(labels, options.groups, options.reference, counts.shape[1])
        self._strata = Strata.from_column(within, self._contrasts.key, len(labels))
        self._terms = parse_covariate_terms(options.design, self._contrasts.key)
        self._samples = None
        if options.replicates != "cells":
            self._samples, self._contrasts = replicates.choose_replicates(
                counts,
                self._contrasts,
                samples,
                batch_keys,
                requires_samples=options.replicates == "samples" or options.design is not None,
                min_cells=options.min_cells,
            )

    @property
    def sample_key(self) -> str | None:
        """The column of the replicates, or None if they are cells."""
        return None if self._samples is None else str(self._samples.name)

    def _choose_cell_test(
        self, model: Model | None, budget: Budget
    ) -> Callable[[Contrasts], pd.DataFrame]:
        options = self._options
        if model is not None:
            return partial(
                fold_changes,
                model,
                self._counts,
                threshold=_MODEL_THRESHOLD if options.threshold is None else options.threshold,
                max_cells=options.max_cells or _MAX_CELLS,
                min_overlap=options.min_overlap,
                seed=options.seed,
                budget=budget,
            )
        if (options.threshold, options.max_cells) != (None, None):
            raise InputError("For cells, threshold and max_cells are for a test with a model.")
        if any(isinstance(source, StoreSource) for source in self._counts.sources):
            raise InputError(
                "A packed store has only the chosen genes, so not the cells' whole libraries. Give "
                "Wilcoxon's test the inputs that it was packed from."
            )
        return partial(wilcoxon, self._counts, budget=budget)

    def _compare_cells(self, model: Model | None, budget: Budget) -> list[tuple[int, pd.DataFrame]]:
        compare = self._choose_cell_test(model, budget)
        strata = self._strata
        if strata.key is None:
            self._contrasts.check_sizes()
            return [(0, compare(self._contrasts))]
        tables = []
        skipped = {}
        for stratum in range(len(strata.names)):
            contrasts = self._contrasts.select_cells(strata.codes == stratum)
            reasons = dict.fromkeys(self._contrasts.tested, "Each side needs 2 cells.")
            try:
                if contrasts.tested.size:
                    tables.append((stratum, compare(contrasts)))
                reasons = {
                    key: text for key, text in reasons.items() if key not in contrasts.tested
                }
            except ConfoundingError as error:
                reasons |= dict.fromkeys(contrasts.tested, str(error))
            for group, reason in reasons.items():
                skipped[strata.describe(stratum, contrasts.describe(group))] = reason
        report_skipped(skipped, has_results=bool(tables))
        return tables

    def run(self, model: Model | None) -> pd.DataFrame:
        """Read the counts, and return the table. Only a test of cells uses `model`."""
        options = self._options
        contrasts = self._contrasts
        budget = Budget.choose(options.max_memory)
        if self._samples is None:
            tables = self._compare_cells(model, budget)
            method = "scfast" if model else "wilcoxon"
        else:
            from scfast.analysis.samples.comparisons import SampleComparisons  # slow to import

            comparisons = SampleComparisons(
                self._counts, contrasts, self._strata, self._samples, self._terms, options.min_cells
            )
            tables = comparisons.run(options.threshold or 0, budget)
            method = "pseudobulk"
        table = self._strata.concatenate_tables(tables, contrasts)
        reference = contrasts.reference
        parameters = {
            "groupby": contrasts.key,
            "reference": REST if reference is None else contrasts.names[reference],
            "method": method,
            "corr_method": "benjamini-hochberg",
            "use_raw": False,
            "replicates": "cells" if self._samples is None else "samples",
            "sample_key": self.sample_key,
            "design": options.design,
            "within": self._strata.key,
        }
        table.attrs = {name: value for name, value in parameters.items() if value is not None}
        return table
