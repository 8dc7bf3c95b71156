"""Fold changes from a model: corrected for its covariates, and with standard errors.

Each cell is decoded as it is, and again with the covariates of a random cell of the data. The ratio
of the two is the correction that puts a group's counts in one mix of batches, so what the model has
smoothed away is neither lost nor invented. The error comes from the counts' spread among the cells,
and from how well the batches' effects are known. Genes that the model lacks are corrected by
stratification.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

from scfast.analysis.batch_effects import added_variance, refit
from scfast.analysis.cell_sums import CellSums, add_by_code
from scfast.analysis.confounding import CellCovariates, check_confounding, compute_covariate_levels
from scfast.analysis.contrasts import Contrasts
from scfast.analysis.mantel_haenszel import estimate_side_counts
from scfast.analysis.rate_ratios import EPSILON, SideCounts, compare_rates
from scfast.data.cells import Encoded
from scfast.data.counts import Counts, View
from scfast.data.tables import sample_by_code
from scfast.engine.outputs import Outputs
from scfast.engine.prediction import Changes
from scfast.memory import Budget
from scfast.model import Model
from scfast.models.conditions import decoded
from scfast_kernels.jit import Array

_DONORS = 4096  # cells whose covariates are lent
_PER_RESULT, _PER_ENTRY = 400, 80  # bytes, for a group's gene, and for that in one batch
_MOST_ENTRIES = 5_000_000  # past this, the smallest batches count as one


class _Sums:
    """Of the cells in the sample, by group; the counts and the model's own are by batch too."""

    def __init__(self, codes: Array, batches: Array, n_groups: int, n_genes: int) -> None:
        n_batches = int(batches.max()) + 1
        self._codes = codes
        self._pairs = codes * n_batches + batches
        self.cells = CellSums(n_groups, n_genes)
        self.counts, self.own = np.zeros((2, n_groups, n_batches, n_genes))
        self.mixed, self.moves = np.zeros((2, n_groups, n_genes))

    def add_counts(self, rows: slice, chunk: csr_matrix) -> None:
        self.cells.add_chunk(self._codes[rows], chunk)
        add_by_code(self.counts.reshape(-1, chunk.shape[1]), self._pairs[rows], chunk)

    def add_predictions(self, rows: slice, chunk: Array) -> None:
        own, mixed, moves = np.hsplit(chunk, 3)
        add_by_code(self.own.reshape(-1, own.shape[1]), self._pairs[rows], own)
        add_by_code(self.mixed, self._codes[rows], mixed)
        add_by_code(self.moves, self._codes[rows], moves)


@dataclass(frozen=True, kw_only=True)
class _Summed(View):
    """The counts are summed on their way to the model."""

    sums: _Sums

    def chunks(self) -> Iterator[tuple[slice, csr_matrix]]:
        for pair in super().chunks():
            self.sums.add_counts(*pair)
            yield pair


def _donors(model: Model, encoded: Encoded, key: str, rng: np.random.Generator) -> Changes:
    """A covariate that names the groups is the effect sought, so each cell keeps its own."""
    rows = rng.integers(len(encoded.codes), size=_DONORS)
    codes, numeric = encoded.codes[rows].astype(np.float32), encoded.numeric[rows]
    codes[:, [name == key for name in model.covariates.categories]] = -1
    numeric[:, [name == key for name in model.covariates.scales]] = np.nan
    return Changes(
        codes, numeric, np.array(np.nan, "f"), np.arange(len(model.var_names), dtype="i")
    )


def _get_corrected_covariates(model: Model, encoded: Encoded, key: str) -> CellCovariates:
    """Those that reach a decoder, except one that names the groups."""
    names = decoded(model.settings, model.covariates.layout) - {key}
    categorical = zip(model.covariates.categories, encoded.codes.T, strict=True)
    numeric = zip(model.covariates.scales, encoded.numeric.T, strict=True)
    return CellCovariates(
        *({name: x for name, x in pairs if name in names} for pairs in (categorical, numeric))
    )


def _merge_smallest_levels(levels: Array, max_count: int) -> Array:
    ranks = np.argsort(np.argsort(-np.bincount(levels), kind="stable"))
    return np.minimum(ranks, max_count - 1)[levels]


def _correct_by_model(
    sums: _Sums, contrasts: Contrasts, weights: Array
) -> tuple[list[SideCounts], Array]:
    """Return both sides, and the variance that the correction adds to a log fold change."""
    cells = sums.cells
    group_variances = cells.compute_group_variances()
    overdispersion = (group_variances.sum(axis=0) + 1) / (cells.totals.sum(axis=0) + 1)
    effects = refit(sums.counts, sums.own, overdispersion)
    expected = contrasts.sides(weights[:, None] * effects.expected)
    variance = added_variance(*expected, effects.variances)
    sides = []
    for totals, libraries, mixed, weighted_libraries, moves, own, variances, detections in zip(
        *(contrasts.sides(weights * x) for x in (cells.totals, cells.libraries, sums.mixed)),
        *(contrasts.sides(weights**2 * x) for x in (cells.libraries, sums.moves)),
        (table.sum(axis=1) for table in expected),
        cells.compute_side_variances(contrasts, weights),
        contrasts.sides(cells.detection_counts),
        strict=True,
    ):
        floor = 1e-9 * libraries + EPSILON
        exposures = libraries * (own + floor) / (mixed + floor)
        count_weights = weighted_libraries / (libraries + EPSILON)
        sides.append(SideCounts(totals, exposures, variances, count_weights, detections))
        variance += 4 * moves / (mixed + own + floor) ** 2
    return sides, variance


def _locate_model_genes(counts: Counts, view: View) -> Array:
    """The index in `counts.var_names` of each gene of `view`, or -1 if an input lacks it."""
    indices = pd.Index(counts.view().columns[0]).get_indexer(view.columns[0])
    return np.where(np.all([columns >= 0 for columns in view.columns], axis=0), indices, -1)


def fold_changes(
    model: Model,
    counts: Counts,
    contrasts: Contrasts,
    *,
    threshold: float,
    max_cells: int,
    min_overlap: float,
    seed: int,
    budget: Budget,
) -> pd.DataFrame:
    rng, n_groups, n_genes = np.random.default_rng(seed), len(contrasts.names), len(model.var_names)
    view = counts.aligned(model.genes, min_overlap)
    encoded = model.covariates.encode(counts.obs_with(model.covariates.categories))
    covariates = _get_corrected_covariates(model, encoded, contrasts.key)
    check_confounding(covariates, contrasts)
    donors = _donors(model, encoded.of(contrasts.codes >= 0), contrasts.key, rng)
    mask = sample_by_code(contrasts.codes, max_cells, rng)
    sampled, done = replace(contrasts, codes=contrasts.codes[mask]), 0
    levels = compute_covariate_levels(covariates.select_cells(mask), len(sampled.codes))
    batches = _merge_smallest_levels(levels, max(_MOST_ENTRIES // (n_groups * n_genes), 1))
    entry_count = (batches.max() + 1) * n_genes + levels.max() + 1
    needed = (_PER_RESULT * max(counts.shape[1], n_genes) + _PER_ENTRY * entry_count) * n_groups
    budget.require(needed, "The test", "compare fewer groups")
    sums = _Sums(sampled.codes, batches, n_groups, n_genes)
    cells = _Summed(view.parts, view.columns, mask, sums=sums), encoded.of(mask)
    for chunk in Outputs(lambda: model.inference("contrast", donors), *cells, 3 * n_genes, seed):
        sums.add_predictions(slice(done, done := done + len(chunk)), chunk)
    weights = (contrasts.sizes / np.maximum(sampled.sizes, 1))[:, None]
    model_sides, correction_variance = _correct_by_model(sums, contrasts, weights)

    # A gene that some input lacks was not measured there, which is no fold change.
    gene_indices = _locate_model_genes(counts, view)
    is_measured = gene_indices >= 0
    gene_indices = gene_indices[is_measured]
    if gene_indices.size == counts.shape[1]:
        columns = compare_rates(model_sides, correction_variance, threshold)
        return contrasts.table(
            counts.var_names[gene_indices],
            weights * sums.cells.detection_counts[:, is_measured],
            **{name: values[:, is_measured] for name, values in columns.items()},
        )
    all_genes = replace(counts.view(), mask=mask)
    sides, detection_counts = estimate_side_counts(all_genes, sampled, levels, weights)
    columns = compare_rates(sides, 0, threshold)
    # The model's rates are fractions of its genes' counts, and become fractions of all counts.
    for index, side in enumerate(sides):
        model_totals = side.totals[:, gene_indices].sum(axis=1, keepdims=True)
        exposures = model_sides[index].exposures * side.exposures / (model_totals + EPSILON)
        model_sides[index] = model_sides[index]._replace(exposures=exposures)
    for name, values in compare_rates(model_sides, correction_variance, threshold).items():
        columns[name][:, gene_indices] = values[:, is_measured]
    return contrasts.table(counts.var_names, weights * detection_counts, **columns)
