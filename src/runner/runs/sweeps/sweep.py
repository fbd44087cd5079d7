"""Running a sweep's points, which one of Hydra's sweeper plug-ins may choose."""

import functools
import logging
import sys
import time
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import OmegaConf

from runner.config.jobs import Composed
from runner.config.launch import Single
from runner.config.reading import trees
from runner.config.reading.yaml_files import config_text
from runner.config.sweeps import Sweep, about_point, load_point, refuse_shared_folders
from runner.display import terminal
from runner.errors import EXIT_FAILED, EXIT_OK, Failed, Refused, one_line, suggest
from runner.formats.files import write_text
from runner.formats.run_record import CONFIG_FILE, RECORD_FILE, read_record
from runner.formats.typed import escape_interpolation
from runner.report.sweep import numbers_of, write_summary_table
from runner.runs import execute
from runner.runs.child import JobOutcome, deferred_interrupts, interruption
from runner.runs.directory import Run, refuse_if_taken
from runner.runs.sweeps.launchers import has_own_processes, run_elsewhere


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
