"""Under `exec`: sends the calls of modules to a cache's packages, and counts them for `--report`."""

import json
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..packages.forwards import Forward, Wrappers
from ..runtime.threads import INTERRUPTED, forks
from .compiler_hooks import records
from .environment import ExecSettings
from .messages import warn_about_fault, warn_once

if TYPE_CHECKING:
    from ..runtime.binding import Server

TOO_EARLY = "too few calls so far to pay for loading the package"


def use_packages(settings: ExecSettings) -> None:
    classes = _packaged_classes(settings.packages_folder)
    if settings.timed_classes:
        # `warm.compare` must try the packages, also in a short run.
        classes = dict.fromkeys([*classes, *settings.timed_classes], 0)
    if classes:
        handler = _Handler(settings, classes)
        Wrappers(handler.handle).wrap_new_modules(lambda kind: kind.__name__ in classes, handler.stop)


def _packaged_classes(folder: str | None) -> dict[str, int]:
    """With the calls that each makes eagerly first. Every process does this, so no package is opened until then."""
    classes: dict[str, int] = {}
    for path in Path(folder).glob("[!.]*/manifest.json") if folder else ():
        try:
            manifest = json.loads(path.read_bytes())
            # Format 1 names no engine. Its packages are only for `runner.load`.
            if manifest.get("engine"):
                calls = int(manifest.get("calls_before_loading", 0))
                classes[manifest["class_name"]] = min(calls, classes.get(manifest["class_name"], calls))
        except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
            warn_about_fault(f"{path.parent} is not used", error)
    return classes


class _Handler:
    def __init__(self, settings: ExecSettings, classes: dict[str, int]) -> None:
        self._settings = settings
        self._classes = classes
        self._server: Server | None = None
        self._log = records.count_log()
        self._thread = threading.local()
        self._timed_modules: set[int] = set()

    def handle(self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A class that only inherits a wrapped `forward` comes here too.
        if type(module).__name__ not in self._classes:
            return forward(module, *args, **kwargs)
        if not self._settings.timed_classes or getattr(self._thread, "is_inside", False):
            return self._call(module, forward, args, kwargs)
        # For `warm.compare`: the time from the end of one outermost call to the end of the next.
        self._thread.is_inside = True
        try:
            return self._call(module, forward, args, kwargs)
        finally:
            self._thread.is_inside = False
            now = time.perf_counter_ns()
            if id(module) in self._timed_modules and self._log:
                self._log.add(("steady", "calls"))
                self._log.add(("steady", "ns"), now - self._last_end)
            self._timed_modules.add(id(module))
            self._last_end: int = now

    def stop(self) -> None:
        if self._server:
            self._server.forget_modules()

    def _call(self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._classes.get(type(module).__name__, 0) > 0:
            self._classes[type(module).__name__] -= 1
            self._count(module, TOO_EARLY)
            return forward(module, *args, **kwargs)
        if forks.was_interrupted:
            self._count(module, INTERRUPTED)
            warn_once("fork", "another thread was in a package when this process was forked, so it runs eagerly")
            return forward(module, *args, **kwargs)
        with forks:
            if self._server is None:
                try:
                    self._server = self._start_server()
                except Exception as error:  # noqa: BLE001 - a fault of ours must not break the program
                    warn_about_fault("no package is used", error)
                    self._classes.clear()
            if self._server:
                outcome = self._server.call(module, forward, args, kwargs)
                if outcome.was_speculated and self._log:
                    self._log.add(("speculated", type(module).__name__))
                return outcome.output
        return forward(module, *args, **kwargs)

    def _start_server(self) -> "Server":
        from ..packages.manifest import read_all
        from ..runtime.binding import Server

        folder = self._settings.packages_folder
        found, unreadable = read_all(Path(folder).parent) if folder else ([], [])
        for cause in unreadable:
            warn_once("unreadable package", f"a package is not used: {cause}")
        return Server(found, self._settings.allowed, lambda text: warn_once(text, text), self._count)

    def _count(self, module: nn.Module, reason: str | None) -> None:
        if self._log:
            self._log.add(("calls", type(module).__name__, reason))
