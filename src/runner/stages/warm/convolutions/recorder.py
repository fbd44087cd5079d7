"""Seeing which convolution problems a forward pass hands to MIOpen."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runner.backends.rocm.keys import ConvProblem
from runner.backends.rocm.problems import ConvCall, memory_format_of, problem_of
from runner.backends.rocm.switches import keeps_channels_last

_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten._convolution.default)


class ConvRecorder(TorchDispatchMode):
    """Collects `problems`, whose sizes are symbolic if the tensors' are. Under `inference_mode` it would see none."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.problems: list[ConvProblem] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _CONVOLUTIONS:
            problem = problem_of(ConvCall(*args[:9]))
            if problem is not None:
                self.problems.append(problem)
                output = _with_miopens_strides(output, problem)
        elif func is torch.ops.aten.convolution_backward.default:
            self._record_backward(args)
        return output

    def _record_backward(self, args: Any) -> None:
        _, source, weight, _, *geometry, (wants_input, wants_weight, _) = args
        forward = problem_of(ConvCall(source, weight, None, *geometry))
        if forward is None:
            return
        if wants_input:
            self.problems.append(forward.in_direction("B" if forward.direction == "F" else "F"))
        if wants_weight:
            self.problems.append(forward.in_direction("W"))


def _with_miopens_strides(output: torch.Tensor, problem: ConvProblem) -> torch.Tensor:
    """The next convolution's layout follows from these strides, and a traced output has the CPU's."""
    if not keeps_channels_last(torch):
        return output
    if output.dim() == 3:
        return torch.empty_like(output.unsqueeze(2), memory_format=memory_format_of(problem)).squeeze(2)
    return torch.empty_like(output, memory_format=memory_format_of(problem))
