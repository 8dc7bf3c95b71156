"""Test CUDA kernels in a subprocess, where a crash does no harm, before relying on them."""

import atexit
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import distributions
from pathlib import Path

from scfast.errors import check_choice
from scfast_kernels.cuda import driver
from scfast_kernels.jit import cache_folder

_RELEVANT_PACKAGES = ("tensorflow", "jax", "keras", "numba", "numpy", "nvidia", "cuda", "cupy")
_TIMEOUT_SECONDS = 600


@cache
def _list_package_versions() -> list[str]:
    versions = (f"{package.name}=={package.version}" for package in distributions())
    return sorted(text for text in versions if text.lower().startswith(_RELEVANT_PACKAGES))


class _Subprocess:
    """A running self-test. It is killed at exit if nothing has waited for it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C in a notebook must not count as a failed test
        )
        atexit.register(self._process.kill)

    @cached_property
    def failure(self) -> str | None:
        """Waits for the process. The reason is the last line of its output."""
        try:
            output = self._process.communicate(timeout=_TIMEOUT_SECONDS)[0]
        except subprocess.TimeoutExpired:
            self._process.kill()
            return f"the self-test timed out after {_TIMEOUT_SECONDS} s"
        if status := self._process.returncode:
            return (output.strip().splitlines() or [f"exit status {status}"])[-1]
        return None


_subprocesses: dict[Path, _Subprocess] = {}  # by the record path of each of their cases


@dataclass(frozen=True)
class Selftest:
    """`python -m module cuda CASE...` on the selected GPU.

    A pass is recorded for each case, and holds for this kernel source, GPU model and package set.
    """

    module: str
    environment: Mapping[str, str] = field(default_factory=dict)

    def _get_record_path(self, case: str) -> Path:
        key = self, case, driver.get_device_name(), _list_package_versions()
        return cache_folder() / "selftests" / hashlib.sha256(repr(key).encode()).hexdigest()[:16]

    def has_passed(self, case: str) -> bool:
        """With SCFAST_SELFTEST=off, every case counts as passed, and nothing is recorded."""
        mode = os.environ.get("SCFAST_SELFTEST") or "on"
        check_choice("SCFAST_SELFTEST", mode, ("on", "off"))
        return mode == "off" or os.path.exists(self._get_record_path(case))

    def record_pass(self, case: str) -> None:
        path = self._get_record_path(case)
        with suppress(OSError):  # with no cache, the next process repeats the test
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def _spawn(self, cases: Sequence[str]) -> None:
        environment = os.environ | dict(self.environment)
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        if ordinal := driver.get_ordinal():
            visible = environment.get("CUDA_VISIBLE_DEVICES")
            selected = str(ordinal) if visible is None else visible.split(",")[ordinal]
            environment["CUDA_VISIBLE_DEVICES"] = selected
        process = _Subprocess([sys.executable, "-m", self.module, "cuda", *cases], environment)
        _subprocesses.update(dict.fromkeys(map(self._get_record_path, cases), process))

    def start(self, cases: Sequence[str], process_count: int = 1, *, force: bool = False) -> None:
        """Start the cases that have neither passed nor started, or with `force`, all of them."""
        pending = [
            case
            for case in cases
            if force or not (self.has_passed(case) or self._get_record_path(case) in _subprocesses)
        ]
        for index in range(min(process_count, len(pending))):
            self._spawn(pending[index::process_count])

    def wait_for_failure(self, cases: Sequence[str]) -> str | None:
        """Why one of the cases fails, or None. It starts those that have not started."""
        self.start(cases)
        for case in cases:
            if process := _subprocesses.get(self._get_record_path(case)):
                if process.failure:
                    return process.failure
                self.record_pass(case)
        return None


def answer(largest_error: Callable[[], float], tolerance: float) -> None:
    """End the subprocess. The last line of its output is the reason for a failure."""
    try:
        error = largest_error()
    except Exception as problem:
        print(f"{type(problem).__name__}: {' '.join(str(problem).split())[:300]}")
        raise
    print(f"they differ from their references by {error:.1e}")
    sys.exit(not error < tolerance)
