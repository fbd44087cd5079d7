"""Tries the plausible changes one after another, each on top of those that were faster, and then measures the whole.

A trial runs the script for a few steps. The changes that `exec` may apply by itself come first, and are kept. The
others are only offered.
"""

import dataclasses
import math
import os
import re
import statistics
import time
from pathlib import Path

from runner.backends.fingerprint import host_facts
from runner.building.speedup import Speedup
from runner.display.blocks import short_path
from runner.display.numbers import duration, size
from runner.errors import Failed
from runner.formats.consent import missing_consent
from runner.formats.files import csv_text, hash_path, write_text
from runner.formats.tuning_file import Tuning
from runner.inject.training_changes.change import Change, Proposal, Seen
from runner.inject.training_changes.registry import CHANGES, PROBED
from runner.inject.variables import USERS_MODULES_VARIABLE
from runner.stages.profile.capture.accelerate_command import script_file
from runner.stages.profile.capture.run_training import OutOfTime
from runner.stages.profile.job import ProfileJob
from runner.stages.profile.result import MAX_STARTS, TRIALS_FILE, ProfileResult, TrialResult, TuningResult
from runner.stages.profile.tuning import same_training
from runner.stages.profile.tuning.trials import Changes, Run, Trials, speedup_of

_BUDGET_S = 220.0
_BUDGET_STARTS = 17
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
_CLOSING_ROUNDS = 3
_MAX_CLOSING_ROUNDS = 5
_CLOSING_RUNS_IN_TURNS = 2
# Steps that wait for a loader depend on those before them, so they cannot take turns.
_MAX_LOADING_IN_TURNS = 0.1
_MIN_FREE_MEMORY_SHARE = 0.2
# These give dropout other shapes or strides.
_MAY_DRAW_OTHER_MASKS = ("channels_last", "padding", "sdpa")
_NOT_REPEATABLE = "two plain runs from one seed get different batches or random numbers, so it cannot be checked"


# One run of each way: "plain", "kept", and "offered", which has the kept changes too.
_Round = dict[str, Run]


def tune(job: ProfileJob, run_dir: Path, profile: ProfileResult, started: float) -> TuningResult:
    step_s = (profile.step_us or profile.mean_step["step_us"]) / 1e6
    steps = min(max(round(_TIMED_S / step_s), _MIN_STEPS), _MAX_STEPS)
    search = _Search(job, Trials(job, run_dir, steps), profile, started)
    result = search.run()
    file = script_file(job.profile)
    Tuning(
        changes=search.changes("kept"),
        speedup=result.speedup,
        script=str(job.profile.script),
        script_sha256=hash_path(file) if file else None,
        machine=host_facts(),
        torch=search.plain[0].observed[0]["torch"],
        offered=search.changes("offered"),
        allowed=list(job.profile.allow),
        other_masks=[name for name in search.accepted if name in search.other_masks],
    ).write(run_dir)
    imported = os.fsdecode(Path(os.environ[USERS_MODULES_VARIABLE]).read_bytes()).split("\0")
    sources = [path for path in (file, *map(Path, imported)) if path and path.suffix == ".py" and path.is_file()]
    for trial in result.trials:
        if trial.change in search.accepted:
            trial.place = find_place(CHANGES[trial.change], sources)
    columns = [field.name for field in dataclasses.fields(TrialResult)]
    write_text(run_dir / TRIALS_FILE, csv_text([columns, *map(dataclasses.astuple, result.trials)]))
    return result


def find_place(change: Change, sources: list[Path]) -> str | None:
    for pattern in change.places:
        for path in sources:
            for number, line in enumerate(path.read_text(errors="replace").split("\n"), start=1):
                if re.search(pattern, line.partition("#")[0]):
                    return f"{short_path(path)}:{number}"
    return None


class _Search:
    def __init__(self, job: ProfileJob, trials: Trials, profile: ProfileResult, started: float) -> None:
        self._job, self._trials, self._profile = job, trials, profile
        self.plain = [trials.run(f"plain run {number}", PROBED, are_off=True) for number in (1, 2)]
        self._start_s = statistics.fmean(run.seconds for run in self.plain)
        self._deadline = started + (job.profile.budget_s or max(_BUDGET_S, _BUDGET_STARTS * self._start_s))
        # Of each change that was once accepted. Its trial says whether it still is.
        self._values: Changes = {}
        # A guess, until each change's trial shows it.
        has_dropout = any(inputs for _, inputs in self.plain[0].observed[0]["masks"])
        self.other_masks = set(_MAY_DRAW_OTHER_MASKS if has_dropout else ())
        # The runs with all accepted changes, and the run whose numbers a trial must repeat.
        self._best, self._reference = list(self.plain), self.plain[0]
        self._limits = same_training.limits_for(self.plain[0].observed[0])
        self._result = TuningResult(plain_step_us=1e6 * statistics.fmean(run.step_s for run in self.plain))

    def run(self) -> TuningResult:
        untried = dict(CHANGES)
        while True:
            answers = {name: change.propose(self._seen()) for name, change in untried.items()}
            proposals = {name: answer for name, answer in answers.items() if isinstance(answer, Proposal)}
            savings = {name: found.saving for name, found in proposals.items() if found.saving >= _MIN_SAVING}
            if not savings:
                break
            name = min(savings, key=lambda name: (*self._reasons_to_wait(name), -savings[name]))
            self._result.trials.append(self._try(untried.pop(name), proposals[name]))
        for name, answer in answers.items():
            reason = answer if isinstance(answer, str) else f"it could save less than {_MIN_SAVING:.0%} of a step"
            self._result.trials.append(TrialResult(name, "not tried", reason, "", 0.0))
        if self.accepted:
            conclude(self._result, self._measure_all())
        self._result.kept = list(self.changes("kept"))
        self._result.offered = [name for name in self.changes("offered") if self._missing_consent(name)]
        needed = [consent for name in self._result.offered for consent in self._missing_consent(name)]
        self._result.allow = list(dict.fromkeys(needed))
        self._result.starts = self._trials.starts
        return self._result

    def changes(self, outcome: str) -> Changes:
        return {trial.change: self._values[trial.change] for trial in self._result.trials if trial.outcome == outcome}

    @property
    def accepted(self) -> Changes:
        return {**self.changes("kept"), **self.changes("offered")}

    def _missing_consent(self, name: str) -> list[str]:
        return missing_consent(name, self.other_masks, self._job.profile.allow)

    def _reasons_to_wait(self, name: str) -> tuple[bool, ...]:
        """A slow start would take the others' budget, and a lower precision would blur their checks."""
        return bool(self._missing_consent(name)), bool(CHANGES[name].start_up_s), CHANGES[name].lowers_precision

    def _is_offer(self, name: str) -> bool:
        """A change that is measured on top of an offered one may be slower without that."""
        return bool(self._missing_consent(name) or self.changes("offered"))

    def _can_take_turns(self, *names: str) -> bool:
        is_even = self.plain[0].period == 1 and self._best[-1].loading_share < _MAX_LOADING_IN_TURNS
        return is_even and all(CHANGES[name].is_switchable for name in names)

    def _seen(self) -> Seen:
        """It changes with each trial: a loader that no longer stalls leaves a larger share to the rest."""
        latest, mean_step = self._best[-1], self._profile.mean_step
        busy_us = max(mean_step["step_us"] - mean_step["data_loading_us"], 1.0)
        busy_share = 1 - latest.loading_share
        shares = {name.removesuffix("_us"): busy_share * time_us / busy_us for name, time_us in mean_step.items()}
        world_size = self._profile.world_size
        cores = max(len(os.sched_getaffinity(0)) // world_size, 1)
        facts = dict(self.plain[0].observed[0]["facts"])
        for value in self.accepted.values():
            if isinstance(value, dict) and "settings" in value:
                facts["loader"] = {**facts["loader"], **value["settings"]}
                facts["loader"]["prefetch_factor"] = facts["loader"]["prefetch_factor"] or 2
        return Seen(shares, latest.loading_share, world_size=world_size, cores=cores, **facts)

    def _try(self, change: Change, proposal: Proposal) -> TrialResult:
        trial = TrialResult(change.name, "not tried", "", proposal.source, round(100 * proposal.saving, 1))
        # The closing measurement keeps its share of the budget.
        ways = 3 if self.changes("kept") and self._is_offer(change.name) else 2
        closing_starts = ways * _CLOSING_ROUNDS
        if self._can_take_turns(*self.accepted, change.name):
            closing_starts = _CLOSING_RUNS_IN_TURNS + 1
        deadline = self._deadline - closing_starts * self._start_s
        has_starts = self._trials.starts + _MAX_TRIAL_STARTS + closing_starts <= MAX_STARTS
        if not all(map(same_training.has_same_data, *(run.observed for run in self.plain))):
            trial.reason = _NOT_REPEATABLE
        elif time.monotonic() + self._start_s + change.start_up_s > deadline or not has_starts:
            trial.reason = f"it takes about {duration(self._start_s + change.start_up_s)}; raise profile.budget_s"
        else:
            try:
                self._run_trial(change, {**self.accepted, change.name: proposal.value}, trial, deadline)
            except OutOfTime:
                trial.outcome = "not finished"
                trial.reason = "the budget ended it; raise profile.budget_s"
            except Failed as error:
                trial.outcome, trial.reason = "failed", f"the script fails with it: {error}"
        return trial

    def _run_trial(self, change: Change, changes: Changes, trial: TrialResult, deadline: float) -> None:
        takes_turns = self._can_take_turns(change.name)
        if takes_turns:
            first, before = self._trials.in_turns(f"trying {change.name}", [changes, self.accepted], deadline)
        else:
            first = self._trials.run(f"trying {change.name}", changes, deadline)
            # The quicker run counts, so that one that was disturbed makes no change look good.
            before = min(self._best, key=lambda run: run.step_s)
            is_faster = before.step_s / first.step_s >= _MIN_SPEEDUP
            if not is_faster and trial.expected_pct >= _LARGE_SAVING_PCT and not change.start_up_s:
                second = self._trials.run(f"trying {change.name} once more", changes, deadline)
                first = min(first, second, key=lambda run: run.step_s)
        pairs = [(before, first)]
        speedup = self._note_speed(trial, pairs)
        problem, has_other_numbers = self._why_different(change, first)
        if change.name == "no_checkpointing" and not problem:
            peak, most = max((rank["memory"] for rank in first.observed), key=lambda memory: memory[0] / memory[1])
            trial.reason = f"{size(most - peak)} of {size(most)} of memory is left with it"
            if most - peak < _MIN_FREE_MEMORY_SHARE * most:
                problem = f"only {trial.reason}"
        if problem:
            trial.outcome, trial.reason = "rejected", problem
            return
        # An accepted change that draws other masks hides what this one does, so the guess stays.
        if not self.other_masks.intersection(self.accepted) and change.name != "workers":
            self.other_masks.discard(change.name)
            if any(map(same_training.has_other_masks, self._reference.observed, first.observed)):
                self.other_masks.add(change.name)
        # A single run without the change may have been a disturbed one.
        is_clear = speedup.low > 1 if takes_turns else speedup.low >= _CLEAR_SPEEDUP and len(self._best) > 1
        if speedup.median >= _MIN_SPEEDUP and not is_clear:
            again = self._round("again", {f"with {change.name}": changes, "without": self.accepted}, deadline)
            self._best.append(again["without"])
            pairs.append((again["without"], again[f"with {change.name}"]))
            speedup = self._note_speed(trial, pairs)
        if not speedup.reaches(_MIN_SPEEDUP):
            trial.outcome = "not faster"
            trial.reason = "it is slower" if speedup.high < 1 else "its effect is within the noise"
            return
        trial.outcome = "offered" if self._is_offer(change.name) else "kept"
        self._values[change.name] = changes[change.name]
        self._best = [after for _, after in pairs]
        if has_other_numbers:
            self._reference = first
            self._limits = same_training.HALF if change.lowers_precision else self._limits

    def _note_speed(self, trial: TrialResult, pairs: list[tuple[Run, Run]]) -> Speedup:
        speedup, (before, first) = speedup_of(pairs), pairs[0]
        trial.speedup, trial.speedup_low, trial.speedup_high = _rounded(speedup)
        extra_s = first.start_up_s - max(run.start_up_s for run in self._best)
        # A start varies by about this much.
        if extra_s > max(1.0, 0.2 * before.start_up_s):
            trial.start_up_s = round(extra_s, 1)
            saved_s = before.step_s * (1 - 1 / speedup.median)
            trial.pays_off_steps = math.ceil(extra_s / saved_s) if saved_s > 0 else None
        return speedup

    def _why_different(self, change: Change, run: Run) -> tuple[str | None, bool]:
        """Also whether its numbers are others than the reference's, in a way that its consent covers."""
        limits = same_training.LOWER_PRECISION if change.lowers_precision else self._limits
        ranks = list(zip(self._reference.observed, run.observed, *(one.observed for one in self.plain), strict=True))
        problems = [same_training.why_different(wanted, got, (one, other), limits) for wanted, got, one, other in ranks]
        problem = next(filter(None, problems), None)
        if problem != same_training.OTHER_BATCHES or change.name != "workers":
            return problem, change.lowers_precision
        problems = [same_training.why_unlike(wanted["losses"], got["losses"]) for wanted, got, *_ in ranks]
        return next(filter(None, problems), None), True

    def _round(self, label: str, ways: dict[str, Changes], deadline: float = math.inf) -> _Round:
        """The first way has the changes of all, and the last has the fewest."""
        changes = list(ways.values())
        if self._can_take_turns(*(name for name in changes[0] if name not in changes[-1])):
            return dict(zip(ways, self._trials.in_turns(label, changes, deadline), strict=True))
        # The order changes, so a drift of the machine hits all alike.
        order = reversed(ways) if self._trials.starts // len(ways) % 2 else ways
        return {way: self._trials.run(f"{label}, {way}", ways[way], deadline) for way in order}

    def _measure_all(self) -> list[_Round]:
        """On new runs, since those that chose the changes were the lucky ones."""
        ways = {"offered": self.accepted} if self.changes("offered") else {}
        if kept := self.changes("kept"):
            ways["kept"] = kept
        ways["plain"] = {}
        needed = _CLOSING_RUNS_IN_TURNS if self._can_take_turns(*self.accepted) else _CLOSING_ROUNDS
        rounds: list[_Round] = []
        while len(rounds) < needed or self._needs_another_round(rounds):
            rounds.append(self._round(f"measuring {len(rounds) + 1}", ways))
        return rounds

    def _needs_another_round(self, rounds: list[_Round]) -> bool:
        starts = len({run.process for run in rounds[0].values()})
        speedups = [_speedup(rounds, way) for way in rounds[0]]
        is_unsure = any(one.low <= 1 or one.high > 1.25 * one.median for one in speedups if one.median >= _MIN_SPEEDUP)
        has_time = time.monotonic() + starts * self._start_s < self._deadline
        has_starts = self._trials.starts + starts <= MAX_STARTS
        return is_unsure and has_time and has_starts and len(rounds) < _MAX_CLOSING_ROUNDS


def conclude(result: TuningResult, rounds: list[_Round]) -> None:
    """Fills in the speed-ups, and corrects the outcome of each change that the closing runs do not confirm."""
    kept = _speedup(rounds, "kept") if "kept" in rounds[0] else Speedup()
    offered = _speedup(rounds, "offered") if "offered" in rounds[0] else Speedup()
    if kept.reaches(_MIN_SPEEDUP):
        result.speedup, result.speedup_low, result.speedup_high = _rounded(kept)
        result.plain_step_us = 1e6 * statistics.geometric_mean(runs["plain"].step_s for runs in rounds)
        result.tuned_step_us = 1e6 * statistics.geometric_mean(runs["kept"].step_s for runs in rounds)
    has_offer = offered.reaches(_MIN_SPEEDUP) and offered.median > result.speedup
    figures = _rounded(offered) if has_offer else (result.speedup, result.speedup_low, result.speedup_high)
    result.offered_speedup, result.offered_speedup_low, result.offered_speedup_high = figures
    for trial in result.trials:
        if trial.outcome == "offered" and not has_offer:
            trial.outcome = "not faster"
            trial.reason = _not_confirmed(offered)
        elif trial.outcome == "kept" and not kept.reaches(_MIN_SPEEDUP):
            # The offer was measured with this change, so it stays in the offer.
            trial.outcome = "offered" if has_offer else "not faster"
            trial.reason = _not_confirmed(kept)


def _speedup(rounds: list[_Round], way: str) -> Speedup:
    return speedup_of([(runs["plain"], runs[way]) for runs in rounds])


def _not_confirmed(speedup: Speedup) -> str:
    return f"the closing runs did not confirm it ({speedup.low:.2f}× to {speedup.high:.2f}×)"


def _rounded(speedup: Speedup) -> tuple[float, float, float]:
    return round(speedup.median, 3), round(speedup.low, 3), round(speedup.high, 3)
