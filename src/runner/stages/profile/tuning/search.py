"""Tries the plausible changes one after another, each on top of those that were kept, and then measures the whole."""

import dataclasses
import math
import os
import statistics
import time
from pathlib import Path
from typing import Any

from runner.backends.fingerprint import host_facts
from runner.display.numbers import duration
from runner.errors import Failed
from runner.formats.files import csv_text, hash_path, write_text
from runner.formats.tuning_file import Tuning
from runner.inject.changes.change import Change, Proposal, Seen
from runner.inject.changes.registry import CHANGES
from runner.stages.profile.capture.accelerate_command import script_file
from runner.stages.profile.capture.run_training import OutOfTime
from runner.stages.profile.job import ProfileJob
from runner.stages.profile.result import MAX_STARTS, TRIALS_FILE, ProfileResult, TrialResult, TuningResult
from runner.stages.profile.tuning import same_training
from runner.stages.profile.tuning.trials import Run, Trials, speedup_of
from runner.tuning.benchmark import Speedup

_BUDGET_S, _BUDGET_STARTS = 260.0, 14
# A trial times steps for about this long.
_TIMED_S, _MIN_STEPS, _MAX_STEPS = 3.0, 14, 200
# A change is tried if it may save this share of the step, and kept if it reaches this speed-up.
_MIN_SAVING, _MIN_SPEEDUP = 0.02, 1.03
# If a change should save this much and its trial shows nothing, other load may have disturbed that trial.
_LARGE_SAVING_PCT = 20
# Above this, the first pair of runs is enough. The closing measurement still has to confirm it.
_CLEAR_SPEEDUP = 1.25
# The first run, its repeat, and a second pair.
_MAX_TRIAL_STARTS = 4
_CLOSING_PAIRS, _MAX_CLOSING_PAIRS = 3, 5
_NOT_REPEATABLE = "two plain runs from one seed get different batches or random numbers, so it cannot be checked"


def tune(job: ProfileJob, run_dir: Path, profile: ProfileResult, started: float) -> TuningResult:
    step_s = (profile.step_us or profile.mean_step["step_us"]) / 1e6
    steps = min(max(round(_TIMED_S / step_s), _MIN_STEPS), _MAX_STEPS)
    search = _Search(job, Trials(job, run_dir, steps), profile, started)
    result = search.run()
    file = script_file(job.profile)
    torch = search.plain[0].observed[0]["torch"]
    script = str(job.profile.script)
    Tuning(search.kept, result.speedup, script, hash_path(file) if file else None, host_facts(), torch).write(run_dir)
    columns = [field.name for field in dataclasses.fields(TrialResult)]
    write_text(run_dir / TRIALS_FILE, csv_text([columns, *map(dataclasses.astuple, result.trials)]))
    return result


class _Search:
    def __init__(self, job: ProfileJob, trials: Trials, profile: ProfileResult, started: float) -> None:
        self._job, self._trials, self._profile = job, trials, profile
        self.plain = [trials.run(f"plain run {number}", {}) for number in (1, 2)]
        self._start_s = statistics.fmean(run.seconds for run in self.plain)
        self._deadline = started + (job.profile.budget_s or max(_BUDGET_S, _BUDGET_STARTS * self._start_s))
        self.kept: dict[str, Any] = {}
        # The runs with the kept changes, and the run whose numbers a trial must repeat.
        self._best, self._reference = list(self.plain), self.plain[0]
        self._is_16_bit = self.plain[0].observed[0]["facts"]["is_16_bit"]
        self._result = TuningResult(plain_step_us=1e6 * statistics.fmean(run.step_s for run in self.plain))

    def run(self) -> TuningResult:
        untried = dict(CHANGES)
        while proposals := self._proposals(untried):
            name = max(proposals, key=lambda name: proposals[name].saving)
            self._result.trials.append(self._try(untried.pop(name), proposals[name]))
        if self.kept:
            self._measure_all()
        self._result.kept, self._result.starts = list(self.kept), self._trials.starts
        return self._result

    def _proposals(self, changes: dict[str, Change]) -> dict[str, Proposal]:
        """They are made anew after each trial: a loader that no longer stalls leaves a larger share to the rest."""
        latest, mean_step = self._best[-1], self._profile.mean_step
        busy_us = max(mean_step["step_us"] - mean_step["data_loading_us"], 1.0)
        busy_share = 1 - latest.loading_share
        shares = {name.removesuffix("_us"): busy_share * time_us / busy_us for name, time_us in mean_step.items()}
        world_size = self._profile.world_size
        cores = max(len(os.sched_getaffinity(0)) // world_size, 1)
        facts = dict(self.plain[0].observed[0]["facts"])
        for value in self.kept.values():
            if isinstance(value, dict) and "settings" in value:
                facts["loader"] = {**facts["loader"], **value["settings"]}
                facts["loader"]["prefetch_factor"] = facts["loader"]["prefetch_factor"] or 2
        seen = Seen(shares, latest.loading_share, world_size=world_size, cores=cores, **facts)
        proposals = {name: change.propose(seen) for name, change in changes.items()}
        return {name: found for name, found in proposals.items() if found and found.saving >= _MIN_SAVING}

    def _try(self, change: Change, proposal: Proposal) -> TrialResult:
        trial = TrialResult(change.name, "not tried", "", proposal.source, round(100 * proposal.saving, 1))
        # The closing measurement keeps its share of the budget.
        closing_starts = 2 * _CLOSING_PAIRS
        deadline = self._deadline - closing_starts * self._start_s
        has_starts = self._trials.starts + _MAX_TRIAL_STARTS + closing_starts <= MAX_STARTS
        if change.lowers_precision and change.name not in self._job.profile.allow:
            trial.reason = f"it changes the numbers; profile.allow=[{change.name}] tries it"
        elif not all(map(same_training.has_same_data, *(run.observed for run in self.plain))):
            trial.reason = _NOT_REPEATABLE
        elif time.monotonic() + self._start_s + change.start_up_s > deadline or not has_starts:
            trial.reason = f"it takes about {duration(self._start_s + change.start_up_s)}; raise profile.budget_s"
        else:
            try:
                self._run_trial(change, {**self.kept, change.name: proposal.value}, trial, deadline)
            except OutOfTime:
                trial.reason = "the budget ended it; raise profile.budget_s"
            except Failed as error:
                trial.outcome, trial.reason = "failed", f"the script fails with it: {error}"
        return trial

    def _run_trial(self, change: Change, changes: dict[str, Any], trial: TrialResult, deadline: float) -> None:
        first = self._trials.run(f"trying {change.name}", changes, deadline)
        # The quicker run counts, so that one that was disturbed makes no change look good.
        before = min(self._best, key=lambda run: run.step_s)
        is_faster = before.step_s / first.step_s >= _MIN_SPEEDUP
        if not is_faster and trial.expected_pct >= _LARGE_SAVING_PCT and not change.start_up_s:
            second = self._trials.run(f"trying {change.name} once more", changes, deadline)
            first = min(first, second, key=lambda run: run.step_s)
        pairs = [(before, first)]
        self._note_speed(trial, pairs)
        problem, has_other_numbers = self._why_different(change, first)
        if problem:
            trial.outcome, trial.reason = "rejected", problem
            return
        # A single run without the change may have been a disturbed one.
        is_clear = speedup_of(pairs).low >= _CLEAR_SPEEDUP and len(self._best) > 1
        if speedup_of(pairs).median >= _MIN_SPEEDUP and not is_clear:
            again = self._trials.run(f"again without {change.name}", self.kept, deadline)
            self._best.append(again)
            pairs.append((again, self._trials.run(f"again with {change.name}", changes, deadline)))
            self._note_speed(trial, pairs)
        if not speedup_of(pairs).reaches(_MIN_SPEEDUP):
            trial.outcome = "not faster"
            trial.reason = "it is slower" if speedup_of(pairs).high < 1 else "its effect is within the noise"
            return
        trial.outcome, self.kept, self._best = "kept", changes, [after for _, after in pairs]
        if has_other_numbers:
            self._reference = first
            self._is_16_bit = self._is_16_bit or change.lowers_precision

    def _note_speed(self, trial: TrialResult, pairs: list[tuple[Run, Run]]) -> None:
        speedup, (before, first) = speedup_of(pairs), pairs[0]
        trial.speedup, trial.speedup_low, trial.speedup_high = _rounded(speedup)
        extra_s = first.start_up_s - max(run.start_up_s for run in self._best)
        # A start varies by about this much.
        if extra_s > max(1.0, 0.2 * before.start_up_s):
            trial.start_up_s, saved_s = round(extra_s, 1), before.step_s * (1 - 1 / speedup.median)
            trial.pays_off_steps = math.ceil(extra_s / saved_s) if saved_s > 0 else None

    def _why_different(self, change: Change, run: Run) -> tuple[str | None, bool]:
        """Also whether its numbers are others than the reference's, with the user's permission."""
        limits = same_training.HALF if self._is_16_bit else same_training.FLOAT32
        if change.lowers_precision:
            limits = same_training.LOWER_PRECISION
        ranks = list(zip(self._reference.observed, run.observed, *(one.observed for one in self.plain), strict=True))
        problems = [same_training.why_different(wanted, got, (one, other), limits) for wanted, got, one, other in ranks]
        problem = next(filter(None, problems), None)
        if problem != same_training.OTHER_BATCHES or change.name != "workers":
            return problem, change.lowers_precision
        if change.name not in self._job.profile.allow:
            return f"{problem}; profile.allow=[workers] accepts other random augmentations", False
        return next(filter(None, (same_training.why_unlike(wanted, got) for wanted, got, *_ in ranks)), None), True

    def _measure_all(self) -> None:
        """On new runs, since those that chose the changes were the lucky ones."""
        pairs: list[tuple[Run, Run]] = []
        while len(pairs) < _CLOSING_PAIRS or self._needs_another_pair(pairs):
            ways = [("plain", {}), ("tuned", self.kept)]
            # The order alternates, so a drift of the machine hits both alike.
            order = reversed(ways) if len(pairs) % 2 else ways
            runs = {name: self._trials.run(f"measuring, {name} {len(pairs) + 1}", changes) for name, changes in order}
            pairs.append((runs["plain"], runs["tuned"]))
        result, speedup = self._result, speedup_of(pairs)
        if speedup.reaches(_MIN_SPEEDUP):
            result.speedup, result.speedup_low, result.speedup_high = _rounded(speedup)
            means = (statistics.geometric_mean(run.step_s for run in runs) for runs in zip(*pairs, strict=True))
            result.plain_step_us, result.tuned_step_us = (1e6 * mean for mean in means)
            return
        for trial in result.trials:
            if trial.change in self.kept:
                trial.outcome = "not faster"
                trial.reason = f"the closing runs did not confirm it ({speedup.low:.2f}× to {speedup.high:.2f}×)"
        self.kept = {}

    def _needs_another_pair(self, pairs: list[tuple[Run, Run]]) -> bool:
        speedup = speedup_of(pairs)
        is_unsure = speedup.median >= _MIN_SPEEDUP and (speedup.low <= 1 or speedup.high > 1.1 * speedup.median)
        has_time = time.monotonic() + 2 * self._start_s < self._deadline and self._trials.starts + 2 <= MAX_STARTS
        return is_unsure and has_time and len(pairs) < _MAX_CLOSING_PAIRS


def _rounded(speedup: Speedup) -> tuple[float, float, float]:
    return round(speedup.median, 3), round(speedup.low, 3), round(speedup.high, 3)
