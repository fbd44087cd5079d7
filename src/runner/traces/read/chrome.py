"""The Chrome trace format, which torch's and Ascend's profilers write."""

import re
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from runner.traces.intervals import Ints
from runner.traces.read.chrome_events import Arguments, Event, EventStream, number_details, parse_inputs, write_repaired
from runner.traces.roles import ASCEND_PROCESSES, MODULE_PREFIX, STEP_NAME
from runner.traces.trace import Message, NotATrace, Trace, TraceReader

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
    details: dict[Any, int] = defaultdict(count().__next__)
    processes, thread_ranks = {}, {}
    # The parts of each of the trace's arrays.
    columns: dict[str, list[Ints]] = defaultdict(list)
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
        parts = {
            "start": start,
            "end": start + np.nan_to_num(lengths).clip(0, _LATEST_NS).round().astype(np.int64),
            "label": np.array([labels[event.cat, event.name] for event in timed], np.int32),
            "thread": np.array([threads[event.pid, event.tid] for event in timed], np.int32),
            # An event has at most one of the two ids, and the other is -1: all ones.
            "link": _whole([args.correlation & args.connection_id for args in arguments]),
            "detail": number_details(timed, arguments, details),
            "sequence": _whole([-1 if args.sequence is None else args.sequence for args in arguments]).astype(np.int32),
            "memory": np.column_stack([_times(memory), _whole(totals).reshape(-1, 2)]),
            "allocations": _whole(changes).reshape(-1, 3),
        }
        for name, part in parts.items():
            columns[name].append(part)
    if not labels:
        raise NotATrace(f"{stream.source.path} is not a profiler trace: no event in it takes time")
    _add_host_spans(stream, columns, labels)
    # One at a time, so that only one column is ever held twice.
    arrays: dict[str, Any] = {name: np.concatenate(columns.pop(name)) for name in list(columns)}
    named = [((cat or "").lower(), "exit" if name == stream.unfinished_step else name) for cat, name in labels]
    trace = Trace(stream.source, labels=named, threads=list(threads), processes=processes, **arrays)
    trace.thread_ranks = thread_ranks
    trace.details = [key if isinstance(key, Message) else parse_inputs(key) for key in details]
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


def _add_host_spans(stream: EventStream, columns: dict[str, list[Ints]], labels: dict[Any, int]) -> None:
    spans = stream.host_spans
    marks = [number for (cat, name), number in labels.items() if cat == "user_annotation" and STEP_NAME.match(name)]
    if not spans or not marks:
        return
    is_mark = np.isin(np.concatenate(columns["label"]), marks)
    first_step = np.concatenate(columns["start"])[is_mark].min()
    times = first_step + (np.array([span[1:] for span in spans], np.float64).clip(0, 1e12) * 1000).astype(np.int64)
    columns["start"].append(times[:, 0])
    columns["end"].append(times[:, 1])
    columns["label"].append(np.array([labels["python_function", span[0]] for span in spans], np.int32))
    columns["thread"].append(np.full(len(spans), np.concatenate(columns["thread"])[is_mark][0], np.int32))
    for name in ("link", "detail", "sequence"):
        columns[name].append(np.full(len(spans), -1, np.int32))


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
