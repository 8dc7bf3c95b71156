"""What `scfast bench graph` times, beside which peers, and how it judges each result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from scfast import graph, metrics
from scfast_bench.peers import graph_tools as peers
from scfast_bench.peers.graph_tools import Cells, K
from scfast_kernels.arrays import to_host

_JUDGED = 300  # cells whose distances to all others are worked out in full
Program = Callable[[Cells], Any]


def _true_distances(z: Any) -> Any:
    for row in np.random.default_rng(0).choice(len(z), min(_JUDGED, len(z)), replace=False):
        yield row, cdist(z[[row]], z)[0]


def recall(cells: Cells, indices: Any) -> float:
    shares = [
        (d[indices[row, 1:]] <= np.partition(d, K - 1)[K - 1] * (1 + 1e-6)).mean()
        for row, d in _true_distances(cells.z.astype(float))
    ]
    return float(np.mean(shares))


def trustworthiness(cells: Cells, layout: Any) -> float:
    """Venna and Kaski's measure, as in scikit-learn, over a sample of cells."""
    tree, n, excess = KDTree(layout), len(layout), []
    for row, d in _true_distances(cells.z.astype(float)):
        ranks = [(d < d[other]).sum() for other in tree.query(layout[row], K + 1)[1][1:]]
        excess.append(np.maximum(np.array(ranks) - K, 0).sum())
    return float(1 - 2 * np.mean(excess) / (K * (2 * n - 3 * K - 1)))


def modularity(cells: Cells, labels: Any) -> float:
    edges = cells.graph.tocoo()
    weights = edges.data / edges.data.sum(dtype=float)
    inside = weights[labels[edges.row] == labels[edges.col]].sum(dtype=float)
    return float(inside - (np.bincount(labels[edges.row], weights) ** 2).sum())


def _neighbors(cells: Cells) -> Any:
    indices, distances = graph.knn(cells.z, K)
    graph.connectivities(indices, distances)
    return to_host(indices)


@dataclass(frozen=True)
class Task:
    base_cells: int  # at which dimensions are varied; peers can finish this many
    ours: Program
    peers: dict[str, Program]
    measure: str
    judge: Callable[[Cells, Any], float]
    needs_graph: bool = False


TASKS = {
    "knn": Task(
        100_000,
        _neighbors,
        {
            "scanpy": peers.scanpy_neighbors,
            "SciPy tree": peers.scipy_tree,
            "faiss flat": peers.faiss_flat,
            "faiss IVF": peers.faiss_ivf,
        },
        "recall",
        recall,
    ),
    "leiden": Task(
        100_000,
        lambda cells: to_host(graph.leiden(cells.graph)),
        {"scanpy": peers.scanpy_leiden},
        "modularity",
        modularity,
        needs_graph=True,
    ),
    "silhouette": Task(
        25_000,
        lambda cells: metrics.silhouette(cells.z, cells.labels),
        {"scikit-learn": peers.sklearn_silhouette},
        "value",
        lambda _, value: float(value),
    ),
    "lisi": Task(
        25_000,
        lambda cells: to_host(metrics.lisi(cells.z, cells.batches)),
        {"harmonypy": peers.harmonypy_lisi},
        "median",
        lambda _, values: float(np.median(values)),
    ),
    "umap": Task(
        10_000,
        lambda cells: to_host(graph.umap(cells.graph, z=cells.z)),
        {"umap-learn": peers.umap_learn},
        "trustworthiness",
        trustworthiness,
        needs_graph=True,
    ),
    "scib": Task(
        10_000,
        lambda c: metrics.scib(c.z, c.labels, c.batches, unintegrated=c.unintegrated),
        {"scib-metrics": peers.scib_panel},
        "total",
        lambda _, scores: float(scores["total"]),
    ),
}
