"""The vendors' caches that an eager pass fills, and the checks that filling them can help."""

import os
from pathlib import Path

import torch

from runner.backends.backend import Backend
from runner.backends.kernel_cache import Store
from runner.backends.registry import BACKENDS
from runner.errors import Refused
from runner.formats.files import ensure_writable
from runner.workload.hardware import is_installed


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
            ensure_store_writable(store)
            stores[backend.name] = store
    return stores


def refuse_if_warming_is_defeated(backend: Backend) -> None:
    """Call this once the networks are built: importing a model can change torch's flags."""
    if causes := [cause for cache in backend.caches for cause in cache.defeated_by(torch)]:
        raise Refused(f"warming would not help: {'; '.join(causes)}")


def ensure_store_writable(store: Store) -> None:
    for folder in store.folders.values():
        ensure_writable(folder, "the kernel cache; warm.cache_dir chooses another")
        for database in (*folder.rglob("*.ukdb"), *folder.glob("*.ufdb.txt")):
            if not os.access(database, os.W_OK):
                raise Refused(f"cannot write to {database}, which another user may own; warm.cache_dir chooses another")
