"""Where a default could give a wrong result, lose work or expose data."""

import json
import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest

import scfast
from helpers import adata_of
from scfast import InputError, open_counts
from scfast.data.covariates import Covariates
from scfast.engine import fit
from scfast.files import replacing

RUN = Path(__file__).parent / "frozen/format-1/run"


def test_an_input_in_memory_is_known_by_its_cells_and_not_by_its_place(small):
    first, second, other = small[:200], small[200:400], small[400:]
    known = Covariates.learn(open_counts([first, second]).obs, ["file"], [])

    def codes(data):
        return known.encode(open_counts(data).obs_with(known.categories)).codes[::200, 0].tolist()

    assert (codes([first, second]), codes(second), codes([second, first])) == ([0, 1], [1], [1, 0])
    with pytest.raises(InputError, match="has not seen"):
        codes(other)
    twins = [anndata.AnnData(each.X.copy()) for each in (first, second)]
    known = Covariates.learn(open_counts(twins).obs, ["file"], [])
    assert codes(twins) == [0, 1]
    with pytest.raises(InputError, match="same names for their cells"):
        codes(twins[1])


def test_groups_that_the_model_corrected_away_are_not_tested(model, small):
    small.obs["disease"] = small.obs["batch"] == "batch_0"
    small.obs.loc[small.obs_names[0], "disease"] ^= True  # a stray cell settles nothing
    for reference in (None, False):
        with pytest.raises(InputError, match=r"share no 'batch'.*Wilcoxon"):
            scfast.analysis.de(small, "disease", model, reference=reference)


def test_positions_are_not_gene_names(small):
    x = small.X
    genes = scfast.train(anndata.AnnData(x), epochs=1).genes
    assert open_counts(anndata.AnnData(x[:9])).aligned(genes, 1).shape == (9, 200)
    with pytest.raises(InputError, match="only their positions"):
        open_counts(anndata.AnnData(x[:, :190])).aligned(genes, 0.8)


@pytest.mark.filterwarnings("ignore:Labels come from")
def test_columns_are_found_in_another_case_unless_two_could_be_meant(cli):
    cells, model = anndata.read_h5ad(RUN.with_name("cells.h5ad")), scfast.load(RUN)
    upper = anndata.AnnData(cells.X, cells.obs.rename(columns=str.upper), cells.var)
    for job in (model.annotate, lambda data: scfast.analysis.de(data, "cell_type")):
        pd.testing.assert_frame_equal(job(upper), job(cells))
    upper.write_h5ad("upper.h5ad")
    keys = "--batch-key", "batch", "--labels-key", "cell_type", "--report"
    assert cli("train", "upper.h5ad", "-o", "run", "--epochs", 1, *keys)[0] == 0
    assert Path("run/report.html").exists()
    upper.obs["Batch"] = "another"
    with pytest.raises(InputError, match="no column 'batch'"):
        model.annotate(upper)
    cells.var = pd.DataFrame(index=cells.var_names.str.upper())
    with pytest.raises(InputError, match="same letter case"):
        model.embed(cells)


def test_numbered_donors_are_categories():
    obs = pd.DataFrame(dict.fromkeys(["Donor", "sample_id", "age", "sample_age"], (1, 2, 3)))
    covariates = Covariates.learn(obs.assign(site=[0.5, 1, 2]), [], [*obs, "site"])
    assert list(covariates.categories) == ["Donor", "sample_id"]


def test_the_table_of_another_sample_is_refused():
    table = pd.DataFrame({"type": "T"}, ["c0", *(f"d{i}" for i in range(9))])
    with pytest.raises(InputError, match="shares only 1 names"):
        open_counts(adata_of(np.eye(10)), metadata=table)


def test_a_column_of_numbers_before_the_barcodes_is_named(tmp_path):
    barcodes = ["A" * 14 + a + b for a in "ACGT" for b in "ACGT"]
    pd.DataFrame(1, ["CD4", "CD8A"], ["ctrl_1", *barcodes]).to_csv(tmp_path / "a.csv")
    with pytest.warns(UserWarning, match="'ctrl_1' .* left out"):
        assert open_counts(tmp_path / "a.csv").shape == (16, 2)


@pytest.mark.filterwarnings("ignore:With only 80 cells")
def test_evaluate_leaves_out_unlabelled_cells_and_spares_the_run(cli):
    run = Path(shutil.copytree(RUN, "run"))
    record = json.loads((run / "metrics.json").read_text()) | {"unlabelled": "type_0"}
    (run / "metrics.json").write_text(json.dumps(record))
    status, text = cli("evaluate", run)
    assert (status, "fewer than two labels" in text) == (0, True)
    for command in ("evaluate", "cluster"):
        status, text = cli(command, run, "-o", run / "model/weights.npz", "--overwrite")
        assert (status, "is an input" in text) == (2, True)


def test_copies_of_private_data_are_private(cli):
    for source, command in {
        RUN / "embedding.h5ad": "cluster",
        RUN.with_name("cells.h5ad"): "pack",
    }.items():
        for mode in (0o600, 0o444):
            name = f"{command}{mode}.h5ad"
            Path(shutil.copy(source, name)).chmod(mode)
            assert cli(command, name, "-o", f"out-{name}")[0] == 0
            assert Path(f"out-{name}").stat().st_mode & 0o777 == mode | 0o600


def test_an_interrupted_replacement_leaves_the_old_folder(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "model").mkdir()
    (tmp_path / "model/weights").write_text("old")
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "model") as new:
        new.mkdir()
    assert (tmp_path / "model/weights").read_text() == "old"


def test_a_late_divergence_keeps_the_best_model(small, monkeypatch):
    calls = fit.Trainer._build_calls

    def spoilt(trainer, epoch, first_call=0):
        for steps in calls(trainer, epoch, first_call):
            steps.rates.kl_weight[:] *= np.inf if epoch > 6 else 1
            yield steps

    monkeypatch.setattr(fit.Trainer, "_build_calls", spoilt)
    with pytest.warns(UserWarning, match="finite in epoch 7"):
        model = scfast.train(small, batch_key="batch", epochs=10, stop_on="elbo")
    assert (len(model.history), np.isfinite(model.elbo(small)).all()) == (6, True)


def test_a_sweep_needs_no_second_label_and_forgets_fits_of_other_inputs(small, tmp_path):
    plan = {"batch_key": "batch", "labels_key": "one", "epochs": 1}
    plan |= {"grid": {"learning_rate": [0.01]}, "seeds": 1}
    small.obs["one"], scores = "T", []
    for _ in range(2):
        small.write_h5ad(tmp_path / "a.h5ad")
        scores += [*scfast.sweep(tmp_path / "a.h5ad", plan, tmp_path / "out", resume=True)["elbo"]]
        shutil.rmtree(tmp_path / "out/stores")
        small.X *= 2
    assert scores[1] < 1.2 * scores[0] < 0
