from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import scfast
from helpers import output_of, python
from scfast.engine import backend, fit, runtime, step


def test_the_back_end_tests_pass_on_jax():
    tests = Path(__file__).parents[1]
    output = output_of("-m", "pytest", "-q", "-m", "backend", tests, SCFAST_BACKEND="jax")
    assert " passed" in output


def test_jax_alone_trains_the_same_model_and_loads_ours(model, small_file, tmp_path):
    model.save(tmp_path / "ours")
    script = f"""
import sys
sys.modules["tensorflow"] = None  # as where it is not installed
import numpy, scfast
data, folder = {str(small_file)!r}, {str(tmp_path)!r}
numpy.save(folder + "/z.npy", scfast.load(folder + "/ours").embed(data))
scfast.train(data, batch_key="batch", epochs=40).save(folder + "/theirs")
print(scfast.engine.backend.load().NAME)
"""
    done = python("-c", script, SCFAST_BACKEND="")
    assert (done.stdout, done.stderr) == ("jax\n", "")
    np.testing.assert_allclose(np.load(tmp_path / "z.npy"), model.embed(small_file), atol=1e-4)
    ours, theirs = (
        model.history["train_elbo"],
        scfast.load(tmp_path / "theirs").history["train_elbo"],
    )
    np.testing.assert_allclose(theirs[:2], ours[:2], rtol=1e-4)  # later, rounding has grown
    np.testing.assert_allclose(theirs, ours, rtol=1e-2)


@pytest.mark.backend
def test_the_loop_of_a_gpu_gives_the_same_model(small, small_windows, monkeypatch):
    options = {"batch_key": "batch", "epochs": 4, "batch_size": 50, "stop_on": "elbo"}
    usual = scfast.train(small, **options)
    monkeypatch.setitem(step.FIXED_LOOP, "cpu", True)
    monkeypatch.setitem(fit._CALLS_AHEAD, "cpu", 1)
    monkeypatch.setitem(fit.MAX_CELLS_PER_CALL, "cpu", 400)
    monkeypatch.setattr(step, "training_program", step.training_program.__wrapped__)
    if backend.load().NAME == "jax":  # it refuses options that it does not know
        monkeypatch.setattr(
            backend.load(), "compiler_options", lambda _: backend.load().GPU_OPTIONS
        )
    fixed = scfast.train(small, **options)
    np.testing.assert_allclose(*(m.history.astype(float) for m in (fixed, usual)), rtol=1e-5)


def test_a_conflict_with_a_loaded_keras_is_explained(monkeypatch):
    other = next(name for name in backend.NAMES if name != backend.load().NAME)
    monkeypatch.setenv("SCFAST_BACKEND", other)
    with pytest.raises(scfast.InputError, match=f"already running on .* needs {other}"):
        backend.choose()
    monkeypatch.setenv("SCFAST_BACKEND", "torch")
    with pytest.raises(scfast.InputError, match="must be one of"):
        backend.choose()


def test_cuda_without_a_gpu_is_an_error(monkeypatch, small):
    monkeypatch.setattr(backend.load(), "gpu_name", lambda: None)
    monkeypatch.setattr(runtime.driver, "get_device_name", lambda: None)
    with pytest.raises(scfast.InputError, match=r"sees no GPU.*scfast doctor"):
        scfast.train(small, device="cuda")
    assert runtime.get_runtime("auto").device == "cpu"


@pytest.mark.backend
def test_disabling_tf32_reaches_other_threads_and_ends():
    loaded = backend.load()

    def uses_tf32():
        if loaded.NAME == "jax":
            return "HIGHEST" not in loaded.jax.jit(lambda x: x @ x).lower(np.eye(2)).as_text()
        return loaded.tf.config.experimental.tensor_float_32_execution_enabled()

    with loaded.disable_tf32(), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(uses_tf32).result()
    assert uses_tf32()
