"""A benchmark's figures, with the machine they came from, as JSON."""

import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from llvmlite import binding

from scfast.console import show_table
from scfast.doctor import versions
from scfast.engine.runtime import Runtime, get_runtime
from scfast.errors import TrainingError
from scfast.files import check_output, write_json
from scfast_kernels.launch import n_threads

Results = dict[str, Any]


def hardware() -> Results:
    features = binding.get_host_cpu_features()
    return {
        "cpu": f"{platform.machine()} {binding.get_host_cpu_name()}",
        "simd": next((name for name in ("avx512f", "avx2", "neon") if features.get(name)), "other"),
        "threads": n_threads(),
    }


def describe_environment() -> Results:
    today = datetime.now(UTC).date().isoformat()
    return {"date": today, "hardware": hardware(), "versions": versions()}


def require_fused_kernels(kernels: str) -> None:
    if kernels != "fused":
        raise TrainingError("The fused kernels are not running, so the figures would mislead.")


def fused_runtime(device: str) -> Runtime:
    runtime = get_runtime(device)
    require_fused_kernels(runtime.kernels)
    return runtime


@contextmanager
def reporting(path: Path | None, overwrite: bool) -> Iterator[Results]:
    if path:
        check_output(path, overwrite)
    results = describe_environment()
    yield results
    for part in ("hardware", "versions"):
        print(", ".join(f"{name} {value}" for name, value in results[part].items()))
    if path:
        write_json(path, results)


def flatten_results(results: Results, path: str = "") -> Iterator[list[str]]:
    for name, value in results.items():
        if isinstance(value, dict):
            yield from flatten_results(value, f"{path}{name}: ")
        else:
            digits = 3 * (abs(value) < 1000) if isinstance(value, float) else None
            yield [path + name, str(value) if digits is None else f"{value:,.{digits}f}"]


def run_parts(suite: object, names: Sequence[str], runtime: Runtime) -> Results:
    """Call these methods, and print each one's figures under its docstring."""
    results: Results = {"runtime": str(runtime)}
    for name in names:
        start, part = time.perf_counter(), getattr(suite, name)
        results[name] = part() | {"seconds of this benchmark": time.perf_counter() - start}
        show_table(part.__doc__, ["", str(runtime)], flatten_results(results[name]))
    return results
