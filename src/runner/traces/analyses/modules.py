"""For each module: its device time in the forward and the backward pass, and its tensors at the peak of memory."""

import re
from collections import Counter

import numpy as np

from runner.traces.analyses.window import BACKWARD
from runner.traces.events import Events, Nesting
from runner.traces.trace import MODULE_PREFIX, Ints, Role

BEFORE_RECORDING = "(before the recording)"
_MAX_ROWS = 50
_OUTPUT_LAYER = re.compile(r"(^|\.)(lm_head|embed_out|predictions\.decoder|vocab_projector)$|^(output|head)$")

# The class of the module and the operator that made them, their bytes, and their number.
LiveRow = tuple[str, str, int, int | None]


def _name_and_class(label: str) -> tuple[str, str]:
    """torch's tracer writes `Linear_3`. Our own capture writes `Linear@layers.0.up`."""
    name = label.removeprefix(MODULE_PREFIX)
    kind, at, path = name.partition("@")
    return (path or kind, kind) if at else (name, re.sub(r"_\d+$", "", name))


def measure_modules(events: Events) -> dict[tuple[str, str], Ints]:
    """By name and class: the calls, and the forward and backward nanoseconds with the modules inside.

    Two more figures are the parts of those times that lie in no other module of the class, so they can be added up.
    """
    trace, calls = events.trace, events.where(Role.MODULE)
    if not len(calls):
        return {}
    functions = trace.named(BACKWARD, events.where(Role.OPERATOR))
    # Under gradient checkpointing, a backward function calls modules again. That is backward time.
    is_recomputed = Nesting(events, functions).innermost(events.start_place(calls)) >= 0
    nesting = Nesting(events, calls[~is_recomputed])
    backward = _backward_times(events, nesting.members, Nesting(events, np.append(functions, calls[is_recomputed])))
    times = np.column_stack([events.device_time_inside(nesting.members), backward]).astype(np.int64)
    labels, label = np.unique(trace.label[nesting.members], return_inverse=True)
    keys = [_name_and_class(trace.labels[own][1]) for own in labels]
    classes = np.unique([kind for _, kind in keys], return_inverse=True)[1]
    outer_times = [times * nesting.is_outermost_of(kinds)[:, None] for kinds in (label, classes[label])]
    totals: dict[tuple[str, str], Ints] = {}
    for index, figures in zip(label, np.column_stack([np.ones_like(label), *outer_times]), strict=True):
        totals[keys[index]] = totals.get(keys[index], 0) + figures
    return totals


def avoidable_times(events: Events, modules: dict[tuple[str, str], Ints]) -> dict[str, float]:
    """The microseconds of recomputing, and of a language model's output layer."""
    calls = events.where(Role.MODULE)
    functions = events.trace.named(BACKWARD, events.where(Role.OPERATOR))
    recomputed = Nesting(events, calls[Nesting(events, functions).innermost(events.start_place(calls)) >= 0])
    outermost = recomputed.members[recomputed.is_outermost_of(np.zeros_like(recomputed.members))]
    layers = [times for (name, kind), times in modules.items() if kind == "Linear" and _OUTPUT_LAYER.search(name)]
    return {
        "recomputing": float(events.device_time_inside(outermost).sum()) / 1000,
        "output_layer": sum(int(forward + backward) for _, forward, backward, *_ in layers) / 1000,
    }


def _backward_times(events: Events, calls: Ints, backward: Nesting) -> Ints:
    """`backward` has the backward functions and the recomputed calls. Each is traced back to the forward pass."""
    trace, operators = events.trace, events.where(Role.OPERATOR)
    if trace.sequence is None:
        return np.zeros(len(calls))
    numbered = operators[trace.sequence[operators] >= 0]
    forward = np.setdiff1d(numbered, trace.named(re.compile(r"Backward|^autograd::"), numbered))
    # The earlier event that each comes from, or -1. The last entry serves that index.
    origin = np.full(len(trace.start) + 1, -1)
    origin[calls] = calls
    around = backward.innermost(events.start_place(forward))
    origin[forward] = np.where(around >= 0, around, forward)
    recomputed = backward.members[events.roles[backward.members] == Role.MODULE]
    origin[recomputed] = _latest_alike(events, calls, recomputed, trace.label)
    # A function has its forward operator's number. Recomputing may run in a thread that counts by itself.
    functions = trace.named(BACKWARD, numbered)
    is_inner = backward.outermost(events.start_place(functions)) != functions
    origin[functions[~is_inner]] = _latest_alike(events, forward[around < 0], functions[~is_inner], trace.sequence)
    origin[functions[is_inner]] = _latest_alike(events, forward[around >= 0], functions[is_inner], trace.sequence)
    first = backward.members
    while (origin[first] != first).any():
        first = origin[first]
    places = events.start_place(first[first >= 0])
    times = backward.without_children(events.device_time_inside(backward.members))[first >= 0]
    order = np.argsort(places, kind="stable")
    sums, places = np.append(0, np.cumsum(times[order])), places[order]
    start = np.searchsorted(places, events.start_place(calls))
    stop = np.searchsorted(places, events.end_place(calls))
    return np.asarray(sums[stop] - sums[start])


def _latest_alike(events: Events, candidates: Ints, wanted: Ints, keys: Ints) -> Ints:
    """For each of `wanted`, the last candidate before it that has the same key, or -1."""
    both = np.append(wanted, candidates)
    order = np.lexsort((events.trace.start[both], keys[both]))
    position = np.maximum.accumulate(np.where(order >= len(wanted), np.arange(len(both)), -1))
    found = np.append(both[order], -1)[position][np.argsort(order)[: len(wanted)]]
    return np.where(keys[found] == keys[wanted], found, -1)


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
