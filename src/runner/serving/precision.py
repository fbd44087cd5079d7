"""The precisions that a package may compute in, and a check that a lower one is not simply broken.

Whether it is good enough is decided over many calls, when it is built: see `tuning/agreement.py`.
"""

import math
import statistics
from collections.abc import Collection, Sequence

import torch

from .accuracy import Comparison, why_other_types

KEEP = "keep"
# By `warm.precision`, which names the lowest.
ALLOWED = {
    KEEP: (KEEP,),
    "fp16": (KEEP, "fp16"),
    "bf16": (KEEP, "fp16", "bf16"),
    "int8": (KEEP, "fp16", "bf16", "int8"),
}
# The length of the difference between two outputs, as a share of the length of eager's.
_MAX_ERROR = 0.3
# One number near zero can be off by any share of its size.
FEW_VALUES = 8
_MASKED = 1e8


def allowed_by(names: Collection[str]) -> tuple[str, ...]:
    """The precisions that these names of `--allow` accept, from the highest."""
    return max((ALLOWED.get(name, ALLOWED[KEEP]) for name in (KEEP, *names)), key=len)


def compare(expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]) -> Comparison:
    if problem := why_other_types(expected, actual):
        return Comparison(math.inf, problem)
    errors = []
    for pair in zip(expected, actual, strict=True):
        if pair[0].is_floating_point():
            wanted, got = without_masked_values(*pair)
            error = float((got - wanted).norm() / wanted.norm().clamp(min=1e-30))
            if not math.isfinite(error):
                return Comparison(math.inf, "an output is not finite where eager's is")
            errors.append(error if wanted.numel() >= FEW_VALUES else 0.0)
    # A language model's scores after its very first token can be far off, while its cache and later scores are right.
    typical = statistics.median_high(errors or [0.0])
    if typical > _MAX_ERROR:
        return Comparison(typical, f"its outputs differ from eager's by {typical:.0%} of their size")
    return Comparison(max(errors, default=0.0))


def without_masked_values(expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With zeros where both have a mask's huge value, which would hide every other difference."""
    expected, actual = expected.detach().float(), actual.detach().float()
    is_masked = (expected.abs() > _MASKED) & (actual * expected.sign() > _MASKED)
    return expected.masked_fill(is_masked, 0), actual.masked_fill(is_masked, 0)
