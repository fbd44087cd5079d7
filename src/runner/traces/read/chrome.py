"""The Chrome trace format, which torch's and Ascend's profilers write."""

import re
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from runner.traces.intervals import Ints
from runner.traces.read.chrome_events import Arguments, Details, Event, EventStream, write_repaired
from runner.traces.roles import ASCEND_PROCESSES, MODULE_PREFIX, STEP_NAME
from runner.traces.trace import NotATrace, Trace, TraceReader

# About 2096 in epoch nanoseconds. Sums of two such times still fit 64 bits.
_LATEST_NS = 4e18
_SHORTEST_FRAME_US = 200
_NO_ARGUMENTS = Arguments()


def _read_file(path: Path) -> Trace:
    try:
        return _read(EventStream(path))
    except ValueError:
        # A time is no number. The slow reading finds such events, and leaves them out.
        return _read(EventStream(path, careful=True))


def _read(stream: EventStream) -> Trace:
    labels: dict[Any, int] = defaultdict(count().__next__)
    threads: dict[Any, int] = defaultdict(count().__next__)
    details, processes, thread_ranks = Details(), {}, {}
    columns: list[list[Ints]] = [[] for _ in range(9)]
    for events, text in stream:
        timed = [event for event in events if event.ph == "X" and (event.cat != "python_function" or _matters(event))]
        others = [event for event in events if event.ph in ("i", "M")]
        if b'"torch_to_npu"' in text:
            timed += [_as_launch(event) for event in events if event.ph == "s" and event.name == "torch_to_npu"]
        arguments = [event.args or _NO_ARGUMENTS for event in timed]
        if b'"rank"' in text:
            thread_ranks.update(_stated_ranks(timed, threads))
        processes.update(
            {event.pid: str(event.args.name) for event in others if event.name == "process_name" and event.args}
        )
        memory = [event for event in others if event.name == "[memory]" and event.args and event.args.allocated >= 0]
        start = _times(timed)
        lengths = np.array([event.dur for event in timed], np.float64) * 1000
        totals = [(event.args.allocated, event.args.device_type) for event in memory if event.args]
        changes = [
            (event.args.address, event.args.size, threads[event.pid, event.tid]) for event in memory if event.args
        ]
        parts = (
            start,
            start + np.nan_to_num(lengths).clip(0, _LATEST_NS).round().astype(np.int64),
            np.array([labels[event.cat, event.name] for event in timed], np.int32),
            np.array([threads[event.pid, event.tid] for event in timed], np.int32),
            # An event has at most one of the two ids, and the other is -1: all ones.
            _whole([args.correlation & args.connection_id for args in arguments]),
            details.of(timed, arguments),
            _whole([-1 if args.sequence is None else args.sequence for args in arguments]).astype(np.int32),
            np.column_stack([_times(memory), _whole(totals).reshape(-1, 2)]),
            _whole(changes).reshape(-1, 3),
        )
        for column, part in zip(columns, parts, strict=True):
            column.append(part)
    if not labels:
        raise NotATrace(f"{stream.source.path} is not a profiler trace: no event in it takes time")
    _add_host_spans(stream.host_spans, columns, labels)
    # One at a time, so that only one column is ever held twice.
    start, end, label, thread, link, detail, sequence, totals_by_time, allocations = (
        np.concatenate(columns.pop(0)) for _ in range(9)
    )
    named = [
        ((category or "").lower(), "exit" if name == stream.unfinished_step else name) for category, name in labels
    ]
    known_threads = list(threads)
    trace = Trace(stream.source, start, end, label, thread, link, named, known_threads, processes, totals_by_time)
    trace.allocations = allocations
    trace.sequence = sequence
    trace.thread_ranks = thread_ranks
    trace.detail, trace.details = detail, details.parsed()
    if ("async_npu", "torch_to_npu") in named:
        _link_ascends_kernels(trace, named.index(("async_npu", "torch_to_npu")))
    return trace


def _matters(frame: Event) -> bool:
    """Python's frames are most of a trace with stacks, and a short one explains no gap."""
    return float(frame.dur) >= _SHORTEST_FRAME_US or frame.name.startswith(MODULE_PREFIX)


def _stated_ranks(events: list[Event], threads: dict[Any, int]) -> dict[int, int]:
    """Two ranks may use the same process and thread numbers, so a stated rank becomes part of the thread."""
    found = {}
    for event in events:
        if event.args and type(rank := event.args.rank) is int and 0 <= rank < 2**31:
            event.tid = f"{event.tid} of rank {rank}"
            found[threads[event.pid, event.tid]] = rank
    return found


def _as_launch(flow: Event) -> Event:
    """Ascend launches from a thread of its own. This arrow starts in the operator, and its id is the kernel's start."""
    flow.args = Arguments(correlation=flow.id if type(flow.id) is int else -1)
    return flow


def _link_ascends_kernels(trace: Trace, arrow_label: int) -> None:
    is_arrow = trace.label == arrow_label
    on_device = np.array([trace.processes.get(pid) in ASCEND_PROCESSES for pid, _ in trace.threads])[trace.thread]
    pointed_at = on_device & np.isin(trace.start, trace.link[is_arrow])
    trace.link[pointed_at] = trace.start[pointed_at]


def _add_host_spans(spans: list[tuple[str, float, float]], columns: list[list[Ints]], labels: dict[Any, int]) -> None:
    marks = [
        number for (category, name), number in labels.items() if category == "user_annotation" and STEP_NAME.match(name)
    ]
    if not spans or not marks:
        return
    is_mark = [np.isin(part, marks) for part in columns[2]]
    starts, threads = (
        np.concatenate([part[marks] for part, marks in zip(columns[index], is_mark, strict=True)]) for index in (0, 3)
    )
    times = starts.min() + (np.array([span[1:] for span in spans], np.float64).clip(0, 1e12) * 1000).astype(np.int64)
    names = np.array([labels["python_function", span[0]] for span in spans], np.int32)
    nothing = np.full(len(spans), -1, np.int32)
    parts = (times[:, 0], times[:, 1], names, np.full(len(spans), threads[0], np.int32), nothing, nothing, nothing)
    for column, part in zip(columns, parts, strict=False):
        column.append(part)


def _whole(numbers: list[Any]) -> Ints:
    try:
        return np.array(numbers, np.int64)
    except OverflowError:
        # Some tools write ids as unsigned.
        return np.asarray(np.array(numbers, object) % 2**63, np.int64)


def _times(events: list[Event]) -> Ints:
    text = b" ".join([event.ts for event in events]).replace(b'"', b"")
    if re.search(rb"[^-+.\deE ]", text):
        raise ValueError("a time is no number")
    # Long doubles keep nanoseconds in epoch microseconds.
    times: Ints = np.fromstring(text, np.longdouble, sep=" ") if events else np.zeros(0)
    if len(times) != len(events):
        raise ValueError("a time is no number")
    return np.asarray((times * 1000).clip(-_LATEST_NS, _LATEST_NS).round(), np.int64)


CHROME = TraceReader((".json", ".json.gz"), _read_file, write_repaired)
