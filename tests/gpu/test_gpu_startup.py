"""The self-test subprocesses and the cache of compiled programs, on a GPU."""

import numpy as np
import pytest

import scfast
from scfast import devices
from scfast.engine import backend, runtime, step
from scfast.engine.workload import Workload
from scfast.models.settings import Settings

pytestmark = pytest.mark.gpu


def test_the_selftest_subprocesses_pass(monkeypatch):
    monkeypatch.delenv("SCFAST_SELFTEST")
    assert runtime.gpu_failure([Workload(Settings(), 2000, (("batch", 8),), 1024)]) is None
    assert devices.gpu_failure() is None


def test_a_cached_program_trains_the_same_model_without_compiling(small_file, monkeypatch):
    if backend.load().NAME != "jax":
        return  # only JAX's programs are cached
    options = {"batch_key": "batch", "epochs": 6, "device": "cuda"}
    expected = scfast.train(small_file, **options)
    step.training_program.cache_clear()
    monkeypatch.setattr("jax.stages.Lowered.compile", None)
    actual = scfast.train(small_file, **options)
    np.testing.assert_array_equal(actual.history["train_elbo"], expected.history["train_elbo"])
