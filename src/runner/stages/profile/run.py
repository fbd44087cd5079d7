"""The profile stage: capture unless traces are given, analyse, and compare with a baseline."""

from pathlib import Path

from runner.errors import Failed, Refused
from runner.formats.files import absolute
from runner.stages.profile.analysis import Analysis
from runner.stages.profile.baseline import compare, read_baseline
from runner.stages.profile.capture.run_training import Capture, capture
from runner.stages.profile.job import ProfileJob
from runner.stages.profile.result import ProfileResult


def run(job: ProfileJob, run_dir: Path) -> ProfileResult:
    settings = job.profile
    # First, so that a bad baseline costs no training time.
    baseline = read_baseline(absolute(settings.baseline)) if settings.baseline else None
    captured = None if settings.traces else capture(job, run_dir)
    try:
        analysis = Analysis(captured.folder if captured else absolute(settings.traces or ""))
    except Refused as refusal:
        raise Failed(f"the capture left no readable trace: {refusal}") if captured else refusal from None
    result = analysis.result()
    analysis.write(run_dir, result)
    if captured:
        result.world_size = captured.world_size
        result.peak_memory_gib = captured.peak_memory_gib or result.peak_memory_gib
        result.notes += captured.notes
        if problem := _incomplete(captured, analysis):
            raise Failed(problem, result)
    if baseline:
        compare(baseline, analysis.step_time_by_name(), result, run_dir)
        limit, change = settings.max_regression_pct, result.regression_pct or 0.0
        if limit is not None and change > limit:
            raise Failed(f"a step takes {change:.1f}% longer than the baseline's, and the limit is {limit:g}%", result)
    return result


def _incomplete(captured: Capture, analysis: Analysis) -> str | None:
    """Profilers hide their own errors, so check the trace files themselves."""
    for rank, steps in captured.steps_expected.items():
        if rank not in analysis.ranks:
            return f"rank {rank} left no trace in {captured.folder}"
        seen = sum(number is not None for number, _ in analysis.ranks[rank].steps)
        if steps is not None and seen != steps:
            return f"the trace of rank {rank} holds {seen} steps where {steps} were recorded"
    broken = [stream.path for stream in analysis.damaged if stream.cut_off]
    return f"{broken[0]} is cut off; is the disk full?" if broken else None
