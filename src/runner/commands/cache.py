"""`cache list` and `cache clean`. They see a cache as entries that can each be removed without harm to the others."""

import argparse
import json
import os
import re
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from ..backends import cache_folder
from ..backends.cache_folder import IN_USE, PACKAGE_MANIFEST, PACKAGES
from ..backends.extension_builds import BUILD_LOCK
from ..backends.kernel_cache import files_in
from ..backends.registry import caches_in
from ..config.reading.overrides import Parser
from ..display import terminal
from ..display.blocks import Table, short_path
from ..display.numbers import count, size
from ..errors import EXIT_OK, Failed, Refused
from ..formats.files import absolute, is_scratch, try_lock
from ..formats.read_only import DAY_S, remove_unused_copies

_IN_BUILD_FOLDER = re.compile(r"build\.ninja|main\.cpp|cuda\.cu|\w+\.so|.+\.o|\.ninja_\w+|lock")
NAME = "cache"


@dataclass(frozen=True)
class Entry:
    cache: str
    files: list[Path]
    size_bytes: int
    # Seconds since 1970.
    last_use: float
    # False for files that may not be the library's, and for databases that hold all of a library's results.
    is_removable: bool


def _read_entries(root: Path) -> list[Entry]:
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
            statuses = {}
            for path in files:
                # A running program makes and removes temporary files.
                with suppress(FileNotFoundError):
                    statuses[path] = path.lstat()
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


def remove(entry: Entry, root: Path) -> None:
    # The file that makes an entry count goes first, so an interrupted removal leaves nothing that looks whole.
    for path in sorted(entry.files, key=lambda path: path.suffix != ".json"):
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in path.relative_to(root / entry.cache).parents[:-1]:
                (root / entry.cache / folder).rmdir()


def run_command(words: list[str]) -> int:
    parser = Parser(prog="python -m runner cache")
    commands = parser.add_subparsers(required=True, metavar="list | clean")
    for name, action in (("list", _list), ("clean", _clean)):
        command = commands.add_parser(name, description=action.__doc__, help=action.__doc__)
        command.set_defaults(action=action)
        command.add_argument("--cache-dir", metavar="DIR", help="a warm.cache_dir; by default, warm's default folder")
    command.add_argument("--older-than", metavar="DAYS", type=_days, default=30.0, help="30 if not given")
    command.add_argument("--max-size", metavar="SIZE", type=_bytes, help="such as 500MB or 10GiB")
    command.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    arguments = parser.parse_args(words)
    if arguments.cache_dir == "":
        raise Refused("--cache-dir is empty")
    root = absolute(arguments.cache_dir) if arguments.cache_dir else cache_folder.default_cache_dir()
    if root.is_dir():
        arguments.action(root, arguments)
    elif arguments.cache_dir:
        raise Refused(f"--cache-dir: {root} is not a folder")
    else:
        terminal.line(f"There is no cache in {root}.")
    return EXIT_OK


def _days(text: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?d?", text):
        raise argparse.ArgumentTypeError(f"'{text}' is no number of days")
    return float(text.removesuffix("d"))


def _bytes(text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"'{text}' is no size; write it as 500MB or 10GiB")
    return float(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def _list(root: Path, _: argparse.Namespace) -> None:
    """Show what each cache holds, its size and its last use."""
    if entries := _read_entries(root):
        terminal.draw([_table(entries)])
    terminal.line(f"{short_path(root)} holds {size(_total(entries))} of caches.")


def _clean(root: Path, arguments: argparse.Namespace) -> None:
    """Remove what was not used for a while, and then the least recently used beyond a size."""
    verb = "Would remove" if arguments.dry_run else "Removed"
    if copies := remove_unused_copies(arguments.older_than, dry_run=arguments.dry_run):
        terminal.line(f"{verb} the temporary copy of {count(copies, 'read-only folder')}.")
    with ExitStack() as held:
        # A folder that holds no cache gets no lock file.
        if _read_entries(root):
            _take_locks(root, held)
        entries = _read_entries(root)
        left_bytes, removed = _total(entries), []
        stale_before = time.time() - arguments.older_than * DAY_S
        for entry in sorted(entries, key=lambda entry: entry.last_use):
            is_unfinished = any(map(is_scratch, entry.files[0].relative_to(root).parts))
            is_too_large = arguments.max_size is not None and left_bytes > arguments.max_size
            if entry.is_removable and (entry.last_use < stale_before or is_unfinished or is_too_large):
                removed.append(entry)
                left_bytes -= entry.size_bytes
                if not arguments.dry_run:
                    remove(entry, root)
    if removed:
        terminal.draw([_table(removed)])
    files = count(sum(len(entry.files) for entry in removed), "file")
    terminal.line(f"{verb} {files} ({size(_total(removed))}), which leaves {size(left_bytes)}.")
    if arguments.max_size is not None and left_bytes > arguments.max_size:
        terminal.warn("that is above --max-size, but the rest is a database, or is not known to be a library's file")


def _take_locks(root: Path, held: ExitStack) -> None:
    for name in (IN_USE, cache_folder.LOCK):
        descriptor = os.open(root / name, os.O_RDWR | os.O_CREAT, 0o666)
        held.callback(os.close, descriptor)
        is_locked = try_lock(descriptor)
        if is_locked is None:
            raise Failed(f"{root} cannot be locked, so it may be in use; nothing was removed")
        if not is_locked:
            raise Failed(f"{root} is in use by a program or a job; nothing was removed")


def _total(entries: list[Entry]) -> int:
    return sum(entry.size_bytes for entry in entries)


def _table(entries: list[Entry]) -> Table:
    rows = []
    for name in sorted({entry.cache for entry in entries}):
        of_cache = [entry for entry in entries if entry.cache == name]
        last_use = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(entry.last_use for entry in of_cache)))
        rows.append([name, f"{sum(len(entry.files) for entry in of_cache):,}", size(_total(of_cache)), last_use])
    return Table(["cache", "files", "size", "last use"], rows)
