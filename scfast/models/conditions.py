"""Which covariates enter which part of a model."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from scfast.errors import InputError, listing
from scfast.models.settings import Settings

Layout = tuple[tuple[str, int], ...]  # each covariate's name and categories; 0 if it is numeric


@dataclass(frozen=True)
class Conditions:
    """Some columns of a minibatch's covariates."""

    categorical: tuple[int, ...] = ()
    shifts: tuple[int, ...] = ()  # from each one's codes to rows of a table of only these
    n_categories: int = 0
    numeric: tuple[int, ...] = ()
    library: bool = False

    @classmethod
    def of(cls, layout: Layout, names: Collection[str], library: bool = False) -> "Conditions":
        columns, shifts, own, every = [], [], 0, 0
        for column, (name, size) in enumerate(pair for pair in layout if pair[1]):
            if name in names:
                columns.append(column)
                shifts.append(own - every)
                own += size
            every += size
        numeric = [name for name, size in layout if not size]
        chosen = tuple(i for i, name in enumerate(numeric) if name in names)
        return cls(tuple(columns), tuple(shifts), own, chosen, library)

    @property
    def n_numeric(self) -> int:
        return len(self.numeric) + self.library

    def __bool__(self) -> bool:
        return bool(self.n_categories or self.n_numeric)


class Roles(NamedTuple):
    counts: Conditions  # for the networks that read and give the counts
    upper: Conditions  # for those between the two layers of a hierarchical model
    prior: Conditions
    batch: Conditions  # the first categorical covariate


def _latent(s: Settings, layout: Layout) -> tuple[str, ...]:
    rest = tuple(name for name, _ in layout if name not in s.z1_covariates)
    return rest if s.latent_covariates is None else s.latent_covariates


def decoded(s: Settings, layout: Layout) -> set[str]:
    """The covariates that reach a decoder."""
    return {*_latent(s, layout), *s.z1_covariates}


def roles(s: Settings, layout: Layout) -> Roles:
    names, latent = [name for name, _ in layout], _latent(s, layout)
    named = {*latent, *s.z1_covariates, *s.prior_covariates}
    if unknown := sorted(named - set(names)):
        raise InputError(
            f"The settings name {listing(unknown)}, and the covariates are {listing(names)}. Add "
            "them with --covariate (covariates=)."
        )
    batch = [name for name, size in layout if size][:1]
    if s.objective == "comp" and batch and dict(layout)[batch[0]] == 1:
        raise InputError(f"The model comp mixes conditions, and {batch[0]!r} has only one.")
    by_batch = s.dispersion == "gene-batch" or s.objective == "comp"
    if by_batch and not batch:
        what = "The model comp" if s.objective == "comp" else "dispersion gene-batch"
        raise InputError(f"{what} needs batches or conditions: give --batch-key (batch_key=).")
    if idle := [name for name in names if name not in named and not (by_batch and name in batch)]:
        raise InputError(f"No part of the model would use the covariates {listing(idle)}.")
    return Roles(
        Conditions.of(layout, s.z1_covariates if s.hierarchical else latent, s.library_covariate),
        Conditions.of(layout, latent if s.hierarchical else ()),
        Conditions.of(layout, s.prior_covariates),
        Conditions.of(layout, batch),
    )
