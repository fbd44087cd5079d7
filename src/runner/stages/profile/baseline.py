"""A run against an earlier run or trace: whether the step has changed, and where."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from runner.errors import Refused
from runner.formats.files import csv_text, read_csv, write_text
from runner.formats.run_record import RECORD_FILE, read_result
from runner.formats.scratch import scratch_folder
from runner.inject.profiling.step_times import mean_and_error
from runner.stages.profile.analysis import Analysis, Names
from runner.stages.profile.capture.accelerate_command import TRACES_FOLDER
from runner.stages.profile.result import DIFF_FILE, KERNELS_FILE, STEPS_FILE, Change, ProfileResult

_NAMES_SHOWN = 8
# Two runs of one script differ by this much, however even the steps of each are.
_BETWEEN_RUNS = 0.03
# What is assumed of a trace with a single step.
_ERROR_OF_ONE_STEP = 0.05


@dataclass(frozen=True)
class Baseline:
    result: dict[str, Any]
    by_name: Names
    # The length of each recorded step of the first rank.
    steps_us: list[float]


class _Range(NamedTuple):
    low: float
    mean: float
    high: float


def read_baseline(path: Path) -> Baseline:
    if path.name == TRACES_FOLDER and (read_result(path.parent) or {}).get("step_us"):
        # The run around these traces has also timed steps without the profiler.
        path = path.parent
    if not (path / RECORD_FILE).exists():
        with scratch_folder() as scratch:
            analysis = Analysis(path, scratch)
        return Baseline(dataclasses.asdict(analysis.result()), analysis.step_time_by_name(), analysis.steps_us())
    stored = read_result(path) or {}
    if stored.get("snapshots"):
        raise Refused(f"profile.baseline compares times, and {path} is about a memory snapshot, which has none")
    if "mean_step" not in stored or not (path / KERNELS_FILE).is_file():
        raise Refused(f"profile.baseline: {path} is not a finished profile run; for a recipe or sweep name one part")
    if stored["on_device"] and "mfu_pct" not in stored and Path(stored["traces"]).exists():
        # The first release measured a step on the device differently, so its traces are measured again.
        return read_baseline(Path(stored["traces"]))
    rows = (row for row in read_csv(path / KERNELS_FILE) if row["rank"] == "all")
    by_name = {(row["kind"], row["name"]): float(row["step_us"]) for row in rows}
    steps = [row for row in read_csv(path / STEPS_FILE) if row["rank"] == str(stored["ranks"][0]["rank"])]
    if stored["on_device"] and len(steps) > 1:
        del steps[0]
    return Baseline(stored, by_name, [float(row["step_us"]) for row in steps])


def compare_with_baseline(baseline: Baseline, analysis: Analysis, result: ProfileResult, directory: Path) -> None:
    then, now = baseline.result, dataclasses.asdict(result)
    if bool(then["ranks"][0]["steps"]) != bool(result.ranks[0].steps) or not then["mean_step"]["step_us"]:
        raise Refused("profile.baseline: only one of the two marks steps, so their times cannot be compared")
    if then["cut_off"] or result.cut_off:
        which = "profile.baseline" if then["cut_off"] else "a trace"
        raise Refused(f"{which} is cut off, so a comparison would mislead")
    if then["on_device"] != result.on_device:
        result.notes.append(
            "Only one of this run and the baseline has device events, so their categories differ in kind."
        )
    # Steps without the profiler are compared only with such steps.
    are_timed = bool(then.get("step_us") and result.step_us)
    before = _step_time(then, baseline.steps_us, are_timed)
    after = _step_time(now, analysis.steps_us(), are_timed)
    result.regression_pct = 100 * (after.mean / before.mean - 1)
    result.regression_low_pct = 100 * (after.low / before.high - 1)
    result.regression_high_pct = 100 * (after.high / before.low - 1)
    _list_changes(baseline, analysis.step_time_by_name(), result, directory)


def _step_time(result: dict[str, Any], recorded_us: list[float], is_timed: bool) -> _Range:
    """Where the step time lies on an idle machine. Other programs can only have made it longer."""
    if is_timed:
        mean = result["step_us"]
        error = result["step_high_us"] - mean
    else:
        mean = result["mean_step"]["step_us"]
        error = mean_and_error(recorded_us)[1] if len(recorded_us) > 1 else _ERROR_OF_ONE_STEP * mean
    low = (mean - error) * (1 - _BETWEEN_RUNS - (result.get("disturbed_pct") or 0) / 100)
    return _Range(max(min(low, mean - error), mean / 10), mean, (mean + error) * (1 + _BETWEEN_RUNS))


def _list_changes(baseline: Baseline, by_name: Names, result: ProfileResult, directory: Path) -> None:
    then = baseline.result["mean_step"]
    categories = [Change("category", name, then[name], now) for name, now in result.mean_step.items() if name in then]
    before = baseline.by_name
    names = [Change(*name, before.get(name, 0), by_name.get(name, 0)) for name in before | by_name]
    names.sort(key=lambda change: -abs(change.now_us - change.baseline_us))
    kind = "kernel" if result.on_device else "operator"
    result.changes = categories + [change for change in names if change.kind == kind][:_NAMES_SHOWN]
    header = [field.name for field in dataclasses.fields(Change)]
    write_text(directory / DIFF_FILE, csv_text([header, *map(dataclasses.astuple, categories + names)]))
