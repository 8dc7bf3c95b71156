"""Bytes of memory that training and what follows it will take, from measured runs."""

from dataclasses import dataclass

from scfast.data import packed
from scfast.engine.schedule import default_batch_size
from scfast.memory import Budget
from scfast.models.settings import Settings

ADAPTATION_BATCH_SIZE = 256
_COMPILER = 350 * 10**6
_COPIES = 16  # of the weights: Adam's moments, gradients, each call's result, and kept models
_OF_LOGITS = 3  # arrays of that size in a step
_PER_CELL = 50  # the split, and an epoch's order
_GRAPH_PER_CELL = 800
_WINDOWS = 4  # in use, being read, and being freed


def graph_bytes(n_cells: float, n_latent: int) -> int:
    return int(n_cells * (_GRAPH_PER_CELL + 12 * n_latent))


def window_bytes() -> int:
    return _WINDOWS * 8 * packed.WINDOW_VALUES


@dataclass(frozen=True)
class Needs:
    """Beside the counts themselves."""

    settings: Settings
    n_cells: int
    n_categories: int
    batch_size: int | None
    n_checked: float  # cells that a stopping check clusters

    def training(self, n_genes: int) -> int:
        s = self.settings
        outputs = n_genes * s.outputs_per_gene
        inner = (4 if s.hierarchical else 2 + s.adversarial) * (s.n_layers - 1) * s.n_hidden
        rows = n_genes * (1 + s.adversarial) + outputs + 2 * self.n_categories + inner
        batch = min(self.batch_size or default_batch_size(self.n_cells), self.n_cells)
        floats = _COPIES * rows * s.n_hidden + _OF_LOGITS * batch * s.n_samples * outputs
        floats += _COPIES * self.n_categories * n_genes * (s.dispersion == "gene-batch")
        per_cell = _PER_CELL + 4 * s.n_latent
        checks = graph_bytes(self.n_checked, s.n_latent)
        return _COMPILER + 4 * floats + per_cell * self.n_cells + checks

    def clustering(self) -> int:
        return _COMPILER + graph_bytes(self.n_cells, self.settings.n_latent)


def require_adaptation_memory(
    budget: Budget, settings: Settings, shape: tuple[int, int], category_count: int
) -> int:
    """Refuse a query of this `shape` unless it can be adapted to, and return the bytes needed."""
    cell_count, gene_count = shape
    needs = Needs(settings, cell_count, category_count, ADAPTATION_BATCH_SIZE, 0)
    needed_bytes = needs.training(gene_count) + min(window_bytes(), 8 * cell_count * gene_count)
    budget.require(needed_bytes, f"Adapting to {cell_count:,} cells")
    return needed_bytes
