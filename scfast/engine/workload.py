"""The settings and shapes that decide which CUDA kernels a model uses."""

import json
from dataclasses import asdict, dataclass, replace

from scfast.models.conditions import Layout
from scfast.models.settings import Settings


@dataclass(frozen=True)
class Workload:
    settings: Settings
    gene_count: int
    layout: Layout
    batch_size: int

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=lambda number: number.item())

    @classmethod
    def from_json(cls, text: str) -> "Workload":
        values = json.loads(text)
        layout = tuple(map(tuple, values["layout"]))
        return cls(**values | {"settings": Settings(**values["settings"]), "layout": layout})


_SMALL = Settings(n_hidden=20, n_layers=1)
# Together they use every kernel.
ALL_WORKLOADS = tuple(
    Workload(settings, gene_count=301, layout=(("batch", 3),), batch_size=37)
    for settings in (
        Settings(),
        replace(_SMALL, likelihood="zinb", constrained=False, dispersion="gene-cell"),
        replace(_SMALL, likelihood="zip"),
        replace(_SMALL, likelihood="normal", variance="learnt", input="standardised"),
    )
)
