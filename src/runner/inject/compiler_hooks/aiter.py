"""AITER finds a compiled module by its name alone, so each version of it gets a folder of its own."""

import fcntl
import os
import sys
from importlib import metadata
from pathlib import Path

from ...formats.files import try_lock
from . import records

_VARIABLE = "AITER_JIT_DIR"


def install() -> None:
    folder = records.folder_of("aiter")
    if not folder or records.is_users_choice("aiter"):
        return
    try:
        folder /= metadata.version(metadata.packages_distributions()["aiter"][0])
    except KeyError:
        # A checkout has no version, and keeps its modules beside its source.
        os.environ.pop(_VARIABLE, None)
        return
    os.environ[_VARIABLE] = str(folder)
    # A second cache, of the kernels that it makes from templates.
    os.environ.setdefault("AITER_ROOT_DIR", str(folder / "templates"))
    # With the variable set, AITER looks along `sys.path`, and would not find the modules that it ships.
    sys.path.extend(sys.modules["aiter.jit"].__path__)
    _remove_dead_locks(folder)


def _remove_dead_locks(folder: Path) -> None:
    """Its locks are files that a killed build leaves behind. They are dead if no other process uses the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / ".users.lock", os.O_RDWR | os.O_CREAT, 0o666)
    is_alone = try_lock(descriptor)
    if is_alone:
        for pattern in ("build/lock_*", "build/*/build/lock", "templates/build/*/lock", "templates/build/*/*.lock"):
            for lock in folder.glob(pattern):
                lock.unlink()
    if is_alone is not None:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
