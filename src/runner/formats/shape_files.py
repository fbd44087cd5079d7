"""A shape file: a table with a column for each axis, and optional `network` and `count` columns."""

import difflib
import functools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from runner.errors import Refused
from runner.formats.tables import Table, column_name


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
