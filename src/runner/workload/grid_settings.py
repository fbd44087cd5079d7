"""The `shape_grid` group: the sizes that each named axis takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from runner.formats.typed import require_at_least

LARGEST_SIZE = 2**31 - 1
_RANGE_SAMPLES = 16


@dataclass(frozen=True)
class Span:
    min: int
    max: int
    step: int = 1
    # The size that matters most. With it, a long range is sampled instead of walked.
    opt: int | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 1, "min", "step")
        if self.max < self.min:
            raise ValueError(f"max ({self.max}) is below min ({self.min}), so the grid is empty")
        if self.opt is not None and not self.min <= self.opt <= self.max:
            raise ValueError(f"opt ({self.opt}) must lie between min ({self.min}) and max ({self.max})")


Axis = int | list[int] | Span


def sizes(axis: Axis, multiple: int = 1) -> Sequence[int]:
    """A range with an `opt` is sampled at sizes that are a `multiple`."""
    if isinstance(axis, Span) and axis.opt:
        whole = range(axis.min + -axis.min % multiple, axis.max + 1, math.lcm(axis.step, multiple))
        stride = max(math.ceil(len(whole) / _RANGE_SAMPLES), 1)
        return sorted({axis.min, axis.opt, axis.max, *whole[::stride]})
    if isinstance(axis, Span):
        return range(axis.min, axis.max + 1, axis.step)
    return [axis] if isinstance(axis, int) else sorted(set(axis))


def bounds(axis: Axis) -> tuple[int, int]:
    """The axis's ends as the user gave them, which do not move with the step."""
    if isinstance(axis, Span):
        return axis.min, axis.max
    return sizes(axis)[0], sizes(axis)[-1]


def check_axis(name: str, axis: Axis) -> None:
    if axis == []:
        raise ValueError(f"{name} lists no sizes, so the grid is empty")
    lowest, highest = bounds(axis)
    if lowest < 1 or highest > LARGEST_SIZE:
        raise ValueError(f"{name} must hold sizes from 1 to {LARGEST_SIZE}, not {lowest if lowest < 1 else highest}")


@dataclass(frozen=True)
class GridSettings:
    # Height and width run from here to `max_side`, by `step`.
    min_side: int = 64
    max_side: int = 960
    step: int = 32
    batch: Axis = field(default_factory=lambda: [1])
    # More axes by name. `height`, `width` or `batch` here replaces the built-in one.
    axes: dict[str, Axis] = field(default_factory=dict)
    # Shapes to warm instead of the grid: a shape file, a MIOpen command log, a find-db or a miss log.
    file: str | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 1, "min_side", "step")
        if self.max_side < self.min_side:
            raise ValueError(f"max_side ({self.max_side}) is below min_side ({self.min_side}), so the grid is empty")
        check_axis("max_side", self.max_side)
        check_axis("batch", self.batch)
        for name, axis in self.axes.items():
            check_axis(f"axes.{name}", axis)

    def all_axes(self) -> dict[str, Axis]:
        side = Span(self.min_side, self.max_side, self.step)
        return {"batch": self.batch, "height": side, "width": side, **self.axes}
