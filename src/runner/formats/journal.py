"""A journal of the files that a program changes, from which they are put back as they were.

Before the first change to a path, an entry says what was there. A file's content is kept under its inode number: as a
hard link if only its name changes, and as a copy once it is written in place. The program's own processes add the
entries, so this imports only the standard library.
"""

import errno
import hashlib
import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from .locks import only_writer

# Both are in a run's directory. The first is there only until the files are put back.
JOURNAL_FOLDER = ".journal"
KEPT_FOLDER = "script_files"
_HEADER, _ENTRY_SUFFIX = "journal.json", ".entry"
_FORMAT = 1
# A file that is newer than the run's last sign of life by more than this was written by someone else.
_HEARTBEAT_SLACK_S = 1.0


@dataclass(frozen=True)
class _Entry:
    path: str
    # "absent", "folder", "link" or "file".
    kind: str
    mode: int = 0
    # A link's target, or the name of a file's content in the journal.
    content: str = ""


@dataclass
class Restored:
    # How many of the script's files went into the run's directory, and how many of the user's were put back.
    moved: int = 0
    put_back: int = 0
    # Files that were changed again after a killed run. They stay as they are.
    changed_since: int = 0


class Journal:
    def __init__(self, run_dir: Path) -> None:
        self.folder, self._kept = run_dir / JOURNAL_FOLDER, run_dir / KEPT_FOLDER

    def start(self, project: Path) -> None:
        if self.is_open():
            raise FileExistsError(
                errno.EEXIST, "it holds the files of another user's or a copied run", str(self.folder)
            )
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(mode=0o700)
        header = {"format": _FORMAT, "project": os.path.realpath(project), "inode": self.folder.stat().st_ino}
        _write(self.folder / _HEADER, header)

    def is_open(self) -> bool:
        return os.access(self.folder / _HEADER, os.F_OK)

    def is_ours(self) -> bool:
        """A run that came from elsewhere must never write into this user's files."""
        try:
            header, folder = json.loads((self.folder / _HEADER).read_bytes()), self.folder.stat()
        except (FileNotFoundError, PermissionError):
            return False
        return (header["format"], header["inode"], folder.st_uid) == (_FORMAT, folder.st_ino, os.getuid())

    def beat(self) -> None:
        """A sign that the program is still alive."""
        with suppress(FileNotFoundError):
            os.utime(self.folder / _HEADER)

    def before_change(self, path: Path, *, in_place: bool) -> None:
        """`path` has no link among its parents. `in_place` is for a write, as opposed to a removal or a renaming.

        A folder may be named for removal only together with all that is in it, because it is later made anew.
        """
        with only_writer(self.folder / "lock", lambda text: None):
            entry_file = self.folder / (hashlib.sha256(os.fsencode(path)).hexdigest()[:32] + _ENTRY_SUFFIX)
            if not entry_file.exists() and (entry := self._describe(path, in_place)):
                _write(entry_file, asdict(entry))
            if in_place and path.is_file():
                # The file may have been linked here under another name.
                content = self._content_of(path)
                if content.exists() and content.samefile(path):
                    _copy(path, content)
            self.beat()

    def _describe(self, path: Path, in_place: bool) -> _Entry | None:
        try:
            mode = path.lstat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            return _Entry(str(path), "absent")
        if stat.S_ISLNK(mode):
            return _Entry(str(path), "link", content=str(path.readlink()))
        if stat.S_ISDIR(mode):
            return None if in_place else _Entry(str(path), "folder", stat.S_IMODE(mode))
        if not stat.S_ISREG(mode):
            return None
        content = self._content_of(path)
        if not content.exists():
            (_copy if in_place else _link_or_copy)(path, content)
        return _Entry(str(path), "file", stat.S_IMODE(mode), content.name)

    def _content_of(self, path: Path) -> Path:
        facts = path.stat()
        return self.folder / f"{facts.st_dev}-{facts.st_ino}"

    def put_back(self, *, is_late: bool) -> Restored:
        """The program has ended. `is_late` says that the user may have worked on since. It can be run again."""
        restored = Restored()
        if not self.is_ours():
            return restored
        with only_writer(self.folder / "lock", lambda text: None):
            if not self.is_open():
                return restored
            header = self.folder / _HEADER
            project = Path(json.loads(header.read_bytes())["project"])
            deadline = header.stat().st_mtime + _HEARTBEAT_SLACK_S if is_late else float("inf")
            entries = [_Entry(**json.loads(file.read_bytes())) for file in self.folder.glob(f"*{_ENTRY_SUFFIX}")]
            absent = {Path(entry.path) for entry in entries if entry.kind == "absent"}
            # A folder comes before what is in it.
            for entry in sorted(entries, key=lambda entry: Path(entry.path).parts):
                path = Path(entry.path)
                name = path.relative_to(project if path.is_relative_to(project) else "/")
                if absent.isdisjoint(path.parents):
                    self._put_back(entry, self._kept / name, deadline, restored)
            header.unlink()
        shutil.rmtree(self.folder, ignore_errors=True)
        return restored

    def _put_back(self, entry: _Entry, kept: Path, deadline: float, restored: Restored) -> None:
        path, content = Path(entry.path), self.folder / entry.content
        if self._is_as_it_was(entry):
            return
        is_same_inode = entry.kind == "file" and _is_file(path) and self._content_of(path) == content
        if is_same_inode and path.stat().st_nlink > 1 and path.stat().st_mtime <= deadline:
            # A new file in its place would leave its other names with the script's content.
            _copy(path, kept)
            shutil.copy2(content, path)
            restored.moved, restored.put_back = restored.moved + 1, restored.put_back + 1
            return
        for found, target in _deepest_first(path, kept):
            if found.is_dir() and not found.is_symlink():
                if not any(found.iterdir()):
                    found.rmdir()
            elif found.lstat().st_mtime > deadline:
                restored.changed_since += 1
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(found, target)
                restored.moved += 1
        if os.path.lexists(path):
            if entry.kind == "file":
                _link_or_copy(content, kept.with_name(f"{kept.name}.original"))
            return
        if entry.kind == "folder":
            path.mkdir(parents=True)
            path.chmod(entry.mode)
        elif entry.kind == "link":
            path.symlink_to(entry.content)
        elif entry.kind == "file":
            _link_or_copy(content, path)
            restored.put_back += 1

    def _is_as_it_was(self, entry: _Entry) -> bool:
        path = Path(entry.path)
        if entry.kind == "absent":
            return not os.path.lexists(path)
        if entry.kind == "link":
            return path.is_symlink() and str(path.readlink()) == entry.content
        if entry.kind == "folder" or not _is_file(path):
            return False
        now, then = path.stat(), (self.folder / entry.content).stat()
        return (now.st_size, now.st_mtime_ns, now.st_mode) == (then.st_size, then.st_mtime_ns, then.st_mode)


def _is_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _deepest_first(path: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    if path.is_dir() and not path.is_symlink():
        for inner in list(path.iterdir()):
            yield from _deepest_first(inner, target / inner.name)
    if os.path.lexists(path):
        yield path, target


def _write(path: Path, data: object) -> None:
    scratch = path.with_suffix(".tmp")
    scratch.write_text(json.dumps(data))
    scratch.replace(path)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{os.urandom(6).hex()}.tmp")
    try:
        shutil.copy2(source, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        # They are on two file systems, or this one has no hard links.
        _copy(source, target)
