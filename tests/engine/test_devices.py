"""Which device each library and thread uses."""

import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import scfast
from helpers import output_of
from scfast import devices
from scfast.engine import backend, runtime
from scfast.engine.spread import Spread
from scfast_kernels.cuda import driver


def test_the_ordinal_of_the_backend_serves_cupy_on_every_thread_and_the_driver(monkeypatch):
    current = threading.local()
    cuda = SimpleNamespace(
        Device=lambda ordinal: SimpleNamespace(use=lambda: setattr(current, "ordinal", ordinal)),
        runtime=SimpleNamespace(
            getDeviceProperties=lambda ordinal: {"name": f"GPU {ordinal}"},
            memGetInfo=lambda: (1000 + getattr(current, "ordinal", 0), 0),
        ),
    )

    def call_driver(function, *arguments):
        if function == "cuDeviceGet":
            arguments[0]._obj.value = 10 + arguments[1]
        elif function == "cuDeviceGetAttribute":
            arguments[0]._obj.value = arguments[2].value

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(driver, "_call", call_driver)
    monkeypatch.setattr(driver, "_get_device", driver._get_device.__wrapped__)
    monkeypatch.setattr(driver, "_ordinal", 0)
    monkeypatch.setattr(backend.load(), "gpu_name", lambda: "a GPU")
    monkeypatch.setattr(backend.load(), "get_gpu_ordinal", lambda: 2)
    runtime.select_runtime("auto")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(devices.free_gpu_memory).result() == 1002
    assert devices.gpu_name() == "GPU 2"
    assert driver.capability() == (12, 12)


@pytest.fixture
def idle_gpu(monkeypatch):
    monkeypatch.setattr(backend.load(), "gpu_name", lambda: None)
    monkeypatch.setattr(driver, "get_device_name", lambda: "Tesla V100")


@pytest.mark.usefixtures("idle_gpu")
def test_auto_refuses_to_train_on_tensorflow_beside_a_gpu_that_jax_supports(small, monkeypatch):
    monkeypatch.setattr(backend.load(), "NAME", "tensorflow")
    monkeypatch.setattr(backend, "has_jax_cuda_plugin", lambda: True)
    with pytest.raises(scfast.InputError, match=r"Tesla V100.*KERAS_BACKEND=jax.*--device cpu"):
        scfast.train(small)
    assert runtime.select_runtime("cpu", is_training=True).device == "cpu"


@pytest.mark.usefixtures("idle_gpu")
def test_auto_names_the_extra_for_a_gpu_that_jax_cannot_use(monkeypatch):
    monkeypatch.setattr(backend.load(), "NAME", "jax")
    monkeypatch.setattr(backend, "has_jax_cuda_plugin", lambda: False)
    monkeypatch.setattr(runtime, "find_spec", lambda name: name == "cupy")  # as with .[cuda12,jax]
    with pytest.raises(scfast.InputError, match="jax-cuda12"):
        runtime.select_runtime("auto", is_training=True)
    monkeypatch.setattr(runtime, "find_spec", lambda _: None)  # an installation for the CPU
    with pytest.warns(UserWarning, match="jax-cuda12"):
        assert runtime.select_runtime("auto", is_training=True).device == "cpu"
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["jax-cuda12"][0].startswith("jax[cuda12]")


@pytest.mark.parametrize("local_id", range(4))
def test_more_slurm_tasks_than_gpus_is_an_error_in_every_task(local_id, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "2(x2),4")
    monkeypatch.setenv("SLURM_NODEID", "2")
    monkeypatch.setenv("SLURM_LOCALID", str(local_id))
    with pytest.raises(scfast.InputError, match=r"4 tasks.*only 2 GPUs"):
        Spread().own_gpus()
    monkeypatch.setenv("SLURM_NODEID", "1")
    monkeypatch.setenv("SLURM_LOCALID", str(local_id % 2))
    assert Spread().own_gpus() == str(local_id % 2)


def test_tensorflow_waits_at_an_export_and_copies_on_request(monkeypatch):
    tf = pytest.importorskip("tensorflow")
    from scfast.engine import backend_tensorflow

    synchronized = []
    to_dlpack = tf.experimental.dlpack.to_dlpack
    monkeypatch.setattr(
        tf.experimental.dlpack, "to_dlpack", lambda x: synchronized.append(x) or to_dlpack(x)
    )
    tensor = backend_tensorflow.put(np.arange(5, dtype="f"), "cpu")
    exported = backend_tensorflow.export(tensor)
    assert [x is tensor for x in synchronized] == [True]
    copy = np.from_dlpack(exported, copy=True)
    assert copy.tolist() == [0, 1, 2, 3, 4]
    assert np.shares_memory(np.from_dlpack(exported), np.from_dlpack(exported))
    assert not np.shares_memory(np.from_dlpack(exported), copy)


def test_on_device_uses_the_device_of_the_model_and_not_the_default(model, small_file, tmp_path):
    pytest.importorskip("tensorflow")
    model.save(tmp_path / "model")
    script = f"""
import scfast, tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
model = scfast.load({str(tmp_path / "model")!r}, device="cpu")
model.get_runtime().backend.export = lambda tensor: tensor
with tf.device("/CPU:1"):
    print(model.stream({str(small_file)!r}).on_device().device)
"""
    assert output_of("-c", script, SCFAST_BACKEND="tensorflow").strip().endswith("CPU:0")
