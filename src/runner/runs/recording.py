"""Keeping a run's record and log true from its start to its end, whatever ends it."""

import os
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import BinaryIO

from runner.display import terminal
from runner.errors import EXIT_FAILED, EXIT_REFUSED, Failed, Refused, about_os_error, one_line
from runner.formats.redaction import redact
from runner.formats.run_record import (
    LOG_FILE,
    RECORD_FILE,
    REPORT_FILE,
    RESULT_FILE,
    SUMMARY_FILE,
    Record,
    read_record,
    take_lock,
)
from runner.process.descendants import MARK_VARIABLE, new_mark
from runner.report.page import write_page
from runner.runs.child import JobOutcome


class Run:
    """Holds the directory's lock from its creation until `finish` returns."""

    def __init__(self, directory: Path, record: Record, parent: "Run | None", lock: BinaryIO | None) -> None:
        """A step or a point that runs in its `parent`'s process also writes to the parent's log."""
        self.directory = directory
        self.record = record
        self._parent = parent
        self._lock = lock or take_lock(directory)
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
            for name in (RESULT_FILE, REPORT_FILE, *([SUMMARY_FILE] if record.kind == "sweep" else [])):
                (directory / name).unlink(missing_ok=True)

    @property
    def marks(self) -> str:
        """The value of the variable by which this run's processes, and so its parent's, are found."""
        inherited = self._parent.marks if self._parent else os.environ.get(MARK_VARIABLE, "")
        return f"{inherited} {self.record.process['mark']}".strip()

    def _adopt(self) -> None:
        """Record that this process now does the run's work."""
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

    def share_process(self) -> None:
        """Record that this process has other work too, so `stop` must end only this run's child."""
        self.record.process["shared"] = True
        self.save()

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
