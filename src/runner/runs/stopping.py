"""`stop`: ending a run from outside."""

import platform
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from runner.errors import Failed, Refused
from runner.formats.run_record import read_record
from runner.process.descendants import end_processes
from runner.runs.recording import process_identity
from runner.runs.sweeps.launchers import cancel_jobs, queued

# Enough for the runner to end its children, cancel its Slurm jobs and write its report.
_PATIENCE_S = 45.0


def stop_run(directory: Path) -> None:
    record = read_record(directory)
    process, host = record.process, record.provenance.get("host")
    if record.status == "running":
        runner = _same_process(process)
        if runner is None:
            place = f"on {host}" if host != platform.node() else "under a process that cannot be seen from here"
            raise Refused(f"{directory} is running {place}; stop it there")
        if process.get("shared"):
            # Its process runs the whole recipe or sweep, so only this part's child is ended.
            end_processes(process["mark"], None, grace_s=3.0)
        else:
            _signal(runner, signal.SIGTERM)
        if not _wait_for_end(directory) and not process.get("shared"):
            _signal(runner, signal.SIGKILL)
    # What a killed runner may have left behind.
    if process.get("slurm_jobs") and record.exit_code is None and (waiting := queued(process["slurm_jobs"])):
        cancel_jobs(waiting)
    if "mark" in process:
        end_processes(process["mark"], None, grace_s=3.0)
    if record.status == "running" and not _wait_for_end(directory):
        raise Failed(f"{directory} is still running")


def _same_process(recorded: dict[str, Any]) -> psutil.Process | None:
    """The recorded process, unless its PID now belongs to another."""
    with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        process = psutil.Process(recorded["pid"])
        if process_identity(process.pid).items() <= recorded.items():
            return process
    return None


def _signal(process: psutil.Process, number: int) -> None:
    try:
        process.send_signal(number)
    except psutil.AccessDenied as error:
        raise Refused(f"process {process.pid} belongs to another user") from error
    except psutil.NoSuchProcess:
        # It has ended by itself, which is what was wanted.
        return


def _wait_for_end(directory: Path) -> bool:
    deadline = time.monotonic() + _PATIENCE_S
    while read_record(directory).status == "running":
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
