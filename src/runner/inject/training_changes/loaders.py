"""The settings of the training's `DataLoader`. Other loaders stay as they are, since no trial has compared them.

All of them need consent. No check can show that a data set, a sampler or a collate function will not change later.
"""

import math
import multiprocessing
import os
import sys
import weakref
from typing import Any

from ..intercept import patch
from .change import Change, Proposal, Seen

_MIN_SHARE = 0.05
_NO_WAITING = "the script hardly waits for a DataLoader"
_NO_WAITING_FOR_WORKERS = "the script hardly waits for a DataLoader's workers"
_PLACES = (r"DataLoader\(.*(train|shuffle=True)|train.*DataLoader\(", r"DataLoader\(", r"TrainingArguments\(")
# Workers that wait for storage need no core of their own.
_MAX_WORKERS = 16
_WORKERS_FOR_A_CORE = 4
# The iterators that run with our settings.
_iterators: weakref.WeakSet[Any] = weakref.WeakSet()


def identity_of(loader: Any) -> str:
    """It is the same in every run, also with other data."""
    dataset = loader.dataset
    names: list[str] = []
    while dataset is not None and len(names) < 4:
        names.append(type(dataset).__name__)
        dataset = vars(dataset).get("dataset") if hasattr(dataset, "__dict__") else None
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    sampler = getattr(batches, "sampler", loader.sampler)
    return f"{' of '.join(names)} with {type(sampler).__name__}"


def describe(torch: Any, loader: Any) -> dict[str, Any]:
    settings = {name: getattr(loader, name) for name in ("num_workers", "prefetch_factor", "pin_memory")}
    settings.update(persistent_workers=loader.persistent_workers, identity=identity_of(loader))
    return {**settings, "is_stream": isinstance(loader.dataset, torch.utils.data.IterableDataset)}


def _proposal(seen: Seen, saving: float, **settings: Any) -> Proposal:
    source = f"DataLoader(..., {', '.join(f'{name}={value}' for name, value in settings.items())})"
    return Proposal(saving, {"identity": seen.loader["identity"], "settings": settings}, source)


def _propose_workers(seen: Seen) -> Proposal | str:
    if not seen.loader or seen.loading < _MIN_SHARE:
        return _NO_WAITING
    if seen.loader["is_stream"]:
        return "each worker of an IterableDataset would give all of it"
    workers = seen.loader["num_workers"]
    needed = math.ceil(1.5 * (workers or seen.loading) / max(1 - seen.loading, 0.01))
    wanted = min(max(needed, 2), _WORKERS_FOR_A_CORE * seen.cores, _MAX_WORKERS)
    return _proposal(seen, seen.loading, num_workers=wanted) if wanted > workers else "the loader has enough"


def _propose_prefetching(seen: Seen) -> Proposal | str:
    if not seen.loader.get("num_workers") or seen.loading < _MIN_SHARE:
        return _NO_WAITING_FOR_WORKERS
    return _proposal(seen, 0.2 * seen.loading, prefetch_factor=2 * seen.loader["prefetch_factor"])


def _propose_persistence(seen: Seen) -> Proposal | str:
    if not seen.loader.get("num_workers") or seen.loading < _MIN_SHARE:
        return _NO_WAITING_FOR_WORKERS
    # Only a trial that sees a second epoch can show that its batches stay the same.
    if seen.loader["persistent_workers"] or seen.loader["epochs"] < 2:
        return "no new workers start during a trial"
    return _proposal(seen, 0.9 * seen.loading, persistent_workers=True)


def _propose_pinning(seen: Seen) -> Proposal | str:
    if seen.device == "cpu" or not seen.loader or seen.loader["pin_memory"]:
        return "no loader gives unpinned batches to a GPU"
    return _proposal(seen, 0.5 * seen.shares["exposed_copy"], pin_memory=True)


def _install(torch: Any, value: dict[str, Any]) -> None:
    settings = value["settings"]

    @patch(torch.utils.data.DataLoader, "__iter__")
    def iterate_with_settings(loader: Any, *, original: Any) -> Any:
        # A daemon, such as a process of a pool, may not start workers.
        if identity_of(loader) != value["identity"] or multiprocessing.current_process().daemon:
            return original(loader)
        if settings.get("persistent_workers") and not loader.persistent_workers:
            _prepare_next_epoch(torch, loader)
        wanted = {"prefetch_factor": loader.prefetch_factor or 2, **settings}
        own = {name: getattr(loader, name) for name in wanted}
        # The iterator copies the settings, so the script gets its own back. The loader refuses `setattr` for some.
        vars(loader).update(wanted)
        try:
            iterator = original(loader)
        finally:
            vars(loader).update(own)
        if getattr(iterator, "_workers", None):
            _iterators.add(iterator)
        return iterator

    os.register_at_fork(after_in_child=lambda: _leave_workers_to_the_parent(torch))


def _leave_workers_to_the_parent(torch: Any) -> None:
    """Otherwise a fork would stop them when it ends."""
    for iterator in _iterators:
        iterator._shutdown = True
        if iterator._worker_pids_set:
            # torch lists them by the iterator's address, and refuses a new iterator that gets the same.
            torch._C._remove_worker_pids(id(iterator))
            iterator._worker_pids_set = False
        multiprocessing.process._children.difference_update(iterator._workers)  # type: ignore[attr-defined]


def _install_persistence(torch: Any, value: dict[str, Any]) -> None:
    @patch(torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "_next_data")
    def note_the_end(iterator: Any, *, original: Any) -> Any:
        try:
            return original(iterator)
        except StopIteration:
            iterator.accel_runner_has_ended = True
            raise

    # Running workers cannot be copied or pickled.
    torch.utils.data.DataLoader.__getstate__ = lambda self: {**vars(self), "_iterator": None}
    _install(torch, value)


def _prepare_next_epoch(torch: Any, loader: Any) -> None:
    if loader._iterator is None:
        return
    has_ended = vars(loader._iterator).pop("accel_runner_has_ended", False)
    # The loader and this call hold one reference each. A third is a loop that still reads, and must not start again.
    is_in_use = not has_ended and sys.getrefcount(loader._iterator) > 2
    if is_in_use or loader._iterator._shutdown:
        loader._iterator = None
    else:
        # New workers would draw their seed, and the order of the data is drawn next.
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


WORKERS = Change("workers", _propose_workers, _install, _PLACES)
PREFETCH = Change("prefetch", _propose_prefetching, _install, _PLACES)
PERSISTENT_WORKERS = Change("persistent_workers", _propose_persistence, _install_persistence, _PLACES)
PIN_MEMORY = Change("pin_memory", _propose_pinning, _install, _PLACES)
