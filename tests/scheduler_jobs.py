"""Jobs for the tests of the benchmark scheduler. Their processes import this module."""

import time

from scfast_bench.peers.exclusive import acquire_machine, release_machine


def _append_event(path, event):
    with path.open("a") as file:
        file.write(f"{event}\n")


def record_phases(path, name, preparation_seconds):
    time.sleep(preparation_seconds)
    _append_event(path, f"{name}:prepared")
    acquire_machine()
    _append_event(path, f"{name}:begin")
    time.sleep(0.2)
    _append_event(path, f"{name}:end")
    release_machine()
    _append_event(path, f"{name}:released")
    yield {}


def record_ticks(path):
    while not (path.exists() and "b:released" in path.read_text()):
        _append_event(path, "tick")
        time.sleep(0.02)
    _append_event(path, "tick")
    yield {}


def raise_error():
    yield {"partial": 1}
    raise ValueError("expected failure")


def hang_in_timed_section():
    acquire_machine()
    time.sleep(600)
    yield {}


def yield_result():
    yield {"value": 1}
