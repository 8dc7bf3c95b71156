import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import scfast
from helpers import adata_of, output_of
from scfast import InputError, pl

HOSTILE = ["<script>document.title='run'</script>", r"$\oops$ _x &amp;", "T 细胞"]
KEY = '<img src=x onerror="document.title=1">'


@pytest.fixture(scope="module")
def run(small_file, tmp_path_factory):
    adata, folder = anndata.read_h5ad(small_file), tmp_path_factory.mktemp("report")
    adata.obs[KEY] = adata.obs["cell_type"].cat.rename_categories(HOSTILE)
    adata.obs.iloc[:9, -1] = np.nan
    adata.write_h5ad(folder / "in.h5ad")
    options = "--batch-key", "batch", "--labels-key", KEY, "--epochs", 20, "--stop-on", "ari"
    output_of("-m", "scfast", "train", folder / "in.h5ad", "-o", folder / "run", *options)
    return folder / "run"


def test_it_has_every_figure_and_needs_no_other_file(run):
    page = (run / "report.html").read_text("utf-8")
    captions = " ".join(re.findall(r"<figcaption>(.*?)</figcaption>", page))
    for part in (
        "Learning",
        "Stopping on ari",
        "By cluster",
        "By batch",
        "By label",
        "By library",
        "Before integration, by batch",
        "Clusters by batch",
        "LISI by batch",
        "LISI by label",
        "against labels",
        "by stage",
    ):
        assert part in captions
    assert set(re.findall(r' (?:src|href)="(\w+):', page)) == {"data"}
    assert len(page) < 2e6
    assert "report" in json.loads((run / "metrics.json").read_text())["seconds"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shows_the_pictures_and_names_as_text(run, tmp_path):
    probe = tmp_path / "probe.html"
    probe.write_text(f"""<iframe src="{(run / "report.html").as_uri()}" onload="
        const d = this.contentDocument, all = (tag) => [...d.querySelectorAll(tag)];
        document.querySelector('pre').textContent = JSON.stringify([d.title, all('script').length,
            all('img').map((i) => i.naturalWidth), all('li, td').map((e) => e.textContent)]);
        "></iframe><pre></pre>""")
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",
        "--no-first-run",
        "--allow-file-access-from-files",
    ]
    command += [*(f"--disable-{name}" for name in quiet), f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run(
        [*command, "--dump-dom", probe.as_uri()], capture_output=True, text=True, timeout=120
    )
    title, scripts, widths, texts = json.loads(
        html.unescape(re.search(r"<pre>(.*)</pre>", done.stdout)[1])
    )
    assert (title, scripts, len(widths)) == ("scfast: run", 0, 15)
    assert min(widths) > 300
    assert {*HOSTILE, KEY} <= set(texts)


def test_the_command_never_replaces_a_file_unasked(run, cli):
    assert cli("report", run)[0] == 2
    assert cli("report", run, "-o", run / "metrics.json", "--overwrite")[0] == 2
    assert cli("report", run / "model", "-o", "other.html")[0] == 2
    assert cli("report", run, "-o", "again.html")[0] == 0
    assert Path("again.html").read_bytes() == (run / "report.html").read_bytes()


def read_table_after(title, page):
    table = re.search(rf"<h2>{title}</h2>.*?<table>(.*?)</table>", page, re.DOTALL)[1]
    rows = (re.findall(r"<t[dh]>(.*?)</t[dh]>", row) for row in table.strip().splitlines())
    header, *body = ([*map(html.unescape, row)] for row in rows)
    return pd.DataFrame(body, columns=header)


def test_the_tables_describe_the_run(run):
    page = (run / "report.html").read_text("utf-8")
    result = anndata.read_h5ad(run / "embedding.h5ad")
    obs = result.obs
    expected = scfast.metrics.score_populations(result.obsm["X_scfast"], obs[KEY], obs["batch"])
    table = read_table_after("Populations, worst first", page)
    assert table["Label"].tolist() == expected["population"].tolist()
    np.testing.assert_allclose(table["Mixing"].astype(float), expected["mixing"], atol=0.005)

    counts = anndata.read_h5ad(run.parent / "in.h5ad")
    tests = scfast.analysis.de(counts, obs["leiden"]).sort_values("scores", ascending=False)
    for row in read_table_after("Clusters", page).to_dict("records"):
        assert int(row["Cells"]) == (obs["leiden"] == row["Cluster"]).sum()
        best_gene = tests[tests["group"] == row["Cluster"]]["names"].iloc[0]
        assert best_gene in row["Top markers"].split(", ")
    assert np.isfinite(result.obsm["X_umap"]).all()
    pd.testing.assert_frame_equal(
        result.uns["scfast_integration_check"],
        scfast.analysis.check_integration(counts, scfast.load(run)),
        check_categorical=False,
        atol=1e-3,
        rtol=1e-3,
    )


def test_a_large_run_prints_and_shows_flagged_cells(cli, small, monkeypatch):
    """A patch puts types 0 and 2, which share no batch, into one cluster."""
    monkeypatch.setattr("scfast.runs._MAX_CPU_UMAP_CELLS", 100)
    monkeypatch.setattr("scfast.runs.graph_bytes", lambda *_: np.inf)  # the counts are spilled
    monkeypatch.setattr("scfast.report.layouts.SAMPLE_SIZE", 200)
    types = small.obs["cell_type"].cat.codes.to_numpy()
    batches = np.choose(types, [0, small.obs["batch"].cat.codes, 1])
    small.obs["batch"] = np.array(HOSTILE)[batches]
    small.var_names = [f"<i>{name}" for name in small.var_names]
    small.write_h5ad("in.h5ad")
    merged = (types == 1).astype(np.int32)
    monkeypatch.setattr("scfast.graph.communities.Communities.merge_by_density", lambda *_: merged)
    status, text = cli("train", "in.h5ad", "-o", "run", "--batch-key=batch", "--epochs=3")
    assert (status, f"cluster 0, batch {HOSTILE[0]}" in text) == (0, True), text
    record = json.loads(Path("run/metrics.json").read_text())
    result = anndata.read_h5ad("run/embedding.h5ad")
    flagged = result.uns["scfast_integration_check"].query("is_flagged")
    assert record["integration_check"]["n_flagged"] == flagged["n_cells"].sum()
    assert "X_umap" not in result.obsm

    monkeypatch.setattr("scfast.graph.umap", None)  # the report computes no layout
    assert cli("report", "run")[0] == 0
    page = Path("run/report.html").read_text("utf-8")
    assert set(read_table_after("Integration check", page)["Batch"]) == set(HOSTILE[:2])
    assert ("Flagged cells" in page, "A random 200 of 600" in page) == (True, True)
    assert ("<script" in page, "<i>" in page, "&lt;i&gt;gene" in page) == (False, False, True)

    assert cli("cluster", "run", "-o", "new.h5ad", "--resolution=2", "--no-umap")[0] == 0
    assert not {"scfast_markers", "scfast_integration_check"} & {*anndata.read_h5ad("new.h5ad").uns}


def test_the_view_before_integration_has_scanpys_leading_components(small):
    import scanpy

    from scfast.report.layouts import compute_principal_components

    components = compute_principal_components(small.X)
    scanpy.pp.normalize_total(small)
    expected = scanpy.pp.pca(np.log1p(small.X.toarray()), 4)
    np.testing.assert_allclose(components.var(axis=0)[:4], expected.var(axis=0), rtol=0.01)


@pytest.mark.parametrize("n_cells", [3, 12])
def test_a_tiny_adversarial_run_has_one_too(cli, n_cells):
    x = np.random.default_rng(0).poisson(2, (n_cells, 8)).astype("f")
    adata_of(x, batch="one", label=np.nan).write_h5ad("in.h5ad")
    options = (
        "--model=scaae",
        "--batch-key=batch",
        "--labels-key=label",
        "--epochs=1",
        "--no-cluster",
    )
    status, text = cli("train", "in.h5ad", "-o", "run", *options, "--report")
    assert (status, "The report is" in text) == (0, True), text


def test_figures_show_the_right_numbers():
    image = pl.clusters_against_labels([0, 0, 0, 0, 1, 1], [*"aaab", None, "b"]).axes[0].images[0]
    np.testing.assert_allclose(image.get_array(), [[0.75, 0], [0.25, 1]])

    bars = pl.clusters_by_batch([0, 0, 0, 0, 1, 1], [*"aaabbb"]).axes[0].collections
    widths = [[np.ptp(path.vertices[:, 0]) for path in row.get_paths()[:2]] for row in bars]
    np.testing.assert_allclose(widths, [[0.5, 0.5], [0.75, 0.25], [0, 1]])
    xy = [[0, 0], [1, 1], [2, 2], [np.nan, np.nan], [9, 9]]
    texts = pl.embedding(xy, [*"aaaab"], show_names=True).axes[0].texts
    assert {text.get_text(): text.get_position() for text in texts} == {"a": (1, 1), "b": (9, 9)}

    real, predicted = np.random.default_rng(0).poisson(np.arange(1, 21) / 5, (2, 50, 20))
    genes = [f"$g{i}^$" for i in range(20)]
    figure = pl.counterfactual(predicted, real, genes, genes[:2])
    means = np.log1p(real / real.sum(1, keepdims=True) * np.median(real.sum(1))).mean(axis=0)
    drawn = figure.axes[0].collections[0].get_offsets()[:, 0]
    np.testing.assert_allclose(drawn, means, rtol=3e-7)  # each logarithm is in float32
    dots = pl.dots({"_real": real, "predicted": predicted}, genes, genes[3:5])
    np.testing.assert_allclose(
        dots.axes[0].collections[0].get_sizes()[:2], 200 * (real[:, 3:5] > 0).mean(0)
    )

    z = np.random.default_rng(0).normal(size=(50, 4))
    against = pl.latent_against(z, pd.Series(-z[:, 2], name="$^$"), colour=["_a", "b"] * 25)
    assert (against.axes[0].get_ylabel(), against.axes[0].get_title()) == (
        "dimension 2",
        "r = -1.00",
    )
    assert len(against.axes[0].get_legend().texts) == 2
    bars = pl.factors(z, {"f": z[:, 1]})
    assert bars.axes[0].patches[1].get_height() == pytest.approx(1)
    for each in (figure, dots, against, bars):
        each.draw_without_rendering()  # it fails on a name that is read as mathematics
    with pytest.raises(InputError, match="no gene 'x'"):
        scfast.pl.dots({"real": real}, genes, ["x"])
