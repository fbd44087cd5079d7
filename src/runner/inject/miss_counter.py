"""Counts the calls of the problems that could not be adapted, and adds them to the cache's miss log."""

import atexit
import os
from collections import Counter
from pathlib import Path

from ..backends.rocm.misses import KEPT_PROBLEMS, append_misses, read_misses
from .messages import describe, warn_once

# Servers are often killed, so counts are written as they come. A frequent problem is written in batches, and a kill
# loses at most this share of its calls.
_UNWRITTEN_SHARE = 1 / 8
# A server may meet new sizes for ever.
_MAX_PROBLEMS = 50_000


class MissCounter:
    def __init__(self, log: Path | None) -> None:
        self._log = log
        self._calls: Counter[str] | None = None
        self._unwritten: dict[str, int] = {}
        atexit.register(self._write_all)
        # The parent writes its own counts.
        os.register_at_fork(after_in_child=self._unwritten.clear)

    def calls(self, key: str) -> int:
        """In this process and in earlier ones."""
        return self._all_calls()[key]

    def add(self, key: str) -> None:
        calls = self._all_calls()
        if len(calls) >= _MAX_PROBLEMS:
            self._write_all()
            calls = self._calls = Counter(dict(calls.copy().most_common(KEPT_PROBLEMS)))
        calls[key] += 1
        unwritten = self._unwritten.pop(key, 0) + 1
        if unwritten >= _UNWRITTEN_SHARE * calls[key]:
            self._write({key: unwritten})
        else:
            self._unwritten[key] = self._unwritten.get(key, 0) + unwritten

    def _all_calls(self) -> Counter[str]:
        if self._calls is None:
            try:
                self._calls = read_misses(self._log) if self._log else Counter()
            except OSError as error:
                self._calls = Counter()
                self._stop_logging(error)
        return self._calls

    def _write_all(self) -> None:
        if self._unwritten:
            self._write(dict(self._unwritten))
            self._unwritten.clear()

    def _write(self, calls: dict[str, int]) -> None:
        if log := self._log:
            try:
                append_misses(log, calls)
            except OSError as error:
                self._stop_logging(error)

    def _stop_logging(self, error: OSError) -> None:
        warn_once("miss log", f"misses are not logged in {self._log} ({describe(error)})")
        self._log = None
