"""The profile stage: capture unless traces are given, analyse, and compare with a baseline."""

import time
from pathlib import Path

from runner.errors import Failed, Refused
from runner.formats.files import absolute
from runner.formats.scratch import scratch_folder
from runner.inject.profiling import step_times
from runner.stages.profile.analysis import Analysis
from runner.stages.profile.baseline import compare_with_baseline, read_baseline
from runner.stages.profile.capture import protect_files
from runner.stages.profile.capture.run_training import Capture
from runner.stages.profile.findings.stalls import with_stalls_of_all_steps
from runner.stages.profile.job import ProfileJob
from runner.stages.profile.result import ProfileResult
from runner.stages.profile.snapshots import analyse_snapshots, snapshots_in
from runner.stages.profile.tables import write_tables
from runner.stages.profile.tuning.search import tune

# A core runs this much slower while the other thread of the same physical core is busy.
_SHARED_CORE_LOSS = 0.6


def run(job: ProfileJob, run_dir: Path) -> ProfileResult:
    settings, started = job.profile, time.monotonic()
    if settings.traces and (snapshots := snapshots_in(absolute(settings.traces))):
        if settings.baseline:
            raise Refused("profile.baseline compares times, and a memory snapshot has none")
        return analyse_snapshots(absolute(settings.traces), snapshots)
    # First, so that a bad baseline costs no training time.
    baseline = read_baseline(absolute(settings.baseline)) if settings.baseline else None
    captured = None if settings.traces else Capture(job, run_dir)
    with scratch_folder() as scratch:
        try:
            analysis = Analysis(captured.folder if captured else absolute(settings.traces or ""), scratch)
        except Refused as refusal:
            raise Failed(f"the capture left no readable trace: {refusal}") if captured else refusal from None
        result = analysis.result(job.device, captured.facts if captured else None)
        write_tables(analysis, result, run_dir)
    if captured:
        _add_capture(captured, result)
        if problem := _incomplete(captured, analysis):
            raise Failed(problem, result)
    if baseline:
        compare_with_baseline(baseline, analysis, result, run_dir)
        limit, change = settings.max_regression_pct, result.regression_pct or 0.0
        if limit is not None and change > limit and (result.regression_low_pct or 0.0) > 0:
            raise Failed(f"a step takes {change:.1f}% longer than the baseline's, and the limit is {limit:g}%", result)
    if settings.tune:
        result.tuning = tune(job, run_dir, result, started)
        result.file_doubts = list(protect_files.doubts.values())
    return result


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
