"""Over how many devices and processes a run is spread, and which of them this one is."""

import os
import re
from dataclasses import dataclass

from scfast.errors import InputError, check_flag, check_whole

_PORTS = range(61_440, 1 << 16)  # one for each job, as JAX would choose
_SLURM = "SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"


def _count_tasks_on_node() -> int:
    """From a list such as `4(x2),3`. Without one, those up to this task."""
    entries = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    task_counts = [int(count) for count, repeats in entries for _ in range(int(repeats or 1))]
    if not task_counts:
        return int(os.environ["SLURM_LOCALID"]) + 1
    return task_counts[int(os.environ.get("SLURM_NODEID", 0))]


@dataclass(frozen=True)
class Spread:
    n_devices: int = 1  # of each process
    slurm: bool = False
    coordinator: str | None = None
    n_processes: int | None = None
    process_id: int | None = None

    def __post_init__(self) -> None:
        check_whole("n_devices", self.n_devices)
        check_flag("slurm", self.slurm)
        given = [x is not None for x in (self.coordinator, self.n_processes, self.process_id)]
        if any(given) and (self.slurm or not all(given)):
            raise InputError(
                "Several processes need either slurm, or all of coordinator, n_processes and "
                "process_id."
            )
        if self.slurm and not all(name in os.environ for name in _SLURM):
            raise InputError("This process is not a task of SLURM. Start the command with srun.")
        if any(given):
            check_whole("n_processes", self.n_processes)
            check_whole("process_id", self.process_id, 0)
            if self.rank >= self.size:
                raise InputError(f"process_id counts from 0, so it must be under {self.size}.")
            port = re.fullmatch(r"\S+:([0-9]{1,5})", str(self.coordinator))
            if not (port and 0 < int(port[1]) < 1 << 16):
                raise InputError(f"coordinator must be HOST:PORT, not {self.coordinator!r}.")

    @property
    def size(self) -> int:
        return int(os.environ["SLURM_NTASKS"] if self.slurm else self.n_processes or 1)

    @property
    def rank(self) -> int:
        """Process 0 is the lead, which alone prints and writes."""
        return int(os.environ["SLURM_PROCID"] if self.slurm else self.process_id or 0)

    @property
    def address(self) -> str:
        """The lead's. Under SLURM it is on the first node of a list such as `gpu[03-05,07],big`."""
        if not self.slurm:
            return str(self.coordinator)
        nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ["SLURM_STEP_NODELIST"])
        port = _PORTS[int(os.environ["SLURM_JOB_ID"]) % len(_PORTS)]
        return f"{nodes.split(',')[0]}:{os.environ.get('JAX_COORDINATOR_PORT', port)}"

    def own_gpus(self) -> str:
        """For CUDA_VISIBLE_DEVICES. SLURM shows a task its own GPUs, or all those of its job."""
        first = int(os.environ["SLURM_LOCALID"]) * self.n_devices
        shown = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = [*map(str, range(first + self.n_devices))] if shown is None else shown.split(",")
        if len(gpus) <= self.n_devices:
            return ",".join(gpus)
        task_count = _count_tasks_on_node()
        if shown is not None and task_count * self.n_devices > len(gpus):
            raise InputError(
                f"This node runs at least {task_count} tasks with n_devices={self.n_devices}, but "
                f"CUDA_VISIBLE_DEVICES={shown} has only {len(gpus)} GPUs. Request a GPU for each "
                "device of each task, or run fewer tasks."
            )
        return ",".join(gpus[first:][: self.n_devices])

    def even_batch(self, size: int, given: bool) -> int:
        """Each device takes an equal part of a minibatch."""
        total = self.size * self.n_devices
        if size < total or (given and size % total):
            raise InputError(
                f"A minibatch of {size:,} cells cannot be shared evenly among {total} devices. "
                "Give a batch size that is a multiple of that, and no more than the cells."
            )
        return size - size % total
