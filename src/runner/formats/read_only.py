"""A private, writable copy of a read-only cache folder."""

import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

# Copied time stamps would slow MIOpen down, and SQLite makes its shared-memory file again.
_NOT_COPIED = shutil.ignore_patterns("*.txt.time", "*-shm", "*.lock", "*.tmp", "precompiled_headers")


def is_read_only(folder: Path) -> bool:
    if not folder.exists():
        return not os.access(next(parent for parent in folder.parents if parent.exists()), os.W_OK)
    # Two levels are enough to find the databases, and a compiler's cache can have very many files below them.
    entries = [folder, *folder.glob("[!.]*"), *folder.glob("[!.]*/[!.]*")]
    return not all(os.access(entry, os.W_OK) for entry in entries if entry.exists())


def writable_copy(folder: Path) -> Path:
    """The copy is made once and used again until the folder changes. An absent folder gives an empty copy."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    state = [str(folder), *((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files)]
    copy = _private_folder() / hashlib.sha256(repr(state).encode()).hexdigest()[:16]
    if copy.is_dir():
        return copy
    with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
        unfinished = Path(scratch, "copy")
        copy_cache(folder, unfinished)
        try:
            unfinished.rename(copy)
        except OSError:
            # Another process has made the same copy meanwhile.
            if not copy.is_dir():
                raise
    return copy


def copy_cache(folder: Path, target: Path) -> None:
    """The copy is writable."""
    target.mkdir(parents=True)
    if folder.is_dir():
        shutil.copytree(folder, target, ignore=_NOT_COPIED, dirs_exist_ok=True)
    for path in (target, *target.rglob("*")):
        path.chmod(path.stat().st_mode | stat.S_IWUSR)


def _private_folder() -> Path:
    """Kernels are code, so no other user may be able to put files here."""
    folder = Path(tempfile.gettempdir(), f"accel-runner-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"{folder} belongs to another user, or others can write to it")
    return folder
