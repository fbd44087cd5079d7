"""What a cache folder holds, as entries that can each be removed without harm to the others."""

import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..formats.scratch import is_scratch
from .cache_folder import IN_USE, PACKAGE_MANIFEST, PACKAGES
from .extension_builds import BUILD_LOCK
from .kernel_cache import files_in
from .registry import caches_in

_IN_BUILD_FOLDER = re.compile(r"build\.ninja|main\.cpp|cuda\.cu|\w+\.so|.+\.o|\.ninja_\w+|lock")


@dataclass(frozen=True)
class Entry:
    cache: str
    files: list[Path]
    size_bytes: int
    # Seconds since 1970.
    last_use: float
    # False for files that may not be the library's, and for databases that hold all of a library's results.
    is_removable: bool


def read_entries(root: Path) -> list[Entry]:
    entries = []
    # Such a file system does not note when a file is read. Then each file counts as used whenever the cache is.
    is_blind = os.statvfs(root).f_flag & os.ST_NOATIME and (root / IN_USE).exists()
    used_at_least = (root / IN_USE).stat().st_mtime if is_blind else 0.0
    patterns = {PACKAGES: None, **{name: cache.entry_pattern for name, cache in caches_in(root).items()}}
    for name, pattern in patterns.items():
        groups: dict[str | None, list[Path]] = defaultdict(list)
        for file in files_in(root / name):
            path = root / name / file
            # A linked folder may be the library's own, which programs use without our lock.
            is_linked = (root / name).is_symlink() or path.is_symlink()
            groups[None if is_linked else _entry_of(name, pattern, file, path)].append(path)
        for key, files in groups.items():
            statuses = _statuses(files)
            # Our own look at a manifest is no use of its package.
            read = [status.st_atime for path, status in statuses.items() if path.name != PACKAGE_MANIFEST]
            last_use = max([used_at_least, *read, *(status.st_mtime for status in statuses.values())])
            size_bytes = sum(status.st_size for status in statuses.values())
            entries.append(Entry(name, files, size_bytes, last_use, key is not None))
    return entries


def _entry_of(cache: str, pattern: str | None, file: str, path: Path) -> str | None:
    if any(map(is_scratch, file.split("/"))):
        return file
    if cache == PACKAGES:
        return str(path.parent) if path.name in _files_of_package(path.parent) else None
    if _IN_BUILD_FOLDER.fullmatch(path.name) and path.with_name(BUILD_LOCK).exists():
        return str(path.parent)
    match = re.match(pattern, file) if pattern else None
    return match[0] if match else None


def _files_of_package(folder: Path) -> list[str]:
    try:
        return [PACKAGE_MANIFEST, *json.loads((folder / PACKAGE_MANIFEST).read_bytes())["checksums"]]
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _statuses(files: list[Path]) -> dict[Path, os.stat_result]:
    statuses = {}
    for path in files:
        # A running program makes and removes temporary files.
        with suppress(FileNotFoundError):
            statuses[path] = path.lstat()
    return statuses


def remove(entry: Entry, root: Path) -> None:
    # The file that makes an entry count goes first, so an interrupted removal leaves nothing that looks whole.
    for path in sorted(entry.files, key=lambda path: path.suffix != ".json"):
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in path.relative_to(root / entry.cache).parents[:-1]:
                (root / entry.cache / folder).rmdir()
