"""Checking, storing and running some of a sweep's points."""

import functools
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from runner.config.jobs import Composed
from runner.config.reading.job_files import config_text
from runner.config.sweeps import Point, Sweep, about_point, load_point
from runner.config.work import Single
from runner.display import terminal
from runner.errors import Refused
from runner.formats.files import write_text
from runner.formats.run_record import COMMON_FILES, CONFIG_FILE, RECORD_FILE, SUMMARY_FILE, read_record
from runner.runs import execute, interrupts
from runner.runs.recording import Run
from runner.runs.sweeps.launchers import has_own_processes, run_elsewhere

# Optuna's sweeper writes this.
_SWEEPERS_FILE = "optimization_results.yaml"


def check_points(sweep: Sweep) -> list[str]:
    lines = ["the sweeper chooses the points, such as this one"] if sweep.search else []
    for index, point in enumerate([sweep.search.example] if sweep.search else sweep.points):
        try:
            lines += [about_point(index, point.values), *(f"  {line}" for line in execute.check_single(point.work))]
        except Refused as refusal:
            raise Refused(f"{about_point(index, point.values)}: {refusal}") from refusal
    return lines


def planned_paths(sweep: Sweep) -> Iterator[Path]:
    names = (*COMMON_FILES, SUMMARY_FILE, *([_SWEEPERS_FILE] if sweep.search else []))
    yield from (sweep.directory / name for name in names)
    for point in sweep.points:
        if Path(point.subdir).parts[0] in names:
            raise Refused(f"hydra.sweep.subdir cannot be '{point.subdir}': the sweep has a file of that name")
        yield from execute.planned_paths(point.work, sweep.directory / point.subdir)


def store_points(sweep: Sweep, new: Sequence[Point]) -> None:
    """The sweep's own file comes last, so that each point that it lists has its settings."""
    for point in new:
        execute.store_single(point.work, sweep.directory / point.subdir)
    write_text(sweep.directory / CONFIG_FILE, config_text(sweep.stored()))


def run_points(sweep: Sweep, indices: Sequence[int], run: Run) -> str | None:
    """Returns what went wrong with the launcher, if anything."""
    if not sweep.launcher:
        for index in indices:
            if interrupts.received():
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
        if not interrupts.received() and (trouble := run_elsewhere(sweep.launcher, run, folders, task)):
            return trouble
    return None


def _run_point(work: Single, directory: Path, index: int, parent: Run | None, shares_process: bool = False) -> None:
    # A point that a launcher started can outlive its sweep, and may still be at work.
    while (
        (directory / RECORD_FILE).exists() and read_record(directory).status == "running" and not interrupts.received()
    ):
        time.sleep(1)
    if interrupts.received() or (isinstance(work, Composed) and execute.is_still_valid(work, directory, parent)):
        return
    run = execute.open_single(work, directory, parent)
    if shares_process:
        run.share_process()
    record = execute.finish_single(work, run, hooks=("job",))
    if record.error and not interrupts.received():
        terminal.error(f"point {index}: {record.error}")


def _launched_point(
    folders: dict[int, Path], nodes: dict[int, dict[str, Any]], shares_process: bool, config: Any
) -> None:
    """What a launcher calls, perhaps on another machine. The outcome travels back in the point's record."""
    directory = folders[config.point]
    with interrupts.deferred():
        _run_point(load_point(directory, nodes.get(config.point)), directory, config.point, None, shares_process)
