"""What a program's processes count for their job: module calls, and the hits and misses of compile caches.

Each process has a log in the job's folder. An entry is a name, as a line of JSON, and then eight bytes for its count.
The log is mapped into memory, so counting needs no system call, and a process that is killed loses nothing.
"""

import functools
import json
import mmap
import os
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

Name = tuple[Any, ...]
# The unused end of a log is all zeros, so an entry that is half written does not match.
_ENTRY = re.compile(rb"([^\0\n]+)\n(.{8})", re.DOTALL)


class CountLog:
    def __init__(self, folder: Path, on_fault: Callable[[OSError], None]) -> None:
        self._folder = folder
        self._on_fault = on_fault
        # None is ever closed: the program may have closed its descriptor, and opened a file under the same number.
        self._maps: list[mmap.mmap] = []
        self._start_process()
        os.register_at_fork(after_in_child=self._start_process)

    def _start_process(self) -> None:
        self.path = self._folder / f"{time.time_ns()}-{os.urandom(4).hex()}-{os.getpid()}.log"
        self.counts: dict[Name, Any] = {}
        self._used_bytes = 0
        self._lock = threading.RLock()

    def add(self, name: Name, amount: int = 1) -> None:
        with self._lock:
            if name not in self.counts:
                self.counts[name] = self._new_entry(name)
            self.counts[name][0] += amount

    def _new_entry(self, name: Name) -> Any:
        line = json.dumps(name, default=int).encode() + b"\n"
        # Spaces in front put the count at a multiple of eight.
        entry = b" " * (-len(line) % 8) + line + bytes(8)
        end = self._used_bytes + len(entry)
        try:
            with self.path.open("r+b" if self._used_bytes else "w+b") as file:
                if not self._used_bytes or end > len(self._maps[-1]):
                    file.truncate(2 * end + mmap.PAGESIZE)
                    self._maps.append(mmap.mmap(file.fileno(), 0))
                # Not through the map, where a full disk would kill the program.
                file.seek(self._used_bytes)
                file.write(entry)
        except OSError as error:
            # A detached server may outlive the job and its folder.
            if self._folder.exists():
                self._on_fault(error)
            return [0]
        self._used_bytes = end
        return memoryview(self._maps[-1])[end - 8 : end].cast("Q")


def read_counts(folder: Path) -> Counter[Name]:
    """The sums over all processes, which may still be running. The names of the oldest process come first."""
    totals: Counter[Name] = Counter()
    for path in sorted(folder.glob("*.log")):
        content = path.read_bytes()
        position = 0
        while entry := _ENTRY.match(content, position):
            totals[_name_in(entry[1])] += int.from_bytes(entry[2], sys.byteorder)
            position = entry.end()
    # Without the names that are written, but not yet counted.
    return +totals


def pid_of(log: Path) -> int:
    return int(log.stem.rpartition("-")[2])


@functools.cache
def _name_in(line: bytes) -> Any:
    return _as_tuples(json.loads(line))


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
