"""The shapes that each network is warmed on: the grid or a file, then buckets, then shards. Needs no torch."""

import bisect
import difflib
import heapq
import itertools
import math
import random
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from runner.backends.rocm.keys import CHANNELS_LAST_LAYOUTS, DEFAULT_LAYOUTS, TORCH_TYPES, ConvProblem
from runner.backends.rocm.logs import Problems, read_problems
from runner.building.recording.findings import Buckets
from runner.display.numbers import count
from runner.errors import Refused, suggest
from runner.formats.files import absolute
from runner.formats.tables import Row, read_shape_file
from runner.workload.settings import Axis, GridSettings, ModelSettings, NetworkSettings, Span, bounds, sizes

NETWORK = "convolutions"
_MAX_SHAPES = 1_000_000
# The one axis of a list of convolutions.
PROBLEM_AXIS = "problem"

# One size for each of a network's axes, in the network's order.
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    network: str
    axes: dict[str, Sequence[int]]
    # What a package is built for, along each axis: lowest, highest, and what sizes are a multiple of.
    ranges: dict[str, list[int]]
    left_out: list[str] = field(default_factory=list)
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
    def listing(cls, network: str, names: Sequence[str], calls: dict[Shape, int], steps: Mapping[str, int]) -> "Plan":
        axes: dict[str, Sequence[int]] = {name: sorted({shape[at] for shape in calls}) for at, name in enumerate(names)}
        ranges = {name: [axes[name][0], axes[name][-1], steps.get(name, 1)] for name in axes}
        return cls(network, axes, ranges, listed=list(calls), calls=calls)

    @property
    def is_replay(self) -> bool:
        return PROBLEM_AXIS in self.axes

    def __len__(self) -> int:
        return len(self.part or self.listed or ()) or math.prod(map(len, self.axes.values()))

    def __iter__(self) -> Iterator[Shape]:
        return iter(self.part or self.listed or itertools.product(*self.axes.values()))

    def possible_shapes(self) -> "Plan":
        if self.possible:
            return replace(self, axes=self.possible, listed=None, part=None)
        return replace(self, part=None)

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


def make_plans(model: ModelSettings, grid: GridSettings, buckets: Mapping[str, int]) -> list[Plan]:
    if found := listed_problems(grid):
        if buckets:
            raise Refused("warm.buckets needs a network's axes, and a list of convolutions has none")
        return [replay_plan(found)]
    if not model.networks:
        raise Refused("there is nothing to warm: choose a model (model=mineru) or describe model.networks")
    axes = tuple(dict.fromkeys(axis for network in model.networks.values() for axis in network.axes))
    for axis in buckets.keys() - set(axes):
        raise Refused(f"warm.buckets.{axis}: no network has that axis{suggest(axis, axes)}")
    if grid.file:
        notes: list[str] = []
        calls, unused = _calls_by_network(absolute(grid.file), axes, model, grid, notes)
        first, *others = (_listed_plan(name, model.networks[name], calls[name], buckets) for name in calls)
        return [replace(first, left_out=notes + first.left_out, unplaced_calls=unused), *others]
    plans = [_grid_plan(name, network, grid) for name, network in model.networks.items()]
    for at, plan in enumerate(plans):
        if buckets.keys() & plan.axes:
            # Without a record, each shape of the grid counts as one call.
            plans[at] = _listed_plan(plan.network, model.networks[plan.network], Counter(plan), buckets)
    return plans


def _grid_axes(name: str, network: NetworkSettings, grid: GridSettings, skip: Collection[str] = ()) -> dict[str, Axis]:
    defined = grid.all_axes()
    chosen = {}
    for axis in network.axes:
        if axis in skip:
            continue
        spec = defined.get(axis, network.receives.get(axis))
        if spec is None:
            raise Refused(f"network '{name}' has an axis '{axis}' that shape_grid.axes lacks{suggest(axis, defined)}")
        # An axis that the grid does not define, such as MinerU's line width in `square`, uses the grid's step.
        if axis not in defined and isinstance(spec, Span) and len(sizes(spec)) > grid.step:
            spec = Span(*bounds(spec), grid.step)
        chosen[axis] = spec
    return chosen


def _grid_plan(name: str, network: NetworkSettings, grid: GridSettings) -> Plan:
    chosen = _grid_axes(name, network, grid)
    _refuse_if_huge(f"the grid of network '{name}'", math.prod(len(sizes(spec)) for spec in chosen.values()))
    axes: dict[str, Sequence[int]] = {}
    ranges = {}
    left_out = []
    favoured = {}
    for axis, spec in chosen.items():
        multiple = network.multiple_of.get(axis, 1)
        offered = sizes(spec, multiple)
        axes[axis] = [size for size in offered if size % multiple == 0]
        rule = f"takes only a {axis} that is a multiple of {multiple}"
        if not axes[axis]:
            raise Refused(f"the grid is empty for network '{name}', which {rule}")
        if dropped := len(offered) - len(axes[axis]):
            left_out.append(f"{name} {rule}: {count(dropped, 'other size')} left out of its plan")
        lowest, highest = bounds(spec)
        ranges[axis] = [lowest + -lowest % multiple, highest - highest % multiple, multiple]
        if isinstance(spec, Span) and spec.opt and spec.opt in axes[axis]:
            favoured[axis] = spec.opt
    possible = {axis: sizes(network.receives[axis]) if axis in network.receives else axes[axis] for axis in axes}
    _refuse_if_huge(f"model.networks.{name}.receives", math.prod(map(len, possible.values())))
    return Plan(name, axes, ranges, left_out, possible, favoured)


def _refuse_if_huge(what: str, shapes: int) -> None:
    if shapes > _MAX_SHAPES:
        raise Refused(f"{what} has {shapes:,} shapes, and the limit is {_MAX_SHAPES:,}")


def _calls_by_network(
    path: Path, axes: tuple[str, ...], model: ModelSettings, grid: GridSettings, notes: list[str]
) -> tuple[dict[str, Counter[Shape]], int]:
    """Also the number of calls that belong to no network."""
    rows = read_shape_file(path, axes)
    filled = {axis for row in rows for axis in row.sizes}
    calls: dict[str, Counter[Shape]] = {}
    used: set[int] = set()
    for name, network in model.networks.items():
        given = [axis for axis in network.axes if axis in filled]
        complete = [row for row in rows if given and row.sizes.keys() >= set(given)]
        its_rows = _rows_of(name, network, complete, model, path)
        if not its_rows:
            continue
        # An axis that the file is silent about takes the grid's sizes.
        others = {axis: sizes(spec) for axis, spec in _grid_axes(name, network, grid, skip=given).items()}
        number = len(its_rows) * math.prod(map(len, others.values()))
        _refuse_if_huge(f"{path} with the grid's {' and '.join(others) or 'sizes'}", number)
        if others:
            notes.append(f"the file has no {' or '.join(others)}, so {name} takes that from the grid")
        for row in its_rows:
            used.add(id(row))
            for shape in itertools.product(*(others.get(axis) or [row.sizes[axis]] for axis in network.axes)):
                calls.setdefault(name, Counter())[shape] += row.calls
    unused: Counter[str] = Counter()
    for row in (row for row in rows if id(row) not in used and row.sizes):
        if row.network in ("", *model.networks):
            raise Refused(f"{path}: the row with {row.sizes} leaves an axis of its network empty")
        if near := difflib.get_close_matches(row.network.lower(), model.networks, 1, 0.8):
            raise Refused(f"{path} names a network '{row.network}'; did you mean '{near[0]}'?")
        unused[row.network] += row.calls
    if not calls:
        raise Refused(f"{path} has no shape for {' or '.join(model.networks)}")
    notes += [f"{count(times, 'call')} of {name} fit no network, and are left out" for name, times in unused.items()]
    return calls, sum(unused.values())


def _rows_of(name: str, network: NetworkSettings, rows: list[Row], model: ModelSettings, path: Path) -> list[Row]:
    """A record made without the model calls each network by its class."""
    # A class that two networks share does not tell their rows apart.
    shared = [other.class_names for other in model.networks.values() if other is not network]
    its_classes = network.class_names.difference(*shared)
    named = [row for row in rows if row.network.lower() in ("", name.lower()) or row.network in its_classes]
    strangers = sorted({row.network for row in rows if row.network not in model.networks})
    if named or len(model.networks) > 1:
        return named
    if len(strangers) > 1:
        advice = f"keep one, or name it in model.networks.{name}.classes"
        raise Refused(f"{path} has shapes of {', '.join(strangers)}: {advice}")
    return rows


def _listed_plan(name: str, network: NetworkSettings, calls: Counter[Shape], buckets: Mapping[str, int]) -> Plan:
    multiples = [network.multiple_of.get(axis, 1) for axis in network.axes]
    chosen = {}
    for place, axis in enumerate(network.axes):
        if axis in buckets:
            calls, chosen[axis] = _pad(calls, place, multiples[place], buckets[axis])
    usable = {shape: times for shape, times in calls.most_common() if not any(map(int.__mod__, shape, multiples))}
    rule = f"takes only multiples of {', '.join(f'{step} along {axis}' for axis, step in network.multiple_of.items())}"
    if not usable:
        raise Refused(f"no shape is left for network '{name}', which {rule}")
    notes = []
    if len(usable) < len(calls):
        notes.append(f"{name} {rule}: {count(len(calls) - len(usable), 'other shape')} left out of its plan")
    plan = Plan.listing(name, network.axes, usable, network.multiple_of)
    possible = None
    if network.receives:
        possible = {axis: sizes(network.receives.get(axis, list(plan.axes[axis]))) for axis in network.axes}
        _refuse_if_huge(f"model.networks.{name}.receives", math.prod(map(len, possible.values())))
    return replace(plan, left_out=notes, possible=possible, calls=dict(calls), buckets=chosen)


def _pad(calls: Counter[Shape], place: int, multiple: int, number: int) -> tuple[Counter[Shape], Buckets]:
    by_size: Counter[int] = Counter()
    for shape, times in calls.items():
        by_size[shape[place] + -shape[place] % multiple] += times
    total = sum(shape[place] * times for shape, times in calls.items())
    rounding = sum(size * times for size, times in by_size.items()) - total
    # Twice as many as asked for, to show what more would save.
    choices = list(itertools.islice(best_buckets(by_size), 2 * number))
    chosen = choices[:number][-1].sizes
    padded: Counter[Shape] = Counter()
    for shape, times in calls.items():
        padded[(*shape[:place], chosen[bisect.bisect_left(chosen, shape[place])], *shape[place + 1 :])] += times
    waste = [100 * (choice.waste + rounding) / (total or 1) for choice in choices]
    return padded, Buckets(chosen, waste[len(chosen) - 1], waste)


def take_shard(plans: list[Plan], shard: int, shards: int, whole_networks: bool) -> list[Plan]:
    """Give the most expensive shape to the least loaded shard. Every machine computes the same split."""
    pieces: list[tuple[float, int, list[Shape]]] = []
    for index, plan in enumerate(plans):
        # Searching costs the same for each shape, and computing grows with its size.
        mean = sum(map(math.prod, plan)) / len(plan)
        by_shape = [(1 + (0 if plan.is_replay else math.prod(shape) / mean), index, [shape]) for shape in plan]
        pieces += [(len(plan), index, list(plan))] if whole_networks else by_shape
    loads = [(0.0, number) for number in range(shards)]
    mine: list[set[Shape]] = [set() for _ in plans]
    for cost, index, shapes in sorted(pieces, reverse=True):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + cost, number))
        mine[index].update(shapes if number == shard else ())
    parts = ([shape for shape in plan if shape in taken] for plan, taken in zip(plans, mine, strict=True))
    return [replace(plan, part=part) for plan, part in zip(plans, parts, strict=True) if part]


class Choice(NamedTuple):
    sizes: list[int]
    # Padding, summed over the calls.
    waste: int


def best_buckets(calls: Mapping[int, int]) -> Iterator[Choice]:
    """For one bucket, for two, and so on until each size has its own.

    The best way to end a bucket at a size is a minimum over straight lines, one for each place where the bucket before
    could end. This is dynamic programming with the convex hull trick, so each further bucket takes linear time.
    """
    sizes = sorted(calls)
    below = [0, *itertools.accumulate(calls[size] for size in sizes)]
    unpadded = sum(size * count for size, count in calls.items())
    # The least padded total of the first n sizes, and for each number of buckets where the last but one ends.
    padded = [0, *(size * count for size, count in zip(sizes, below[1:], strict=True))]
    ends: list[list[int]] = []
    while True:
        chosen = [len(sizes)]
        for earlier in reversed(ends):
            chosen.append(earlier[chosen[-1]])
        yield Choice([sizes[end - 1] for end in reversed(chosen)], padded[-1] - unpadded)
        if len(chosen) == len(sizes):
            return
        padded, previous = _one_more(sizes, below, padded, len(chosen))
        ends.append(previous)


def _one_more(sizes: list[int], below: list[int], padded: list[int], used: int) -> tuple[list[int], list[int]]:
    def total(start: int, end: int) -> int:
        """The padded total of the first `end` sizes, if the last bucket takes those from `start` on."""
        return padded[start] + sizes[end - 1] * (below[end] - below[start])

    def stays(first: int, middle: int, last: int) -> bool:
        """Whether the slope grows at the middle point. If not, its line is never the lowest."""
        later = (padded[last] - padded[middle]) * (below[middle] - below[first])
        return later > (padded[middle] - padded[first]) * (below[last] - below[middle])

    better = list(padded)
    previous = [0] * len(padded)
    envelope: deque[int] = deque()
    for end in range(used + 1, len(padded)):
        while len(envelope) > 1 and not stays(envelope[-2], envelope[-1], end - 1):
            envelope.pop()
        envelope.append(end - 1)
        while len(envelope) > 1 and total(envelope[1], end) <= total(envelope[0], end):
            envelope.popleft()
        previous[end] = envelope[0]
        better[end] = total(envelope[0], end)
    return better, previous


def listed_problems(grid: GridSettings) -> Problems | None:
    """None unless the grid's file is a log or a find-db."""
    return read_problems(absolute(grid.file)) if grid.file else None


def why_not_replayable(problem: ConvProblem) -> str | None:
    dimensions = len(problem.kernel)
    (channels, size), (out_channels, out_size) = problem.input_and_output()
    if problem.dtype not in TORCH_TYPES:
        return f"PyTorch sends MIOpen no {problem.dtype}"
    if problem.layout not in (DEFAULT_LAYOUTS[dimensions], CHANNELS_LAST_LAYOUTS[dimensions]):
        return "PyTorch has no such layout"
    if problem.bias or problem.suffix:
        return "PyTorch never asks for a fused bias or a cast"
    if problem.groups > 1 and set(problem.dilation) != {1}:
        return "PyTorch runs dilated grouped convolutions itself"
    counts = (channels, out_channels, problem.batch, problem.groups)
    lengths = (*size, *out_size, *problem.kernel, *problem.stride, *problem.dilation)
    if min(counts + lengths) < 1 or channels % problem.groups or out_channels % problem.groups:
        return "its sizes make no convolution"
    expected = problem.in_direction("F").with_out_size(output_padding=()).out_size
    return None if expected == out_size else "its output's size does not follow from its input's"


def replayable(found: Problems) -> list[ConvProblem]:
    """The most frequent first. A problem's number in a plan is its place here, from 1."""
    return [problem for problem, _ in found.calls.most_common() if not why_not_replayable(problem)]


def replay_plan(found: Problems) -> Plan:
    reasons = Counter(filter(None, map(why_not_replayable, found.calls)))
    notes = [f"{count(number, 'problem')} left out: {reason}" for reason, number in reasons.items()]
    if found.unreadable_lines:
        notes.append(f"{count(found.unreadable_lines, 'line')} left out: not a whole command or key")
    calls: dict[Shape, int] = {(at,): found.calls[problem] for at, problem in enumerate(replayable(found), start=1)}
    if not calls:
        raise Refused(f"shape_grid.file has no convolution to replay: {'; '.join(notes)}")
    return replace(Plan.listing(NETWORK, (PROBLEM_AXIS,), calls, steps={}), left_out=notes)
