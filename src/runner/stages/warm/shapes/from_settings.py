"""From the settings to each network's plan: the grid or a file, then buckets, then shards. Needs no torch."""

import bisect
import dataclasses
import difflib
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from runner.display.numbers import count
from runner.errors import Refused, suggest
from runner.formats.files import absolute
from runner.formats.shape_files import Row, read_shape_file
from runner.stages.warm.result import Buckets
from runner.stages.warm.shapes.buckets import best_buckets
from runner.stages.warm.shapes.from_problems import listed_problems, replay_plan
from runner.stages.warm.shapes.plan import Plan, Shape, grid_axes, grid_plan, refuse_if_huge
from runner.workload.grid_settings import GridSettings, sizes
from runner.workload.model_settings import ModelSettings, NetworkSettings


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
        return [dataclasses.replace(first, left_out=notes + first.left_out, unplaced_calls=unused), *others]
    plans = [grid_plan(name, network, grid) for name, network in model.networks.items()]
    # Without a record, each shape of the grid counts as one call.
    return [
        _listed_plan(plan.network, model.networks[plan.network], Counter(plan), buckets)
        if buckets.keys() & plan.axes
        else plan
        for plan in plans
    ]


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
        its_rows = _rows_of(
            name, network, [row for row in rows if given and row.sizes.keys() >= set(given)], model, path
        )
        # An axis that the file is silent about takes the grid's sizes.
        others = (
            {axis: sizes(spec) for axis, spec in grid_axes(name, network, grid, skip=given).items()} if its_rows else {}
        )
        refuse_if_huge(
            f"{path} with the grid's {' and '.join(others) or 'sizes'}",
            len(its_rows) * math.prod(map(len, others.values())),
        )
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
    its_classes = network.class_names.difference(
        *(other.class_names for other in model.networks.values() if other is not network)
    )
    named = [row for row in rows if row.network.lower() in ("", name.lower()) or row.network in its_classes]
    strangers = sorted({row.network for row in rows if row.network not in model.networks})
    if named or len(model.networks) > 1:
        return named
    if len(strangers) > 1:
        raise Refused(
            f"{path} has shapes of {', '.join(strangers)}: keep one, or name it in model.networks.{name}.classes"
        )
    return rows


def _listed_plan(name: str, network: NetworkSettings, calls: Counter[Shape], buckets: Mapping[str, int]) -> Plan:
    chosen = {}
    for place, axis in enumerate(network.axes):
        if axis in buckets:
            calls, chosen[axis] = _pad(calls, place, network.multiple_of.get(axis, 1), buckets[axis])
    multiples = [network.multiple_of.get(axis, 1) for axis in network.axes]
    usable = {shape: times for shape, times in calls.most_common() if not any(map(int.__mod__, shape, multiples))}
    rule = f"takes only multiples of {', '.join(f'{step} along {axis}' for axis, step in network.multiple_of.items())}"
    if not usable:
        raise Refused(f"no shape is left for network '{name}', which {rule}")
    notes = []
    if len(usable) < len(calls):
        notes.append(f"{name} {rule}: {count(len(calls) - len(usable), 'other shape')} left out of its plan")
    plan = Plan.listing(name, network.axes, usable, notes, multiples)
    possible = (
        {axis: sizes(network.receives.get(axis, list(plan.axes[axis]))) for axis in network.axes}
        if network.receives
        else None
    )
    refuse_if_huge(f"model.networks.{name}.receives", math.prod(map(len, (possible or {}).values())))
    return dataclasses.replace(plan, possible=possible, calls=dict(calls), buckets=chosen)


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
    return [
        dataclasses.replace(plan, part=[shape for shape in plan if shape in taken])
        for plan, taken in zip(plans, mine, strict=True)
        if taken
    ]
