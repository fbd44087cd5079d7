"""Threads that get in the way: those that a fork leaves in its parent, and torch's idle ones."""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

INTERRUPTED = "a fork while another thread was in a package"
_SOFT_PAUSE = 1
# Linux's PF_FORKNOEXEC, and the place of a process's flags among the fields that follow its name.
_FORKED_WITHOUT_EXEC = 0x40
_FLAGS_FIELD = 6
# Ending a thread and starting it again takes about 0.1 ms.
_MAX_THREADS = 16


class Forks:
    """A `with` block marks a thread that may hold a lock: one of ours, of an engine, or of an import."""

    def __init__(self) -> None:
        # Such a lock is never released in the fork, so this process must use no package.
        self.was_interrupted = False
        self._threads_inside: list[int] = []
        # For each engine with threads of its own, the process that started them.
        self._started_in: dict[str, int] = {}
        self._code_with_threads: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_served = False
        os.register_at_fork(before=self._before_fork, after_in_child=self._in_fork)

    def __enter__(self) -> None:
        self._has_served = True
        self._threads_inside.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._threads_inside.remove(threading.get_ident())

    def add_code_with_threads(self, engine: str, code: Any) -> None:
        self._started_in.setdefault(engine, os.getpid())
        self._code_with_threads.add(code)

    def has_lost_threads(self, engine: str) -> bool:
        return self._started_in.get(engine, os.getpid()) != os.getpid()

    def _before_fork(self) -> None:
        """Our checks may have started OpenMP's threads in a program that is too small to start them itself."""
        if self._has_served and (pause := _openmp_pause(os.getpid())):
            pause(_SOFT_PAUSE)

    def _in_fork(self) -> None:
        if set(self._threads_inside) - {threading.get_ident()}:
            self.was_interrupted = True
        # A destructor would wait for ever for the parent's threads.
        for code in self._code_with_threads:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))


forks = Forks()


def end_idle_threads() -> None:
    """torch's OpenMP threads spin for milliseconds after an operator, on the cores that an engine's threads need.

    OpenMP starts them again when it needs them. On two cores this saves an eighth of a decoding step.
    """
    if _competes_for_cores(os.getpid(), torch.get_num_threads()) and (pause := _openmp_pause(os.getpid())):
        pause(_SOFT_PAUSE)


@functools.cache
def _competes_for_cores(process: int, threads: int) -> bool:
    return 1 < threads <= _MAX_THREADS and 2 * threads > len(os.sched_getaffinity(process))


@functools.cache
def _openmp_pause(process: int) -> Callable[[int], int] | None:
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_FLAGS_FIELD])
    # A fork would wait for ever for its parent's threads.
    if flags & _FORKED_WITHOUT_EXEC:
        return None
    return getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
