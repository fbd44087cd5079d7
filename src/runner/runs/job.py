"""Running one job in its directory."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.config.jobs import Composed
from runner.config.reading.job_files import config_text
from runner.config.work import stored_single
from runner.display import terminal
from runner.display.terminal import LiveProgress
from runner.errors import Refused
from runner.formats.journal import KEPT_FOLDER
from runner.formats.put_back import first_doubts
from runner.formats.run_record import CONFIG_FILE, LOG_FILE, RESULT_FILE
from runner.formats.scratch import remove_leftovers
from runner.process.descendants import MARK_VARIABLE
from runner.process.interpreter import start_dir
from runner.runs import provenance
from runner.runs.child import JobOutcome, run_child
from runner.runs.directory import finish_files
from runner.runs.provenance import Replay
from runner.runs.recording import Run
from runner.stages.job import DETAIL, Job


def check_job(job: Job, earlier: Sequence[Job | None] = ()) -> list[str]:
    """Refuse what can be refused without a child, and return the plan.

    An absent input may yet come from one of the `earlier` steps; None stands for one whose settings are still open.
    """
    for setting, path in job.input_files().items():
        if not path.exists() and not any(step is None or step.may_write(path) for step in earlier):
            hint = "; with hydra.job.chdir, start it with ${hydra:runtime.cwd}/" if start_dir() != Path.cwd() else ""
            state = f"is a link to {path.readlink()}, which does not exist" if path.is_symlink() else "does not exist"
            raise Refused(f"{setting}: {path} {state}{hint}")
    return job.describe()


def job_environment(job: Job) -> dict[str, str]:
    wanted = {**os.environ, "PYTHONUNBUFFERED": "1", **job.environment()}
    return {name: value for name, value in wanted.items() if value is not None}


def config_hash(composed: Composed) -> str:
    return hashlib.sha256(config_text(stored_single(composed)).encode(errors="backslashreplace")).hexdigest()


def job_provenance(composed: Composed) -> dict[str, Any]:
    job = composed.job
    return {
        **provenance.collect(job_environment(job), {**composed.setup.env_set, **job.environment()}, composed.files),
        "seed": job.seed,
        "config_sha256": config_hash(composed),
        "inputs": provenance.hashes(list(job.input_files().values())),
    }


def work_on_job(job: Job, run: Run, replay: Replay | None) -> JobOutcome:
    record, scratch_parents = run.record, list[Path]()
    # The stage's last word about the user's files.
    about_files: dict[str, Any] = {}
    with LiveProgress(run.log) as live:
        for line in check_job(job):
            if line.startswith(DETAIL):
                run.log(line)
            else:
                live.say(line)
        if replay:
            record.provenance["replay_of"] = str(replay.directory)
            changes = replay.changes_at_start(record.provenance)
            for change in changes:
                run.warn(change)
            if not changes:
                live.say("inputs, versions and environment are those of the run replayed")

        def on_event(event: dict[str, Any]) -> None:
            if event["kind"] == "say":
                live.say(event["text"])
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
                    for change in replay.changes_in(name, facts) if replay else ():
                        run.warn(change)
                run.save()

        environment = {**job_environment(job), MARK_VARIABLE: run.marks}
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
            live.say(f"your files are as they were, and what the script wrote is in {run.directory / KEPT_FOLDER}")
    # Deeper folders hold caches, and the stage reports those files itself.
    written = [run.directory / name for name in (CONFIG_FILE, LOG_FILE, RESULT_FILE, *job.own_files())]
    files = [file for path in written for file in (path, *(path.iterdir() if path.is_dir() else ())) if file.is_file()]
    record.outputs += sorted(str(file.relative_to(run.directory)) for file in files if not file.name.startswith("."))
    return outcome
