"""Which problem torch gives to MIOpen for one call of `aten::convolution`."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .find_db import major_minor
from .keys import CHANNELS_LAST_LAYOUTS, DEFAULT_LAYOUTS, TORCH_TYPES, ConvProblem, spatial

NHWC_VARIABLE = "PYTORCH_MIOPEN_SUGGEST_NHWC"
_TYPE_NAMES = {getattr(torch, name): key for key, name in TORCH_TYPES.items()}
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


class ConvCall(NamedTuple):
    """The arguments of `aten::convolution`, in order."""

    source: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def as_2d(self) -> "ConvCall":
        """torch runs a 1-D convolution as a 2-D one of height 1, on a contiguous input."""
        if self.source.dim() != 3:
            return self
        return self._replace(
            source=self.source.contiguous().unsqueeze(2),
            weight=self.weight.unsqueeze(2),
            stride=spatial(self.stride, 1),
            padding=spatial(self.padding, 1, height=0),
            dilation=spatial(self.dilation, 1),
            output_padding=spatial(self.output_padding, 1, height=0),
        )


def problem_of(call: ConvCall) -> ConvProblem | None:
    """None if torch does not use MIOpen for this call. The sizes are symbolic if the tensors' sizes are."""
    if call.source.dtype not in _TYPE_NAMES:
        return None
    if call.groups > 1 and any(step != 1 for step in call.dilation):
        return None
    call = call.as_2d()
    source = call.source
    weight = call.weight
    dimensions = source.dim() - 2
    layouts = DEFAULT_LAYOUTS
    # torch decides this for each convolution, from the strides of its input and of its weights.
    if keeps_channels_last(torch) and (has_channels_last_strides(source) or has_channels_last_strides(weight)):
        layouts = CHANNELS_LAST_LAYOUTS
    problem = ConvProblem(
        in_channels=source.shape[1],
        in_size=tuple(source.shape[2:]),
        kernel=tuple(weight.shape[2:]),
        out_channels=weight.shape[1] * call.groups if call.transposed else weight.shape[0],
        out_size=(),
        batch=source.shape[0],
        padding=spatial(call.padding, dimensions),
        stride=spatial(call.stride, dimensions),
        dilation=spatial(call.dilation, dimensions),
        bias=0,
        layout=layouts[dimensions],
        dtype=_TYPE_NAMES[source.dtype],
        # A transposed convolution is the backward pass of a plain one.
        direction="B" if call.transposed else "F",
        groups=call.groups,
    )
    return problem.with_out_size(spatial(call.output_padding, dimensions))


def keeps_channels_last(torch: Any) -> bool:
    """Whether torch gives channels-last tensors to MIOpen as they are. If not, it makes them contiguous first."""
    chosen = os.environ.get(NHWC_VARIABLE)
    if chosen in ("0", "1"):
        return chosen == "1"
    on_rocm_7 = major_minor(torch.version.hip or "0.0") >= (7, 0)
    return on_rocm_7 and major_minor(torch.__version__) in ((2, 9), (2, 10))


def memory_format_of(problem: ConvProblem) -> torch.memory_format:
    if problem.layout in DEFAULT_LAYOUTS.values():
        return torch.contiguous_format
    return CHANNELS_LAST[len(problem.kernel)]


def has_channels_last_strides(tensor: torch.Tensor) -> bool:
    """Whether the strides grow from the channels over the last axis to the batch. Gaps are allowed, as in a slice.

    torch has this test in Python too, but there it imports sympy, which takes a second.
    """
    strides = tensor.stride()
    if strides[1] == 0:
        return False
    extent = 0
    for axis in (1, *range(tensor.dim() - 1, 1, -1)):
        if strides[axis] < extent:
            return False
        extent = strides[axis] * tensor.shape[axis]
    # If a sample is one element, both layouts are the same, and torch calls that contiguous.
    return bool(strides[0] >= extent and extent != strides[1])
