"""One typical step as tracks of spans, coarse enough to be drawn in a page."""

from dataclasses import dataclass

import numpy as np

from runner.traces.analyses.steps import Steps
from runner.traces.events import Events
from runner.traces.trace import ASCEND_PROCESSES, MODULE_PREFIX, Ints, Role

MAX_SPANS_IN_TRACK = 3000
_NAME_LENGTH = 90
_HOST_RANGES = {
    Role.LOADER: "loader",
    Role.OPTIMIZER: "optimizer",
    Role.GARBAGE_COLLECTION: "stall",
    Role.COMPILING: "stall",
}
_WORK = {Role.KERNEL: "compute", Role.COLLECTIVE: "comm", Role.COPY: "copy", Role.HOST_COLLECTIVE: "comm"}

# Microseconds from the step's start to its start and end, a kind, a name, and how many events it stands for.
Span = tuple[float, float, str, str, int]


@dataclass(frozen=True)
class StepTimeline:
    step: int | None
    length_us: float
    tracks: dict[str, list[Span]]


def typical_step(events: Events, steps: Steps) -> StepTimeline:
    trace, lengths = events.trace, np.diff(steps.edges)[steps.first_counted :]
    index = steps.first_counted + int(np.argsort(lengths, kind="stable")[(len(lengths) - 1) // 2])
    begin, end = int(steps.edges[index]), int(steps.edges[index + 1])
    # A host that is a whole step ahead is busy with another step by then, or has stopped. So its own time is shown.
    lead = 0
    if len(steps.marks) and trace.end[steps.marks[index]] <= begin:
        lead = begin - int(trace.start[steps.marks[index]])

    def during(chosen: Ints, earlier: int = lead) -> Ints:
        return np.asarray(chosen[(trace.end[chosen] > begin - earlier) & (trace.start[chosen] < end - earlier)])

    groups = {
        "phases": during(events.where(*_HOST_RANGES)),
        "modules": _below_the_model(events, during(events.where(Role.MODULE))),
    }
    operators = during(events.operators.members)
    for number, thread in enumerate(_busiest_threads(events, operators, 3)):
        name = f"host {number + 1}" if number else "host"
        groups[name] = _outermost(events, operators[trace.thread[operators] == thread])
    suffix = f", {lead / 1e6:.3g} ms earlier" if lead else ""
    tracks = {name + suffix: _spans(events, chosen, begin - lead, end - lead) for name, chosen in groups.items()}
    work = during(events.work, 0)
    for thread in _busiest_threads(events, work, 6):
        pid, stream = trace.threads[thread]
        device = trace.processes[pid] if trace.processes.get(pid) in ASCEND_PROCESSES else f"device {pid}"
        name = f"{device}, stream {str(stream).removeprefix('stream ').partition(' ')[0]}"
        tracks[name] = _spans(events, work[trace.thread[work] == thread], begin, end)
    shown = {name: coarsened(spans, MAX_SPANS_IN_TRACK) for name, spans in tracks.items() if spans}
    return StepTimeline(steps.numbers[index], (end - begin) / 1000, shown)


def _busiest_threads(events: Events, chosen: Ints, limit: int) -> list[int]:
    busy = np.bincount(events.trace.thread[chosen], events.lengths(chosen))
    return sorted(int(thread) for thread in np.argsort(-busy)[:limit] if busy[thread] > 0)


def _outermost(events: Events, chosen: Ints) -> Ints:
    trace = events.trace
    chosen = chosen[np.lexsort((-trace.end[chosen], trace.start[chosen]))]
    reach = np.maximum.accumulate(np.append(np.iinfo(np.int64).min, trace.end[chosen[:-1]]))
    return np.asarray(chosen[trace.end[chosen] > reach[: len(chosen)]])


def _below_the_model(events: Events, calls: Ints) -> Ints:
    """The first level with several modules, which is a model's layers."""
    level = _outermost(events, calls)
    while len(level) < 4 and len(calls := np.setdiff1d(calls, level)):
        level = _outermost(events, calls)
    return level


def _spans(events: Events, chosen: Ints, begin: int, end: int) -> list[Span]:
    trace = events.trace
    chosen = trace.by_start(chosen)
    starts, ends = (((times[chosen].clip(begin, end) - begin) / 1000).tolist() for times in (trace.start, trace.end))
    labels = trace.label[chosen].tolist()
    names = {label: trace.labels[label][1].removeprefix(MODULE_PREFIX).removeprefix("void ") for label in set(labels)}
    kinds = {**_WORK, **_HOST_RANGES, Role.MODULE: "host"}
    on_host = "host" if events.on_device else "compute"
    return [
        (start, stop, kinds.get(role, on_host), names[label][:_NAME_LENGTH], 1)
        for start, stop, role, label in zip(starts, ends, events.roles[chosen].tolist(), labels, strict=True)
    ]


def coarsened(spans: list[Span], limit: int) -> list[Span]:
    """Short neighbours become one span, under the longest one's name, until there are few enough."""
    resolution = (max(span[1] for span in spans) - spans[0][0]) / limit / 8 if spans else 0
    while len(spans) > limit:
        resolution = 2 * resolution or 1
        merged = [spans[0]]
        for span in spans[1:]:
            last = merged[-1]
            if span[1] - last[0] > resolution:
                merged.append(span)
            else:
                longer = max(last, span, key=lambda interval: interval[1] - interval[0])
                merged[-1] = (last[0], max(last[1], span[1]), longer[2], longer[3], last[4] + span[4])
        spans = merged
    return spans
