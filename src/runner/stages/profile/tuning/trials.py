"""Runs the script for a few steps with some changes, and compares the step times of such runs."""

import dataclasses
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.building.speedup import Speedup
from runner.errors import Failed
from runner.inject.environment import ExecSettings
from runner.inject.profiling import step_times
from runner.inject.profiling.step_times import HostStep
from runner.stages.profile.capture.run_training import OutOfTime, Trial, run_script
from runner.stages.profile.findings.advice import Facts
from runner.stages.profile.job import ProfileJob
from runner.stages.profile.result import MAX_STARTS
from runner.stages.profile.tuning.same_training import Observed
from runner.workload.settings import ProfilerSettings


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


class Trials:
    def __init__(self, job: ProfileJob, run_dir: Path, steps: int) -> None:
        window = ProfilerSettings(wait=max(steps - 2, 0), warmup=0, active=1)
        self._job, self._run_dir = dataclasses.replace(job, profiler=window), run_dir
        self.starts = 1

    def run(self, label: str, changes: dict[str, Any], deadline: float = math.inf) -> Run:
        """Raises `Failed` if the script does, and `OutOfTime` at the deadline."""
        if self.starts >= MAX_STARTS:
            raise OutOfTime
        self.starts += 1
        variables = {**ExecSettings(None, changes=changes).variables(), "PYTHONHASHSEED": "0"}
        started = time.time()
        statuses = run_script(self._job, self._run_dir, Trial(label, variables, deadline))[0]
        ranks = [status for _, status in sorted(statuses.ranks.items())]
        if ranks[0]["own_profiler"] or not all(status.get("observed", {}).get("steps") for status in ranks):
            raise Failed("tune_training needs a script that steps a torch.optim.Optimizer, and runs no profiler itself")
        steps = [HostStep(*step) for step in ranks[0]["host_steps"]]
        found = step_times.measure(steps, Facts.from_status(ranks[0]["facts"]).loader or step_times.Loader())
        if found is None:
            raise Failed(f"the script makes {ranks[0]['step']} steps, which is too few to time; let it run for longer")
        first = steps[: step_times.FIRST_STEPS]
        start_up_s = ranks[0]["first_step_at"] - started + sum(step.seconds for step in first)
        return Run(
            found.mean_s,
            found.error_s,
            loading_share=sum(step.loading_s for step in found.steps) / sum(step.seconds for step in found.steps),
            start_up_s=start_up_s - (1 + len(first)) * found.mean_s,
            seconds=time.time() - started,
            observed=[status["observed"] for status in ranks],
        )


def speedup_of(pairs: Sequence[tuple[Run, Run]]) -> Speedup:
    """Each pair is a run without a change and one with it. The interval has the noise between runs and within them."""
    ratios = [math.log(before.step_s / after.step_s) for before, after in pairs]
    within = math.hypot(*(run.error_s / run.step_s for pair in pairs for run in pair)) / len(pairs)
    between = step_times.mean_and_error(ratios)[1] if len(pairs) > 2 else 0.0
    mean = statistics.fmean(ratios)
    low, high = mean - max(within, between), mean + max(within, between)
    return Speedup(*map(math.exp, (mean, min(low, *ratios), max(high, *ratios))))
