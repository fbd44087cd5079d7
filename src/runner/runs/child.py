"""Running one job in a child process, and saying truly how it ended.

Ctrl-C and SIGTERM only set a flag, so that the runner stops where it can still write a true record.
"""

import dataclasses
import json
import math
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import EXIT_FAILED
from runner.process.descendants import end_processes, python_command
from runner.stages.job import Job

# Output without line breaks is passed on in pieces of this size. An event is always whole, however long.
_LONGEST_OUTPUT = 2**20
_signals_received: list[int] = []


@dataclass(frozen=True)
class JobOutcome:
    exit_code: int
    error: str | None = None

    @property
    def status(self) -> str:
        return "ok" if self.exit_code == 0 else "interrupted" if self.exit_code > 128 else "failed"


def interruption() -> JobOutcome | None:
    if not _signals_received:
        return None
    number = _signals_received[0]
    return JobOutcome(128 + number, f"stopped by {signal.Signals(number).name}")


@contextmanager
def deferred_interrupts() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        # A launcher may run points in threads of this process, whose main thread has the handlers.
        yield
        return
    before = {}
    for number in (signal.SIGINT, signal.SIGTERM):
        before[number] = signal.signal(number, lambda received, _: _signals_received.append(received))
    # A closed terminal does not end the work. A handler, unlike SIG_IGN, is not passed on to children.
    before[signal.SIGHUP] = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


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
    streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # A session of its own: the terminal's Ctrl-C reaches only us, and we decide how the child ends.
    passed = [events_in, our_input]
    child = subprocess.Popen(command, env=environment, pass_fds=passed, start_new_session=True, bufsize=0, **streams)
    for descriptor in passed:
        os.close(descriptor)
    assert child.stdin and child.stdout
    with child, os.fdopen(events_out, "rb") as events, selectors.DefaultSelector() as pipes:
        # Each has the reader of its lines, its unfinished line, and the length at which that is passed on.
        pipes.register(events, selectors.EVENT_READ, (read_event, bytearray(), math.inf))
        pipes.register(child.stdout, selectors.EVENT_READ, (on_output, bytearray(), _LONGEST_OUTPUT))
        try:
            # The job goes through a pipe because it may hold secrets. It stays open, so the child sees when we die.
            with suppress(BrokenPipeError), os.fdopen(os.dup(child.stdin.fileno()), "w") as job_pipe:
                job_pipe.write(json.dumps(dataclasses.asdict(job)) + "\n")
            cut_short = _wait(child, pipes, job.timeout_s)
        finally:
            end_processes(mark, child.pid, grace_s=3.0)
        while _pass_on_lines(pipes, 0):
            pass
    return cut_short or _judge(child.returncode, reported)


def _wait(child: subprocess.Popen[bytes], pipes: selectors.BaseSelector, timeout_s: float | None) -> JobOutcome | None:
    started = time.monotonic()
    while child.poll() is None:
        if stopped := interruption():
            return stopped
        if timeout_s and time.monotonic() - started > timeout_s:
            return JobOutcome(EXIT_FAILED, f"stopped at its time limit (timeout_s={timeout_s:g})")
        _pass_on_lines(pipes, timeout_s=0.1)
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


def _pass_on_lines(pipes: selectors.BaseSelector, timeout_s: float) -> bool:
    """Whether any of the pipes had something."""
    if not pipes.get_map():
        # Both pipes have ended, so the child is about to exit.
        time.sleep(min(timeout_s, 0.002))
        return False
    ready = pipes.select(timeout_s)
    for key, _ in ready:
        reader, pending, longest = key.data
        chunk = os.read(key.fd, 65536)
        whole = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if whole or len(pending) >= longest or not chunk:
            for line in (pending + chunk[:whole]).splitlines(keepends=True):
                reader(line.decode(errors="replace"))
            pending.clear()
        pending += chunk[whole:]
        if not chunk:
            pipes.unregister(key.fd)
    return bool(ready)
