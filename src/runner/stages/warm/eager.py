"""`warm.mode=eager`: run every shape, so that the vendor's library searches and compiles now."""

import functools
import logging
import math
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from runner import events
from runner.caches import miopen
from runner.caches.folders import LOCK, only_writer
from runner.errors import Refused, one_line
from runner.stages.warm import find_db, stores
from runner.stages.warm.context import Context
from runner.stages.warm.fresh_process import call_in_fresh_process, is_gain
from runner.stages.warm.ledger import Ledger
from runner.stages.warm.pace import Pace
from runner.stages.warm.plan import Plan, Shape
from runner.stages.warm.problems import list_all
from runner.stages.warm.timing import timed
from runner.units import count, duration
from runner.workload.networks import Network

_log = logging.getLogger(__name__)
# Shapes of each network that run first, drawn from all over its plan, to estimate the time from.
_ESTIMATE_FROM = 5


def warm_eagerly(context: Context, store: stores.Store | None) -> None:
    result, check = context.result, context.job.warm.check
    on_rocm = context.device.backend == "rocm"
    if check and not on_rocm:
        raise Refused(f"warm.check cannot see what an eager pass left on {context.device.backend}; use warm.mode=aot")
    with ExitStack() as held:
        if store:
            result.cache_dir, result.cache_variables = str(store.root), store.variables
            result.cache_folders = [str(folder) for folder in store.folders.values()]
            if on_rocm:
                stores.refuse_if_warming_is_defeated(store)
            if not check:
                stores.ensure_store_writable(store)
                held.enter_context(only_writer(next(iter(store.folders.values())) / LOCK))
        warmed = _fill_miopen(context, store) if store and on_rocm else _fill_unseen_store(context, store)
    if not on_rocm:
        for _, plan in context.work:
            result.networks[plan.network].shapes_covered = len(warmed[plan.network] & set(plan.possible_shapes()))
    _check_in_fresh_process(context, store, warmed)


def _fill_unseen_store(context: Context, store: stores.Store | None) -> dict[str, set[Shape]]:
    list_all(context, beyond_plan=False)
    ledgers = {network.name: Ledger(context, network, *store.folders.values()) for network, _ in context.work if store}
    earlier = {name: ledger.read() for name, ledger in ledgers.items()}
    pending = {
        plan.network: _skip(context, plan, earlier.get(plan.network, set()).__contains__) for _, plan in context.work
    }
    ran = _run_shapes(context, pending, ledgers)
    return {name: ran[name] | earlier.get(name, set()) for name in ran}


def _skip(context: Context, plan: Plan, is_cached: Callable[[Shape], bool]) -> list[Shape]:
    """Records the shapes that are cached, and returns the others."""
    cached = dict.fromkeys(filter(is_cached, plan))
    context.table.add(plan, list(cached), "cached")
    counts = context.result.networks[plan.network]
    counts.shapes_warmed = counts.shapes_cached = len(cached)
    return [shape for shape in plan if shape not in cached]


def _fill_miopen(context: Context, store: stores.Store) -> dict[str, set[Shape]]:
    result = context.result
    target, db_folder = stores.miopen_target(context.device), store.folders[miopen.USER_DB_VARIABLE]
    listings, planned = list_all(context, beyond_plan=True)
    before = find_db.read_for(target, db_folder)
    kernels_are_there = not before.own or any(store.folders[miopen.KERNELS_VARIABLE].rglob(f"{target.gpu}.ukdb"))
    if not kernels_are_there:
        result.notes.append(
            "MIOpen's search results were there but its compiled kernels were not, so none was skipped."
        )
        before = find_db.FindDb(set(), set())
    ledgers = {network.name: Ledger(context, network, db_folder) for network, _ in context.work}
    pending = {}
    for _, plan in context.work:
        name = plan.network
        ran_before = ledgers[name].read() if kernels_are_there else set()
        pending[name] = _skip(context, plan, functools.partial(before.holds, listings[name], ran=ran_before))
        if context.job.warm.check:
            context.table.add(plan, pending[name], "missing", "not in MIOpen's caches")
            result.networks[name].shapes_failed, pending[name] = len(pending[name]), []
    ran = _run_shapes(context, pending, ledgers)
    after = find_db.read_for(target, db_folder)
    result.conv_problems_cached = after.count(planned)
    events.produced(*target.user_dbs(db_folder), *store.folders[miopen.KERNELS_VARIABLE].rglob(f"{target.gpu}.ukdb"))
    for _, plan in context.work:
        name, listing = plan.network, listings[plan.network]
        ever = ledgers[name].read()
        result.networks[name].shapes_covered = sum(
            after.holds(listing, shape, ever) for shape in plan.possible_shapes()
        )
        if listing.problems and not any(listing.problems.values()):
            result.notes.append(f"{name} has no convolution, so MIOpen has nothing to keep for it.")
        needed = set[str]().union(*(listing.problems.get(shape, ()) for shape in ran[name]))
        if unrecorded := len(needed) - after.count(needed):
            finding = f"{name}: {unrecorded:,} of the {len(needed):,} problems that ran are not in {db_folder}"
            (context.failures if after.own.isdisjoint(needed) else result.notes).append(f"{finding} for {target.gpu}")
    return context.table.served


def _run_shapes(context: Context, pending: dict[str, list[Shape]], ledgers: dict[str, Ledger]) -> dict[str, set[Shape]]:
    """Returns the shapes that ran well."""
    queue = []
    for network, plan in context.work:
        shapes = pending[plan.network]
        # Spread evenly, after the first shape, which also pays for starting the libraries.
        picked = set(shapes[:: max(1, math.ceil(len(shapes) / _ESTIMATE_FROM))] + shapes[len(shapes) // 2 :][:1])
        ranks = {shape: -plan.calls[shape] if plan.listed else shape not in picked for shape in shapes}
        queue += [(ranks[shape], network, plan, shape) for shape in shapes]
    queue.sort(key=lambda entry: entry[0])
    pace = Pace(pending)
    done: dict[str, set[Shape]] = {name: set() for name in pending}
    task = events.Task("warming", len(queue)) if queue else None
    for position, (_, network, plan, shape) in enumerate(queue, start=1):
        if not context.budget.allows(pace.expected_s(plan.network, shape)):
            break
        seconds = _run_shape(context, network, plan, shape)
        if seconds is not None:
            done[plan.network].add(shape)
            if ledgers:
                ledgers[plan.network].add(shape)
        pace.add(plan.network, shape, seconds)
        if position == (_ESTIMATE_FROM + 1) * len(pending) < len(queue):
            events.say(f"{count(len(queue) - position, 'more shape')} will take about {duration(pace.left_s())}")
        if task:
            task.advance(pace.left_s())
    return done


def _run_shape(context: Context, network: Network, plan: Plan, shape: Shape) -> float | None:
    counts, device = context.result.networks[plan.network], context.device
    try:
        with torch.inference_mode():
            tensors = network.inputs.random(plan.named(shape), device.handle, context.job.seed)
            first, repeat = (timed(device, lambda: network.inputs.call(network.module, tensors))[1] for _ in range(2))
    except Exception as error:  # noqa: BLE001 - recorded as the failure of this shape, and the rest go on
        _log.warning("%s failed at %s", plan.network, plan.named(shape), exc_info=counts.shapes_failed < 3)
        exhausted = isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
        context.table.add(plan, [shape], "out_of_memory" if exhausted else "failed", one_line(error))
    else:
        context.table.add(plan, [shape], "ok", first_call_s=first, repeat_call_s=repeat)
        counts.shapes_warmed += 1
        return first + repeat
    # Only now that the exception is gone are the failed call's tensors free.
    counts.shapes_failed += 1
    device.release_memory()
    return None


def _check_in_fresh_process(context: Context, store: stores.Store | None, warmed: dict[str, set[Shape]]) -> None:
    shapes = {name: [sorted(done)[len(done) // 2]] for name, done in warmed.items() if done}
    if not shapes:
        return
    first = cold = _first_calls(context, shapes)
    if store:
        with tempfile.TemporaryDirectory() as empty:
            elsewhere = {name: str(Path(empty, str(index))) for index, name in enumerate(store.folders)}
            for folder in elsewhere.values():
                Path(folder).mkdir()
            cold = _first_calls(context, shapes, {**os.environ, **elsewhere})
        events.produced(*store.folders.values())
        context.result.persistent = is_gain(sum(cold.values()), sum(first.values()))
    for name in shapes:
        context.result.networks[name].first_call_s = first[name]
        context.result.networks[name].cold_call_s = cold[name]


def _first_calls(
    context: Context, shapes: dict[str, list[Shape]], environment: dict[str, str] | None = None
) -> dict[str, float]:
    label = "first call in a fresh process" + (", with no cache" if environment else "")
    return {
        name: calls.seconds[0]
        for name, calls in call_in_fresh_process(context, shapes, "eager", environment, label).items()
    }
