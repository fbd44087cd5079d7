"""The one kind of lock: `flock`, which the kernel releases when its holder dies.

The miss log of `exec` uses this inside users' programs, so it imports only the standard library.
"""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF)


def try_lock(descriptor: int) -> bool | None:
    """True if the lock is taken, False if another process holds it, and None if this file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS_HERE:
            raise
        return None
    return True


@contextmanager
def only_writer(path: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Waits for the lock on a lock file, or on a folder itself, which leaves no file behind."""
    folder = path if path.is_dir() else path.parent
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    locked = None
    try:
        locked = try_lock(descriptor)
        if locked is None:
            say(f"{folder} cannot be locked, so let one run at a time write to it")
        elif not locked:
            say(f"another run is writing to {folder}; waiting for it")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        if locked is not None:
            # Closing would not be enough: a process that was forked meanwhile keeps a copy of the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
