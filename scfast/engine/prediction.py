"""What `predict` is asked for, checked, and the drawing of counts on the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scfast.data.covariates import Covariates
from scfast.data.genes import GeneList, Genes, check_gene_names
from scfast.errors import InputError, check_flag, check_positive, check_whole
from scfast_kernels.jit import Array

_MOST_RATE = 1e15  # NumPy's Poisson refuses much more


class Changes(NamedTuple):
    """As the compiled program takes them. A negative code or a NaN keeps each cell's own."""

    codes: Array
    numeric: Array
    library: Array
    columns: Array  # of the genes to give


@dataclass(frozen=True)
class Prediction:
    """`Model.predict` explains each field."""

    covariates: Mapping[str, Any] | None = None
    genes: Sequence[str] | None = None
    library_size: float | None = None
    draws: int = 0
    sample: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.covariates, Mapping | None):
            raise InputError('covariates must be a dict, such as {"condition": "stimulated"}.')
        if self.library_size is not None:
            check_positive("library_size", self.library_size)
        check_whole("draws", self.draws, 0)
        check_whole("seed", self.seed, 0)
        check_flag("sample", self.sample)
        if self.sample and self.draws:
            raise InputError("A sample is one draw, so give either sample or draws.")
        check_gene_names(self.genes)

    def columns(self, genes: Genes) -> Array:
        if self.genes is None:
            return np.arange(len(genes.names), dtype=np.int32)
        named = Genes.named([*map(str, self.genes)], GeneList.of(genes.var), "The model")
        return np.array(named.columns, np.int32)

    def changes(self, covariates: Covariates, genes: Genes) -> Changes:
        library = np.array(self.library_size or np.nan, np.float32)
        return Changes(*covariates.changes(self.covariates or {}), library, self.columns(genes))

    @property
    def keys(self) -> Array:
        """One for each draw."""
        return np.random.default_rng(self.seed).integers(2**32, size=self.draws or 1, dtype="I")


class Sampler:
    """Each stage has its own generator, so the counts do not depend on how cells come in chunks."""

    def __init__(self, seed: int) -> None:
        self._gamma, self._poisson, self._uniform = np.random.default_rng(seed).spawn(3)

    def __call__(self, parameters: Array) -> Array:
        mu, theta, gate = np.split(parameters, 3, axis=1)
        if np.isfinite(theta).all():
            mu = self._gamma.standard_gamma(theta) * mu / theta
        counts = self._poisson.poisson(np.minimum(mu, _MOST_RATE))
        return (counts * (self._uniform.random(gate.shape) >= gate)).astype(np.float32)
