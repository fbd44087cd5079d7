"""Runs the pending shapes of an eager pass, the most useful first, until the budget is used up."""

import dataclasses
import hashlib
import json
import logging
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from runner.backends.fingerprint import HOST_FIELDS
from runner.building.target import timed
from runner.display.numbers import count, duration
from runner.errors import one_line
from runner.packages import weights
from runner.process import events
from runner.stages.warm.networks.context import Context
from runner.stages.warm.networks.plan import Plan, Shape
from runner.workload.hardware import Device
from runner.workload.networks import Network

_log = logging.getLogger(__name__)
# Shapes of each network that run first, drawn from all over its plan, to estimate the time from.
_ESTIMATE_FROM = 5
_TRACEBACKS_LOGGED = 3


def network_key(context: Context, network: Network, *more: object) -> str:
    """Changes with the network's structure and inputs and with the device, and not with the weights or the host."""
    device = {name: fact for name, fact in context.device.fingerprint().items() if name not in HOST_FIELDS}
    facts = [network.class_name, weights.signature(network.module), dataclasses.asdict(network.inputs), device, *more]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


class WarmedShapes:
    """The shapes that were run into a cache whose own contents may not show it, so that a later run goes on from there.

    The list lies among the vendor's files, so that it goes when they are deleted, and travels with them.
    """

    def __init__(self, context: Context, network: Network, folder: Path) -> None:
        self._path = folder / f"{network.name}-{network_key(context, network)}.warmed.txt"

    def read(self) -> set[Shape]:
        lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
        return {tuple(map(int, line.split())) for line in lines if line.endswith("\n")}

    def add(self, shape: Shape) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{' '.join(map(str, shape))}\n".encode())


class PendingShape(NamedTuple):
    network: Network
    plan: Plan
    shape: Shape


@dataclass(frozen=True)
class PassOutcome:
    # `ok`, `failed` or `out_of_memory`, as in shapes.csv.
    status: str
    error: str = ""
    # Of the first and the repeated call, by their columns there. Empty after a failure.
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)


def call_each(calls: Iterable[tuple[Network, Mapping[str, int]]], device: Device, seed: int) -> Iterator[PassOutcome]:
    """Calls networks in this process, each when its outcome is asked for."""
    failures = 0
    for network, sizes in calls:
        try:
            outcome = _call_twice(network, sizes, device.handle, seed)
        except Exception as error:  # noqa: BLE001 - recorded as the failure of this shape, and the rest go on
            _log.warning("%s failed at %s", network.name, sizes, exc_info=failures < _TRACEBACKS_LOGGED)
            exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
            outcome = PassOutcome("out_of_memory" if exhausted else "failed", one_line(error))
        if outcome.status != "ok":
            failures += 1
            # Only now that the exception is gone are the failed call's tensors free.
            device.release_memory()
        yield outcome


@torch.inference_mode()
def _call_twice(network: Network, sizes: Mapping[str, int], device: torch.device, seed: int) -> PassOutcome:
    tensors = network.inputs.random(sizes, device, seed)
    _, first_s = timed(device, lambda: network.inputs.call(network.module, tensors))
    _, repeat_s = timed(device, lambda: network.inputs.call(network.module, tensors))
    return PassOutcome("ok", seconds={"first_call_s": first_s, "repeat_call_s": repeat_s})


def skip_cached(context: Context, plan: Plan, is_cached: Callable[[Shape], bool]) -> list[Shape]:
    """Records the shapes that are cached, and returns the others."""
    cached = dict.fromkeys(filter(is_cached, plan))
    context.table.add(plan, list(cached), "cached")
    return [shape for shape in plan if shape not in cached]


def in_running_order(context: Context, pending: Mapping[str, list[Shape]]) -> list[PendingShape]:
    """Recorded shapes run by their number of calls. A grid starts with a few shapes from all over it."""
    ranked = []
    for network, plan in context.work:
        shapes = pending[plan.network]
        step = max(1, math.ceil(len(shapes) / _ESTIMATE_FROM))
        # One more than needed, because the first shape also pays for starting the libraries.
        early = set(shapes[::step] + shapes[len(shapes) // 2 :][:1])
        for shape in shapes:
            rank = -plan.calls.get(shape, 0) if plan.listed else int(shape not in early)
            ranked.append((rank, PendingShape(network, plan, shape)))
    return [entry for _, entry in sorted(ranked, key=lambda pair: pair[0])]


def run_shapes(
    context: Context,
    queue: list[PendingShape],
    warmed_shapes: Mapping[str, WarmedShapes],
    outcomes: Iterator[PassOutcome] | None = None,
) -> dict[str, set[Shape]]:
    """Returns the shapes that ran well, by network. `outcomes` runs the queue somewhere else than in this process."""
    calls = ((network, plan.named(shape)) for network, plan, shape in queue)
    outcomes = outcomes or call_each(calls, context.device, context.job.seed)
    names = [plan.network for _, plan in context.work]
    paces = {name: Pace([entry.shape for entry in queue if entry.plan.network == name]) for name in names}
    done: dict[str, set[Shape]] = {name: set() for name in names}
    if not queue:
        return done
    task = events.Task("warming", len(queue))
    for position, (_, plan, shape) in enumerate(queue, start=1):
        name = plan.network
        if not context.budget.allows(paces[name].time_s(1, math.prod(shape))):
            break
        outcome = next(outcomes)
        context.table.add(plan, [shape], outcome.status, outcome.error, **outcome.seconds)
        if outcome.status == "ok":
            done[name].add(shape)
            if warmed_shapes:
                warmed_shapes[name].add(shape)
        paces[name].add(shape, outcome)
        left_s = sum(pace.time_s(pace.shapes_left, pace.size_left) for pace in paces.values())
        if position == (_ESTIMATE_FROM + 1) * len(names) < len(queue):
            events.say(f"{count(len(queue) - position, 'more shape')} will take about {duration(left_s)}")
        task.advance(left_s)
    return done


class Pace:
    """One network's times, by linear regression of time on size: the search time is constant, and computing grows."""

    def __init__(self, pending: list[Shape]) -> None:
        self.shapes_left = len(pending)
        self.size_left = sum(map(math.prod, pending))
        self._seen: list[tuple[int, float]] = []

    def add(self, shape: Shape, outcome: PassOutcome) -> None:
        self.shapes_left -= 1
        self.size_left -= math.prod(shape)
        if outcome.seconds:
            self._seen.append((math.prod(shape), sum(outcome.seconds.values())))

    def time_s(self, shapes: int, size: int) -> float:
        """For so many shapes, whose sizes add up to `size`."""
        if not self._seen:
            return 0.0
        # The first shape also paid for starting the libraries.
        sizes, times = zip(*(self._seen[1:][-200:] or self._seen), strict=True)
        slope = statistics.linear_regression(sizes, times).slope if len(set(sizes)) > 1 else 0.0
        slope = min(max(slope, 0.0), sum(times) / sum(sizes))
        return float((sum(times) - slope * sum(sizes)) / len(times) * shapes + slope * size)
