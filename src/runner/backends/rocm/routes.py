"""What warm leaves for `exec` beside a find-db: that file's name, and the best route for unwarmed problems."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from .find_db import read_keys
from .names import MiopenTarget

FORMAT = 1
ROUTE_SUFFIX = ".exec.json"
SHIPPED_KEYS_SUFFIX = ".shipped.warmed.txt"

Route = Literal["adapted", "library_off", "fast_find", "as_is"]


@dataclass(frozen=True)
class RouteFile:
    # The name that a probe convolution showed, if it stored anything.
    find_db: str | None = None
    route: Route = "adapted"

    def text(self) -> str:
        return json.dumps({"format": FORMAT, "find_db": self.find_db, "route": self.route}, indent=2) + "\n"


def route_path(folder: Path, target: MiopenTarget) -> Path:
    return folder / f"{target.file_stem()}{ROUTE_SUFFIX}"


def shipped_keys_path(folder: Path, target: MiopenTarget) -> Path:
    """Warmed problems that came with MIOpen. It does not copy those into the user's find-db."""
    return folder / f"{target.file_stem()}{SHIPPED_KEYS_SUFFIX}"


def read_route(folder: Path, target: MiopenTarget) -> RouteFile:
    path = route_path(folder, target)
    if not path.is_file():
        return RouteFile()
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise ValueError(f"format {stored['format']} needs a newer accel-runner")
        if stored["route"] not in get_args(Route):
            raise ValueError(f"there is no route {stored['route']!r}")
        return RouteFile(stored["find_db"], stored["route"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def warmed_keys(folder: Path, target: MiopenTarget, find_db_name: str | None) -> set[str]:
    """The problems that need neither a search nor compiling on this target."""
    find_db = folder / find_db_name if find_db_name else target.newest_find_db(folder)
    paths = [find_db, shipped_keys_path(folder, target)]
    return {key for path in paths if path and path.is_file() for key in read_keys(path)}
