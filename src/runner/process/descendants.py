"""Starting a program or one of our modules, and ending all processes of a run, also those that left its group."""

import atexit
import gc
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

# `-c` puts the working directory first, where a user's runner.py or torch.py would shadow ours. It goes last instead,
# so that users' own modules are still found. (`python -P` needs 3.11.)
_START = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry] + [sys.argv.pop(1), sys.argv.pop(1)]
from runner.process.descendants import collect_garbage_rarely
collect_garbage_rarely()
from {module} import main
sys.exit(main())
"""
# Under `hydra.job.chdir`, the folder in which the command was typed.
START_VARIABLE = "ACCEL_RUNNER_STARTED_IN"
# Every descendant inherits this variable. A run inside a run adds its own mark to it.
MARK_VARIABLE = "ACCEL_RUNNER_MARKS"
POLL_S = 0.2
_END_POLL_S = 0.02


def start_dir() -> Path:
    return Path(os.environ.get(START_VARIABLE) or Path.cwd())


def collect_garbage_rarely() -> None:
    """Importing torch makes a million objects. Looking for cycles among them takes a third of a short run."""
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """The garbage collection at exit takes a second. It is needed only to flush files that a module has left open."""
    open_files = psutil.Process().open_files()
    # Python flushes the standard streams in any case.
    if not any(file.fd > 2 and file.mode != "r" for file in open_files):
        gc.freeze()


def python_command(module: str, *arguments: str) -> list[str]:
    source_root = Path(__file__).parents[2]
    return [sys.executable, "-c", _START.format(module=module), str(source_root), str(start_dir()), *arguments]


def new_mark() -> str:
    return os.urandom(8).hex()


class Program:
    """A user's program that a job starts. `options` are those of `subprocess.Popen`."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], *, ends_with_run: bool, **options: Any
    ) -> None:
        self._mark = new_mark()
        # Without the run's own mark, a server that the program detaches survives the end of the run.
        marks = f"{os.environ.get(MARK_VARIABLE, '')} {self._mark}" if ends_with_run else self._mark
        self.process = subprocess.Popen(command, env={**environment, MARK_VARIABLE: marks}, **options)

    def polls(self) -> Iterator[None]:
        """Yields regularly while the program's first process runs, and at once when it ends."""
        while self.process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(POLL_S)
            yield

    def has_processes(self, spared: Callable[[], Collection[int]]) -> bool:
        return any_marked(self._mark, spared)

    def end(self, grace_s: float, spared: Callable[[], Collection[int]] = tuple) -> None:
        end_processes(self._mark, None, grace_s, spared=spared)
        self.process.wait()


def end_processes(
    mark: str,
    session: int | None,
    grace_s: float,
    may_kill: Callable[[], bool] = lambda: False,
    spared: Callable[[], Collection[int]] = tuple,
) -> None:
    """Ask those with the mark or in the session to stop. Spares the caller, and the ids from `spared`.

    What is left is killed after `grace_s`, or earlier if `may_kill` says so.
    """
    deadline = time.monotonic() + grace_s
    asked: set[psutil.Process] = set()
    # A process stuck in a driver call outlives even SIGKILL, so the wait has an end.
    while (alive := _find(mark, session, asked, spared)) and time.monotonic() < deadline + 10:
        late = time.monotonic() >= deadline or (bool(asked) and may_kill())
        for process in alive if late else alive - asked:
            # psutil checks the start time, so a PID that has been used again is never signalled.
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.send_signal(signal.SIGKILL if late else signal.SIGTERM)
        asked |= alive
        time.sleep(_END_POLL_S)


def any_marked(mark: str, spared: Callable[[], Collection[int]] = tuple) -> bool:
    return bool(_find(mark, None, set(), spared))


def resource_trackers() -> list[int]:
    """This process's resource trackers, from multiprocessing or joblib. They end with it, and free its shared memory.

    One that is killed earlier is started again, and prints a traceback for each resource that it does not know.
    """
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if any("resource_tracker import main" in word for word in child.cmdline()):
                found.append(child.pid)
    return found


def _find(
    mark: str, session: int | None, known: set[psutil.Process], spared: Callable[[], Collection[int]]
) -> set[psutil.Process]:
    found, parents = set(), {}
    for process in psutil.process_iter():
        # Others' processes cannot be looked into, and any process may end meanwhile.
        with suppress(psutil.Error, OSError), process.oneshot():
            if process.status() != psutil.STATUS_ZOMBIE:
                parents[process] = process.ppid()
                if process in known or os.getsid(process.pid) == session or _has_mark(process, mark):
                    found.add(process)
    while children := {child for child in parents.keys() - found if parents[child] in {own.pid for own in found}}:
        found |= children
    left_alone = {os.getpid(), *spared()}
    return {process for process in found if process.pid not in left_alone}


def _has_mark(process: psutil.Process, mark: str) -> bool:
    return mark in process.environ().get(MARK_VARIABLE, "").split()
