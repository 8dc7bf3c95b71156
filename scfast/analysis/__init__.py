"""Questions to ask of a trained model and its embedding."""

from scfast.analysis.cycle import cell_cycle
from scfast.analysis.factors import correlations, disentanglement
from scfast.analysis.integration_check import check_integration
from scfast.analysis.markers import de, rank_genes_groups
from scfast.analysis.predictions import compare, counterfactual, reconstruction

__all__ = [
    "cell_cycle",
    "check_integration",
    "compare",
    "correlations",
    "counterfactual",
    "de",
    "disentanglement",
    "rank_genes_groups",
    "reconstruction",
]
