"""`warm.compare`: whole runs of the program without and with its packages."""

import difflib
import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from runner.errors import Failed
from runner.inject.call_counts import read_counters
from runner.inject.environment import ExecSettings
from runner.process import events
from runner.stages.warm.programs.running import Ending, Follower, run_program
from runner.stages.warm.result import ProgramRuns
from runner.stages.warm.settings import WarmSettings

_INPUT = "input"
_MIN_STEADY_CALLS = 5
_LINES_SHOWN, _LINE_WIDTH = 10, 200


class FailsUnderExec(Failed):
    pass


@contextmanager
def input_kept(scratch: Path) -> Iterator[int]:
    """A pipe that passes our standard input on. What has passed is kept for the later runs."""
    reader, writer = os.pipe()
    copy = (scratch / _INPUT).open("wb", buffering=0)

    def pass_on() -> None:
        with suppress(BrokenPipeError), copy, os.fdopen(writer, "wb", buffering=0) as pipe:
            while block := os.read(0, 2**16):
                copy.write(block)
                pipe.write(block)

    threading.Thread(target=pass_on, daemon=True).start()
    try:
        yield reader
    finally:
        os.close(reader)


def compare(
    settings: WarmSettings, packages: Path, allowed: list[str], classes: list[str], scratch: Path
) -> ProgramRuns | str:
    """Returns why nothing was compared, if so."""
    timed = ExecSettings(None, allowed=allowed, timed_classes=classes)
    plain, plain_call_s = _timed_run(settings, timed, scratch)
    if plain.exit_code:
        return f"A second run of the program ended with exit code {plain.exit_code}, so nothing was compared."
    served, served_call_s = _timed_run(settings, replace(timed, packages_folder=str(packages)), scratch)
    if served.exit_code:
        raise FailsUnderExec(f"the program ended with exit code {served.exit_code} under exec, and not without it")
    steady_speedup = plain_call_s / served_call_s if plain_call_s and served_call_s else None
    before, after = (run.output.read_text(errors="replace").splitlines() for run in (plain, served))
    # The first two lines name the files.
    lines = itertools.islice(difflib.unified_diff(before, after, n=0, lineterm=""), 2, None)
    shown = itertools.islice((line[:_LINE_WIDTH] for line in lines if not line.startswith("@@")), _LINES_SHOWN)
    return ProgramRuns(plain.seconds, served.seconds, steady_speedup, before == after, list(shown))


def _timed_run(settings: WarmSettings, features: ExecSettings, scratch: Path) -> tuple[Ending, float | None]:
    """With the mean time from the end of one outermost call to the end of the next, without first calls."""
    counters = scratch / ("with" if features.packages_folder else "without")
    counters.mkdir()
    task = events.Task(f"running the program {counters.name} exec", 1)
    features = replace(features, report_folder=str(counters))
    with (scratch / _INPUT).open("rb") as stdin:
        ending = run_program(settings, features.variables(), scratch, Follower(), stdin)
    task.advance()
    totals = read_counters(counters)
    calls = totals["steady", "calls"]
    return ending, totals["steady", "ns"] / calls / 1e9 if calls >= _MIN_STEADY_CALLS else None
