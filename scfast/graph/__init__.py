"""Neighbours, graphs, clusters and layouts. Each runs where its input lives, NumPy or CuPy."""

from scfast.graph.communities import leiden, louvain, modularity
from scfast.graph.fuzzy import connectivities
from scfast.graph.layout import umap
from scfast.graph.neighbors import Neighbors, knn
from scfast.graph.search import Clustering, grid
from scfast.graph.transformer import NeighborsTransformer

__all__ = [
    "Clustering",
    "Neighbors",
    "NeighborsTransformer",
    "connectivities",
    "grid",
    "knn",
    "leiden",
    "louvain",
    "modularity",
    "umap",
]
