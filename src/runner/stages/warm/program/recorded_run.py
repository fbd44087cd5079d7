"""The runs of a program that is warmed, and its compile caches: the recorded run, and the two of `warm.compare`."""

import difflib
import itertools
import json
import os
import shutil
import signal
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from runner.backends.cache_folder import default_cache_dir
from runner.backends.compile_caches import INDUCTOR, TRITON, describe_users_caches
from runner.backends.kernel_cache import ProgramSetup, files_in
from runner.backends.registry import caches_in
from runner.building.recording import findings
from runner.building.recording.findings import Findings, Request
from runner.display.numbers import count, duration
from runner.errors import Failed
from runner.formats import typed
from runner.formats.files import ensure_writable
from runner.formats.read_only import copy_cache
from runner.inject.compiler_hooks.records import HOOKED, CacheWatch
from runner.inject.environment import ExecSettings
from runner.inject.variables import BUILD_VARIABLE, EXEC_VARIABLE
from runner.packages.engines.registry import ENGINE_NAMES
from runner.process import events
from runner.process.counts import pid_of, read_counts
from runner.stages.warm.program.running import Ending, Follower, Tail, run_program
from runner.stages.warm.result import CacheResult, ProgramRuns, WarmResult
from runner.stages.warm.settings import WarmSettings

_MISSES_SHOWN = 3
# With a budget, the recording waits this much longer for a first call, because loading a model takes time.
_START_UP_S = 120.0
# A process hands its modules over once its running calls have ended.
_HAND_OVER_S = 90.0
_EXIT_S = 20.0
_POLL_S = 0.1
_INPUT = "input"
_BUILD_VARIABLES = (INDUCTOR.variable, TRITON.variable, EXEC_VARIABLE)
_MIN_STEADY_CALLS = 5
_LINES_SHOWN = 10
_LINE_WIDTH = 200
_CRASHED = "the process that builds the packages crashed or ran out of memory; run.log has its output"


class ProgramCaches:
    def __init__(self, settings: WarmSettings, chosen: Path | None, scratch: Path) -> None:
        self._root = chosen or default_cache_dir()
        self._is_chosen = bool(chosen)
        self._setup = ProgramSetup("check" if settings.check else "warm")
        # A check runs on a copy, since what is missing gets compiled.
        root = scratch / "cache" if settings.check else self._root
        for name in caches_in(self._root) if settings.check else ():
            if (self._root / name).is_dir():
                copy_cache(self._root / name, root / name)
        describe_users_caches(root, settings.caches)
        caches = caches_in(root)
        made = []
        for name, cache in caches.items():
            # A driver does not make its folder.
            if cache.is_drivers and not (root / name).exists():
                ensure_writable(root / name, "the cache; warm.cache_dir chooses another")
                made.append(root / name)
            cache.prepare_program(root if chosen or (settings.check and not cache.has_find_db) else None, self._setup)
        self._watch = CacheWatch(caches, self._setup, made)
        self._logs = scratch / "misses"
        self._logs.mkdir()
        self._files_before = {name: _files(folder) for name, folder in self._setup.folders.items()}

    def variables(self) -> dict[str, str]:
        # MIOpen is to search for each problem as it is.
        fields = {"route": "as_is", "logs_misses": False, "report_folder": str(self._logs)}
        return {**self._setup.variables, **ExecSettings.of(self._setup, self._root, **fields).variables()}

    def finish(self, notes: list[str]) -> dict[str, CacheResult]:
        """Those that the program may have used. A check fails if any had a miss."""
        setup = self._setup
        results = {}
        for name, usage in self._watch.finish(read_counts(self._logs)).items():
            folder = setup.folders.get(name)
            files = _files(folder) if folder else set()
            new = files - self._files_before.get(name, set())
            # Without a hook, a hit leaves no sign.
            may_be_hit = files and self._is_chosen and name not in setup.users_variables and name not in HOOKED
            if folder and (new or usage.hits or usage.misses or may_be_hit):
                size_bytes = sum(_size(folder / file) for file in new)
                results[name] = CacheResult(**vars(usage), files=len(new), size_bytes=size_bytes)
            if variable := setup.users_variables.get(name):
                advice = " To ship it, give that folder to bundle_cache too." if name in results else ""
                notes.append(f"{variable} is set, so the {name} cache stays in {os.environ[variable]}.{advice}")
        notes += [f"{warning}." for warning in setup.warnings if " defeats the " in warning and "MIOPEN" not in warning]
        failures = []
        for name, result in results.items():
            shown = ", ".join(f"{miss.name} ({miss.cause})" for miss in result.missed[:_MISSES_SHOWN])
            if result.misses and setup.purpose == "check":
                failures.append(f"the {name} cache had {count(result.misses, 'miss')}: {shown}")
            if name in HOOKED and result.misses and not result.files:
                notes.append(f"The {name} cache has kept nothing of what was compiled: {shown}.")
        if failures:
            raise Failed("; ".join(failures))
        return results


def _files(folder: Path) -> set[str]:
    """Without locks and our own notes."""
    return {name for name in files_in(folder) if not name.endswith("lock") and not name.startswith((".comp", ".accel"))}


def _size(path: Path) -> int:
    """A server that still runs may have removed it."""
    with suppress(FileNotFoundError):
        return path.lstat().st_size
    return 0


class RecordedRun(Follower):
    def __init__(self, settings: WarmSettings, packages: Path, scratch: Path) -> None:
        self._settings = settings
        self._packages = packages
        self._scratch = scratch
        self._folder = scratch / "recording"
        self._folder.mkdir()
        self._tails: dict[Path, Tail] = {}
        self._started = time.monotonic()
        self._first_call_at: float | None = None
        self._has_explained = False
        self.calls = 0
        self.lost_processes = 0

    def record(self, caches: ProgramCaches, seed: int) -> Ending:
        settings = self._settings
        request = Request(
            str(self._folder),
            str(self._packages),
            list(settings.engines or ENGINE_NAMES),
            settings.needed_speedup(),
            settings.budget_s,
            settings.check,
            seed,
            os.getpid(),
            settings.precision,
            settings.speculate,
            build_variables={name: os.environ.get(name) for name in _BUILD_VARIABLES},
        )
        variables = {**caches.variables(), BUILD_VARIABLE: json.dumps(asdict(request))}
        task = events.Task("recording the program", 1)
        with input_kept(self._scratch) if settings.compare else nullcontext() as stdin:
            ending = run_program(settings, variables, self._scratch, self, stdin)
        task.advance()
        if ending.exit_code:
            raise Failed(f"{settings.script} ended with exit code {ending.exit_code}; run.log has its output")
        return ending

    def build(self) -> list[Findings]:
        (self._folder / findings.GO).touch()
        self._wait_for(self._builders())
        found = []
        for log in sorted(self._folder.glob("*.log")):
            if _is_done(log):
                found.append(typed.build(Findings, json.loads(log.with_suffix(findings.FINDINGS).read_bytes())))
            elif log.with_suffix(findings.NOTICE).exists():
                raise Failed(_CRASHED)
            else:
                self.lost_processes += 1
        return found

    def close(self) -> None:
        for pid in self.own_processes():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(os.getpgid(pid), signal.SIGKILL)

    def compare(self, result: WarmResult, processes: list[Findings]) -> None:
        """Runs the program without and with its packages."""
        classes = sorted({name for name, _ in read_counts(self._folder)})
        timed = ExecSettings(None, allowed=result.allow, timed_classes=classes)
        plain, plain_call_s = self._timed_run(timed)
        if code := plain.exit_code:
            result.notes.append(f"A second run of the program ended with exit code {code}, so nothing was compared.")
            return
        served, served_call_s = self._timed_run(replace(timed, packages_folder=str(self._packages)))
        if served.exit_code:
            new = {module.package for process in processes for module in process.modules if module.is_new}
            for name in new.intersection(result.packages or ()):
                shutil.rmtree(self._packages / str(name))
            cause = f"the program ended with exit code {served.exit_code} under exec, and not without it"
            raise Failed(f"{cause}, so the packages that it has built were removed; run.log has its output")
        steady_speedup = plain_call_s / served_call_s if plain_call_s and served_call_s else None
        before, after = (run.output.read_text(errors="replace").splitlines() for run in (plain, served))
        # The first two lines name the files.
        lines = itertools.islice(difflib.unified_diff(before, after, n=0, lineterm=""), 2, None)
        shown = itertools.islice((line[:_LINE_WIDTH] for line in lines if not line.startswith("@@")), _LINES_SHOWN)
        result.program = ProgramRuns(plain.seconds, served.seconds, steady_speedup, before == after, list(shown))

    def _timed_run(self, features: ExecSettings) -> tuple[Ending, float | None]:
        """With the mean time from the end of one outermost call to the end of the next, without first calls."""
        counters = self._scratch / ("with" if features.packages_folder else "without")
        counters.mkdir()
        task = events.Task(f"running the program {counters.name} exec", 1)
        features = replace(features, report_folder=str(counters))
        with (self._scratch / _INPUT).open("rb") as stdin:
            ending = run_program(self._settings, features.variables(), self._scratch, Follower(), stdin)
        task.advance()
        totals = read_counts(counters)
        calls = totals["steady", "calls"]
        return ending, totals["steady", "ns"] / calls / 1e9 if calls >= _MIN_STEADY_CALLS else None

    def catch_up(self) -> int:
        for path in self._folder.glob(f"*{findings.OUTPUT}"):
            self._tails.setdefault(path, Tail(path)).copy_to_log()
        for path in self._folder.glob(f"*{findings.EVENTS}"):
            for line in self._tails.setdefault(path, Tail(path)).new_lines():
                events.send(**json.loads(line))
        self.calls = read_counts(self._folder).total()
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
        # A program that builds in place as it exits is not a server, and must get the time to end afterwards.
        built = (path.stat().st_mtime for path in self._folder.glob(f"*{findings.FINDINGS}"))
        return not self._builders(is_fork=False) and time.time() > max(built, default=0) + _EXIT_S

    def before_ending(self) -> None:
        (self._folder / findings.STOP).touch()
        deadline = time.monotonic() + _HAND_OVER_S
        while time.monotonic() < deadline and any(
            _is_running(pid_of(log)) and not log.with_suffix(findings.NOTICE).exists()
            for log in self._folder.glob("*.log")
        ):
            time.sleep(_POLL_S)
        self._wait_for(self._builders(is_fork=False))

    def own_processes(self) -> Collection[int]:
        return self._builders(is_fork=True).values()

    def _builders(self, *, is_fork: bool | None = None) -> dict[Path, int]:
        """The ids of the processes that have yet to finish building, by their notices. By default of both kinds."""
        notices = {path: json.loads(path.read_bytes()) for path in self._folder.glob(f"*{findings.NOTICE}")}
        waiting = {path: notice for path, notice in notices.items() if not _is_done(path)}
        return {path: notice["pid"] for path, notice in waiting.items() if is_fork in (None, notice["is_fork"])}

    def _wait_for(self, builders: dict[Path, int]) -> None:
        while any(_is_running(pid) and not _is_done(notice) for notice, pid in builders.items()):
            time.sleep(_POLL_S)
            self.catch_up()
        self.catch_up()


def _is_done(path: Path) -> bool:
    return path.with_suffix(findings.FINDINGS).exists()


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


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
