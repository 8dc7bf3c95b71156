import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

from helpers import blobs
from scfast import InputError, graph
from scfast.graph.layout import fit_curve
from scfast_bench.peers.graph_tools import Cells, umap_learn


def test_it_is_as_trustworthy_as_umap_learn():
    from umap.umap_ import find_ab_params

    z = load_digits().data.astype("f")
    matrix = graph.connectivities(*graph.knn(z))
    theirs = trustworthiness(z, umap_learn(Cells(z, None, None, matrix)), n_neighbors=15)
    assert trustworthiness(z, graph.umap(matrix), n_neighbors=15) > theirs - 0.003
    np.testing.assert_allclose(fit_curve(0.3, 2), find_ab_params(2, 0.3), rtol=1e-3)


def test_the_embedding_places_pieces_that_no_edge_joins():
    z, labels = blobs(2000, 2, 12, spread=300)
    matrix = graph.connectivities(*graph.knn(z))

    def agreement(**options):
        layout = graph.umap(matrix, epochs=50, **options)
        centres = ([x[labels == i].mean(axis=0) for i in range(12)] for x in (z, layout))
        return np.corrcoef([*map(pdist, centres)])[0, 1]

    guided, blind = (np.mean([agreement(z=x, seed=seed) for seed in range(4)]) for x in (z, None))
    assert guided > blind + 0.3


def test_each_option_changes_the_result():
    matrix = graph.connectivities(*graph.knn(blobs(300)[0]))
    options = {}, {"seed": 1}, {"min_dist": 0.1}, {"spread": 2}, {"epochs": 30}, {"n_components": 3}
    layouts = [graph.umap(matrix, **each) for each in options]
    assert len({layout.tobytes() for layout in layouts}) == len(options)
    assert layouts[-1].std(axis=0).min() > 0.5
    with pytest.raises(InputError, match="min_dist"):
        graph.umap(matrix, min_dist=2)


@pytest.mark.parametrize("n", [1, 2, 100])
def test_graphs_with_no_structure_have_a_finite_layout(n):
    for matrix in (sparse.csr_matrix((n, n)), np.ones((n, n))):
        layout = graph.umap(matrix, z=np.zeros((n, 4)), epochs=20)
        assert layout.shape == (n, 2)
        assert np.isfinite(layout).all()
