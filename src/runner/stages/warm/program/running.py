"""Running a user's program with our code inside it, and waiting for the server that it may leave behind."""

import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from runner.display.numbers import duration
from runner.errors import Failed, about_os_error, refusing
from runner.inject.environment import with_injection
from runner.process import events
from runner.process.descendants import POLL_S, Program
from runner.stages.warm.settings import WarmSettings

# A process that outlives the program is watched until it has had no call for this long.
_IDLE_S = 30.0
# Helpers such as multiprocessing's resource tracker end a moment after the program.
_HELPERS_END_S = 1.0
_GRACE_S = 3.0
_ROOM_NEEDED_BYTES = 2**20


@dataclass(frozen=True)
class Ending:
    # None if the time limit ended the program.
    exit_code: int | None
    seconds: float
    output: Path
    # Whether a process of the program outlived it, and whether that one still runs.
    left_a_process: bool
    leaves_it_running: bool

    @property
    def hit_time_limit(self) -> bool:
        return self.exit_code is None


class Follower:
    """What the job does while a program runs. This one does nothing."""

    def catch_up(self) -> int:
        """It is called regularly, and returns a number that grows with the program's calls."""
        return 0

    def is_time_up(self) -> bool:
        return False

    def before_ending(self) -> None:
        """The program may still be running, and is then stopped or left alone."""

    def own_processes(self) -> Collection[int]:
        """The ids of processes that descend from the program, and work for the job."""
        return ()


def run_program(
    settings: WarmSettings,
    features: Mapping[str, str],
    scratch: Path,
    follower: Follower,
    stdin: IO[Any] | int | None = None,
) -> Ending:
    env = with_injection(os.environ, features)
    _fail_if_full(scratch)
    # Files and not pipes, because a server that is left running may still write when nobody reads any more.
    out = Tail(scratch / f"{os.urandom(8).hex()}.out")
    err = Tail(out.path.with_suffix(".err"))
    started = time.monotonic()
    failure = f"warm.script: cannot start {settings.script}"
    with out.path.open("ab") as out_file, err.path.open("ab") as err_file, refusing(failure, OSError):
        program = Program(settings.command(), env, ends_with_run=False, stdin=stdin, stdout=out_file, stderr=err_file)

    def catch_up() -> int:
        out.copy_to_log()
        err.copy_to_log()
        return follower.catch_up()

    for _ in program.polls():
        catch_up()
        if follower.is_time_up():
            break
    exit_code = program.process.poll()
    seconds = time.monotonic() - started
    left_a_process = exit_code == 0 and _wait_for_the_rest(program, follower, catch_up)
    if not exit_code:
        follower.before_ending()
    if exit_code is None:
        program.end(_GRACE_S, follower.own_processes)
    catch_up()
    _fail_if_full(scratch)
    still_runs = left_a_process and program.has_processes(follower.own_processes)
    return Ending(exit_code, seconds, out.path, left_a_process, still_runs)


def _fail_if_full(scratch: Path) -> None:
    """The program's output goes there, so it would fail through no fault of its own."""
    try:
        (scratch / "room").write_bytes(bytes(_ROOM_NEEDED_BYTES))
    except OSError as error:
        cause = about_os_error(error, scratch.parent)
        raise Failed(f"the temp folder cannot be written: {cause}, or set TMPDIR") from error
    (scratch / "room").unlink()


def _wait_for_the_rest(program: Program, follower: Follower, catch_up: Callable[[], int]) -> bool:
    """Returns whether there was anything to wait for."""
    last_call_at = time.monotonic()
    while program.has_processes(follower.own_processes):
        if time.monotonic() - last_call_at > _HELPERS_END_S:
            break
        time.sleep(POLL_S / 2)
    else:
        return False
    idle = duration(_IDLE_S)
    events.say(f"the program has left a process running; it is recorded until it has had no call for {idle}")
    calls = catch_up()
    while program.has_processes(follower.own_processes) and not follower.is_time_up():
        time.sleep(POLL_S)
        if (calls_now := catch_up()) != calls:
            calls = calls_now
            last_call_at = time.monotonic()
        elif time.monotonic() - last_call_at > _IDLE_S:
            break
    return True


class Tail:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def copy_to_log(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            while block := file.read(2**20):
                self._offset += sys.stdout.buffer.write(block)
        sys.stdout.buffer.flush()

    def new_lines(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            # The last line may be half written.
            for line in (line for line in file if line.endswith(b"\n")):
                self._offset += len(line)
                yield line
