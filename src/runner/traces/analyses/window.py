"""Where the time of one trace went, on each of its devices: over its whole span, and step by step."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.traces.analyses.collectives import Collectives
from runner.traces.analyses.gaps import Gap, Idle, find_gaps
from runner.traces.analyses.steps import Steps
from runner.traces.events import DEVICE_WORK, Events, Intervals
from runner.traces.trace import ASCEND_PROCESSES, Ints, Role

BACKWARD = re.compile(r"^autograd::engine::evaluate_function")
# After the last node, DDP still waits for its all-reduce and copies the result.
_ENDS_BACKWARD = re.compile(f"{BACKWARD.pattern}|reducer::copy_bucket_to_grad")
# A process often touches another device once, such as device 0. That is no second device.
_MIN_DEVICE_SHARE = 0.01

Times = dict[str, float]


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
