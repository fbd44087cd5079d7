"""Reading a profiler's SQLite file without changing it or its folder."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from runner.formats.merging import is_sqlite
from runner.traces.trace import NotATrace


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


def holding(table: str) -> Callable[[Path], bool]:
    def holds(path: Path) -> bool:
        if not is_sqlite(path):
            return False
        with opened(path) as database:
            return table in database.tables

    return holds
