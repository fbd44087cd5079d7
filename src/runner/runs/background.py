"""`background=true`: leaving the terminal once the config is checked and the run is recorded."""

import os
from pathlib import Path

from runner.runs.recording import Run


def detach(run: Run) -> int | None:
    """Returns the detached process's PID in the caller, and None in that process, which is to do the work."""
    adopted, tell = os.pipe()
    if pid := os.fork():
        os.close(tell)
        # Wait for the record to name the new process, so that `stop` right after this finds it.
        os.read(adopted, 1)
        return pid
    os.setsid()
    with Path(os.devnull).open("r+b") as nothing:
        for descriptor in range(3):
            os.dup2(nothing.fileno(), descriptor)
    run.adopt()
    os.close(tell)
    os.close(adopted)
    return None
