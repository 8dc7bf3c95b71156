"""The same steps by cuML, cuDF and cuGraph 26.10. Results go back to where the input lives."""

from importlib import import_module
from typing import Any

import numpy as np

from scfast.errors import InputError, check_choice
from scfast_kernels.arrays import beside
from scfast_kernels.jit import Array

ENGINES = ("scfast", "rapids")
_SEEDS = 2**31


def chosen(engine: str) -> bool:
    check_choice("engine", engine, ENGINES)
    return engine == "rapids"


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"The engine rapids needs {name}, which cannot be imported ({error}). In the "
            'checkout, run: pip install ".[cuda13,rapids-cu13]" (or cuda12 and rapids-cu12).'
        ) from error


def search(x: Array, k: int) -> tuple[Array, Array]:
    """Indices and squared distances, in order."""
    cuml, cupy = _library("cuml"), _library("cupy")
    points = cupy.asarray(x)
    centred = points - points.mean(axis=0)  # cuML expands squares, which cancel far from 0
    model = cuml.neighbors.NearestNeighbors(n_neighbors=k, algorithm="brute", output_type="cupy")
    indices = cupy.sort(model.fit(centred).kneighbors(centred, return_distance=False), axis=1)
    squares = cupy.stack([((points[column] - points) ** 2).sum(axis=1) for column in indices.T], 1)
    order = cupy.argsort(squares, axis=1, kind="stable")
    indices, squares = (cupy.take_along_axis(each, order, axis=1) for each in (indices, squares))
    return beside(indices.astype(np.int32, order="C"), x), beside(squares.astype("f", "C"), x)


def communities(graph: Array, algorithm: str, resolution: float, seed: int) -> Array:
    """A label for each vertex, from a symmetric CSR graph that has an edge."""
    cugraph, cudf, cupy = _library("cugraph"), _library("cudf"), _library("cupy")
    edges, n = _library("cupyx.scipy.sparse").csr_matrix(graph).tocoo(), graph.shape[0]
    # With float32 weights, runs of one seed differ. Unlisted lone vertices would get no label.
    table = cudf.DataFrame({"a": edges.row, "b": edges.col, "weight": edges.data.astype(float)})
    network, vertices = cugraph.Graph(), cudf.Series(cupy.arange(n, dtype=edges.row.dtype))
    network.from_cudf_edgelist(table, "a", "b", weight="weight", renumber=False, vertices=vertices)
    if algorithm == "leiden":
        parts, _ = cugraph.leiden(network, resolution=resolution, random_state=seed % _SEEDS)
    else:
        parts, _ = cugraph.louvain(network, resolution=resolution)
    labels = cupy.zeros(n, np.uint32)
    labels[parts["vertex"].to_cupy()] = parts["partition"].to_cupy().astype(np.uint32)
    return beside(labels, graph)


def layout(points: Array, neighbors: tuple[Array, Array], seed: int, **options: Any) -> Array:
    """cuML builds the graph again from the neighbours."""
    cuml, cupy = _library("cuml"), _library("cupy")
    model = cuml.UMAP(
        n_neighbors=neighbors[0].shape[1],
        precomputed_knn=tuple(map(cupy.asarray, neighbors)),
        random_state=seed % _SEEDS,
        output_type="cupy",
        **options,
    )
    return beside(model.fit_transform(cupy.asarray(points)), points)
