"""Which shapes each network is warmed on. Pure arithmetic, so the parent can refuse or describe a plan."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from runner.errors import Refused, suggest
from runner.units import count
from runner.workload.grid_settings import Axis, GridSettings, Span, bounds, sizes
from runner.workload.model_settings import ModelSettings, NetworkSettings

MOST_SHAPES = 1_000_000

# One size for each of a network's axes, in the network's order.
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    network: str
    axes: dict[str, Sequence[int]]
    # What a package is built for, along each axis: lowest, highest, and what sizes are a multiple of.
    ranges: dict[str, list[int]]
    # All that the network can be sent, which coverage is measured against.
    possible: dict[str, Sequence[int]]
    left_out: list[str]

    def __len__(self) -> int:
        return _product_size(self.axes)

    def __iter__(self) -> Iterator[Shape]:
        return itertools.product(*self.axes.values())

    def possible_shapes(self) -> Iterator[Shape]:
        return itertools.product(*self.possible.values())

    def possible_count(self) -> int:
        return _product_size(self.possible)

    def named(self, shape: Shape) -> dict[str, int]:
        return dict(zip(self.axes, shape, strict=True))

    def sample(self, number: int, seed: int) -> list[Shape]:
        return random.Random(seed).sample(list(self), min(number, len(self)))

    def corners(self) -> list[Shape]:
        return sorted(set(itertools.product(*((values[0], values[-1]) for values in self.axes.values()))))

    def typical(self) -> Shape:
        """A shape from the middle, with sizes above 1 where there are any: tracing treats a size of 1 as fixed."""
        return tuple(values[len(values) // 2] for values in self.axes.values())

    def widest_typical(self) -> Shape:
        """The same, but an axis that the plan holds at 1 is free too if the network can be sent more."""
        sizes_possible = (values[len(values) // 2] for values in self.possible.values())
        return tuple(size if size > 1 else other for size, other in zip(self.typical(), sizes_possible, strict=True))

    def describe(self) -> str:
        axes = ", ".join(f"{name} {_span(values)}" for name, values in self.axes.items())
        return f"{self.network}: {count(len(self), 'shape')}" + (f" ({axes})" if axes else "")


def make_plans(model: ModelSettings, grid: GridSettings) -> list[Plan]:
    if not model.networks:
        raise Refused("there is nothing to warm: choose a model (model=mineru) or describe model.networks")
    return [_make_plan(name, network, grid) for name, network in model.networks.items()]


def _make_plan(name: str, network: NetworkSettings, grid: GridSettings) -> Plan:
    defined = grid.all_axes()
    for axis in network.axes:
        if axis not in defined and axis not in network.receives:
            raise Refused(f"network '{name}' has an axis '{axis}' that shape_grid.axes lacks{suggest(axis, defined)}")
    # A grid that is silent about an axis, as `square` is about MinerU's line width, gets that axis by its own step.
    chosen = {axis: defined[axis] if axis in defined else _by_step(network, axis, grid) for axis in network.axes}
    _refuse_if_huge(f"the grid of network '{name}'", {axis: sizes(spec) for axis, spec in chosen.items()})
    axes: dict[str, Sequence[int]] = {}
    ranges, left_out = {}, []
    for axis, spec in chosen.items():
        multiple = network.multiple_of.get(axis, 1)
        axes[axis] = [size for size in sizes(spec) if size % multiple == 0]
        rule = f"takes only a {axis} that is a multiple of {multiple}"
        if not axes[axis]:
            raise Refused(f"the grid is empty for network '{name}', which {rule}")
        if dropped := len(sizes(spec)) - len(axes[axis]):
            left_out.append(f"{name} {rule}: {count(dropped, 'other size')} left out of its plan")
        lowest, highest = bounds(spec)
        ranges[axis] = [lowest + -lowest % multiple, highest - highest % multiple, multiple]
    possible = {axis: sizes(network.receives[axis]) if axis in network.receives else axes[axis] for axis in axes}
    _refuse_if_huge(f"model.networks.{name}.receives", possible)
    return Plan(name, axes, ranges, possible, left_out)


def _by_step(network: NetworkSettings, axis: str, grid: GridSettings) -> Axis:
    received = network.receives[axis]
    many = isinstance(received, Span) and len(sizes(received)) > grid.step
    return Span(*bounds(received), grid.step) if many else received


def _refuse_if_huge(what: str, axes: Mapping[str, Sequence[int]]) -> None:
    if _product_size(axes) > MOST_SHAPES:
        raise Refused(f"{what} has {_product_size(axes):,} shapes, and the limit is {MOST_SHAPES:,}")


def _product_size(axes: Mapping[str, Sequence[int]]) -> int:
    return math.prod(len(values) for values in axes.values())


def _span(values: Sequence[int]) -> str:
    return str(values[0]) if len(values) == 1 else f"{values[0]} to {values[-1]}"
