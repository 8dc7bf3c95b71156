"""A job's side of the scheduler's protocol for exclusive use of the GPU and the host.

It imports nothing of scfast, so that a baseline's interpreter can use it. Outside a job of
`scfast bench gpu`, both functions return at once.
"""

import os
from pathlib import Path

JOB_DIRECTORY_VARIABLE = "SCFAST_BENCH_JOB_DIRECTORY"
ACQUIRE_REQUEST = "acquire"
RELEASE_REQUEST = "release"
REPLY_FIFO = "reply"


def _send_request(request: str) -> None:
    """Create the file named `request`, and block until the scheduler writes a byte to the FIFO."""
    if not (directory := os.environ.get(JOB_DIRECTORY_VARIABLE)):
        return
    with Path(directory, REPLY_FIFO).open("rb", buffering=0) as fifo:
        Path(directory, request).touch()
        if not fifo.read(1):
            raise SystemExit("The scheduler exited before it replied.")


def acquire_machine() -> None:
    """Block until no other job is running. That holds until `release_machine` or process exit."""
    _send_request(ACQUIRE_REQUEST)


def release_machine() -> None:
    """Block until every pending timed section has ended and jobs run concurrently again."""
    _send_request(RELEASE_REQUEST)
