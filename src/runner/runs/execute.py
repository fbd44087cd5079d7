"""Doing work in a directory: a job, a recipe's steps in order, or a sweep's points. What still stands is skipped."""

import functools
import os
import time
from pathlib import Path
from typing import Any

from runner.config.jobs import Composed, config_text
from runner.config.recipes import Recipe, about_step
from runner.config.work import Sweep, Work, about_point, load_work, name_of, stored_work
from runner.display import terminal
from runner.errors import EXIT_FAILED, EXIT_OK, Refused
from runner.formats.files import write_json, write_text
from runner.formats.run_record import (
    CONFIG_FILE,
    RECORD_FILE,
    RESULT_FILE,
    RESULT_FORMAT,
    Record,
    read_record,
    read_result,
)
from runner.report.sweep import write_summary_table
from runner.runs import interrupts, provenance
from runner.runs.changes import DeviceQuery, Replay, why_not_reusable
from runner.runs.child import Outcome, interruption
from runner.runs.cluster import run_elsewhere
from runner.runs.job import check_job, job_environment, job_provenance, work_on_job
from runner.runs.recording import Run


def check_work(work: Work) -> list[str]:
    """Refuse what can be refused before anything starts, and return the whole plan."""
    if isinstance(work, Composed):
        return check_job(work.job)
    lines = []
    if isinstance(work, Sweep):
        for index, point in enumerate(work.points):
            try:
                lines += [about_point(index, point.values), *(f"  {line}" for line in check_work(point.work))]
            except Refused as refusal:
                raise Refused(f"{about_point(index, point.values)}: {refusal}") from refusal
        return lines
    for index, step in enumerate(work.steps):
        with about_step(step.name):
            earlier = [before.job for before in work.steps[:index]]
            plan = check_job(step.job, earlier) if step.job else ["its plan follows from an earlier step's result"]
        lines += [f"step {step.name} ({step.stored['stage']})", *(f"  {line}" for line in plan)]
    return lines


def store_work(work: Work, directory: Path) -> None:
    for index, point in enumerate(work.points if isinstance(work, Sweep) else ()):
        (directory / str(index)).mkdir(exist_ok=True)
        store_work(point.work, directory / str(index))
    write_text(directory / CONFIG_FILE, config_text(stored_work(work)))


def open_run(work: Work, directory: Path, parent: Run | None = None) -> Run:
    if isinstance(work, Composed):
        record = Record("job", work.job.name, stage=work.job.stage, provenance=job_provenance(work))
    else:
        kind, files = ("recipe", [work.path]) if isinstance(work, Recipe) else ("sweep", [])
        record = Record(kind, name_of(work), provenance=provenance.collect(os.environ, {}, files))
    if (directory / RECORD_FILE).exists():
        earlier = read_record(directory)
        record.provenance["resumed_by"] = record.provenance["command"]
        record.provenance["command"] = earlier.provenance.get("command")
    return Run(directory, record, parent)


def finish_run(work: Work, run: Run, replay: Replay | None = None) -> Record:
    if isinstance(work, Composed):
        replay = replay or (Replay.of_config(work.files[0], run.directory) if work.files else None)
        return run.finish(functools.partial(work_on_job, work.job, replay=replay))
    return run.finish(
        functools.partial(_run_steps, work) if isinstance(work, Recipe) else functools.partial(_run_points, work)
    )


def reason_to_redo(composed: Composed, directory: Path) -> str | None:
    device: Any = getattr(composed.job, "device", None)
    query = device and DeviceQuery(device.backend, device.index, tuple(sorted(job_environment(composed.job).items())))
    return why_not_reusable(directory, read_record(directory), job_provenance(composed), query)


def _run_steps(recipe: Recipe, run: Run) -> Outcome:
    results: dict[str, Any] = {}
    replayed = Replay.of_config(recipe.path, run.directory)
    all_skipped = True
    for number, step in enumerate(recipe.steps, start=1):
        if stopped := interruption():
            return stopped
        run.say(f"step {number} of {len(recipe.steps)}: {step.name}", "bold")
        composed, directory = recipe.compose(step, results), run.directory / step.name
        # A step may use what the one before it left on disk, so none is skipped after one that ran.
        all_skipped = all_skipped and _still_stands(composed, directory, run)
        if not all_skipped:
            directory.mkdir(exist_ok=True)
            store_work(composed, directory)
            replay = Replay.of(replayed.directory / step.name) if replayed else None
            record = finish_run(composed, open_run(composed, directory, run), replay)
            if record.exit_code:
                return Outcome(record.exit_code, f"step '{step.name}': {record.error}")
        results[step.name] = read_result(directory)
        write_json(run.directory / RESULT_FILE, {"format": RESULT_FORMAT, "steps": results})
    return Outcome(EXIT_OK)


def _run_points(sweep: Sweep, run: Run) -> Outcome:
    if sweep.launcher:
        trouble = run_elsewhere(
            sweep.launcher, run, len(sweep.points), functools.partial(_launched_point, run.directory)
        )
    else:
        trouble = None
        for index, point in enumerate(sweep.points):
            if interrupts.received():
                break
            run.say(f"{about_point(index, point.values)}, {index + 1} of {len(sweep.points)}", "bold")
            _run_point(point.work, run.directory / str(index), run)
    statuses = write_summary_table(run.directory)
    bad = [index for index, status in enumerate(statuses) if status != "ok"]
    failure = f"{len(bad)} of {len(statuses)} points did not end well: {', '.join(map(str, bad[:20]))}" if bad else None
    error = "; ".join(filter(None, [failure, trouble]))
    return interruption() or (Outcome(EXIT_FAILED, error) if error else Outcome(EXIT_OK))


def _run_point(work: Work, directory: Path, parent: Run | None) -> None:
    # A point that a launcher started can outlive its sweep, and may still be at work.
    while (
        (directory / RECORD_FILE).exists() and read_record(directory).status == "running" and not interrupts.received()
    ):
        time.sleep(1)
    if interrupts.received() or (isinstance(work, Composed) and _still_stands(work, directory, parent)):
        return
    record = finish_run(work, open_run(work, directory, parent))
    if record.error and not interrupts.received():
        terminal.error(f"point {directory.name}: {record.error}")


def _launched_point(sweep_dir: Path, config: Any) -> None:
    """What a launcher calls, perhaps on another machine. The outcome travels back in the point's record."""
    directory = sweep_dir / str(config.point)
    with interrupts.deferred():
        _run_point(load_work(directory), directory, None)


def _still_stands(composed: Composed, directory: Path, parent: Run | None) -> bool:
    if not (directory / RECORD_FILE).exists():
        return False
    reason = reason_to_redo(composed, directory)
    (parent.say if parent else terminal.line)(
        f"running it again: {reason}" if reason else "finished before, and skipped"
    )
    return reason is None
