"""Stands in for MIOpen's caches on a Radeon 7900 XTX, as its source describes them.

STAND_IN_MIOPEN      `old` (3.5.0), `new` (3.6.2), or `future`, whose file names follow no rule that we know
STAND_IN_SEARCH_S    the time of one search
STAND_IN_CALL_S      the time that each call takes on top of its arithmetic
STAND_IN_EVENTS      a file that gets one line for each call, search, store, compile and reload of the find-db
STAND_IN_FORGETS     no result is stored
"""

import functools
import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple


class Release(NamedTuple):
    version: tuple
    tag: str
    find_db_gpu: str
    adds_version_folder: bool


RELEASE = {
    "old": Release((3, 5, 0), "abc", "gfx1100_48", False),
    "new": Release((3, 6, 2), "f0a5d266", "gfx110060", True),
    "future": Release((4, 0, 0), "def", "gfx1100-wgp48", True),
}[os.environ.get("STAND_IN_MIOPEN", "old")]
KERNEL_COLUMNS = "id INTEGER PRIMARY KEY, kernel_name, kernel_args, kernel_blob, kernel_hash, uncompressed_size"


def event(kind, detail):
    if path := os.environ.get("STAND_IN_EVENTS"):
        with Path(path).open("a") as events:
            events.write(f"{kind} {detail}\n")


def keys_in(path):
    return {line.partition("=")[0] for line in path.read_text().splitlines()} if path.is_file() else set()


class Caches:
    """The variables are read once in a process, at its first convolution."""

    def __init__(self):
        parts = [*map(str, RELEASE.version), RELEASE.tag]
        results = Path(os.environ.get("MIOPEN_USER_DB_PATH") or Path.home() / ".config/miopen")
        self.find_db = results / f"{RELEASE.find_db_gpu}.HIP.{'_'.join(parts)}.ufdb.txt"
        self.stamp = Path(f"{self.find_db}.time")
        custom = os.environ.get("MIOPEN_CUSTOM_CACHE_DIR")
        kernels = Path(custom or Path.home() / ".cache/miopen")
        if RELEASE.adds_version_folder or not custom:
            kernels /= ".".join(parts)
        kernels.mkdir(parents=True, exist_ok=True)
        self.kernel_db = kernels / "gfx1100_48.ukdb"
        with self.kernels() as database:
            self.compiled = {key for (key,) in database.execute("SELECT kernel_args FROM kern_db")}
        shipped = Path(os.environ.get("MIOPEN_SYSTEM_DB_PATH", "/nonexistent")).glob("gfx1100*.HIP.fdb.txt")
        self.shipped = {key for path in shipped for key in keys_in(path)}
        self.fast = os.environ.get("MIOPEN_FIND_MODE") == "FAST"
        self.load()

    def kernels(self):
        database = sqlite3.connect(self.kernel_db, timeout=60, isolation_level=None)
        database.execute("PRAGMA synchronous=OFF")
        database.execute(f"CREATE TABLE IF NOT EXISTS kern_db ({KERNEL_COLUMNS}, UNIQUE (kernel_name, kernel_args))")
        return closing(database)

    def load(self):
        self.loaded_at, self.found = time.monotonic_ns(), keys_in(self.find_db)

    def has_result(self, key):
        # The stamp is the monotonic clock at the last write, so one from before a reboot is always newer.
        if self.stamp.exists() and int(self.stamp.read_text() or 0) > self.loaded_at:
            event("reload", self.find_db)
            self.load()
        return key in self.found or key in self.shipped

    def store(self, key):
        event("store_into_lines", len(self.found))
        self.find_db.parent.mkdir(parents=True, exist_ok=True)
        with self.find_db.open("a") as lines:
            lines.write(f"{key}=Solver:0.1,0,algorithm\n")
        self.stamp.write_text(str(time.monotonic_ns()))
        self.found.add(key)
        self.loaded_at = time.monotonic_ns()

    def compile(self, key):
        event("compile", key)
        with self.kernels() as database:
            database.execute("INSERT OR IGNORE INTO kern_db VALUES (NULL, 'conv.o', ?, x'00', 'hash', 1)", (key,))
        self.compiled.add(key)


@functools.cache
def caches():
    return Caches()


def convolve(key):
    search_s = float(os.environ.get("STAND_IN_SEARCH_S", "0.2"))
    own = caches()
    event("call", key)
    time.sleep(float(os.environ.get("STAND_IN_CALL_S", "0")))
    if not own.has_result(key):
        if own.fast:
            # No search, but the kernel that a heuristic picks has to be compiled.
            time.sleep(0 if key in own.compiled else search_s / 4)
        else:
            event("search", key)
            time.sleep(search_s)
            if os.environ.get("STAND_IN_FORGETS"):
                return
            own.store(key)
    if key not in own.compiled:
        own.compile(key)
