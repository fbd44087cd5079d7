"""What the program's processes say of themselves, and whether that is a whole recording."""

import json
import re
import signal
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import Failed, Refused
from runner.stages.profile.job import ProfileJob

# How the launcher reports a process that a signal ended: one of several, or the only one.
_KILLED = re.compile(r"\(local_rank: (\d+)\)\s+exitcode\s*: -(\d+)|died with <Signals\.\w+: (\d+)")

Status = dict[str, Any]


@dataclass(frozen=True)
class Statuses:
    # One for each process that imported torch.
    all: list[Status]

    @classmethod
    def read(cls, folder: Path) -> "Statuses":
        return cls([json.loads(path.read_bytes()) for path in folder.glob("*.json")])

    @property
    def ranks(self) -> dict[int, Status]:
        return {status["rank"]: status for status in self.all if status["is_rank"]}

    @property
    def first_processes(self) -> list[Status]:
        """Those that accelerate started."""
        return sorted((status for status in self.all if status["is_first"]), key=lambda status: status["rank"])

    def are_all_done(self) -> bool:
        return bool(self.ranks) and all(status["done"] for status in self.ranks.values())

    def have_all_windows(self) -> bool:
        return bool(self.ranks) and all(status["has_window"] or status["done"] for status in self.ranks.values())

    def is_guessing(self) -> bool:
        return any(status.get("guessed_module") for status in self.ranks.values())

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
        causes += [
            f"rank {status['rank']} failed: {status['error']} (run.log has its traceback)" for status in errors[:1]
        ]
        if causes and job.profile.world_size == 1 and re.search(r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'", causes[0]):
            causes.append("a single process is not given that variable: set it in profile.env, or use profile.nproc=2")
        if code and causes:
            raise Failed("; ".join(causes))
        if code:
            lines = [
                line.strip()
                for line in output.partition("Traceback (most recent")[0].splitlines() or output.splitlines()
            ]
            cause = next((line for line in reversed(lines) if re.search(r"\w", line)), "")
            raise Failed(f"accelerate launch ended with exit code {code}: {cause[:400]}")

    def raise_if_unrecorded(self, job: ProfileJob) -> None:
        needed, ranks, settings = job.profiler.updates_needed, self.ranks, job.profile
        if settings.nproc > 1 and any(status.get("same_rank") for status in self.all):
            raise Failed(
                "two processes have the same rank: the script starts its own ranks, so leave out profile.nproc"
            )
        # Checked before the ranks are counted: with no process group, one may finish before the next has started.
        for rank, status in sorted(ranks.items()):
            if settings.world_size > 1 and status["world_size"] != settings.world_size:
                raise Failed(
                    f"rank {rank} ran in a world of {status['world_size']}, not {settings.world_size}: "
                    "the script joined no process group, so its processes trained apart"
                )
        if len(self.first_processes) != settings.nproc:
            raise Failed(f"{len(self.first_processes)} of {settings.nproc} processes started")
        steps = f"calls of {settings.step_module}" if settings.step_module else "optimizer steps"
        silent = [
            status["rank"] for status in self.first_processes if status["rank"] not in ranks and settings.world_size > 1
        ]
        if silent or not ranks:
            who = f"rank {silent[0]}" if silent else "the program"
            raise Failed(f"{who} made 0 {steps}, and the schedule needs {needed}: {self.what_was_seen(job)}")
        for rank, status in sorted(ranks.items()):
            if status["updates"] < needed and not (status["own_profiler"] and status["recorded"]):
                if guessed := status.get("guessed_module"):
                    raise Failed(
                        f"the program has no optimizer, and called {guessed} {self.calls_seen()[guessed]} times. "
                        f"With profile.step_module={guessed} the schedule needs {needed} (profiler=quick needs 5)"
                    )
                raise Failed(
                    f"rank {rank} made {status['updates']} {steps}, and the schedule needs {needed}: "
                    "run for longer, or shorten it (profiler=quick needs 5)"
                )
