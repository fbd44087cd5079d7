"""For each module: its device time in the forward and the backward pass, and its tensors at the peak of memory."""

import re
from collections import Counter

import numpy as np

from runner.traces.analyses.window import BACKWARD
from runner.traces.events import Events, Nesting
from runner.traces.trace import MODULE_PREFIX, Ints, Role

BEFORE_RECORDING = "(before the recording)"
_MAX_ROWS = 50

# The class of the module and the operator that made them, their bytes, and their number.
LiveRow = tuple[str, str, int, int | None]


def _name_and_class(label: str) -> tuple[str, str]:
    """torch's tracer writes `Linear_3`. Our own capture writes `Linear@layers.0.up`."""
    name = label.removeprefix(MODULE_PREFIX)
    kind, at, path = name.partition("@")
    return (path or kind, kind) if at else (name, re.sub(r"_\d+$", "", name))


def measure_modules(events: Events) -> dict[tuple[str, str], Ints]:
    """By name and class: the calls, and the forward and backward nanoseconds with the modules inside."""
    trace, calls = events.trace, events.where(Role.MODULE)
    if not len(calls):
        return {}
    columns = (None, events.device_time_inside(calls), _backward_times(events, calls))
    sums = np.column_stack([np.bincount(trace.label[calls], weights) for weights in columns]).astype(np.int64)
    totals: dict[tuple[str, str], Ints] = {}
    for label in np.unique(trace.label[calls]):
        key = _name_and_class(trace.labels[label][1])
        totals[key] = totals.get(key, 0) + sums[label]
    return totals


def _backward_times(events: Events, calls: Ints) -> Ints:
    """A backward function has the sequence number of the last forward operator before it that has that number."""
    trace, operators = events.trace, events.where(Role.OPERATOR)
    if trace.sequence is None:
        return np.zeros(len(calls))
    numbered = operators[trace.sequence[operators] >= 0]
    functions = trace.named(BACKWARD, numbered)
    forward = np.setdiff1d(numbered, trace.named(re.compile(r"Backward|^autograd::"), numbered))
    if not len(functions) or not len(forward):
        return np.zeros(len(calls))
    both = np.concatenate([forward, functions])
    both = both[np.lexsort((trace.start[both], trace.sequence[both]))]
    is_function = np.isin(both, functions)
    latest_forward = both[np.maximum.accumulate(np.where(is_function, 0, np.arange(len(both))))]
    is_same_number = trace.sequence[latest_forward] == trace.sequence[both]
    paired = is_function & is_same_number & ~np.isin(latest_forward, functions)
    places = events.start_place(latest_forward[paired])
    times = events.device_time_inside(both[paired])
    order = np.argsort(places, kind="stable")
    sums, places = np.append(0, np.cumsum(times[order])), places[order]
    first = np.searchsorted(places, events.start_place(calls))
    stop = np.searchsorted(places, events.end_place(calls))
    return np.asarray(sums[stop] - sums[first])


def live_at_peak(events: Events) -> list[LiveRow]:
    """The largest first. Weights and the optimizer's state were allocated before the recording."""
    trace = events.trace
    if trace.allocations is None or not len(trace.memory):
        return []
    records = trace.memory_records()
    records = records[: int(trace.memory[records, 1].argmax()) + 1]
    peak_bytes = int(trace.memory[records[-1], 1])
    # An address is alive if its last record before the peak took memory.
    newest_first = records[::-1]
    latest = newest_first[np.unique(trace.allocations[newest_first, 0], return_index=True)[1]]
    live = latest[trace.allocations[latest, 1] > 0]
    places = events.place(trace.allocations[live, 2], trace.memory[live, 0])
    operators = events.operators.outermost(places)
    modules = Nesting(events, events.where(Role.MODULE)).innermost(places)
    sizes, tensors = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for module, operator, size in np.column_stack([modules, operators, trace.allocations[live, 1]]).tolist():
        name = trace.name_of(operator).removeprefix("autograd::engine::evaluate_function: ") if operator >= 0 else ""
        key = (_name_and_class(trace.name_of(module))[1] if module >= 0 else "", name)
        sizes[key] += size
        tensors[key] += 1
    rows: list[LiveRow] = [(*key, size, tensors[key]) for key, size in sizes.most_common(_MAX_ROWS)]
    if (earlier := peak_bytes - sizes.total()) > 0:
        rows.append(("", BEFORE_RECORDING, earlier, None))
    return sorted(rows, key=lambda row: -row[2])
