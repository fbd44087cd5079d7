"""Runs a program once, and follows its processes while each tunes its own modules: see `inject/tune_at_exit.py`."""

import dataclasses
import json
import os
import signal
import time
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from runner.display.numbers import duration
from runner.errors import Failed
from runner.formats import typed
from runner.inject.variables import TUNE_VARIABLE
from runner.process import events
from runner.stages.warm.programs.compare import input_kept
from runner.stages.warm.programs.running import CallLogs, Ending, Follower, Tail, run_program
from runner.stages.warm.settings import WarmSettings
from runner.tuning.programs import findings
from runner.tuning.programs.findings import Findings, Request

# With a budget, the recording waits this much longer for a first call, because loading a model takes time.
_START_UP_S = 120.0
# A process hands its modules over once its running calls have ended.
_HAND_OVER_S = 90.0
_POLL_S = 0.1


class TunedRun(Follower):
    def __init__(self, settings: WarmSettings, request: Request, scratch: Path) -> None:
        self._settings, self._request, self._scratch = settings, request, scratch
        self._folder = scratch / "recording"
        self._folder.mkdir()
        self._logs = CallLogs(self._folder)
        self._tails: dict[Path, Tail] = {}
        self._started = time.monotonic()
        self._first_call_at: float | None = None
        self._has_explained = False
        self.calls = 0
        self.lost_processes = 0

    def record(self, cache_variables: Mapping[str, str]) -> Ending:
        settings = self._settings
        variables = {TUNE_VARIABLE: json.dumps({"folder": str(self._folder), **dataclasses.asdict(self._request)})}
        task = events.Task("recording the program", 1)
        with input_kept(self._scratch) if settings.compare else nullcontext() as stdin:
            ending = run_program(settings, {**cache_variables, **variables}, self._scratch, self, stdin)
        task.advance()
        if ending.exit_code:
            raise Failed(f"{settings.script} ended with exit code {ending.exit_code}; run.log has its output")
        return ending

    def tune(self) -> list[Findings]:
        (self._folder / findings.GO).touch()
        self._wait_for(list(self._notices()))
        return self._findings()

    def close(self) -> None:
        for pid in self.own_processes():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(os.getpgid(pid), signal.SIGKILL)

    def outermost_classes(self) -> list[str]:
        return sorted({name for name, _ in self._logs.read()})

    def catch_up(self) -> int:
        for path in self._folder.glob(f"*{findings.OUTPUT}"):
            self._tails.setdefault(path, Tail(path)).copy_to_log()
        for path in self._folder.glob(f"*{findings.EVENTS}"):
            for line in self._tails.setdefault(path, Tail(path)).new_lines():
                events.send(**json.loads(line))
        self.calls = self._logs.read().total()
        if self.calls and self._first_call_at is None:
            self._first_call_at = time.monotonic()
        return self.calls

    def is_time_up(self) -> bool:
        budget_s = self._settings.budget_s
        if budget_s and not self.calls and time.monotonic() > self._started + budget_s and not self._has_explained:
            self._has_explained = True
            events.say(f"no module was called yet, so the budget starts {duration(_START_UP_S)} after the program")
        if budget_s is None or time.monotonic() <= (self._first_call_at or self._started + _START_UP_S) + budget_s:
            return False
        # A program that is tuned in place as it exits is not a server.
        return not self._in_place()

    def before_ending(self) -> None:
        (self._folder / findings.STOP).touch()
        deadline = time.monotonic() + _HAND_OVER_S
        while time.monotonic() < deadline and any(
            _is_running(int(log.name.partition("-")[0])) and not log.with_suffix(findings.NOTICE).exists()
            for log in self._folder.glob("*.log")
        ):
            time.sleep(_POLL_S)
        self._wait_for(self._in_place())

    def own_processes(self) -> Collection[int]:
        return [notice["pid"] for path, notice in self._notices().items() if notice["is_fork"] and not _is_done(path)]

    def _notices(self) -> dict[Path, dict[str, int]]:
        return {path: json.loads(path.read_bytes()) for path in self._folder.glob(f"*{findings.NOTICE}")}

    def _in_place(self) -> list[Path]:
        return [path for path, notice in self._notices().items() if not notice["is_fork"] and not _is_done(path)]

    def _wait_for(self, notices: list[Path]) -> None:
        pids = {path: notice["pid"] for path, notice in self._notices().items()}
        while any(_is_running(pids[path]) and not _is_done(path) for path in notices):
            time.sleep(_POLL_S)
            self.catch_up()
        self.catch_up()

    def _findings(self) -> list[Findings]:
        found = []
        for log in sorted(self._folder.glob("*.log")):
            if _is_done(log):
                found.append(typed.build(Findings, json.loads(log.with_suffix(findings.FINDINGS).read_bytes())))
            elif log.with_suffix(findings.NOTICE).exists():
                raise Failed(
                    "the process that builds the packages crashed or ran out of memory; run.log has its output"
                )
            else:
                self.lost_processes += 1
        return found


def _is_done(path: Path) -> bool:
    return path.with_suffix(findings.FINDINGS).exists()


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
