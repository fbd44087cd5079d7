"""The miss log: convolution problems that `exec` could not adapt, with their calls. `shape_grid.file` reads it."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ...formats.locks import only_writer

MISSES_FILE = "exec-misses.txt"
FORMAT = 1
MAX_BYTES = 2**20
# What is left of a full log: the most frequent problems.
KEPT_PROBLEMS = 4000
_HEADER = f"# accel-runner miss log, format {FORMAT}\n"
_LINE = re.compile(r"^(\d[\w-]+) calls=(\d{1,18})\n", re.MULTILINE)


def read_misses(path: Path) -> Counter[str]:
    """One problem can have many lines, and their calls add up."""
    calls: Counter[str] = Counter()
    if path.is_file():
        for key, times in _LINE.findall(path.read_text(encoding="utf-8", errors="replace")):
            calls[key] += int(times)
    return calls


def misses_text(calls: Mapping[str, int]) -> str:
    return _HEADER + _lines(calls)


def append_misses(path: Path, calls: Mapping[str, int]) -> None:
    """Any number of threads and processes may call this at once."""
    # A program must not hear about every short wait for the log.
    with only_writer(path.with_name(f".{path.name}.lock"), say=lambda _: None):
        with path.open("ab") as log:
            log.write((_lines(calls) if log.tell() else misses_text(calls)).encode())
            size = log.tell()
        if size > MAX_BYTES:
            _compact(path)


def _compact(path: Path) -> None:
    scratch = path.with_name(f".{path.name}.tmp")
    scratch.write_text(misses_text(dict(read_misses(path).most_common(KEPT_PROBLEMS))), encoding="utf-8")
    scratch.chmod(path.stat().st_mode)
    scratch.replace(path)


def _lines(calls: Mapping[str, int]) -> str:
    return "".join(f"{key} calls={times}\n" for key, times in calls.items())
