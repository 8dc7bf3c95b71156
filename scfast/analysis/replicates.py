"""Choose the replicates of a test: samples if the groups are a property of them, or else cells."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from scfast.analysis.contrasts import Contrasts
from scfast.analysis.samples.design import MIN_SAMPLES
from scfast.data.counts import Counts
from scfast.data.covariates import spellings
from scfast.data.labels import read_labels
from scfast.errors import InputError, warn_caller
from scfast_kernels.jit import Array

CHOICES = "auto", "samples", "cells"
_MAX_MISLABELED_FRACTION = 0.1  # of a side's cells, in samples that are mostly of another group
_MAX_SPLIT_FRACTION = 0.1  # of cells, outside the largest sample of their donor and group
_DONOR_WORDS = "donor|patient|subject|individual|participant|mouse|animal"
_ID_SUFFIX = "([ ._-]?(id|uuid|name|number|num|no))?"
_DONOR_COLUMN = re.compile(rf"(?i)({_DONOR_WORDS}|ind|pid){_ID_SUFFIX}")
_PAIR_COLUMN = re.compile(rf"{_DONOR_COLUMN.pattern}|replicate{_ID_SUFFIX}")
_SAMPLE_COLUMN = re.compile(
    rf"{_DONOR_COLUMN.pattern}|((bio)?sample|specimen|replicate|batch|library){_ID_SUFFIX}"
    r"|orig\.ident|file"
)
_CLUSTER_COLUMN = re.compile(r"(?i)leiden|louvain|cluster|cell[ ._]?(type|line)|annotation")
_CONDITION_COLUMN = re.compile(
    r"(?i)condition|treat|stim|disease|diagnos|genotype|perturb|infect|vaccin|time[ ._]?point"
)
_DONOR_PROPERTY_COLUMN = re.compile(rf"{_CONDITION_COLUMN.pattern}|{_DONOR_WORDS}")
_CELL_LEVEL_NOTE = (
    "so cells are the replicates. The p-values say that these cells differ, not that other donors "
    "or cultures would. If there are several samples of each group, name their column with "
    "--sample-key (sample_key=)."
)


class Replicates(NamedTuple):
    samples: pd.Series | None  # each cell's, as categories; None for a cell-level test
    contrasts: Contrasts  # without any mislabeled cells


class _SampleLayout(NamedTuple):
    samples: pd.Series
    is_nested: bool  # whether the groups are a property of these samples
    is_mislabeled: Array  # for each cell; all False unless `is_nested`
    sample_counts: Array  # for each group

    def is_unreplicated(self) -> bool:
        return bool(self.sample_counts.max() <= 1)


def _analyze_samples(samples: pd.Series, contrasts: Contrasts) -> _SampleLayout:
    sample_codes = samples.cat.codes.to_numpy()
    is_known = (sample_codes >= 0) & (contrasts.all_codes >= 0)
    indices = sample_codes[is_known], contrasts.all_codes[is_known]
    shape = len(samples.cat.categories), len(contrasts.names)
    cell_counts = csr_array((np.ones(is_known.sum()), indices), shape)
    is_used = is_known & (contrasts.codes >= 0)
    is_mislabeled = is_used & (cell_counts.argmax(axis=1)[sample_codes] != contrasts.codes)
    mislabeled_counts, used_counts = (
        np.array(contrasts.sides(np.bincount(contrasts.codes[mask], minlength=shape[1])))
        for mask in (is_mislabeled, is_used)
    )
    is_nested = bool((mislabeled_counts <= _MAX_MISLABELED_FRACTION * used_counts).all())
    is_mislabeled &= is_nested
    is_used &= ~is_mislabeled
    pairs = pd.unique(sample_codes[is_used].astype(np.int64) * shape[1] + contrasts.codes[is_used])
    sample_counts = np.bincount(pairs % shape[1], minlength=shape[1])
    return _SampleLayout(samples, is_nested, is_mislabeled, sample_counts)


def _find_split_donor_key(
    obs: pd.DataFrame, samples: pd.Series, contrasts: Contrasts
) -> str | None:
    """The name of a column of donors that have several of `samples` in one group, if any."""
    for key in obs.columns:
        if key == samples.name or not _DONOR_COLUMN.fullmatch(str(key)):
            continue
        codes = pd.DataFrame(
            {
                "group": contrasts.codes,
                "donor": read_labels(obs, key).array.codes,
                "sample": samples.array.codes,
            }
        )
        sizes = codes[(codes >= 0).all(axis=1)].value_counts()
        unsplit_count = sizes.groupby(["group", "donor"]).max().sum()
        has_several_donors = len(sizes.index.unique("donor")) > 1
        if has_several_donors and unsplit_count < (1 - _MAX_SPLIT_FRACTION) * sizes.sum():
            return str(key)
    return None


def _analyze_candidates(
    obs: pd.DataFrame, contrasts: Contrasts, batch_keys: Sequence[str], min_cells: int
) -> list[_SampleLayout]:
    """The layouts of a model's batches, and of the columns that are named like samples."""
    keys = [name for key in batch_keys for name in spellings(obs, key)[:1]]
    keys += [name for name in obs.columns if _SAMPLE_COLUMN.fullmatch(str(name))]
    layouts = []
    for key in dict.fromkeys(keys):
        samples = read_labels(obs, key)
        is_mostly_known = samples.notna().to_numpy()[contrasts.codes >= 0].mean() > 0.5
        if is_mostly_known and samples.value_counts().median() >= min_cells:
            layouts.append(_analyze_samples(samples, contrasts))
    return layouts


def _choose_nested_layout(
    obs: pd.DataFrame, layouts: Sequence[_SampleLayout], contrasts: Contrasts
) -> _SampleLayout | None:
    """The coarsest with enough replicates: samples of one donor are not independent.

    Lanes that pool donors can be fewer than the donors, and are not coarser.
    """

    def rank_layout(layout: _SampleLayout) -> tuple[bool, bool, bool, int]:
        has_too_few = np.min(contrasts.sides(layout.sample_counts)) < MIN_SAMPLES
        splits_donors = _find_split_donor_key(obs, layout.samples, contrasts) is not None
        return layout.is_unreplicated(), has_too_few, splits_donors, layout.sample_counts.sum()

    return min((layout for layout in layouts if layout.is_nested), key=rank_layout, default=None)


def _is_cluster_column(name: str) -> bool:
    """Not for "patient_cluster" or "disease_annotation", which are properties of donors."""
    return bool(_CLUSTER_COLUMN.search(name) and not _DONOR_PROPERTY_COLUMN.search(name))


def _warn_of_cell_replicates(groupby: str, candidates: Sequence[_SampleLayout]) -> None:
    """For a `groupby` that no column of `candidates` is nested in."""
    donor_keys = [
        layout.samples.name
        for layout in candidates
        if _PAIR_COLUMN.fullmatch(str(layout.samples.name)) and not layout.is_unreplicated()
    ]
    if donor_keys:
        warn_caller(
            f"{groupby!r} varies within {donor_keys[0]!r}, so cells are the replicates, and the "
            "p-values say nothing of other donors. For a paired test, give that column as "
            "--sample-key (sample_key=); if its values restart in each group, make them unique "
            'first. For markers of cell types, replicates="cells" silences this warning.'
        )
    elif _CONDITION_COLUMN.search(groupby):
        warn_caller(f"No samples of {groupby!r} are known, {_CELL_LEVEL_NOTE}")


def _exclude_cells(layout: _SampleLayout, contrasts: Contrasts) -> Contrasts:
    key = layout.samples.name
    if missing_count := (layout.samples.isna().to_numpy() & (contrasts.codes >= 0)).sum():
        warn_caller(f"{missing_count:,} cells have no {key!r}, and are excluded.")
    if mislabeled_count := layout.is_mislabeled.sum():
        warn_caller(
            f"{mislabeled_count:,} cells have another {contrasts.key!r} than most cells of their "
            f"{key!r}, and are excluded."
        )
    return replace(contrasts, codes=np.where(layout.is_mislabeled, -1, contrasts.codes))


def choose_replicates(
    counts: Counts,
    contrasts: Contrasts,
    samples: pd.Series | None,
    batch_keys: Sequence[str],
    *,
    requires_samples: bool,
    min_cells: int,
) -> Replicates:
    """`samples` is the column of `sample_key`, and `batch_keys` a model's categorical covariates.

    Unless `requires_samples`, groups of one sample each are compared by their cells.
    """
    groupby = contrasts.key
    layout = None
    candidates = []
    if samples is not None:
        labels = read_labels(samples.to_frame(), samples.name)
        if not labels.notna().to_numpy()[contrasts.codes >= 0].any():
            raise InputError(f"sample_key {samples.name!r} is missing for every compared cell.")
        layout = _analyze_samples(labels, contrasts)
    elif requires_samples or not _is_cluster_column(groupby):
        candidates = _analyze_candidates(counts.obs, contrasts, batch_keys, min_cells)
        layout = _choose_nested_layout(counts.obs, candidates, contrasts)
    if layout is None:
        if requires_samples:
            raise InputError(
                'design and replicates="samples" need each cell\'s sample. Name that column of obs '
                "with --sample-key (sample_key=)."
            )
        _warn_of_cell_replicates(groupby, candidates)
        return Replicates(None, contrasts)
    sample_key = str(layout.samples.name)
    if layout.is_unreplicated() and not requires_samples:
        warn_caller(f"Each group of {groupby!r} is one sample, {_CELL_LEVEL_NOTE}")
        return Replicates(None, contrasts)
    if samples is None and sample_key not in batch_keys:
        warn_caller(
            f"{groupby!r} is constant within each {sample_key!r}, so those are the replicates. To "
            "choose the column, pass --sample-key (sample_key=)."
        )
    if donor_key := _find_split_donor_key(counts.obs, layout.samples, contrasts):
        warn_caller(
            f"Several samples of {sample_key!r} have the same {donor_key!r} and {groupby!r}. They "
            "count as independent, so the p-values are too small for a claim about other donors. "
            f"To sum them, give {donor_key!r} as --sample-key (sample_key=)."
        )
    return Replicates(layout.samples, _exclude_cells(layout, contrasts))
