"""The options of `train`, checked, and sorted by what they govern."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np

from scfast.data.filters import Filters
from scfast.data.formats.source import Reading
from scfast.data.genes import check_gene_names
from scfast.data.survey import N_TOP_GENES, Choice
from scfast.devices import check_device
from scfast.engine.spread import Spread
from scfast.engine.stopping import Stopping
from scfast.errors import InputError, check_flag, check_whole
from scfast.models.presets import PRESETS, resolve
from scfast.models.settings import Settings


@dataclass(frozen=True)
class Options(Reading, Filters, Spread):
    """The arguments of `train` that follow the data."""

    model: str = "scfast"
    batch_key: str | None = None
    covariates: Sequence[str] = ()
    categorical: Sequence[str] = ()
    labels_key: str | None = None
    unlabelled: Any = None
    n_top_genes: int | None = N_TOP_GENES
    genes: Sequence[str] | None = None
    genes_by_batch: bool = True
    validation: Any = 0.1
    epochs: int | None = None
    batch_size: int | None = None
    stop_on: str | None = None
    patience: int | None = None
    stop_delay: int | None = None
    stop_interval: int | None = None
    stop_neighbors: Sequence[int] | None = None
    stop_resolutions: Sequence[float | str] | None = None
    stop_algorithm: str | None = None
    stop_space: str | None = None
    seed: int = 0
    device: str = "auto"
    max_memory: int | str | None = None
    stream: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """Whatever is not an option is a setting."""
        if keywords.get("n_top_genes") == 0:  # neither a flag nor TOML can say None
            keywords = {**keywords, "n_top_genes": None}
        names = cls.__dataclass_fields__.keys() - {"settings"}
        settings = {name: value for name, value in keywords.items() if name not in names}
        return cls(**{name: keywords[name] for name in names & keywords.keys()}, settings=settings)

    def __post_init__(self) -> None:
        Reading.__post_init__(self)
        Filters.__post_init__(self)
        Spread.__post_init__(self)
        for name, least in {"n_top_genes": 1, "epochs": 1, "batch_size": 2}.items():
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name), least)
        check_whole("seed", self.seed, 0)
        check_device(self.device)
        for name in ("genes_by_batch", "stream"):
            check_flag(name, getattr(self, name))
        for name in ("covariates", "categorical", "genes"):
            if not isinstance(getattr(self, name), Collection | None):
                raise InputError(f"{name} must be a list of names, not {getattr(self, name)!r}.")
        for name in ("model", "batch_key", "labels_key"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} must be one name, not {getattr(self, name)!r}.")
        if self.unlabelled is not None and (
            self.labels_key is None or not np.isscalar(self.unlabelled)
        ):
            raise InputError("unlabelled is one value of the column that labels_key names.")
        check_gene_names(self.genes)
        if self.genes is not None and self.min_cells is not None:
            raise InputError("min_cells would do nothing when the genes are named.")

    @property
    def recipe(self) -> dict[str, Any]:
        """What decides the result, which where and how it runs does not."""
        return asdict(
            replace(self, device="auto", max_memory=None, stream=False, **asdict(Spread()))
        )

    def _of(self, kind: Any) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(kind)}

    @property
    def reading(self) -> Reading:
        return Reading(**self._of(Reading))

    @property
    def spread(self) -> Spread:
        return Spread(**self._of(Spread))

    @property
    def choice(self) -> Choice:
        filters, genes = Filters(**self._of(Filters)), self.genes
        if genes is not None:
            names = [*map(str, sorted(genes) if isinstance(genes, set) else genes)]
            return Choice(genes=names, filters=filters)
        by_batch = self.genes_by_batch and self.n_top_genes is not None
        return Choice(self.n_top_genes, None, self.batch_key if by_batch else None, filters)


def planned(options: Options) -> tuple[Options, Settings]:
    """A paper's schedule fills in the options that are not given."""
    settings, paper = resolve(options.model, options.settings), PRESETS[options.model].paper
    if "duration" in options.settings and options.epochs is not None:
        raise InputError("duration would do nothing when the epochs are given.")
    if paper is None or settings.schedule != "paper":
        return options, settings
    given = {name for name in paper.options if getattr(options, name) is not None}
    no_cells = options.validation is None or (
        np.isscalar(options.validation) and not options.validation
    )
    if no_cells:
        given |= Stopping.__dataclass_fields__.keys()
    return replace(options, **{k: v for k, v in paper.options.items() if k not in given}), settings
