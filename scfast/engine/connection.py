"""Connect this process to the others through `jax.distributed`, and part from them."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax

from scfast.engine.spread import Spread
from scfast.errors import InputError, Terminated, TrainingError

_SILENT_SECONDS = 60  # after which a process counts as dead


def _addresses(spread: Spread, device: str) -> dict[str, Any]:
    own: dict[str, Any] = {}
    if spread.slurm:  # so that CuPy too sees only this task's GPUs
        os.environ["CUDA_VISIBLE_DEVICES"] = "" if device == "cpu" else spread.own_gpus()
        own = {"local_device_ids": range(spread.n_devices)}
    # JAX would listen on every interface, and it asks for no password.
    bound = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", spread.address)
    return own | {
        "cluster_detection_method": "deactivate",
        "coordinator_address": spread.address,
        "coordinator_bind_address": bound,
        "num_processes": spread.size,
        "process_id": spread.rank,
    }


def _abandon(status: int) -> None:
    """JAX's own exit would wait for the others, which are waiting for this process."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@contextmanager
def connected(spread: Spread, device: str) -> Iterator[None]:
    """A connection that the caller made is used, and left open."""
    with suppress(RuntimeError):  # JAX has started already, with the devices that it has
        jax.config.update("jax_num_cpu_devices", spread.n_devices)
    if spread.size == 1 or jax.distributed.is_initialized():
        yield
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(
            heartbeat_timeout_seconds=_SILENT_SECONDS, **_addresses(spread, device)
        )
    except RuntimeError as error:
        raise TrainingError(
            f"Process {spread.rank} could not join the others: {error} A process can join once, "
            "before it has used JAX; to train again, call jax.distributed.initialize yourself."
        ) from error
    try:
        yield
    except BaseException as error:
        status = error.code if isinstance(error, Terminated) else 1 + isinstance(error, InputError)
        atexit.register(_abandon, int(status or 1))
        raise
    jax.distributed.shutdown()  # now, so that the others need not wait for the lead's clusters
