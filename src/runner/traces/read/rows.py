"""Making a trace from the rows of a profiler's tables. A SQLite file is read without changing it or its folder."""

import functools
import json
import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

from runner.formats.merging import is_sqlite
from runner.traces.read.chrome import as_inputs
from runner.traces.trace import STEP_NAME, Inputs, Ints, Message, NotATrace, Source, Trace, TraceReader

# Start and end in nanoseconds; category and name as in torch's traces; the process; the device, or None for the host;
# the thread or stream; the id that a launch and its kernel share within the process; and the event's details.
Row = tuple[int, int, str, str, int, int | None, int | str, int | None, Inputs | Message | None]

# Reading a database takes two to five times its size in memory.
MAX_DATABASE_GIB = 4
_ROWS_AT_ONCE = 50_000
# What torch's `emit_nvtx` adds to an operator's name.
_TORCH_SUFFIX = re.compile(r", (seq|op_id|sizes) = ")
_SIZES = re.compile(r", sizes = (\[[\[\]\d, ]*\])")
_OPERATOR = re.compile(r"[a-z_][a-z\d_]*::")
_STEP_RANGE = re.compile(r"((?:train(?:ing)?[ _]?)?(?:step|iter|iteration|batch))\W*_?(\d{0,18})\W*", re.IGNORECASE)


def named_range(start: int, end: int, text: str, process: int, thread: int) -> Row:
    name, *added = _TORCH_SUFFIX.split(text, maxsplit=1)
    is_operator = added[:1] == ["seq"] or _OPERATOR.match(name)
    sizes = _SIZES.search(text)
    inputs = _shapes(sizes[1]) if sizes else None
    return start, end, "cpu_op" if is_operator else "user_annotation", name, process, None, thread, None, inputs


@functools.lru_cache(maxsize=4096)
def _shapes(text: str) -> Inputs | None:
    try:
        return as_inputs(json.loads(text), None, None)
    except ValueError:
        # The user's own text can be anything.
        return None


def trace_of(rows: Iterator[Row], source: Source, how_to_record: str) -> Trace:
    """`how_to_record` is the profiler's option for recording kernels."""
    labels: dict[tuple[str, str], int] = defaultdict(count().__next__)
    threads: dict[tuple[int, int | None, Any], int] = defaultdict(count().__next__)
    # Details hold lists, so they are told apart by their text.
    details: dict[str, tuple[int, Inputs | Message]] = {}
    parts = []
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        numbers = [
            (
                start,
                end,
                labels[category, name],
                threads[process, device, thread],
                link % 2**32 + (process % 2**30 << 32) if type(link) is int else -1,
                -1 if detail is None else details.setdefault(repr(detail), (len(details), detail))[0],
            )
            for start, end, category, name, process, device, thread, link, detail in batch
            if type(start) is int and type(end) is int and -(2**62) < start <= end < 2**62
        ]
        source.lost += len(batch) - len(numbers)
        parts.append(np.array(numbers, np.int64).reshape(-1, 6))
    with_work = {process for process, device, _ in threads if device is not None}
    if not with_work:
        raise NotATrace(f"{source.path} has no kernel; record it with {how_to_record}")
    table = np.concatenate(parts)
    parts.clear()
    # Ranks are numbered in the order of the threads. A launcher or a loader's worker is no rank.
    kept = sorted((key for key in threads if key[0] in with_work), key=lambda key: key[0])
    renumbered = np.full(len(threads), -1, np.int32)
    renumbered[[threads[key] for key in kept]] = np.arange(len(kept))
    thread = renumbered[table[:, 3]]
    start, end, label, link, detail = (table[thread >= 0, column] for column in (0, 1, 2, 4, 5))
    trace = Trace(
        *(source, start, end, label.astype(np.int32), thread[thread >= 0], link),
        labels=list(labels),
        threads=_named(kept, source.path),
        processes={},
        memory=np.zeros((0, 3), np.int64),
        detail=detail.astype(np.int32),
        details=[detail for _, detail in details.values()],
    )
    _mark_steps(trace)
    _note_what_is_missing(trace)
    return trace


def _named(threads: list[tuple[int, int | None, Any]], path: Path) -> list[tuple[Any, Any]]:
    """As in torch's traces, a device is a process. Files from two containers may have the same process ids."""
    users = defaultdict(set)
    for process, device, _ in threads:
        users[device].add(process)
    named: list[tuple[Any, Any]] = []
    for process, device, thread in threads:
        if device is None:
            named.append((f"{process} in {path}", thread))
        else:
            named.append((device if len(users[device]) == 1 else f"{device} of process {process}", thread))
    return named


def _mark_steps(trace: Trace) -> None:
    """Ranges with names such as "step 7" or "iteration" become steps, unless torch's profiler has marked them."""
    if any(STEP_NAME.fullmatch(name) for _, name in trace.labels):
        return
    by_word, numbers = defaultdict(list), {}
    for label, (category, name) in enumerate(trace.labels):
        if category == "user_annotation" and (found := _STEP_RANGE.fullmatch(name)):
            by_word[found[1] + (" N" if found[2] else "")].append(label)
            numbers[label] = found[2]
    choices = {word: _steps_by_process(trace, labels) for word, labels in by_word.items()}
    lengths = {word: sum(_length(trace, marks) for marks in choice) for word, choice in choices.items() if choice}
    if not lengths:
        return
    word = max(lengths, key=lengths.__getitem__)
    for marks in choices[word]:
        for position, mark in enumerate(marks.tolist()):
            trace.labels.append(("user_annotation", f"ProfilerStep#{numbers[trace.label[mark]] or position}"))
            trace.label[mark] = len(trace.labels) - 1
    trace.source.notes.append(f"the ranges named '{word}' are taken as its steps")


def _steps_by_process(trace: Trace, labels: list[int]) -> list[Ints]:
    """Steps follow each other and fill most of their time. A range "step" around the optimizer alone does not."""
    ranges = trace.by_start(np.flatnonzero(np.isin(trace.label, labels)))
    found: dict[Any, Ints] = {}
    for thread in np.unique(trace.thread[ranges]):
        on_thread = ranges[trace.thread[ranges] == thread]
        follow = (trace.start[on_thread[1:]] >= trace.end[on_thread[:-1]]).all()
        fill = 2 * _length(trace, on_thread) > trace.end[on_thread[-1]] - trace.start[on_thread[0]]
        if follow and fill and (len(on_thread) > 1 or re.search(r"\d", trace.name_of(on_thread[0]))):
            found.setdefault(trace.threads[thread][0], on_thread)
    return list(found.values())


def _length(trace: Trace, events: Ints) -> int:
    return int((trace.end[events] - trace.start[events]).sum())


def _note_what_is_missing(trace: Trace) -> None:
    categories = {category for category, _ in trace.labels}
    notes = trace.source.notes
    if not any(STEP_NAME.fullmatch(name) for _, name in trace.labels):
        notes.append("it marks no steps; put a range named 'step' around each")
    if "runtime" not in categories:
        notes.append("it has no launches of kernels, so the causes of idle time are not known")
    if "cpu_op" not in categories:
        notes.append("it has no operators, so there are no FLOPs; torch.autograd.profiler.emit_nvtx() marks them")
    elif not any(isinstance(detail, Inputs) for detail in trace.details):
        notes.append("it has no shapes, so there are no FLOPs; record it with record_shapes=True")


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self.tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}

    def select(self, columns: str, table: str, rest: str = "") -> Iterator[Any]:
        """A profiler makes a table only when it has a row for it."""
        if table in self.tables:
            yield from self._connection.execute(f"SELECT {columns} FROM {table} {rest}")


@contextmanager
def opened(path: Path) -> Iterator[Database]:
    # SQLite writes files beside a database even to read it, unless it is promised that nobody changes it.
    options = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True)) as connection:
            connection.text_factory = lambda text: text.decode(errors="replace")
            yield Database(connection)
    except sqlite3.OperationalError as error:
        raise NotATrace(f"{path} is damaged, or from a version of its profiler that is not read: {error}") from error
    except sqlite3.Error as error:
        raise NotATrace(f"{path} is damaged or cut off: {error}") from error


def database_reader(suffix: str, read: Callable[[Path], Trace], table: str) -> TraceReader:
    """For the databases that hold this table."""

    def holds(path: Path) -> bool:
        if not is_sqlite(path):
            return False
        with opened(path) as database:
            return table in database.tables

    return TraceReader((suffix,), read, recognises=holds, max_gib=MAX_DATABASE_GIB)
