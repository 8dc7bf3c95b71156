"""Compare groups with samples as the replicates: plan from `obs`, then sum and test.

A *pseudobulk* is the cells of one group in one sample, within one stratum. A *row* of a design is
the pseudobulks of one sample on one side of a comparison.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

from scfast.analysis.contrasts import Contrasts, make_table
from scfast.analysis.samples import likelihood_ratio, pseudobulk
from scfast.analysis.samples.design import (
    CovariateValues,
    UntestableError,
    build_design,
    encode_covariates,
    reduce_covariates,
)
from scfast.analysis.samples.formula import Term, Variable
from scfast.analysis.samples.glm import BlockDesign
from scfast.analysis.samples.normalization import select_expressed_genes
from scfast.analysis.strata import Strata, report_skipped
from scfast.data.counts import Counts
from scfast.data.matrix import CHUNK_VALUES
from scfast.errors import InputError, warn_caller
from scfast.memory import Budget
from scfast_kernels.jit import Array
from scfast_kernels.launch import n_threads

_BYTES_PER_RESULT = 200  # a row of the table, with the copies that make it
_BYTES_PER_FITTED_COUNT = 72
_BYTES_PER_FITTED_GENE = 3000  # mostly its posterior
_BYTES_PER_THREAD = 16 * CHUNK_VALUES  # for reading, and later for fitting


@dataclass(frozen=True)
class _Pseudobulks:
    """In the order of their strata."""

    cell_codes: Array  # each cell's pseudobulk, or -1
    strata: Array
    groups: Array
    samples: Array
    sizes: Array
    covariates: CovariateValues


@dataclass(frozen=True)
class _Comparison:
    stratum: int
    group: int
    design: BlockDesign
    membership: csr_array  # (rows of the design, pseudobulks)
    unmatched_count: int  # rows that were dropped for being alone in their block


def _index_pseudobulks(
    obs: pd.DataFrame, contrasts: Contrasts, strata: Strata, samples: pd.Series, terms: list[Term]
) -> _Pseudobulks:
    cell_keys = strata.codes, contrasts.codes, samples.cat.codes.to_numpy()
    is_used = np.all([codes >= 0 for codes in cell_keys], axis=0)
    if not is_used.any():
        raise InputError(f"within, {strata.key!r}, is missing for every compared cell.")
    shape = len(strata.names), len(contrasts.names), len(samples.cat.categories)
    keys = np.ravel_multi_index([codes[is_used] for codes in cell_keys], shape)
    codes, distinct_keys = pd.factorize(keys, sort=True)
    cell_codes = np.full(len(obs), -1, np.int32)
    cell_codes[is_used] = codes
    covariates = {}
    if terms:
        cell_values = encode_covariates(obs[is_used], terms)
        covariates = dict(reduce_covariates(cell_values, codes, str(samples.name)))
    stratum_codes, group_codes, sample_codes = np.unravel_index(distinct_keys, shape)
    sizes = np.bincount(codes)
    return _Pseudobulks(cell_codes, stratum_codes, group_codes, sample_codes, sizes, covariates)


def _plan_comparison(
    pseudobulks: _Pseudobulks,
    stratum: int,
    group: int,
    reference: int | None,
    terms: list[Term],
    sample_key: str,
    min_cells: int,
) -> _Comparison:
    is_member = pseudobulks.strata == stratum
    if reference is not None:
        is_member &= np.isin(pseudobulks.groups, [group, reference])
    members = np.flatnonzero(is_member)
    row_keys = 2 * pseudobulks.samples[members] + (pseudobulks.groups[members] == group)
    is_large_enough = np.bincount(row_keys, pseudobulks.sizes[members])[row_keys] >= min_cells
    members = members[is_large_enough]
    distinct_keys, row_codes = np.unique(row_keys[is_large_enough], return_inverse=True)
    sample_codes, sides = np.divmod(distinct_keys, 2)
    member_values = {name: values[members] for name, values in pseudobulks.covariates.items()}
    values = dict(reduce_covariates(member_values, row_codes, sample_key))
    if np.unique(sample_codes).size < sample_codes.size:  # a sample on both sides is a pair
        sample_variable = Variable(sample_key, is_categorical=True)
        terms = [(sample_variable,), *terms]
        values[sample_variable] = sample_codes
    design, rows = build_design(terms, values, sides == 1, min_cells)
    shape = len(distinct_keys), len(pseudobulks.sizes)
    membership = csr_array((np.ones(members.size), (row_codes, members)), shape)
    return _Comparison(stratum, group, design, membership[rows], int((~rows).sum()))


def _split_into_passes(stratum_bytes: Array, available_bytes: int) -> Iterator[range]:
    """Ranges of strata whose sums fit in memory together."""
    start = 0
    for stop in range(1, len(stratum_bytes)):
        if stratum_bytes[start : stop + 1].sum() > available_bytes:
            yield range(start, stop)
            start = stop
    yield range(start, len(stratum_bytes))


def _plan_passes(
    comparisons: Sequence[_Comparison], pseudobulks: _Pseudobulks, gene_count: int, budget: Budget
) -> Iterator[range]:
    stratum_bytes = np.bincount(pseudobulks.strata) * pseudobulk.BYTES_PER_SUM
    stratum_bytes += (pseudobulks.groups.max() + 1) * pseudobulk.BYTES_PER_DETECTION_COUNT
    stratum_bytes *= gene_count
    max_rows = max(len(comparison.design.blocks) for comparison in comparisons)
    bytes_per_gene = _BYTES_PER_FITTED_COUNT * max_rows + _BYTES_PER_FITTED_GENE
    bytes_per_gene += _BYTES_PER_RESULT * len(comparisons)
    thread_count = min(n_threads(), likelihood_ratio.MAX_THREADS)
    working_bytes = bytes_per_gene * gene_count + _BYTES_PER_THREAD * (thread_count + 2)
    budget.require(working_bytes + int(stratum_bytes.max()), "The test", "compare fewer groups")
    return _split_into_passes(stratum_bytes, budget.room - working_bytes)


def _fit_comparison(
    comparison: _Comparison, counts: Array, is_tested: Array, threshold: float
) -> tuple[Array, dict[str, Array]]:
    """Return a mask of the tested genes, and their columns of the table."""
    genes = select_expressed_genes(counts, min(is_tested.sum(), (~is_tested).sum()))
    if not genes.any():
        raise UntestableError("no gene has enough counts in enough samples")
    counts = counts.compress(genes, axis=1)
    effects = likelihood_ratio.estimate_effects(comparison.design, counts, threshold * np.log(2))
    return genes, {
        "scores": effects.scores,
        "logfoldchanges": effects.estimates / np.log(2),
        "logfoldchange_errors": effects.errors / np.log(2),
        "pvals": effects.p_values,
    }


class SampleComparisons:
    """The comparison of each tested group in each stratum. Only `run` reads counts."""

    def __init__(
        self,
        counts: Counts,
        contrasts: Contrasts,
        strata: Strata,
        samples: pd.Series,
        terms: list[Term],
        min_cells: int,
    ) -> None:
        obs = counts.obs_with(variable.name for term in terms for variable in term)
        self._counts = counts
        self._contrasts = contrasts
        self._strata = strata
        self._sample_key = str(samples.name)
        self._pseudobulks = _index_pseudobulks(obs, contrasts, strata, samples, terms)
        self._skipped: dict[str, str] = {}
        self._comparisons = []
        options = contrasts.reference, terms, self._sample_key, min_cells
        for stratum in range(len(strata.names)):
            for group in contrasts.tested:
                try:
                    comparison = _plan_comparison(self._pseudobulks, stratum, group, *options)
                except UntestableError as error:
                    self._skip(stratum, group, error)
                else:
                    self._comparisons.append(comparison)

    def _warn_of_unmatched_samples(self) -> None:
        """A few pairs make an otherwise unpaired design a paired one, without most of its data."""
        for comparison in self._comparisons:
            matched_count = comparison.membership.shape[0]
            if comparison.unmatched_count > matched_count:
                label = self._contrasts.describe(comparison.group)
                warn_caller(
                    f"The test of {self._strata.describe(comparison.stratum, label)} is paired: it "
                    f"uses {matched_count} samples, and drops {comparison.unmatched_count} that "
                    "have no pair. For an unpaired test of all, give a sample_key with one group "
                    "in each sample, and leave the donors out of design."
                )
                return

    def _skip(self, stratum: int, group: int, error: UntestableError) -> None:
        """One of several comparisons may fail without failing the others."""
        label = self._strata.describe(stratum, self._contrasts.describe(group))
        reason = f"With {self._sample_key!r} as the replicates, {error}."
        if self._strata.key is None and len(self._contrasts.tested) == 1:
            raise InputError(f"Cannot test {label}. {reason}") from None
        self._skipped[label] = reason

    def _run_pass(self, strata: range, threshold: float) -> Iterator[tuple[int, pd.DataFrame]]:
        comparisons = [item for item in self._comparisons if item.stratum in strata]
        if not comparisons:
            return
        pseudobulks = self._pseudobulks
        contrasts = self._contrasts
        group_count = int(pseudobulks.groups.max()) + 1
        start, stop = np.searchsorted(pseudobulks.strata, [strata.start, strata.stop])
        groups = pseudobulks.groups[start:stop]
        sizes = pseudobulks.sizes[start:stop]
        is_read = (pseudobulks.cell_codes >= start) & (pseudobulks.cell_codes < stop)
        # Cells with a count are counted for each group of each stratum.
        stratum_groups, detection_rows = np.unique(
            pseudobulks.strata[start:stop] * group_count + groups, return_inverse=True
        )
        view = replace(self._counts.view(), mask=is_read)
        sums = pseudobulk.sum_pseudobulks(
            view, pseudobulks.cell_codes[is_read] - start, detection_rows
        )
        cell_counts = np.bincount(detection_rows, sizes)
        for comparison in comparisons:
            membership = comparison.membership[:, start:stop]
            is_tested = membership @ (groups == comparison.group) > 0
            try:
                genes, columns = _fit_comparison(
                    comparison, membership @ sums.counts, is_tested, threshold
                )
            except UntestableError as error:
                self._skip(comparison.stratum, comparison.group, error)
                continue
            local_groups = stratum_groups - comparison.stratum * group_count
            in_group = local_groups == comparison.group
            in_reference = (local_groups >= 0) & (local_groups < group_count) & ~in_group
            if contrasts.reference is not None:
                in_reference &= local_groups == contrasts.reference
            fractions = [
                sums.detection_counts[side].sum(axis=0)[None, genes] / cell_counts[side].sum()
                for side in (in_group, in_reference)
            ]
            table = make_table(
                [contrasts.names[comparison.group]],
                self._counts.var_names[genes],
                fractions,
                {name: values[None] for name, values in columns.items()},
            )
            yield comparison.stratum, table

    def run(self, threshold: float, budget: Budget) -> list[tuple[int, pd.DataFrame]]:
        """Each comparison's stratum and table. `threshold` is a log2 fold change."""
        tables: list[tuple[int, pd.DataFrame]] = []
        self._warn_of_unmatched_samples()
        if self._comparisons:
            gene_count = self._counts.shape[1]
            passes = _plan_passes(self._comparisons, self._pseudobulks, gene_count, budget)
            with threadpool_limits(1, "blas"):  # chunks of genes have a thread each already
                for strata in passes:
                    tables.extend(self._run_pass(strata, threshold))
        report_skipped(self._skipped, has_results=bool(tables))
        return tables
