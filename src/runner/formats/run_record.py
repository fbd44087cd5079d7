"""run.json, which says what is known about a run, and where runs lie.

The runner writes it; reports and the run commands read it.
"""

import dataclasses
import fcntl
import os
import re
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

from runner.errors import Refused, refusing
from runner.formats.files import absolute, read_versioned_json, try_lock, write_json
from runner.formats.redaction import redact, redact_data

FORMAT = 1
RESULT_FORMAT = 1
RECORD_FILE = "run.json"
CONFIG_FILE = "config.yaml"
RESULT_FILE = "result.json"
REPORT_FILE = "report.html"
SUMMARY_FILE = "summary.csv"
LOG_FILE = "run.log"
# The runner holds a lock on this for as long as it lives, which no kill or reboot can leave behind.
LOCK_FILE = ".lock"
COMMON_FILES = (RECORD_FILE, CONFIG_FILE, RESULT_FILE, REPORT_FILE, LOG_FILE)
LATEST = "latest"


@dataclass
class Record:
    kind: str
    name: str
    status: str = "running"
    exit_code: int | None = None
    error: str | None = None
    stage: str | None = None
    started_at: str = ""
    ended_at: str | None = None
    duration_s: float | None = None
    warnings: list[str] = field(default_factory=list)
    provenance: dict[str, Any] = field(default_factory=dict)
    # What the run left: paths inside its directory are relative to it.
    outputs: list[str] = field(default_factory=list)
    # The runner's process, and the mark that its descendants carry.
    process: dict[str, Any] = field(default_factory=dict)

    def write(self, directory: Path) -> None:
        messages = {"error": self.error and redact(self.error), "warnings": list(map(redact, self.warnings))}
        write_json(directory / RECORD_FILE, redact_data({"format": FORMAT, **dataclasses.asdict(self), **messages}))


def read_record(directory: Path) -> Record:
    """The record with its real status: if the runner is gone, the run is not running, whatever the file says."""
    record = _read(directory)
    if record.status == "running" and not is_locked(directory):
        # The run may have finished between the first read and the lock check.
        record = _read(directory)
        if record.status == "running":
            record.status = "interrupted"
            record.error = "the runner was killed, or its machine went down"
    return record


def settle(directory: Path) -> None:
    """Write down that the runner died, for scripts that read run.json themselves."""
    if _read(directory).status == "running" and (record := read_record(directory)).status == "interrupted":
        # Under the lock, so that a `resume` that starts just now is not overwritten.
        with take_lock(directory):
            if _read(directory).started_at == record.started_at:
                record.write(directory)


def _read(directory: Path) -> Record:
    data = read_versioned_json(directory / RECORD_FILE, FORMAT)
    with refusing(f"{directory / RECORD_FILE} is damaged", TypeError):
        return Record(**{name: value for name, value in data.items() if name in Record.__annotations__})


def read_result(directory: Path) -> dict[str, Any] | None:
    path = directory / RESULT_FILE
    return read_versioned_json(path, RESULT_FORMAT) if path.exists() else None


def is_locked(directory: Path) -> bool:
    try:
        with (directory / LOCK_FILE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        # The runner holds it. Or the file system has no locks, and then we must trust the record.
        return True
    return False


def take_lock(directory: Path) -> BinaryIO:
    lock = (directory / LOCK_FILE).open("ab")
    # A reader holds the lock for an instant.
    for _ in range(20):
        if try_lock(lock.fileno()) is not False:
            return lock
        time.sleep(0.02)
    lock.close()
    raise Refused(f"{directory} is still running")


def outputs_root() -> Path:
    return absolute("outputs")


def new_run_path(name: str) -> Path:
    now = datetime.now()
    day = outputs_root() / f"{now:%Y-%m-%d}"
    if os.access(day, os.F_OK) and not os.access(day, os.W_OK):
        # In a shared outputs/, the day's folder belongs to whoever came first.
        day = day.with_name(f"{day.name}_user{os.getuid()}")
    label = re.sub(r"[^\w.-]+", "_", name)[:60]
    # The random suffix keeps apart runs that start in the same second, on one machine or on several.
    return day / f"{now:%H-%M-%S}_{label}_{os.urandom(4).hex()}"


def list_runs(root: Path) -> list[Path]:
    """Runs under `root`, without their steps and points."""
    runs = []
    for folder, children, files in os.walk(root):
        if RECORD_FILE in files:
            runs.append(Path(folder))
            children.clear()
    return sorted(runs)


def find_run(word: str) -> Path:
    """By its path, as `latest`, or by the end of its name. `/<step>` or `/<point>` may follow the last two."""
    path = absolute(word)
    path = path.parent if path.name in (RECORD_FILE, CONFIG_FILE) else path
    if (path / RECORD_FILE).is_file():
        return path.resolve()
    head, _, part = word.partition("/")
    if head == LATEST:
        matches = [outputs_root() / LATEST] if (outputs_root() / LATEST).exists() else []
    else:
        matches = [run for run in list_runs(outputs_root()) if head and run.name.endswith(head)]
    if len(matches) > 1:
        raise Refused(f"'{head}' fits {len(matches)} runs, such as {matches[0].name} and {matches[1].name}")
    if not matches or not (matches[0] / part / RECORD_FILE).is_file():
        raise Refused(f"there is no run '{word}', here or under {outputs_root()}; `python -m runner runs` lists them")
    return (matches[0] / part).resolve()
