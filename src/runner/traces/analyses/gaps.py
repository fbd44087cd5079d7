"""Why the device was idle: in sum, and for each of the longest gaps."""

import re
from dataclasses import dataclass

import numpy as np

from runner.traces.analyses.steps import Steps
from runner.traces.events import Events, Intervals
from runner.traces.trace import Ints, Role

_SYNC = re.compile(r"(Stream|Device|Event|Ctx|aclrt)Synchronize|^(cuda|hip)(Memcpy|MemcpyWithStream|MemcpyDtoH)$")
_MAX_GAPS = 200
_SHORTEST_GAP_NS = 500_000
# Frames that say nothing of what the program does.
_PLUMBING = re.compile(
    r"^<built-in|^<frozen |runpy\.py|inject/profiling/|: (_call_impl|_wrapped_call_impl|decorate_context)$"
)
OPENING = "work from before the recording"
QUEUED = "the next kernel was queued already"
OTHER_DEVICE = "another device"
LOADER = "data loader"
GARBAGE = "garbage collection"
COMPILING = "compiling"
SYNC = "synchronising"
HOST = "host code"


@dataclass(frozen=True)
class Gap:
    step: int | None
    # From the start of the first step.
    start_us: float
    length_us: float
    cause: str
    # The innermost Python function that ran for nearly all of the gap, and one inside it that ran for most of it.
    function: str | None
    inner_function: str | None


class Idle:
    """One device's idle time. `on_device` says which of the trace's work is that device's."""

    def __init__(self, events: Events, on_device: Ints, idle: Intervals) -> None:
        self._events, self.all = events, idle
        trace = events.trace
        self.loading = idle & events.time_of(Role.LOADER)
        self.other_device = (idle & events.union(events.work[~on_device])) - self.loading
        elsewhere = self.loading | self.other_device
        late = known = np.ones(len(idle.start), bool)
        if events.on_device:
            # A last entry stands for "no work follows".
            launches = np.append(events.launch[on_device], -1)
            launch = launches[np.searchsorted(trace.start[events.work[on_device]], idle.end)]
            known, late = launch >= 0, trace.start[launch] > idle.start
        self.host = idle.pick(known & late) - elsewhere
        self.queued = idle.pick(known & ~late) - elsewhere
        self.unknown = idle.pick(~known) - elsewhere
        not_queued = self.host | self.unknown
        self.compiling = not_queued & events.time_of(Role.COMPILING)
        self.garbage = (not_queued & events.time_of(Role.GARBAGE_COLLECTION)) - self.compiling

        # The host waited in a synchronising call until the device ran dry, so it had nothing queued.
        syncs = trace.named(_SYNC, events.where(Role.LAUNCH))
        syncs = syncs[np.argsort(trace.end[syncs], kind="stable")]
        sync = np.append(syncs, -1)[np.searchsorted(trace.end[syncs], idle.start)]
        waited = (sync >= 0) & (trace.start[sync] <= idle.start) & (trace.end[sync] <= idle.end)
        self._sync_of = np.where(known & late & waited, sync, -1)
        self.sync = (idle.pick(self._sync_of >= 0) & self.host) - (self.compiling | self.garbage)

    def main_sync(self) -> str | None:
        """The operator that the program called, or else the runtime's function."""
        events, after_sync = self._events, np.flatnonzero(self._sync_of >= 0)
        if not len(after_sync):
            return None
        syncs, operators = self._sync_of[after_sync], events.operators
        is_aten = np.array([name.startswith("aten::") for _, name in events.trace.labels])
        around = operators.outermost(events.start_place(syncs), is_aten[events.trace.label[operators.members]])
        labels = events.trace.label[np.where(around >= 0, around, syncs)]
        lengths = (self.all.end - self.all.start)[after_sync]
        return events.trace.labels[int(np.bincount(labels, lengths).argmax())][1]


def find_gaps(events: Events, steps: Steps, idle: Idle) -> list[Gap]:
    origin = int(steps.edges[0])
    inside = idle.all & Intervals.between(int(steps.edges[0]), int(steps.edges[-1]))
    lengths = inside.end - inside.start
    longest = np.argsort(-lengths, kind="stable")[:_MAX_GAPS]
    chosen = inside.pick(np.sort(longest[lengths[longest] >= _SHORTEST_GAP_NS]))
    edges = np.column_stack([chosen.start, chosen.end]).ravel()
    causes = {LOADER: idle.loading, GARBAGE: idle.garbage, COMPILING: idle.compiling, SYNC: idle.sync}
    causes.update({OTHER_DEVICE: idle.other_device, QUEUED: idle.queued})
    times = {cause: intervals.totals_between(edges)[::2] for cause, intervals in causes.items()} if len(edges) else {}
    frames, gaps = _main_frames(events, steps), []
    for index, (start, end) in enumerate(zip(chosen.start.tolist(), chosen.end.tolist(), strict=True)):
        cause = next((cause for cause, lengths in times.items() if 2 * lengths[index] >= end - start), HOST)
        functions = (None, None) if cause in (QUEUED, OTHER_DEVICE) else _functions(events, frames, start, end)
        step = steps.numbers[int(np.searchsorted(steps.edges[1:], (start + end) // 2))]
        gaps.append(Gap(step, (start - origin) / 1000, (end - start) / 1000, cause, *functions))
    if steps.opening_gap:
        start, end = steps.opening_gap
        gaps.append(Gap(None, (start - origin) / 1000, (end - start) / 1000, OPENING, None, None))
    return sorted(gaps, key=lambda gap: -gap.length_us)


def _main_frames(events: Events, steps: Steps) -> Ints:
    """The Python frames of the thread that runs the steps."""
    trace, frames = events.trace, events.where(Role.PYTHON)
    witnesses = steps.marks if len(steps.marks) else events.where(Role.OPERATOR, Role.LAUNCH)
    if not len(frames) or not len(witnesses):
        return frames[:0]
    frames = frames[trace.thread[frames] == np.bincount(trace.thread[witnesses]).argmax()]
    return np.setdiff1d(frames, trace.named(_PLUMBING, frames))


def _functions(events: Events, frames: Ints, start: int, end: int) -> tuple[str | None, str | None]:
    trace = events.trace
    share = (np.minimum(trace.end[frames], end) - np.maximum(trace.start[frames], start)) / (end - start)
    during = frames[share >= 0.5]
    if not len(during):
        return None, None
    order = np.argsort(events.lengths(during), kind="stable")
    inner = during[order[0]]
    nearly_all = during[order][share[share >= 0.5][order] >= 0.9]
    outer = nearly_all[0] if len(nearly_all) else inner
    # A function that was running long before and after the gap, such as the training loop, is not what caused it.
    if events.lengths(outer) > 2 * (end - start):
        outer = inner
    if events.lengths(outer) > 4 * (end - start):
        return None, None
    return trace.name_of(outer), trace.name_of(inner) if inner != outer else None
