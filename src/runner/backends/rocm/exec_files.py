"""Our two files beside a find-db.

The route file is what warm leaves for `exec`: the find-db's name, and the best route for unwarmed problems. The miss
log has the problems that `exec` could not adapt, with their calls. `shape_grid.file` reads it.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from ...formats.files import only_writer, write_json, write_text
from .find_db import MiopenTarget, read_keys

_ROUTE_FORMAT = 1
ROUTE_SUFFIX = ".exec.json"
SHIPPED_KEYS_SUFFIX = ".shipped.warmed.txt"

Route = Literal["adapted", "library_off", "fast_find", "as_is"]
MISSES_FILE = "exec-misses.txt"
MAX_BYTES = 2**20
# What is left of a full log: the most frequent problems.
KEPT_PROBLEMS = 4000
_HEADER = "# accel-runner miss log, format 1\n"
_LINE = re.compile(r"^(\d[\w-]+) calls=(\d{1,18})\n", re.MULTILINE)


def write_route(folder: Path, target: MiopenTarget, route: Route) -> None:
    stored = {"format": _ROUTE_FORMAT, "find_db": target.find_db_name, "route": route}
    write_json(folder / f"{target.file_stem()}{ROUTE_SUFFIX}", stored)


def shipped_keys_path(folder: Path, target: MiopenTarget) -> Path:
    """Warmed problems that came with MIOpen. It does not copy those into the user's find-db."""
    return folder / f"{target.file_stem()}{SHIPPED_KEYS_SUFFIX}"


def read_route(folder: Path, target: MiopenTarget) -> tuple[Route, MiopenTarget]:
    """Also the target with the find-db's name that was stored."""
    path = folder / f"{target.file_stem()}{ROUTE_SUFFIX}"
    if not path.is_file():
        return "adapted", target
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > _ROUTE_FORMAT:
            raise ValueError(f"format {stored['format']} needs a newer accel-runner")
        if stored["route"] not in get_args(Route):
            raise ValueError(f"there is no route {stored['route']!r}")
        return stored["route"], replace(target, find_db_name=stored["find_db"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def warmed_keys(folder: Path, target: MiopenTarget) -> set[str]:
    """The problems that need neither a search nor compiling on this target."""
    paths = [target.newest_find_db(folder), shipped_keys_path(folder, target)]
    return {key for path in paths if path and path.is_file() for key in read_keys(path)}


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
            write_text(path, misses_text(dict(read_misses(path).most_common(KEPT_PROBLEMS))))


def _lines(calls: Mapping[str, int]) -> str:
    return "".join(f"{key} calls={times}\n" for key, times in calls.items())
