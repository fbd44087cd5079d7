"""Timing the same calls in several ways. The ways take turns, so a change in the machine's load hits all alike."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

_MIN_ROUNDS = 5
# Up to 11 rounds within 25 s, and up to 21 within 5 s. With 11, the interval ignores two disturbed rounds.
_TIME_LIMITS_S = {11: 25.0, 21: 5.0}
# The threads of the previous way keep spinning for a few milliseconds, so a turn starts with a pause.
_PAUSE_S = 0.01
# Short calls are repeated until a turn is this long.
_TURN_S = 0.04

# Makes all the calls once, and returns each one's time.
Way = Callable[[], list[float]]
# For each way, each call's time in one round.
Round = dict[str, list[float]]


@dataclass(frozen=True)
class Speedup:
    """Eager's time over the time with packages: the median of the rounds, and a 90% confidence interval for it."""

    median: float = 1.0
    low: float = 1.0
    high: float = 1.0

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Speedup":
        """By the sign test, which assumes no distribution, and so is not upset by a round that was disturbed."""
        ordered, count = sorted(ratios), len(ratios)
        left_out = 0
        while sum(math.comb(count, below) for below in range(left_out + 2)) <= 0.05 * 2**count:
            left_out += 1
        return cls(statistics.median(ordered), ordered[left_out], ordered[-1 - left_out])

    def reaches(self, min_speedup: float) -> bool:
        """A minimum below 1 asks for a package even if it is slower."""
        return self.median >= min_speedup and (self.low > 1 or min_speedup < 1)


def take_turns(ways: Mapping[str, Way], *, is_decisive: bool = True) -> list[Round]:
    """Where the times decide nothing, the fewest rounds will do."""
    order, rounds = list(ways), list[Round]()
    started = time.monotonic()

    def has_time() -> bool:
        return any(
            len(rounds) < count and time.monotonic() - started < limit for count, limit in _TIME_LIMITS_S.items()
        )

    while len(rounds) < _MIN_ROUNDS or (is_decisive and has_time()):
        rounds.append({name: _turn(ways[name]) for name in order})
        order.append(order.pop(0))
    return rounds


def _turn(way: Way) -> list[float]:
    time.sleep(_PAUSE_S)
    started, passes = time.monotonic(), [way()]
    while time.monotonic() - started < _TURN_S:
        passes.append(way())
    return [statistics.median(times) for times in zip(*passes, strict=True)]


def overall(weights: Sequence[float], eager_times: Sequence[float], times: Sequence[float]) -> float:
    """Each call stands for a share of eager's time. The share that the weights leave open is unchanged."""
    saved = sum(weight * (1 - new / old) for weight, old, new in zip(weights, eager_times, times, strict=True))
    return 1 / max(1 - saved, 1e-6)
