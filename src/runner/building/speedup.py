"""A measured speed-up. The profile stage uses it too, and must not wait for torch's import."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Speedup:
    """Eager's time over the time with packages: the median of the rounds, and a 90% confidence interval for it."""

    median: float = 1.0
    low: float = 1.0
    high: float = 1.0

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Speedup":
        """By the sign test, which assumes no distribution, and so is not upset by a round that was disturbed."""
        ordered = sorted(ratios)
        count = len(ratios)
        left_out = 0
        while sum(math.comb(count, below) for below in range(left_out + 2)) <= 0.05 * 2**count:
            left_out += 1
        # Not `statistics`: a recorded program loads this file first, and may have its own module of that name.
        median = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
        return cls(median, ordered[left_out], ordered[-1 - left_out])

    def reaches(self, min_speedup: float) -> bool:
        """A minimum below 1 asks for a package even if it is slower."""
        return self.median >= min_speedup and (self.low > 1 or min_speedup < 1)
