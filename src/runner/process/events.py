"""What a stage tells the parent process while it works: JSON lines on a pipe. Without a parent it does nothing."""

import json
import os
import time
from pathlib import Path
from typing import Any, TextIO

_SECONDS_BETWEEN_UPDATES = 0.1
_pipe: TextIO | None = None
# All that `record` has got, for a process that has no pipe to the parent.
recorded: dict[str, Any] = {}


def connect(descriptor: int) -> None:
    global _pipe
    os.set_inheritable(descriptor, False)
    _pipe = os.fdopen(descriptor, "w", encoding="utf-8", buffering=1)


def send(kind: str, **fields: Any) -> None:
    if _pipe is not None:
        _pipe.write(json.dumps({"kind": kind, **fields}) + "\n")


def say(text: str) -> None:
    send("say", text=text)


def record(**provenance: Any) -> None:
    """Add what only the child can see, such as the device, to the run's provenance."""
    send("provenance", fields=provenance)
    recorded.update(provenance)


def produced(*paths: Path) -> None:
    """Name outputs outside the run's directory. `resume` does the work again if one of them is gone."""
    send("produced", paths=[str(path) for path in paths])


class Task:
    """A progress bar over `total` items, whose time left follows from the pace so far unless the stage knows better."""

    def __init__(self, label: str, total: int, expected_s: float | None = None) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._started = time.monotonic()
        self._update(expected_s)

    def advance(self, left_s: float | None = None) -> None:
        self._done += 1
        now = time.monotonic()
        if left_s is None:
            left_s = (now - self._started) / self._done * (self._total - self._done)
        if self._done == self._total or now - self._updated >= _SECONDS_BETWEEN_UPDATES:
            self._update(left_s)

    def _update(self, left_s: float | None) -> None:
        self._updated = time.monotonic()
        send("progress", label=self._label, done=self._done, total=self._total, left_s=left_s)
