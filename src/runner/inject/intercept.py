"""Getting between a program and its libraries: acting right after an import, and wrapping a library's function."""

from __future__ import annotations

import sys

# Every process loads this file at its start, and importing `typing` would slow that down.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def patch(owner: Any, name: str, *, is_static: bool = False) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts a wrapper in the place of `owner.name`. The wrapper's keyword `original` is what was there.

    No function of ours stands between the two. Its frame would show in profiles, and all wrappers would share its code
    object, by which Dynamo caches and skips frames.
    """
    import functools

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        wrapper.__kwdefaults__ = {"original": original}
        functools.update_wrapper(wrapper, original)
        setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)

    return install


def after_import(name: str, callback: Callable[[], None]) -> None:
    """It does not import the module itself."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    """An import finder that lets the other finders find the module, and wraps the loader that they return."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._finding = False
        self._done = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._finding or self._done:
            return None
        import importlib.util

        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: Any) -> None:
                execute(module)
                # One loader can serve many modules, for example all those in a zip file.
                if module.__name__ == self._name and not self._done:
                    self._done = True
                    self._callback()

            spec.loader.exec_module = execute_and_call_back
        return spec
