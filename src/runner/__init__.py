"""accel-runner's Python calls. They are imported on first use, so that the command line starts without torch."""

from typing import Any

from runner.errors import CacheMismatch
from runner.inject.intercept import after_import
from runner.inject.start import watch_addresses

__all__ = ["CacheMismatch", "load", "warm_up"]

# `load` must know of the raw addresses that the program has taken before it.
after_import("torch", watch_addresses)


def __getattr__(name: str) -> Any:
    if name == "load":
        from runner.runtime.api import load

        return load
    if name == "warm_up":
        from runner.runtime.api import warm_up

        return warm_up
    raise AttributeError(f"module 'runner' has no attribute {name!r}")
