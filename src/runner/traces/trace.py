"""One trace as arrays, whatever format it was read from: a few dozen bytes for each event that takes time."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.errors import Refused
from runner.traces.intervals import Ints


class NotATrace(Refused):
    """A folder may hold other files beside its traces."""


@dataclass
class Source:
    """The file that a trace came from. This is kept after the trace's arrays are freed."""

    path: Path
    # Damaged events that could be repaired, and those that could not.
    repaired: int = 0
    lost: int = 0
    cut_off: bool = False
    # `rank` and `world_size`, if the file states them.
    distributed: dict[str, int] = field(default_factory=dict)
    # The first accelerator's name, and CUDA's major compute capability.
    device_name: str | None = None
    capability: int | None = None
    # Where the figures rest on a repair or leave something out.
    notes: list[str] = field(default_factory=list)


class Inputs(NamedTuple):
    """An operator's arguments. Each list has an entry for each of them, which is empty if nothing is known."""

    shapes: list[Any]
    types: list[str]
    values: list[str]


class Message(NamedTuple):
    """What a collective's kernel says of itself."""

    collective: str
    elements: int | None
    dtype: str
    group_size: int | None
    group: str


@dataclass
class Trace:
    source: Source
    # Nanoseconds.
    start: Ints
    end: Ints
    # Indices into `labels` and `threads`.
    label: Ints
    thread: Ints
    # What a launch and its kernel share, or -1.
    link: Ints
    # Category and name; process and thread.
    labels: list[tuple[str, str]]
    threads: list[tuple[Any, Any]]
    processes: dict[Any, str]
    # Rows of time, bytes allocated, and the device's type (0 for the host).
    memory: Ints
    # For each row of `memory`: the address, the bytes taken or given back, and the thread.
    allocations: Ints | None = None
    # An index into `details`, or -1.
    detail: Ints | None = None
    details: list[Inputs | Message] = field(default_factory=list)
    # What a forward operator and its backward function share, or -1.
    sequence: Ints | None = None
    # For each thread, the rank that its events state. Merged files have that.
    thread_ranks: dict[int, int] = field(default_factory=dict)

    def select(self, events: Ints, records: Ints | slice = slice(None)) -> "Trace":
        """Some of its events, and some rows of its memory."""
        return dataclasses.replace(
            self,
            start=self.start[events],
            end=self.end[events],
            label=self.label[events],
            thread=self.thread[events],
            link=self.link[events],
            detail=None if self.detail is None else self.detail[events],
            sequence=None if self.sequence is None else self.sequence[events],
            memory=self.memory[records],
            allocations=None if self.allocations is None else self.allocations[records],
        )

    def memory_records(self) -> Ints:
        """Indices into `memory`, by time: the accelerator's rows if there are any, else the host's."""
        on_accelerator = np.flatnonzero(self.memory[:, 2] != 0)
        records = on_accelerator if len(on_accelerator) else np.arange(len(self.memory))
        return records[np.argsort(self.memory[records, 0], kind="stable")]

    def by_start(self, events: Ints) -> Ints:
        return events[np.argsort(self.start[events], kind="stable")]

    def name_of(self, event: int) -> str:
        return self.labels[int(self.label[event])][1]

    def named(self, pattern: re.Pattern[str], events: Ints) -> Ints:
        """Those of the events in whose name the pattern is found."""
        matches = np.zeros(len(self.labels), bool)
        used = np.flatnonzero(np.bincount(self.label[events]))
        matches[used] = [bool(pattern.search(self.labels[label][1])) for label in used]
        return np.asarray(events[matches[self.label[events]]])


@dataclass(frozen=True)
class TraceReader:
    # The endings of this format's file names.
    suffixes: tuple[str, ...]
    read: Callable[[Path], Trace]
    # Writes a repaired, gzipped copy of a damaged file. A format whose reader repairs nothing has none.
    write_repaired: Callable[[Path, Path], None] | None = None
    # For a format that shares its endings with others: whether a file is its own, going by the content.
    recognises: Callable[[Path], bool] | None = None
