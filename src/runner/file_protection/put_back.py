"""Undoing what a journal knows to be the script's work. All else stays, and its original is kept and named.

This needs no free space in the run's directory, and can be run again after a kill or an error.
"""

import errno
import fcntl
import filecmp
import itertools
import os
import shutil
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import about_os_error
from ..formats.files import only_writer, try_lock
from . import journal as journals
from .journal import ABSENT, KEPT_FOLDER, Entry, Journal, State, database_of, only_run_at, state_of

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_DOUBTS_SHOWN = 20
# The longest time between our answer to a call and its effect.
_CALL_S = 3.0


@dataclass
class Restored:
    # How many of the script's files went into the run's directory, and how many of the user's were put back.
    moved: int = 0
    put_back: int = 0
    # How many of the script's files were deleted, since the run's directory could not take them.
    dropped: int = 0
    # A sentence for each reason why the files may not be as they were, by the path or the subject that it is about.
    doubts: dict[str, str] = field(default_factory=dict)
    # If there is one, the journal stays, and the next look at the run tries again.
    error: OSError | None = None


def first_doubts(doubts: list[str]) -> list[str]:
    """As many as a person will read."""
    if len(doubts) <= _DOUBTS_SHOWN:
        return doubts
    more = len(doubts) - _DOUBTS_SHOWN
    return [*doubts[:_DOUBTS_SHOWN], f"And {more:,} more. Each original is in {KEPT_FOLDER}/, as NAME.original"]


def wait_for_put_back(run_dir: Path) -> None:
    """Whoever watches the script holds the journal's lock until the files are back."""
    with suppress(FileNotFoundError):
        descriptor = os.open(Journal(run_dir).folder, os.O_RDONLY)
        if try_lock(descriptor) is False:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.close(descriptor)


def put_back_if_left(run_dir: Path) -> Restored | None:
    """For a run whose processes have ended. None if they left nothing to do."""
    journal = Journal(run_dir)
    if not journal.is_ours():
        return None
    wait_for_put_back(run_dir)
    with only_writer(journals.open_journals(), lambda text: None):
        if not journal.is_open():
            return None
        journal.read()
        return _PutBack(journal).run()


def put_back(journal: Journal) -> Restored:
    # Two runs that end together must not both work on one file. No script waits for this lock.
    with only_writer(journals.open_journals(), lambda text: None):
        return _PutBack(journal).run()


class _PutBack:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._project = journal.project
        self._restored = Restored()
        self._originals = {entry.was for entry in journal.entries.values()}

    def run(self) -> Restored:
        newest = self._journal.newest
        # A folder comes before what is in it.
        entries = sorted((entry for entry in newest.values() if not _stays(entry)), key=lambda entry: entry.path.parts)
        for scratch in {self._journal.scratch_beside(path) for path in newest}:
            if os.path.lexists(scratch):
                scratch.unlink()
        changed = [entry for entry in entries if not self._is_as_it_was(entry)]
        shared = {database_of(entry.path) for entry in changed if not self._is_scripts_work(entry)}
        shared |= {entry.path for entry in changed if self._is_database_in_use(entry.path)}
        undone = [entry for entry in changed if database_of(entry.path) not in shared]
        self._for_each(undone, self._unlock_folder)
        self._for_each(undone[::-1], self._take_away)
        self._for_each(undone, self._bring_back)
        self._for_each(undone[::-1], self._restore_folder_mode)
        left = [entry for entry in changed if entry.was != ABSENT or database_of(entry.path) in shared]
        replaced = [entry for entry in self._journal.entries.values() if entry is not newest[entry.path]]
        self._for_each([entry for entry in (*replaced, *left) if not _stays(entry)], self._name_if_changed)
        if not self._restored.error:
            self._journal.close()
        return self._restored

    def _for_each(self, entries: list[Entry], work: Callable[[Entry], None]) -> None:
        """One file's error must not keep the others from coming back."""
        for entry in entries:
            try:
                with only_run_at(entry.path):
                    work(entry)
            except OSError as error:
                self._restored.error = self._restored.error or error
                sentence = f"{entry.path} could not be put back: {about_os_error(error)}."
                if entry.was.is_file:
                    sentence += f" Its original is {self._journal.content(entry)}"
                self._restored.doubts.setdefault(str(entry.path), sentence)

    def _is_as_it_was(self, entry: Entry) -> bool:
        now = _state_in_place(entry.path)
        return self._has_same_content(entry) and now._replace(inode=0) == entry.was._replace(inode=0)

    def _has_same_content(self, entry: Entry) -> bool:
        now = _state_in_place(entry.path)
        if not (now.is_file and entry.was.is_file):
            return now == entry.was
        content = self._journal.content(entry)
        # The time proves nothing: a write through a mapping need not change it.
        filecmp.clear_cache()
        with suppress(PermissionError):
            return content.samefile(entry.path) or filecmp.cmp(content, entry.path, shallow=False)
        return False

    def _is_scripts_work(self, entry: Entry) -> bool:
        now = _state_in_place(entry.path)
        if now.is_file and journals.is_held_open(entry.path):
            return False
        if any(other.was != entry.was for other in self._about_to_write(entry.path)):
            return False
        if now in entry.ours:
            return True
        others = self._journal.others_about(entry.path)
        return any(other.was == entry.was and now in other.ours for _, other in others)

    def _about_to_write(self, path: Path) -> list[Entry]:
        """The entries of runs whose script may have been told to go on, and not yet have opened the path."""
        found = []
        for journal, other in self._journal.others_about(path):
            if (other.is_changing or time.time() < other.replaced_at + _CALL_S) and journal.is_in_use():
                found.append(other)
        return found

    def _is_database_in_use(self, path: Path) -> bool:
        """By someone else, who may have written to none of the files that the script has touched."""
        beside = [Path(f"{path}{suffix}") for suffix in journals.DATABASE_SUFFIXES]
        return any(os.path.lexists(file) and file not in self._journal.newest for file in beside)

    def _unlock_folder(self, entry: Entry) -> None:
        now = _state_in_place(entry.path)
        if now.is_folder and not os.access(entry.path, os.W_OK | os.X_OK):
            entry.path.chmod(now.mode | stat.S_IRWXU)

    def _take_away(self, entry: Entry) -> None:
        path = entry.path
        now = _state_in_place(path)
        if now == ABSENT or (now.is_folder and (entry.was.is_folder or any(path.iterdir()))):
            return
        # The same inode gets its old content again, so that it keeps its owner, its other names and its readers.
        is_same_file = now.is_file and entry.was.is_file and now.inode == entry.was.inode
        was_only_renamed = now in self._originals and not is_same_file
        if (now.is_file or now.target) and not was_only_renamed and not self._has_same_content(entry):
            self._keep_scripts_version(path, now, as_copy=is_same_file)
        if is_same_file:
            return
        if entry.was != ABSENT:
            entry.ours = [*entry.ours, ABSENT]
            # Without this line, a kill just now means that the original is named and not put back.
            with suppress(OSError):
                self._journal.save(entry)
        if now.is_folder:
            path.rmdir()
        else:
            path.unlink()

    def _keep_scripts_version(self, path: Path, now: State, *, as_copy: bool) -> None:
        kept = self._place_for(path)
        try:
            kept.parent.mkdir(parents=True, exist_ok=True)
            if ".original" in kept.name:
                kept = _free_name(kept)
            # It may be there from an earlier start of the script.
            kept.unlink(missing_ok=True)
            if now.target:
                kept.symlink_to(now.target)
            elif as_copy:
                self._journal.copy(path, kept)
            else:
                self._journal.link_or_copy(path, kept)
            self._restored.moved += 1
        except OSError:
            # The user's original matters more than the output of a few steps. The summary gives this number.
            self._restored.dropped += 1

    def _bring_back(self, entry: Entry) -> None:
        path = entry.path
        was = entry.was
        now = _state_in_place(path)
        if was == ABSENT or not _is_real_folder(path.parent):
            return
        if was.is_file and now.is_file and now.inode == was.inode:
            self._write_back(entry)
        elif now != ABSENT:
            return
        elif was.is_file and self._about_to_write(path):
            # That write must not reach the inode that both journals hold.
            self._journal.copy(self._journal.content(entry), path)
        elif was.is_file:
            self._journal.link_or_copy(self._journal.content(entry), path)
        elif was.is_folder:
            path.mkdir()
        elif was.target:
            path.symlink_to(was.target)
        else:
            os.mknod(path, was.mode)
        if was.is_file:
            if state_of(path).mode != was.mode:
                path.chmod(was.mode)
            # Another size means that someone has gone on writing to the original while it had no name here.
            if state_of(path).mtime_ns != was.mtime_ns and state_of(path).size == was.size:
                # Only a file's owner may set its time.
                with suppress(PermissionError):
                    os.utime(path, ns=(was.mtime_ns, was.mtime_ns))
            self._restored.put_back += 1

    def _write_back(self, entry: Entry) -> None:
        content = self._journal.content(entry)
        if self._has_same_content(entry):
            return
        if not os.access(entry.path, os.W_OK):
            entry.path.chmod(entry.was.mode | stat.S_IWUSR)
        try:
            with content.open("rb") as original, entry.path.open("r+b") as file:
                shutil.copyfileobj(original, file)
                file.truncate()
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _DISK_FULL:
                raise
            # On the journal's own disk, a link needs no space.
            entry.path.unlink()
            entry.ours = [ABSENT]
            self._journal.link_or_copy(content, entry.path)

    def _restore_folder_mode(self, entry: Entry) -> None:
        if entry.was.is_folder and _is_real_folder(entry.path):
            entry.path.chmod(entry.was.mode)

    def _name_if_changed(self, entry: Entry) -> None:
        path = entry.path
        if self._has_same_content(entry) or str(path).endswith("-shm"):
            return
        sentence = f"{path} is not as it was: someone else may have changed it too, and that is not undone."
        if entry.was.is_file:
            sentence += f" Its original is {self._keep_original(entry)}"
            database = self._journal.newest.get(database_of(path))
            if database and database.path != path and database.was.is_file:
                self._keep_original(database)
        elif entry.was.target:
            sentence += f" It was a link to {entry.was.target}"
        elif _state_in_place(path).is_folder and entry.was == ABSENT:
            return
        self._restored.doubts.setdefault(str(path), sentence)

    def _keep_original(self, entry: Entry) -> Path:
        kept = self._place_for(entry.path)
        content = self._journal.content(entry)
        kept = kept.with_name(f"{kept.name[-200:]}.original")
        kept.parent.mkdir(parents=True, exist_ok=True)
        if not (kept.is_file() and filecmp.cmp(content, kept, shallow=False)):
            kept = _free_name(kept)
            self._journal.link_or_copy(content, kept)
        return kept

    def _place_for(self, path: Path) -> Path:
        name = path.relative_to(self._project if path.is_relative_to(self._project) else "/")
        return self._journal.run_dir / KEPT_FOLDER / name


def _stays(entry: Entry) -> bool:
    """Python would only compile again what we put back."""
    is_compiled = entry.path.parent.name == "__pycache__" and entry.path.suffix == ".pyc"
    return entry.stays or (is_compiled and entry.was.is_file and os.path.lexists(entry.path))


def _is_real_folder(path: Path) -> bool:
    return os.path.realpath(path) == str(path) and path.is_dir()


def _state_in_place(path: Path) -> State:
    """A folder above it may have become a link, which leads to other files."""
    try:
        return state_of(path) if _is_real_folder(path.parent) else ABSENT
    except PermissionError:
        # This equals no state that was ever noted, so the path is left alone.
        return State(mode=1)


def _free_name(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}.{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))
