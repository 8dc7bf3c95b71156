import json
import shutil

import anndata
import matplotlib
import numpy as np
import pandas as pd
import pytest
import scanpy
from sklearn import metrics as sklearn

import scfast
from helpers import adata_of, blobs
from scfast import InputError, devices, tl


@pytest.fixture
def adata():
    z, labels = blobs(700, spread=5)
    made = adata_of(np.zeros((700, 1)), truth=labels)
    made.obsm["X_scfast"] = z
    return made


def test_the_slots_are_scanpys_and_scanpy_goes_on_from_them(adata, tmp_path):
    theirs, lent = adata.copy(), adata.copy()
    scanpy.pp.neighbors(theirs, use="obsm.X_scfast", transformer="sklearn")
    scanpy.pp.neighbors(
        lent, use="obsm.X_scfast", transformer=scfast.graph.NeighborsTransformer(15)
    )
    for tool in (tl.neighbors, tl.leiden, tl.louvain, tl.umap):
        assert tool(adata) is None
    adata.write_h5ad(tmp_path / "cells.h5ad")
    adata = anndata.read_h5ad(tmp_path / "cells.h5ad")
    assert adata.uns["neighbors"]["params"] == theirs.uns["neighbors"]["params"]
    assert abs(adata.obsp["distances"] - theirs.obsp["distances"]).max() < 1e-4
    for ours in (adata, lent):
        assert abs(ours.obsp["connectivities"] - theirs.obsp["connectivities"]).max() < 1e-4
    assert adata.obs["leiden"].cat.categories.tolist() == list("01234")
    assert adata.uns["leiden"]["modularity"] == pytest.approx(0.8, abs=0.01)

    matplotlib.use("agg")
    scanpy.pl.umap(adata, color=["leiden", "louvain"], show=False)
    scanpy.tl.leiden(adata, out="obs.theirs", flavor="igraph", n_iterations=2)
    scanpy.tl.umap(adata, maxiter=5)
    for key in ("leiden", "louvain", "theirs"):
        assert sklearn.adjusted_rand_score(adata.obs[key], adata.obs["truth"]) == 1
    tl.leiden(adata, 6)
    assert "leiden_colors" not in adata.uns
    assert adata.obs["leiden"].cat.categories[:12].tolist() == [str(i) for i in range(12)]


def test_keys_copies_and_mistakes(adata):
    with pytest.raises(InputError, match=r"tl\.neighbors first"):
        tl.leiden(adata)
    with pytest.raises(InputError, match="it has 'X_scfast'"):
        tl.neighbors(adata, use_rep="X_pca")
    made = tl.neighbors(adata, 5, metric="cosine", key_added="g", copy=True)
    assert not adata.obsp
    assert made.obsp["g_distances"].nnz == 4 * 700
    by_key = tl.leiden(made, neighbors_key="g", copy=True).obs["leiden"]
    assert by_key.equals(tl.leiden(made, obsp="g_connectivities", copy=True).obs["leiden"])
    assert "u" in tl.umap(made, neighbors_key="g", key_added="u", epochs=5, copy=True).obsm
    with pytest.raises(InputError, match="not both"):
        tl.louvain(made, neighbors_key="g", obsp="g_connectivities")
    with pytest.warns(UserWarning, match="only 9 cells"):
        tl.neighbors(adata[:9].copy())


def test_a_gpu_that_fails_its_proof_is_not_used(adata, monkeypatch, tmp_path):
    if devices.gpu_name():
        pytest.skip("there is a GPU")
    with pytest.raises(InputError, match="CuPy"):
        tl.neighbors(adata, device="cuda")
    monkeypatch.setattr(devices, "gpu_name", lambda: "H100")
    monkeypatch.setattr(devices, "_usable", devices._usable.__wrapped__)
    with pytest.warns(UserWarning, match="use the CPU.*cupy"):
        tl.neighbors(adata)
    assert adata.obsp["distances"].nnz


def test_cluster_copies_any_file_and_adds_to_it(cli, adata, tmp_path):
    adata.obsm["other"], adata.uns["leiden_1_colors"], adata.uns["mine"] = (
        adata.obsm["X_scfast"],
        ["red"],
        3,
    )
    adata.write_h5ad("in.h5ad")
    before = (tmp_path / "in.h5ad").read_bytes()
    command = "cluster", "in.h5ad", "--use-rep", "other", "--resolution", 1, "--resolution", 4
    assert cli(*command, "-o", "out.h5ad")[0] == 0
    out = anndata.read_h5ad("out.h5ad")
    assert (out.X.shape, out.uns["mine"], "leiden_1_colors" in out.uns) == ((700, 1), 3, False)
    assert set(out.obsm) == {"X_scfast", "other", "X_umap"}
    assert sklearn.adjusted_rand_score(out.obs["leiden_1"], out.obs["truth"]) == 1
    assert out.obs["leiden_4"].nunique() > 5
    assert cli("cluster", "out.h5ad", "-o", "again.h5ad", "--algorithm", "louvain")[0] == 0
    assert {"leiden_4", "louvain"} <= set(anndata.read_h5ad("again.h5ad").obs)
    for arguments, message in [
        ((*command, "-o", "out.h5ad"), "--overwrite"),
        ((*command, "-o", "in.h5ad", "--overwrite"), "never changed"),
        (("cluster", "in.h5ad", "-o", "x.h5ad", "--use-rep", "X_pca"), "'X_scfast', 'other'"),
        (("cluster", "in.h5ad", "-o", "x.h5ad", "--key-added", "a/b"), "another key"),
        (("evaluate", "in.h5ad", "--labels-key", "type"), "'truth'"),
    ]:
        status, text = cli(*arguments)
        assert (status, message in text) == (2, True), text
    assert (tmp_path / "in.h5ad").read_bytes() == before


@pytest.mark.parametrize("name", ["anndata_0.7.8", "dentategyrus_50obs"])
def test_cluster_keeps_real_files_readable(cli, shared, name):
    import h5py

    shutil.copyfile(shared / f"formats/h5ad/{name}.h5ad", "in.h5ad")
    old = anndata.read_h5ad("in.h5ad")
    with h5py.File("in.h5ad", "a") as file:
        file.require_group("obsm")["z"] = blobs(old.n_obs)[0]
    assert cli("cluster", "in.h5ad", "-o", "out.h5ad", "--use-rep", "z")[0] == 0
    new = anndata.read_h5ad("out.h5ad")
    old.write_h5ad("same.h5ad")  # anndata's own round trip can change the type of strings
    same = anndata.read_h5ad("same.h5ad")
    pd.testing.assert_frame_equal(new.obs.drop(columns="leiden"), same.obs)
    assert new.obsp["connectivities"].nnz


def test_a_run_ends_in_clusters_and_evaluate_scores_it(cli, small, tmp_path):
    small.obs["leiden"] = "mine"
    small.write_h5ad("in.h5ad")
    command = (
        "train",
        "in.h5ad",
        "--batch-key",
        "batch",
        "--labels-key",
        "cell_type",
        "--epochs",
        30,
    )
    assert cli(*command, "-o", "run", "--stop-on", "AMI", "--set", "stop_resolutions=0.2,1")[0] == 0
    run, figures = (
        anndata.read_h5ad("run/embedding.h5ad"),
        json.loads((tmp_path / "run/metrics.json").read_text()),
    )
    history = pd.read_csv("run/history.csv")
    assert (run.obs["leiden_input"] == "mine").all()
    resolution = history["check_resolution"][history["kept"]].item()
    assert figures["clusters"]["resolution"] == resolution
    again = tl.leiden(tl.neighbors(run, copy=True), resolution, copy=True)
    assert run.obs["leiden"].tolist() == again.obs["leiden"].tolist()
    assert figures["clusters"]["n_clusters"] == run.obs["leiden"].nunique()
    assert figures["stopping"]["score"] == pytest.approx(history["check_score"].max())
    assert figures["validation_elbo"] == pytest.approx(
        history["check_elbo"][history["kept"]].item()
    )

    arguments = "--counts", "in.h5ad", "--resolution", resolution
    status, text = cli("evaluate", "run", *arguments, "-o", "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())["embeddings"]["X_scfast"]
    assert (status, "gene_davies_bouldin" in text, "undefined" in text) == (0, True, False)
    expected = sklearn.adjusted_rand_score(run.obs["leiden"], run.obs["cell_type"])
    assert scores["ari"]["value"] == pytest.approx(expected)
    assert scores["pcr_comparison"]["value"] > 0.5
    assert "pcr_comparison: no unintegrated" in cli("evaluate", "run")[1]
    small[np.arange(600)[::-1]].copy().write_h5ad("reversed.h5ad")
    assert "same order" in cli("evaluate", "run", "--counts", "reversed.h5ad")[1]

    assert cli(*command[:2], "--epochs", 1, "-o", "plain", "--no-cluster")[0] == 0
    plain = anndata.read_h5ad("plain/embedding.h5ad")
    assert (len(plain.obsp), set(plain.obs["leiden"])) == (0, {"mine"})


def test_principal_components_are_scanpys(small):
    from scfast.evaluation import principal_components

    ours = principal_components(small.X, 0)
    scanpy.pp.normalize_total(small)
    theirs = scanpy.pp.pca(np.log1p(small.X.toarray()), 50)
    np.testing.assert_allclose(np.sort(ours.var(axis=0)), np.sort(theirs.var(axis=0)), rtol=1e-3)
