"""The process of one job: `python -m scfast_bench.gpu.worker JOB_DIRECTORY`."""

import faulthandler
import json
import os
import pickle
import signal
import sys
from pathlib import Path
from typing import Any

FUNCTION_FILE = "function.pickle"
RESULTS_FILE = "results.json"


def run_job(directory: Path) -> None:
    """Save the merged results after each one that the job yields, so a failure loses none."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the scheduler requests a traceback at a timeout
    function = pickle.loads((directory / FUNCTION_FILE).read_bytes())
    results: dict[str, Any] = {}
    for update in function():
        results |= update
        partial_path = directory / f"{RESULTS_FILE}.partial"
        partial_path.write_text(json.dumps(results))
        partial_path.replace(directory / RESULTS_FILE)


if __name__ == "__main__":
    run_job(Path(sys.argv[1]))
    os._exit(0)  # a framework takes seconds to shut down, and every other job would wait
