"""Doing a job, or a recipe's steps in order, in a directory. What is still valid is skipped.

A step that is the same at several points of a sweep runs at the first. The others get a link to it.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from runner.config.jobs import Composed
from runner.config.launch import Single
from runner.config.reading.yaml_files import config_text
from runner.config.recipes import Recipe
from runner.config.request import Work
from runner.config.sweeps import Sweep, about_point
from runner.display import terminal
from runner.errors import EXIT_OK, Refused, refusing
from runner.file_protection.journal import KEPT_FOLDER
from runner.file_protection.put_back import first_doubts
from runner.formats import run_record
from runner.formats.files import hash_blocks, only_writer, remove_leftovers, write_json, write_text
from runner.formats.run_record import COMMON_FILES, CONFIG_FILE, RECORD_FILE, RESULT_FILE, Record, read_record
from runner.process.descendants import MARK_VARIABLE, start_dir
from runner.runs import hydra_setup, provenance
from runner.runs.child import JobOutcome, interruption, run_child
from runner.runs.directory import Run, finish_files
from runner.stages.job import DETAIL, NOT_READ_YET, Job

# Optuna's sweeper writes this.
_SWEEPERS_FILE = "optimization_results.yaml"


def check_work(work: Work) -> list[str]:
    """Refuse what can be refused before anything starts, and return the whole plan."""
    if isinstance(work, Sweep):
        lines = ["the sweeper chooses the points, such as this one"] if work.search else []
        for index, point in enumerate(work.known_points):
            with refusing(about_point(index, point.values), Refused):
                lines += [about_point(index, point.values), *(f"  {line}" for line in check_work(point.work))]
        return lines
    if work.setup.callbacks:
        hydra_setup.load_callbacks(work.setup)
    if work.setup.chdir:
        return [f"{NOT_READ_YET}any input, since hydra.job.chdir starts relative paths in the run's directory"]
    with hydra_setup.applied(work.setup, Path.cwd()):
        if isinstance(work, Composed):
            return _check_job(work.job)
        lines = []
        for index, step in enumerate(work.steps):
            with refusing(f"step '{step.name}'", Refused):
                earlier = [before.job for before in work.steps[:index]]
                plan = _check_job(step.job, earlier) if step.job else ["its plan follows from an earlier step's result"]
            lines += [f"step {step.name} ({step.stored['stage']})", *(f"  {line}" for line in plan)]
        return lines


def planned_paths(work: Work, directory: Path) -> Iterator[Path]:
    yield from (directory / name for name in COMMON_FILES)
    if isinstance(work, Composed):
        if (output := work.job.output_file()) in [directory / name for name in COMMON_FILES]:
            raise Refused(f"the output {output} has the name of one of the run's own files; choose another")
        yield from (directory / name for name in work.job.own_files())
    elif isinstance(work, Recipe):
        for step in work.steps:
            written = step.job.own_files() if step.job else step.draft.job_type.run_files
            yield from (directory / step.name / name for name in (*COMMON_FILES, *written))
    else:
        names = [run_record.SUMMARY_FILE, _SWEEPERS_FILE] if work.search else [run_record.SUMMARY_FILE]
        yield from (directory / name for name in names)
        for point in work.points:
            if Path(point.subdir).parts[0] in (*COMMON_FILES, *names):
                raise Refused(f"hydra.sweep.subdir cannot be '{point.subdir}': the sweep has a file of that name")
            yield from planned_paths(point.work, directory / point.subdir)


def store(work: Work, directory: Path) -> None:
    """A sweep's own file comes last, so that each point that it lists has its settings."""
    for point in work.points if isinstance(work, Sweep) else ():
        store(point.work, directory / point.subdir)
    directory.mkdir(parents=True, exist_ok=True)
    write_text(directory / CONFIG_FILE, config_text(work.stored()))


def open_run(work: Work, directory: Path, parent: Run | None = None, lock: BinaryIO | None = None) -> Run:
    with hydra_setup.applied(work.setup, directory):
        if isinstance(work, Composed):
            record = Record("job", work.job.name, stage=work.job.stage, provenance=_job_provenance(work))
        else:
            kind = "recipe" if isinstance(work, Recipe) else "sweep"
            record = Record(kind, work.name, provenance=provenance.collect(os.environ, {}, work.files))
    return Run(directory, record, parent, lock)


def finish_single(work: Single, run: Run, hooks: tuple[str, ...] = (), replayed: Path | None = None) -> Record:
    """`hooks` are the levels at which Hydra's callbacks are told of it. `replayed` is a step's earlier directory."""

    def carry_out(run: Run) -> JobOutcome:
        with hydra_setup.applied(work.setup, run.directory):
            if isinstance(work, Recipe):
                return _run_steps(work, run)
            return _work_on_job(work.job, run, replayed or _replayed_run(work.files, run))

    return hydra_setup.finish_run(run, work, carry_out, hooks)


def _replayed_run(files: list[Path], run: Run) -> Path | None:
    """The directory of another run, if the first of the work's files is that run's config."""
    if not files or files[0].name != CONFIG_FILE or files[0].parent == run.directory:
        return None
    return files[0].parent if files[0].with_name(RECORD_FILE).is_file() else None


def reason_to_redo(composed: Composed, directory: Path) -> str | None:
    with hydra_setup.applied(composed.setup, directory):
        return provenance.why_not_reusable(directory, _job_provenance(composed), composed.job)


def is_still_valid(composed: Composed, directory: Path, parent: Run | None) -> bool:
    if not (directory / RECORD_FILE).exists():
        return False
    reason = reason_to_redo(composed, directory)
    say = parent.say if parent else terminal.line
    say(f"running it again: {reason}" if reason else "finished before, and skipped")
    return reason is None


def _run_steps(recipe: Recipe, run: Run) -> JobOutcome:
    results: dict[str, Any] = {}
    replayed = _replayed_run(recipe.files, run)
    all_skipped, so_far = True, []
    for number, step in enumerate(recipe.steps, start=1):
        if stopped := interruption():
            return stopped
        run.say(f"step {number} of {len(recipe.steps)}: {step.name}", "bold")
        composed, directory = recipe.compose(step, results), run.directory / step.name
        so_far.append(composed)
        # A step may use what the one before it left on disk, so none is skipped after one that ran.
        all_skipped = all_skipped and is_still_valid(composed, directory, run)
        if not all_skipped:
            if directory.is_symlink():
                directory.unlink()
            with nullcontext(False) if recipe.setup.chdir else _linked_if_done(so_far, directory) as is_linked:
                if is_linked:
                    run.say(f"it is the same as {directory.readlink()}, and is not run again")
                else:
                    store(composed, directory)
                    earlier = _replayed_run([replayed / step.name / CONFIG_FILE], run) if replayed else None
                    record = finish_single(composed, open_run(composed, directory, run), replayed=earlier)
                    if record.exit_code:
                        return JobOutcome(record.exit_code, f"step '{step.name}': {record.error}")
        results[step.name] = run_record.read_result(directory)
        write_json(run.directory / RESULT_FILE, {"format": run_record.RESULT_FORMAT, "steps": results})
    return JobOutcome(EXIT_OK)


@contextmanager
def _linked_if_done(steps: list[Composed], directory: Path) -> Iterator[bool]:
    """Yields whether `directory` is now such a link. If not, the block runs the step, and other points wait for it.

    `steps` ends with this step. Those before it must be the same too, since it may use what they left on disk.
    """
    above = next((folder for folder in directory.parent.parents if (folder / RECORD_FILE).is_file()), None)
    if above is None or read_record(above).kind != "sweep" or directory.exists():
        yield False
        return
    note = above / ".steps" / hash_blocks(_config_hash(step).encode() for step in steps)[:16]
    with only_writer(note.with_suffix(".lock"), lambda text: None):
        done = above / note.read_text(encoding="utf-8") if note.exists() else None
        if done and (done / RECORD_FILE).is_file() and not reason_to_redo(steps[-1], done):
            directory.symlink_to(os.path.relpath(done, directory.parent))
            yield True
            return
        write_text(note, str(directory.relative_to(above)))
        yield False


def _check_job(job: Job, earlier: Sequence[Job | None] = ()) -> list[str]:
    """Refuse what can be refused without a child, and return the plan.

    An absent input may yet come from one of the `earlier` steps; None stands for one whose settings are still open.
    """
    for setting, path in job.input_files().items():
        if not path.exists() and not any(step is None or step.may_write(path) for step in earlier):
            hint = "; with hydra.job.chdir, start it with ${hydra:runtime.cwd}/" if start_dir() != Path.cwd() else ""
            state = f"is a link to {path.readlink()}, which does not exist" if path.is_symlink() else "does not exist"
            raise Refused(f"{setting}: {path} {state}{hint}")
    return job.describe()


def _config_hash(composed: Composed) -> str:
    return hash_blocks([config_text(composed.stored()).encode(errors="backslashreplace")])


def _job_provenance(composed: Composed) -> dict[str, Any]:
    job = composed.job
    named = {**composed.setup.env_set, **job.environment()}
    return {
        **provenance.collect(provenance.job_environment(job), named, composed.files),
        "seed": job.seed,
        "config_sha256": _config_hash(composed),
        "inputs": provenance.hashes(list(job.input_files().values())),
    }


def _work_on_job(job: Job, run: Run, replayed: Path | None) -> JobOutcome:
    then = read_record(replayed).provenance if replayed else {}
    record, scratch_parents = run.record, list[Path]()
    # The stage's last word about the user's files.
    about_files: dict[str, Any] = {}
    live = terminal.LiveProgress(run.log, run.say)
    with live.shown():
        for line in _check_job(job):
            if line.startswith(DETAIL):
                run.log(line)
            else:
                run.say(line)
        if replayed:
            record.provenance["replay_of"] = str(replayed)
            changes = provenance.changes_at_start(then, record.provenance)
            for change in changes:
                run.warn(change)
            if not changes:
                run.say("inputs, versions and environment are those of the run replayed")

        def on_event(event: dict[str, Any]) -> None:
            if event["kind"] == "say":
                run.say(event["text"])
            elif event["kind"] == "warn":
                run.warn(event["text"])
            elif event["kind"] == "files":
                about_files.update(event)
            elif event["kind"] == "progress":
                live.update(event["label"], event["done"], event["total"], event["left_s"])
            elif event["kind"] == "scratch":
                scratch_parents.append(Path(event["folder"]))
            elif event["kind"] == "produced":
                record.outputs += event["paths"]
            else:
                for name, facts in event["fields"].items():
                    record.provenance.setdefault(name, {}).update(facts)
                    for change in provenance.changes_in(name, then, facts):
                        run.warn(change)
                run.save()

        environment = {**provenance.job_environment(job), MARK_VARIABLE: run.marks}
        is_ok = False
        try:
            outcome = run_child(job, run.directory, environment, record.process["mark"], on_event, run.log_output)
            is_ok = not outcome.exit_code
        finally:
            # A stage that ends in good order has put the files back itself, and its summary has the doubts.
            doubts = list(dict.fromkeys([*about_files.get("doubts", ()), *finish_files(run.directory)]))
            for doubt in () if is_ok else first_doubts(doubts):
                # Not through the log, whose disk may be full.
                record.warnings.append(doubt)
                terminal.warn(doubt)
        for folder in scratch_parents if outcome.exit_code else ():
            remove_leftovers(folder)
        if not is_ok and about_files.get("are_back") and not doubts and (run.directory / KEPT_FOLDER).exists():
            run.say(f"your files are as they were, and what the script wrote is in {run.directory / KEPT_FOLDER}")
    # Deeper folders hold caches, and the stage reports those files itself.
    written = [run.directory / name for name in (CONFIG_FILE, run_record.LOG_FILE, RESULT_FILE, *job.own_files())]
    files = [file for path in written for file in (path, *(path.iterdir() if path.is_dir() else ())) if file.is_file()]
    record.outputs += sorted(str(file.relative_to(run.directory)) for file in files if not file.name.startswith("."))
    return outcome
