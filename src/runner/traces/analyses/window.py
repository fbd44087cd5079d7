"""Where the time of one trace went on each of its devices, over its span and step by step, and why they were idle."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.traces.analyses.collectives import Collectives
from runner.traces.analyses.steps import Steps
from runner.traces.events import DEVICE_WORK, Events, Intervals
from runner.traces.trace import ASCEND_PROCESSES, Ints, Role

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
BACKWARD = re.compile(r"^autograd::engine::evaluate_function")
# After the last node, DDP still waits for its all-reduce and copies the result.
_ENDS_BACKWARD = re.compile(f"{BACKWARD.pattern}|reducer::copy_bucket_to_grad")
# A process often touches another device once, such as device 0. That is no second device.
_MIN_DEVICE_SHARE = 0.01

Times = dict[str, float]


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


@dataclass
class Window:
    """Times are microseconds, by the names that results use."""

    # None unless the process uses several devices.
    device: str | None
    totals: Times
    steps: dict[int | None, Times]
    gaps: list[Gap]
    # The synchronising call after which the device was idle longest.
    main_sync: str | None


def measure(events: Events, steps: Steps, collectives: Collectives) -> list[Window]:
    first, last = events.span
    if not events.on_device:
        # The host is at work for the whole of a step, also before its first operator.
        first, last = min(first, int(steps.edges[0])), max(last, int(steps.edges[-1]))
    whole = Intervals.between(min(first, int(steps.edges[0])), max(last, int(steps.edges[-1])))
    windows = []
    for device, on_device in _devices(events).items():
        compute, comm, copies = _busy_times(events, on_device)
        idle = Idle(events, on_device, whole - (compute | comm | copies))
        exposed = comm - compute
        parts = {
            "compute_us": compute,
            "exposed_comm_us": exposed,
            "exposed_copy_us": copies - (compute | comm),
            "idle_us": idle.all,
            "comm_us": comm,
            # The next four add up to all idle time.
            "data_loading_us": idle.loading,
            "host_wait_us": idle.host,
            "kernel_wait_us": idle.queued,
            "other_idle_us": idle.unknown | idle.other_device,
            # The rest are parts of the categories above.
            "optimizer_us": _optimizer(events, on_device, idle.all),
            "gc_us": idle.garbage,
            "compile_us": idle.compiling,
            "sync_us": idle.sync,
            "other_device_us": idle.other_device,
            "bubble_us": exposed & events.union(collectives.point_to_point),
            "small_collectives_us": exposed & events.union(collectives.small),
        }
        (totals,) = _times_between(np.array([first, last]), parts, "span_us")
        by_step = dict(zip(steps.numbers, _times_between(steps.edges, parts, "step_us"), strict=True))
        windows.append(Window(device, totals, by_step, find_gaps(events, steps, idle), idle.main_sync()))
    return windows


def _times_between(edges: Ints, parts: dict[str, Intervals], whole: str) -> list[Times]:
    """From each edge to the next: the time of each part, and the length itself under the name `whole`."""
    columns = {whole: np.diff(edges), **{name: part.totals_between(edges) for name, part in parts.items()}}
    return [{name: int(times[index]) / 1000 for name, times in columns.items()} for index in range(len(edges) - 1)]


def _devices(events: Events) -> dict[str | None, Ints]:
    """For each device, which of the work is its own. Each device is a process in the trace."""
    trace, everything = events.trace, np.ones(len(events.work), bool)
    if ASCEND_PROCESSES & {*trace.processes.values()} or not len(events.work):
        return {None: everything}
    names, of_thread = np.unique([str(pid) for pid, _ in trace.threads], return_inverse=True)
    device = of_thread[trace.thread[events.work]]
    busy = np.bincount(device, events.lengths(events.work))
    used = np.flatnonzero((busy >= _MIN_DEVICE_SHARE * busy.max()) & (busy > 0))
    if len(used) < 2:
        return {None: everything}
    device = np.where(np.isin(device, used), device, busy.argmax())
    return {str(names[index]): device == index for index in sorted(used, key=lambda index: (len(names[index]), index))}


def _busy_times(events: Events, on_device: Ints) -> tuple[Intervals, Intervals, Intervals]:
    if not events.on_device:
        # Operators that build a batch, or that a compiler traces, are not the step's own.
        compute = events.time_of(Role.OPERATOR) - events.time_of(Role.LOADER, Role.COMPILING)
        return compute, events.time_of(Role.HOST_COLLECTIVE), events.time_of()
    if len(events.where(Role.VENDOR_COMPUTE, Role.VENDOR_COMMUNICATION)):
        return events.time_of(Role.VENDOR_COMPUTE), events.time_of(Role.VENDOR_COMMUNICATION), events.time_of(Role.COPY)
    work = events.work[on_device]
    compute, comm, copies = (events.union(work[events.roles[work] == role]) for role in DEVICE_WORK)
    return compute, comm, copies


def _optimizer(events: Events, on_device: Ints, idle: Intervals) -> Intervals:
    """A closure runs the forward and backward pass inside the optimizer's range. The update is what follows them."""
    trace, ranges = events.trace, events.where(Role.OPTIMIZER)
    backward = np.sort(trace.end[trace.named(_ENDS_BACKWARD, events.where(Role.OPERATOR))])
    last_inside = np.append(backward, np.iinfo(np.int64).min)[np.searchsorted(backward, trace.end[ranges], "right") - 1]
    updating = Intervals.union_of(np.maximum(trace.start[ranges], last_inside), trace.end[ranges])
    if not events.on_device:
        return updating
    its_work = on_device & (events.launch >= 0) & updating.holds(trace.start[events.launch])
    return events.union(events.work[its_work]) | (updating & idle)


def time_by_name(events: Events, steps: Steps) -> tuple[Counter[tuple[str, str]], Counter[tuple[str, str]]]:
    """The steps' time and calls, by kind ("kernel" or "operator") and name. An operator's time is self time."""
    trace, operators = events.trace, events.operators.members
    kernels = events.work[steps.owner >= 0]
    # Launches are their operators' children, as in torch's own tables.
    launches = events.where(Role.LAUNCH)
    around = events.operators.innermost(events.start_place(launches))
    launching = np.bincount(trace.label[around[around >= 0]], events.lengths(launches[around >= 0]), len(trace.labels))
    time_us: Any = Counter()
    calls: Counter[tuple[str, str]] = Counter()
    for kind, chosen, lengths in (
        ("kernel", kernels, events.lengths(kernels)),
        ("operator", operators, events.operators.self_times()),
    ):
        counts = np.bincount(trace.label[chosen])
        sums = (np.bincount(trace.label[chosen], lengths, len(trace.labels)) - launching).clip(0)
        for label in np.flatnonzero(counts):
            time_us[kind, trace.labels[label][1]] += float(sums[label]) / 1000
            calls[kind, trace.labels[label][1]] += int(counts[label])
    return time_us, calls
