"""The default model keeps a population that one batch alone has, and still corrects batches."""

import anndata
import numpy as np
import pytest

import scfast
from scfast.models.presets import PRESETS
from scfast_bench.confinement import score_case
from scfast_bench.confinement_cases import SOURCES, Case, confine_cell_type, read_dataset
from scfast_bench.scores import purity


@pytest.mark.parametrize(
    "case",
    [
        Case("cell lines", "H1975", "celseq2", "validation"),
        Case("sorted pancreas", "ductal", "mouse1_lib1", "validation"),
    ],
    ids=lambda case: case.source,
)
def test_a_confined_population_is_erased_only_without_the_penalty(shared, case):
    source = SOURCES[case.source]
    adata = confine_cell_type(read_dataset(shared, source.dataset), case)
    default, unconstrained = (
        score_case(
            scfast.train(adata, batch_key=source.batch_key, **settings).embed(adata), adata, case
        )
        for settings in ({}, {"interaction_penalty": 0})
    )
    assert unconstrained["purity"] < 0.8
    assert default["purity"] > 0.9
    assert default["iLISI"] > 0.8 * unconstrained["iLISI"]


def test_only_the_default_preset_has_a_penalty():
    assert [name for name, preset in PRESETS.items() if preset.settings.interaction_penalty] == [
        "scfast"
    ]


@pytest.mark.parametrize("lane_count", [2, 40])
def test_offsets_of_full_and_low_rank_correct_batches_and_adapt(tmp_path, lane_count):
    path = scfast.simulate(
        tmp_path / "cells.h5ad",
        1500,
        1000,
        n_types=2,
        n_batches=3,
        n_conditions=1,
        cycling=0,
        depth=20,
    )
    adata = anndata.read_h5ad(path)
    adata.obs["lane"] = (np.arange(adata.n_obs) % lane_count).astype(str)
    reference = adata[adata.obs["batch"] != "batch_2"].copy()
    model = scfast.train(reference, batch_key="batch", categorical=["lane"], epochs=40)
    embedding = model.embed(reference)
    assert purity(embedding, reference.obs["cell_type"]).mean() > 0.98
    same_batch_fraction = np.square(reference.obs["batch"].value_counts(normalize=True)).sum()
    assert purity(embedding, reference.obs["batch"]).mean() < same_batch_fraction + 0.15

    model.adapt(adata, epochs=20).save(tmp_path / "adapted")
    adapted = scfast.load(tmp_path / "adapted")
    np.testing.assert_allclose(adapted.predict(reference), model.predict(reference), rtol=1e-4)
    assert purity(adapted.embed(adata), adata.obs["cell_type"]).mean() > 0.98
