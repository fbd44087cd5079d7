"""Running a sweep's points: here, through a launcher such as Slurm's, or as a sweeper plug-in chooses them."""

import functools
import logging
import os
import shutil
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import OmegaConf

from runner.config.jobs import Composed
from runner.config.launch import Single
from runner.config.reading import trees
from runner.config.reading.overrides import quoted
from runner.config.reading.yaml_files import config_text
from runner.config.sweeps import Sweep, about_point, load_point, refuse_shared_folders
from runner.display import terminal
from runner.errors import EXIT_FAILED, EXIT_OK, Failed, Refused, one_line, suggest
from runner.formats.files import shipped, write_text
from runner.formats.run_record import CONFIG_FILE, RECORD_FILE, read_record
from runner.formats.typed import escape_interpolation
from runner.process.descendants import MARK_VARIABLE, any_marked, end_processes, resource_trackers
from runner.report.sweep import numbers_of, write_summary_table
from runner.runs import execute
from runner.runs.child import JobOutcome, deferred_interrupts, interruption
from runner.runs.directory import Run, refuse_if_taken

_POLL_S = 0.2
# Slurm's controller serves everyone, so the wait between two questions grows, up to this.
_LONGEST_PAUSE_S = 30.0
_GRACE_S = 15.0
_Task = Callable[[Any], None]


def run_points(sweep: Sweep, indices: Sequence[int], run: Run) -> str | None:
    """Returns what went wrong with the launcher, if anything."""
    if not sweep.launcher:
        for index in indices:
            if interruption():
                break
            point = sweep.points[index]
            place = "" if sweep.search else f", {index + 1} of {len(sweep.points)}"
            run.say(about_point(index, point.values) + place, "bold")
            _run_point(point.work, sweep.directory / point.subdir, index, run)
        return None
    size = sweep.batch_size or len(indices) or 1
    for start in range(0, len(indices), size):
        folders = {index: sweep.directory / sweep.points[index].subdir for index in indices[start : start + size]}
        nodes = {index: sweep.points[index].work.setup.hydra for index in folders if sweep.setup.callbacks}
        task = functools.partial(_launched_point, folders, nodes, not has_own_processes(sweep.launcher))
        if not interruption() and (trouble := run_elsewhere(sweep.launcher, run, folders, task)):
            return trouble
    return None


def _run_point(work: Single, directory: Path, index: int, parent: Run | None, shares_process: bool = False) -> None:
    # A point that a launcher started can outlive its sweep, and may still be at work.
    while (directory / RECORD_FILE).exists() and read_record(directory).status == "running" and not interruption():
        time.sleep(1)
    if interruption() or (isinstance(work, Composed) and execute.is_still_valid(work, directory, parent)):
        return
    run = execute.open_run(work, directory, parent)
    if shares_process:
        # This process has other work too, so `stop` must end only this run's child.
        run.record.process["shared"] = True
        run.save()
    record = execute.finish_single(work, run, hooks=("job",))
    if record.error and not interruption():
        terminal.error(f"point {index}: {record.error}")


def _launched_point(
    folders: dict[int, Path], nodes: dict[int, dict[str, Any]], shares_process: bool, config: Any
) -> None:
    """What a launcher calls, perhaps on another machine. The outcome travels back in the point's record."""
    directory = folders[config.point]
    with deferred_interrupts():
        _run_point(load_point(directory, nodes.get(config.point)), directory, config.point, None, shares_process)


def run_sweep(sweep: Sweep, run: Run) -> JobOutcome:
    try:
        trouble = run_points(sweep, range(len(sweep.points)), run)
        if sweep.search and not trouble and not interruption():
            trouble = _run_sweeper(sweep, run)
    finally:
        statuses = write_summary_table(run.directory)
    bad = [index for index, status in enumerate(statuses) if status != "ok"]
    failure = f"{len(bad)} of {len(statuses)} points did not end well: {', '.join(map(str, bad[:20]))}" if bad else None
    error = "; ".join(filter(None, [failure, trouble]))
    return interruption() or (JobOutcome(EXIT_FAILED, error) if error else JobOutcome(EXIT_OK))


class _Stop(Exception):
    """Ends the sweeper from inside its launcher."""


def _run_sweeper(sweep: Sweep, run: Run) -> str | None:
    """Adds to `sweep.points`. Returns what went wrong with the sweeper, if anything."""
    assert sweep.search
    hydra = {"sweeper": sweep.search.sweeper, "sweep": {"dir": str(sweep.directory)}}
    config = OmegaConf.create({"hydra": trees.map_text(hydra, lambda _, text: escape_interpolation(text))})
    launcher: Any = _Launcher(sweep, run, config)
    handler = logging.Handler()
    handler.addFilter(functools.partial(run.log_entry, "sweeper"))
    logging.getLogger("hydra_plugins").addHandler(handler)
    try:
        # Hydra takes a launcher only from the package `hydra_plugins`, which every Hydra application imports.
        with mock.patch.object(Plugins, "instantiate_launcher", return_value=launcher), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            context = HydraContext(launcher, Callbacks())
            sweeper = Plugins.instance().instantiate_sweeper(hydra_context=context, task_function=print, config=config)
        # At its last point, Optuna's grid sampler calls `stop`, which raises outside Optuna's own loop.
        with mock.patch("optuna.study.Study.stop") if "optuna" in sys.modules else nullcontext():
            sweeper.sweep(sweep.search.arguments)
    except _Stop as stop:
        return str(stop) or None
    except (Refused, OSError):
        raise
    except Exception as error:  # noqa: BLE001 - plug-ins raise types of their own
        return f"the sweeper stopped: {error if isinstance(error, Failed) else one_line(error)}"
    finally:
        logging.getLogger("hydra_plugins").removeHandler(handler)
    return None


class _Launcher:
    def __init__(self, sweep: Sweep, run: Run, config: Any) -> None:
        self._sweep, self._run, self._config = sweep, run, config
        # On `resume`, the sweeper asks for these again, and gets their results without a new run.
        self._not_asked_for = list(range(len(sweep.points)))

    def load_sweep_config(self, *_: object, **__: object) -> Any:
        """Some sweepers check a batch through this. We check each point when it is launched."""
        return self._config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        first_new = len(self._sweep.points)
        points = [self._index_of(words) for words in job_overrides]
        trouble = run_points(self._sweep, range(first_new, len(self._sweep.points)), self._run)
        if trouble or interruption():
            raise _Stop(trouble or "")
        returned = []
        for point, words in zip(points, job_overrides, strict=True):
            value = point if isinstance(point, Failed) else self._objective_of(point)
            status = JobStatus.FAILED if isinstance(value, Failed) else JobStatus.COMPLETED
            returned.append(JobReturn(overrides=list(words), status=status, _return_value=value))
        return returned

    def _index_of(self, words: Sequence[str]) -> int | Failed:
        sweep = self._sweep
        try:
            point = sweep.point_for(words)
        except Refused as refusal:
            # The search space may have corners that no job accepts. The sweeper then tries elsewhere.
            self._run.warn(f"not run: {str(refusal).removeprefix(f'point {len(sweep.points)} ')}")
            return Failed(str(refusal))
        known = [index for index in self._not_asked_for if sweep.points[index].values == point.values]
        if known:
            self._not_asked_for.remove(known[0])
            return known[0]
        # A sweeper may ask for the same values twice, and a subdir made of them can hold only one run.
        for index, other in enumerate(sweep.points):
            if (other.values, other.subdir) == (point.values, point.subdir):
                return index
        directory = sweep.directory / point.subdir
        refuse_shared_folders([*sweep.points, point])
        refuse_if_taken(directory, execute.planned_paths(point.work, directory))
        sweep.points.append(point)
        execute.store(point.work, directory)
        write_text(sweep.directory / CONFIG_FILE, config_text(sweep.stored()))
        return len(sweep.points) - 1

    def _objective_of(self, index: int) -> Any:
        """The point's number, a list of several, or the error to give the sweeper in their place."""
        assert self._sweep.search
        point, objective = self._sweep.points[index], self._sweep.search.objective
        directory = self._sweep.directory / point.subdir
        if not (directory / RECORD_FILE).exists() or read_record(directory).status != "ok":
            return Failed(f"{about_point(index, point.values)} did not end well")
        numbers = numbers_of(directory)
        for name in objective:
            if name not in numbers:
                raise Refused(f"objective: the result of point {index} has no number '{name}'{suggest(name, numbers)}")
        values = [numbers[name] for name in objective]
        if None in values:
            return Failed(f"{about_point(index, point.values)} has no {objective[values.index(None)]}")
        return values if len(values) > 1 else values[0]


def uses_slurm(launcher: dict[str, Any]) -> bool:
    return str(launcher["_target_"]).endswith(".SlurmLauncher")


def has_own_processes(launcher: dict[str, Any]) -> bool:
    """submitit starts a process for each point. Other launchers, such as joblib's, use a worker for several."""
    return "submitit_folder" in launcher


def check_launcher(launcher: dict[str, Any]) -> None:
    if uses_slurm(launcher) and not shutil.which("sbatch"):
        raise Refused("the launcher needs Slurm, and sbatch is not on PATH")


def run_elsewhere(launcher: dict[str, Any], run: Run, folders: dict[int, Path], task: _Task) -> str | None:
    """Waits until no point is queued or running. Returns the launcher's error, if that explains a missing result."""
    check_launcher(launcher)
    mark = run.record.process["mark"]
    folder = run.directory / ".submitit" / f"{mark}-{min(folders)}"
    own_processes = has_own_processes(launcher)
    if own_processes:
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
        elif own_processes:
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
        end_processes(mark, None, _GRACE_S, lambda: not own_processes and watcher.is_idle(), resource_trackers)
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


def launch_points(settings: dict[str, Any], directory: Path, indices: Iterable[int], task: _Task) -> None:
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
