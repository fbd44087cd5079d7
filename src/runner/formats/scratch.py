"""Temporary files and folders that do not outlive a killed run for long.

Each is locked by its maker. One that can be locked has lost its maker, and the next run in that folder removes it.
"""

import functools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from .locks import try_lock

_NAME = re.compile(r"\.accel-runner-[0-9a-f]{12}\.tmp")


def is_scratch(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def scratch_file(folder: Path) -> AbstractContextManager[Path]:
    """An empty file, which the caller may rename."""
    return _scratch(folder, lambda path: path.touch(exist_ok=False))


def scratch_folder(parent: Path | None = None) -> AbstractContextManager[Path]:
    """A private folder, by default in the system's temp folder."""
    return _scratch(parent or Path(tempfile.gettempdir()), lambda path: path.mkdir(0o700))


@contextmanager
def _scratch(folder: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    _start_using(folder)
    while True:
        path = folder / f".accel-runner-{os.urandom(6).hex()}.tmp"
        create(path)
        # Another run may take it for a leftover before it is locked.
        with suppress(FileNotFoundError):
            descriptor = _open(path)
            if try_lock(descriptor) is not False and path.exists():
                break
            os.close(descriptor)
    try:
        yield path
    finally:
        _remove(path)
        os.close(descriptor)


def remove_leftovers(folder: Path) -> None:
    # Other users' leftovers are theirs to remove, and a folder may allow writing without listing.
    with suppress(PermissionError, FileNotFoundError):
        for name in filter(is_scratch, os.listdir(folder)):  # noqa: PTH208 - a cache has too many files for Paths
            with suppress(OSError):
                descriptor = _open(folder / name)
                try:
                    if try_lock(descriptor):
                        _remove(folder / name)
                finally:
                    os.close(descriptor)


# Each is told of every folder that gets scratch files, so that another process can clear it if this one is stopped.
folder_listeners: list[Callable[[Path], None]] = []


@functools.cache
def _start_using(folder: Path) -> None:
    remove_leftovers(folder)
    for listener in folder_listeners:
        listener(folder)


def _open(path: Path) -> int:
    return os.open(path, os.O_NOFOLLOW | (os.O_RDONLY if path.is_dir() else os.O_RDWR))


def _remove(path: Path) -> None:
    if path.is_dir():
        # A program that was left running may still write into it.
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
