"""A warm cache as a whole: where it is by default, what machine filled it, and who may write to it."""

import fcntl
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import Refused
from ..formats.files import absolute, hash_path, read_versioned_json, write_json

FORMAT = 1
STAMP = "accel-runner.json"
LOCK = ".accel-runner.lock"
# Each process that uses the cache holds a shared lock on this file.
IN_USE = ".in-use.lock"
BYTECODE = "bytecode"
PACKAGES = "packages"
PACKAGE_MANIFEST = "manifest.json"
_in_use: set[Path] = set()


def default_cache_dir() -> Path:
    return absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "accel-runner" / "warm"


def mark_in_use(root: Path, *, passes_on: bool = False) -> None:
    """Keeps `cache clean` away until this process ends. With `passes_on`, so does the program that replaces it."""
    if root in _in_use:
        return
    # A cache that is absent or read-only, or on a file system without locks, is used all the same.
    with suppress(OSError):
        descriptor = os.open(root / IN_USE, os.O_RDONLY | os.O_CREAT, 0o666)
        _in_use.add(root)
        os.set_inheritable(descriptor, passes_on)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.utime(descriptor)


def write_stamp(folder: Path, fingerprint: Mapping[str, str]) -> None:
    write_json(folder / STAMP, {"format": FORMAT, "fingerprint": dict(fingerprint)})


def read_stamp(folder: Path) -> dict[str, str] | None:
    if not (folder / STAMP).is_file():
        return None
    fingerprint = read_versioned_json(folder / STAMP, FORMAT).get("fingerprint")
    if not isinstance(fingerprint, dict):
        raise Refused(f"{folder / STAMP} holds no fingerprint")
    return {name: str(value) for name, value in fingerprint.items()}


def why_files_are_damaged(package: Path, checksums: Mapping[str, str | None]) -> str | None:
    for name, expected in checksums.items():
        try:
            if hash_path(package / name) != expected:
                return f"{package / name} is missing or damaged"
        except Refused as error:
            return str(error)
    return None
