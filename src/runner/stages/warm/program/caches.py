"""The compile caches of a program that is warmed: where they are during its run, and what it has added to them."""

import os
from contextlib import suppress
from pathlib import Path

from runner.backends.cache_folder import default_cache_dir
from runner.backends.compile_caches import INDUCTOR_VARIABLE, TRITON, describe_users_caches
from runner.backends.kernel_cache import ProgramSetup, files_in
from runner.backends.registry import caches_in
from runner.display.numbers import count
from runner.errors import Failed
from runner.formats.files import ensure_writable
from runner.formats.read_only import copy_cache
from runner.inject.compiler_hooks.records import HOOKED, CacheWatch
from runner.inject.environment import ExecSettings
from runner.inject.variables import EXEC_VARIABLE
from runner.process.counts import read_counts
from runner.stages.warm.result import CacheResult
from runner.stages.warm.settings import WarmSettings

_MISSES_SHOWN = 3


class ProgramCaches:
    def __init__(self, settings: WarmSettings, chosen: Path | None, scratch: Path) -> None:
        self._root = chosen or default_cache_dir()
        self._is_chosen = bool(chosen)
        self._is_check = settings.check
        self._setup = ProgramSetup("check" if settings.check else "warm")
        # A check runs on a copy, since what is missing gets compiled.
        root = scratch / "cache" if settings.check else self._root
        for name in caches_in(self._root) if settings.check else ():
            if (self._root / name).is_dir():
                copy_cache(self._root / name, root / name)
        describe_users_caches(root, settings.caches)
        caches = caches_in(root)
        self._made = []
        for name, cache in caches.items():
            # A driver does not make its folder.
            if cache.is_drivers and not (root / name).exists():
                ensure_writable(root / name, "the cache; warm.cache_dir chooses another")
                self._made.append(root / name)
            cache.prepare_program(root if chosen or (settings.check and not cache.has_find_db) else None, self._setup)
        self._watch = CacheWatch(caches, self._setup)
        self._logs = scratch / "misses"
        self._logs.mkdir()
        self._files_before = {name: _files(folder) for name, folder in self._setup.folders.items()}

    def variables(self) -> dict[str, str]:
        # MIOpen is to search for each problem as it is.
        fields = {"route": "as_is", "logs_misses": False, "report_folder": str(self._logs)}
        return {**self._setup.variables, **ExecSettings.of(self._setup, self._root, **fields).variables()}

    def build_variables(self) -> dict[str, str | None]:
        return {name: os.environ.get(name) for name in (INDUCTOR_VARIABLE, str(TRITON.variable), EXEC_VARIABLE)}

    def finish(self, notes: list[str]) -> dict[str, CacheResult]:
        """Those that the program may have used. A check fails if any had a miss."""
        setup = self._setup
        results = {}
        for made in self._made:
            with suppress(OSError):
                made.rmdir()
        for name, usage in self._watch.finish(read_counts(self._logs)).items():
            folder = setup.folders.get(name)
            files = _files(folder) if folder else set()
            new = files - self._files_before.get(name, set())
            # Without a hook, a hit leaves no sign.
            may_be_hit = files and self._is_chosen and name not in setup.users_variables and name not in HOOKED
            if folder and (new or usage.hits or usage.misses or may_be_hit):
                size_bytes = sum(_size(folder / file) for file in new)
                results[name] = CacheResult(len(new), size_bytes, usage.hits, usage.misses, usage.missed, str(folder))
            if name in setup.users_variables:
                variable = setup.users_variables[name]
                advice = " To ship it, give that folder to bundle_cache too." if name in results else ""
                notes.append(f"{variable} is set, so the {name} cache stays in {os.environ[variable]}.{advice}")
        notes += [f"{warning}." for warning in setup.warnings if " defeats the " in warning and "MIOPEN" not in warning]
        failures = []
        for name, result in results.items():
            shown = ", ".join(f"{miss.name} ({miss.cause})" for miss in result.missed[:_MISSES_SHOWN])
            if result.misses and self._is_check:
                failures.append(f"the {name} cache had {count(result.misses, 'miss')}: {shown}")
            if name in HOOKED and result.misses and not result.files:
                notes.append(f"The {name} cache has kept nothing of what was compiled: {shown}.")
        if failures:
            raise Failed("; ".join(failures))
        return results


def _files(folder: Path) -> set[str]:
    """Without locks and our own notes."""
    return {name for name in files_in(folder) if not name.endswith("lock") and not name.startswith((".comp", ".accel"))}


def _size(path: Path) -> int:
    """A server that still runs may have removed it."""
    with suppress(FileNotFoundError):
        return path.lstat().st_size
    return 0
