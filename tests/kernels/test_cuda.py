import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import output_of

pytest.importorskip("numba_cuda")


def list_training_kernels():
    """Each kernel, as specialised for the default model and for a likelihood with every term."""
    from scfast_kernels.cuda import (
        count_likelihood,
        hidden_layer,
        inputs,
        mixture,
        normal_likelihood,
        optimizer,
    )

    shape = count_likelihood.choose_launch_shape(1024, 2000)[1:]
    return [
        inputs.gather,
        inputs.totals,
        count_likelihood.build_count_likelihood(False, False, True, False, *shape),
        count_likelihood.build_count_likelihood(False, True, False, True, *shape),
        count_likelihood.build_count_likelihood(True, True, True, False, *shape),
        count_likelihood.sum_partial_rows,
        normal_likelihood.normal_likelihood,
        *hidden_layer.build_hidden_layer(*hidden_layer.choose_launch_shape(1024)),
        mixture.mixture_kl,
        mixture.mixture_kl_gradient,
        *optimizer.build_optimizer(22),
    ]


def test_the_cuda_path_on_the_simulator():
    output = output_of("-m", "cuda_simulation", NUMBA_ENABLE_CUDASIM="1")
    assert re.findall(r"(\w+) passed", output) == [
        "check_layers",
        "check_likelihoods",
        "check_failed_launch",
    ]
    assert "a scfast CUDA kernel did not launch" in output


def test_the_compiled_cuda_path_on_the_emulator():
    output = output_of("-m", "cuda_simulation")
    assert int(re.search(r"(\d+) launches", output)[1]) > 500


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_kernels_compile_in_float32(capability):
    from scfast_kernels.cuda import toolkit

    for kernel in list_training_kernels():
        ptx = toolkit.ptx(kernel.body, kernel.parameters, kernel.launch_bounds, capability)
        assert ".target sm_{}{}".format(*capability) in ptx
        assert ".f64" not in ptx
        assert ".local" not in ptx
        # The handler passes one word for each buffer and size.
        word_count = sum(getattr(kind, "count", 1) for kind in kernel.parameters)
        (parameters,) = re.findall(r"\.entry \S+\(([^)]*)\)", ptx)
        assert re.findall(r"\.param \.\w(\d+)", parameters) == ["64"] * word_count
        assert toolkit.machine_code(ptx, capability).startswith(b"\x7fELF")


def test_a_step_compiles_to_at_most_40_launches_for_an_h100():
    if not (plugin_directory := os.environ.get("SCFAST_TEST_JAX_CUDA")):
        pytest.skip("SCFAST_TEST_JAX_CUDA does not name a directory with JAX's CUDA plugin")
    script = Path(__file__).parents[1] / "h100_compilation.py"
    program = json.loads(output_of(script, PYTHONPATH=plugin_directory))
    launches = program["launches"]
    assert len(launches) <= 40, launches
    assert sum(name.startswith("scfast_cuda_") for name in launches) == 15, launches
    assert program["trip_count"] == 16  # otherwise the host would read the condition at each step
    assert program["host_transfers"] == []


def test_a_launch_lays_out_its_arguments_as_the_compiled_kernel_takes_them():
    from scfast_kernels import groups
    from scfast_kernels.cuda import spreading, toolkit

    def array(shape, dtype, address):
        x = np.zeros(shape, dtype)
        names = "dtype", "ndim", "flags", "size", "itemsize", "shape", "strides"
        return SimpleNamespace(
            data=SimpleNamespace(ptr=address), **{n: getattr(x, n) for n in names}
        )

    members = groups.Groups(array(5, "l", 200), array(3, "l", 300))
    given, values = (2, 2, (array((5, 7), "f", 100), members, 7, array((2, 7), "d", 400))), []
    spreading.flatten(given, values, [])
    kernel = spreading.spread(groups._add_dense.body, False)
    ptx = toolkit.ptx(kernel, [*map(spreading.type_of, given)], spreading.THREADS, (9, 0))
    assert values[2:11] == [0, 0, 35, 4, 100, 5, 7, 28, 4]
    assert re.search(r"\.entry \S+\(([^)]*)\)", ptx)[1].count(".param") == len(values)


def test_graphs_and_scores_on_the_simulator():
    assert re.search(r"\d+ kernels", output_of("-m", "graph_simulation", NUMBA_ENABLE_CUDASIM="1"))


def test_graphs_and_checks_stay_on_the_device_and_compile_for_sm_90():
    assert re.search(r"\d+ kernels", output_of("-m", "graph_simulation"))
