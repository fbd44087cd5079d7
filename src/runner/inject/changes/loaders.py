"""The settings of the training's `DataLoader`. Other loaders stay as they are, since no trial has compared them."""

import functools
import math
from typing import Any

from .change import Change, Proposal, Seen

_MIN_SHARE = 0.05
# Workers that wait for storage need no core of their own.
_MAX_WORKERS, _WORKERS_FOR_A_CORE = 16, 4
_PLAIN_VALUES = (bool, int, float, str, type(None))


def identity_of(loader: Any) -> str:
    """It is the same in every run, also with other data."""
    dataset, names = loader.dataset, list[str]()
    while dataset is not None and len(names) < 4:
        names.append(type(dataset).__name__)
        dataset = vars(dataset).get("dataset") if hasattr(dataset, "__dict__") else None
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    sampler = getattr(batches, "sampler", loader.sampler)
    return f"{' of '.join(names)} with {type(sampler).__name__}"


def describe(loader: Any) -> dict[str, Any]:
    from torch.utils.data import IterableDataset

    settings = {name: getattr(loader, name) for name in ("num_workers", "prefetch_factor", "pin_memory")}
    settings.update(persistent_workers=loader.persistent_workers, identity=identity_of(loader))
    return {**settings, "is_stream": isinstance(loader.dataset, IterableDataset)}


def _proposal(seen: Seen, saving: float, **settings: Any) -> Proposal:
    source = f"DataLoader(..., {', '.join(f'{name}={value}' for name, value in settings.items())})"
    return Proposal(saving, {"identity": seen.loader["identity"], "settings": settings}, source)


def _propose_workers(seen: Seen) -> Proposal | None:
    # Each worker of a stream would give all of it.
    if not seen.loader or seen.loader["is_stream"] or seen.loading < _MIN_SHARE:
        return None
    workers = seen.loader["num_workers"]
    needed = math.ceil(1.5 * (workers or seen.loading) / max(1 - seen.loading, 0.01))
    wanted = min(max(needed, 2), _WORKERS_FOR_A_CORE * seen.cores, _MAX_WORKERS)
    return _proposal(seen, seen.loading, num_workers=wanted) if wanted > workers else None


def _propose_prefetching(seen: Seen) -> Proposal | None:
    if not seen.loader.get("num_workers") or seen.loading < _MIN_SHARE:
        return None
    return _proposal(seen, 0.2 * seen.loading, prefetch_factor=2 * seen.loader["prefetch_factor"])


def _propose_persistence(seen: Seen) -> Proposal | None:
    # Only a trial that sees a second epoch can show that its batches stay the same.
    if not seen.loader.get("num_workers") or seen.loader["persistent_workers"] or seen.loader["epochs"] < 2:
        return None
    return _proposal(seen, 0.9 * seen.loading, persistent_workers=True) if seen.loading >= _MIN_SHARE else None


def _propose_pinning(seen: Seen) -> Proposal | None:
    if seen.device == "cpu" or not seen.loader or seen.loader["pin_memory"]:
        return None
    return _proposal(seen, 0.5 * seen.shares["exposed_copy"], pin_memory=True)


def _install(value: dict[str, Any]) -> None:
    from torch.utils.data import DataLoader

    iterate = DataLoader.__iter__

    @functools.wraps(iterate)
    def iterate_with_settings(loader: Any) -> Any:
        if identity_of(loader) == value["identity"]:
            # The loader refuses a change to some of these once it is made.
            vars(loader).update(value["settings"])
            loader.prefetch_factor = loader.prefetch_factor or (2 if loader.num_workers else None)
            if value["settings"].get("persistent_workers"):
                _as_with_new_workers(loader)
        return iterate(loader)

    DataLoader.__iter__ = iterate_with_settings  # type: ignore[method-assign]


def _as_with_new_workers(loader: Any) -> None:
    import torch

    state = _state_of(loader.dataset, depth=3)
    if vars(loader).get("accel_runner_state") != state:
        # The script has changed its data set, of which the workers have an old copy.
        loader._iterator = None
    loader.accel_runner_state = state
    if loader._iterator is not None:
        # New workers would draw their seed, and the order of the data is drawn next.
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


def _state_of(value: Any, depth: int) -> Any:
    if isinstance(value, _PLAIN_VALUES):
        return value
    if not depth or not hasattr(value, "__dict__"):
        return id(value), len(value) if isinstance(value, list | dict) else None
    return id(value), {name: _state_of(inner, depth - 1) for name, inner in vars(value).items()}


WORKERS = Change("workers", _propose_workers, _install)
PREFETCH = Change("prefetch", _propose_prefetching, _install)
PERSISTENT_WORKERS = Change("persistent_workers", _propose_persistence, _install)
PIN_MEMORY = Change("pin_memory", _propose_pinning, _install)
