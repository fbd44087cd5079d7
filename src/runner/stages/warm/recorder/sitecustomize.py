"""Loaded by every Python process of a recorded program: notes the inputs of each outermost module call.

It needs only the standard library, and leaves torch alone until the program imports it. Each call is written at once,
since a server's workers are often killed.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

_FOLDER = os.environ.get("ACCEL_RUNNER_RECORD")
_thread = threading.local()


def _note(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    # A file for each thread of each process needs no lock, and a fork starts its own.
    if getattr(_thread, "pid", None) != os.getpid():
        _thread.pid, _thread.known = os.getpid(), {}
        _thread.file = Path(str(_FOLDER), os.urandom(8).hex()).open("ab", buffering=0)  # noqa: SIM115
    tensor = sys.modules["torch"].Tensor
    given = [*((None, value) for value in args), *kwargs.items()]
    inputs = tuple(
        (name, tuple(value.shape)) for name, value in given if isinstance(value, tensor) and not value.is_nested
    )
    call = (type(getattr(module, "_orig_mod", module)).__name__, inputs)
    if call not in _thread.known:
        _thread.known[call] = b"%d\n" % len(_thread.known)
        _thread.file.write(json.dumps(call, default=int).encode() + b"\n")
    _thread.file.write(_thread.known[call])


def _watch_calls(torch: Any) -> None:
    call = torch.nn.Module.__call__

    def watched(module: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(_thread, "inside", False):
            return call(module, *args, **kwargs)
        # Losses and image transforms are modules too, but hold no weights.
        if next(module.parameters(), None) is None:
            return call(module, *args, **kwargs)
        _note(module, args, kwargs)
        _thread.inside = True
        try:
            return call(module, *args, **kwargs)
        finally:
            _thread.inside = False

    torch.nn.Module.__call__ = watched


class _AfterTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or getattr(_thread, "finding", False):
            return None
        _thread.finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            _thread.finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_watch(module: Any) -> None:
                execute(module)
                _watch_calls(module)

            spec.loader.exec_module = execute_and_watch
        return spec


def _run_the_one_that_this_hides() -> None:
    here = Path(__file__).parent
    spec = importlib.machinery.PathFinder.find_spec(
        "sitecustomize", [entry for entry in sys.path if Path(entry) != here]
    )
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if _FOLDER:
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_one_that_this_hides()
