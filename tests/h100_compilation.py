"""Compile the default model's training loop for an H100, with no device, and list its launches.

JAX's CUDA plugin must be importable. Prints JSON: the instructions of the loop body that launch
work, the loop's trip count, and the host transfers in the program.
"""

# ruff: noqa: E402
import json
import os
import re
import sys

os.environ |= {"SCFAST_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}

import numpy as np

from scfast.engine import backend

jax_backend = backend.load()

import jax
from jax.experimental import topologies

from scfast.engine.resident import Resident
from scfast.engine.runtime import Runtime
from scfast.engine.schedule import Schedule
from scfast.engine.step import start_state, training_steps
from scfast.models.assembly import assemble
from scfast.models.settings import Settings
from scfast_kernels.cuda.kernel import CudaKernel

CELL_COUNT = 16_384
GENE_COUNT = 2000
BATCH_SIZE = 1024
# The published limits of an H100 SXM, as XLA's GpuTargetConfigProto.
H100 = """
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 85000000000
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
OPCODES_WITHOUT_LAUNCH = {"parameter", "constant", "get-tuple-element", "tuple", "bitcast"}
HOST_TRANSFER = r" (?:infeed|outfeed|send|recv|copy-start|conditional)\(|callback|MoveToHost"


def build_arguments(family, settings):
    summary = {"totals": np.ones(GENE_COUNT), "n_summed": 1, "n_cells": CELL_COUNT}
    summary["homogeneity"] = np.zeros(8)
    state = start_state(family, family.initial(np.random.default_rng(0), summary))
    resident = Resident(
        indptr=np.zeros(CELL_COUNT + 2, np.uint32),
        indices=np.zeros(200 * CELL_COUNT, np.uint32),
        values=np.zeros(200 * CELL_COUNT, np.float32),
        ids=np.zeros(CELL_COUNT + 1, np.uint32),
        codes=np.zeros((CELL_COUNT + 1, 1), np.uint32),
        numeric=np.zeros((CELL_COUNT + 1, 0), np.float32),
    )
    schedule = Schedule(CELL_COUNT, BATCH_SIZE, 1, settings)
    return state, resident, next(schedule.calls(0, np.arange(CELL_COUNT, dtype=np.int32), 0))


def compile_training_loop():
    """The optimised HLO. A kernel's machine code is not needed until it is launched."""
    CudaKernel._function = 0
    settings = Settings()
    family = assemble(settings, GENE_COUNT, (("batch", 8),))
    runtime = Runtime(jax_backend, "cuda", "fused")
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    arguments = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding),
        build_arguments(family, settings),
    )
    program = jax.jit(training_steps(family, runtime, runtime.operations))
    return program.lower(*arguments).compile(jax_backend.compiler_options("cuda")).as_text()


def list_launches(hlo, computation):
    """The names of the launching instructions of one computation, and of those that it calls."""
    body = re.search(rf"^%{re.escape(computation)} \(.*?^}}", hlo, re.M | re.S)[0]
    launches = []
    for line in body.splitlines()[1:-1]:
        name, opcode = re.search(r"%(\S+) = .*?[)}\]] ([a-z-]+)\(", line).groups()
        if opcode == "call":
            launches += list_launches(hlo, re.search(r"to_apply=%([\w.-]+)", line)[1])
        elif opcode not in OPCODES_WITHOUT_LAUNCH:
            target = re.search(r'custom_call_target="([^"]+)"', line)
            launches.append(target[1] if target else name)
    return launches


if __name__ == "__main__":
    hlo = compile_training_loop()
    if sys.argv[1:]:
        with open(sys.argv[1], "w") as file:
            file.write(hlo)
    (loop,) = re.findall(r" while\(.*", hlo)
    trip_count = re.search(r'"known_trip_count":{"n":"(\d+)"', loop)
    result = {
        "launches": list_launches(hlo, re.search(r"body=%([\w.-]+)", loop)[1]),
        "trip_count": trip_count and int(trip_count[1]),
        "host_transfers": re.findall(HOST_TRANSFER, hlo),
    }
    print(json.dumps(result))
