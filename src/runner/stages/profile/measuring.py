"""All analyses of one trace file. Only what they return outlives the file's arrays."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.stages.profile.findings.advice import habits_in
from runner.traces.analyses import live_at_peak, modules
from runner.traces.analyses.collectives import Collective, measure_collectives
from runner.traces.analyses.operators import Operators, measure_operators, share_without_flops
from runner.traces.analyses.registry import TABLE_ANALYSES
from runner.traces.analyses.timeline import StepTimeline, typical_step
from runner.traces.analyses.window import Window, measure, steps_of, time_by_name
from runner.traces.events import Events
from runner.traces.read.registry import read_trace
from runner.traces.repairs import by_rank, without_impossible_times
from runner.traces.roles import Role
from runner.traces.trace import Source, Trace

_KERNEL_LAUNCH = re.compile(r"Launch\w*Kernel|GraphLaunch")
# Above these shares, the trace cannot be believed about idle time, or about FLOPs.
_MAX_MISSING_SHARE, _MAX_UNCOUNTED_SHARE = 0.25, 0.2


@dataclass
class Details:
    """The long tables of one rank's window. They wait on disk, so that memory does not grow with the ranks."""

    operators: Operators
    collectives: list[Collective]
    modules: list[modules.Row]
    live_at_peak: list[live_at_peak.Row]
    timeline: StepTimeline
    tables: dict[str, Sequence[Sequence[object]]]


@dataclass
class Measured:
    source: Source
    # What a merged file says, and else the process that ran the operators, which tells a rank's windows from others'.
    stated_rank: int | None
    process: Any
    is_one_of_several: bool
    on_device: bool
    windows: list[Window]
    first_counted: int
    time_us: Counter[tuple[str, str]]
    calls: Counter[tuple[str, str]]
    peak_device_bytes: int
    # The share of kernel launches that have no kernel, if it is too large to believe the rest.
    missing_share: float | None
    has_all_flops: bool
    habits: set[str]
    details: Details


def measure_file(path: Path) -> Iterator[Measured]:
    trace = without_impossible_times(read_trace(path))
    for rank, part in by_rank(trace):
        yield _measure(part, rank, is_one_of_several=part is not trace)


def _measure(trace: Trace, rank: int | None, *, is_one_of_several: bool) -> Measured:
    events = Events(trace)
    steps = steps_of(events)
    collectives = measure_collectives(events, steps)
    windows = measure(events, steps, collectives)
    time_us, calls = time_by_name(events, steps)
    hosts = events.where(Role.STEP, Role.OPERATOR, Role.LAUNCH)
    details = Details(
        operators=measure_operators(events, steps),
        collectives=collectives.rows,
        modules=modules.measure_modules(events),
        live_at_peak=live_at_peak.live_at_peak(events),
        timeline=typical_step(events, steps),
        tables={file: analysis.rows(trace) for file, analysis in TABLE_ANALYSES.items()},
    )
    return Measured(
        source=trace.source,
        stated_rank=rank,
        process=trace.threads[trace.thread[hosts[0]]][0] if len(hosts) else None,
        is_one_of_several=is_one_of_several,
        on_device=events.on_device,
        windows=windows,
        first_counted=steps.first_counted,
        time_us=time_us,
        calls=calls,
        peak_device_bytes=int(trace.memory[trace.memory[:, 2] != 0, 1].max(initial=0)),
        missing_share=_missing_share(events),
        has_all_flops=share_without_flops(events, steps, details.operators) <= _MAX_UNCOUNTED_SHARE,
        habits=habits_in(name for _, name in trace.labels),
        details=details,
    )


def _missing_share(events: Events) -> float | None:
    trace = events.trace
    launches = trace.named(_KERNEL_LAUNCH, events.where(Role.LAUNCH))
    if len(events.work):
        launches = launches[trace.link[launches] >= 0]
        # The host runs ahead, so the last launches were still queued when the recording stopped.
        last_run = trace.start[events.launch[events.launch >= 0]].max(initial=np.iinfo(np.int64).min)
        started = trace.start[launches]
        launches = launches[(started <= last_run) | (started > trace.end[events.work].max()) | (last_run < 0)]
    share = float(np.mean(~np.isin(trace.link[launches], trace.link[events.work]))) if len(launches) else 0.0
    return share if share > _MAX_MISSING_SHARE else None
