"""Runs a script for a few steps, and compares step times: inside one process where it can, or between processes."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.building.speedup import Speedup
from runner.errors import Failed
from runner.inject.environment import ExecSettings
from runner.inject.profiling import step_times
from runner.inject.profiling.step_times import HostStep
from runner.stages.profile.capture.run_training import Facts, OutOfTime, Trial, run_script
from runner.stages.profile.job import ProfileJob
from runner.stages.profile.result import MAX_STARTS
from runner.stages.profile.tuning.same_training import Observed
from runner.workload.settings import ProfilerSettings

# The step times of two processes that run the same differ by up to this share, however even the steps of each are.
_BETWEEN_PROCESSES = 0.12
# Steps in turns show surely whether a change gains. How much it gains varies by this share with the machine's state.
_OF_THE_GAIN = 0.15
_WANTED_TURNS = 8
_MIN_TURNS = 3
Changes = dict[str, Any]


@dataclass(frozen=True)
class Run:
    # The mean of the steady steps, and half the width of its 90% interval.
    step_s: float
    error_s: float
    loading_share: float
    # From the launch to the steady steps, without the time that the steps until then would take at the steady pace.
    start_up_s: float
    # Of the whole run.
    seconds: float
    # For each rank.
    observed: list[Observed]
    # Which start of the script this was.
    process: int = 0
    # After how many steps the slow ones come back.
    period: int = 1


class Trials:
    """A run raises `Failed` if the script does, and `OutOfTime` at the deadline."""

    def __init__(self, job: ProfileJob, run_dir: Path, steps: int) -> None:
        self._job = job
        self._run_dir = run_dir
        self._steps = steps
        self.starts = 1

    def run(self, label: str, changes: Changes, deadline: float = math.inf, *, are_off: bool = False) -> Run:
        return self._start(label, changes, [list(changes) if are_off else []], deadline)[0]

    def in_turns(self, label: str, ways: Sequence[Changes], deadline: float = math.inf) -> list[Run]:
        """One process takes each way for a step. The first has the changes of all, and the last is the base."""
        switched_off = [[name for name in ways[0] if name not in changes] for changes in ways]
        run, steps = self._start(label, ways[0], switched_off, deadline)
        taken = [(way, steps[step].seconds) for step, way in sorted(run.observed[0]["ways"]) if step < len(steps)]
        turns = [dict(taken[start : start + len(ways)]) for start in range(0, len(taken) - len(ways) + 1, len(ways))]
        if len(turns) < _MIN_TURNS:
            raise Failed(f"the script makes {len(steps) + 1} steps, which is too few to time; let it run for longer")
        # A way's first step may search for kernels.
        turns = turns[1:] if len(turns) > _MIN_TURNS else turns
        base_s = statistics.median(turn[len(ways) - 1] for turn in turns)
        runs = []
        for way in range(len(ways)):
            speedup = Speedup.of([turn[len(ways) - 1] / turn[way] for turn in turns])
            step_s = base_s / speedup.median
            error_s = step_s * math.log(speedup.high / speedup.low) / 2
            runs.append(replace(run, step_s=step_s, error_s=error_s))
        return runs

    def _start(
        self, label: str, changes: Changes, ways: list[list[str]], deadline: float
    ) -> tuple[Run, list[HostStep]]:
        if self.starts >= MAX_STARTS:
            raise OutOfTime
        self.starts += 1
        window = ProfilerSettings(wait=max(self._steps - 2, _WANTED_TURNS * len(ways)), warmup=0, active=1)
        job = replace(self._job, profiler=window)
        variables = {**ExecSettings(None, changes=changes).variables(), "PYTHONHASHSEED": "0"}
        started = time.time()
        statuses = run_script(job, self._run_dir, Trial(label, variables, ways, deadline))[0]
        ranks = list(statuses.ranks.values())
        if ranks[0]["own_profiler"] or not all(status.get("observed", {}).get("steps") for status in ranks):
            raise Failed("tune_training needs a script that steps a torch.optim.Optimizer, and runs no profiler itself")
        steps = [HostStep(*step) for step in ranks[0]["host_steps"]]
        found = step_times.measure(steps, Facts.from_status(ranks[0]["facts"]).loader or step_times.Loader())
        if found is None:
            raise Failed(f"the script makes {ranks[0]['step']} steps, which is too few to time; let it run for longer")
        first = steps[: step_times.FIRST_STEPS]
        start_up_s = ranks[0]["first_step_at"] - started + sum(step.seconds for step in first)
        run = Run(
            found.mean_s,
            found.error_s,
            loading_share=sum(step.loading_s for step in found.steps) / sum(step.seconds for step in found.steps),
            start_up_s=start_up_s - (1 + len(first)) * found.mean_s,
            seconds=time.time() - started,
            observed=[status["observed"] for status in ranks],
            process=self.starts,
            period=found.period,
        )
        return run, steps


def speedup_of(pairs: Sequence[tuple[Run, Run]]) -> Speedup:
    """Each pair is a run without a change and one with it. The interval has the noise between runs and within them."""
    ratios = [math.log(before.step_s / after.step_s) for before, after in pairs]
    mean = statistics.fmean(ratios)
    errors = [run.error_s / run.step_s for pair in pairs for run in pair]
    errors += [_BETWEEN_PROCESSES for before, after in pairs if before.process != after.process]
    error = math.hypot(*errors) / len(pairs)
    if len(pairs) > 2:
        error = max(error, step_times.mean_and_error(ratios)[1])
    error = math.hypot(error, _OF_THE_GAIN * mean)
    return Speedup(*map(math.exp, (mean, min(mean - error, *ratios), max(mean + error, *ratios))))
