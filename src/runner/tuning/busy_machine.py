"""Timing while other programs use the cores.

Eager's threads wait for each other in every operator. If one of them has no core, eager loses more than an engine does,
and a package that is slower on an idle machine looks faster. One thread waits for no other, so it is timed as well.
"""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from .benchmark import Round, Speedup, Way, take_turns

# An engine that is a little faster with one thread may still be slower than eager with several.
_CLEAR_SPEEDUP = 1.25
NOTE = (
    "Other programs kept the cores busy. So the calls were also timed with one thread, the lower speed-up counts, "
    f"and a package must reach {_CLEAR_SPEEDUP}×. Warm on an idle machine for a better measurement."
)
# The job's own processes take less than this, in cores.
_TOLERATED_LOAD = 0.25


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
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    started, others_before_s = time.monotonic(), _others_seconds(cores)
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
    names, ticks = {f"cpu{core}" for core in cores}, 0
    # The program's environment may have no psutil.
    for line in Path("/proc/stat").read_text().splitlines():
        name, *counters = line.split()
        if name in names:
            user, nice, system, _idle, _io_wait, interrupts, soft_interrupts, stolen = map(int, counters[:8])
            ticks += user + nice + system + interrupts + soft_interrupts + stolen
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
