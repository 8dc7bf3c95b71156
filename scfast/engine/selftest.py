"""Compare fused kernels with their references: `python -m scfast.engine.selftest DEVICE [JSON...]`.

Each JSON argument is a `Workload`. The kernels run as they do in training, inside the compiled
loop, and in inference.
"""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from scfast import proof
from scfast.data.cells import Cells, Encoded
from scfast.data.disk import Scratch
from scfast.data.packed import pack
from scfast.data.summary import gene_totals, scales
from scfast.engine import backend
from scfast.engine.runtime import Runtime
from scfast.engine.schedule import Schedule
from scfast.engine.workload import ALL_WORKLOADS, Workload
from scfast.models.interface import State
from scfast_kernels.launch import n_threads

if TYPE_CHECKING:
    from scfast_kernels.cuda.toolkit import KernelSource

_CELL_COUNT = 150
_STEP_COUNT = 3
# Inference's losses run the whole encoder and decoder. Only CUDA kernels are specialized by shape.
_PROGRAMS = {"cpu": ["training"], "cuda": ["training", "losses"]}
_MAX_THREADS = 4  # XLA compiles outside the GIL
TOLERANCE = 1e-2


def _draw_covariates(workload: Workload, label_count: int, rng: np.random.Generator) -> Encoded:
    sizes = np.array([size for _, size in workload.layout if size], np.int32)
    codes = np.cumsum(sizes) - sizes + rng.integers(sizes, size=(_CELL_COUNT, sizes.size))
    numeric = rng.normal(size=(_CELL_COUNT, len(workload.layout) - sizes.size))
    if label_count:
        numeric = np.column_stack([numeric, rng.integers(label_count, size=_CELL_COUNT)])
    return Encoded(codes.astype(np.int32), numeric.astype(np.float32))


def _run_program(runtime: Runtime, workload: Workload, program: str) -> list[Any]:
    """For "training", the summed losses and Adam's first moments; otherwise that model output."""
    from scfast.engine.feed import Feed
    from scfast.engine.inference import Inference
    from scfast.engine.step import start_state, training_program
    from scfast.models.assembly import assemble

    rng = np.random.default_rng(0)
    dense_counts = rng.negative_binomial(0.2, 0.1, (_CELL_COUNT, workload.gene_count))
    dense_counts[:, 0] += 1  # training never sees an empty cell
    counts = sparse.csr_matrix(dense_counts)
    packed = pack([(slice(None), counts)], counts.shape, Scratch()).loaded()
    # With the weights almost constant, rounding errors do not grow from step to step.
    settings = replace(workload.settings, learning_rate=1e-9)
    label_count = 2 * settings.supervised
    feed = Feed(runtime, Cells(packed, _draw_covariates(workload, label_count, rng)))
    family = assemble(settings, workload.gene_count, workload.layout, label_count)
    is_mitochondrial = np.arange(workload.gene_count) % 32 == 1
    summary = gene_totals([counts]) | {"n_cells": _CELL_COUNT}
    summary |= scales(lambda: [counts], is_mitochondrial, settings.input, True)
    summary["homogeneity"] = rng.random(sum(size for _, size in workload.layout))
    parameters = family.initial(rng, summary)
    indices = np.arange(_CELL_COUNT, dtype=np.int32)
    (window,) = feed.serve([indices], packed.room(indices))
    if program != "training":
        output: Any = program
        weights, statistics = map(runtime.put_all, parameters)
        inference = Inference(family, runtime, output, (weights, statistics))
        return list(inference.of_window(window, _CELL_COUNT))
    sample_count = _STEP_COUNT * workload.batch_size - 1  # so that one step has a padding row
    schedule = Schedule(sample_count, workload.batch_size, 1, settings, window=sample_count)
    (steps,) = schedule.calls(0, np.arange(sample_count, dtype=np.int32), 0)
    steps = steps._replace(rows=steps.rows % _CELL_COUNT)
    state = State(*map(runtime.put_all, start_state(family, parameters)))
    state, figures = training_program(family, runtime)(state, window.resident, steps)
    means = [np.ravel(state.means[name]) for name in sorted(state.means)]
    return [np.asarray(figures), np.concatenate(means)]


@dataclass(frozen=True, eq=False)
class _TracingRuntime(Runtime):
    """Traces programs without compiling them, and lists the kernels that they call."""

    called_kernels: list[Any] = field(default_factory=list)
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @property
    def operations(self) -> Any:
        from keras import ops

        def record_call(kernel: Any, _launch: Any, operands: Any, shapes: Any, *_: Any) -> Any:
            self.called_kernels.append(kernel)
            results = zip(shapes, kernel.buffers[len(operands) :], strict=True)
            return [ops.zeros(shape, str(buffer.dtype)) for shape, buffer in results]

        operations: Any = super().operations
        operations.call = record_call
        return operations


def discover_kernels(workloads: Sequence[Workload]) -> "dict[str, KernelSource]":
    """The CUDA kernels that these workloads launch, by cache key. Nothing is compiled or run."""
    from scfast_kernels.cuda.toolkit import KernelSource

    loaded = backend.load()
    tracing_backend: Any = SimpleNamespace(**vars(loaded))
    tracing_backend.put = lambda array, _device: array
    tracing_backend.jit = lambda function, *_, **__: partial(loaded.trace, function)
    runtime = _TracingRuntime(tracing_backend, "cuda", "fused")
    for workload, program in product(workloads, _PROGRAMS["cuda"]):
        _run_program(runtime, workload, program)
    sources = (KernelSource(k.body, k.parameters, k.launch_bounds) for k in runtime.called_kernels)
    return {source.cache_key: source for source in sources}


def largest_error(device: str, workloads: Sequence[Workload] = ALL_WORKLOADS) -> float:
    """The largest relative error of the losses and gradients, against the reference operations."""
    loaded = backend.load()
    jobs = list(product(workloads, _PROGRAMS[device]))

    def run_job(kernels: str, job: tuple[Workload, str]) -> list[Any]:
        return _run_program(Runtime(loaded, device, kernels), *job)

    # Loading and registering a kernel is not thread-safe, so only the references take threads.
    # The kernels compute narrow products in float32. With TF32 in the references, a few ReLUs would
    # switch, and the gradients would differ by more than the tolerance.
    with loaded.disable_tf32(), ThreadPoolExecutor(min(n_threads(), _MAX_THREADS)) as pool:
        plain_results = pool.map(partial(run_job, "plain"), jobs)
        fused_results = [run_job("fused", job) for job in jobs]
    errors = [
        np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        for fused, plain in zip(fused_results, plain_results, strict=True)
        for actual, expected in zip(fused, plain, strict=True)
    ]
    return float(np.max(errors))


def _compile_and_compare(device: str, *cases: str) -> float:
    workloads = [*map(Workload.from_json, cases)] or ALL_WORKLOADS
    if device == "cuda":
        from scfast_kernels.cuda.toolkit import compile_in_parallel

        compile_in_parallel(discover_kernels(workloads).values())
    return largest_error(device, workloads)


if __name__ == "__main__":
    proof.answer(lambda: _compile_and_compare(*sys.argv[1:]), TOLERANCE)
