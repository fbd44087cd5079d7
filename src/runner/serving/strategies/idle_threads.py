"""torch's OpenMP threads spin for milliseconds after an operator, on the cores that an engine's own threads need."""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path

import torch

_SOFT_PAUSE = 1
# Linux's PF_FORKNOEXEC, and the place of a process's flags among the fields that follow its name.
_FORKED_WITHOUT_EXEC, _FLAGS_FIELD = 0x40, 6
# Ending a thread and starting it again takes about 0.1 ms.
_MAX_THREADS = 16


def end_idle_threads() -> None:
    """OpenMP starts them again when it needs them. On two cores this saves an eighth of a decoding step."""
    if pause := _pause_for(os.getpid(), torch.get_num_threads()):
        pause(_SOFT_PAUSE)


@functools.cache
def _pause_for(process: int, threads: int) -> Callable[[int], int] | None:
    has_cores_for_both = 2 * threads <= len(os.sched_getaffinity(process))
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_FLAGS_FIELD])
    # A fork would wait for ever for its parent's threads.
    if has_cores_for_both or not 1 < threads <= _MAX_THREADS or flags & _FORKED_WITHOUT_EXEC:
        return None
    return getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
