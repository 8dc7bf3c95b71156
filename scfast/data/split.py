"""Which cells train a model, and which are held out."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scfast.data.cells import Cells
from scfast.errors import InputError


def check_validation(validation: Any, cells: pd.Index) -> float | NDArray[np.bool_]:
    """A share, or a mask of the cells."""
    if validation is None:
        return 0.0
    if isinstance(validation, Real):
        if not 0 <= float(validation) < 1:
            raise InputError(f"validation must be a share from 0 to under 1, not {validation}.")
        return float(validation)
    named = isinstance(validation, pd.Series) and validation.index.dtype.kind not in "iu"
    if named and not validation.index.equals(cells):
        raise InputError("The validation mask's index is not the cells' names in their order.")
    mask, n_cells = np.asarray(validation), len(cells)
    if mask.dtype != bool or mask.shape != (n_cells,):
        raise InputError(
            f"A validation mask needs one true or false for each of the {n_cells:,} cells; this "
            f"has dtype {mask.dtype} and shape {mask.shape}."
        )
    return mask


def split(
    cells: Cells, usable: NDArray[np.bool_], validation: float | NDArray[np.bool_], rng: Any
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The places of training and validation cells. The masks are by row.

    Places are in random order, so a stretch of them is a random sample that is quick to read.
    """
    rows = cells.counts.rows
    usable, codes = usable[rows], cells.covariates.codes[rows]
    if isinstance(validation, float):
        order = np.roll(np.flatnonzero(usable), rng.integers(max(usable.sum(), 1)))
        held = np.zeros(rows.size, bool)
        held[order[order.size - int(validation * order.size) :]] = True
        for column in codes.T:  # every category keeps a cell to learn from
            held[order[np.unique(column[order], return_index=True)[1]]] = False
    else:
        held = validation[rows]
    train = np.flatnonzero(usable & ~held)
    if not train.size:
        cause = "the validation mask holds all the rest" if usable.any() else "there are no others"
        raise InputError(
            f"No cell is left to train on: {(~usable).sum():,} are filtered or have no counts in "
            f"the chosen genes, and {cause}."
        )
    if untrained := np.setdiff1d(codes[usable], codes[train]).size:
        warnings.warn(
            f"{untrained:,} covariate categories occur only in validation cells, so the model "
            "learns no correction for them.",
            stacklevel=1,
        )
    return train.astype(np.int32), np.flatnonzero(usable & held).astype(np.int32)
