"""Printing lines, tables and progress. Text is never read as markup, and never carries secrets or control codes."""

import errno
import os
import re
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from rich import box, progress
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from runner.display.blocks import Answer, Block, Code, Heading, Table
from runner.display.numbers import duration
from runner.errors import Failed, about_os_error
from runner.formats.redaction import redact, redact_stored

_GAP = 2
_WIDTH_OF_A_PIPE = 120
STATUS_STYLES = {"ok": "green", "failed": "red", "interrupted": "yellow", "running": "cyan"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FIGURE = re.compile(r"[-+]?[\d.,]+ ?(%|×|[µm]?s|min|h|days|[KMG]iB|of [\d,]+)?|-|")
# A longer word, such as a path or a kernel's name, may be folded.
_LONGEST_WORD = 20
_SECONDS_BETWEEN_LINES = 15.0


def _fit_columns(least: list[int], full: list[int], room: int) -> list[dict[int, int]]:
    """Each column's width, by its index. A table that is too wide comes in parts, and each repeats the first column."""
    parts = [{0: least[0]}]
    for index in range(1, len(least)):
        if len(parts[-1]) > 1 and _used(parts[-1]) + _GAP + least[index] > room:
            parts.append({0: least[0]})
        parts[-1][index] = least[index]
    for part in parts:
        # The columns that need little more room get it first, so that few of them break.
        by_need = sorted(part, key=lambda index: full[index] - least[index])
        for served, index in enumerate(by_need):
            share = max(0, room - _used(part)) // (len(part) - served)
            part[index] = min(full[index], part[index] + share)
    return parts


def _used(part: dict[int, int]) -> int:
    return sum(part.values()) + _GAP * (len(part) - 1)


class _Stream:
    """Standard output or error. If nobody reads it any more, the work goes on, and the run's log has it all."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.error: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(sys, self._name), name)

    def write(self, text: str) -> None:
        stream = getattr(sys, self._name)
        try:
            if stream is not None:
                stream.write(text)
                stream.flush()
        except OSError as error:
            self.error = error
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

    def flush(self) -> None:
        self.write("")


_output: Any = _Stream("stdout")
console = Console(highlight=False, markup=False, emoji=False, file=_output)
_errors = Console(highlight=False, markup=False, emoji=False, file=cast(Any, _Stream("stderr")))


def raise_if_output_was_lost() -> None:
    """A reader that left is no failure. A file that could not take the output is one."""
    if _output.error and _output.error.errno not in (errno.EPIPE, errno.EIO, errno.EBADF):
        raise Failed(about_os_error(_output.error, "standard output"))


def output(text: str) -> None:
    """Text for another program, such as YAML."""
    _output.write(text)


def safe(text: str, style: str = "", hide: Callable[[str], str] = redact) -> Text:
    return Text(_CONTROL.sub(lambda match: repr(match[0])[1:-1], hide(text)), style)


def line(text: str, style: str = "") -> None:
    console.print(safe(text, style), soft_wrap=True)


def hanging(label: str, text: str) -> None:
    line(textwrap.fill(text, console.width, initial_indent=f"{label} ", subsequent_indent=" " * (len(label) + 1)))


def warn(text: str) -> None:
    _errors.print(Text.assemble(("warning: ", "yellow"), safe(text)), soft_wrap=True)


def error(text: str) -> None:
    _errors.print(Text.assemble(("error: ", "bold red"), safe(" ".join(text.splitlines()))), soft_wrap=True)


def draw(blocks: Iterable[Block]) -> None:
    for block in blocks:
        if isinstance(block, Code):
            indented = "\n".join(f"    {text}" for text in block.text.splitlines())
            console.print(safe(indented, "cyan", redact_stored), soft_wrap=True)
            continue
        console.print()
        if isinstance(block, Table):
            _draw_table(block)
        elif isinstance(block, Heading):
            line(block.text, "bold underline")
        else:
            style = "bold" if isinstance(block, Answer) else ""
            console.print(safe(block.text, style), soft_wrap=not console.is_terminal)


def is_figure_column(table: Table, index: int) -> bool:
    return all(_FIGURE.fullmatch(row[index]) for row in table.rows)


def _draw_table(table: Table) -> None:
    if table.title:
        line(table.title, "bold")
    least, full = [], []
    for index, title in enumerate(safe(column).plain for column in table.columns):
        cells = [safe(row[index]).plain for row in table.rows]
        # Text may break between words, and a figure not at all.
        pieces = cells if is_figure_column(table, index) else " ".join(cells).split()
        least.append(min(max(map(cell_len, [*title.split(), *pieces, " "])), _LONGEST_WORD))
        full.append(max(map(cell_len, [title, *cells, " "])))
    # In a pipe no cell is folded, since it could not be searched for.
    wide = console if console.is_terminal else Console(width=10_000, file=console.file)
    room = wide.width
    if table.fits_a_pipe and not console.is_terminal:
        room = console.width if "COLUMNS" in os.environ else _WIDTH_OF_A_PIPE
    for number, widths in enumerate(_fit_columns(least if console.is_terminal else full, full, room)):
        if number:
            console.print()
        wide.print(_rich_table(table, widths))


def _rich_table(table: Table, widths: Mapping[int, int]) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, width in widths.items():
        justify: JustifyMethod = "right" if is_figure_column(table, index) else "left"
        drawn.add_column(safe(table.columns[index]), justify=justify, overflow="fold", width=width)
    for row in table.rows:
        drawn.add_row(*(safe(row[index], STATUS_STYLES.get(row[index], "")) for index in widths))
    return drawn


class _TimeLeft(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        left_s = (task.fields["due"] or 0) - time.monotonic()
        return Text(f"about {duration(left_s)} left" if left_s >= 1 else "", "progress.remaining")


class LiveProgress:
    """A bar on a terminal, plain lines in a pipe, and plain lines in the log either way."""

    def __init__(self, log: Callable[[str], None], say: Callable[[str], None]) -> None:
        self._log = log
        self._say = say
        label = progress.TextColumn("{task.description}", markup=False, table_column=Column())
        columns = (progress.SpinnerColumn(), label, progress.BarColumn(20), progress.MofNCompleteColumn(), _TimeLeft())
        self._bars = progress.Progress(*columns, console=console, transient=True)
        self._tasks: dict[str, tuple[progress.TaskID, float]] = {}
        self._last_line = 0.0

    def shown(self) -> AbstractContextManager[object]:
        return self._bars if console.is_terminal else nullcontext()

    def update(self, label: str, done: int, total: int, left_s: float | None) -> None:
        now = time.monotonic()
        if label not in self._tasks:
            self._tasks[label] = (self._bars.add_task(safe(label).plain, total=total, due=None), now)
        task, started = self._tasks[label]
        if done >= total:
            self._bars.remove_task(self._tasks.pop(label)[0])
            self._say(f"{label}: {f'{total:,} ' if total > 1 else ''}done in {duration(now - started)}")
            return
        self._bars.update(task, completed=done, due=left_s and now + left_s)
        if left_s and (done == 0 or now - max(started, self._last_line) >= _SECONDS_BETWEEN_LINES):
            self._last_line = now
            text = f"{label}: {f'{done:,} of {total:,}, ' if total > 1 else ''}about {duration(left_s)} left"
            (self._log if console.is_terminal else self._say)(text)
