import numpy as np
import pytest
import scanpy
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import adjusted_rand_score

from helpers import adata_of
from scfast import InputError, tl


def cluster_points(z, **options):
    """An AnnData with the default clusters, and those at resolution 1 as `fine`."""
    adata = adata_of(np.zeros((len(z), 1)))
    adata.obsm["X_scfast"] = z
    tl.neighbors(adata, **options)
    tl.leiden(adata)
    tl.leiden(adata, 1.0, key_added="fine")
    return adata


def draw_populations(sizes, separation, dimension_count=10):
    """Unit normals whose means are `separation` standard deviations from one another."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    noise = np.random.default_rng(0).normal(size=(labels.size, dimension_count))
    return noise + separation / np.sqrt(2) * np.eye(dimension_count)[labels], labels


@pytest.mark.parametrize("shape", [(100, 10), (3000, 2), (300, 50), (1500, 200), (20_000, 10)])
@pytest.mark.parametrize("distribution", ["normal", "uniform"])
def test_one_population_is_one_cluster(shape, distribution):
    obs = cluster_points(getattr(np.random.default_rng(1), distribution)(size=shape)).obs
    assert obs["fine"].nunique() > 4
    assert obs["leiden"].nunique() == 1


@pytest.mark.parametrize("scale", [1, 40])
def test_cluster_count_does_not_grow_with_cell_count(scale):
    z, labels = draw_populations(scale * np.array([500, 250, 120, 60]), separation=6)
    adata = cluster_points(z)
    codes = adata.obs["leiden"].cat.codes.to_numpy()
    assert np.bincount(codes).tolist() == sorted(np.bincount(codes), reverse=True)
    assert codes.max() + 1 == 4
    # The nearest mean misassigns at most 3 * Phi(-3) = 0.4% of cells.
    assert adjusted_rand_score(labels, codes) > 0.97
    assert (adata.obs.groupby("fine", observed=True)["leiden"].nunique() == 1).all()
    for code in range(4):
        subgraph = adata.obsp["connectivities"][codes == code][:, codes == code]
        assert connected_components(subgraph)[0] == 1


def test_a_rare_population_beside_a_large_one_keeps_its_cluster():
    z, labels = draw_populations([30_000, 150], separation=6)
    obs = cluster_points(z).obs
    is_in_cluster = obs["fine"] == obs["fine"][labels == 1].mode()[0]
    assert is_in_cluster[labels == 1].mean() > 0.9
    assert (obs["leiden"] == "1").equals(is_in_cluster)


@pytest.mark.parametrize("factor", [1e-20, 1e20])
def test_clusters_do_not_depend_on_the_unit(factor):
    z = draw_populations([500, 300], separation=6)[0]
    assert cluster_points(factor * z).obs["leiden"].nunique() == 2


def test_cosine_clusters_ignore_vector_lengths():
    z, labels = draw_populations([600, 400], separation=8)
    lengths = np.random.default_rng(2).lognormal(0, 3, (1000, 1))
    codes = cluster_points(z * lengths, metric="cosine").obs["leiden"].cat.codes
    assert adjusted_rand_score(labels, codes) > 0.97


def test_identical_cells_are_one_cluster():
    assert cluster_points(np.ones((200, 3))).obs["leiden"].nunique() == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("variable_count", "options"),
    [
        (60, {"use_rep": "X", "n_pcs": 2}),
        (60, {"n_pcs": 0}),
        (60, {"use": "layers.values"}),
        (30, {}),
    ],
)
def test_a_scanpy_graph_of_x_is_merged_on_all_of_x(variable_count, options):
    z, labels = draw_populations([300, 200, 100], 10, variable_count)
    adata = adata_of(z[:, ::-1].copy())  # the first columns, like X_pca, hold only noise
    adata.layers["values"] = adata.X
    adata.obsm["X_pca"] = z[:, -2:]
    scanpy.pp.neighbors(adata, transformer="sklearn", **options)
    tl.leiden(adata)
    assert adjusted_rand_score(labels, adata.obs["leiden"]) == 1
    tl.umap(adata, epochs=2)
    assert np.isfinite(adata.obsm["X_umap"]).all()


@pytest.mark.parametrize("params", [None, {"n_neighbors": 6}, {"metric": "l1", "use_rep": {}}])
def test_a_graph_with_other_parameters_gets_resolution_1(params):
    adata = cluster_points(draw_populations([200], separation=0)[0])
    adata.uns["neighbors"]["params"] = params
    adata.uns["other"] = {"connectivities_key": np.arange(3)}
    with pytest.warns(UserWarning, match="at resolution 1"):
        tl.leiden(adata, obsp="connectivities")
    assert adata.obs["leiden"].tolist() == adata.obs["fine"].tolist()


def test_a_graph_without_its_embedding_gets_resolution_1_and_a_warning():
    adata = cluster_points(draw_populations([400], separation=0)[0])
    del adata.obsm["X_scfast"]
    with pytest.warns(UserWarning, match="at resolution 1"):
        tl.leiden(adata)
    assert adata.obs["leiden"].tolist() == adata.obs["fine"].tolist()
    assert adata.uns["leiden"]["params"]["resolution"] == 1
    with pytest.raises(InputError, match='"auto" or a number'):
        tl.leiden(adata, "automatic")
