"""A private, writable copy of a read-only cache folder."""

import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from .files import scratch_folder, try_lock

# Copied time stamps would slow MIOpen down, and SQLite makes its shared-memory file again.
_NOT_COPIED = shutil.ignore_patterns("*.txt.time", "*-shm", "*.lock", "*.tmp", "precompiled_headers")
_PRIVATE_NAME = f"accel-runner-{os.getuid()}"
# In a copy: the path of the folder that it was made from.
_SOURCE = ".accel-runner-copy-of"
_KEPT_FOR_DAYS = 7
DAY_S = 86_400


def is_read_only(folder: Path) -> bool:
    if not folder.exists():
        return not os.access(next(parent for parent in folder.parents if parent.exists()), os.W_OK)
    # Two levels are enough to find the databases, and a compiler's cache can have very many files below them.
    entries = [folder, *folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")]
    return not all(os.access(entry, os.W_OK) for entry in entries if entry.exists())


def writable_copy(folder: Path) -> Path:
    """The copy is made once and used again until the folder changes. An absent folder gives an empty copy.

    It is kept for as long as this process, or the program that replaces it, runs.
    """
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    state = [str(folder), *((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files)]
    copy = _private_folder() / hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    while not _hold(copy, passes_on=True):
        with scratch_folder(copy.parent) as scratch:
            unfinished = scratch / "copy"
            copy_cache(folder, unfinished)
            if folder.exists():
                (unfinished / _SOURCE).write_bytes(os.fsencode(folder))
            try:
                unfinished.rename(copy)
            except OSError:
                # Another process has made the same copy meanwhile.
                if not copy.is_dir():
                    raise
    remove_unused_copies(_KEPT_FOR_DAYS, outdated=folder)
    return copy


def keep_copy_of(path: Path) -> None:
    """If the path lies in a copy, that is kept until this process ends."""
    for folder in (path, *path.parents):
        if folder.parent.name == _PRIVATE_NAME:
            _hold(folder, passes_on=False)


def _hold(copy: Path, *, passes_on: bool) -> bool:
    """Each user of a copy has a shared lock on it. False if there is no such copy."""
    try:
        descriptor = os.open(copy, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return False
    os.set_inheritable(descriptor, passes_on)
    # Where the file system has no locks, no copy is removed.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    # It may have been removed while we waited.
    with suppress(FileNotFoundError):
        if os.path.samestat(os.fstat(descriptor), copy.stat()):
            os.utime(descriptor)
            return True
    os.close(descriptor)
    return False


def remove_unused_copies(days: float, *, outdated: Path | None = None, dry_run: bool = False) -> int:
    """Those that were not used for so long, those of `outdated`, and those of a folder that is gone. Says how many."""
    removed = 0
    if not Path(tempfile.gettempdir(), _PRIVATE_NAME).exists():
        return removed
    for copy in _private_folder().glob("[0-9a-f]" * 16):
        # Another process may be removing it too.
        with suppress(FileNotFoundError), ExitStack() as held:
            descriptor = os.open(copy, os.O_RDONLY | os.O_DIRECTORY)
            held.callback(os.close, descriptor)
            if _is_obsolete(copy, days, outdated) and try_lock(descriptor):
                if not dry_run:
                    # It is moved first, so that a kill leaves no half copy under its name.
                    copy.rename(held.enter_context(scratch_folder(copy.parent)) / "copy")
                removed += 1
    return removed


def _is_obsolete(copy: Path, days: float, outdated: Path | None) -> bool:
    unused_since = time.time() - days * DAY_S
    if not (copy / _SOURCE).exists():
        # An earlier release's copy has the modification time of its folder.
        return copy.stat().st_ctime < unused_since
    source = Path(os.fsdecode((copy / _SOURCE).read_bytes()))
    return source == outdated or not os.access(source, os.F_OK) or copy.stat().st_mtime < unused_since


def copy_cache(folder: Path, target: Path) -> None:
    """The copy is writable."""
    target.mkdir(parents=True)
    if folder.is_dir():
        shutil.copytree(folder, target, ignore=_NOT_COPIED, dirs_exist_ok=True)
    for path in (target, *target.rglob("*")):
        path.chmod(path.stat().st_mode | stat.S_IWUSR)


def _private_folder() -> Path:
    """Kernels are code, so no other user may be able to put files here."""
    folder = Path(tempfile.gettempdir(), _PRIVATE_NAME)
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"{folder} belongs to another user, or others can write to it")
    return folder
