"""Whether a package gave what the eager module gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

# The largest difference allowed, as a share of the output's spread. Against the size of the values instead, an almost
# constant output would let anything pass.
_TOLERANCE = {torch.float64: 1e-7, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1.5e-1}
# GPUs may round float32 convolutions to TF32, which has the precision of float16.
_GPU_FLOAT32_TOLERANCE = 3e-2
_ROUNDING_STEPS = 8
# Whole numbers come from an argmax or a threshold, where rounding can change a near tie.
_TIPPED_SHARE = 0.01


@dataclass(frozen=True)
class Parity:
    difference: float
    problem: str | None = None


def compare(expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor], computed_in: set[torch.dtype]) -> Parity:
    """`computed_in` holds the types of the module's tensors: a float32 output may come from float16 layers."""
    if len(expected) != len(actual):
        return Parity(math.inf, f"it gives {len(actual)} outputs where eager gives {len(expected)}")
    worst = 0.0
    for index, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
        if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
            return Parity(math.inf, f"output {index} is {_describe(got)} where eager gives {_describe(wanted)}")
        difference, allowed = _difference(wanted, got.to(wanted.device), computed_in)
        if not difference <= allowed:
            problem = f"output {index} differs from eager by {difference:.2g} of its spread (limit {allowed:.2g})"
            return Parity(difference, problem)
        worst = max(worst, difference)
    return Parity(worst)


def _difference(wanted: torch.Tensor, got: torch.Tensor, computed_in: set[torch.dtype]) -> tuple[float, float]:
    if wanted.numel() == 0:
        return 0.0, 0.0
    if wanted.is_complex():
        wanted, got = torch.view_as_real(wanted), torch.view_as_real(got)
    if not wanted.is_floating_point():
        return int((wanted != got).sum()) / wanted.numel(), _TIPPED_SHARE
    allowed = max(_TOLERANCE.get(dtype, 0.0) for dtype in {wanted.dtype, *computed_in})
    if wanted.device.type != "cpu" and wanted.dtype == torch.float32:
        allowed = max(allowed, _GPU_FLOAT32_TOLERANCE)
    if not wanted.sum().isfinite():
        finite = wanted.isfinite()
        if not finite.any() or not torch.allclose(wanted[~finite], got[~finite], equal_nan=True):
            return math.nan, allowed
        wanted, got = wanted[finite], got[finite]
    low, high = (float(end) for end in wanted.aminmax())
    rounding = _ROUNDING_STEPS * torch.finfo(wanted.dtype).eps * max(abs(low), abs(high))
    spread = max(high - low, rounding / allowed, torch.finfo(torch.float32).tiny)
    return float((wanted - got).abs_().max()) / spread, allowed


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
