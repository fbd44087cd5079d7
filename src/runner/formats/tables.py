"""Reading a table that a person typed or a spreadsheet saved.

A shape file is such a table, with a column for each axis, and optional `network` and `count` columns.
"""

import csv
import difflib
import functools
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from runner.errors import Refused
from runner.formats.files import read_text

MAX_BYTES = 256 * 2**20
# How far down the header may stand, below titles and notes.
_TITLE_LINES = 30
MAX_COLUMNS = 1000
# Short rows are filled up to the header's width, so the file's size does not bound this.
MAX_CELLS = 50_000_000
_DELIMITERS = ",;\t| "
_EMPTY = ("", "-", "na", "n/a", "#n/a", "nan", "null")
_TRUTH = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
_GROUPED = re.compile(r"[1-9]\d{0,2}(([., '\u00a0\u202f\u2019])\d{3})(\2\d{3})*")
_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


def column_name(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.strip().lower())


def is_empty(cell: str) -> bool:
    return cell.strip().lower() in _EMPTY


class Table:
    def __init__(self, path: Path, is_header: Callable[[set[str]], bool], wanted: str) -> None:
        """`wanted` says what `is_header` looks for among the names of a line's cells."""
        self.path = path
        self._text = read_text(path, MAX_BYTES)
        lines = [line[:100_000] for line in self._text.split("\n", _TITLE_LINES)[:_TITLE_LINES]]
        # NumPy writes its header as a comment. But a real comment may name a column too, so plain lines come first.
        comments_last = sorted(enumerate(lines), key=lambda entry: entry[1].lstrip().startswith("#"))
        for (self._header_line, line), self._delimiter in itertools.product(comments_last, _DELIMITERS):
            self.titles = self._titles(line)
            self.columns = [column_name(title) for title in self.titles]
            if is_header(set(self.columns)):
                break
        else:
            raise Refused(f"{path} has no header line with {wanted}")
        if line.lstrip().startswith("#"):
            self._fit_to_rows(lines, is_header)
        if len(self.columns) > MAX_COLUMNS:
            raise Refused(f"{path} has more than {MAX_COLUMNS:,} columns, which is the limit")
        if len(self.columns) * self._text.count("\n") > MAX_CELLS:
            raise Refused(f"{path} has more than {MAX_CELLS:,} cells, which is the limit")
        if repeated := [name for name in self.columns if name and self.columns.count(name) > 1]:
            raise Refused(f"{path}, line {self._header_line + 1}: the column '{repeated[0]}' stands twice")

    def _titles(self, line: str) -> list[str]:
        """A `#` alone in the first cell is the title of a column of row numbers, unless spaces separate the cells."""
        cells = [cell.strip() for cell in next(self._cells(io.StringIO(line.strip(" "))), [])]
        if cells and cells[0].startswith("#") and (cells[0].strip("# ") or self._delimiter == " "):
            cells[0] = cells[0].lstrip("# ")
            return cells if cells[0] else cells[1:]
        return cells

    def _fit_to_rows(self, lines: list[str], is_header: Callable[[set[str]], bool]) -> None:
        """Of several comments, the header is the last that fits the rows. These may have another delimiter."""
        row = next((line for line in lines[self._header_line :] if line.strip() and line.strip()[0] != "#"), None)
        comments = itertools.takewhile(lambda entry: entry[1] != row, enumerate(lines))
        for number, line in reversed(list(comments)) if row else ():
            for in_header, in_rows in itertools.product(_DELIMITERS, repeat=2):
                self._delimiter = in_header
                titles = self._titles(line)
                self._delimiter = in_rows
                width = len(next(self._cells(io.StringIO(str(row).strip(" ")))))
                if width == len(titles) and is_header(set(map(column_name, titles))):
                    self._header_line = number
                    self.titles = titles
                    self.columns = list(map(column_name, titles))
                    return
        raise Refused(f"{self.path}, line {self._header_line + 1}: this header names other columns than the rows have")

    @functools.cached_property
    def _decimal_mark(self) -> str:
        """As the table's unambiguous numbers show it, if they do."""
        if self._delimiter == ",":
            return "."
        cells = (cell.strip() for _, row in itertools.islice(self, 10_000) for cell in row)
        unambiguous = itertools.filterfalse(_GROUPED.fullmatch, cells)
        marks = {found[1] for cell in unambiguous if (found := re.fullmatch(r"\d+([.,])\d+", cell))}
        return marks.pop() if len(marks) == 1 else ""

    def _cells(self, source: io.StringIO) -> Iterator[list[str]]:
        return csv.reader(source, delimiter=self._delimiter, skipinitialspace=True)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number and its cells, one for each column. Empty rows and comments are left out."""
        source = io.StringIO(self._text)
        for _ in range(self._header_line + 1):
            source.readline()
        reader = csv.reader(source, delimiter=self._delimiter, skipinitialspace=True)
        width = len(self.columns)
        try:
            for cells in reader:
                line = self._header_line + 1 + reader.line_num
                if not "".join(cells).strip() or cells == self.titles:
                    continue
                if cells[0].startswith("#") and (len(cells) < width or self._delimiter == " "):
                    continue
                if len(cells) != width:
                    if "".join(cells[width:]).strip():
                        raise Refused(f"{self.path}, line {line}: {len(cells)} cells under {width} columns")
                    cells = (cells + [""] * width)[:width]
                yield line, cells
        except csv.Error as error:
            raise Refused(f"{self.path}, line {self._header_line + 1 + reader.line_num}: {error}") from error

    def refusal(self, line: int, column: str, cell: str, problem: str) -> Refused:
        return Refused(f"{self.path}, line {line}: {column} is {cell.strip()[:40]!r}, {problem}")

    def whole(self, line: int, column: str, cell: str, lowest: int) -> int | None:
        text = cell.strip()
        if text.lower() in _EMPTY:
            return None
        if _GROUPED.fullmatch(text) and text[-4] != self._decimal_mark:
            if re.fullmatch(r"\d+[.,]000", text) and not self._decimal_mark:
                raise self.refusal(line, column, cell, "which may mean ones or thousands; write it with no separator")
            text = re.sub(r"\D", "", text)
        number = self.number(line, column, text)
        if number is None or not number.is_integer() or not lowest <= number < 2**31:
            raise self.refusal(line, column, cell, f"not a whole number from {lowest} to {2**31 - 1}")
        return int(number)

    def number(self, line: int, column: str, cell: str) -> float | None:
        text = cell.strip()
        if text.lower() in _EMPTY:
            return None
        if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text) and text[-4] != (self._decimal_mark or "."):
            raise self.refusal(line, column, cell, "which may have decimals or thousands; write it as the others")
        # Where both marks stand, the last one is the decimal one.
        whole, mark, decimals = re.sub(r"[ \u00a0\u202f]", "", text).replace(",", ".").rpartition(".")
        text = (whole.replace(".", "") if _GROUPED.fullmatch(whole) else whole) + mark + decimals
        if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
            raise self.refusal(line, column, cell, "not a number")
        return float(text)

    def truth(self, line: int, column: str, cell: str) -> bool | None:
        word = cell.strip().lower()
        if word not in (*_EMPTY, *_TRUTH):
            raise self.refusal(line, column, cell, "not true or false")
        return _TRUTH.get(word)

    def word(self, line: int, column: str, cell: str, choices: tuple[str, ...]) -> str | None:
        word = cell.strip().lower()
        if word not in (*_EMPTY, *choices):
            raise self.refusal(line, column, cell, f"not one of {', '.join(choices)}")
        return word if word in choices else None


class Row(NamedTuple):
    # Empty where the file does not say.
    network: str
    sizes: dict[str, int]
    calls: int


def read_shape_file(path: Path, axes: tuple[str, ...]) -> list[Row]:
    """The distinct rows, with those of `axes` that they fill in. Other columns are not read."""
    return _read(path, axes, path.stat().st_mtime_ns if path.exists() else 0)


@functools.lru_cache(maxsize=2)
def _read(path: Path, axes: tuple[str, ...], _changed: int) -> list[Row]:
    named = {column_name(axis): axis for axis in axes}
    table = Table(path, lambda names: bool(names & named.keys()), f"a column for any of the axes {', '.join(axes)}")
    for name in table.columns:
        absent = named.keys() - set(table.columns)
        if name not in named and (near := difflib.get_close_matches(name, absent, 1, 0.8)):
            raise Refused(f"{path} has a column '{name}'; did you mean '{near[0]}'?")
    # A log of calls repeats its rows, so each distinct one is read once.
    repeats: Counter[tuple[str, ...]] = Counter()
    lines: dict[tuple[str, ...], int] = {}
    read = [index for index, name in enumerate(table.columns) if name in (*named, "network", "count")]
    for line, cells in table:
        key = tuple([cells[index] for index in read])
        repeats[key] += 1
        lines.setdefault(key, line)
    rows = []
    for key, line in lines.items():
        given = {table.columns[index]: cell for index, cell in zip(read, key, strict=True)}
        sizes = {named[name]: table.whole(line, name, cell, lowest=1) for name, cell in given.items() if name in named}
        calls = table.whole(line, "count", given.get("count", ""), lowest=0)
        filled = {axis: size for axis, size in sizes.items() if size is not None}
        rows.append(Row(given.get("network", "").strip(), filled, repeats[key] * (1 if calls is None else calls)))
    if not any(row.sizes for row in rows):
        raise Refused(f"{path} lists no shape")
    return rows
