import anndata
import numpy as np
import pytest
from scipy import sparse, stats

from scfast import InputError, simulate
from scfast_kernels.cpu.sampling import sample_counts


@pytest.mark.parametrize(("mu", "theta"), [(0.05, 0.1), (0.9, 30), (3, 2), (400, 5)])
def test_draws_are_negative_binomial(mu, theta):
    n = 40_000
    arrays = sample_counts(
        np.random.default_rng(0), np.ones((n, 1), "f"), np.full(n, mu, "d"), np.array([theta], "d")
    )
    x = np.sort(sparse.csr_matrix(arrays, shape=(n, 1)).toarray().ravel())
    points = np.arange(x.max() + 1)
    expected = stats.nbinom.cdf(points, theta, theta / (theta + mu))
    assert np.abs(np.searchsorted(x, points, side="right") / n - expected).max() < 1.63 / n**0.5


def test_a_seed_fixes_the_counts_and_a_file_is_not_overwritten(tmp_path):
    a, b, c = (
        anndata.read_h5ad(simulate(tmp_path / f"{i}.h5ad", 50, 80, seed=seed)).X
        for i, seed in enumerate([1, 1, 2])
    )
    assert (a != b).nnz == 0
    assert (a != c).nnz > 0
    with pytest.raises(InputError, match="already exists"):
        simulate(tmp_path / "0.h5ad", 5, 5)


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    return anndata.read_h5ad(simulate(tmp_path_factory.mktemp("atlas") / "a.h5ad", 8000, 14_053))


def test_the_recorded_truth_is_in_the_counts(atlas):
    def share(cells):
        totals = np.asarray(atlas.X[cells.to_numpy()].sum(axis=0)).ravel() + 1
        return np.log(totals / totals.sum())

    obs, var = atlas.obs, atlas.var
    seen = np.asarray(atlas.X.mean(axis=0)).ravel() > 0.2
    change = share(obs["condition"] == "stimulated") - share(obs["condition"] == "control")
    assert np.corrcoef(change[seen], var["condition_log_fold"][seen])[0, 1] > 0.9
    change = share(obs["cell_type"] == "type_0") - share(obs["cell_type"] == "type_2")
    truth = atlas.varm["type_log_fold"][seen]
    assert np.corrcoef(change[seen], truth[:, 0] - truth[:, 2])[0, 1] > 0.9
    change = share(obs["phase"] == "S") - share(obs["phase"] == "G1")
    assert change[var["cell_cycle"] == "S"].mean() > 0.8
    assert np.corrcoef(np.asarray(atlas.X.sum(axis=1)).ravel(), obs["library_size"])[0, 1] > 0.95


def summary(adata, keys):
    x, groups = adata.X.astype(np.float64), adata.obs.groupby(keys, observed=True).indices
    sizes = np.asarray(x.sum(axis=1)).ravel()
    excess, scale = 0, 1e-12
    for rows in groups.values():  # variance beyond Poisson, within groups, by moments
        y, size = x[rows], sizes[rows]
        p = np.asarray(y.sum(axis=0)).ravel() / size.sum()
        squares = np.asarray(y.power(2).sum(axis=0)).ravel()
        excess = excess + squares - 2 * p * (y.T @ size) + p * p * (size @ size) - p * size.sum()
        scale = scale + p * p * (size @ size)
    means = np.asarray(x.mean(axis=0)).ravel()
    figures = {"non-zero": x.nnz / np.prod(x.shape), "library": np.median(sizes)}
    figures["library spread"] = np.log(sizes).std()
    for low, high in [(0.01, 0.1), (0.1, 1), (1, np.inf)]:
        figures[f"1/theta from {low}"] = np.median(
            (excess / scale)[(means > low) & (means <= high)]
        )
    return figures


def test_it_resembles_the_kang_data(atlas, shared):
    kang = anndata.read_h5ad(shared / "real/kang_ifnb.h5ad")
    real = summary(kang, ["cell_type_fine", "condition"])
    ours = summary(atlas, ["cell_type", "condition"])
    assert ours == pytest.approx(real, rel=0.1)
