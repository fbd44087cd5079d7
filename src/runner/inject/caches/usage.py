"""What a command has found in its caches, and what it had to compile. This runs outside the command."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...backends.kernel_cache import KernelCache, ProgramSetup

# Their hooks log each hit.
HOOKED = ("inductor", "triton", "cpp_extension", "numba")
_MISSES_NAMED = 200
_NEW_FILE = "it was not in the cache: the warm run did not need it, or the hardware or a library's version differs"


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
    """Make it before the command starts. Its hooks write to `log`."""

    def __init__(self, caches: dict[str, KernelCache], setup: ProgramSetup, log: Path) -> None:
        self._caches, self._folders, self.log = caches, setup.folders, log
        self._before = {name: caches[name].list_compiled(folder) for name, folder in self._folders.items()}
        self._absent = [folder for folder in self._folders.values() if not folder.exists()]

    def finish(self) -> dict[str, Usage]:
        # Importing a library is enough to make its folder.
        for folder in self._absent:
            with suppress(OSError):
                folder.rmdir()
        # The last line may be half written.
        lines = self.log.read_bytes().split(b"\n")[:-1] if self.log.exists() else []
        logged = Counter(tuple(json.loads(line)) for line in lines)
        return {name: self._usage(name, logged) for name in self._caches}

    def _usage(self, name: str, logged: Counter[tuple[str, str | None, str]]) -> Usage:
        folder, cache = self._folders.get(name), self._caches[name]
        events = [(thing, cause, count) for (of, thing, cause), count in logged.items() if of == name]
        missed = [Miss(thing, cause, count) for thing, cause, count in events if thing]
        # MIOpen's hook sees only forward convolutions. The other hooks see all that their library does.
        is_seen_by_hook = bool(events) and name in HOOKED
        if folder and not is_seen_by_hook:
            new = cache.list_compiled(folder) - self._before[name] - {miss.name for miss in missed}
            missed += [Miss(thing, _NEW_FILE, 1) for thing in sorted(new)]
        hits = sum(count for thing, _, count in events if not thing) if is_seen_by_hook else None
        return Usage(str(folder) if folder else None, hits, sum(miss.count for miss in missed), missed[:_MISSES_NAMED])
