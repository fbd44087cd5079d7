"""Starts a user's program for a job, waits for it, and ends it with all its descendants."""

import os
import subprocess
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .descendants import MARK_VARIABLE, any_marked, end_processes, new_mark

POLL_S = 0.2


class Program:
    """`options` are those of `subprocess.Popen`."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], *, ends_with_run: bool, **options: Any
    ) -> None:
        self._mark = new_mark()
        # Without the run's own mark, a server that the program detaches survives the end of the run.
        marks = f"{os.environ.get(MARK_VARIABLE, '')} {self._mark}" if ends_with_run else self._mark
        self.process = subprocess.Popen(command, env={**environment, MARK_VARIABLE: marks}, **options)

    def polls(self) -> Iterator[None]:
        """Yields regularly while the program's first process runs, and at once when it ends."""
        while self.process.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(POLL_S)
            yield

    def has_processes(self, spared: Callable[[], Collection[int]]) -> bool:
        return any_marked(self._mark, spared)

    def end(self, grace_s: float, spared: Callable[[], Collection[int]] = tuple) -> None:
        end_processes(self._mark, None, grace_s, spared=spared)
        self.process.wait()
