"""Run the CUDA training path under real XLA on a CPU.

The operations, the FFI handler and the kernels are the product's. Only the driver is replaced. With
NUMBA_ENABLE_CUDASIM=1 it runs a kernel on numba's simulator, which has a Python thread for each
CUDA thread, so warps, blocks and grids are scaled down. Otherwise it runs the compiled kernel on
`cuda_emulator`, at the shapes of the GPU tests. Arguments name the checks to run; by default, all.
"""

# ruff: noqa: E402
import ctypes
import itertools
import math
import sys
import threading
from functools import cache, partial

import numba
import numpy as np

IS_SIMULATED = bool(numba.config.ENABLE_CUDASIM)
if IS_SIMULATED:
    from scfast_kernels.cuda import intrinsics

    intrinsics.WARP_SIZE = 2
    from scfast_kernels.cuda import reduction

    reduction.MAX_WARP_COUNT = 8

from scfast.engine import backend

backend.load()

from numba import types
from scipy import sparse

import cuda_emulator
import emulated_intrinsics
import layer_cases
import likelihood_cases as cases
import tfp_likelihoods
from scfast.data.summary import gene_totals, scales
from scfast.engine.ops_cuda import CudaOps
from scfast.engine.ops_plain import PlainOps
from scfast.engine.resident import Resident
from scfast.engine.runtime import Runtime
from scfast.engine.schedule import Schedule
from scfast.engine.step import start_state, training_steps
from scfast.models.assembly import assemble
from scfast.models.presets import resolve
from scfast_kernels.cuda import count_likelihood, optimizer, toolkit
from scfast_kernels.cuda.kernel import CudaKernel
from scfast_kernels.ffi import abi, device, frame

KERNELS = {}
STREAM, WORD = 4242, ctypes.c_int64
Function = ctypes.CFUNCTYPE(WORD, WORD)
driver = {"status": 0, "launches": 0}
lengths = {}
launch_lock = threading.Lock()  # XLA may make independent calls at once


def view(address, dtype, count=1):
    memory = (ctypes.c_char * (np.dtype(dtype).itemsize * int(count))).from_address(int(address))
    return np.frombuffer(memory, dtype)


@Function
def stream_get(request):
    view(request, abi.STREAM_GET)["stream"] = STREAM
    return 0


@ctypes.CFUNCTYPE(ctypes.c_int, WORD, *[ctypes.c_uint] * 7, WORD, WORD, WORD)
def launch(function, blocks, y, z, threads, ty, tz, shared, stream, parameters, extra):
    kernel, run_kernel = KERNELS[function]
    if (y, z, threads, ty, tz, shared, stream, extra) != (1, 1, kernel.threads, 1, 1, 0, STREAM, 0):
        return 1
    with launch_lock:
        run_kernel(blocks, parameters)
    driver["launches"] += 1
    return driver["status"]


@Function
def handler(address):
    call = view(address, abi.CALL_FRAME).copy()
    if call["extension_start"][0]:
        return Function(device.handler())(address)
    for side in ("args", "rets"):
        for at in view(call[side][side][0], np.int64, call[side]["size"][0]):
            buffer = view(at, abi.BUFFER)[0]
            lengths[buffer["data"]] = math.prod(view(buffer["dims"], np.int64, buffer["rank"]))
    api = view(call["api"][0], abi.API).copy()
    api["XLA_FFI_Stream_Get"] = address_of(stream_get)
    call["api"] = api.ctypes.data
    return Function(device.handler())(call.ctypes.data)


def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


class SimulatedOps(CudaOps):
    device = "cpu"


def simulate_kernel(kernel, block_count, parameters):
    addresses = itertools.count(parameters, 8)

    def read_argument(kind):
        if isinstance(kind, types.UniTuple):
            return tuple(map(read_argument, kind))
        value = int(view(view(next(addresses), np.int64)[0], np.int64)[0])
        return view(value, str(kind.dtype), lengths[value]) if hasattr(kind, "dtype") else value

    arguments = map(read_argument, kernel.parameters)
    toolkit.cuda.jit(kernel.body)[block_count, kernel.threads](*arguments)


@cache
def get_emulator():
    emulated_intrinsics.install()
    return cuda_emulator.Emulator()


@cache
def load_kernel(kernel):
    """The kernel's key in KERNELS, which stands for the driver's handle."""
    if IS_SIMULATED:
        KERNELS[id(kernel)] = kernel, partial(simulate_kernel, kernel)
        return id(kernel)
    handle = get_emulator().load_kernel(kernel.body, kernel.parameters, kernel.launch_bounds)

    def emulate_kernel(block_count, parameters):
        get_emulator().launch(handle, block_count, kernel.threads, STREAM, parameters)

    KERNELS[id(kernel)] = kernel, emulate_kernel
    return id(kernel)


def check_likelihood_extremes(runtime, operations):
    for form in cases.FORMS:
        if form.constrained != form.inflated:
            run = cases.implementation(runtime, operations, form)
            cases.check_extremes(tfp_likelihoods, run, form)


def check_likelihoods(runtime, operations):
    for form in cases.FORMS:
        run = cases.implementation(runtime, operations, form)
        cases.check_ordinary(tfp_likelihoods, run, form, 3, 43)
    two_tiles = cases.implementation(runtime, operations, cases.ZINB)
    cases.check_ordinary(tfp_likelihoods, two_tiles, cases.ZINB, 1, 270)
    for form in (cases.NB, cases.ZINB):
        cases.check_bias_gradient(tfp_likelihoods, runtime, operations, form, 5, 9)
    cases.check_normal(tfp_likelihoods, runtime, operations, 3, 43)


def check_layers(runtime, operations):
    layer_cases.check_inputs(runtime, operations, 21)
    for case in [
        (1, 3, 0, 0.2),
        (11, 13, 0.2, 0.2),
        (70, 3, 0, 0.3, False, (5, 2)),
        (9, 2, 0.2, 0, True, (3, 20, 2)),
        (9, 2, 0, 0, False, (65, 1)),
        (9, 2, 0, 0, True, (), 3),
    ]:
        layer_cases.check_hidden_layer(runtime, operations, *case)
    for shape in [(1, 1, 1), (19, 5, 3)]:
        layer_cases.check_mixture_kl(runtime, operations, *shape)
    layer_cases.check_optimizer(runtime, operations, [(3,), (23, 17), (128,)])


def check_gpu_test_shapes(runtime, operations):
    for form in (cases.NB, cases.ZINB):
        run = cases.implementation(runtime, operations, form)
        cases.check_ordinary(tfp_likelihoods, run, form, 37, 2003)
    for shape in cases.BIAS_SHAPES:
        cases.check_bias_gradient(tfp_likelihoods, runtime, operations, cases.NB, *shape)
    cases.check_normal(tfp_likelihoods, runtime, operations, 37, 2003)
    layer_cases.check_inputs(runtime, operations, 2003)
    for case in layer_cases.HIDDEN_LAYER_CASES:
        layer_cases.check_hidden_layer(runtime, operations, *case)
    for shape in layer_cases.MIXTURE_SHAPES:
        layer_cases.check_mixture_kl(runtime, operations, *shape)
    for shapes in layer_cases.OPTIMIZER_SHAPES:
        layer_cases.check_optimizer(runtime, operations, shapes)


def check_training_steps(runtime, operations):
    """Two steps of whole models, on the kernels and on their reference implementations."""
    rng = np.random.default_rng(0)
    counts = sparse.csr_matrix(rng.poisson(1, (16, 11)).astype(np.float32))
    cell_ids = np.arange(16, dtype=np.uint32)
    csr = counts.indptr.astype(np.uint32), counts.indices.astype(np.uint32), counts.data
    resident = Resident(*csr, cell_ids, cell_ids[:, None] % 3, rng.random((16, 1), np.float32))
    network = {"n_hidden": 5, "n_latent": 2, "n_layers": 1, "learning_rate": 1e-9}
    for preset, overrides in [
        ("scfast", {"n_layers": 2, "n_components": 3}),
        ("scaae", {"adversary_stride": 1}),
    ]:
        settings = resolve(preset, network | overrides)
        family = assemble(settings, 11, (("batch", 3), ("age", 0)))
        summary = gene_totals([counts])
        summary |= scales(lambda: [counts], np.arange(11) < 2, settings.input, False)
        summary["homogeneity"] = np.array([0, 0.5, 1])
        state = start_state(family, family.initial(rng, summary))
        (steps,) = Schedule(16, 8, 1, settings).calls(0, np.arange(16, dtype=np.int32), 0)
        (fused, fused_figures), (reference, reference_figures) = (
            runtime.compile(training_steps(family, runtime, each))(state, resident, steps)
            for each in (operations, PlainOps())
        )
        assert fused_figures[0] == 2, "a step was skipped"
        layer_cases.close(fused_figures, reference_figures)
        for actual, expected in zip(fused, reference, strict=True):
            for name in expected:
                layer_cases.close(actual[name], expected[name])


def check_failed_launch(runtime, operations):
    driver["status"] = 209  # no kernel image for this GPU
    try:
        layer_cases.check_inputs(runtime, operations, 21)
    except Exception as error:
        print(error)
    else:
        sys.exit("a failed launch went unnoticed")


def main():
    if IS_SIMULATED:
        sys.setswitchinterval(1e-4)  # the simulator polls its threads without releasing the GIL
        count_likelihood._MULTIPROCESSOR_COUNT = 1
        count_likelihood._RESIDENT_WARP_COUNT = 16
        optimizer._TARGET_BLOCK_COUNT = 3
        checks = [check_layers, check_likelihoods, check_failed_launch]
    else:
        checks = [check_likelihood_extremes, check_gpu_test_shapes, check_training_steps]
    device.handler()
    frame.KERNELS[device.LAUNCH_SLOT] = address_of(launch)
    CudaKernel.handler = address_of(handler)
    CudaKernel._function = property(load_kernel)
    runtime = Runtime(backend.load(), "cpu", "fused")
    for check in checks:
        if check.__name__ in sys.argv or not sys.argv[1:]:
            check(runtime, SimulatedOps())
            print(check.__name__, "passed")
    print(driver["launches"], "launches")


if __name__ == "__main__":
    main()
