"""Timing the same calls in several ways. The ways take turns, so a change in the machine's load hits all alike."""

import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from .speedup import Speedup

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
# An engine that is a little faster with one thread may still be slower than eager with several.
_CLEAR_SPEEDUP = 1.25
NOTE = (
    "Other programs kept the cores busy. So the calls were also timed with one thread, the lower speed-up counts, "
    f"and a package must reach {_CLEAR_SPEEDUP}×. Warm on an idle machine for a better measurement."
)
# The job's own processes take less than this, in cores.
_TOLERATED_LOAD = 0.25


def take_turns(ways: Mapping[str, Way], *, is_decisive: bool = True) -> list[Round]:
    """Where the times decide nothing, the fewest rounds will do."""
    order = list(ways)
    rounds = list[Round]()
    started = time.monotonic()

    def has_time() -> bool:
        elapsed_s = time.monotonic() - started
        return any(len(rounds) < count and elapsed_s < limit for count, limit in _TIME_LIMITS_S.items())

    while len(rounds) < _MIN_ROUNDS or (is_decisive and has_time()):
        rounds.append({name: _turn(ways[name]) for name in order})
        order.append(order.pop(0))
    return rounds


def _turn(way: Way) -> list[float]:
    time.sleep(_PAUSE_S)
    started = time.monotonic()
    passes = [way()]
    while time.monotonic() - started < _TURN_S:
        passes.append(way())
    return [statistics.median(times) for times in zip(*passes, strict=True)]


def overall(weights: Sequence[float], eager_times: Sequence[float], times: Sequence[float]) -> float:
    """Each call stands for a share of eager's time. The share that the weights leave open is unchanged."""
    saved = sum(weight * (1 - new / old) for weight, old, new in zip(weights, eager_times, times, strict=True))
    return 1 / max(1 - saved, 1e-6)


# Timing while other programs use the cores.
#
# Eager's threads wait for each other in every operator. If one of them has no core, eager loses more than an engine
# does, and a package that is slower on an idle machine looks faster. One thread waits for no other, so it is timed too.


@dataclass(frozen=True)
class Timing:
    rounds: list[Round]
    # Empty unless the machine was busy.
    one_thread_rounds: list[Round]

    @property
    def was_busy(self) -> bool:
        return bool(self.one_thread_rounds)

    def speedup(self, ratio_of: Callable[[Round], float]) -> Speedup:
        """`ratio_of` gives the speed-up in one round."""
        usual = Speedup.of([ratio_of(times) for times in self.rounds])
        if not self.was_busy:
            return usual
        alone = Speedup.of([ratio_of(times) for times in self.one_thread_rounds])
        return Speedup(min(usual.median, alone.median), min(usual.low, alone.low), min(usual.high, alone.high))

    def package_speedup(self, ratio_of: Callable[[Round], float]) -> Speedup:
        """On a busy machine a small speed-up counts as noise: its interval is widened to include 1."""
        speedup = self.speedup(ratio_of)
        if self.was_busy and speedup.median < _CLEAR_SPEEDUP:
            return Speedup(speedup.median, min(speedup.low, 1.0), speedup.high)
        return speedup


def time_ways(ways: Mapping[str, Way], device: torch.device, *, is_decisive: bool = True) -> Timing:
    cores = os.sched_getaffinity(0)
    threads = torch.get_num_threads()
    started = time.monotonic()
    others_before_s = _others_seconds(cores)
    rounds = take_turns(ways, is_decisive=is_decisive)
    others_load = (_others_seconds(cores) - others_before_s) / (time.monotonic() - started)
    spare_cores = max(len(cores) - threads, 0)
    if device.type != "cpu" or threads == 1 or others_load <= spare_cores + _TOLERATED_LOAD:
        return Timing(rounds, [])
    torch.set_num_threads(1)
    try:
        # An engine sets itself up again for another thread count.
        for way in ways.values():
            way()
        return Timing(rounds, take_turns(ways, is_decisive=is_decisive))
    finally:
        torch.set_num_threads(threads)


def _others_seconds(cores: set[int]) -> float:
    """A counter of the time that these cores have worked for other processes, or for other virtual machines."""
    names = {f"cpu{core}" for core in cores}
    ticks = 0
    # The program's environment may have no psutil.
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counters = line.split()
        if name in names:
            user, nice, system, _idle, _io_wait, interrupts, soft_interrupts, stolen = map(int, counters[:8])
            ticks += user + nice + system + interrupts + soft_interrupts + stolen
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
