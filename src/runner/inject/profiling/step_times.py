"""The script's own step time, from the steps that ran without the profiler.

Steps often have a rhythm: a data loader's workers deliver in bursts, or every tenth step saves. So only whole
periods count.
"""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# These search for kernels, compile, and allocate the optimizer's state.
FIRST_STEPS = 2
# In the place of a module's class, where these are taken for the steps.
BACKWARD_PASSES = "backward()"
_MIN_STEPS = 10
_MIN_PERIODS = 3
# Timing goes on after the recorded window until the interval is this narrow, or until one of the limits below.
_WANTED_SHARE = 0.05
_WANTED_S = 0.0002
_USUAL_EXTRA_STEPS = 40
_USUAL_EXTRA_S = 5.0
_MAX_EXTRA_S = 45.0
_MAX_RECORDED_PERIOD = 32


class HostStep(NamedTuple):
    seconds: float
    is_profiled: bool
    # Where it spent most of its time.
    place: str | None
    # How long the training thread waited for a data loader, ran, and waited for a free core.
    loading_s: float = 0.0
    running_s: float = 0.0
    queued_s: float = 0.0


class Loader(NamedTuple):
    """The settings of the `DataLoader` for which the training waits most."""

    workers: int = 0
    prefetch_factor: int = 0
    pins_memory: bool = False
    dataset: str = ""

    @property
    def batches_ahead(self) -> int:
        return self.workers * self.prefetch_factor


class StepTime(NamedTuple):
    mean_s: float
    # Half the width of its 90% confidence interval.
    error_s: float
    period: int
    steps: list[HostStep]


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The mean of two or more values, and half the width of its 90% confidence interval."""
    freedom = len(values) - 1
    # Student's t, at most a tenth too large. The program's environment may have no SciPy.
    quantile = 1.645 + 1.55 / freedom + 3.12 / freedom**2
    return statistics.fmean(values), quantile * statistics.stdev(values) / math.sqrt(len(values))


def find_period(steps: Sequence[HostStep], loader: Loader) -> int:
    times = [step.seconds for step in steps[FIRST_STEPS:]]
    mean = statistics.fmean(times or [0])
    slow = [index for index, seconds in enumerate(times) if seconds > max(1.5 * mean, mean + 0.005)]
    gaps = [later - earlier for earlier, later in itertools.pairwise(slow)]
    # A busy machine makes any two short steps slow now and then.
    is_clear = len(gaps) > 1 or all(times[index] > mean + 0.05 for index in slow)
    if gaps and is_clear and math.gcd(*gaps) == min(gaps) > 1:
        return min(gaps)
    is_too_early_to_tell = len(steps) < loader.batches_ahead + loader.workers
    if is_too_early_to_tell or any(_waits_for_data(steps[FIRST_STEPS + index]) for index in slow):
        return max(loader.workers, 1)
    return 1


def steps_to_record(active: int, period: int, *, on_device: bool) -> int:
    """At least `active`, and whole periods. On a device, the first recorded step does not count in a mean."""
    if period == 1 or period > _MAX_RECORDED_PERIOD:
        return active
    return math.ceil(max(active - on_device, 1) / period) * period + on_device


def measure(steps: Sequence[HostStep], loader: Loader) -> StepTime | None:
    """None if fewer than two periods, or three steps, ran undisturbed."""
    period = find_period(steps, loader)
    periods = []
    for number, (is_profiled, group) in enumerate(itertools.groupby(steps, key=lambda step: step.is_profiled)):
        steady = [] if is_profiled else _after_a_pause(list(group), 1 if number else FIRST_STEPS, loader)
        periods += [steady[start : start + period] for start in range(0, len(steady) - period + 1, period)]
    if len(periods) < (2 if period > 1 else 3):
        return None
    mean_s, error_s = mean_and_error([statistics.fmean(step.seconds for step in part) for part in periods])
    return StepTime(mean_s, error_s, period, [step for part in periods for step in part])


def _after_a_pause(steps: list[HostStep], left_out: int, loader: Loader) -> list[HostStep]:
    """The loader's workers get ahead during set-up, and while a trace is saved. Steps are too quick until they wait."""
    drained = (number for number, step in enumerate(steps, start=1) if _waits_for_data(step))
    return steps[max(left_out, min(loader.batches_ahead, next(drained, len(steps)))) :]


def _waits_for_data(step: HostStep) -> bool:
    return step.loading_s > step.seconds / 4


def is_like_the_others(steps: Sequence[HostStep], recorded: int, found: StepTime, loader: Loader) -> bool:
    """Whether the `recorded` steps did the same work as the timed ones, so that the difference is the profiler's."""
    window_start = max(number for number, step in enumerate(steps, start=1) if step.is_profiled) - recorded
    has_stalls = found.period == 1 and max(step.seconds for step in found.steps) > 2 * found.mean_s + 0.005
    return recorded % found.period == 0 and window_start >= loader.batches_ahead and not has_stalls


def is_enough(steps: Sequence[HostStep], extra_steps: int, loader: Loader) -> bool:
    """Whether timing can end. The last `extra_steps` came after the recorded window."""
    extra_s = sum(step.seconds for step in steps[len(steps) - extra_steps :])
    if extra_s + statistics.median(step.seconds for step in steps) > _MAX_EXTRA_S:
        return True
    found = measure(steps, loader)
    if found is None or len(found.steps) < _MIN_PERIODS * found.period:
        return False
    if len(found.steps) >= _MIN_STEPS and found.error_s <= max(_WANTED_SHARE * found.mean_s, _WANTED_S):
        return True
    return extra_s > _USUAL_EXTRA_S or extra_steps >= _USUAL_EXTRA_STEPS
