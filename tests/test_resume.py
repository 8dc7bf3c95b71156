import errno
import itertools
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import scfast
from scfast import InputError
from scfast.engine import checkpoint, fit
from scfast.monitor import Monitor

OUTPUTS = "embedding.h5ad", "history.csv", "model/model.json", "model/weights.npz"


def outputs(run):
    assert sorted(os.listdir(run)) == ["embedding.h5ad", "history.csv", "metrics.json", "model"]
    return [(Path(run) / name).read_bytes() for name in OUTPUTS]


@contextmanager
def interrupted(monkeypatch, owner, name, after):
    """Ctrl-C comes at a call of this function, once so many have passed."""
    function, calls = getattr(owner, name), itertools.count()

    def failing(*arguments, **options):
        if next(calls) == after:
            raise KeyboardInterrupt
        return function(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failing)
        yield


@pytest.mark.backend
def test_training_goes_on_from_any_moment(small, tmp_path, monkeypatch, small_windows):
    options = {"batch_key": "batch", "epochs": 12, "batch_size": 32, "stop_on": "kl", "patience": 2}
    whole = scfast.train(small, **options)
    assert len(whole.history) < 12
    path, moments = tmp_path / "progress", [(Monitor, "advance", n) for n in (0, 1, 0, 2)]
    moments += [
        (fit.Validator, "losses", 0),
        (fit.Validator, "clusters", 1),
        (fit.Trainer, "_result", 0),
    ]
    for i, moment in enumerate(moments):
        with interrupted(monkeypatch, *moment), pytest.raises(KeyboardInterrupt):
            scfast.train(small, checkpoint=path, stream=bool(i % 2), **options)
        assert path.exists()
    for _ in range(2):
        model = scfast.train(small, checkpoint=path, **options)
        pd.testing.assert_frame_equal(model.history, whole.history, check_exact=True)
        assert model.embed(small).tobytes() == whole.embed(small).tobytes()
        monkeypatch.setattr(fit.Trainer, "_epoch", None)  # nothing is left to train


def test_another_run_cannot_take_up_a_checkpoint(small, tmp_path):
    options = {"batch_key": "batch", "epochs": 1, "checkpoint": tmp_path / "c.npz"}
    scfast.train(small, **options)
    changed, relabelled = small.copy(), small.copy()
    changed.X.data[5] += 1
    relabelled.obs["batch"] = np.roll(small.obs["batch"], 1)
    cases = [(changed, {}, "counts"), (relabelled, {}, "covariates")]
    cases += [(small, {k: v}, k) for k, v in {"seed": 1, "epochs": 2, "n_latent": 3}.items()]
    for data, more, name in [*cases, (small, {"validation": 0.2}, "validation")]:
        with pytest.raises(InputError, match=f"differs in .*{name}"):
            scfast.train(data, **options | more)


def test_a_damaged_checkpoint_is_named_and_left(small, tmp_path):
    scfast.train(small, epochs=1, checkpoint=(path := tmp_path / "c.npz"))
    whole = path.read_bytes()
    for place in (0, 300, len(whole) // 2):
        for damaged in (whole[:place], whole[:place] + b"\0\xff" * 8 + whole[place + 16 :]):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match=r"c\.npz is truncated or corrupt"):
                scfast.train(small, epochs=1, checkpoint=path)
            assert path.read_bytes() == damaged


def test_resume_and_overwrite(cli, small_file, tmp_path, monkeypatch):
    command = "train", small_file, "--epochs", 3, "-o"
    assert cli(*command, "whole", "--resume")[0] == 0  # there is nothing to go on from
    before = (tmp_path / "whole/embedding.h5ad").stat()
    assert "finished already" in cli(*command, "whole", "--resume")[1]
    assert cli(*command, "whole", "--resume", "--seed", 1)[0] == 2
    assert (tmp_path / "whole/embedding.h5ad").stat() == before

    with interrupted(monkeypatch, fit.Trainer, "_epoch", 1):
        status, text = cli(*command, "run")
    assert (status, "--resume" in text) == (130, True)
    status, text = cli(*command, "run")
    assert (status, "unfinished" in text) == (2, True)
    assert cli(*command, "run", "--resume", "--seed", 1)[0] == 2
    assert "Resuming after step 5 of 15" in cli(*command, "run", "--resume")[1]
    assert outputs("run") == outputs("whole")


def test_a_full_disk_at_any_write(cli, small_file, tmp_path, monkeypatch):
    command = "train", small_file, "--epochs", 2, "--stream", "-o"
    monkeypatch.setattr(checkpoint, "LEAST_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "_MOST_SHARE", 1e9)
    assert cli(*command, "whole")[0] == 0
    fsync = os.fsync
    for last in itertools.count():
        calls = itertools.count()

        def full(descriptor, calls=calls, last=last):
            if next(calls) >= last:
                raise OSError(errno.ENOSPC, "")
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            status, text = cli(*command, f"run{last}")
        if status:
            assert (status, "No space left" in text) == (1, True)
            assert cli(*command, f"run{last}", "--resume")[0] == 0
        assert outputs(f"run{last}") == outputs("whole")
        if not status:
            break
    assert last > 6


def test_hdf5_survives_a_disk_that_fills_anywhere_in_a_file(cli, model, small_file, tmp_path):
    model.save("model")
    assert cli("embed", "model", small_file, "-o", "whole.h5ad")[0] == 0
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in np.linspace(10, (tmp_path / "whole.h5ad").stat().st_size - 1, 25).astype(int):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            status, text = cli("embed", "model", small_file, "-o", "out.h5ad")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (status, "Cannot write" in text) == (1, True)
    assert sorted(os.listdir()) == ["model", "whole.h5ad"]


def test_real_signals(cli, small_file, tmp_path):
    script = """
import signal, scfast.cli, scfast.engine.checkpoint as c
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
c.LEAST_SECONDS, c._MOST_SHARE = 0, 0.5
scfast.cli.main()
"""
    command = ["train", str(small_file), "--epochs", "150", "--batch-size", "16", "--stream", "-o"]
    path = tmp_path / "run/checkpoint.npz"

    def stamp():
        return path.exists() and path.stat().st_mtime_ns

    for number, status in {signal.SIGTERM: 143, signal.SIGINT: 130, signal.SIGKILL: -9}.items():
        before, line = stamp(), [sys.executable, "-c", script, *command, "run", "--resume"]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
            while stamp() == before and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(number)
            text = process.communicate(timeout=120)[1]
        assert process.returncode == status, text
        assert "Traceback" not in text
    assert "Resuming" in cli(*command, "run", "--resume")[1]
    assert cli(*command, "whole")[0] == 0
    assert outputs("run") == outputs("whole")
