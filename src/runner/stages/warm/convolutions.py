"""Seeing which convolution problems a forward pass hands to MIOpen."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runner.backends.rocm.keys import CHANNELS_LAST_LAYOUTS, DEFAULT_LAYOUTS, TORCH_TYPES, ConvProblem

_TYPE_NAMES = {getattr(torch, name): key for key, name in TORCH_TYPES.items()}
_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten._convolution.default)
NHWC_VARIABLE = "PYTORCH_MIOPEN_SUGGEST_NHWC"


class ConvRecorder(TorchDispatchMode):
    """Collects `problems`, whose sizes are symbolic if the tensors' are. Under `inference_mode` it would see none."""

    def __init__(self, channels_last: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.problems: list[ConvProblem] = []
        # Without this variable torch turns channels-last tensors back before it calls MIOpen.
        suggested = channels_last and os.environ.get(NHWC_VARIABLE) == "1"
        self._layouts = CHANNELS_LAST_LAYOUTS if suggested else DEFAULT_LAYOUTS

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _CONVOLUTIONS:
            # A transposed convolution is the backward pass of a plain one.
            self._record(args, output, "B" if args[6] else "F")
        elif func is torch.ops.aten.convolution_backward.default:
            gradient, source, *rest = args
            for direction in itertools.compress("BW", args[-1]):
                self._record([gradient, *rest], source, direction)
        return output

    def _record(self, args: Sequence[Any], output: torch.Tensor, direction: str) -> None:
        source, weight, _, stride, padding, dilation, _, _, groups = args[:9]
        # torch keeps other types, and dilated grouped convolutions, for its own kernels.
        if source.dtype not in _TYPE_NAMES or (groups > 1 and any(step != 1 for step in dilation)):
            return
        dimensions = source.dim() - 2

        def spatial(sizes: Sequence[Any], height: int = 1) -> tuple[Any, ...]:
            # One number stands for all dimensions, and a 1-D convolution runs as a 2-D one of height 1.
            full = tuple(sizes) * (dimensions // len(sizes))
            return (height, *full) if dimensions == 1 else full

        problem = ConvProblem(
            in_channels=source.shape[1],
            in_size=spatial(source.shape[2:]),
            kernel=spatial(weight.shape[2:]),
            out_channels=output.shape[1],
            out_size=spatial(output.shape[2:]),
            batch=source.shape[0],
            padding=spatial(padding, height=0),
            stride=spatial(stride),
            dilation=spatial(dilation),
            bias=0,
            layout=self._layouts[max(dimensions, 2)],
            dtype=_TYPE_NAMES[source.dtype],
            direction=direction,
            groups=groups,
        )
        self.problems.append(problem)
