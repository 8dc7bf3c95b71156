"""Run jobs as processes that prepare concurrently and are timed one at a time.

The scheduler alternates between two phases. In the concurrent phase, jobs start, load and compile
until each has ended or called `acquire_machine`. In the exclusive phase, those that called it
continue one at a time, while all others are blocked or stopped.
"""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, TextIO

from scfast_bench.gpu import worker
from scfast_bench.peers import exclusive

PASSED = "passed"
SKIPPED = "skipped"
FAILED = "failed"
_POLL_SECONDS = 0.05
_TRACEBACK_SECONDS = 0.3
_DRAIN_SECONDS = 0.5  # for the kernels that a stopped job has already enqueued
_ERROR_CHARACTERS = 4000


@dataclass(frozen=True)
class Job:
    name: str
    function: Callable[[], Iterator[dict[str, Any]]]  # picklable; it yields partial results
    timeout_seconds: float  # excluding the time for which it is blocked or stopped
    gigabytes: float = 0  # estimated peak device memory; infinity runs it with no other job
    prerequisites: tuple[str, ...] = ()
    is_background: bool = False  # untimed: it is stopped for an exclusive phase, not awaited
    is_optional: bool = False  # jobs that have it as a prerequisite run even if it fails
    environment: Mapping[str, str] = field(default_factory=dict)
    skip_reason: str | None = None


class _State(Enum):
    CONCURRENT = auto()
    WAITING = auto()  # in `acquire_machine`
    EXCLUSIVE = auto()
    RELEASED = auto()  # in `release_machine`
    STOPPED = auto()


class _JobProcess:
    def __init__(self, job: Job, directory: Path) -> None:
        self.job = job
        self.state = _State.CONCURRENT
        self._directory = directory
        self._state_seconds = dict.fromkeys(_State, 0.0)
        self._updated_at = time.monotonic()
        directory.mkdir(parents=True)
        (directory / worker.FUNCTION_FILE).write_bytes(pickle.dumps(job.function))
        os.mkfifo(directory / exclusive.REPLY_FIFO)
        self._fifo = os.open(directory / exclusive.REPLY_FIFO, os.O_RDWR)
        variables = {exclusive.JOB_DIRECTORY_VARIABLE: str(directory), "PYTHONUNBUFFERED": "1"}
        with (directory / "log").open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", worker.__name__, directory],
                env={**os.environ, **job.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._log = (directory / "log").open(errors="replace")
        self._log_tail = ""

    def _signal_group(self, signal_number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal_number)

    def _take_request(self, request: str) -> bool:
        with suppress(FileNotFoundError):
            (self._directory / request).unlink()
            return True
        return False

    def read_log(self) -> list[str]:
        text = self._log.read()
        self._log_tail = (self._log_tail + text)[-_ERROR_CHARACTERS:]
        return text.splitlines()

    def poll_status(self) -> str | None:
        """Update the state. Return the final status if the job has exited or timed out."""
        now = time.monotonic()
        self._state_seconds[self.state] += now - self._updated_at
        self._updated_at = now
        if (exit_status := self._process.poll()) is not None:
            return f"{FAILED} with exit status {exit_status}" if exit_status else PASSED
        if self._take_request(exclusive.ACQUIRE_REQUEST):
            self.state = _State.WAITING
        elif self._take_request(exclusive.RELEASE_REQUEST):
            self.state = _State.RELEASED
        seconds = self._state_seconds[_State.CONCURRENT] + self._state_seconds[_State.EXCLUSIVE]
        if seconds <= self.job.timeout_seconds:
            return None
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(_TRACEBACK_SECONDS)
        return f"timed out after {self.job.timeout_seconds:g} s"

    def stop(self) -> None:
        self._signal_group(signal.SIGSTOP)
        self.state = _State.STOPPED

    def resume(self, state: _State) -> None:
        if self.state is _State.STOPPED:
            self._signal_group(signal.SIGCONT)
        else:
            os.write(self._fifo, b"1")
        self.state = state

    def kill(self) -> None:
        self._signal_group(signal.SIGKILL)
        self._process.wait()

    def close(self, status: str) -> dict[str, Any]:
        """Return the job's record."""
        os.close(self._fifo)
        self._log.close()
        results_path = self._directory / worker.RESULTS_FILE
        record = {
            "status": status,
            "concurrent_seconds": round(self._state_seconds[_State.CONCURRENT], 1),
            "exclusive_seconds": round(self._state_seconds[_State.EXCLUSIVE], 1),
            "results": json.loads(results_path.read_text()) if results_path.exists() else {},
        }
        return record if status == PASSED else record | {"error": self._log_tail}


@dataclass
class Scheduler:
    """Jobs start in order, as their prerequisites pass and the two limits allow."""

    directory: Path
    log: TextIO
    on_job_end: Callable[[str, dict[str, Any]], None]
    max_processes: int
    max_gigabytes: float
    _pending: list[Job] = field(default_factory=list)
    _processes: list[_JobProcess] = field(default_factory=list)
    _satisfies_dependents: dict[str, bool] = field(default_factory=dict)  # of ended jobs
    _started_at: float = field(default_factory=time.monotonic)

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._started_at

    def _write_log(self, job: Job, lines: Sequence[str]) -> None:
        self.log.writelines(f"{self.elapsed_seconds:6.1f} {job.name}: {line}\n" for line in lines)
        self.log.flush()

    def _record_job(self, job: Job, record: dict[str, Any]) -> None:
        self._satisfies_dependents[job.name] = record["status"] == PASSED or job.is_optional
        self._write_log(job, [record["status"]])
        self.on_job_end(job.name, record)

    def _end_process(self, process: _JobProcess, status: str) -> None:
        process.kill()
        self._processes.remove(process)
        self._write_log(process.job, process.read_log())
        self._record_job(process.job, process.close(status))

    def _has_capacity(self, job: Job) -> bool:
        gigabytes = job.gigabytes + sum(process.job.gigabytes for process in self._processes)
        is_within_limits = (
            len(self._processes) < self.max_processes and gigabytes <= self.max_gigabytes
        )
        return is_within_limits or not self._processes

    def _start_jobs(self) -> None:
        for job in list(self._pending):
            outcomes = {name: self._satisfies_dependents.get(name) for name in job.prerequisites}
            unmet = [name for name, outcome in outcomes.items() if outcome is False]
            if job.skip_reason:
                self._record_job(job, {"status": SKIPPED, "reason": job.skip_reason})
            elif unmet:
                self._record_job(job, {"status": f"not run, as {unmet[0]} did not pass"})
            elif all(outcomes.values()) and self._has_capacity(job):
                self._write_log(job, ["started"])
                self._processes.append(_JobProcess(job, self.directory / job.name))
            else:
                continue
            self._pending.remove(job)

    def _find_processes(self, *states: _State) -> list[_JobProcess]:
        return [process for process in self._processes if process.state in states]

    def _advance_phase(self) -> None:
        if self._find_processes(_State.EXCLUSIVE):
            return
        waiting = self._find_processes(_State.WAITING)
        if self._find_processes(_State.CONCURRENT) or not waiting:
            for process in self._find_processes(_State.RELEASED, _State.STOPPED):
                process.resume(_State.CONCURRENT)
            self._start_jobs()
        running = self._find_processes(_State.CONCURRENT)
        if waiting and all(process.job.is_background for process in running):
            for process in running:
                process.stop()
            if running:
                time.sleep(_DRAIN_SECONDS)
            self._write_log(waiting[0].job, ["acquired the machine"])
            waiting[0].resume(_State.EXCLUSIVE)

    def run_jobs(self, jobs: Sequence[Job], timeout_seconds: float) -> None:
        """A job's prerequisites must precede it in `jobs`."""
        self._pending = list(jobs)
        try:
            while (self._pending or self._processes) and self.elapsed_seconds < timeout_seconds:
                for process in list(self._processes):
                    self._write_log(process.job, process.read_log())
                    if status := process.poll_status():
                        self._end_process(process, status)
                self._advance_phase()
                time.sleep(_POLL_SECONDS)
        finally:
            for process in self._processes:
                process.kill()
            for process in list(self._processes):
                self._end_process(process, "interrupted")
            for job in self._pending:
                self._record_job(job, {"status": "not started"})
