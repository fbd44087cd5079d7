"""The profile stage: capture unless traces are given, analyse, and compare with a baseline.

A baseline is an earlier run or trace. It shows whether the step has changed, and where.
"""

import os
import time
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Any

from runner.errors import Failed, Refused
from runner.formats.files import absolute, csv_text, read_csv, scratch_folder, walk, write_text
from runner.formats.run_record import RECORD_FILE, read_result
from runner.inject.profiling import step_times
from runner.stages.profile.analysis import Analysis
from runner.stages.profile.capture import protect_files
from runner.stages.profile.capture.run_training import Capture, Facts
from runner.stages.profile.findings import add_findings, with_stalls_of_all_steps
from runner.stages.profile.job import ProfileJob
from runner.stages.profile.result import DIFF_FILE, KERNELS_FILE, STEPS_FILE, TRACES_FOLDER, Change, ProfileResult
from runner.stages.profile.tables import write_tables
from runner.stages.profile.tuning.search import tune
from runner.traces.read import registry
from runner.traces.snapshots import MAX_GIB, SUFFIXES, DeviceMemory, explain_devices, is_pickle
from runner.traces.trace import within_memory

# A core runs this much slower while the other thread of the same physical core is busy.
_SHARED_CORE_LOSS = 0.6
_NAMES_SHOWN = 8
# Two runs of one script differ by this much, however even the steps of each are.
_BETWEEN_RUNS = 0.03
# What is assumed of a trace with a single step.
_ERROR_OF_ONE_STEP = 0.05


def run(job: ProfileJob, run_dir: Path) -> ProfileResult:
    settings, started = job.profile, time.monotonic()
    if settings.traces and (snapshots := _snapshots_in(absolute(settings.traces))):
        if settings.baseline:
            raise Refused("profile.baseline compares times, and a memory snapshot has none")
        return analyse_snapshots(absolute(settings.traces), snapshots)
    # First, so that a bad baseline costs no training time.
    baseline = _read_baseline(absolute(settings.baseline)) if settings.baseline else None
    captured = None if settings.traces else Capture(job, run_dir)
    with scratch_folder() as scratch:
        try:
            analysis = Analysis(captured.folder if captured else absolute(settings.traces or ""), scratch, job.device)
        except Refused as refusal:
            raise Failed(f"the capture left no readable trace: {refusal}") if captured else refusal from None
        result = analysis.result()
        add_findings(result, analysis, captured.facts if captured else Facts())
        write_tables(analysis, result, run_dir)
    if captured:
        _add_capture(captured, result)
        if problem := _incomplete(captured, analysis):
            raise Failed(problem, result)
    if baseline:
        _compare(baseline, _Side.of(analysis, result), result, run_dir)
        limit, change = settings.max_regression_pct, result.regression_pct or 0.0
        if limit is not None and change > limit and (result.regression_low_pct or 0.0) > 0:
            raise Failed(f"a step takes {change:.1f}% longer than the baseline's, and the limit is {limit:g}%", result)
    if settings.tune:
        result.tuning = tune(job, run_dir, result, started)
        result.file_doubts = list(protect_files.doubts.values())
    return result


def _snapshots_in(source: Path) -> list[Path]:
    """None of a folder that may also hold traces."""
    if not source.is_dir():
        return [source] if source.is_file() and os.access(source, os.R_OK) and is_pickle(source) else []
    files = walk(source)[0]
    if any(file.name.endswith(registry.SUFFIXES) for file in files):
        return []
    return [file for file in files if file.suffix in SUFFIXES]


def analyse_snapshots(source: Path, files: list[Path]) -> ProfileResult:
    devices: list[DeviceMemory] = []
    for file in files:
        with within_memory(file, MAX_GIB):
            devices += explain_devices(file, str(file.relative_to(source)) if source.is_dir() else file.name)
    if not devices:
        raise Refused(f"{source} is empty: the snapshot was taken before anything was on the device")
    # The summary explains the first.
    devices.sort(key=lambda device: (device.out_of_memory is None, -device.peak.allocated_bytes))
    return ProfileResult(
        traces=str(source),
        world_size=len(files),
        ranks=[],
        on_device=True,
        mean_step={},
        peak_memory_gib=max(device.peak.allocated_bytes for device in devices) / 2**30,
        peak_reserved_gib=max(device.peak_reserved_bytes for device in devices) / 2**30,
        snapshots=devices,
    )


def _add_capture(captured: Capture, result: ProfileResult) -> None:
    result.world_size = captured.world_size
    result.peak_memory_gib = captured.peak_memory_gib or result.peak_memory_gib
    result.notes += captured.notes
    result.stopped_at_step = captured.stopped_at_step
    result.files_moved = captured.restored.moved
    result.files_put_back = captured.restored.put_back
    result.files_dropped = captured.restored.dropped
    result.file_doubts = list(protect_files.doubts.values())
    if captured.host_steps:
        _add_step_time(captured, result)
        result.findings = with_stalls_of_all_steps(result.findings, captured.host_steps, result.mean_step["step_us"])


def _add_step_time(captured: Capture, result: ProfileResult) -> None:
    loader = captured.facts.loader or step_times.Loader()
    found = step_times.measure(captured.host_steps, loader)
    steps = found.steps if found else captured.host_steps
    # A thread also waits for its siblings, which queue as it does.
    disturbed_s = 2 * sum(step.queued_s for step in steps)
    if not result.on_device:
        disturbed_s += _SHARED_CORE_LOSS * captured.others_load * sum(step.running_s for step in steps)
    result.disturbed_pct = min(100 * disturbed_s / sum(step.seconds for step in steps), 100.0)
    if found is None:
        result.notes.append("Too few steps ran without the profiler to time the script's own step.")
        return
    result.step_us, error_us = 1e6 * found.mean_s, 1e6 * found.error_s
    result.step_low_us = max(result.step_us - error_us, 0.0)
    result.step_high_us = result.step_us + error_us
    result.steps_timed, result.period_steps = len(found.steps), found.period
    recorded = result.ranks[0].steps - result.on_device
    if step_times.is_like_the_others(captured.host_steps, recorded, found, loader):
        result.overhead_pct = 100 * (result.mean_step["step_us"] / result.step_us - 1)


def _incomplete(captured: Capture, analysis: Analysis) -> str | None:
    """Profilers hide their own errors, so check the trace files themselves."""
    for rank, steps in captured.steps.items():
        if rank not in analysis.ranks:
            return f"rank {rank} left no trace in {captured.folder}"
        seen = sum(number is not None for number, _ in analysis.ranks[rank].first.steps)
        if steps is not None and seen != steps:
            return f"the trace of rank {rank} holds {seen} steps where {steps} were recorded"
    broken = [stream.path for stream in analysis.damaged if stream.cut_off]
    return f"{broken[0]} is cut off; is the disk full?" if broken else None


@dataclass(frozen=True)
class _Side:
    """The baseline, or this run."""

    result: dict[str, Any]
    # The microseconds in a step, by kind and name.
    by_name: dict[tuple[str, str], float]
    # The length of each step of the first rank that counts in a mean.
    steps_us: list[float]

    @classmethod
    def of(cls, analysis: Analysis, result: ProfileResult) -> "_Side":
        by_name = {name: time_us / analysis.total_steps for name, time_us in analysis.time_us.items()}
        return cls(asdict(result), by_name, [times["step_us"] for _, times in analysis.devices[0].counted])

    def step_us(self, is_timed: bool) -> tuple[float, float, float]:
        """The lowest, mean and highest step time on an idle machine. Other programs can only have made it longer."""
        if is_timed:
            mean = self.result["step_us"]
            error = self.result["step_high_us"] - mean
        else:
            mean = self.result["mean_step"]["step_us"]
            error = step_times.mean_and_error(self.steps_us)[1] if len(self.steps_us) > 1 else _ERROR_OF_ONE_STEP * mean
        low = (mean - error) * (1 - _BETWEEN_RUNS - (self.result.get("disturbed_pct") or 0) / 100)
        return max(min(low, mean - error), mean / 10), mean, (mean + error) * (1 + _BETWEEN_RUNS)


def _read_baseline(path: Path) -> _Side:
    if path.name == TRACES_FOLDER and (read_result(path.parent) or {}).get("step_us"):
        # The run around these traces has also timed steps without the profiler.
        path = path.parent
    if not (path / RECORD_FILE).exists():
        with scratch_folder() as scratch:
            analysis = Analysis(path, scratch)
        return _Side.of(analysis, analysis.result())
    stored = read_result(path) or {}
    if stored.get("snapshots"):
        raise Refused(f"profile.baseline compares times, and {path} is about a memory snapshot, which has none")
    if "mean_step" not in stored or not (path / KERNELS_FILE).is_file():
        raise Refused(f"profile.baseline: {path} is not a finished profile run; for a recipe or sweep name one part")
    if stored["on_device"] and "mfu_pct" not in stored and Path(stored["traces"]).exists():
        # The first release measured a step on the device differently, so its traces are measured again.
        return _read_baseline(Path(stored["traces"]))
    rows = (row for row in read_csv(path / KERNELS_FILE) if row["rank"] == "all")
    by_name = {(row["kind"], row["name"]): float(row["step_us"]) for row in rows}
    steps = [row for row in read_csv(path / STEPS_FILE) if row["rank"] == str(stored["ranks"][0]["rank"])]
    if stored["on_device"] and len(steps) > 1:
        del steps[0]
    return _Side(stored, by_name, [float(row["step_us"]) for row in steps])


def _compare(before: _Side, after: _Side, result: ProfileResult, directory: Path) -> None:
    then = before.result
    if bool(then["ranks"][0]["steps"]) != bool(result.ranks[0].steps) or not then["mean_step"]["step_us"]:
        raise Refused("profile.baseline: only one of the two marks steps, so their times cannot be compared")
    for which, side in (("profile.baseline", then), ("a trace", after.result)):
        if side["cut_off"] or side.get("kernels_missing"):
            fault = "is cut off" if side["cut_off"] else "lacks kernels"
            raise Refused(f"{which} {fault}, so a comparison would mislead")
    if then["on_device"] != result.on_device:
        result.notes.append("Only one of this run and the baseline has device events, so their categories differ.")
    # Steps without the profiler are compared only with such steps.
    are_timed = bool(then.get("step_us") and result.step_us)
    low_before, mean_before, high_before = before.step_us(are_timed)
    low, mean, high = after.step_us(are_timed)
    result.regression_pct = 100 * (mean / mean_before - 1)
    result.regression_low_pct = 100 * (low / high_before - 1)
    result.regression_high_pct = 100 * (high / low_before - 1)

    was = then["mean_step"]
    categories = [Change("category", name, was[name], now) for name, now in result.mean_step.items() if name in was]
    either = before.by_name | after.by_name
    names = [Change(*name, before.by_name.get(name, 0), after.by_name.get(name, 0)) for name in either]
    names.sort(key=lambda change: -abs(change.now_us - change.baseline_us))
    kind = "kernel" if result.on_device else "operator"
    result.changes = categories + [change for change in names if change.kind == kind][:_NAMES_SHOWN]
    header = [field.name for field in fields(Change)]
    write_text(directory / DIFF_FILE, csv_text([header, *map(astuple, categories + names)]))
