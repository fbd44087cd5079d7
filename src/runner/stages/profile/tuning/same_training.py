"""Whether two runs from one seed train the same: in their batches, losses, gradients and updates of the weights.

The gradients matter most. Adam's update does not change when all of them are scaled.
"""

import itertools
import math
import operator
import statistics
from dataclasses import dataclass, replace
from typing import Any

import numpy

# What `inject/profiling/observer.py` has noted in one run.
Observed = dict[str, Any]
OTHER_BATCHES = "its batches or its random numbers differ from the plain run's"
# A difference may be this many times that between two plain runs.
_TIMES_NOISE = 3
# A tensor whose values are this small beside the others' holds only rounding errors, as a key's bias does.
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True)
class Limits:
    """Each is a share of the plain run's values, in the first step. Rounding errors grow in later ones."""

    loss: float
    # For the length of the difference, and for the part of it that is a common factor.
    gradients: float
    gradient_factor: float
    updates: float
    # The same factor in any one tensor.
    tensor_factor: float


FLOAT32 = Limits(loss=1e-4, gradients=5e-3, gradient_factor=1e-3, updates=0.1, tensor_factor=3e-3)
# For a script that computes in 16 bits already.
HALF = Limits(loss=1e-2, gradients=0.1, gradient_factor=5e-3, updates=0.5, tensor_factor=math.inf)
LOWER_PRECISION = Limits(loss=3e-2, gradients=0.5, gradient_factor=0.15, updates=0.8, tensor_factor=math.inf)
_GROWTH_IN_A_STEP, _LARGEST_LOSS_ERROR = 2.0, 0.1
# After these, rounding alone can have led to other weights, so only the level of the loss is compared.
_LOSSES_ONE_BY_ONE = 20


def limits_for(plain: Observed) -> Limits:
    # TF32 has as many bits as float16.
    if plain["facts"]["is_16_bit"] or plain["tf32"]["products"]:
        return HALF
    # Convolutions are without it while gradients are sampled, but not for the later losses.
    return replace(FLOAT32, loss=HALF.loss) if plain["tf32"]["convolutions"] else FLOAT32


def has_same_data(first: Observed, second: Observed) -> bool:
    return all(all(map(operator.eq, first[name], second[name])) for name in ("batches", "generators"))


def has_other_masks(expected: Observed, actual: Observed) -> bool:
    """Compiled code does not show what its dropout gets."""
    pairs = zip(expected["masks"], actual["masks"], strict=False)
    return any(one[0] != other[0] or (one[1] and other[1] and one[1] != other[1]) for one, other in pairs)


def why_different(expected: Observed, actual: Observed, plain: tuple[Observed, Observed], limits: Limits) -> str | None:
    if not has_same_data(expected, actual):
        return OTHER_BATCHES
    if len(expected["steps"]) != len(actual["steps"]):
        return "its optimizers step at other times"
    runs = (expected, actual, *plain)
    for number, steps in enumerate(zip(*(run["steps"] for run in runs), strict=False)):
        if problem := _about_step(*steps, limits=limits, growth=_GROWTH_IN_A_STEP**number):
            return f"in step {number + 1}, {problem}"
    return _about_losses(expected["losses"], actual["losses"], [run["losses"] for run in plain], limits)


def why_unlike(expected: list[float], actual: list[float]) -> str | None:
    """Compares only the level of two runs' losses, as for a run with other random augmentations."""
    pairs = list(zip(expected, actual, strict=False))
    if len(pairs) < 2:
        return "the script shows no loss to compare"
    before, after = (statistics.fmean(losses) for losses in zip(*pairs, strict=True))
    allowed = 0.1 * abs(before) + statistics.pstdev(first for first, _ in pairs)
    return None if abs(after - before) <= allowed else f"its mean loss is {after:.4g}, and the plain run's {before:.4g}"


def _about_step(expected: Any, actual: Any, first: Any, second: Any, *, limits: Limits, growth: float) -> str | None:
    steps = (expected, actual, first, second)
    if any(list(map(len, step["gradients"])) != list(map(len, expected["gradients"])) for step in steps):
        return "other weights get gradients"
    gradients = [_joined(step["gradients"]) for step in steps]
    sizes = numpy.abs(numpy.nan_to_num(gradients[0], posinf=0, neginf=0))
    typical = sizes.mean() if len(sizes) else 0.0
    # Adam makes a whole step of a gradient that is only a rounding error, so those updates are left out.
    is_clear = (sizes > _NEGLIGIBLE * typical) | (sizes == 0) & (gradients[1] == 0)
    with_gradients = [position for position, values in enumerate(expected["gradients"]) if values]
    updates = [_joined([step["updates"][position] for position in with_gradients])[is_clear] for step in steps]
    for name, (wanted, got, one, other), length_limit, factor_limit in (
        ("gradients", gradients, limits.gradients, limits.gradient_factor),
        # An update whose sign has flipped also counts as a small common factor.
        ("updates", updates, limits.updates, 3 * limits.gradient_factor + limits.updates**2 / 10),
    ):
        length, factor = _difference(wanted, got)
        noise = _TIMES_NOISE * _difference(one, other)[0]
        if not (length <= growth * length_limit + noise and abs(factor) <= growth * factor_limit + noise):
            return f"its {name} differ from the plain run's by {100 * length:.2g}%"
    for position, tensors in enumerate(zip(*(step["gradients"] for step in steps), strict=False)):
        wanted, got, one, other = map(numpy.array, tensors)
        if len(wanted) and numpy.abs(wanted).mean() > _NEGLIGIBLE * typical:
            length, factor = _difference(wanted, got)
            # A difference that is no common factor shows how large the rounding errors are.
            scatter = math.sqrt(max(length**2 - factor**2, 0))
            if abs(factor) > growth * limits.tensor_factor + scatter + _TIMES_NOISE * _difference(one, other)[0]:
                return f"the gradient of its weight {position + 1} is {100 * factor:+.2g}% off the plain run's"
    return None


def _joined(tensors: list[list[float]]) -> Any:
    return numpy.array([value for tensor in tensors for value in tensor])


def _difference(expected: Any, actual: Any) -> tuple[float, float]:
    """Relative to `expected`: its length, and its part along `expected`."""
    # A loss scaler's first steps overflow.
    if expected.shape != actual.shape or (numpy.isfinite(expected) != numpy.isfinite(actual)).any():
        return math.inf, math.inf
    expected, actual = (values[numpy.isfinite(values)] for values in (expected, actual))
    size, difference = float(expected @ expected), actual - expected
    if not size:
        return (math.inf, math.inf) if difference.any() else (0.0, 0.0)
    return math.sqrt(difference @ difference / size), float(difference @ expected / size)


def _about_losses(expected: list[float], actual: list[float], plain: list[list[float]], limits: Limits) -> str | None:
    largest = noise = 0.0
    for number, (wanted, got, first, second) in enumerate(zip(expected, actual, *plain, strict=False)):
        if not math.isfinite(wanted):
            return None
        if number >= _LOSSES_ONE_BY_ONE:
            later = list(itertools.takewhile(math.isfinite, expected[number - 1 :]))
            return why_unlike(later, actual[number - 1 :])
        # A loss that is falling towards 0 keeps the rounding errors of its larger values.
        largest, noise = max(largest, abs(wanted)), max(noise, abs(first - second))
        share = min(limits.loss * _GROWTH_IN_A_STEP**number, _LARGEST_LOSS_ERROR)
        if not abs(got - wanted) <= share * largest + _TIMES_NOISE * noise:
            return f"its loss number {number + 1} is {got:.6g}, and the plain run's is {wanted:.6g}"
    return None
