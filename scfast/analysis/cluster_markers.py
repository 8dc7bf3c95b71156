"""The genes that best tell each cluster from the other cells, from a sample of each cluster."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from scfast.analysis.group_moments import GeneMoments, compute_gene_moments
from scfast.data.cell_reader import CellReader

_MARKER_COUNT = 10
_SAMPLE_SIZE = 500
_MAX_CLUSTER_COUNT = 200
_VARIANCE_FLOOR = 0.01  # so that a gene with almost no counts cannot have a large effect size


def find_cluster_markers(
    reader: CellReader, clusters: pd.Categorical, gene_names: Sequence[str]
) -> pd.DataFrame:
    """The genes of the largest Cohen's d against all other cells, best first in each cluster.

    There must be two clusters, numbered from the largest. Those past the 200th count as one, which
    has no rows.
    """
    codes = np.minimum(clusters.codes.astype(np.int32), _MAX_CLUSTER_COUNT)
    sizes = np.bincount(codes[codes >= 0])[:, None]
    inside = compute_gene_moments(reader, codes, len(sizes), _SAMPLE_SIZE)
    outside_sums = ((sizes * moment).sum(axis=0) - sizes * moment for moment in inside)
    outside = GeneMoments(*(sums / (sizes.sum() - sizes) for sums in outside_sums))
    variances = sum(side.mean_squares - side.means**2 for side in (inside, outside)) / 2
    effect_sizes = (inside.means - outside.means) / np.sqrt(variances + _VARIANCE_FLOOR)
    top_genes = np.argsort(-effect_sizes[:_MAX_CLUSTER_COUNT], kind="stable")[:, :_MARKER_COUNT]
    indices = np.arange(len(top_genes)).repeat(top_genes.shape[1]), top_genes.ravel()
    table = pd.DataFrame(
        {
            "cluster": pd.Categorical.from_codes(indices[0], clusters.categories),
            "gene": pd.Categorical(np.array(gene_names, object)[indices[1]]),
            "effect_size": effect_sizes[indices],
            "fraction_in_cluster": inside.detected_fractions[indices].astype(float),
            "fraction_elsewhere": outside.detected_fractions[indices].clip(0, 1),
        }
    )
    return table[table["effect_size"] > 0].reset_index(drop=True)
