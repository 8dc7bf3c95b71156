"""The scheduler of `scfast bench gpu`, on jobs that record the order of events in a file."""

import io
import math
import os
import sys
from functools import partial
from pathlib import Path

import pytest

import scheduler_jobs
from scfast import InputError
from scfast_bench.gpu.scheduler import Job, Scheduler
from scfast_bench.gpu.suite import select_jobs


@pytest.fixture
def run_jobs(tmp_path, monkeypatch):
    paths = [str(Path(scheduler_jobs.__file__).parent), *sys.path]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))

    def run(jobs, max_gigabytes=math.inf):
        records = {}
        log = io.StringIO()
        scheduler = Scheduler(tmp_path / "jobs", log, records.__setitem__, 8, max_gigabytes)
        scheduler.run_jobs(jobs, 120)
        return records, log.getvalue()

    return run


def test_timed_sections_run_alone_after_every_job_has_prepared(run_jobs, tmp_path):
    path = tmp_path / "events"
    jobs = [
        Job(name, partial(scheduler_jobs.record_phases, path, name, delay), 60)
        for name, delay in (("a", 0.6), ("b", 0))
    ]
    jobs.append(Job("c", partial(scheduler_jobs.record_ticks, path), 60, is_background=True))
    records, _ = run_jobs(jobs)
    assert [record["status"] for record in records.values()] == ["passed"] * 3
    events = path.read_text().split()
    start = events.index("a:begin")
    assert events[start : start + 4] == ["a:begin", "a:end", "b:begin", "b:end"]
    assert {"a:prepared", "b:prepared"} <= set(events[:start])
    assert {"a:released", "b:released", "tick"} == set(events[start + 4 :])


def test_a_failure_or_a_timeout_stops_only_the_jobs_that_depend_on_it(run_jobs):
    records, log = run_jobs(
        [
            Job("raises", scheduler_jobs.raise_error, 60),
            Job("hangs", scheduler_jobs.hang_in_timed_section, 3),
            Job("dependent", scheduler_jobs.yield_result, 60, prerequisites=("raises",)),
            Job("skipped", scheduler_jobs.raise_error, 60, skip_reason="no tool"),
            Job("optional", scheduler_jobs.raise_error, 60, is_optional=True),
            Job("independent", scheduler_jobs.yield_result, 60, prerequisites=("optional",)),
        ]
    )
    assert {name: record["status"] for name, record in records.items()} == {
        "raises": "failed with exit status 1",
        "hangs": "timed out after 3 s",
        "dependent": "not run, as raises did not pass",
        "skipped": "skipped",
        "optional": "failed with exit status 1",
        "independent": "passed",
    }
    assert records["raises"]["results"] == {"partial": 1}
    assert "ValueError: expected failure" in records["raises"]["error"]
    assert "in hang_in_timed_section" in records["hangs"]["error"]
    assert "raises: ValueError: expected failure" in log


def test_jobs_over_the_memory_limit_run_in_turn(run_jobs, tmp_path):
    path = tmp_path / "events"
    jobs = [Job(x, partial(scheduler_jobs.record_phases, path, x, 0), 60, 6) for x in "ab"]
    run_jobs(jobs, max_gigabytes=10)
    assert [event[0] for event in path.read_text().split()] == [*"aaaabbbb"]


def test_selection_adds_prerequisites_and_omits_jobs_that_passed():
    jobs = [
        Job("setup/data", None, 1),
        Job("setup/store", None, 1, prerequisites=("setup/data",)),
        Job("train/scfast/1", None, 1, prerequisites=("setup/store",)),
        Job("train/scfast/16", None, 1),
        Job("graph", None, 1),
    ]

    def select_names(selectors, records):
        return [job.name for job in select_jobs(jobs, selectors, records)]

    assert select_names(["train/scfast/1"], {}) == ["setup/data", "setup/store", "train/scfast/1"]
    records = {job.name: {"status": "passed"} for job in jobs} | {"graph": {"status": "failed"}}
    assert select_names([], records) == ["graph"]
    with pytest.raises(InputError, match="'train', 'graph'"):
        select_names(["trai"], {})
