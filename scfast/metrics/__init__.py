"""Scores of clusters and embeddings. Each runs where its input lives, NumPy or CuPy."""

from scfast.metrics.agreement import ami, ari, nmi
from scfast.metrics.gene_space import GeneSpace
from scfast.metrics.integration import pcr
from scfast.metrics.mixing import lisi
from scfast.metrics.panel import scib
from scfast.metrics.populations import score_populations
from scfast.metrics.score import Score
from scfast.metrics.separation import calinski_harabasz, davies_bouldin, silhouette

__all__ = [
    "GeneSpace",
    "Score",
    "ami",
    "ari",
    "calinski_harabasz",
    "davies_bouldin",
    "lisi",
    "nmi",
    "pcr",
    "scib",
    "score_populations",
    "silhouette",
]
