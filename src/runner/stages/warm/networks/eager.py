"""`warm.mode=eager`: run every shape, so that the vendor's library searches and compiles now.

The most useful shapes run first, until the budget is used up. `miopen/fill.py` adds what only ROCm needs.
"""

import logging
import math
import os
import statistics
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from runner.backends.cache_folder import LOCK
from runner.backends.kernel_cache import KernelCache, Store
from runner.backends.registry import BACKENDS
from runner.building.target import timed
from runner.display.numbers import count, duration
from runner.errors import Refused, one_line
from runner.formats.files import ensure_writable, only_writer, scratch_folder
from runner.process import events
from runner.stages.warm.miopen.listing import list_all
from runner.stages.warm.networks.context import Context, network_key
from runner.stages.warm.networks.fresh_process import call_in_fresh_process, is_faster
from runner.stages.warm.networks.shapes import Plan, Shape
from runner.workload.hardware import Device, is_installed
from runner.workload.networks import Network

_log = logging.getLogger(__name__)
# Shapes of each network that run first, drawn from all over its plan, to estimate the time from.
_ESTIMATE_FROM = 5
_TRACEBACKS_LOGGED = 3


def activate_store(cache: KernelCache, chosen: Path | None) -> Store:
    """Points the library at its folders. It reads their paths once, so this must come before its first kernel."""
    store = cache.store(chosen, torch)
    os.environ.update(store.variables)
    return store


def activate_driver_stores(wanted_backend: str, chosen: Path | None) -> dict[str, Store]:
    """The same for each back end that the job may run on, and whose driver reads the paths when a device opens."""
    stores = {}
    for name, backend in BACKENDS.items():
        if backend.cache and backend.cache.is_drivers and wanted_backend in (name, "auto") and is_installed(backend):
            stores[name] = activate_store(backend.cache, chosen)
            _ensure_store_writable(stores[name])
    return stores


def _ensure_store_writable(store: Store) -> None:
    for folder in store.folders.values():
        ensure_writable(folder, "the kernel cache; warm.cache_dir chooses another")
        for database in (*folder.rglob("*.ukdb"), *folder.glob("*.ufdb.txt")):
            if not os.access(database, os.W_OK):
                raise Refused(f"cannot write to {database}, which another user may own; warm.cache_dir chooses another")


def open_store(context: Context, store: Store | None) -> AbstractContextManager[None]:
    """Refuses a pass that would be of no use. Returns the lock that the pass must hold."""
    backend = context.device.backend
    if context.job.warm.check and not backend.keeps_find_db:
        raise Refused(f"warm.check cannot see what an eager pass left on {backend.name}; use warm.mode=aot")
    if not store:
        return nullcontext()
    context.result.cache_dir = str(store.root)
    context.result.cache_variables = store.variables
    context.result.cache_folders = [str(folder) for folder in store.folders.values()]
    # Only now that the networks are built: importing a model can change torch's flags.
    if backend.cache and (causes := backend.cache.defeated_by(torch)):
        raise Refused(f"warming would not help: {'; '.join(causes)}")
    if context.job.warm.check:
        return nullcontext()
    _ensure_store_writable(store)
    return only_writer(store.first_folder / LOCK, events.say)


def warm_eagerly(context: Context, store: Store | None) -> None:
    """For a cache whose contents we cannot read, or for none."""
    list_all(context, beyond_plan=False)
    warmed = {network.name: WarmedShapes(context, network, store) for network, _ in context.work}
    pending = {net.name: context.table.skip_cached(plan, warmed[net.name].__contains__) for net, plan in context.work}
    run_shapes(context, in_running_order(context, pending), warmed)
    check_in_fresh_process(context, store, warmed)


def check_in_fresh_process(context: Context, store: Store | None, warmed: Mapping[str, set[Shape]]) -> None:
    shapes = {name: [sorted(done)[len(done) // 2]] for name, done in warmed.items() if done}
    if not shapes:
        return
    first = cold = call_in_fresh_process(context, shapes)
    if store:
        with scratch_folder() as empty:
            elsewhere = {name: tempfile.mkdtemp(dir=empty) for name in store.folders}
            label = "first call in a fresh process, with no cache"
            cold = call_in_fresh_process(context, shapes, "eager", {**os.environ, **elsewhere}, label)
        events.produced(*store.folders.values())
        cold_s = sum(calls.seconds[0] for calls in cold.values())
        context.result.persistent = is_faster(cold_s, sum(calls.seconds[0] for calls in first.values()))
    for name in shapes:
        context.result.networks[name].first_call_s = first[name].seconds[0]
        context.result.networks[name].cold_call_s = cold[name].seconds[0]


class WarmedShapes(set[Shape]):
    """The shapes that were run into a cache whose own contents may not show it, so that a later run goes on from there.

    The list lies among the vendor's files, so that it goes when they are deleted, and travels with them.
    """

    def __init__(self, context: Context, network: Network, store: Store | None) -> None:
        self._path = store and store.first_folder / f"{network.name}-{network_key(context, network)}.warmed.txt"
        lines = self._path.read_text().splitlines(keepends=True) if self._path and self._path.exists() else []
        super().__init__(tuple(map(int, line.split())) for line in lines if line.endswith("\n"))

    def record(self, shape: Shape) -> None:
        self.add(shape)
        if self._path:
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
    seconds: dict[str, float] = field(default_factory=dict)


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
) -> None:
    """`outcomes` runs the queue somewhere else than in this process."""
    if not queue:
        return
    calls = ((network, plan.named(shape)) for network, plan, shape in queue)
    outcomes = outcomes or call_each(calls, context.device, context.job.seed)
    names = [plan.network for _, plan in context.work]
    paces = {name: Pace([entry.shape for entry in queue if entry.plan.network == name]) for name in names}
    task = events.Task("warming", len(queue))
    for position, (_, plan, shape) in enumerate(queue, start=1):
        name = plan.network
        if not context.budget.allows(paces[name].time_s(1, math.prod(shape))):
            break
        outcome = next(outcomes)
        context.table.add(plan, [shape], outcome.status, outcome.error, **outcome.seconds)
        if outcome.status == "ok":
            warmed_shapes[name].record(shape)
        paces[name].add(shape, outcome)
        left_s = sum(pace.time_s(pace.shapes_left, pace.size_left) for pace in paces.values())
        if position == (_ESTIMATE_FROM + 1) * len(names) < len(queue):
            events.say(f"{count(len(queue) - position, 'more shape')} will take about {duration(left_s)}")
        task.advance(left_s)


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
