"""Device time, FLOPs and bytes for each operator and shape."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from runner.traces.analyses.arithmetic import MATRIX_PRODUCTS, cost_of, type_bytes
from runner.traces.analyses.steps import Steps
from runner.traces.events import Events
from runner.traces.trace import Inputs, Ints, Role

_NO_INPUTS = Inputs([], [], [])
_SOFTMAX = re.compile(r"^aten::_softmax(_backward_data)?$")
_BATCHED_PRODUCT = re.compile(r"^aten::(bmm|baddbmm)$")
_FLOAT32_KERNEL = re.compile(r"^(?!.*conv).*(sgemm|gemm_f32f32_f32f32|Cijk_\w{4}_\w{4}_S_?B)")
_MUCH_ARITHMETIC = re.compile(r"mm(_v2)?$|matmul|linear$|attention|conv|lstm|gru|rnn")
_INSIDE_A_COUNTED_ONE = re.compile(r"^aten::(\w+_convolution(_\w+)?|_conv_depthwise2d|_\w+_attention_(for|back)ward)$")
_LITTLE_ARITHMETIC = re.compile(r"^triton_(poi|per|red|for)|^(record_param_comms|nccl:|c10d::)|[Nn]orm|Optimizer")
_TF32_KERNEL = re.compile(r"tf32|tensorop_s\d+gemm_\d")


class Operator(NamedTuple):
    operator: str
    input_shapes: str
    dtype: str
    # Of one call.
    flops: int | None
    bytes: int | None


@dataclass
class Operators:
    # Each one's calls, and its nanoseconds on the device with and without the operators inside.
    totals: dict[Operator, Ints]
    # Totals over the steps: `flops`, and the microseconds of `float32`, `tf32`, `softmax` and `bmm`.
    in_steps: Counter[str]


def measure_operators(events: Events, steps: Steps) -> Operators:
    trace, members = events.trace, events.operators.members
    times = events.device_time_inside(members)
    self_times = _self_times(events)[times > 0]
    members, times = members[times > 0], times[times > 0]
    details = trace.detail[members] if trace.detail is not None else np.full(len(members), -1)
    distinct, row = np.unique(trace.label[members].astype(np.int64) * 2**32 + details + 1, return_inverse=True)
    described = [_describe(events, *divmod(int(key), 2**32)) for key in distinct]
    columns = [np.bincount(row, weights).round().astype(np.int64) for weights in (None, times, self_times)]
    totals: dict[Operator, Ints] = {}
    for operator, figures in zip(described, np.column_stack(columns), strict=True):
        totals[operator] = totals.get(operator, 0) + figures

    in_steps = np.ones(len(members), bool)
    if len(steps.marks):
        starts = trace.start[members]
        in_steps = (starts >= trace.start[steps.marks[0]]) & (starts < trace.end[steps.marks[-1]])
    sums: Any = Counter()
    calls, device_ns = (np.bincount(row[in_steps], weights, len(described)) for weights in (None, times[in_steps]))
    for operator, number, time_ns in zip(described, calls.tolist(), device_ns.tolist(), strict=True):
        sums["flops"] += number * (operator.flops or 0)
        sums["softmax"] += time_ns / 1000 if _SOFTMAX.match(operator.operator) else 0
        sums["bmm"] += time_ns / 1000 if _BATCHED_PRODUCT.match(operator.operator) else 0
        if operator.operator in MATRIX_PRODUCTS and operator.dtype == "float" and events.on_device:
            sums["float32"] += time_ns / 1000
    owned = events.work[steps.owner >= 0]
    sums["tf32"] = min(int(events.lengths(trace.named(_TF32_KERNEL, owned)).sum()) / 1000, sums["float32"])
    if not any(operator.dtype for operator in described):
        # Without shapes, only the kernels' names tell the type.
        sums["float32"] = int(events.lengths(trace.named(_FLOAT32_KERNEL, owned)).sum()) / 1000
    return Operators(totals, sums)


def _self_times(events: Events) -> Ints:
    """For each of the operators' members: the device work that it launched itself."""
    if not events.on_device:
        return events.operators.self_times()
    known = events.launch >= 0
    around = events.operators.innermost(events.start_place(events.launch[known]))
    by_event = np.bincount(around[around >= 0], events.lengths(events.work[known])[around >= 0], len(events.roles))
    return np.asarray(by_event[events.operators.members])


def _describe(events: Events, label: int, detail_plus_one: int) -> Operator:
    name = events.trace.labels[label][1]
    detail = events.trace.details[detail_plus_one - 1] if detail_plus_one else None
    inputs = detail if isinstance(detail, Inputs) else _NO_INPUTS
    shapes = json.dumps([shape for shape in inputs.shapes if shape], separators=(",", ":")) if inputs.shapes else ""
    dtype = next((kind for kind in inputs.types if type_bytes(kind)), "")
    return Operator(name, shapes, dtype, *cost_of(name, inputs))


def share_without_flops(events: Events, steps: Steps, operators: Operators) -> float:
    """Of the steps' compute: work whose FLOPs matter and cannot be counted, as in a CUDA graph or a custom kernel."""
    compute = (steps.owner >= 0) & (events.roles[events.work] == Role.KERNEL)
    launch, lengths = events.launch[compute], events.lengths(events.work[compute])
    outside = (launch < 0) | (events.operators.innermost(events.start_place(launch)) < 0)
    self_ns = {operator: time_ns for operator, (_, _, time_ns) in operators.totals.items()}
    uncounted = sum(time_ns for operator, time_ns in self_ns.items() if _lacks_formula(operator))
    return float(lengths[outside].sum() / max(lengths.sum(), 1) + uncounted / max(sum(self_ns.values()), 1))


def _lacks_formula(operator: Operator) -> bool:
    """An operator that is not torch's own may do anything. Inductor's pointwise kernels do little arithmetic."""
    name = operator.operator
    if operator.flops or _INSIDE_A_COUNTED_ONE.search(name) or _LITTLE_ARITHMETIC.search(name):
        return False
    return bool(_MUCH_ARITHMETIC.search(name)) or not name.startswith("aten::")
