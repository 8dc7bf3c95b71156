"""A kernel-level profile from XLA's profiler: each kernel's time and count, and the idle time."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from scfast.console import show_table
from scfast.engine.callbacks import EpochEnd
from scfast.engine.runtime import Runtime, select_runtime
from scfast.errors import TrainingError
from scfast.monitor import Monitor
from scfast.options import Options
from scfast.training import run_training
from scfast_bench.peers.exclusive import acquire_machine
from scfast_bench.results import Results, require_fused_kernels

_COMMAND_BUFFER_FLAG = "--xla_enable_command_buffers_during_profiling=true"
_MAX_NAME_LENGTH = 100
_CPU_OPERATION = re.compile(r"(?!while)[a-z_-]+(\.\d+|fusion)")  # the name of an HLO instruction


class KernelEvent(NamedTuple):
    name: str
    start_ns: float
    duration_ns: float


_TraceLine = tuple[str, str, Iterable[KernelEvent]]  # the names of its plane and of itself


def enable_command_buffer_profiling() -> None:
    """XLA otherwise disables CUDA graphs while profiling. Call this before the back end loads."""
    os.environ["XLA_FLAGS"] = f"{_COMMAND_BUFFER_FLAG} {os.environ.get('XLA_FLAGS', '')}".strip()


def _read_jax_trace(path: Path) -> Iterator[_TraceLine]:
    for plane in import_module("jax.profiler").ProfileData.from_file(str(path)).planes:
        for line in plane.lines:
            events = (KernelEvent(x.name, x.start_ns, x.duration_ns) for x in line.events)
            yield plane.name, line.name, events


def _read_tensorflow_trace(path: Path) -> Iterator[_TraceLine]:
    """TensorFlow writes the same format, but has only its protocol buffer to read it with."""
    xplane = import_module("tensorflow.tsl.profiler.protobuf.xplane_pb2")
    for plane in xplane.XSpace.FromString(path.read_bytes()).planes:
        names = {key: metadata.name for key, metadata in plane.event_metadata.items()}
        for line in plane.lines:
            events = [
                KernelEvent(
                    names[x.metadata_id], line.timestamp_ns + x.offset_ps / 1e3, x.duration_ps / 1e3
                )
                for x in line.events
            ]
            yield plane.name, line.name, events


def read_kernel_events(path: Path, backend_name: str, device: str) -> Iterator[KernelEvent]:
    """Read the kernels and copies of a GPU's streams, or the operations of XLA's CPU threads."""
    read_trace = _read_jax_trace if backend_name == "jax" else _read_tensorflow_trace
    for plane_name, line_name, events in read_trace(path):
        if device == "cpu":
            yield from (event for event in events if _CPU_OPERATION.fullmatch(event.name))
        elif plane_name.startswith("/device:GPU") and line_name.startswith("Stream"):
            yield from events


@contextmanager
def trace_kernels(runtime: Runtime) -> Iterator[list[KernelEvent]]:
    """Yield a list that is filled on exit. The caller must synchronise the device before that."""
    events: list[KernelEvent] = []
    with TemporaryDirectory() as directory:
        if runtime.backend.NAME == "jax":
            profiler = import_module("jax.profiler")
            options = profiler.ProfileOptions()
            options.python_tracer_level = 0
            trace = profiler.trace(directory, profiler_options=options)
        else:
            trace = import_module("tensorflow").profiler.experimental.Profile(directory)
        with trace:
            yield events
        for path in Path(directory).rglob("*.xplane.pb"):
            events += read_kernel_events(path, runtime.backend.NAME, runtime.device)
    if not events:
        raise TrainingError(f"The profiler recorded no kernel on the device {runtime.device}.")


def summarise_kernels(events: Sequence[KernelEvent], step_count: int) -> Results:
    """Microseconds and launches per step. Idle time is between the first and the last kernel."""
    durations = defaultdict[str, list[float]](list)
    events = sorted(events, key=lambda event: event.start_ns)
    busy_until_ns = events[0].start_ns
    idle_ns = 0.0
    for event in events:
        durations[event.name[:_MAX_NAME_LENGTH]].append(event.duration_ns)
        idle_ns += max(event.start_ns - busy_until_ns, 0)
        busy_until_ns = max(busy_until_ns, event.start_ns + event.duration_ns)
    return {
        "step_count": step_count,
        "step_microseconds": (busy_until_ns - events[0].start_ns) / 1e3 / step_count,
        "idle_microseconds": idle_ns / 1e3 / step_count,
        "launch_count": len(events) / step_count,
        "kernels": [
            {
                "name": name,
                "microseconds": sum(times) / 1e3 / step_count,
                "launch_count": len(times) / step_count,
            }
            for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))
        ],
    }


class _StepCountMonitor(Monitor):
    total_steps = 0

    def advance(self, steps: int, total: int, cells_per_second: float, loss: float) -> None:
        self.total_steps = total


def profile_training(path: Path, keywords: dict[str, Any]) -> Results:
    """Trace the last of three epochs of `scfast.train(path, **keywords)`."""
    fixed = {"n_top_genes": None, "validation": 0, "epochs": 3}
    options = Options.from_keywords(keywords | fixed)
    runtime = select_runtime(options.device)
    monitor = _StepCountMonitor()
    traces: list[list[KernelEvent]] = []
    with ExitStack() as stack:

        def control_trace(event: EpochEnd) -> None:
            if event.epoch == 1:
                acquire_machine()
            elif event.epoch == 2:
                traces.append(stack.enter_context(trace_kernels(runtime)))
            else:
                stack.close()

        training = run_training(path, options, monitor, callbacks=[control_trace])
    require_fused_kernels(training.runtime.kernels)
    step_count = monitor.total_steps // 3
    untraced = {"untraced_step_microseconds": 1e6 * training.epoch_seconds[1] / step_count}
    return untraced | summarise_kernels(traces[0], step_count)


def show_profile(title: str, profile: Results) -> None:
    rows = [
        [kernel["name"], f"{kernel['microseconds']:,.2f}", f"{kernel['launch_count']:,.2f}"]
        for kernel in profile["kernels"]
    ]
    rows.append(["idle", f"{profile['idle_microseconds']:,.2f}", ""])
    rows.append(["step", f"{profile['step_microseconds']:,.2f}", f"{profile['launch_count']:,.2f}"])
    rows.append(["step, with no profiler", f"{profile['untraced_step_microseconds']:,.2f}", ""])
    show_table(title, ["kernel", "microseconds", "launches"], rows)
