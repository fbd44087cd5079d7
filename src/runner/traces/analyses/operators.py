"""Device time, FLOPs and bytes for each operator and shape. Bytes are each input and output once."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from runner.traces.analyses.steps import Steps
from runner.traces.events import Events
from runner.traces.trace import Inputs, Ints, Role

_TYPE_BYTES = (
    # An element of these holds two 4-bit numbers.
    (r"float4|fp4", 1),
    (r"complexdouble|complex<double", 16),
    (r"double|long|64|complex", 8),
    (r"half|16|short", 2),
    (r"float8|fp8|int8|char|byte|bool", 1),
    (r"float|int|32", 4),
)
_NO_INPUTS = Inputs([], [], [])
_SOFTMAX = re.compile(r"^aten::_softmax(_backward_data)?$")
_BATCHED_PRODUCT = re.compile(r"^aten::(bmm|baddbmm)$")
_FLOAT32_KERNEL = re.compile(r"^(?!.*conv).*(sgemm|gemm_f32f32_f32f32|Cijk_\w{4}_\w{4}_S_?B)")
_MUCH_ARITHMETIC = re.compile(r"mm(_v2)?$|matmul|linear$|attention|conv|lstm|gru|rnn")
_INSIDE_A_COUNTED_ONE = re.compile(r"^aten::(\w+_convolution(_\w+)?|_conv_depthwise2d|_\w+_attention_(for|back)ward)$")
_LITTLE_ARITHMETIC = re.compile(r"^triton_(poi|per|red|for)|^(record_param_comms|nccl:|c10d::)|[Nn]orm|Optimizer")
_TF32_KERNEL = re.compile(r"tf32|tensorop_s\d+gemm_\d")


@cache
def type_bytes(name: str) -> int | None:
    """For the names that torch's operators, its collectives and Ascend use."""
    if re.search("Scalar|List|None|Device", name):
        return None
    return next((size for pattern, size in _TYPE_BYTES if re.search(pattern, name.lower())), None)


def cost_of(operator: str, inputs: Inputs) -> tuple[int | None, int | None]:
    """The FLOPs and the bytes of one call, where they are known."""
    if operator not in _FORMULAS:
        return None, None
    try:
        flops, elements = _FORMULAS[operator](inputs)
    except (ValueError, TypeError, IndexError, ZeroDivisionError):
        # Older traces lack some arguments, and nested tensors have no shape.
        return None, None
    size = next(filter(None, map(type_bytes, inputs.types)), None)
    return flops or None, elements * size if size else None


def _product(inputs: Inputs, first: int) -> tuple[int, int]:
    """`first` is the position of the left matrix. A bias comes before it."""
    (*batch, rows, inner), right = inputs.shapes[first], inputs.shapes[first + 1]
    output = math.prod(batch) * rows * right[-1]
    read = sum(math.prod(shape) for shape in inputs.shapes[: first + 2])
    return 2 * output * inner * _numbers_in_element(inputs, first) + (output if first else 0), read + output


def _numbers_in_element(inputs: Inputs, position: int) -> int:
    return 2 if "float4" in "".join(inputs.types[position : position + 1]).lower() else 1


def _grouped_product(inputs: Inputs) -> tuple[int, int]:
    """Each expert has a matrix of a 3-D operand, and a slice of a 2-D one. Rows that no group takes are counted too."""
    left, right = inputs.shapes[:2]
    groups = left[0] if len(left) == len(right) == 3 else 1
    output = groups * left[-2] * right[-1]
    return 2 * output * left[-1] * _numbers_in_element(inputs, 0), math.prod(left) + math.prod(right) + output


def _attention(inputs: Inputs, causal: int, *, is_backward: bool = False, heads_first: bool = True) -> tuple[int, int]:
    query, key, value = inputs.shapes[1:4] if is_backward else inputs.shapes[:3]
    rows, keys = math.prod(query[:-1]), key[-2] if heads_first else key[-3]
    moved = math.prod(query) + math.prod(key) + math.prod(value) + rows * value[-1]
    # The backward pass computes the scores again, and four gradients.
    widths = 3 * query[-1] + 2 * value[-1] if is_backward else query[-1] + value[-1]
    flops = 2 * rows * keys * widths
    return flops // 2 if inputs.values[causal] == "True" else flops, 2 * moved if is_backward else moved


def _convolution(inputs: Inputs) -> tuple[int, int]:
    source, weight, bias = inputs.shapes[:3]
    stride, padding, dilation, extra = (_for_each_side(inputs.values[index], source) for index in (3, 4, 5, 7))
    spans = [gap * (taps - 1) + 1 - 2 * pad for taps, gap, pad in zip(weight[2:], dilation, padding, strict=True)]
    sides = list(zip(source[2:], stride, spans, extra, strict=True))
    if inputs.values[6] == "True":
        lengths = [(size - 1) * step + span + more for size, step, span, more in sides]
        output = source[0] * weight[1] * int(inputs.values[8]) * math.prod(lengths)
        products = math.prod(source)
    else:
        lengths = [(size - span) // step + 1 for size, step, span, _ in sides]
        output = products = source[0] * weight[0] * math.prod(lengths)
    flops = 2 * products * math.prod(weight[1:]) + (output if bias else 0)
    return flops, math.prod(source) + math.prod(weight) + (bias[0] if bias else 0) + output


def _for_each_side(text: str, source: list[int]) -> list[int]:
    values: list[int] = json.loads(text)
    return values * (len(source) - 2) if len(values) == 1 else values


def _convolution_backward(inputs: Inputs) -> tuple[int, int]:
    gradient, source, weight = inputs.shapes[:3]
    wanted = json.loads(inputs.values[10].lower())
    products = math.prod(source if inputs.values[7] == "True" else gradient)
    gradients = sum(wanted[:2])
    flops = gradients * 2 * products * math.prod(weight[1:]) + (math.prod(gradient) if wanted[2] else 0)
    # Each gradient reads two of the tensors and writes the third.
    return flops, gradients * sum(map(math.prod, (gradient, source, weight)))


def _elementwise(inputs: Inputs) -> tuple[int, int]:
    sizes = [math.prod(shape) for shape in inputs.shapes if shape]
    return 0, sum(sizes) + max(sizes)


MATRIX_PRODUCTS = {
    **{f"aten::{name}": 0 for name in ("mm", "bmm", "_scaled_mm", "_scaled_mm_v2", "_int_mm")},
    **{f"aten::{name}": 1 for name in ("addmm", "addmm_", "baddbmm", "_addmm_activation")},
}
# The position of `is_causal` in the forward and the backward operator.
_ATTENTION = {
    "aten::_scaled_dot_product_flash_attention": (4, 11),
    "aten::_scaled_dot_product_flash_attention_for_cpu": (4, 7),
    "aten::_scaled_dot_product_efficient_attention": (6, 11),
    "aten::_scaled_dot_product_cudnn_attention": (6, 14),
}
_ELEMENTWISE = (
    "add add_ mul mul_ div div_ sub gelu silu relu relu_ sigmoid tanh _softmax _log_softmax native_layer_norm"
)
_FORMULAS: dict[str, Callable[[Inputs], tuple[int, int]]] = {
    **{name: partial(_product, first=first) for name, first in MATRIX_PRODUCTS.items()},
    **{name: partial(_attention, causal=at[0]) for name, at in _ATTENTION.items()},
    **{f"{name}_backward": partial(_attention, causal=at[1], is_backward=True) for name, at in _ATTENTION.items()},
    "flash_attn::_flash_attn_forward": partial(_attention, causal=5, heads_first=False),
    "flash_attn::_flash_attn_backward": partial(_attention, causal=11, is_backward=True, heads_first=False),
    **{f"aten::{name}": _grouped_product for name in ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")},
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    **{f"aten::{name}": _elementwise for name in _ELEMENTWISE.split()},
}


class Operator(NamedTuple):
    operator: str
    input_shapes: str
    dtype: str
    # Of one call.
    flops: int | None
    bytes: int | None


def measure_operators(events: Events, steps: Steps) -> tuple[dict[Operator, Ints], Counter[str]]:
    """Each one's calls, and its nanoseconds on the device with and without the operators inside.

    Also the totals over the steps: `flops`, and the microseconds of `float32`, `tf32`, `softmax` and `bmm`.
    """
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
    return totals, sums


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


def share_without_flops(events: Events, steps: Steps, operators: dict[Operator, Ints]) -> float:
    """Of the steps' compute: work whose FLOPs matter and cannot be counted, as in a CUDA graph or a custom kernel."""
    compute = (steps.owner >= 0) & (events.roles[events.work] == Role.KERNEL)
    launch, lengths = events.launch[compute], events.lengths(events.work[compute])
    outside = (launch < 0) | (events.operators.innermost(events.start_place(launch)) < 0)
    self_ns = {operator: time_ns for operator, (_, _, time_ns) in operators.items()}
    uncounted = sum(time_ns for operator, time_ns in self_ns.items() if _lacks_formula(operator))
    return float(lengths[outside].sum() / max(lengths.sum(), 1) + uncounted / max(sum(self_ns.values()), 1))


def _lacks_formula(operator: Operator) -> bool:
    """An operator that is not torch's own may do anything. Inductor's pointwise kernels do little arithmetic."""
    name = operator.operator
    if operator.flops or _INSIDE_A_COUNTED_ONE.search(name) or _LITTLE_ARITHMETIC.search(name):
        return False
    return bool(_MUCH_ARITHMETIC.search(name)) or not name.startswith("aten::")
