"""Running one job in a child process, and saying truly how it ended."""

import dataclasses
import json
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import EXIT_FAILED
from runner.process.descendants import end_processes
from runner.process.interpreter import python_command
from runner.runs import interrupts
from runner.stages.job import Job

_POLL_S = 0.1
_GRACE_S = 3.0
# Output without line breaks is passed on in pieces of this size. An event is always whole, however long.
_LONGEST_OUTPUT = 2**20


@dataclass(frozen=True)
class JobOutcome:
    exit_code: int
    error: str | None = None

    @property
    def status(self) -> str:
        return "ok" if self.exit_code == 0 else "interrupted" if self.exit_code > 128 else "failed"


def interruption() -> JobOutcome | None:
    number = interrupts.received()
    return JobOutcome(128 + number, f"stopped by {signal.Signals(number).name}") if number else None


def run_child(
    job: Job,
    directory: Path,
    environment: Mapping[str, str],
    mark: str,
    on_event: Callable[[dict[str, Any]], None],
    on_output: Callable[[str], None],
) -> JobOutcome:
    reported: list[JobOutcome] = []

    def read_event(line: str) -> None:
        # A child that is killed while it writes leaves half a line.
        if line.endswith("\n"):
            event = json.loads(line)
            if event["kind"] == "outcome":
                reported.append(JobOutcome(event["exit_code"], event["error"]))
            else:
                on_event(event)

    events_out, events_in = os.pipe()
    # The child's own standard input brings it the job. Ours is for a program that the job runs.
    our_input = os.dup(0) if job.passes_on_input and sys.__stdin__ else os.open(os.devnull, os.O_RDONLY)
    command = python_command("runner.runs.worker", str(directory), str(events_in), mark, str(our_input))
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # A session of its own: the terminal's Ctrl-C reaches only us, and we decide how the child ends.
    passed = [events_in, our_input]
    child = subprocess.Popen(command, env=environment, pass_fds=passed, start_new_session=True, bufsize=0, **pipes)
    for descriptor in passed:
        os.close(descriptor)
    assert child.stdin and child.stdout
    lines = _Lines({events_out: read_event, os.dup(child.stdout.fileno()): on_output}, events_out)
    with child, closing(lines):
        try:
            # The job goes through a pipe because it may hold secrets. It stays open, so the child sees when we die.
            with suppress(BrokenPipeError), os.fdopen(os.dup(child.stdin.fileno()), "w") as job_pipe:
                job_pipe.write(json.dumps(dataclasses.asdict(job)) + "\n")
            cut_short = _wait(child, lines, job.timeout_s)
        finally:
            end_processes(mark, child.pid, _GRACE_S)
        while lines.read(0):
            pass
    return cut_short or _judge(child.returncode, reported)


def _wait(child: "subprocess.Popen[bytes]", lines: "_Lines", timeout_s: float | None) -> JobOutcome | None:
    started = time.monotonic()
    while child.poll() is None:
        if stopped := interruption():
            return stopped
        if timeout_s and time.monotonic() - started > timeout_s:
            return JobOutcome(EXIT_FAILED, f"stopped at its time limit (timeout_s={timeout_s:g})")
        lines.read(_POLL_S)
    # Slurm signals the child at the same moment as us.
    return interruption() if child.returncode else None


def _judge(returncode: int, reported: list[JobOutcome]) -> JobOutcome:
    """A run is ok only if the child reports success, because user code can end a process with exit code 0."""
    if reported and (reported[0].exit_code or returncode == 0):
        return reported[0]
    if returncode >= 0:
        return JobOutcome(EXIT_FAILED, f"the child process ended with exit code {returncode} before the stage was done")
    hint = ", as the kernel does when memory runs out" if returncode == -signal.SIGKILL else ""
    name = next((known.name for known in signal.Signals if known == -returncode), f"signal {-returncode}")
    return JobOutcome(EXIT_FAILED, f"the child process was killed by {name}{hint}")


class _Lines:
    """Hands whole lines from several pipes to their readers, and closes the pipes."""

    def __init__(self, readers: Mapping[int, Callable[[str], None]], unlimited: int) -> None:
        self._selector = selectors.DefaultSelector()
        self._pending = {descriptor: bytearray() for descriptor in readers}
        self._unlimited = unlimited
        for descriptor, reader in readers.items():
            self._selector.register(descriptor, selectors.EVENT_READ, reader)

    def close(self) -> None:
        self._selector.close()
        for descriptor in self._pending:
            os.close(descriptor)

    def read(self, timeout_s: float) -> bool:
        if not self._selector.get_map():
            # Both pipes have ended, so the child is about to exit.
            time.sleep(min(timeout_s, 0.002))
            return False
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            chunk, pending = os.read(key.fd, 65536), self._pending[key.fd]
            whole = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
            is_too_long = key.fd != self._unlimited and len(pending) >= _LONGEST_OUTPUT
            if whole or is_too_long or not chunk:
                for line in (pending + chunk[:whole]).splitlines(keepends=True):
                    key.data(line.decode(errors="replace"))
                pending.clear()
            pending += chunk[whole:]
            if not chunk:
                self._selector.unregister(key.fd)
        return bool(ready)
