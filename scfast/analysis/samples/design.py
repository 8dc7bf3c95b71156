"""The design matrix of one comparison, from the covariates of its pseudobulks."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.linalg import orth

from scfast.analysis.samples.formula import Term, Variable
from scfast.analysis.samples.glm import BlockDesign
from scfast.data.covariates import Covariates, column
from scfast.errors import InputError, listing
from scfast_kernels.jit import Array

MIN_SAMPLES = 2  # on each side of a comparison
_MIN_PAIRED_FRACTION = 0.75
_RANK_TOLERANCE = 1e-8

# For each variable: integer codes if it is categorical, and floats if it is numeric.
CovariateValues = Mapping[Variable, Array]


class UntestableError(InputError):
    """One comparison has too little information. Others of the same data may have enough."""


def encode_covariates(obs: pd.DataFrame, terms: Sequence[Term]) -> CovariateValues:
    """Each cell's values. A missing value is an error."""
    values = {}
    for variable in dict.fromkeys(variable for term in terms for variable in term):
        name = variable.name
        covariates = Covariates.learn(obs, [name] if variable.is_categorical else [], [name])
        if covariates.categories:
            values[variable] = covariates.encode(obs).codes[:, 0]
        else:
            values[variable] = column(obs, name).to_numpy(float)
    return values


def reduce_covariates(values: CovariateValues, codes: Array, sample_key: str) -> CovariateValues:
    """From the values of rows to those of their `codes`, which count from 0 without gaps."""
    first_rows = np.unique(codes, return_index=True)[1]
    for variable, row_values in values.items():
        if (row_values != row_values[first_rows][codes]).any():
            raise InputError(
                f"{variable.name!r} in design varies within a sample of {sample_key!r}. A "
                "covariate needs one value for each sample: summarize it, or give a sample_key "
                "that separates its values. For a test in each cell type, use --within (within=)."
            )
    return {variable: row_values[first_rows] for variable, row_values in values.items()}


def _is_pair_identifier(values: Array, is_tested: Array) -> bool:
    """Whether numbers are integers that mostly occur once on each side, as numbered donors do."""
    sides = values[is_tested], values[~is_tested]
    is_unique = all(np.unique(side).size == side.size for side in sides)
    is_paired = 2 * np.intersect1d(*sides).size >= _MIN_PAIRED_FRACTION * values.size
    return bool(is_unique and is_paired and (values == values.round()).all())


def _encode_term(term: Term, values: CovariateValues, rows: Array) -> Array:
    """Columns that span the term, with an indicator for every level."""
    columns = np.ones((rows.sum(), 1))
    for variable in term:
        factor = values[variable][rows, None]
        if factor.dtype.kind == "i":
            factor = factor == np.unique(factor)
        elif len(term) == 1:  # an offset, as of dates, would cost precision
            factor = factor - factor.mean()
        columns = (columns[:, :, None] * factor[:, None, :]).reshape(len(columns), -1)
        columns = columns[:, columns.any(axis=0)]
    return columns / np.linalg.norm(columns, axis=0)


def _choose_blocks(terms: Sequence[Term], values: CovariateValues, row_count: int) -> Array:
    """The codes of the categorical term with the most levels."""
    candidates = [values[term[0]] for term in terms if len(term) == 1]
    candidates = [codes for codes in candidates if codes.dtype.kind == "i"]
    return max([np.zeros(row_count, int), *candidates], key=lambda codes: np.unique(codes).size)


def _check_sample_counts(is_tested: Array, condition: str) -> None:
    if min(is_tested.sum(), (~is_tested).sum()) < MIN_SAMPLES:
        raise UntestableError(
            f"each side needs {MIN_SAMPLES} samples {condition}, and they have {is_tested.sum()} "
            f"and {(~is_tested).sum()}. For a test of these cells, which says nothing of other "
            'samples, pass replicates="cells" (--replicates cells)'
        )


def build_design(
    terms: Sequence[Term], values: CovariateValues, is_tested: Array, min_cells: int
) -> tuple[BlockDesign, Array]:
    """Return a design whose last column is `is_tested`, and a mask of the rows that it has.

    Redundant covariates are dropped, and so is a row that is alone in its block.
    """
    _check_sample_counts(is_tested, f"of at least {min_cells} cells (min_cells)")
    values = {
        variable: x.astype(np.int64) if _is_pair_identifier(x, is_tested) else x
        for variable, x in values.items()
    }
    names = listing(dict.fromkeys(variable.name for variable in values))
    confounded_error = UntestableError(
        f"the covariates {names} determine the group, so its effect cannot be estimated. Remove "
        "from design what is nested in the groups; if that is the donor, make it the sample_key"
    )
    all_blocks = _choose_blocks(terms, values, len(is_tested))
    if not np.intersect1d(all_blocks[is_tested], all_blocks[~is_tested]).size:
        raise confounded_error
    rows = pd.Index(all_blocks).duplicated(keep=False)
    _check_sample_counts(is_tested[rows], f"that are matched in {names}")
    blocks = pd.factorize(all_blocks[rows])[0]

    encoded_terms = [_encode_term(term, values, rows) for term in terms]
    columns = pd.DataFrame(np.column_stack([*encoded_terms, is_tested[rows]]).astype(float))
    centered = (columns - columns.groupby(blocks).transform("mean")).to_numpy()
    covariates = centered[:, :-1]
    covariates = covariates[:, np.linalg.norm(covariates, axis=0) > _RANK_TOLERANCE]
    basis = orth(covariates, _RANK_TOLERANCE) if covariates.size else covariates
    tested_column = centered[:, -1] - basis @ (basis.T @ centered[:, -1])
    if tested_column @ tested_column < _RANK_TOLERANCE:
        raise confounded_error
    design = BlockDesign(blocks, np.column_stack([basis, tested_column]))
    if design.residual_degrees_of_freedom < 1:
        raise UntestableError(
            f"design has as many coefficients as there are samples ({len(blocks)}), which leaves "
            f"no residual degrees of freedom. Remove some of {names} from it"
        )
    return design, rows
