"""`warm.mode=eager`: run every shape, so that the vendor's library searches and compiles now."""

import os
from contextlib import ExitStack
from pathlib import Path

from runner.backends.cache_folder import LOCK, only_writer
from runner.backends.kernel_cache import Store
from runner.backends.rocm.find_db import USER_DB_VARIABLE, remove_time_stamps
from runner.backends.rocm.probe import probe_files
from runner.errors import Refused
from runner.formats.scratch import scratch_folder
from runner.process import events
from runner.stages.warm.checks.exec_routes import time_alternatives
from runner.stages.warm.checks.fresh_process import call_in_fresh_process, is_faster
from runner.stages.warm.context import Context
from runner.stages.warm.convolutions.fill_miopen import fill_miopen, store_route
from runner.stages.warm.convolutions.problems import list_all
from runner.stages.warm.modes import vendor_caches
from runner.stages.warm.modes.shape_runs import ShapeCaller, in_running_order, run_shapes, skip_cached
from runner.stages.warm.modes.warmed_shapes import WarmedShapes
from runner.stages.warm.shapes.plan import Shape


def warm_eagerly(context: Context, store: Store | None) -> None:
    result, check = context.result, context.job.warm.check
    backend = context.device.backend
    if check and not backend.keeps_find_db:
        raise Refused(f"warm.check cannot see what an eager pass left on {backend.name}; use warm.mode=aot")
    with ExitStack() as held:
        if store:
            result.cache_dir, result.cache_variables = str(store.root), store.variables
            result.cache_folders = [str(folder) for folder in store.folders.values()]
            vendor_caches.refuse_if_warming_is_defeated(backend)
            if not check:
                vendor_caches.ensure_store_writable(store)
                held.enter_context(only_writer(next(iter(store.folders.values())) / LOCK))
        if store and backend.keeps_find_db:
            _warm_miopen(context, store)
        else:
            _check_in_fresh_process(context, store, _fill_unseen_store(context, store))


def _warm_miopen(context: Context, store: Store) -> None:
    folder = store.folders[USER_DB_VARIABLE]
    task = events.Task("finding MIOpen's files", 1)
    files = probe_files(context.device.handle, context.job.device.index)
    task.advance()
    try:
        _check_in_fresh_process(context, store, fill_miopen(context, store, files))
        if not context.job.warm.check and (route := time_alternatives(context, store)):
            store_route(folder, files, route)
            context.result.exec_route = route
    finally:
        if os.access(folder, os.W_OK):
            remove_time_stamps(folder)


def _fill_unseen_store(context: Context, store: Store | None) -> dict[str, set[Shape]]:
    """For a cache whose contents we cannot read, or for none. Returns the shapes that were ever run into it."""
    list_all(context, beyond_plan=False)
    warmed_shapes = {
        network.name: WarmedShapes(context, network, *store.folders.values()) for network, _ in context.work if store
    }
    earlier = {plan.network: warmed_shapes[plan.network].read() if store else set() for _, plan in context.work}
    pending = {plan.network: skip_cached(context, plan, earlier[plan.network].__contains__) for _, plan in context.work}
    caller = ShapeCaller(context.device, context.job.seed)
    ran = run_shapes(context, in_running_order(context, pending), caller, warmed_shapes)
    warmed = {name: ran[name] | earlier[name] for name in ran}
    for _, plan in context.work:
        context.table.set_coverage(plan, warmed[plan.network].__contains__)
    return warmed


def _check_in_fresh_process(context: Context, store: Store | None, warmed: dict[str, set[Shape]]) -> None:
    shapes = {name: [sorted(done)[len(done) // 2]] for name, done in warmed.items() if done}
    if not shapes:
        return
    first = cold = _first_calls(context, shapes)
    if store:
        with scratch_folder() as empty:
            elsewhere = {name: str(Path(empty, str(index))) for index, name in enumerate(store.folders)}
            for folder in elsewhere.values():
                Path(folder).mkdir()
            cold = _first_calls(context, shapes, {**os.environ, **elsewhere})
        events.produced(*store.folders.values())
        context.result.persistent = is_faster(sum(cold.values()), sum(first.values()))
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
