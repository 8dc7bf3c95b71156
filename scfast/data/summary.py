"""The statistics of training cells with which a model starts, and by which it scales its input."""

from collections.abc import Callable, Iterable

import numpy as np
from scipy.sparse import csr_matrix

from scfast_kernels.jit import Array
from scfast_kernels.normal import N_FACTORS

Chunks = Callable[[], Iterable[csr_matrix]]
_ROUNDING = 1e-9  # a variance under this share of the mean square is none


def gene_totals(chunks: Iterable[csr_matrix]) -> dict[str, Array]:
    totals: Array = 0
    n_cells = 0
    for chunk in chunks:
        totals += np.bincount(chunk.indices, chunk.data, chunk.shape[1])
        n_cells += chunk.shape[0]
    return {"totals": totals, "n_summed": n_cells}


def _spread(values: Array) -> Array:
    return np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)


def scales(chunks: Chunks, mitochondrial: Array, kind: str, regress: bool) -> dict[str, Array]:
    """For `kind` of input. Before it standardises, it may `regress` out the cells' factors.

    Every cell must have a count.
    """
    marks = np.stack([np.ones(mitochondrial.size), mitochondrial], axis=1)
    library, marked = np.concatenate([chunk @ marks for chunk in chunks()]).T
    median, logs = np.median(library), np.log1p(library)
    found = {"mitochondrial": mitochondrial, "log_library": np.array([logs.mean(), _spread(logs)])}
    if kind == "counts":
        return found
    raw = np.stack([np.ones(library.size), library, marked / library], axis=1)
    moments = np.stack([[0, *raw[:, 1:].mean(axis=0)], _spread(raw)])
    factors = (raw - moments[0]) / moments[1] * [1, regress, regress]
    products, done = np.zeros((N_FACTORS, mitochondrial.size)), 0
    squares = np.zeros(mitochondrial.size)
    for chunk in chunks():
        rows, done = slice(done, done + chunk.shape[0]), done + chunk.shape[0]
        values = np.log1p(chunk.data * np.repeat(median / library[rows], np.diff(chunk.indptr)))
        products += factors[rows].T @ csr_matrix((values, chunk.indices, chunk.indptr), chunk.shape)
        squares += np.bincount(chunk.indices, values**2, chunk.shape[1])
    found |= {"median_library": np.array([median]), "factors": moments}
    if kind == "log-normalised":
        by_gene, centres = np.ones(mitochondrial.size), np.zeros_like(products)
        return found | {"by_gene": by_gene, "centres": centres, "means": products[0] / done}
    slopes = np.linalg.lstsq(factors.T @ factors, products)[0]
    rest = squares - (slopes * products).sum(axis=0)
    varies = rest > _ROUNDING * squares  # any other gene is 0 in every cell, of any data
    by_gene = varies * np.sqrt(max(done - 1, 1) / np.where(varies, rest, 1))
    return found | {"by_gene": by_gene, "centres": slopes * by_gene, "means": 0 * by_gene}
