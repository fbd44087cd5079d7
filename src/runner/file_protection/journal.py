"""A journal of the files that a script changes, from which `put_back.py` restores them.

Before the first change to a path, an entry says what was there, and a file's content is kept: as a hard link if
possible, and otherwise as a copy. The entry also lists the states of the path that are known to be the script's own
work. Nothing else is ever taken away.
"""

import errno
import fcntl
import functools
import json
import os
import shutil
import signal
import stat
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..formats.files import try_lock

# Both are in a run's directory. The first is there only until the files are put back.
JOURNAL_FOLDER = ".journal"
KEPT_FOLDER = "script_files"
# Sentences about files that did not go back, until the user has been told.
UNSAID_FILE = ".file_doubts"
# SQLite's files beside a database. They make sense only together with it.
DATABASE_SUFFIXES = ("-journal", "-wal", "-shm")
_HEADER = "journal.json"
_ENTRIES = "entries.jsonl"
_FORMAT = 2
# On others, such as NFS, another machine may write without our kernel knowing it.
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")


class State(NamedTuple):
    """What is at a path. Only a plain file has an inode, a size and a time here, and only a link has a target."""

    mode: int = 0
    inode: int = 0
    size: int = 0
    mtime_ns: int = 0
    target: str = ""

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


ABSENT = State()


def state_of(path: Path) -> State:
    try:
        facts = path.lstat()
        if stat.S_ISLNK(facts.st_mode):
            return State(facts.st_mode, target=os.readlink(path))  # noqa: PTH115 - a Path would drop parts of it
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT
    if stat.S_ISREG(facts.st_mode):
        return State(facts.st_mode, facts.st_ino, facts.st_size, facts.st_mtime_ns)
    return State(facts.st_mode)


def database_of(path: Path) -> Path:
    """For one of SQLite's files beside a database. Any other file stands for itself."""
    return Path(str(path).rpartition("-")[0]) if path.name.endswith(DATABASE_SUFFIXES) else path


@dataclass
class Entry:
    path: Path
    was: State
    # Names the entry, and the file in the journal that has the original's content.
    name: str
    # Empty once someone else may have written.
    ours: list[State]
    # The script is changing it, so its state is not known yet.
    is_changing: bool = False
    # When the script last replaced it, by `time.time`.
    replaced_at: float = 0.0
    # A new file in a cache, which the real training will need.
    stays: bool = False


class Journal:
    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self.folder = run_dir / JOURNAL_FOLDER
        # By name, oldest first. A path gets a further entry when the script replaces what someone else wrote since.
        self.entries: dict[str, Entry] = {}
        self.newest: dict[Path, Entry] = {}
        self._size = 0
        self._others: dict[str, Journal] = {}

    def start(self, project: Path) -> None:
        if self.is_open():
            raise FileExistsError(errno.EEXIST, "it holds files that have not been put back", str(self.folder))
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(mode=0o700)
        (self.folder / _ENTRIES).touch()
        header = {"format": _FORMAT, "project": os.path.realpath(project), "inode": self.folder.stat().st_ino}
        scratch = self.folder / "header.tmp"
        scratch.write_text(json.dumps(header))
        scratch.replace(self.folder / _HEADER)
        (open_journals() / f"{os.urandom(8).hex()}.run").symlink_to(self.run_dir.absolute())

    def close(self) -> None:
        (self.folder / _HEADER).unlink()
        shutil.rmtree(self.folder)
        for link in open_journals().glob("*.run"):
            if not Journal(link).is_open():
                link.unlink(missing_ok=True)

    def is_open(self) -> bool:
        return os.access(self.folder / _HEADER, os.F_OK)

    def is_ours(self) -> bool:
        """A run that came from elsewhere must never write into this user's files."""
        try:
            header = self._header()
            folder = self.folder.stat()
        except (FileNotFoundError, PermissionError):
            return False
        return bool(header["format"] <= _FORMAT and header["inode"] == folder.st_ino and folder.st_uid == os.getuid())

    def is_in_use(self) -> bool:
        """Whoever watches the script holds a lock on the folder."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            return try_lock(descriptor) is False
        finally:
            os.close(descriptor)

    @property
    def project(self) -> Path:
        return Path(self._header()["project"])

    def _header(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / _HEADER).read_bytes()))

    def content(self, entry: Entry) -> Path:
        return self.folder / entry.name

    def add(self, path: Path, was: State, source: Path, *, stays: bool = False) -> Entry:
        """`source` has the content of `was`."""
        entry = Entry(path, was, os.urandom(8).hex(), [was], stays=stays)
        if was.is_file:
            self.link_or_copy(source, self.content(entry))
        self.save(entry)
        self._remember(entry)
        return entry

    def _remember(self, entry: Entry) -> None:
        self.entries[entry.name] = entry
        self.newest[entry.path] = entry

    def save(self, entry: Entry) -> None:
        """An entry's last line counts. A line that a full disk has cut is written over by the next."""
        line = json.dumps(vars(entry), default=str).encode() + b"\n"
        with (self.folder / _ENTRIES).open("r+b") as file:
            file.seek(self._size)
            file.write(line)
        self._size += len(line)

    def read(self) -> None:
        """Takes in what has been saved since the last call."""
        if self._header()["format"] == 1:
            self._read_version_1()
            return
        with (self.folder / _ENTRIES).open("rb") as file:
            file.seek(self._size)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._size += len(line)
                data = json.loads(line)
                data.update(path=Path(data["path"]), was=State(*data["was"]), ours=[State(*s) for s in data["ours"]])
                self._remember(Entry(**data))

    def _read_version_1(self) -> None:
        """It did not note what the script left. So an original goes back only where nothing is in its place."""
        for file in self.folder.glob("*.entry"):
            old = json.loads(file.read_bytes())
            was = ABSENT
            if old["kind"] == "file":
                was = state_of(self.folder / old["content"])._replace(mode=stat.S_IFREG | old["mode"])
                # Several entries could share one content.
                if not (self.folder / file.stem).exists():
                    self.link_or_copy(self.folder / old["content"], self.folder / file.stem)
            elif old["kind"] == "folder":
                was = State(stat.S_IFDIR | old["mode"])
            elif old["kind"] == "link":
                was = State(stat.S_IFLNK | 0o777, target=old["content"])
            ours = [] if old["path"].endswith(DATABASE_SUFFIXES) else [ABSENT]
            self._remember(Entry(Path(old["path"]), was, file.stem, ours))

    def others_about(self, path: Path) -> list[tuple["Journal", Entry]]:
        """What this user's other runs, also killed ones, know of the path."""
        found = []
        for link in open_journals().glob("*.run"):
            # That run may end at any moment.
            with suppress(FileNotFoundError):
                if link.name not in self._others and Journal(link).is_ours():
                    self._others[link.name] = Journal(link.readlink())
                other = self._others.get(link.name)
                if other and other.run_dir != self.run_dir.absolute():
                    other.read()
                    if path in other.newest:
                        found.append((other, other.newest[path]))
        return found

    def scratch_beside(self, path: Path) -> Path:
        """Always the same name, so that what a kill leaves of it is found again."""
        return path.with_name(f".accel-runner-{self.folder.stat().st_ino}.part")

    def copy(self, source: Path, target: Path) -> None:
        scratch = self.scratch_beside(target)
        try:
            shutil.copy2(source, scratch)
            if not os.getuid():
                facts = source.stat()
                # Some network file systems do not let even root do this.
                with suppress(PermissionError):
                    os.chown(scratch, facts.st_uid, facts.st_gid)
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)

    def link_or_copy(self, source: Path, target: Path) -> None:
        try:
            os.link(source, target)
        except FileExistsError:
            raise
        except OSError:
            # They are on two file systems, or this one has no hard links.
            self.copy(source, target)


def open_journals() -> Path:
    """A link to each of this user's runs whose files are not back yet. By these, runs at once find each other."""
    # Unlike TMPDIR, this is the same for all jobs on a machine, and is never on the network.
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
    folder = Path(parent, f".accel-runner-journals-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(errno.EACCES, "it belongs to another user", str(folder))
    return folder


@contextmanager
def only_run_at(path: Path) -> Iterator[None]:
    """Keeps the user's other runs from starting a change of this path. Each path locks a byte of one empty file."""
    with (open_journals() / "paths.lock").open("ab", buffering=0) as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, zlib.crc32(os.fsencode(path)))
        yield


def is_held_open(path: Path, *, also_for_reading: bool = False) -> bool | None:
    """Whether any process has the file open or mapped for writing. None if that cannot be known.

    The kernel grants a lease only on a file that nobody else uses; see fcntl(2).
    """
    if not state_of(path).is_file:
        return False
    if not is_local(path.parent):
        return None
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            # Whoever opens the file just now sends us a signal, and this one is ignored.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK if also_for_reading else fcntl.F_RDLCK)
        finally:
            os.close(descriptor)
    except BlockingIOError:
        return True
    except OSError:
        # It is another user's, or leases are turned off.
        return None
    return False


@functools.lru_cache(1024)
def is_local(folder: Path) -> bool:
    mounts = _file_systems()
    kind = next((mounts[str(place)] for place in (folder, *folder.parents) if str(place) in mounts), None)
    return kind in _LOCAL_FILE_SYSTEMS


@functools.cache
def _file_systems() -> dict[str, str]:
    return {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
