"""`scfast bench gpu`: select jobs, run them, and save the results as each one ends."""

import json
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from scfast import devices
from scfast.console import show_table
from scfast.errors import InputError, TrainingError, listing
from scfast.files import check_output, write_json
from scfast_bench.gpu.plan import Plan
from scfast_bench.gpu.scheduler import PASSED, SKIPPED, Job, Scheduler
from scfast_bench.gpu.summary import summarise_records
from scfast_bench.peer import Peer
from scfast_bench.results import Results, describe_environment, flatten_results
from scfast_kernels.launch import n_threads

_GPU_MEMORY_SHARE = 0.8
_PROCESSES_PER_CORE = 1.5


@dataclass(frozen=True)
class SuiteOptions:
    selectors: Sequence[str]  # prefixes of job names; none selects every job
    cell_count: int
    scratch_directory: Path | None
    data_directory: Path | None
    peer: Peer | None
    device: str
    timeout_seconds: float | None


def select_jobs(jobs: Sequence[Job], selectors: Sequence[str], records: Results) -> list[Job]:
    """The selected jobs that have not passed in `records`, with all their prerequisites."""
    parts = list(dict.fromkeys(job.name.split("/")[0] for job in jobs if job.name[:6] != "setup/"))
    names = set[str]()
    for selector in selectors or parts:
        matches = [job.name for job in jobs if f"{job.name}/".startswith(f"{selector}/")]
        if not matches:
            raise InputError(
                f"--only must be one of {listing(parts)}, or a prefix of a job's name such as "
                f"'train/scfast', not {selector!r}."
            )
        names.update(name for name in matches if records.get(name, {}).get("status") != PASSED)
    for job in reversed(jobs):
        if job.name in names and not job.skip_reason:
            names.update(job.prerequisites)
    return [job for job in jobs if job.name in names]


def _describe_device(device: str) -> Results:
    """This creates no CUDA context, and leaves the self-tests to the jobs."""
    devices.check_device(device)
    if device != "cpu" and devices.gpu_name() is not None:
        properties = devices.import_cupy().cuda.runtime.getDeviceProperties(0)
        gigabytes = properties["totalGlobalMem"] / 1e9
        return {"device": "cuda", "gpu": properties["name"].decode(), "gpu_gigabytes": gigabytes}
    if device == "cuda":
        raise InputError(
            "The device cuda was asked for, but CuPy is not installed, or sees no GPU. Use the "
            "device cpu, or run `scfast doctor` to find what is missing."
        )
    return {"device": "cpu"}


def _read_earlier_records(path: Path, results: Results) -> Results:
    try:
        earlier = json.loads(path.read_text())
        records: Results = earlier["jobs"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot resume: {path} is not an output of this command.") from error
    for key in ("cells", "device", "gpu"):
        if earlier.get(key) != results.get(key):
            raise InputError(
                f"Cannot resume: {path} has {key} {earlier.get(key)!r}, not {results.get(key)!r}."
            )
    return records


def _plan_jobs(plan: Plan, selectors: Sequence[str], records: Results) -> list[Job]:
    jobs = plan.create_jobs()
    selected = select_jobs(jobs, selectors, records)
    if any("/pytorch/" in job.name or "/scvi-tools/" in job.name for job in selected):
        for baseline, reason in plan.find_missing_baselines().items():
            jobs = [
                replace(job, skip_reason=reason) if f"/{baseline}/" in job.name else job
                for job in jobs
            ]
    return select_jobs(jobs, selectors, records)


def run_suite(options: SuiteOptions, output: Path | None, *, resume: bool, overwrite: bool) -> None:
    """Raise TrainingError at the end if a job has neither passed nor been skipped."""
    results = describe_environment() | _describe_device(options.device)
    results["cells"] = options.cell_count
    records: Results = {}
    with ExitStack() as stack:
        if output:
            if output.suffix == ".log":
                raise InputError(f"--output {output} must not end in .log, as the log file does.")
            for path in (output, output.with_suffix(".log")):
                check_output(path, overwrite or resume)
            if resume and output.exists():
                records = _read_earlier_records(output, results)
        directory = Path(stack.enter_context(TemporaryDirectory(dir=options.scratch_directory)))
        directory = directory.absolute()
        plan = Plan(
            options.cell_count, directory, results["device"], options.peer, options.data_directory
        )
        results["is_dry_run"] = plan.is_dry_run
        jobs = _plan_jobs(plan, options.selectors, records)
        log = sys.stderr
        if output:
            output.parent.mkdir(parents=True, exist_ok=True)
            log = stack.enter_context(output.with_suffix(".log").open("a" if resume else "w"))
        # Reserve the keys, so that the output is in the order of the plan.
        records |= {job.name: {"status": "not finished"} for job in jobs}

        def save_record(name: str, record: Results) -> None:
            records[name] = record
            results["seconds"] = round(scheduler.elapsed_seconds, 1)
            if output:
                print(f"{results['seconds']:6.1f} {name}: {record['status']}", flush=True)
                write_json(
                    output, results | {"summary": summarise_records(records), "jobs": records}
                )

        scheduler = Scheduler(
            directory / "jobs",
            log,
            save_record,
            max_processes=int(_PROCESSES_PER_CORE * n_threads()),
            max_gigabytes=_GPU_MEMORY_SHARE * results.get("gpu_gigabytes", 1000),
        )
        scheduler.run_jobs(jobs, options.timeout_seconds or math.inf)
    title = f"{results.get('gpu', 'CPU')}, {options.cell_count:,} cells"
    show_table(title, ["", "value"], flatten_results(summarise_records(records)))
    if failed := [job.name for job in jobs if records[job.name]["status"] not in (PASSED, SKIPPED)]:
        raise TrainingError(f"{len(failed)} of {len(jobs)} jobs did not pass: {listing(failed)}.")
