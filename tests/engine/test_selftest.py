"""The self-tests of CUDA kernels, and the caches that make a second run start faster."""

import gc
from dataclasses import replace

import numpy as np
import pytest

from helpers import output_of
from scfast import devices, proof, training
from scfast.engine import backend, runtime, selftest
from scfast.engine.workload import ALL_WORKLOADS, Workload
from scfast.metrics import warm
from scfast.models.presets import resolve
from scfast.models.settings import Settings
from scfast.options import Options
from scfast_kernels.cuda import driver

SMALL = Workload(Settings(n_hidden=8, n_layers=1), 40, (("batch", 2),), 16)
NORMAL = replace(SMALL, settings=replace(SMALL.settings, likelihood="normal", input="standardised"))
FAKE_SELFTEST = """
import os, sys
with open(os.environ["SELFTEST_LOG"], "a") as log:
    print(os.environ.get("CUDA_VISIBLE_DEVICES"), *sys.argv[2:], file=log)
if any("crash" in case for case in sys.argv):
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def read_log(monkeypatch, tmp_path):
    """Makes `fake_selftest` importable. Returns a line for each of its processes so far."""
    log_path = tmp_path / "log"
    log_path.touch()
    (tmp_path / "fake_selftest.py").write_text(FAKE_SELFTEST)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SELFTEST_LOG", str(log_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(proof, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(proof, "_subprocesses", {})
    return lambda: sorted(log_path.read_text().splitlines())


def test_a_pass_is_recorded_and_a_crash_is_reported_and_retried(read_log):
    test = proof.Selftest("fake_selftest")
    for _ in range(2):
        test.start(["a", "crash", "b"], process_count=2)
        assert test.wait_for_failure(["a", "b"]) is None
        assert test.wait_for_failure(["crash"]) == "exit status -9"
        proof._subprocesses.clear()  # as in a new process
    assert read_log() == ["None a b", "None crash", "None crash"]


def test_a_disabled_selftest_runs_nothing_and_records_no_pass(read_log, monkeypatch):
    test = proof.Selftest("fake_selftest")
    with monkeypatch.context() as patch:
        patch.setenv("SCFAST_SELFTEST", "off")
        assert test.wait_for_failure(["crash"]) is None
    assert read_log() == []
    assert test.wait_for_failure(["crash"]) == "exit status -9"


def test_the_subprocess_sees_only_the_selected_gpu(read_log, monkeypatch):
    monkeypatch.setattr(driver, "_ordinal", 1)
    proof.Selftest("fake_selftest").wait_for_failure(["a"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    proof.Selftest("fake_selftest").wait_for_failure(["b"])
    assert read_log() == ["1 a", "6 b"]


@pytest.mark.backend
def test_each_kernel_is_tested_once_and_a_crash_selects_plain_operations(read_log, monkeypatch):
    monkeypatch.setattr(runtime, "_get_selftest", lambda: proof.Selftest("fake_selftest"))
    monkeypatch.setattr(runtime, "_passes_selftest", runtime._passes_selftest.__wrapped__)
    fused = runtime.Runtime(backend.load(), "cuda", "fused")
    same_kernels = replace(SMALL, settings=replace(SMALL.settings, learning_rate=0.5))
    for workload in (SMALL, SMALL, same_kernels):
        assert runtime.verify_kernels(fused, (workload,)) == fused
    assert read_log() == [f"None {SMALL.to_json()}"]
    with pytest.warns(UserWarning, match="exit status -9"):
        crashing = runtime.verify_kernels(fused, (replace(NORMAL, layout=(("crash", 2),)),))
    assert crashing.kernels == "plain"


def test_only_a_cold_cache_starts_the_selftest_before_the_backend(read_log, tmp_path):
    script = f"""
import sys
sys.path.append({str(tmp_path)!r})
from scfast import proof
from scfast.engine import runtime, workload
runtime.driver.get_device_name = lambda: "a GPU"
runtime._get_selftest = lambda: proof.Selftest("fake_selftest")
for each in workload.ALL_WORKLOADS[:2]:
    runtime.start_first_selftest(each)
    print([process.failure for process in proof._subprocesses.values()], "keras" in sys.modules)
    runtime._get_selftest().record_pass(runtime._ANY_WORKLOAD)
"""
    assert output_of("-c", script, SCFAST_CACHE=str(tmp_path)) == "[None] False\n" * 2
    assert read_log() == [f"None {ALL_WORKLOADS[0].to_json()}"]


def test_the_workload_is_predicted_before_any_count_is_read(small_file, monkeypatch):
    workloads = []

    def record_workloads(_runtime, verified_workloads):
        workloads.extend(verified_workloads)
        raise InterruptedError

    monkeypatch.setattr("scfast.loading._BACKEND_BYTES", 0)
    monkeypatch.setattr(training, "start_first_selftest", workloads.append)
    monkeypatch.setattr(training, "verify_kernels", record_workloads)
    with pytest.raises(InterruptedError):
        training.train(small_file, batch_key="batch", n_top_genes=50)
    assert workloads == [Workload(Settings(), 50, (("batch", 2),), 128)] * 2


def test_discovery_finds_the_kernels_that_a_program_loads(monkeypatch):
    from scfast_kernels.cuda import kernel, toolkit

    loaded_keys = set()

    def record_load(*arguments):
        loaded_keys.add(toolkit.KernelSource(*arguments).cache_key)
        return 1

    monkeypatch.setattr(toolkit, "loaded", record_load)
    monkeypatch.setattr(driver, "launcher_address", int)
    monkeypatch.setattr(kernel, "KERNELS", {})
    monkeypatch.setattr(kernel.device, "register_kernel", lambda *_: 1)
    monkeypatch.setattr(kernel.CudaKernel, "_function", property(kernel.CudaKernel._function.func))
    monkeypatch.setattr("scfast.engine.ops_fused._register", lambda *_: None)
    discovered_keys = set(selftest.discover_kernels([SMALL]))
    assert not loaded_keys
    monkeypatch.setattr(selftest._TracingRuntime, "operations", runtime.Runtime.operations)
    selftest.discover_kernels([SMALL])
    assert discovered_keys == loaded_keys != set()


def test_the_workloads_of_doctor_use_every_training_kernel():
    from scfast_kernels.cuda.kernel import CudaKernel

    sources = selftest.discover_kernels(ALL_WORKLOADS).values()
    defined_kernels = [value for value in gc.get_objects() if type(value) is CudaKernel]
    assert {each.body.__code__ for each in sources} == {
        each.body.__code__ for each in defined_kernels
    }


def test_a_workload_with_labels_and_numeric_covariates_passes_on_the_cpu(monkeypatch):
    monkeypatch.setitem(selftest._PROGRAMS, "cpu", selftest._PROGRAMS["cuda"])
    settings = resolve("scfast", {"supervised": True, "n_hidden": np.int64(8)})
    workload = Workload(settings, 40, (("batch", 2), ("donor", 5), ("age", 0)), 200)
    assert Workload.from_json(workload.to_json()) == workload
    assert selftest.largest_error("cpu", [workload]) < selftest.TOLERANCE


def test_specializations_compile_in_parallel_to_separate_cache_files(tmp_path):
    script = """
from numba import types
from scfast_kernels.cuda import driver, toolkit
driver.capability = lambda: (9, 0)
def specialize(size):
    def fill(out):
        out[toolkit.cuda.threadIdx.x] = size
    return toolkit.KernelSource(fill, [types.CPointer(types.int64)], 32)
toolkit.compile_in_parallel([specialize(3), specialize(4), specialize("not a number")])
toolkit.ptx, driver.load = None, lambda image, entry: image
print(len({toolkit.loaded(*vars(specialize(size)).values()) for size in (3, 4)}))
"""
    assert output_of("-c", script, SCFAST_CACHE=str(tmp_path)) == "2\n"


def test_jax_executables_are_cached_by_constants_and_shapes(monkeypatch, tmp_path):
    import jax

    from scfast.engine import backend_jax, program_cache

    compilations = []
    compile_lowered = jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self: compilations.append(1) or compile_lowered(self)
    )
    monkeypatch.setattr(backend_jax, "CACHED_DEVICES", {"cpu"})
    monkeypatch.setattr(program_cache, "cache_folder", lambda: tmp_path)
    settings_before = dict(jax.config.values)

    def count_compilations(factor, size):
        compilations.clear()
        constant = np.full(size, factor, "f")
        program = backend_jax.jit(lambda tree: {"y": tree["x"] * constant}, "cpu")
        for x in (np.arange(size, dtype="f"), backend_jax.put(np.ones(size, "f"), "cpu")):
            np.testing.assert_array_equal(program({"x": x})["y"], factor * np.asarray(x))
        return len(compilations)

    cases = (2, 500), (2, 500), (3, 500), (2, 600)
    assert [count_compilations(*case) for case in cases] == [1, 0, 1, 1]
    for path in (tmp_path / "xla").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert [count_compilations(2, 500), count_compilations(2, 500)] == [1, 0]
    assert jax.config.values == settings_before

    def take_two_steps():
        """As in training, a program's result is its next argument."""
        compilations.clear()
        step = backend_jax.jit(lambda w: w - jax.grad(lambda w: (w * w).sum() / 4)(w), "cpu")
        np.testing.assert_array_equal(step(step(backend_jax.put(np.ones(3, "f"), "cpu"))), 0.25)
        return len(compilations)

    assert [take_two_steps(), take_two_steps()] == [1, 0]


@pytest.mark.parametrize(
    ("options", "cluster", "report", "expected_cases"),
    [
        ({}, False, False, ""),
        ({}, True, False, "connectivities knn:7 leiden umap"),
        ({"batch_key": "batch"}, False, True, "connectivities knn:20 knn:7 lisi umap"),
        ({"stop_on": "Davies_Bouldin"}, False, False, "connectivities knn:7 leiden separation"),
    ],
)
def test_a_run_tests_only_the_graph_kernels_that_it_uses(
    options, cluster, report, expected_cases, read_log, monkeypatch
):
    monkeypatch.setattr(devices, "_SELFTEST", proof.Selftest("fake_selftest"))
    monkeypatch.setattr(devices, "has_cupy_and_gpu", lambda: True)
    monkeypatch.setattr(devices, "gpu_name", lambda: "a GPU")
    with warm.prepare_graph_kernels(Options(**options), Settings(n_latent=7), cluster, report):
        assert devices.gpu_failure() is None
    assert (
        sorted(case for line in read_log() for case in line.split()[1:]) == expected_cases.split()
    )
