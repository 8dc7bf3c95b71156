"""Columns of `obs` as model inputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from scfast.data.cells import Encoded
from scfast.data.tables import as_text
from scfast.errors import InputError, listing

FINE_CLUSTERS = "leiden_fine"
CLUSTER_COLUMNS = "leiden", FINE_CLUSTERS  # those that a run writes
_FARTHEST = 1e6  # standard deviations
_GROUPS = re.compile(
    r"(?i)(^(donor|sample|batch|patient|subject|individual|mouse|plate|lane|run|pool|site|replicate)"
    r"([ ._]?id)?|[ ._]id)$"
)


def spellings(obs: pd.DataFrame, name: str) -> list[str]:
    """The columns that a name may mean: its own, or else those that differ in letter case."""
    if name in obs.columns:
        return [name]
    if name in CLUSTER_COLUMNS:  # a run's own column would then pass for the input's
        return []
    return [each for each in obs.columns if str(each).lower() == str(name).lower()]


def column(obs: pd.DataFrame, name: str) -> pd.Series:
    if len(found := spellings(obs, name)) != 1:
        raise InputError(f"obs has no column {name!r}. Its columns are {listing(obs.columns, 60)}.")
    return obs[found[0]]


def _refuse_missing(name: str, missing: NDArray[np.bool_], obs: pd.DataFrame) -> None:
    if missing.any():
        raise InputError(
            f"obs column {name!r} is missing or not finite for {missing.sum():,} of "
            f"{missing.size:,} cells: {listing(obs.index[missing], 3)}. Fill those values in, or "
            "remove those cells."
        )


def _labels(obs: pd.DataFrame, name: str) -> pd.Categorical:
    labels = as_text(column(obs, name))
    blank = np.append(labels.categories.astype(str).str.strip() == "", True)
    _refuse_missing(name, blank[labels.codes], obs)
    return labels


def read_batches(obs: pd.DataFrame, name: str) -> pd.Categorical:
    """As categories of text. A missing or blank value is an error."""
    return _labels(obs, name)


def batch_codes(obs: pd.DataFrame, name: str) -> NDArray[np.int32]:
    return np.asarray(_labels(obs, name).codes, np.int32)


def _is_number(values: pd.Series) -> bool:
    return bool(values.dtype.kind in "iuf")


def _is_id(values: pd.Series) -> bool:
    return bool(
        _GROUPS.search(str(values.name))
        and ((known := values.dropna()) == known.round()).all()
        and np.isfinite(known).all()
    )


def _numbers(obs: pd.DataFrame, name: str) -> NDArray[np.float64]:
    if not _is_number(given := column(obs, name)):
        raise InputError(f"The model takes obs column {name!r} as numbers; it is {given.dtype}.")
    values: NDArray[np.float64] = given.to_numpy(np.float64, na_value=np.nan)
    _refuse_missing(name, ~np.isfinite(values), obs)
    return values


@dataclass(frozen=True)
class Covariates:
    categories: dict[str, list[str]]
    scales: dict[str, list[float]]  # the mean and standard deviation of each numeric column

    @classmethod
    def learn(
        cls, obs: pd.DataFrame, categorical: Sequence[str], others: Sequence[str]
    ) -> "Covariates":
        """`others` are numeric where their dtype is, unless they are plainly numbered groups."""
        categories, scales = {}, {}
        for name in dict.fromkeys([*categorical, *others]):
            given = column(obs, name)
            if name in categorical or not _is_number(given) or _is_id(given):
                categories[name] = list(_labels(obs, name).categories)
                text = name not in categorical and not _is_number(given)
                if text and len(categories[name]) > max(len(obs) / 2, 20):
                    raise InputError(
                        f"obs column {name!r} is text with a different value for most cells, such "
                        f"as {listing(categories[name][:3])}. If these are numbers, convert them; "
                        "if they are categories, name it with --categorical (categorical=)."
                    )
            else:
                values = _numbers(obs, name)
                spread = values.std() if np.ptp(values) else 1
                scales[name] = [float(values.mean()), float(spread)]
        return cls(categories, scales)

    def extended(self, obs: pd.DataFrame) -> "Covariates":
        """With the categories that are new in `obs`, each after the known ones of its column."""
        each = {n: [*known, *_labels(obs, n).categories] for n, known in self.categories.items()}
        return Covariates({n: list(dict.fromkeys(all_)) for n, all_ in each.items()}, self.scales)

    @property
    def layout(self) -> tuple[tuple[str, int], ...]:
        """Each column's name and number of categories, which is 0 if it is numeric."""
        sizes = {name: len(known) for name, known in self.categories.items()}
        return tuple((sizes | dict.fromkeys(self.scales, 0)).items())

    def encode(self, obs: pd.DataFrame) -> Encoded:
        codes, offset = np.empty((len(obs), len(self.categories)), np.int32), 0
        for i, (name, known) in enumerate(self.categories.items()):
            labels = _labels(obs, name)
            places = pd.Index(known).get_indexer(labels.categories)
            if (places < 0).any():
                raise InputError(
                    f"The model has not seen {listing(labels.categories[places < 0])} in obs "
                    f"column {name!r}; it knows {listing(known)}. Teach it new batches with "
                    "model.adapt(data), or with --adapt."
                )
            codes[:, i] = offset + places[labels.codes]
            offset += len(known)
        numeric = np.empty((len(obs), len(self.scales)), np.float32)
        for i, (name, (mean, spread)) in enumerate(self.scales.items()):
            scores = (_numbers(obs, name) - mean) / spread
            if np.abs(scores).max() > _FARTHEST:
                raise InputError(
                    f"obs column {name!r} has values far outside those of training, whose mean "
                    f"was {mean:.4g} and standard deviation {spread:.4g}. Is it in other units?"
                )
            numeric[:, i] = scores
        return Encoded(codes, numeric)

    def changes(self, values: Mapping[str, Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The code or number that every cell is to have in each column; -1 or NaN keeps its own."""
        names = [*self.categories, *self.scales]
        if unknown := [name for name in values if name not in names]:
            raise InputError(
                f"The model has no covariate {listing(unknown)}; it has {listing(names)}."
            )
        row: dict[str, Any] = {name: known[0] for name, known in self.categories.items()}
        row |= {name: scale[0] for name, scale in self.scales.items()} | dict(values)
        if not all(map(np.isscalar, row.values())):
            raise InputError("Give each covariate one value, which every cell then takes.")
        table = pd.DataFrame(row, index=["the value given"])
        for name, known in self.extended(table).categories.items():
            if len(known) > len(self.categories[name]):
                raise InputError(
                    f"The model has not seen {known[-1]!r} in {name!r}; it knows "
                    f"{listing(known[:-1])}."
                )
        for name in self.scales:
            table[name] = pd.to_numeric(table[name], errors="coerce")
        codes, numeric = (part[0] for part in self.encode(table))
        codes[[name not in values for name in self.categories]] = -1
        numeric[[name not in values for name in self.scales]] = np.nan
        return codes.astype(np.float32), numeric

    def __str__(self) -> str:
        parts = [f"{name} ({len(known):,} categories)" for name, known in self.categories.items()]
        return ", ".join(parts + [f"{name} (numeric)" for name in self.scales]) or "none"
