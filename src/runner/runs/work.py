"""Checking, starting and finishing any work: a job, a recipe or a sweep."""

import functools
import os
from pathlib import Path
from typing import BinaryIO

from runner.config.request import Work
from runner.config.sweeps import Sweep
from runner.formats.run_record import Record
from runner.runs import execute, hydra_setup, provenance
from runner.runs.directory import claim_directory, refuse_if_taken
from runner.runs.recording import Run
from runner.runs.sweeps.sweep import check_points, planned_paths, run_sweep, store_points


def check_work(work: Work, directory: Path | None = None) -> list[str]:
    """Refuse what can be refused before anything starts, and return the whole plan."""
    plan = check_points(work) if isinstance(work, Sweep) else execute.check_single(work)
    if directory:
        refuse_if_taken(directory, _planned_paths(work, directory))
    return plan


def start_run(work: Work, directory: Path) -> Run:
    """Nothing is written before the directory is ours."""
    lock = claim_directory(directory, _planned_paths(work, directory))
    if isinstance(work, Sweep):
        store_points(work, work.points)
    else:
        execute.store_single(work, directory)
    return open_run(work, directory, lock)


def open_run(work: Work, directory: Path, lock: BinaryIO | None = None) -> Run:
    if isinstance(work, Sweep):
        return Run(directory, Record("sweep", work.name, provenance=provenance.collect(os.environ, {}, [])), None, lock)
    return execute.open_single(work, directory, lock=lock)


def finish_run(work: Work, run: Run) -> Record:
    if not isinstance(work, Sweep):
        return execute.finish_single(work, run, hooks=("run", "job"))
    sweep = functools.partial(run_sweep, work)
    if not work.setup.callbacks:
        return run.finish(sweep)
    return run.finish(functools.partial(hydra_setup.with_callbacks, sweep, work.setup, work.settings, ("multirun",)))


def _planned_paths(work: Work, directory: Path) -> list[Path]:
    return list(planned_paths(work) if isinstance(work, Sweep) else execute.planned_paths(work, directory))
