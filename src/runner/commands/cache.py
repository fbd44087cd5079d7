"""`cache list` and `cache clean`."""

import argparse
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from runner.backends import cache_folder
from runner.backends.cache_entries import Entry, read_entries, remove
from runner.config.reading.arguments import Parser
from runner.display import terminal
from runner.display.blocks import Table
from runner.display.numbers import count, size
from runner.display.shell_lines import short_path
from runner.errors import EXIT_OK, Failed, Refused
from runner.formats.files import absolute
from runner.formats.locks import try_lock
from runner.formats.read_only import remove_unused_copies
from runner.formats.scratch import is_scratch

NAME = "cache"
_STALE_AFTER_DAYS = 30.0
_DAY_S = 86_400


def run_command(words: list[str]) -> int:
    parser = Parser(prog="python -m runner cache")
    commands = parser.add_subparsers(required=True, metavar="list | clean")
    for name, action in (("list", _list), ("clean", _clean)):
        command = commands.add_parser(name, description=action.__doc__, help=action.__doc__)
        command.set_defaults(action=action)
        command.add_argument("--cache-dir", metavar="DIR", help="a warm.cache_dir; by default, warm's default folder")
    command.add_argument("--older-than", metavar="DAYS", type=_days, default=_STALE_AFTER_DAYS, help="30 if not given")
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
    if entries := read_entries(root):
        terminal.draw([_table(entries)])
    terminal.line(f"{short_path(root)} holds {size(_total(entries))} of caches.")


def _clean(root: Path, arguments: argparse.Namespace) -> None:
    """Remove what was not used for a while, and then the least recently used beyond a size."""
    verb = "Would remove" if arguments.dry_run else "Removed"
    if copies := remove_unused_copies(arguments.older_than, dry_run=arguments.dry_run):
        terminal.line(f"{verb} the temporary copy of {count(copies, 'read-only folder')}.")
    # A folder that holds no cache gets no lock file.
    with _alone_in(root) if read_entries(root) else ExitStack():
        entries = read_entries(root)
        left_bytes, removed = _total(entries), []
        stale_before = time.time() - arguments.older_than * _DAY_S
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


@contextmanager
def _alone_in(root: Path) -> Iterator[None]:
    with ExitStack() as held:
        for name in (cache_folder.IN_USE, cache_folder.LOCK):
            descriptor = os.open(root / name, os.O_RDWR | os.O_CREAT, 0o666)
            held.callback(os.close, descriptor)
            is_locked = try_lock(descriptor)
            if is_locked is None:
                raise Failed(f"{root} cannot be locked, so it may be in use; nothing was removed")
            if not is_locked:
                raise Failed(f"{root} is in use by a program or a job; nothing was removed")
        yield


def _total(entries: list[Entry]) -> int:
    return sum(entry.size_bytes for entry in entries)


def _table(entries: list[Entry]) -> Table:
    rows = []
    for name in sorted({entry.cache for entry in entries}):
        of_cache = [entry for entry in entries if entry.cache == name]
        last_use = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(entry.last_use for entry in of_cache)))
        rows.append([name, f"{sum(len(entry.files) for entry in of_cache):,}", size(_total(of_cache)), last_use])
    return Table(["cache", "files", "size", "last use"], rows)
