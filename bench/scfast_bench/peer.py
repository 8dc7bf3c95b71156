"""Run scvi-tools in an environment of its own, so that its packages never meet ours."""

import json
import subprocess
import sys
import time
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from scfast.errors import InputError, TrainingError
from scfast_bench.results import Results
from scfast_kernels.jit import cache_root
from scfast_kernels.launch import n_threads

_REQUIREMENTS = ("scvi-tools>=1.5.3,<1.6", "torch>=2.16", "scanpy", "scikit-misc")
_SCRIPT_DIRECTORY = Path(__file__).parent / "peers"
_TIMEOUT = 3600
_ERROR_NOTE_CHARACTERS = 6000


class PeerError(TrainingError):
    pass


def _run(*command: str | Path, folder: Path) -> None:
    try:
        done = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=_TIMEOUT, check=False
        )
    except subprocess.TimeoutExpired as timeout:
        raise PeerError(f"The baseline timed out after {_TIMEOUT} s") from timeout
    if done.returncode:
        last = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        error = PeerError(f"The baseline failed: {last}")
        error.add_note(done.stderr[-_ERROR_NOTE_CHARACTERS:])  # shown only in a traceback
        raise error


class Peer:
    def __init__(self, python: Path | None) -> None:
        if python and not python.is_file():
            raise InputError(f"--peer-python {python} is not a file.")
        self._given = python

    @cached_property
    def python(self) -> Path:
        if self._given:
            return self._given.absolute()
        if find_spec("scvi"):
            return Path(sys.executable)
        home = cache_root().absolute() / "scvi-tools"
        python, ready = home / "bin" / "python", home / "ready"
        if not (ready.exists() and python.exists()):
            print(f"Installing scvi-tools in {home}, once; it takes several GB", file=sys.stderr)
            home.mkdir(parents=True, exist_ok=True)
            _run(sys.executable, "-m", "venv", "--clear", home, folder=home.parent)
            _run(python, "-m", "pip", "install", *_REQUIREMENTS, folder=home)
            ready.touch()
        return python

    def has_module(self, name: str) -> bool:
        code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({name!r}))"
        return subprocess.run([self.python, "-c", code], check=False).returncode == 0

    def run(self, kind: str, data: Path, script: str = "scvi_job.py", **job: Any) -> Results:
        """The job's result, with the process's `seconds` and any `latent`."""
        python = self.python
        with TemporaryDirectory() as name:
            folder = Path(name)
            job |= {"kind": kind, "data": str(data.absolute()), "output": name}
            (folder / "job.json").write_text(json.dumps(job | {"seed": 0, "threads": n_threads()}))
            start = time.perf_counter()
            _run(python, _SCRIPT_DIRECTORY / script, "job.json", folder=folder)
            return read_result(folder, time.perf_counter() - start)


def read_result(folder: Path, seconds: float) -> Results:
    result: Results = json.loads((folder / "result.json").read_text()) | {"seconds": seconds}
    if (folder / "latent.npy").exists():
        result["latent"] = np.load(folder / "latent.npy")
    return result
