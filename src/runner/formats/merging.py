"""Copying one file of a cache, and merging it into another cache without losing an entry."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from runner.errors import refusing
from runner.formats.files import replacing

_LINE_DATABASES = ("fdb.txt", ".udb.txt", ".warmed.txt")
_SQLITE_MAGIC = b"SQLite format 3\0"


def is_sqlite(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC


@contextmanager
def _database(path: Path, options: str = "") -> Iterator[sqlite3.Connection]:
    with refusing(f"cannot use the database {path}", sqlite3.Error):
        connection = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", timeout=60, uri=True)
        with closing(connection):
            yield connection


def copy_consistently(source: Path, target: Path) -> None:
    """A database's newest rows may be in its write-ahead log, and it may be written to meanwhile."""
    if not is_sqlite(source):
        shutil.copyfile(source, target)
        target.chmod(0o755 if os.access(source, os.X_OK) else 0o644)
        return
    # SQLite needs to write beside a WAL database even to read it, unless it is promised that nobody changes it.
    frozen = not os.access(source.parent, os.W_OK) and not Path(f"{source}-wal").exists()
    with _database(source, "immutable=1" if frozen else "mode=ro") as original:
        original.execute("VACUUM INTO ?", (str(target),))


def merge_into(target: Path, new: Path, new_wins: bool) -> int | None:
    """The number of entries added, or None for a kind of file that has no entries. Either all or none are added."""
    if target.name.endswith(_LINE_DATABASES):
        return _merge_lines(target, new, new_wins)
    if is_sqlite(target) and is_sqlite(new):
        return _merge_rows(target, new, "REPLACE" if new_wins else "IGNORE")
    return None


def _merge_lines(target: Path, new: Path, new_wins: bool) -> int:
    lines = target.read_bytes().splitlines()
    places = {line.partition(b"=")[0]: index for index, line in enumerate(lines)}
    before = list(lines)
    for line in filter(None, new.read_bytes().splitlines()):
        place = places.setdefault(line.partition(b"=")[0], len(lines))
        if place == len(lines) or new_wins:
            lines[place : place + 1] = [line]
    if lines != before:
        with replacing(target) as scratch:
            scratch.write_bytes(b"".join(line + b"\n" for line in lines))
    return len(lines) - len(before)


def _merge_rows(target: Path, new: Path, on_repeat: str) -> int | None:
    """In place and in one transaction: a program may have the database open."""
    with _database(target) as database, database:
        database.execute("ATTACH ? AS new", (str(new),))
        ours, theirs = (
            {name for (name,) in database.execute(f"SELECT name FROM {side}.sqlite_master")} for side in ("main", "new")
        )
        table = next((name for name in ("kern_db", "perf_db") if name in ours & theirs), None)
        if table is None:
            return None
        before = database.execute(f"SELECT count(*) FROM main.{table}").fetchone()[0]
        if table == "kern_db":
            columns = ", ".join(_columns(database, table))
            database.execute(f"INSERT OR {on_repeat} INTO main.kern_db ({columns}) SELECT {columns} FROM new.kern_db")
        else:
            # Tuned parameters point at their problem by an id, which differs between two databases.
            names = _columns(database, "config")
            same = " AND ".join(f"ours.{name} IS theirs.{name}" for name in names)
            columns = ", ".join(names)
            database.execute(f"INSERT OR IGNORE INTO main.config ({columns}) SELECT {columns} FROM new.config")
            database.execute(
                f"INSERT OR {on_repeat} INTO main.perf_db (solver, config, params) SELECT solver, ours.id, params "
                f"FROM new.perf_db JOIN new.config theirs ON theirs.id = config JOIN main.config ours ON {same}"
            )
        return int(database.execute(f"SELECT count(*) FROM main.{table}").fetchone()[0] - before)


def _columns(database: sqlite3.Connection, table: str) -> list[str]:
    names = (row[1] for row in database.execute(f"PRAGMA main.table_info({table})"))
    return ['"' + name.replace('"', '""') + '"' for name in names if name != "id"]
