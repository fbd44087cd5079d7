"""The shapes that one network is warmed on. Pure arithmetic, so the parent can refuse or describe a plan."""

import dataclasses
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path

from runner.building.recording.findings import Buckets, NetworkResult
from runner.display.numbers import count
from runner.formats.files import csv_text, write_text
from runner.formats.redaction import redact

# The one axis of a list of convolutions.
PROBLEM_AXIS = "problem"

# One size for each of a network's axes, in the network's order.
Shape = tuple[int, ...]
_MEASURES = ("first_call_s", "repeat_call_s", "eager_call_s", "difference")
_SERVED_OUTCOMES = ("ok", "cached", "in_range")


@dataclass(frozen=True)
class Plan:
    network: str
    axes: dict[str, Sequence[int]]
    # What a package is built for, along each axis: lowest, highest, and what sizes are a multiple of.
    ranges: dict[str, list[int]]
    left_out: list[str]
    # All that the network can be sent, which coverage is measured against; else that is the whole plan.
    possible: dict[str, Sequence[int]] | None = None
    # The size that matters most along an axis, where the user named one.
    favoured: dict[str, int] = field(default_factory=dict)
    # The shapes, most frequent first, if they are not the product of the axes; and how often each was recorded.
    listed: list[Shape] | None = None
    calls: dict[Shape, int] = field(default_factory=dict)
    # The file's calls that belong to no network. The first plan holds them.
    unplaced_calls: int = 0
    buckets: dict[str, Buckets] = field(default_factory=dict)
    # This shard's shapes.
    part: list[Shape] | None = None

    @classmethod
    def listing(
        cls,
        network: str,
        names: Sequence[str],
        calls: dict[Shape, int],
        left_out: list[str],
        multiples: Sequence[int] = (1,),
    ) -> "Plan":
        axes: dict[str, Sequence[int]] = {name: sorted({shape[at] for shape in calls}) for at, name in enumerate(names)}
        ranges = {name: [axes[name][0], axes[name][-1], step] for name, step in zip(axes, multiples, strict=True)}
        return cls(network, axes, ranges, left_out, listed=list(calls), calls=calls)

    @property
    def is_replay(self) -> bool:
        return PROBLEM_AXIS in self.axes

    def __len__(self) -> int:
        return len(self.part or self.listed or ()) or math.prod(map(len, self.axes.values()))

    def __iter__(self) -> Iterator[Shape]:
        return iter(self.part or self.listed or itertools.product(*self.axes.values()))

    def possible_shapes(self) -> "Plan":
        if self.possible:
            return dataclasses.replace(self, axes=self.possible, listed=None, part=None)
        return dataclasses.replace(self, part=None)

    def named(self, shape: Shape) -> dict[str, int]:
        return dict(zip(self.axes, shape, strict=True))

    def sample(self, number: int, seed: int) -> list[Shape]:
        return random.Random(seed).sample(list(self), min(number, len(self)))

    def corners(self) -> list[Shape]:
        """Of a list, the shapes that reach furthest along each axis."""
        if self.listed:
            return sorted({end(self, key=itemgetter(at)) for at in range(len(self.axes)) for end in (min, max)})
        return sorted(set(itertools.product(*((values[0], values[-1]) for values in self.axes.values()))))

    def typical(self) -> Shape:
        """A shape from the middle, with sizes above 1 where there are any: tracing treats a size of 1 as fixed."""
        middle = {axis: values[len(values) // 2] for axis, values in self.axes.items()}
        return tuple({**middle, **{axis: size for axis, size in self.favoured.items() if size > 1}}.values())

    def widest_typical(self) -> Shape:
        """The same, but an axis that the plan holds at 1 is free too if the network can be sent more."""
        others = (values[len(values) // 2] for values in (self.possible or self.axes).values())
        return tuple(size if size > 1 else other for size, other in zip(self.typical(), others, strict=True))

    def describe(self) -> str:
        if self.is_replay:
            return f"{count(len(self), 'convolution')} to replay, with no model"
        axes = ", ".join(f"{name} {_span(values)}" for name, values in self.axes.items())
        return f"{self.network}: {count(len(self), 'shape')}" + (f" ({axes})" if axes else "")


def _span(values: Sequence[int]) -> str:
    return str(values[0]) if len(values) == 1 else f"{values[0]} to {values[-1]}"


class ShapeTable:
    """The outcome of each shape. Every mode reports here, and shapes.csv and all counters follow from it."""

    def __init__(self, path: Path, plans: Sequence[Plan]) -> None:
        self._path = path
        self._axes = list(dict.fromkeys(axis for plan in plans for axis in plan.axes))
        self.first_failure: str | None = None
        # By network: the planned shapes that the cache serves now.
        self.served: dict[str, set[Shape]] = {plan.network: set() for plan in plans}
        # Those that were in the cache before this run, whatever their outcome is called.
        self.cached: dict[str, set[Shape]] = defaultdict(set)
        self._failed: dict[str, set[Shape]] = defaultdict(set)
        # For a cache that can serve more than this run's shapes. Without an entry, only those count as covered.
        self.covers: dict[str, Callable[[Shape], bool]] = {}
        write_text(path, csv_text([["network", *self._axes, "outcome", *_MEASURES, "error"]]))

    def add(self, plan: Plan, shapes: Sequence[Shape], outcome: str, error: str = "", **measures: float) -> None:
        figures = [float(f"{measures[name]:.5g}") if name in measures else None for name in _MEASURES]
        ending = [outcome, *figures, redact(error)]
        rows = ([plan.network, *map(plan.named(shape).get, self._axes), *ending] for shape in shapes)
        # One write for whole rows, so a run that is killed leaves a table that still reads.
        with self._path.open("ab", buffering=0) as table:
            table.write(csv_text(rows).encode(errors="backslashreplace"))
        if outcome in _SERVED_OUTCOMES:
            self.served[plan.network].update(shapes)
        if outcome == "cached":
            self.cached[plan.network].update(shapes)
        if error or outcome == "failed":
            self._failed[plan.network].update(shapes)
        if error and shapes and not self.first_failure:
            where = ", ".join(f"{axis} {size}" for axis, size in plan.named(shapes[0]).items())
            self.first_failure = f"{plan.network} at {where or 'its one shape'}: {error}"

    def fill_counters(self, plan: Plan, counts: NetworkResult, *, only_listed: bool) -> None:
        """A run that has `only_listed` the shapes has warmed none."""
        name = plan.network
        covers = self.covers.get(name, self.served[name].__contains__)
        counts.shapes_warmed = 0 if only_listed else len(self.served[name])
        counts.shapes_cached = len(self.cached[name])
        counts.shapes_failed = len(self._failed[name])
        counts.shapes_covered = sum(map(covers, plan.possible_shapes()))
