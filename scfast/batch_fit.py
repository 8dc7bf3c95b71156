"""Find query batches that have the name of a reference batch, but another batch effect."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from scfast.data.cells import Encoded
from scfast.data.counts import View
from scfast.data.covariates import read_batches
from scfast.data.tables import sample_by_code
from scfast.engine.outputs import Outputs
from scfast.labeling.fingerprints import hash_rows
from scfast_kernels.groups import group_sums
from scfast_kernels.jit import Array

if TYPE_CHECKING:
    from scfast.model import Model

_MIN_BATCH_SIZE = 10  # cells
_SAMPLE_SIZE_BOUNDS = 30, 500  # cells of each batch
_TOTAL_SAMPLE_SIZE = 20_000
_PSEUDOCOUNT = 0.2  # for each cell, added to a gene's observed and expected counts
_MAX_MISFIT = 0.04  # a weighted mean of squared log ratios


def _compute_misfits(model: "Model", view: View, encoded: Encoded, groups: Array) -> Array:
    """For each group, the squared log ratio of observed to expected counts, beyond their noise."""
    sizes = np.bincount(groups)[:, None]
    gene_count = view.shape[1]
    observed = sum(group_sums(chunk, groups[rows], len(sizes)) for rows, chunk in view.chunks())
    expected, variances = np.zeros((2, len(sizes), gene_count))
    start = 0
    for chunk in Outputs(partial(model.inference, "likelihood"), view, encoded, 3 * gene_count, 0):
        means, dispersions, zero_probabilities = np.hsplit(chunk, 3)
        codes = groups[start : start + len(chunk)]
        start += len(chunk)
        inflated_means = means * (1 - zero_probabilities)
        spreads = inflated_means * (1 + means * (zero_probabilities + 1 / dispersions))
        expected += group_sums(inflated_means, codes, len(sizes))
        variances += group_sums(spreads, codes, len(sizes))
    pseudocounts = _PSEUDOCOUNT * sizes
    squares = np.square(np.log((observed + pseudocounts) / (expected + pseudocounts)))
    noise = variances / np.square(expected + pseudocounts)
    totals = (observed + expected) / 2
    weights = totals / (totals + pseudocounts) * (np.min(view.columns, axis=0) >= 0)
    return np.vecdot(weights, squares - noise) / np.maximum(weights.sum(axis=1), 1)


def find_misfit_batches(
    model: "Model", view: View, obs: pd.DataFrame, seed: int
) -> tuple[list[str], Array]:
    """Their names, and a mask of their cells, without those that are the reference's own.

    Cells with a new category of any covariate are not tested, as the model cannot decode them.
    """
    is_candidate = np.zeros(len(obs), bool)
    key = model.origin.batch_key
    if key is None or not model.expression_reference or model.settings.likelihood == "normal":
        return [], is_candidate
    is_candidate[:] = True
    for name, known in model.covariates.categories.items():
        is_candidate &= read_batches(obs, name).isin(known)
    if not is_candidate.any():
        return [], is_candidate
    for rows, chunk in view.chunks():
        is_new_cell = model.expression_reference.fingerprints.find_labels(hash_rows(chunk)) < 0
        is_candidate[rows] &= is_new_cell & (np.diff(chunk.indptr) > 0)
    batches = read_batches(obs, key)
    sizes = np.bincount(batches.codes[is_candidate], minlength=len(batches.categories))
    tested_codes = np.flatnonzero(sizes >= _MIN_BATCH_SIZE)
    is_candidate &= np.isin(batches.codes, tested_codes)
    if not tested_codes.size:
        return [], is_candidate
    sample_size = int(np.clip(_TOTAL_SAMPLE_SIZE // len(tested_codes), *_SAMPLE_SIZE_BOUNDS))
    rng = np.random.default_rng(seed)
    is_sampled = sample_by_code(np.where(is_candidate, batches.codes, -1), sample_size, rng)
    misfits = _compute_misfits(
        model,
        replace(view, mask=is_sampled),
        model.covariates.encode(obs[is_sampled]),
        np.searchsorted(tested_codes, batches.codes[is_sampled]),
    )
    misfit_codes = tested_codes[misfits > _MAX_MISFIT]
    is_misfit = is_candidate & np.isin(batches.codes, misfit_codes)
    return list(batches.categories[misfit_codes]), is_misfit
