"""All analyses of one trace file, and what is kept of each rank over all its windows.

Only what the analyses return outlives the file's arrays.
"""

import pickle
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from runner.stages.profile.findings.advice import habits_in
from runner.traces.analyses import modules
from runner.traces.analyses.collectives import Collective, measure_collectives
from runner.traces.analyses.gaps import HOST, SYNC, Gap
from runner.traces.analyses.modules import LiveRow, live_at_peak
from runner.traces.analyses.operators import Operators, measure_operators, share_without_flops
from runner.traces.analyses.registry import TABLE_ANALYSES
from runner.traces.analyses.timeline import StepTimeline, typical_step
from runner.traces.analyses.window import Times, Window, measure, steps_of, time_by_name
from runner.traces.events import Events, by_rank, without_impossible_times
from runner.traces.read.registry import read_trace
from runner.traces.roles import Role
from runner.traces.trace import Source, Trace

_KERNEL_LAUNCH = re.compile(r"Launch\w*Kernel|GraphLaunch")
# Above these shares, the trace cannot be believed about idle time, or about FLOPs.
_MAX_MISSING_SHARE, _MAX_UNCOUNTED_SHARE = 0.25, 0.2
# Of each kind, for each rank. The mean over all ranks keeps every name.
_NAMES_KEPT = 30
_GAPS_KEPT = 20
# In a shorter gap, any function is caught by chance.
_MIN_FUNCTION_GAP_US = 2000

NumberedSteps = list[tuple[int | None, Times]]


@dataclass
class Details:
    """The long tables of one rank's window. They wait on disk, so that memory does not grow with the ranks."""

    operators: Operators
    collectives: list[Collective]
    modules: list[modules.Row]
    live_at_peak: list[LiveRow]
    timeline: StepTimeline
    tables: dict[str, Sequence[Sequence[object]]]


@dataclass
class Measured:
    source: Source
    # Without a rank, the process that ran the operators tells one rank's windows from others'.
    rank: int | None
    process: Any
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


def measure_file(path: Path, rank_in_path: int | None) -> Iterator[Measured]:
    trace = without_impossible_times(read_trace(path))
    for rank, part in by_rank(trace):
        # The header and the name of a merged file hold for at most one of its ranks.
        yield _measure(part, trace.source.distributed.get("rank", rank_in_path) if part is trace else rank)


def _measure(trace: Trace, rank: int | None) -> Measured:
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
        live_at_peak=live_at_peak(events),
        timeline=typical_step(events, steps),
        tables={file: analysis.rows(trace) for file, analysis in TABLE_ANALYSES.items()},
    )
    return Measured(
        source=trace.source,
        rank=rank,
        process=trace.threads[trace.thread[hosts[0]]][0] if len(hosts) else None,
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


@dataclass
class Device:
    """One device of a rank. Nearly every rank has one."""

    name: str | None
    totals: Any = field(default_factory=Counter)
    steps: NumberedSteps = field(default_factory=list)
    # Those that count in a mean.
    counted: NumberedSteps = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # The idle microseconds of the counted steps, by the gap's cause and the Python function that ran meanwhile.
    idle_in: Any = field(default_factory=Counter)
    main_sync: str | None = None

    @property
    def mean(self) -> Times:
        return {name: fmean(times[name] for _, times in self.counted) for name in self.counted[0][1]}

    def add(self, window: Window, first_counted: int) -> None:
        self.totals.update(window.totals)
        self.steps += window.steps.items()
        counted = list(window.steps)[first_counted:]
        self.counted += [(number, window.steps[number]) for number in counted]
        self.gaps = sorted([*self.gaps, *window.gaps], key=lambda gap: -gap.length_us)[:_GAPS_KEPT]
        for gap in window.gaps:
            if (
                gap.cause in (HOST, SYNC)
                and gap.function
                and gap.length_us >= _MIN_FUNCTION_GAP_US
                and gap.step in counted
            ):
                self.idle_in[gap.cause, gap.function] += gap.length_us
        self.main_sync = self.main_sync or window.main_sync


@dataclass
class Rank:
    # Where its `Details` wait.
    spool: Path
    files: list[Path] = field(default_factory=list)
    devices: dict[str | None, Device] = field(default_factory=dict)
    time_us: Any = field(default_factory=Counter)
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)
    # Totals over all steps, as `Operators.in_steps` has them.
    operators: Any = field(default_factory=Counter)

    @property
    def first(self) -> Device:
        return next(iter(self.devices.values()))

    def add(self, measured: Measured) -> None:
        self.files.append(measured.source.path)
        for window in measured.windows:
            self.devices.setdefault(window.device, Device(window.device)).add(window, measured.first_counted)
        for kind in ("kernel", "operator"):
            for name in [name for name, _ in measured.time_us.most_common() if name[0] == kind][:_NAMES_KEPT]:
                self.time_us[name] += measured.time_us[name]
                self.calls[name] += measured.calls[name]
        self.operators.update(measured.details.operators.in_steps)
        with self.spool.open("ab") as spool:
            pickle.dump(measured.details, spool)

    def details(self) -> Iterator[Details]:
        with self.spool.open("rb") as spool:
            for _ in self.files:
                yield pickle.load(spool)
