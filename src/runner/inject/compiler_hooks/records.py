"""Logs a cache's hits and misses for the report, and finds the likely cause of a miss.

Each thing that is compiled leaves a note of what its key was made of. A later miss is compared with these notes.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ...backends.cache_folder import mark_in_use
from ...backends.extension_builds import digest
from ...backends.kernel_cache import KernelCache, ProgramSetup
from ...formats.files import read_versioned_json, write_json
from ...formats.read_only import keep_copy_of
from ..messages import warn_about_fault

_NOTES = ".compiled"
_FORMAT = 1
_NOT_IN_CACHE = "the cache has no record of it: the warm run did not reach it, or the cache was emptied"
_SAME_FACTS = "its last build did not end well, its files were removed, or a setting of the library differs"
_DIFFERENCES_SHOWN = 3
# Of `ExecSettings`, and under "log" this process's `CountLog`.
_settings: dict[str, Any] = {}

# A name, and what the library's key for it is made of. A value that begins with # is a digest.
Description = tuple[str, Mapping[str, str]]
# Their hooks log each hit.
HOOKED = ("inductor", "triton", "cpp_extension", "numba")
_MISSES_NAMED = 200
_NEW_FILE = "it was not in the cache: the warm run did not need it, or the hardware or a library's version differs"
_BUILT_AGAIN = "it was built again: the cache has moved, or a source or a flag has changed"


def start(settings_json: str) -> None:
    if not _settings:
        _settings.update(json.loads(settings_json))
        if _settings["report_folder"]:
            from ...process.counts import CountLog

            on_fault = partial(warn_about_fault, "calls or misses are missing from the report")
            _settings["log"] = CountLog(Path(_settings["report_folder"]), on_fault)
        for folder in _settings["cache_folders"].values():
            keep_copy_of(Path(folder))
    _mark_in_use()


def _mark_in_use() -> None:
    """A detached server has not inherited the lock of `exec`."""
    if _settings.get("cache_root"):
        mark_in_use(Path(_settings["cache_root"]))


def stop() -> None:
    _settings.update(cache_folders={}, log=None)


def count_log() -> Any:
    """This process's `CountLog`, if there is a report to make."""
    return _settings.get("log")


def folder_of(cache: str) -> Path | None:
    """None if the library keeps its own."""
    folder = _settings.get("cache_folders", {}).get(cache)
    return Path(folder) if folder else None


def is_users_choice(cache: str) -> bool:
    return cache in _settings.get("users_caches", ())


def hit(cache: str, found_in: str | None = None) -> None:
    """A hit in a folder that the program has chosen itself would be a miss on another machine."""
    if not _settings.get("log"):
        return
    folders = _settings["cache_folders"].values()
    if found_in and not any(Path(found_in).absolute().is_relative_to(folder) for folder in folders):
        log(cache, "a kernel outside the cache", "the program sets the library's folder itself")
    else:
        log(cache, None, None)


@contextmanager
def not_fatal(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - a fault of ours or a damaged cache must not break the program
        warn_about_fault(consequence, error)


def miss(cache: str, describe: Callable[[], Description], cause: str | None = None, otherwise: str = "") -> None:
    """`cause` is given where it is known. `otherwise` is the cause if a note has the same facts."""
    folder = folder_of(cache)
    name = "unknown"
    if not folder:
        return
    with not_fatal(f"a miss in the {cache} cache is not explained"):
        name, facts = describe()
        notes = folder / _NOTES / digest(name)
        cause = cause or _likely_cause(notes, facts) or otherwise or _SAME_FACTS
        notes.mkdir(parents=True, exist_ok=True)
        write_json(notes / f"{digest(facts)[:16]}.json", {"format": _FORMAT, "name": name, "facts": facts})
        _mark_in_use()
    log(cache, name, cause or "unknown")


def _likely_cause(notes: Path, facts: Mapping[str, str]) -> str:
    earlier = [read_versioned_json(path, _FORMAT)["facts"] for path in sorted(notes.glob("*.json"))]
    if not earlier:
        return _NOT_IN_CACHE
    nearest = min((_differences(before, facts) for before in earlier), key=len)
    return "; ".join(nearest[:_DIFFERENCES_SHOWN])


def _differences(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    found = []
    for fact in {**now, **before}:
        old, new = before.get(fact, "#"), now.get(fact, "#")
        if fact not in before:
            found.append(f"{fact} is new to the cache")
        elif old != new and "#" in (old[:1], new[:1]):
            found.append(f"{fact} has changed")
        elif old != new:
            found.append(f"{fact} was {old} and is {new}")
    return found


def log(cache: str, name: str | None, cause: str | None) -> None:
    """Without a name, it is a hit."""
    if _settings.get("log"):
        _settings["log"].add(("cache", cache, name, cause))


@dataclass
class Miss:
    name: str
    cause: str
    count: int


@dataclass
class Usage:
    folder: str | None = None
    # None for a library whose hits cannot be seen.
    hits: int | None = None
    misses: int = 0
    missed: list[Miss] = field(default_factory=list)


class CacheWatch:
    """What a command has found in its caches, and what it had to compile. Make it before the command starts."""

    def __init__(self, caches: dict[str, KernelCache], setup: ProgramSetup, made: Iterable[Path] = ()) -> None:
        """`made` are folders that were made for the command. They too are removed if they stay empty."""
        self._caches = caches
        self._folders = setup.folders
        self._before = {name: _compiled(caches[name], folder) for name, folder in self._folders.items()}
        self._absent = [*made, *(folder for folder in self._folders.values() if not folder.exists())]

    def finish(self, counts: Counter[tuple[Any, ...]]) -> dict[str, Usage]:
        # Importing a library is enough to make its folder.
        for folder in self._absent:
            with suppress(OSError):
                folder.rmdir()
        return {name: self._usage(name, cache, counts) for name, cache in self._caches.items()}

    def _usage(self, name: str, cache: KernelCache, counts: Counter[tuple[Any, ...]]) -> Usage:
        folder = self._folders.get(name)
        events = [(key[2], key[3], count) for key, count in counts.items() if key[:2] == ("cache", name)]
        missed = [Miss(thing, cause, count) for thing, cause, count in events if thing]
        # MIOpen's hook sees only forward convolutions. The other hooks see all that their library does.
        is_seen_by_hook = bool(events) and name in HOOKED
        if folder and not is_seen_by_hook:
            before = self._before[name]
            new = dict(_compiled(cache, folder).items() - before.items()).keys() - {miss.name for miss in missed}
            missed += [Miss(thing, _BUILT_AGAIN if thing in before else _NEW_FILE, 1) for thing in sorted(new)]
        hits = sum(count for thing, _, count in events if not thing) if is_seen_by_hook else None
        return Usage(str(folder) if folder else None, hits, sum(miss.count for miss in missed), missed[:_MISSES_NAMED])


def _compiled(cache: KernelCache, folder: Path) -> dict[str, int]:
    """With the time of each thing that is a file, since a library may build it again under the same name."""
    times = dict.fromkeys(cache.list_compiled(folder), 0)
    for thing in times:
        with suppress(OSError):
            times[thing] = (folder / thing).stat().st_mtime_ns
    return times
