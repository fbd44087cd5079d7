"""`warm.mode=eager`: run every shape, so that the vendor's library searches and compiles now."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch

from runner.backends.backend import Backend
from runner.backends.cache_folder import LOCK, only_writer
from runner.backends.kernel_cache import Store
from runner.backends.registry import BACKENDS
from runner.backends.rocm.find_db import USER_DB_VARIABLE, remove_time_stamps
from runner.backends.rocm.probe import probe_files
from runner.errors import Refused
from runner.formats.files import ensure_writable
from runner.formats.scratch import scratch_folder
from runner.process import events
from runner.stages.warm.miopen.exec_routes import time_alternatives
from runner.stages.warm.miopen.fill import fill_miopen, store_route
from runner.stages.warm.miopen.listing import list_all
from runner.stages.warm.networks.context import Context
from runner.stages.warm.networks.fresh_process import call_in_fresh_process, is_faster
from runner.stages.warm.networks.plan import Shape
from runner.stages.warm.networks.shape_runs import WarmedShapes, in_running_order, run_shapes, skip_cached
from runner.workload.hardware import is_installed


def warm_eagerly(context: Context, store: Store | None) -> None:
    result = context.result
    check = context.job.warm.check
    backend = context.device.backend
    if check and not backend.keeps_find_db:
        raise Refused(f"warm.check cannot see what an eager pass left on {backend.name}; use warm.mode=aot")
    with ExitStack() as held:
        if store:
            result.cache_dir = str(store.root)
            result.cache_variables = store.variables
            result.cache_folders = [str(folder) for folder in store.folders.values()]
            # Only now that the networks are built: importing a model can change torch's flags.
            if causes := [cause for cache in backend.caches for cause in cache.defeated_by(torch)]:
                raise Refused(f"warming would not help: {'; '.join(causes)}")
            if not check:
                _ensure_store_writable(store)
                held.enter_context(only_writer(next(iter(store.folders.values())) / LOCK))
        if store and backend.keeps_find_db:
            _warm_miopen(context, store)
        else:
            _warm_unseen_store(context, store)


def _warm_miopen(context: Context, store: Store) -> None:
    folder = store.folders[USER_DB_VARIABLE]
    task = events.Task("finding MIOpen's files", 1)
    files = probe_files(context.device.handle, context.job.device.index)
    task.advance()
    try:
        fill_miopen(context, store, files)
        _check_in_fresh_process(context, store, context.table.served)
        if not context.job.warm.check and (route := time_alternatives(context, store)):
            store_route(folder, files, route)
            context.result.exec_route = route
    finally:
        if os.access(folder, os.W_OK):
            remove_time_stamps(folder)


def _warm_unseen_store(context: Context, store: Store | None) -> None:
    """For a cache whose contents we cannot read, or for none."""
    list_all(context, beyond_plan=False)
    warmed_shapes = {
        network.name: WarmedShapes(context, network, *store.folders.values()) for network, _ in context.work if store
    }
    earlier = {plan.network: warmed_shapes[plan.network].read() if store else set() for _, plan in context.work}
    pending = {plan.network: skip_cached(context, plan, earlier[plan.network].__contains__) for _, plan in context.work}
    ran = run_shapes(context, in_running_order(context, pending), warmed_shapes)
    warmed = {name: ran[name] | earlier[name] for name in ran}
    for _, plan in context.work:
        context.table.set_coverage(plan, warmed[plan.network].__contains__)
    _check_in_fresh_process(context, store, warmed)


def _check_in_fresh_process(context: Context, store: Store | None, warmed: dict[str, set[Shape]]) -> None:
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


def activate_store(backend: Backend, chosen: Path | None) -> Store | None:
    """Points the back end's libraries at their folders. None if nothing outlives an eager pass there."""
    stores = [cache.store(chosen, torch) for cache in backend.caches]
    if not stores:
        return None
    folders = {name: folder for store in stores for name, folder in store.folders.items()}
    variables = {name: value for store in stores for name, value in store.variables.items()}
    # Before the first kernel: the libraries read their paths once.
    os.environ.update(variables)
    return Store(stores[0].root, folders, variables)


def activate_driver_stores(wanted_backend: str, chosen: Path | None) -> dict[str, Store]:
    """The same for each back end that the job may run on, and whose driver reads the paths when a device opens."""
    stores = {}
    for backend in BACKENDS.values():
        reads_early = any(cache.is_read_at_device_start for cache in backend.caches)
        may_run = wanted_backend in (backend.name, "auto") and is_installed(backend)
        if reads_early and may_run and (store := activate_store(backend, chosen)):
            _ensure_store_writable(store)
            stores[backend.name] = store
    return stores


def _ensure_store_writable(store: Store) -> None:
    for folder in store.folders.values():
        ensure_writable(folder, "the kernel cache; warm.cache_dir chooses another")
        for database in (*folder.rglob("*.ukdb"), *folder.glob("*.ufdb.txt")):
            if not os.access(database, os.W_OK):
                raise Refused(f"cannot write to {database}, which another user may own; warm.cache_dir chooses another")
