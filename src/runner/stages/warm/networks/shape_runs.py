"""Runs the pending shapes of an eager pass, the most useful first, until the budget is used up."""

import dataclasses
import hashlib
import json
import logging
import math
import statistics
from collections.abc import Callable, Mapping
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


class ShapeCaller:
    """Calls networks in this process."""

    def __init__(self, device: Device, seed: int) -> None:
        self._device = device
        self._seed = seed
        self._failures = 0

    def __call__(self, pending: PendingShape) -> PassOutcome:
        return self.call(pending.network, pending.plan.named(pending.shape))

    def call(self, network: Network, sizes: Mapping[str, int]) -> PassOutcome:
        try:
            return self._call_twice(network, sizes)
        except Exception as error:  # noqa: BLE001 - recorded as the failure of this shape, and the rest go on
            _log.warning("%s failed at %s", network.name, sizes, exc_info=self._failures < _TRACEBACKS_LOGGED)
            exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
            outcome = PassOutcome("out_of_memory" if exhausted else "failed", one_line(error))
        # Only now that the exception is gone are the failed call's tensors free.
        self._failures += 1
        self._device.release_memory()
        return outcome

    @torch.inference_mode()
    def _call_twice(self, network: Network, sizes: Mapping[str, int]) -> PassOutcome:
        tensors = network.inputs.random(sizes, self._device.handle, self._seed)
        _, first_s = timed(self._device.handle, lambda: network.inputs.call(network.module, tensors))
        _, repeat_s = timed(self._device.handle, lambda: network.inputs.call(network.module, tensors))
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
    call: Callable[[PendingShape], PassOutcome],
    warmed_shapes: Mapping[str, WarmedShapes],
) -> dict[str, set[Shape]]:
    """Returns the shapes that ran well, by network."""
    names = [plan.network for _, plan in context.work]
    pace = Pace({name: [entry.shape for entry in queue if entry.plan.network == name] for name in names})
    done: dict[str, set[Shape]] = {name: set() for name in names}
    task = events.Task("warming", len(queue)) if queue else None
    for position, entry in enumerate(queue, start=1):
        name = entry.plan.network
        if not context.budget.allows(pace.expected_s(name, entry.shape)):
            break
        outcome = call(entry)
        context.table.add(entry.plan, [entry.shape], outcome.status, outcome.error, **outcome.seconds)
        if outcome.status == "ok":
            done[name].add(entry.shape)
            if warmed_shapes:
                warmed_shapes[name].add(entry.shape)
        pace.add(name, entry.shape, sum(outcome.seconds.values()) if outcome.seconds else None)
        if position == (_ESTIMATE_FROM + 1) * len(names) < len(queue):
            events.say(f"{count(len(queue) - position, 'more shape')} will take about {duration(pace.left_s())}")
        if task:
            task.advance(pace.left_s())
    return done


class Pace:
    """Time left, by linear regression of time on size: the search time is constant, and computing grows."""

    def __init__(self, pending: dict[str, list[Shape]]) -> None:
        self._shapes_left = {name: len(shapes) for name, shapes in pending.items()}
        self._size_left = {name: sum(map(math.prod, shapes)) for name, shapes in pending.items()}
        self._seen: dict[str, list[tuple[int, float]]] = {name: [] for name in pending}

    def add(self, network: str, shape: Shape, seconds: float | None) -> None:
        self._shapes_left[network] -= 1
        self._size_left[network] -= math.prod(shape)
        if seconds is not None:
            self._seen[network].append((math.prod(shape), seconds))

    def left_s(self) -> float:
        return sum(self._time(name, self._shapes_left[name], self._size_left[name]) for name in self._seen)

    def expected_s(self, network: str, shape: Shape) -> float:
        return self._time(network, 1, math.prod(shape))

    def _time(self, network: str, shapes: int, size: int) -> float:
        seen = self._seen[network]
        if not seen:
            return 0.0
        sizes, times = zip(*seen[max(len(seen) - 200, min(len(seen) - 1, 1)) :], strict=True)
        slope = statistics.linear_regression(sizes, times).slope if len(set(sizes)) > 1 else 0.0
        slope = min(max(slope, 0.0), sum(times) / sum(sizes))
        return float((sum(times) - slope * sum(sizes)) / len(times) * shapes + slope * size)
