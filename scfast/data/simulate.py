"""A simulated atlas with known truth, written in chunks at any size.

Gene means, library sizes, dispersions and the sizes of effects follow summary figures of the PBMC
data of Kang et al. 2018. `docs/simulator.md` gives the match.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

from scfast.data.ahead import ahead
from scfast.data.h5ad import writable, write_element, write_slots
from scfast.errors import InputError, check_whole
from scfast.files import PathLike, check_output, replacing
from scfast_kernels.cpu.sampling import sample_counts
from scfast_kernels.jit import Array

# Percentile of genes -> log share of all counts.
_LOG_SHARES = {
    0: -17.1, 1: -16.4, 10: -14.9, 25: -13.6, 50: -12.0, 75: -10.7, 90: -9.5,
    95: -8.7, 98: -7.8, 99: -6.85, 99.5: -6.2, 99.9: -5.2, 100: -3.0,
}  # fmt: skip
_COUNTS_PER_GENE = 0.122  # a typical library, over the number of genes
_ENTRIES_PER_CHUNK, _CHUNKS_AT_ONCE = 1 << 22, 16
_MOST_DEPTH = 1000


class SimulatedAtlas:
    """The ground truth of `simulate`, and the count distribution that it defines."""

    def __init__(
        self,
        n_cells: int,
        n_genes: int,
        n_types: int,
        n_batches: int,
        n_conditions: int,
        cycling: float,
        depth: float,
        seed: int,
    ) -> None:
        self._parameters = {
            "n_cells": n_cells,
            "n_genes": n_genes,
            "n_types": n_types,
            "n_batches": n_batches,
            "n_conditions": n_conditions,
            "cycling": cycling,
            "depth": depth,
            "seed": seed,
        }
        gene_rng, cell_rng, self._rng = np.random.default_rng(seed).spawn(3)
        self._draw_genes(gene_rng, n_genes, n_types, n_batches)
        rng = cell_rng
        abundance = rng.dirichlet(np.full(n_types, 3.0))
        self._types = rng.choice(n_types, n_cells, p=abundance)
        self._batches = rng.integers(n_batches, size=n_cells)
        self._stimulated = rng.integers(n_conditions, size=n_cells)
        size_by_type = np.linspace(-0.5, 0.5, n_types) if n_types > 1 else np.zeros(1)
        log_sizes = rng.permutation(size_by_type)[self._types] + rng.normal(0, 0.26, n_cells)
        self._libraries = depth * _COUNTS_PER_GENE * n_genes * np.exp(log_sizes)

        # Each programme is a bump on the circle, S before G2M.
        angle, cycles = rng.uniform(0, 2 * np.pi, (n_cells, 1)), rng.random((n_cells, 1)) < cycling
        self._cycle = cycles * np.exp(2 * (np.cos(angle - np.pi * np.array([0.7, 1.4])) - 1))
        phase = np.where(self._cycle.max(axis=1) < 0.3, 0, 1 + self._cycle.argmax(axis=1))
        self.obs = pd.DataFrame(
            {
                "cell_type": _named(self._types, "type", n_types),
                "batch": _named(self._batches, "batch", n_batches),
                "condition": pd.Categorical.from_codes(self._stimulated, ["control", "stimulated"]),
                "phase": pd.Categorical.from_codes(phase, ["G1", "S", "G2M"]),
                "s_activity": self._cycle[:, 0],
                "g2m_activity": self._cycle[:, 1],
                "library_size": self._libraries,
            },
            index=_index("cell", n_cells),
        )

    def _draw_genes(
        self, rng: np.random.Generator, n_genes: int, n_types: int, n_batches: int
    ) -> None:
        percentiles = 100 * (rng.permutation(n_genes) + 0.5) / n_genes
        shares = np.exp(np.interp(percentiles, list(_LOG_SHARES), list(_LOG_SHARES.values())))
        means = shares / shares.mean() * _COUNTS_PER_GENE
        overdispersion = (0.02 + 0.18 * means**-0.74) * rng.lognormal(0, 0.55, n_genes)
        self._theta = 1 / np.clip(overdispersion, 0.02, 30)

        # Types come in lineages of two, so some are far apart and some are close.
        lineages = rng.laplace(0, 0.36, (n_types, n_genes))[np.arange(n_types) // 2]
        by_type = np.clip(lineages + rng.laplace(0, 0.18, (n_types, n_genes)), -3, 3)
        by_type -= np.log(np.exp(by_type).mean(axis=0))
        response = (rng.random(n_genes) < 0.05) * rng.normal(1.0, 1.0, n_genes)
        by_condition = rng.uniform(0.7, 1.3, (n_types, 1)) * response
        log_folds = np.stack([by_type - by_condition / 2, by_type + by_condition / 2], axis=1)
        self._profiles = (means * np.exp(log_folds)).astype(np.float32)
        self._by_batch = np.exp(0.2 * rng.standard_normal((n_batches, n_genes), np.float32))

        # Cycle genes are of middling expression, as the real ones are.
        middling = (percentiles > 70) & (percentiles < 97) & (rng.random(n_genes) < 0.06)
        programme = middling * rng.integers(1, 3, n_genes)
        self._cycle_genes = np.flatnonzero(programme)
        loadings = programme[self._cycle_genes] == np.array([[1], [2]])
        self._loadings = loadings * rng.uniform(1, 2.5, self._cycle_genes.size)
        self.var = pd.DataFrame(
            {
                "theta": self._theta,
                "condition_log_fold": response,
                "cell_cycle": pd.Categorical.from_codes(programme, ["none", "S", "G2M"]),
            },
            index=_index("gene", n_genes),
        )
        self.varm = {"type_log_fold": by_type.T.astype(np.float32)}

    def compute_rates(self, rows: slice, xp: Any = np) -> tuple[Array, Array]:
        """Return `rates` and `scales` as arrays of `xp`, which is NumPy or CuPy.

        The mean count of a cell and gene is `rates[cell, gene] * scales[cell]`.
        """
        profile_indices = xp.asarray(self._types[rows]), xp.asarray(self._stimulated[rows])
        rates = xp.asarray(self._profiles)[profile_indices]
        rates *= xp.asarray(self._by_batch)[xp.asarray(self._batches[rows])]
        cycle_terms = xp.asarray(self._cycle[rows])[:, :, None] * xp.asarray(self._loadings)
        rates[:, xp.asarray(self._cycle_genes)] *= xp.exp(cycle_terms.sum(axis=1))
        return rates, xp.asarray(self._libraries[rows]) / rates.sum(axis=1)

    def _chunk(self, rows: slice, rng: np.random.Generator) -> sparse.csr_matrix:
        rates, scales = self.compute_rates(rows)
        return sparse.csr_matrix(sample_counts(rng, rates, scales, self._theta), shape=rates.shape)

    def chunks(self) -> Iterator[sparse.csr_matrix]:
        """Each chunk has a generator of its own, so threads do not change the counts."""
        step = max(_ENTRIES_PER_CHUNK // len(self.var), 1)
        parts = [slice(start, start + step) for start in range(0, len(self.obs), step)]
        work = zip(parts, self._rng.spawn(len(parts)), strict=True)
        yield from ahead(lambda pair: self._chunk(*pair), work, _CHUNKS_AT_ONCE)

    def write_h5ad(self, path: Path, chunks: Iterable[sparse.csr_matrix]) -> None:
        """Write the ground truth, with `chunks` as the consecutive rows of an uncompressed X."""
        cell_count = len(self.obs)
        gene_count = len(self.var)
        uns = {"simulated": self._parameters}
        with replacing(path) as scratch, writable(scratch) as file:
            write_slots(file, anndata.AnnData(obs=self.obs, var=self.var, varm=self.varm, uns=uns))
            empty = sparse.csr_matrix((0, gene_count), dtype=np.float32)
            # SciPy fails on offsets that are wider than the indices, so widen them only if need be.
            options = {
                "indptr_dtype": np.int32 if cell_count * gene_count < 2**31 else np.int64,
                "chunks": (1 << 16,),
            }
            write_element(file, "X", empty, dataset_kwargs=options)
            matrix = anndata.io.sparse_dataset(file["X"])
            for chunk in chunks:
                matrix.append(chunk)


def _index(stem: str, size: int) -> pd.Index:
    return pd.Index([f"{stem}_{i}" for i in range(size)], dtype=object)


def _named(codes: np.ndarray, stem: str, size: int) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, _index(stem, size))


def simulate(
    path: PathLike,
    n_cells: int = 10_000,
    n_genes: int = 14_000,
    *,
    n_types: int = 8,
    n_batches: int = 4,
    n_conditions: int = 2,
    cycling: float = 1 / 3,
    depth: float = 1.0,
    seed: int = 0,
    overwrite: bool = False,
) -> Path:
    """Write simulated counts to an h5ad file, with the truth in `obs`, `var` and `varm`.

    `depth` scales every library: at 1, about 5% of the counts are non-zero. With one
    condition, no cell is stimulated. `cycling` is the share of the cells that go through the cycle.
    """
    sizes: dict[str, Any] = {
        "n_cells": n_cells,
        "n_genes": n_genes,
        "n_types": n_types,
        "n_batches": n_batches,
    }
    for name, size in sizes.items():
        check_whole(name, size)
    check_whole("seed", seed, 0)
    if not 0 < depth <= _MOST_DEPTH:
        raise InputError(f"depth must be above 0 and at most {_MOST_DEPTH}, not {depth}.")
    if n_conditions not in (1, 2) or not 0 <= cycling <= 1:
        raise InputError("n_conditions must be 1 or 2, and cycling a share from 0 to 1.")
    sizes |= {"n_conditions": n_conditions, "cycling": cycling, "depth": depth, "seed": seed}
    path = Path(path).expanduser()
    check_output(path, overwrite)
    atlas = SimulatedAtlas(**sizes)
    atlas.write_h5ad(path, atlas.chunks())
    return path
