"""Tells the run's journal of each file that a profiled program is about to change.

Python announces its own changes as audit events. Libraries that write from C are wrapped, and so are the shell's
file commands, through a folder at the front of PATH.
"""

from __future__ import annotations

import errno
import functools
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...formats.journal import Journal
from ..after_import import after_import

_WITH_A_TARGET = ("cp", "ln", "mv", "rsync")
COMMANDS = (*_WITH_A_TARGET, "mkdir", "rm", "rmdir", "tee", "touch")
# A module, the function in it that writes a file from C, and that argument's position and name.
_NATIVE_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer_file.__init__", 1, "name"),
    ("torch.jit._script", "RecursiveScriptModule.save", 1, "f"),
    ("safetensors", "serialize_file", 1, "filename"),
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Compilers' and interpreters' caches, wherever they lie.
_CACHES = re.compile(r"/(__pycache__|torchinductor_[^/]*)(/|$)")
_QUIET_S, _MAX_SAVING_S = 1.0, 30.0

_watch: FileWatch | None = None


def watch_files(settings: str) -> None:
    global _watch
    _watch = FileWatch(settings)
    sys.addaudithook(_watch.on_event)
    for writer in _NATIVE_WRITERS:
        after_import(writer[0], functools.partial(_watch.wrap, *writer))


def show_life() -> None:
    if _watch:
        _watch.journal.beat()


def wait_for_saving_threads() -> None:
    """Until no file that this process has opened grows any more, so that a checkpoint is whole."""
    deadline, sizes = time.monotonic() + _MAX_SAVING_S, None
    while _watch and time.monotonic() < deadline:
        threads = [thread for thread in threading.enumerate() if not thread.daemon]
        threads.remove(threading.main_thread())
        before, sizes = sizes, [path.stat().st_size for path in list(_watch.written) if path.is_file()]
        if not threads or not sizes or sizes == before:
            return
        threads[0].join(_QUIET_S)
        show_life()


class FileWatch:
    def __init__(self, settings: str) -> None:
        run_dir, self._left_alone, self._temp = json.loads(settings)
        self.journal = Journal(Path(run_dir))
        self._journal_text = f"{os.path.realpath(self.journal.folder)}/"
        self.written: set[Path] = set()
        self._thread = threading.local()
        self._handlers: dict[str, Callable[..., None]] = {
            "open": lambda path, mode, flags: self.before_write(path) if flags & _WRITING else None,
            "os.truncate": lambda path, length: self.before_write(path),
            "os.chmod": lambda path, mode, folder: self.before_write(path, folder),
            "os.utime": lambda path, times, ns, folder: self.before_write(path, folder),
            "sqlite3.connect": self._before_database,
            "os.mkdir": self._before_mkdir,
            "os.remove": self._before_entry,
            "os.rmdir": self._before_entry,
            "os.symlink": lambda source, path, folder: self._before_entry(path, folder),
            "os.link": lambda source, path, source_folder, folder: self._before_entry(path, folder),
            "os.rename": self._before_rename,
            "tempfile.mkstemp": self._before_temporary,
            "tempfile.mkdtemp": self._before_temporary,
        }

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._handlers:
            self._handlers[event](*arguments)

    def wrap(self, module: str, attribute: str, position: int, keyword: str) -> None:
        *owners, name = attribute.split(".")
        owner = functools.reduce(getattr, owners, sys.modules[module])
        write = getattr(owner, name)

        @functools.wraps(write)
        def writing(*args: Any, **kwargs: Any) -> Any:
            self.before_write(args[position] if len(args) > position else kwargs.get(keyword))
            return write(*args, **kwargs)

        setattr(owner, name, writing)

    def before_write(self, path: Any, folder: int | None = -1) -> None:
        if isinstance(path, str | bytes | os.PathLike):
            self._note(Path(os.path.realpath(_absolute(path, folder))), in_place=True)

    def _before_entry(self, path: Any, folder: int | None = -1) -> None:
        """A name is about to be made, replaced or removed. That fails for a folder with anything in it."""
        entry = _entry(path, folder)
        if not _is_folder(entry) or not any(entry.iterdir()):
            self._note(entry, in_place=False)

    def _before_mkdir(self, path: Any, mode: int, folder: int | None) -> None:
        if not os.path.lexists(entry := _entry(path, folder)):
            self._note(entry, in_place=False)

    def _before_rename(self, old: Any, new: Any, old_folder: int | None = -1, new_folder: int | None = -1) -> None:
        self._before_move(_entry(old, old_folder), _entry(new, new_folder))

    def _before_move(self, old: Path, new: Path | None) -> None:
        """Without `new`, it is a removal."""
        is_noted = self._note(old, in_place=False)
        if new:
            self._before_entry(new)
        if is_noted and _is_folder(old):
            for inner in old.iterdir():
                self._before_move(inner, new and new / inner.name)

    def _before_database(self, path: Any) -> None:
        if os.fsdecode(path) and not os.fsdecode(path).startswith((":memory:", "file:")):
            for suffix in ("", "-wal", "-shm", "-journal"):
                self.before_write(os.fsdecode(path) + suffix)

    def _before_temporary(self, path: Any) -> None:
        if str((entry := _entry(path, -1)).parent) == self._temp:
            self._left_alone.append(str(entry))

    def before_command(self, name: str, words: list[str]) -> None:
        paths = [word for word in words if not word.startswith("-")]
        for path in paths[:-1] if name in _WITH_A_TARGET else paths:
            if name == "rm":
                self._before_move(_entry(path, -1), None)
            elif name == "rmdir":
                self._before_entry(path)
            elif name in _WITH_A_TARGET:
                self._before_transfer(Path(path), Path(paths[-1]), is_move=name == "mv")
            else:
                parents = Path(_absolute(path, -1)).parents
                self.before_write(next((parent for parent in reversed(parents) if not parent.exists()), path))

    def _before_transfer(self, source: Path, target: Path, *, is_move: bool) -> None:
        # Whether something goes into a folder or onto it depends on flags and slashes.
        for place in [target, target / source.name] if target.is_dir() else [target]:
            if is_move:
                self._before_move(_entry(source, -1), _entry(place, -1))
            else:
                self._before_entry(place)
                self._before_copy(source, place)

    def _before_copy(self, source: Path, target: Path) -> None:
        self.before_write(target)
        if source.is_dir() and target.is_dir():
            for inner in source.iterdir():
                self._before_copy(inner, target / inner.name)

    def _note(self, path: Path, *, in_place: bool) -> bool:
        """Returns whether the path is the journal's concern. If its content cannot be kept, the change fails."""
        text = f"{path}/"
        if getattr(self._thread, "is_noting", False) or _CACHES.search(text):
            return False
        if not in_place and (text.startswith(self._journal_text) or self._journal_text.startswith(text)):
            cause = "the profile's own directory is in there; hydra.run.dir chooses another"
            raise PermissionError(errno.EACCES, cause, str(path))
        if any(text.startswith(f"{root}/") for root in self._left_alone) or not self.journal.is_open():
            return False
        if in_place:
            self.written.add(path)
        # The program's own call is about to fail, with a better message than ours.
        if path.exists() and not os.access(path if in_place else path.parent, os.W_OK):
            return False
        self._thread.is_noting = True
        try:
            self.journal.before_change(path, in_place=in_place)
        finally:
            self._thread.is_noting = False
        return True


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _absolute(path: Any, folder: int | None) -> str:
    """`folder` is the descriptor from which a relative path starts."""
    if Path(os.fsdecode(path)).is_absolute():
        return os.fsdecode(path)
    start = Path.cwd() if folder is None or folder < 0 else Path(f"/proc/self/fd/{folder}").readlink()
    return str(start / os.fsdecode(path))


def _entry(path: Any, folder: int | None) -> Path:
    """The name itself, also if it is a link."""
    whole = Path(_absolute(path, folder))
    return Path(os.path.normpath(Path(os.path.realpath(whole.parent), whole.name)))


def run_command() -> None:
    """The program of a stand-in for one of `COMMANDS`."""
    assert _watch
    _watch.before_command(sys.argv[1], sys.argv[2:])
