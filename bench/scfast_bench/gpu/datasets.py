"""The simulated data sets, sampled on the device that is measured."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from scfast.data.simulate import SimulatedAtlas
from scfast.devices import import_cupy
from scfast.packing import pack
from scfast_bench.results import Results
from scfast_kernels.arrays import to_host

BATCH_KEY = "batch"
_ENTRIES_PER_CHUNK = 1 << 26


class Dataset(NamedTuple):
    path: Path
    cell_count: int
    gene_count: int
    depth: float

    @property
    def store_path(self) -> Path:
        return self.path.with_suffix(".h5")


def import_array_module(device: str) -> Any:
    return import_cupy() if device == "cuda" else np


def sample_chunks(atlas: SimulatedAtlas, xp: Any) -> Iterator[csr_matrix]:
    """Sample the atlas's NB counts as a gamma-Poisson mixture, with `xp`'s generator."""
    rng = xp.random.RandomState(0)
    gene_count = len(atlas.var)
    theta = xp.asarray(atlas.var["theta"].to_numpy())
    row_count = max(_ENTRIES_PER_CHUNK // gene_count, 1)
    for start in range(0, len(atlas.obs), row_count):
        rates, scales = atlas.compute_rates(slice(start, start + row_count), xp)
        means = rng.standard_gamma(theta, size=rates.shape)
        means *= rates
        means *= scales[:, None]
        means /= theta
        counts = rng.poisson(means).ravel()
        positions = xp.flatnonzero(counts)
        indptr = xp.searchsorted(positions, xp.arange(len(rates) + 1) * gene_count)
        indices = positions % gene_count
        arrays = counts[positions].astype("f"), indices.astype("i"), indptr.astype("i")
        yield csr_matrix(tuple(map(to_host, arrays)), shape=rates.shape)


def write_dataset(dataset: Dataset, device: str) -> Iterator[Results]:
    atlas = SimulatedAtlas(
        dataset.cell_count,
        dataset.gene_count,
        n_types=25,
        n_batches=8,
        n_conditions=2,
        cycling=1 / 3,
        depth=dataset.depth,
        seed=0,
    )
    chunks = (
        sample_chunks(atlas, import_array_module(device)) if device == "cuda" else atlas.chunks()
    )
    atlas.write_h5ad(dataset.path, chunks)
    yield {
        "cell_count": dataset.cell_count,
        "gene_count": dataset.gene_count,
        "gigabytes": dataset.path.stat().st_size / 1e9,
    }


def write_store(dataset: Dataset) -> Iterator[Results]:
    yield {
        "gigabytes": pack(dataset.path, dataset.store_path, n_top_genes=None).stat().st_size / 1e9
    }
