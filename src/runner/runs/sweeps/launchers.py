"""Handing a sweep's points to a Hydra launcher, such as Slurm's, and waiting for them.

Hydra's launcher gives up at the first point that was killed, and without Slurm's accounting it waits for that point for
ever. So it runs in a thread, and the points' own records and Slurm's queue say when the sweep is over.
"""

import functools
import logging
import os
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext

from runner.config.reading import trees
from runner.config.reading.overrides import quoted
from runner.errors import Refused, one_line
from runner.formats.files import shipped
from runner.formats.run_record import RECORD_FILE, read_record
from runner.formats.typed import escape_interpolation
from runner.process.descendants import MARK_VARIABLE, any_marked, end_processes, resource_trackers
from runner.runs.child import interruption
from runner.runs.directory import Run

_POLL_S = 0.2
# Slurm's controller serves everyone, so the wait between two questions grows, up to this.
_LONGEST_PAUSE_S = 30.0
_GRACE_S = 15.0


def uses_slurm(launcher: dict[str, Any]) -> bool:
    return str(launcher["_target_"]).endswith(".SlurmLauncher")


def has_own_processes(launcher: dict[str, Any]) -> bool:
    """submitit starts a process for each point. Other launchers, such as joblib's, use a worker for several."""
    return "submitit_folder" in launcher


def check_launcher(launcher: dict[str, Any]) -> None:
    if uses_slurm(launcher) and not shutil.which("sbatch"):
        raise Refused("the launcher needs Slurm, and sbatch is not on PATH")


def run_elsewhere(
    launcher: dict[str, Any], run: Run, folders: dict[int, Path], task: Callable[[Any], None]
) -> str | None:
    """Waits until no point is queued or running. Returns the launcher's error, if that explains a missing result."""
    check_launcher(launcher)
    mark = run.record.process["mark"]
    folder = run.directory / ".submitit" / f"{mark}-{min(folders)}"
    if has_own_processes(launcher):
        launcher = {**launcher, "submitit_folder": str(folder / "%j")}
    os.environ[MARK_VARIABLE] = run.marks
    # Its warnings about a missing sacct would repeat for as long as the sweep lasts.
    logging.getLogger("submitit").filters[:] = [functools.partial(run.log_entry, "submitit")]
    errors: list[str] = []

    def launch() -> None:
        try:
            launch_points(launcher, run.directory, folders, task)
        except Exception as error:  # noqa: BLE001 - reported by the caller, once every point has ended
            errors.append(one_line(error))

    thread = threading.Thread(target=launch, daemon=True)
    thread.start()
    watcher = _Watcher(run, folders)
    queue = _Queue(run, folder) if uses_slurm(launcher) else None
    while not interruption():
        if queue and queue.job_ids():
            busy = (thread.is_alive() or bool(errors)) and queue.is_busy()
        elif has_own_processes(launcher):
            busy = thread.is_alive() or (bool(errors) and any_marked(mark))
        else:
            busy = thread.is_alive() or not watcher.is_idle()
        watcher.report()
        if not busy:
            break
        time.sleep(_POLL_S)
    if interruption():
        if queue:
            queue.cancel()
        # A worker that has other points goes on living after its point has ended.
        end_processes(
            mark, None, _GRACE_S, lambda: not has_own_processes(launcher) and watcher.is_idle(), resource_trackers
        )
    watcher.report()
    unstarted = len(watcher.statuses) < len(folders) and not interruption()
    return f"not every point started: {errors[0] if errors else f'see the logs in {folder}'}" if unstarted else None


def cancel_jobs(job_ids: list[str]) -> None:
    cancelled = subprocess.run(["scancel", *job_ids], capture_output=True, text=True)
    if cancelled.returncode:
        raise Refused(f"scancel {' '.join(job_ids)} failed: {cancelled.stderr.strip()}")


def queued(job_ids: list[str]) -> list[str] | None:
    """Those of the jobs that wait or run, or None if Slurm does not answer."""
    command = ["squeue", "--noheader", "--all", "--format=%F", f"--user={os.getuid()}"]
    listing = subprocess.run(command, capture_output=True, text=True)
    return None if listing.returncode else [job for job in job_ids if job in listing.stdout.split()]


class _Queue:
    def __init__(self, run: Run, folder: Path) -> None:
        self._run, self._folder = run, folder
        self._ids: list[str] = []
        self._pause_s, self._asked = 0.5, time.monotonic()

    def job_ids(self) -> list[str]:
        if not self._ids and (found := next(self._folder.glob("*/*_submitted.pkl"), None)):
            # All points are one job, or one array.
            self._ids = self._run.record.process["slurm_jobs"] = [found.name.partition("_")[0]]
            self._run.save()
            self._run.say(f"submitted as Slurm job {self._ids[0]}")
        return self._ids

    def is_busy(self) -> bool:
        if time.monotonic() - self._asked < self._pause_s:
            return True
        self._pause_s = min(self._pause_s * 1.1, _LONGEST_PAUSE_S)
        self._asked = time.monotonic()
        return queued(self._ids) != []

    def cancel(self) -> None:
        deadline = time.monotonic() + _GRACE_S
        # The signal may have come while sbatch was at work.
        while not self.job_ids() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        if self._ids:
            cancel_jobs(self._ids)
        while self._ids and queued(self._ids) and time.monotonic() < deadline:
            time.sleep(_POLL_S)


class _Watcher:
    def __init__(self, run: Run, folders: dict[int, Path]) -> None:
        self._run, self._folders = run, folders
        self.statuses: dict[int, tuple[str, str]] = {}
        self._changed: dict[int, int] = {}

    def is_idle(self) -> bool:
        self.report()
        return all(status != "running" for status, _ in self.statuses.values())

    def report(self) -> None:
        for index, folder in self._folders.items():
            path = folder / RECORD_FILE
            changed = path.stat().st_mtime_ns if path.exists() else None
            if changed and (changed != self._changed.get(index) or self.statuses[index][0] == "running"):
                self._changed[index] = changed
                record = read_record(path.parent)
                if self.statuses.get(index) != (record.status, record.started_at):
                    self.statuses[index] = (record.status, record.started_at)
                    self._run.say(f"point {index}: {record.status}" + (f": {record.error}" if record.error else ""))


def launch_points(
    settings: dict[str, Any], directory: Path, indices: Iterable[int], task: Callable[[Any], None]
) -> None:
    """Have the launcher call `task` for each point, with a config whose `point` is the point's number.

    The points are composed and stored already, so all that travels is that number.
    """
    words = [f"hydra.sweep.dir={quoted(escape_interpolation(str(directory)))}", "hydra.sweep.subdir=."]
    words += ["hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none"]
    with hydra.initialize_config_dir(str(shipped("conf")), job_name="accel-runner", version_base="1.3"):
        config = hydra.compose("config", words, return_hydra_config=True)
        config.hydra.launcher = trees.map_text(settings, lambda _, text: escape_interpolation(text))
        context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
    for returned in launcher.launch([[f"+point={index}"] for index in indices], initial_job_idx=0):
        # Reading the value raises what the task raised.
        _ = returned.return_value
