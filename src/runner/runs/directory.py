"""A run's directory: taking it, keeping its record and log true whatever ends the run, and tidying it after a kill."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from runner.display import terminal
from runner.display.blocks import short_path
from runner.display.numbers import count
from runner.errors import EXIT_FAILED, EXIT_REFUSED, Failed, Refused, about_os_error, one_line
from runner.file_protection.journal import KEPT_FOLDER, UNSAID_FILE, Journal
from runner.file_protection.put_back import first_doubts, put_back_if_left
from runner.formats import run_record
from runner.formats.files import remove_leftovers, write_text
from runner.formats.redaction import redact
from runner.formats.run_record import LATEST, LOG_FILE, RECORD_FILE, REPORT_FILE, RESULT_FILE, Record, read_record
from runner.process.descendants import MARK_VARIABLE, end_processes, new_mark
from runner.report.page import write_page
from runner.runs.child import JobOutcome


class Run:
    """Holds the directory's lock from its creation until `finish` returns."""

    def __init__(self, directory: Path, record: Record, parent: "Run | None", lock: BinaryIO | None) -> None:
        """A step or a point that runs in its `parent`'s process also writes to the parent's log."""
        self.directory = directory
        self.record = record
        self._parent = parent
        self._lock = lock or run_record.take_lock(directory)
        is_resumed = (directory / RECORD_FILE).exists()
        if is_resumed:
            record.provenance["resumed_by"] = record.provenance["command"]
            record.provenance["command"] = read_record(directory).provenance.get("command")
        self._log = (directory / LOG_FILE).open("a", encoding="utf-8", errors="backslashreplace", buffering=1)
        self._started = time.monotonic()
        record.started_at = _now()
        record.process = {"mark": new_mark(), "shared": parent is not None}
        self._adopt()
        if is_resumed:
            # What an earlier attempt concluded no longer holds.
            for name in (RESULT_FILE, REPORT_FILE, *([run_record.SUMMARY_FILE] if record.kind == "sweep" else [])):
                (directory / name).unlink(missing_ok=True)

    @property
    def marks(self) -> str:
        """The value of the variable by which this run's processes, and so its parent's, are found."""
        inherited = self._parent.marks if self._parent else os.environ.get(MARK_VARIABLE, "")
        return f"{inherited} {self.record.process['mark']}".strip()

    def _adopt(self) -> None:
        self.record.process.update(pid=os.getpid(), **process_identity(os.getpid()))
        self.save()

    def detach(self) -> int | None:
        """For `background=true`. Returns the new process's PID in the caller, and None in that process, which works."""
        adopted, tell = os.pipe()
        if pid := os.fork():
            os.close(tell)
            # Wait for the record to name the new process, so that `stop` right after this finds it.
            os.read(adopted, 1)
            return pid
        os.setsid()
        with Path(os.devnull).open("r+b") as nothing:
            for descriptor in range(3):
                os.dup2(nothing.fileno(), descriptor)
        self._adopt()
        os.close(tell)
        os.close(adopted)
        return None

    def save(self) -> None:
        self.record.write(self.directory)

    def say(self, text: str, style: str = "") -> None:
        self.log(text)
        terminal.line(text, style)

    def warn(self, text: str) -> None:
        self.record.warnings.append(text)
        self.log(f"warning: {text}")
        terminal.warn(text)

    def log(self, text: str) -> None:
        self.log_output(f"{datetime.now():%H:%M:%S} {text}\n")

    def log_entry(self, source: str, entry: logging.LogRecord) -> bool:
        """As a filter of `logging`, this sends a library's entries to our log, and no further."""
        self.log(f"{source}: {entry.getMessage()}")
        return False

    def log_output(self, text: str) -> None:
        self._log.write(redact(text))
        if self._parent:
            self._parent.log_output(text)

    def finish(self, work: Callable[["Run"], JobOutcome]) -> Record:
        outcome = JobOutcome(EXIT_FAILED, "the runner itself was cut short")
        try:
            outcome = work(self)
        except Refused as error:
            outcome = JobOutcome(EXIT_REFUSED, str(error))
        except Failed as error:
            outcome = JobOutcome(EXIT_FAILED, str(error))
        except OSError as error:
            outcome = JobOutcome(EXIT_FAILED, about_os_error(error, self.directory))
        except Exception as error:
            outcome = JobOutcome(EXIT_FAILED, f"the runner failed: {one_line(error)}")
            raise
        finally:
            record = self.record
            record.status = outcome.status
            record.exit_code = outcome.exit_code
            record.error = outcome.error
            record.ended_at = _now()
            record.duration_s = round(time.monotonic() - self._started, 3)
            with self._lock:
                self._write_ending()
        return self.record

    def _write_ending(self) -> None:
        record = self.record
        try:
            with self._log:
                self.log(f"{record.name} {record.status}" + (f": {record.error}" if record.error else ""))
            # The page comes first, so that whoever sees a finished record finds it.
            write_page(self.directory, record)
        except OSError as error:
            if not record.exit_code:
                record.status, record.exit_code = "failed", EXIT_FAILED
                record.error = about_os_error(error, self.directory)
        finally:
            self.save()


def process_identity(pid: int) -> dict[str, str]:
    """What tells this process from a later one with its PID. In ticks since boot: the wall clock can be set."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return {"boot_id": Path("/proc/sys/kernel/random/boot_id").read_text().strip(), "start_ticks": ticks}


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def refuse_if_taken(directory: Path, planned: Iterable[Path]) -> None:
    """`planned` are the paths that the run may write, and none of them may exist."""
    for path in planned:
        if os.path.lexists(path):
            advice = ", or resume that run" if (directory / RECORD_FILE).exists() else ""
            raise Refused(f"{path} exists and would be overwritten: choose another directory{advice}")
        if blocker := next((parent for parent in path.parents if os.path.isfile(parent)), None):  # noqa: PTH113
            raise Refused(f"cannot write to {path.parent}: the file {blocker} is in the way")


def point_latest_at(directory: Path) -> str | None:
    """Returns a warning if the link stays as it is."""
    root = run_record.outputs_root()
    link = root / LATEST
    # A run in a directory that the user chose does not create outputs/.
    if not os.access(root, os.W_OK) or (os.path.lexists(link) and not link.is_symlink()):
        return None
    if not os.path.lexists(root / ".gitignore"):
        # Only our own names, since the folder may hold the user's files too.
        write_text(root / ".gitignore", f"/.gitignore\n/{LATEST}\n/[0-9][0-9][0-9][0-9]-*/??-??-??_*/\n")
    if os.access(link, os.W_OK):
        # The run before may have been killed, and nobody else will write into its directory.
        clean_up(link.resolve())
    # Relative, so that the link survives a move of outputs/ and a mount in a container.
    scratch = root / f".{LATEST}.{os.urandom(4).hex()}"
    scratch.symlink_to(directory.relative_to(root) if directory.is_relative_to(root) else directory)
    try:
        scratch.replace(link)
    except PermissionError:
        scratch.unlink()
        return f"{link} belongs to another user and still points at their run; name this run by its directory"
    return None


def clean_up(directory: Path) -> None:
    """After a kill, this is done when the run is next looked at."""
    records = [*directory.glob(f"*/{RECORD_FILE}"), *directory.glob(f"*/*/{RECORD_FILE}")]
    for part in (directory, *(record.parent for record in records)):
        if not os.access(part, os.W_OK):
            continue
        remove_leftovers(part)
        if run_record.is_locked(part):
            continue
        if Journal(part).is_ours():
            end_processes(read_record(part).process["mark"], None, grace_s=0)
        for doubt in first_doubts(finish_files(part)):
            terminal.warn(f"after a killed run: {doubt}")


def finish_files(directory: Path) -> list[str]:
    """Puts back what the run's own processes could not. Returns why the user's files may not be as they were."""
    doubts: list[str] = []
    if restored := put_back_if_left(directory):
        doubts += restored.doubts.values()
        if restored.put_back:
            terminal.warn(f"put back {count(restored.put_back, 'file')} that the script had changed")
        if restored.moved:
            terminal.warn(f"what the script wrote is in {short_path(directory / KEPT_FOLDER)}")
    with suppress(FileNotFoundError):
        doubts += (directory / UNSAID_FILE).read_text(encoding="utf-8").splitlines()
        (directory / UNSAID_FILE).unlink()
    return list(dict.fromkeys(doubts))
