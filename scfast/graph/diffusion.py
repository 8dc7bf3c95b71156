"""A graph's multiscale diffusion map (Coifman et al. 2005; Haghverdi et al. 2016)."""

import numpy as np

from scfast_kernels.arrays import namespace, sparse_namespace
from scfast_kernels.groups import csr_arrays
from scfast_kernels.jit import Array
from scfast_kernels.products import Csr, add_product, row_dots, scale_rows

_SPARE = 28  # more vectors than are wanted, so that the last wanted one converges
_DENSE_FACTOR = 2  # a graph of up to this many times the vectors is solved whole
_TOLERANCE, _MOST_ROUNDS = 0.1, 30  # 30 times tighter moves kBET by under 0.001
_GAINS, _MOST_DEGREE = (
    (1e3, 3e4, 1e6),
    40,
)  # by round; more would drown the lesser vectors in rounding


def _scaled(csr: Csr, scales: Array) -> Csr:
    indptr, indices, values = csr
    scaled = namespace(values).empty_like(values)
    scale_rows(len(scales), indptr, values, scales, scaled, cost=len(values) / len(scales))
    return indptr, indices, scaled * scales.astype(np.float32)[indices]


def _transitions(graph: Array) -> Csr:
    """Symmetric, and free of the sampling density."""
    xp, csr, n = namespace(graph), csr_arrays(graph), graph.shape[0]
    ones, codes = xp.ones((1, n)), xp.zeros(n, np.int32)
    for power in (-1.0, -0.5):
        csr = _scaled(csr, xp.maximum(row_dots(csr, ones, codes), 1e-18) ** power)
    return csr


def _filter(csr: Csr, vectors: Array, image: Array, edge: float, gain: float) -> Array:
    """Apply a Chebyshev polynomial that damps the eigenvalues within `edge` of zero."""
    degree = int(np.clip(np.arccosh(gain) / np.arccosh(1 / edge), 2, _MOST_DEGREE))
    before, now = vectors, image / np.float32(edge)
    for _ in range(degree - 1):
        add_product(before, -1, csr, now, 2 / edge)
        before, now = now, before
    return now


def _leading(csr: Csr, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The eigenpairs of largest magnitude, by filtered subspace iteration (Zhou et al. 2006)."""
    xp, n, width = namespace(csr[2]), len(csr[0]) - 1, count + _SPARE
    if n <= _DENSE_FACTOR * width:
        arrays = csr[2], csr[1].view(np.int32), csr[0].astype(np.int32)
        dense = sparse_namespace(csr[2]).csr_matrix(arrays, shape=(n, n)).toarray()
        values, vectors = xp.linalg.eigh(dense.astype(float))
        order = xp.argsort(-abs(values))[:count]
        return values[order], vectors[:, order]
    vectors = xp.asarray(rng.random((n, width), np.float32) - np.float32(0.5))
    for turn in range(_MOST_ROUNDS):
        image, basis = xp.zeros((n, width), np.float32), vectors.astype(float)
        add_product(image, 0, csr, vectors, 1)
        gram = basis.T @ basis
        whiten = xp.linalg.inv(xp.linalg.cholesky(gram + xp.diag(1e-12 * xp.diag(gram)))).T
        values, rotation = xp.linalg.eigh(whiten.T @ (basis.T @ image.astype(float)) @ whiten)
        order = xp.argsort(-abs(values))
        values, rotation = values[order], (whiten @ rotation[:, order]).astype(np.float32)
        vectors, image = vectors @ rotation, image @ rotation
        misses = xp.linalg.norm((image - vectors * values.astype(np.float32))[:, :count], axis=0)
        if (misses <= _TOLERANCE * xp.sqrt(xp.maximum(1 - values[:count], 1e-4))).all():
            break
        edge = float(np.clip(abs(float(values[-1])), 0.1, 0.999))
        vectors = _filter(csr, vectors, image, edge, _GAINS[min(turn, len(_GAINS) - 1)])
    return values[:count], vectors[:, :count]


def diffusion_map(graph: Array, n_pieces: int, count: int, rng: np.random.Generator) -> Array:
    """Of a graph in `n_pieces` components, each of which has an eigenvalue of exactly 1."""
    xp = namespace(graph)
    values, vectors = _leading(_transitions(graph), min(count, graph.shape[0] - 1), rng)
    scales = values / xp.maximum(1 - values, 1e-7)
    scales[xp.argsort(-values)[:n_pieces]] = 1
    return (vectors * scales).astype(np.float32)
