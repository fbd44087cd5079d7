"""Running one job in its directory."""

import hashlib
import os
from collections.abc import Sequence
from typing import Any

from runner.config.jobs import Composed, config_text, stored_form
from runner.display.progress import LiveProgress
from runner.errors import Refused
from runner.formats.run_record import LOCK_FILE, RECORD_FILE
from runner.process.descendants import MARK_VARIABLE
from runner.runs import provenance
from runner.runs.changes import Replay
from runner.runs.child import Outcome, run_child
from runner.runs.recording import Run
from runner.stages.job import Job


def check_job(job: Job, earlier: Sequence[Job | None] = ()) -> list[str]:
    """Refuse what can be refused without a child, and return the plan.

    An absent input may yet come from one of the `earlier` steps; None stands for one whose settings are still open.
    """
    for setting, path in job.input_files().items():
        if not path.exists() and not any(step is None or step.may_write(path) for step in earlier):
            raise Refused(f"{setting}: {path} does not exist")
    return job.describe()


def job_environment(job: Job) -> dict[str, str]:
    wanted = {**os.environ, "PYTHONUNBUFFERED": "1", **job.environment()}
    return {name: value for name, value in wanted.items() if value is not None}


def config_hash(job: Job) -> str:
    return hashlib.sha256(config_text(stored_form(job)).encode(errors="backslashreplace")).hexdigest()


def job_provenance(composed: Composed) -> dict[str, Any]:
    job = composed.job
    return {
        **provenance.collect(job_environment(job), job.environment(), composed.files),
        "seed": job.seed,
        "config_sha256": config_hash(job),
        "inputs": provenance.hashes(list(job.input_files().values())),
    }


def work_on_job(job: Job, run: Run, replay: Replay | None) -> Outcome:
    record = run.record
    with LiveProgress(run.log) as live:
        for line in check_job(job):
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
            elif event["kind"] == "progress":
                live.update(event["label"], event["done"], event["total"], event["left_s"])
            elif event["kind"] == "produced":
                record.outputs += event["paths"]
            else:
                for name, facts in event["fields"].items():
                    record.provenance.setdefault(name, {}).update(facts)
                    for change in replay.changes_in(name, facts) if replay else ():
                        run.warn(change)
                run.save()

        environment = {**job_environment(job), MARK_VARIABLE: run.marks}
        outcome = run_child(job, run.directory, environment, record.process["mark"], on_event, run.log_output)
    files = (path.relative_to(run.directory) for path in run.directory.rglob("*") if path.is_file())
    record.outputs += sorted(str(path) for path in files if _is_output(path.parts))
    return outcome


def _is_output(parts: tuple[str, ...]) -> bool:
    # Deeper folders hold caches, and the stage reports those files itself.
    return len(parts) <= 2 and parts[-1] not in (RECORD_FILE, LOCK_FILE) and not parts[-1].endswith(".tmp")
