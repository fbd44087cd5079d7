"""Running the training under accelerate, until it has given the steps that are needed."""

import functools
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter, deque
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from runner.backends.registry import BACKENDS
from runner.errors import Failed, Refused, refusing
from runner.file_protection.put_back import Restored
from runner.formats.files import scratch_folder
from runner.inject.environment import with_injection
from runner.inject.profiling.step_times import BACKWARD_PASSES, HostStep, Loader
from runner.inject.variables import PROFILE_PLAN_VARIABLE, USERS_MODULES_VARIABLE
from runner.process import events
from runner.process.descendants import Program, start_dir
from runner.stages.profile.capture.protect_files import Protection
from runner.stages.profile.job import ProfileJob
from runner.stages.profile.result import TRACES_FOLDER
from runner.workload.settings import ProfilerSettings

# How the launcher reports a process that a signal ended: one of several, or the only one.
_KILLED = re.compile(r"\(local_rank: (\d+)\)\s+exitcode\s*: -(\d+)|died with <Signals\.\w+: (\d+)")

Status = dict[str, Any]
_LOAD_SAMPLE_S = 0.2
_GRACE_S = 1.0
# A program whose steps were guessed from its calls gets this long to make an optimizer after all.
_WAIT_FOR_OPTIMIZER_S = 30.0
# With no progress for this long, what has been seen is said, and a program that can give no more is ended.
_PATIENCE_S = 60.0
_MANY_CALLS = 100
_SHORTEST_WINDOW = ProfilerSettings(wait=0, warmup=0, active=1)


class Statuses:
    """What the program's processes say of themselves, and whether that is a whole recording."""

    def __init__(self, folder: Path) -> None:
        # One for each process that imported torch.
        self.all: list[Status] = [json.loads(path.read_bytes()) for path in folder.glob("*.json")]
        by_rank = sorted(self.all, key=lambda status: status["rank"])
        self.ranks = {status["rank"]: status for status in by_rank if status["is_rank"]}
        self.first_processes = [status for status in by_rank if status["is_first"]]

    def are_all_done(self) -> bool:
        return bool(self.ranks) and all(status["done"] for status in self.ranks.values())

    def have_all_windows(self) -> bool:
        return bool(self.ranks) and all(status["has_window"] or status["done"] for status in self.ranks.values())

    def is_guessing(self) -> bool:
        """Calls of a module may be only an evaluation before the training."""
        return any(status.get("guessed_module") not in (None, BACKWARD_PASSES) for status in self.ranks.values())

    def are_stuck(self, job: ProfileJob) -> bool:
        """A rank that has all its steps waits for the others, which may never make one."""
        has_all = any(status["updates"] >= job.profiler.updates_needed for status in self.ranks.values())
        return has_all and len(self.ranks) < job.profile.nproc and not job.profile.keep_going

    def calls_seen(self) -> Counter[str]:
        return sum((Counter(status["modules_seen"]) for status in self.all), Counter())

    def what_was_seen(self, job: ProfileJob) -> str:
        seen = self.calls_seen().most_common(5)
        if seen:
            listed = ", ".join(f"{name} ({calls:,}×)" for name, calls in seen)
            return f"it called {listed}; profile.step_module={seen[0][0]} makes each call of that a step"
        if any(status.get("has_optimizer") for status in self.all):
            return "it made an optimizer, which did not step; for inference, name a class in profile.step_module"
        if all(status.get("runs_a_command") for status in self.all):
            return (
                "none of its Python processes imported torch with our hook. A wrapper that sets PYTHONPATH must "
                "keep the old value in it, and must not run python with -I, -E or -S"
            )
        return "it called no torch.nn.Module and made no torch.optim.Optimizer; profile.step_module names a class"

    def raise_if_crashed(self, job: ProfileJob, code: int, output: str) -> None:
        for status in self.all:
            if status.get("refused"):
                raise Refused(status["refused"])
        if not self.all and (lacking := re.search(r"No module named '?(accelerate|torch)\b", output)):
            raise Refused(f"the training environment has no {lacking[1]}; profile.python chooses another")
        first_rank = job.profile.machine_rank * job.profile.nproc
        ended = {first_rank + int(rank or 0): int(number or alone) for rank, number, alone in _KILLED.findall(output)}
        # The launcher ends the other ranks with SIGTERM, unless they fail first for having lost their peer.
        killed = [(rank, number) for rank, number in ended.items() if number != signal.SIGTERM]
        causes = [f"rank {rank} was killed by {signal.Signals(number).name}" for rank, number in killed[:1]]
        errors = sorted((status for status in self.all if status.get("error")), key=lambda status: status["failed_at"])
        if errors:
            causes.append(f"rank {errors[0]['rank']} failed: {errors[0]['error']} (run.log has its traceback)")
        if causes and job.profile.world_size == 1 and re.search(r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'", causes[0]):
            causes.append("a single process is not given that variable: set it in profile.env, or use profile.nproc=2")
        if code and causes:
            raise Failed("; ".join(causes))
        if code:
            lines = output.partition("Traceback (most recent")[0].splitlines() or output.splitlines()
            cause = next((line.strip() for line in reversed(lines) if re.search(r"\w", line)), "")
            raise Failed(f"accelerate launch ended with exit code {code}: {cause[:400]}")

    def raise_if_unrecorded(self, job: ProfileJob) -> None:
        needed = job.profiler.updates_needed
        settings = job.profile
        if settings.nproc > 1 and any(status.get("same_rank") for status in self.all):
            raise Failed("two processes share a rank: the script starts its own ranks, so leave out profile.nproc")
        # Checked before the ranks are counted: with no process group, one may finish before the next has started.
        for rank, status in self.ranks.items():
            if settings.world_size > 1 and (world := status["world_size"]) != settings.world_size:
                cause = "the script joined no process group, so its processes trained apart"
                raise Failed(f"rank {rank} ran in a world of {world}, not {settings.world_size}: {cause}")
        if len(self.first_processes) != settings.nproc:
            raise Failed(f"{len(self.first_processes)} of {settings.nproc} processes started")
        steps = f"calls of {settings.step_module}" if settings.step_module else "optimizer steps"
        started = [status["rank"] for status in self.first_processes]
        silent = [rank for rank in started if rank not in self.ranks and settings.world_size > 1]
        if silent or not self.ranks:
            who = f"rank {silent[0]}" if silent else "the program"
            raise Failed(f"{who} made 0 {steps}, and the schedule needs {needed}: {self.what_was_seen(job)}")
        for rank, status in self.ranks.items():
            if status["updates"] < needed and not (status["own_profiler"] and status["recorded"]):
                if (guessed := status.get("guessed_module")) not in (None, BACKWARD_PASSES):
                    raise Failed(
                        f"the program has no optimizer, and called {guessed} {self.calls_seen()[guessed]} times. "
                        f"With profile.step_module={guessed} the schedule needs {needed} (profiler=quick needs 5)"
                    )
                advice = "run for longer, or shorten it (profiler=quick needs 5)"
                raise Failed(f"rank {rank} made {status['updates']} {steps}, and the schedule needs {needed}: {advice}")


@dataclass(frozen=True)
class Facts:
    """What a recorded script was seen to do. A trace alone tells none of this."""

    loader: Loader | None = None
    loader_function: str | None = None
    optimizer: dict[str, Any] = field(default_factory=dict)
    # The mean `length` of a batch's rows, the `longest` row's real tokens, and the `mean` row's.
    padding: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_status(cls, stored: dict[str, Any]) -> "Facts":
        return cls(**{**stored, "loader": stored["loader"] and Loader(*stored["loader"])})


@dataclass(frozen=True)
class Trial:
    label: str
    variables: dict[str, str]
    # For each way in which steps run in turns, the changes that are switched off.
    ways: list[list[str]]
    # By `time.monotonic`.
    deadline: float


class OutOfTime(Exception):
    pass


class Capture:
    """Runs the training under the profiler, and holds what its processes said of it."""

    def __init__(self, job: ProfileJob, run_dir: Path) -> None:
        self.folder = run_dir / TRACES_FOLDER
        if self.folder.exists():
            # Left by the attempt that this one resumes.
            shutil.rmtree(self.folder)
        self.folder.mkdir()
        load_pct = psutil.cpu_percent(_LOAD_SAMPLE_S)
        statuses, code, self.restored = run_script(job, run_dir)
        # The share of the machine's cores that other programs used just before or after.
        self.others_load = max(load_pct, psutil.cpu_percent(_LOAD_SAMPLE_S)) / 100
        ranks = statuses.ranks
        first = statuses.first_processes[0]
        lowest = ranks[min(ranks)]
        events.record(device=lowest["device"], training_versions=first["versions"], **first.get("provenance", {}))
        chosen = [rank for rank in ranks if job.profiler.ranks is None or rank in job.profiler.ranks]
        if not chosen:
            raise Failed(f"profiler.ranks names none of the ranks that ran, which are {min(ranks)} to {max(ranks)}")
        with_own_profiler = [rank for rank in chosen if ranks[rank]["own_profiler"]]
        self.notes: list[str] = lowest["notes"]
        if with_own_profiler:
            self.notes.insert(0, "The script ran its own profiler, and was given the schedule in variables.")
        if guessed := lowest.get("guessed_module"):
            advice = "profile.step_module chooses another class"
            self.notes.append(f"There is no optimizer, so each call of {guessed} is a step; {advice}.")
        self.world_size = lowest["world_size"]
        # None where the script's own profiler decided.
        self.steps = {rank: None if rank in with_own_profiler else ranks[rank]["recorded_steps"] for rank in chosen}
        self.peak_memory_gib = max(status["peak_bytes"] for status in ranks.values()) / 2**30
        self.host_steps = [HostStep(*step) for step in ranks[chosen[0]]["host_steps"]]
        self.facts = Facts.from_status(ranks[chosen[0]]["facts"])
        was_stopped = job.profile.script and (code is None or lowest.get("was_stopped"))
        self.stopped_at_step = lowest["step"] if was_stopped else None


def run_script(job: ProfileJob, run_dir: Path, trial: Trial | None = None) -> tuple[Statuses, int | None, Restored]:
    """With the exit code, or None if we ended the program."""
    with scratch_folder() as status_dir:
        code, output, restored = _launch(job, run_dir, status_dir, trial)
        statuses = Statuses(status_dir)
    if trial and code is None and not statuses.are_all_done() and time.monotonic() > trial.deadline:
        raise OutOfTime
    statuses.raise_if_crashed(job, code or 0, output)
    # A trial takes as many steps as the script has.
    statuses.raise_if_unrecorded(replace(job, profiler=_SHORTEST_WINDOW) if trial else job)
    return statuses, code, restored


def _launch(job: ProfileJob, run_dir: Path, status_dir: Path, trial: Trial | None) -> tuple[int | None, str, Restored]:
    """The exit code, or None if we ended the program, the end of its output, and what became of its files."""
    launch = job.launch(run_dir, str(_port(job)))
    wanted = {name: value for name, value in {**os.environ, **launch.variables}.items() if value is not None}
    wanted.update(trial.variables if trial else {})
    is_started_plainly = job.profile.world_size == 1 and not job.profile.accelerate_config
    plan = {
        "ways": trial.ways if trial else None,
        "has_all_threads": is_started_plainly and "OMP_NUM_THREADS" not in wanted,
        "status_dir": str(status_dir),
        "traces": str(run_dir / TRACES_FOLDER),
        "world_size": job.profile.world_size,
        "start_dir": str(start_dir()),
        "updates_needed": job.profiler.updates_needed,
        "runner_path": str(Path(__file__).parents[4]),
        "job": asdict(job),
        "devices": {name: asdict(backend.device) for name, backend in BACKENDS.items()},
    }
    # A file, because a variable holds at most 128 KiB.
    (status_dir / "plan").write_text(json.dumps(plan))
    is_protected = job.profile.script and not job.profile.keep_going
    protection = Protection(run_dir, launch.folder, [status_dir, Path(os.environ[USERS_MODULES_VARIABLE])], wanted)
    environment = with_injection(wanted, {PROFILE_PLAN_VARIABLE: str(status_dir / "plan")})
    # A pipe and not a file, which a wrapper script would empty with `> /dev/stderr`.
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    start = functools.partial(Program, launch.command, environment, ends_with_run=True, cwd=launch.folder, **pipes)
    tail: deque[str] = deque(maxlen=1000)

    def copy_output() -> None:
        for line in program.process.stdout or ():
            tail.append(line)
            sys.stdout.write(line)

    # A daemon: something that the script left running may keep the pipe open.
    copier = threading.Thread(target=copy_output, daemon=True)
    with protection.active() if is_protected else nullcontext():
        program = protection.start(start) if is_protected else start()
        copier.start()
        was_ended = True
        try:
            was_ended = _follow(job, program, status_dir, protection, trial)
        finally:
            # Nothing of the program may write any more when its files are put back.
            if was_ended or is_protected:
                program.end(_GRACE_S)
    copier.join(2)
    code = None if was_ended else program.process.returncode
    protection.raise_if_refused(has_crashed=bool(code))
    return code, "".join(list(tail)), protection.restored


def _follow(job: ProfileJob, program: Program, status_dir: Path, protection: Protection, trial: Trial | None) -> bool:
    """Returns whether the program is for us to end: it has given all that is needed, or never will."""
    needed = job.profiler.updates_needed
    task = events.Task(trial.label if trial else "training", needed)
    shown = 0
    progress_at = started_at = time.monotonic()
    done_at: float | None = None
    for _ in program.polls():
        statuses = Statuses(status_dir)
        now = time.monotonic()
        if protection.is_stopped or (trial and now > trial.deadline):
            return True
        updates = min((status["updates"] for status in statuses.ranks.values()), default=0)
        if not shown:
            started_at = now
        for done in range(shown + 1, min(updates, needed) + 1):
            # The script's set-up says nothing about the time of a step.
            task.advance((now - started_at) / done * (needed - done))
            progress_at = now
        shown = max(shown, updates)
        done_at = (done_at or now) if statuses.have_all_windows() and not job.profile.keep_going else None
        if done_at and (now - done_at > _WAIT_FOR_OPTIMIZER_S or not statuses.is_guessing()):
            if statuses.are_all_done():
                (status_dir / "all done").touch()
            # A server may never make another step.
            if any(status.get("is_waiting") for status in statuses.all) or now - done_at > _PATIENCE_S:
                return True
        elif not done_at and now - progress_at > _PATIENCE_S:
            progress_at = now
            if statuses.are_stuck(job):
                return True
            if not statuses.ranks:
                is_wrong_class = job.profile.step_module and statuses.calls_seen().total() > _MANY_CALLS
                if is_wrong_class:
                    return True
                events.say(f"no step yet: {statuses.what_was_seen(job)}")
    return False


def _port(job: ProfileJob) -> int:
    settings = job.profile
    if settings.world_size == 1 or settings.machine_rank:
        return settings.port or 0
    subject = f"profile.port={settings.port} cannot be used (null takes a free one)"
    with refusing(subject, OSError), socket.create_server(("127.0.0.1", settings.port or 0)) as probe:
        return int(probe.getsockname()[1])
