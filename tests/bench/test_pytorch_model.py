"""The PyTorch baseline computes the loss and gradients of scfast's model."""

from dataclasses import asdict

import numpy as np
import pytest
from scipy import sparse, special

from scfast.engine import backend
from scfast.engine.ops_plain import PlainOps
from scfast.models import noise
from scfast.models.assembly import assemble
from scfast.models.interface import Minibatch
from scfast.models.networks import Pass
from scfast.models.phases import Pace
from scfast.models.presets import resolve

torch = pytest.importorskip("torch")
_CELL_COUNT = 48
_GENE_COUNT = 70
_BATCH_COUNT = 3


@pytest.mark.parametrize("preset", ["scfast", "scvi"])
def test_loss_and_gradients_match_scfast(preset):
    from scfast_bench.peers import pytorch_model

    rng = np.random.default_rng(0)
    counts = rng.negative_binomial(0.3, 0.1, (_CELL_COUNT, _GENE_COUNT)).astype("f")
    codes = rng.integers(_BATCH_COUNT, size=(_CELL_COUNT, 1), dtype=np.int32)
    settings = resolve(preset, {"likelihood": "nb", "dropout": 0.0, "decoder_dropout": 0.0})
    family = assemble(settings, _GENE_COUNT, (("batch", _BATCH_COUNT),))
    summary = {"totals": counts.sum(axis=0), "n_cells": _CELL_COUNT}
    summary["homogeneity"] = np.zeros(_BATCH_COUNT)
    weights, statistics = family.initial(rng, summary)
    weights = {name: x + rng.normal(0, 0.1, x.shape).astype("f") for name, x in weights.items()}
    csr = sparse.csr_matrix(counts)
    rows = np.arange(_CELL_COUNT, dtype=np.uint32)
    arrays = csr.indptr, csr.indices, csr.data, rows, codes, np.empty((_CELL_COUNT, 0), "f")
    arrays += np.full(_CELL_COUNT, 1 / _CELL_COUNT, "f"), rows
    framework = backend.load()
    cells = Minibatch(*(framework.put(array, "cpu") for array in arrays))

    def compute_loss(weights):
        context = Pass(weights, statistics, cells, PlainOps(), training=True, annealing=1.0)
        loss = family.phases[0].loss(context, Pace(0.7, 1.0))[0]
        return loss, loss

    compute_gradients = framework.jit(lambda x: framework.gradient(compute_loss, x), "cpu")
    expected_gradients, expected_loss = compute_gradients(weights)

    model = pytorch_model.Vae(asdict(settings), torch.tensor(summary["totals"]), _BATCH_COUNT)
    assert {k: x.shape for k, x in model.weights.items()} == {
        k: x.shape for k, x in weights.items()
    }
    model.weights = {name: torch.tensor(x, requires_grad=True) for name, x in weights.items()}
    columns = counts, codes[:, 0], counts.sum(axis=1), special.gammaln(counts + 1).sum(axis=1)
    latent_noise = np.array(noise.normal(cells.keys, "z", settings.n_latent))
    minibatch = pytorch_model.Minibatch(*map(torch.tensor, columns))
    swap_draws = np.array(noise.uniform(cells.keys, "decoder swaps", 1))
    loss = model.compute_loss(minibatch, *map(torch.tensor, (latent_noise, swap_draws)), 0.7)
    loss.backward()
    np.testing.assert_allclose(loss.item(), expected_loss, rtol=1e-5)
    for name, expected in expected_gradients.items():
        error = np.linalg.norm(model.weights[name].grad.numpy() - expected)
        assert error < 1e-3 * np.linalg.norm(expected), name
