"""The NB kernel with its gradients, beside the same in plain XLA and a copy of device memory."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import anndata
import numpy as np
from scipy.sparse import csr_matrix

from scfast.engine.runtime import Runtime
from scfast.models.interface import CountForm, Minibatch, Tensor, Weights
from scfast_bench.gpu.datasets import Dataset, import_array_module
from scfast_bench.peers.exclusive import acquire_machine
from scfast_bench.profiling import summarise_kernels, trace_kernels
from scfast_bench.results import Results, fused_runtime
from scfast_kernels.arrays import to_host

_NB = CountForm(poisson=False, inflated=False, constrained=True)
_CALL_COUNT = 100
_FUSED_NAMES = ("scfast_", "ffi_call", "custom-call")  # in the profiles of a GPU and of the CPU
_COPY_BYTES_PER_CELL = 1024  # 1 GB at the default size, which is far more than a cache holds


def _time_calls(run_calls: Callable[[], object]) -> float:
    """Return the seconds of one call, from the fastest of three runs of `_CALL_COUNT` calls."""
    run_seconds = []
    for _ in range(3):
        start = time.perf_counter()
        run_calls()
        run_seconds.append(time.perf_counter() - start)
    return min(run_seconds) / _CALL_COUNT


def _measure_bandwidth(byte_count: int, device: str) -> float:
    """Bytes read and written a second by a copy."""
    xp = import_array_module(device)
    source = xp.ones(byte_count, np.uint8)
    destination = xp.empty_like(source)

    def run_copies() -> None:
        for _ in range(_CALL_COUNT):
            xp.copyto(destination, source)
        to_host(destination[:1])

    return 2 * byte_count / _time_calls(run_copies)


class _Implementation(NamedTuple):
    runtime: Runtime
    compute_loss: Callable[..., Tensor]
    counts: Any
    parameters: Weights

    def _compute_gradients(self, counts: Any, parameters: Weights) -> Weights:
        gradient = self.runtime.backend.gradient
        return gradient(lambda p: (self.compute_loss(counts, **p), ()), parameters)[0]

    def _compile(self, function: Callable[..., Weights], call_count: int) -> Callable[[], None]:
        program = self.runtime.backend.jit(function, self.runtime.device)

        def run_program() -> None:
            for _ in range(call_count):
                np.asarray(program(self.counts, self.parameters)["log_theta"])

        run_program()
        return run_program

    def compile_calls(self) -> Callable[[], None]:
        """`_CALL_COUNT` programs on the same logits, which XLA copies for an in-place kernel."""
        return self._compile(self._compute_gradients, _CALL_COUNT)

    def compile_loop(self) -> Callable[[], None]:
        """One program of `_CALL_COUNT` passes, each of which takes the last one's gradients.

        An iteration has two passes, so that the carry returns to its buffer with no copy.
        """

        def run_loop(counts: Any, parameters: Weights) -> Weights:
            def run_passes(_: Tensor, carry: Weights) -> Weights:
                return self._compute_gradients(counts, self._compute_gradients(counts, carry))

            return dict(self.runtime.backend.loop(_CALL_COUNT // 2, run_passes, parameters))

        return self._compile(run_loop, 1)


def _create_implementations(
    runtime: Runtime, counts: csr_matrix, with_references: bool
) -> dict[str, _Implementation]:
    # These import Keras, which must wait until the back end has loaded.
    from keras import ops

    from scfast.engine.ops_plain import PlainOps
    from scfast.models.likelihood import count_log_prob

    cell_count, gene_count = counts.shape
    rows = np.arange(cell_count, dtype=np.uint32)
    weights = np.full(cell_count, 1 / cell_count, "f")
    csr = counts.indptr.astype(np.uint32), counts.indices.astype(np.uint32), counts.data
    cells = Minibatch(*map(runtime.put, (*csr, rows, rows, rows, weights, rows)))
    logits = np.random.default_rng(0).standard_normal(counts.shape, "f")
    logits += np.log(np.asarray(counts.sum(axis=0)) + 0.5)
    parameters = runtime.put_all({"logits": logits, "log_theta": np.zeros((1, gene_count), "f")})

    def create_sparse_loss(operations: PlainOps) -> Callable[..., Tensor]:
        return lambda cells, **p: operations.count_loss(cells, _NB, **p).loss

    losses = {"fused": (create_sparse_loss(runtime.operations), cells)}
    if with_references:
        losses["xla_sparse"] = create_sparse_loss(PlainOps()), cells
        losses["xla_dense"] = (
            lambda x, **p: -ops.mean(count_log_prob(x, _NB, **p)),
            runtime.put(counts.toarray()),
        )
    return {name: _Implementation(runtime, *loss, parameters) for name, loss in losses.items()}


def measure_kernel(dataset: Dataset, batch_sizes: list[int], device: str) -> Iterator[Results]:
    """Wall-clock time in a compiled loop, and the profiler's time of the fused kernels alone.

    The references are timed at the last of `batch_sizes`.
    """
    runtime = fused_runtime(device)
    matrix = anndata.read_h5ad(dataset.path, backed="r").X[: max(batch_sizes)]
    programs = {}
    for size in batch_sizes:
        implementations = _create_implementations(runtime, matrix[:size], size == batch_sizes[-1])
        loops = {name: each.compile_loop() for name, each in implementations.items()}
        programs[size] = loops, implementations["fused"].compile_calls()
    acquire_machine()
    bandwidth = _measure_bandwidth(_COPY_BYTES_PER_CELL * dataset.cell_count, device)
    yield {"copy_gigabytes_per_second": bandwidth / 1e9}
    for size, (loops, run_calls) in programs.items():
        # The minimum traffic: logits read, their gradient written, and the CSR entries read.
        minimum_microseconds = 8e6 * (size * dataset.gene_count + matrix[:size].nnz) / bandwidth
        loop_microseconds = {name: 1e6 * _time_calls(loop) for name, loop in loops.items()}
        results: Results = {"loop_microseconds": loop_microseconds}
        results["loop_bandwidth_share"] = minimum_microseconds / loop_microseconds["fused"]
        yield {f"batch {size}": results}
        with trace_kernels(runtime) as events:
            run_calls()
        results["kernels"] = kernels = summarise_kernels(events, _CALL_COUNT)["kernels"]
        results["profiler_microseconds"] = sum(
            kernel["microseconds"] for kernel in kernels if kernel["name"].startswith(_FUSED_NAMES)
        )
        results["profiler_bandwidth_share"] = (
            minimum_microseconds / results["profiler_microseconds"]
        )
        yield {f"batch {size}": results}
