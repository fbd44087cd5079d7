"""What is kept of each rank over all its windows. Only what the analyses return outlives a file's arrays."""

import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from runner.traces.analyses.collectives import Collective, measure_collectives
from runner.traces.analyses.gaps import HOST, SYNC, Gap
from runner.traces.analyses.modules import LiveRow, avoidable_times, live_at_peak, measure_modules
from runner.traces.analyses.operators import Operators, measure_operators
from runner.traces.analyses.registry import TABLE_ANALYSES
from runner.traces.analyses.steps import Steps
from runner.traces.analyses.timeline import StepTimeline, typical_step
from runner.traces.analyses.window import Times, Window, measure
from runner.traces.events import Events
from runner.traces.trace import Ints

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
    modules: dict[tuple[str, str], Ints]
    live_at_peak: list[LiveRow]
    timeline: StepTimeline
    tables: dict[str, Sequence[Sequence[object]]]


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
            is_telling = gap.function and gap.length_us >= _MIN_FUNCTION_GAP_US
            if is_telling and gap.cause in (HOST, SYNC) and gap.step in counted:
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

    def add_window(self, events: Events, steps: Steps) -> Details:
        self.files.append(events.trace.source.path)
        collectives = measure_collectives(events, steps)
        for window in measure(events, steps, collectives):
            self.devices.setdefault(window.device, Device(window.device)).add(window, steps.first_counted)
        details = Details(
            operators=measure_operators(events, steps),
            collectives=collectives.rows,
            modules=measure_modules(events),
            live_at_peak=live_at_peak(events),
            timeline=typical_step(events, steps),
            tables={file: analysis.rows(events.trace) for file, analysis in TABLE_ANALYSES.items()},
        )
        self.operators.update(details.operators.in_steps)
        self.operators.update(avoidable_times(events, details.modules) if details.modules else {})
        with self.spool.open("ab") as spool:
            pickle.dump(details, spool)
        return details

    def add_names(self, time_us: Counter[tuple[str, str]], calls: Counter[tuple[str, str]]) -> None:
        for kind in ("kernel", "operator"):
            for name in [name for name, _ in time_us.most_common() if name[0] == kind][:_NAMES_KEPT]:
                self.time_us[name] += time_us[name]
                self.calls[name] += calls[name]

    def details(self) -> Iterator[Details]:
        with self.spool.open("rb") as spool:
            for _ in self.files:
                yield pickle.load(spool)
