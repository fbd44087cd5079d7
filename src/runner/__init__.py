"""accel-runner's Python calls. They are imported on first use, so that the command line starts without torch."""

from importlib import import_module
from typing import Any

from runner.errors import CacheMismatch

__all__ = ["CacheMismatch", "load", "warm_up"]


def __getattr__(name: str) -> Any:
    if name == "load":
        return import_module("runner.serving.loading").load
    if name == "warm_up":
        return import_module("runner.serving.warm_up").warm_up
    raise AttributeError(f"module 'runner' has no attribute {name!r}")
