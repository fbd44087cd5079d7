"""Keeps the journal true while the script runs, and tells the script's changes from those of other programs.

We hear of each of the script's calls before it happens, so we know which inotify events it will cause. Once they have
come, the path's state is noted as the script's work. An event or a state that we did not expect is someone else's.
"""

import ctypes
import errno
import os
import stat
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from runner.file_protection import journal as journals
from runner.file_protection.journal import ABSENT, Entry, Journal, State, database_of, state_of
from runner.formats.merging import is_sqlite
from runner.process.file_calls import LIBC, FileCall, checked

# From linux/inotify.h.
_ATTRIB = 0x4
_CLOSE_WRITE = 0x8
_MOVED_FROM = 0x40
_MOVED_TO = 0x80
_CREATE = 0x100
_DELETE = 0x200
_OVERFLOW = 0x4000
_EXCL_UNLINK = 0x4000000
_CHANGES = _CLOSE_WRITE | _MOVED_FROM | _MOVED_TO | _DELETE
_EVENTS = _CHANGES | _CREATE | _ATTRIB
# struct inotify_event: wd, mask, cookie, len.
_EVENT = struct.Struct("=iIII")
_RENAME_NOREPLACE = 1
_RENAME_EXCHANGE = 2
# A call that fails causes no event, so we do not wait for ever.
_EVENT_WAIT_S = 3.0
# The event of a close comes a moment before the kernel lets go of the file.
_CLOSE_WAIT_S = 0.5
_COLLISION_S = 0.1


@dataclass
class _Change:
    """One that the script has begun."""

    awaited: Counter[int] = field(default_factory=Counter)
    deadline: float = 0.0
    is_overdue: bool = False
    file_watch: int = -1
    # What a renaming will leave at the path.
    becomes: State | None = None
    # Another run's events may be taken for ours, so they do not show that it has ended before this time.
    earliest_end: float = 0.0

    def collide(self) -> None:
        """One of two runs has put a new inode at the path. A close of the old one causes no event."""
        self.awaited[_CLOSE_WRITE] = 0
        self.earliest_end = time.monotonic() + _COLLISION_S


class FileChanges:
    def __init__(self, journal: Journal, stays: Callable[[Path], bool]) -> None:
        """`stays` says whether a new file at a path is left there."""
        self._journal = journal
        self._stays = stays
        self.events = checked(LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._folders: dict[int, Path] = {}
        self.unfinished: dict[Path, _Change] = {}
        self.doubts: dict[str, str] = {}

    def before(self, call: FileCall) -> None:
        """If this raises, the call must not happen."""
        with journals.only_run_at(call.new_path or call.path):
            self.read_events()
            writers = self._writers(call.path)
            try:
                self._before(call)
            except FileNotFoundError:
                # Another process has removed the file just now. The script's call must go on as if it came later.
                if call.path in self.unfinished:
                    self.unfinished[call.path].awaited[_CLOSE_WRITE] = writers
                self._before(call)

    def _before(self, call: FileCall) -> None:
        path = call.path
        now = state_of(path)
        if call.action == "open":
            self._before_open(path, now, call.flags)
        elif call.action == "make":
            if now == ABSENT and _may_change(path.parent):
                self._begin(path, _CREATE)
        elif now == ABSENT or stat.S_ISSOCK(now.mode):
            return
        elif call.new_path:
            self._before_rename(path, call.new_path, call.flags)
        elif call.action == "remove":
            if _may_change(path.parent) and not (now.is_folder and any(path.iterdir())):
                self._begin(path, _DELETE, destroys=True, becomes=ABSENT)
                self.unfinished[path].awaited[_CLOSE_WRITE] = 0
        elif call.action == "cut":
            if now.is_file and _may_change(path):
                self._spare_original(self._begin(path, _ATTRIB, destroys=True), is_emptied=False)
        elif call.action == "mode or time" or path in self._journal.newest:
            # `cp -a` sets the mode through an extended attribute.
            self._begin(path, _ATTRIB)
        else:
            self.doubts[str(path)] = f"{path} may have another owner or other extended attributes than before."

    def _before_open(self, path: Path, now: State, flags: int) -> None:
        is_writing = flags & (os.O_WRONLY | os.O_RDWR)
        if now == ABSENT and flags & os.O_CREAT and _may_change(path.parent):
            entry = self._begin(path, _CLOSE_WRITE if is_writing else _CREATE)
            if flags & os.O_APPEND and not journals.is_local(path.parent):
                self._give_up(entry)
            return
        is_emptied = bool(flags & os.O_TRUNC)
        will_fail = flags & os.O_CREAT and flags & os.O_EXCL
        if not now.is_file or will_fail or not (is_writing or is_emptied) or not _may_change(path):
            return
        is_first_writer = path not in self.unfinished
        destroys = is_emptied or (not flags & os.O_APPEND and not _is_written_by_many(path))
        entry = self._begin(path, _CLOSE_WRITE if is_writing else _ATTRIB, destroys=destroys)
        if is_first_writer and entry.ours == [entry.was] and now == entry.was:
            is_held = journals.is_held_open(path)
            # Where we cannot know, a file that is added to may well be a shared one.
            if is_held or (is_held is None and not is_emptied):
                self._give_up(entry)
        self._spare_original(entry, is_emptied=is_emptied)
        self._keep_closes_apart(path)

    def _before_rename(self, old: Path, new: Path, flags: int) -> None:
        target = state_of(new)
        if old == new or not _may_change(old.parent) or not _may_change(new.parent):
            return
        if new.is_relative_to(old) or old.parent.stat().st_dev != new.parent.stat().st_dev:
            return
        moves = list(_moves(old, new))
        if flags & _RENAME_EXCHANGE:
            moves += _moves(new, old)
        elif (target != ABSENT and flags & _RENAME_NOREPLACE) or (target.is_folder and any(new.iterdir())):
            return
        # The files in a folder move without an event, so we say now what will be where.
        arrivals = {to: state_of(source) for source, to in moves}
        writers = {to: self._writers(source) for source, to in moves}
        for path in dict.fromkeys(path for move in moves for path in move):
            self._begin(path, None, destroys=True, becomes=arrivals.get(path, ABSENT))
            self.unfinished[path].awaited[_CLOSE_WRITE] = writers.get(path, 0)
        for source, to in moves:
            if source in (old, new):
                self.unfinished[source].awaited[_MOVED_FROM] += 1
                self.unfinished[to].awaited[_MOVED_TO] += 1
            elif not writers[to]:
                self.unfinished.pop(source, None)
                self.unfinished.pop(to, None)
            if arrivals[to].is_folder:
                self._watch(source, known_as=to)

    def _writers(self, path: Path) -> int:
        return self.unfinished[path].awaited[_CLOSE_WRITE] if path in self.unfinished else 0

    def _begin(self, path: Path, event: int | None, *, destroys: bool = False, becomes: State | None = None) -> Entry:
        """`destroys` says that what is at the path may be gone afterwards."""
        is_watched = self._watch(path.parent, known_as=path.parent)
        self._note_if_finished(path)
        entry = self._entry_for(path, destroys)
        if not is_watched:
            entry.ours = []
        if entry.ours and becomes is not None:
            entry.ours = [*entry.ours, becomes]
        entry.is_changing = event == _CLOSE_WRITE or self._writers(path) > 0
        if destroys:
            entry.replaced_at = time.time()
        self._journal.save(entry)
        change = self.unfinished.setdefault(path, _Change())
        change.deadline = time.monotonic() + _EVENT_WAIT_S
        change.is_overdue = False
        change.becomes = becomes
        if event:
            change.awaited[event] += 1
        return entry

    def _entry_for(self, path: Path, destroys: bool) -> Entry:
        entry = self._journal.newest.get(path)
        now = state_of(path)
        if entry and entry.ours and path in self.unfinished and not self.unfinished[path].earliest_end:
            return entry
        if entry and (now in entry.ours or (now == entry.was and not self._writers(path))):
            entry.ours = [now]
            return entry
        if of_another_run := self._join_another_run(path, now, entry, destroys):
            return of_another_run
        if entry and entry.ours and path in self.unfinished:
            return entry
        # Someone else's version gets an entry of its own before it is lost. A database's log has no use by itself.
        if entry is None or (destroys and not _is_beside_database(path)):
            return self._journal.add(path, now, path, stays=now == ABSENT and self._stays(path))
        entry.ours = []
        return entry

    def _join_another_run(self, path: Path, now: State, entry: Entry | None, destroys: bool) -> Entry | None:
        """If what is there is another profile's work, the user's original is the one that that run has."""
        for journal, theirs in self._journal.others_about(path):
            # That run may end at any moment. It has then put the original back.
            with suppress(FileNotFoundError):
                is_being_written = destroys and theirs.ours and theirs.is_changing and journal.is_in_use()
                if now in theirs.ours or is_being_written:
                    if entry is None or entry.was != theirs.was:
                        entry = self._journal.add(path, theirs.was, journal.content(theirs), stays=theirs.stays)
                    entry.ours = [now]
                    if is_being_written and now.is_file:
                        # Otherwise both scripts would write to one inode, and neither could call it its own.
                        self._put_stand_in(entry, is_emptied=False)
                        self.unfinished[path].collide()
                    return entry
        return None

    def _spare_original(self, entry: Entry, *, is_emptied: bool) -> None:
        """The file is about to be written in place. That must reach neither the journal nor the file's other names."""
        path = entry.path
        facts = path.stat()
        if facts.st_nlink == 1:
            return
        content = self._journal.content(entry)
        is_original = entry.was.is_file and entry.was.inode == facts.st_ino
        if not is_original:
            self._put_stand_in(entry, is_emptied=is_emptied)
        elif content.samefile(path):
            # An empty file is often a lock, which must stay one inode for all who use it.
            is_worth_it = (is_emptied and facts.st_size > 0) or facts.st_nlink > 2
            if is_worth_it and _may_change(path.parent) and journals.is_held_open(path, also_for_reading=True) is False:
                self._put_stand_in(entry, is_emptied=is_emptied)
            else:
                self._journal.copy(path, content)

    def _put_stand_in(self, entry: Entry, *, is_emptied: bool) -> None:
        """The script gets a new inode. For a checkpoint that it writes anew, that takes no time and no space."""
        path = entry.path
        if is_emptied:
            scratch = self._journal.scratch_beside(path)
            scratch.touch()
            scratch.chmod(path.stat().st_mode)
            scratch.replace(path)
        else:
            self._journal.copy(path, path)
        self.unfinished.setdefault(path, _Change()).awaited[_MOVED_TO] += 1

    def _watch(self, folder: Path, *, known_as: Path) -> bool:
        watch = LIBC.inotify_add_watch(self.events, os.fsencode(folder), _EVENTS | _EXCL_UNLINK)
        if watch >= 0:
            self._folders[watch] = known_as
            return True
        # A folder that does not exist yet is about to arrive by a renaming, and brings its watch along.
        return ctypes.get_errno() in (errno.ENOENT, errno.ENOTDIR)

    def _keep_closes_apart(self, path: Path) -> None:
        """The kernel merges equal events in a row, which would hide another program's close behind the script's.

        With a watch on the file too, each close is two different events.
        """
        self.unfinished[path].file_watch = LIBC.inotify_add_watch(self.events, os.fsencode(path), _CLOSE_WRITE)

    def read_events(self) -> None:
        touched = set()
        for watch, mask, name in _pending_events(self.events):
            if mask & _OVERFLOW:
                for path in self.unfinished:
                    self._give_up(self._journal.newest[path])
            if not name or (path := self._folders[watch] / name) not in self._journal.newest:
                continue
            change = self.unfinished.get(path)
            if mask == _CREATE and self._writers(path):
                self._keep_closes_apart(path)
            if change and change.awaited[mask & _EVENTS]:
                change.awaited[mask & _EVENTS] -= 1
                change.deadline = time.monotonic() + (_EVENT_WAIT_S if change.awaited.total() else _CLOSE_WAIT_S)
                touched.add(path)
            elif mask & _CLOSE_WRITE or (change and mask & _CHANGES):
                if not self._collides_with_a_run(path):
                    self._give_up(self._journal.newest[path])
                elif change and not mask & _CLOSE_WRITE:
                    change.collide()
        for path in touched:
            self._note_if_finished(path)

    def note_finished(self, *, has_ended: bool = False) -> None:
        """`has_ended` says that the script's processes are all gone."""
        self.read_events()
        for path, change in list(self.unfinished.items()):
            if has_ended:
                change.awaited.clear()
                change.deadline = 0.0
            self._note_if_finished(path)

    def _note_if_finished(self, path: Path) -> None:
        change = self.unfinished.get(path)
        if change is None:
            return
        is_late = time.monotonic() > change.deadline
        if not is_late and (change.awaited.total() or time.monotonic() < change.earliest_end):
            return
        entry = self._journal.newest[path]
        # First, so that nobody who writes after the next check is in it.
        now = state_of(path)
        is_held = journals.is_held_open(path)
        if is_held is not False and self._writers(path):
            change.deadline = time.monotonic() + _EVENT_WAIT_S
            return
        if is_held and not is_late:
            return
        if change.awaited.total() and not change.is_overdue:
            # The event may have come just now, after we read them. We read them once more before we go on.
            change.is_overdue = True
            return
        del self.unfinished[path]
        # This fails if there is no such watch, which is as good.
        LIBC.inotify_rm_watch(self.events, change.file_watch)
        entry.ours = [now] if entry.ours and not is_held else []
        if change.becomes and change.becomes.is_file and not is_held:
            # The event may have been another run's, so that the script's renaming is yet to come.
            entry.ours.append(change.becomes)
        entry.is_changing = False
        self._save_if_possible(entry)

    def _collides_with_a_run(self, path: Path) -> bool:
        """Whether another profile has just replaced the same original. Its events then mix with our script's."""
        was = self._journal.newest[path].was
        others = (theirs for _, theirs in self._journal.others_about(path) if theirs.was == was and theirs.ours)
        return any(time.time() < theirs.replaced_at + _CLOSE_WAIT_S for theirs in others)

    def _give_up(self, entry: Entry) -> None:
        """Someone else may have written to it."""
        if entry.ours:
            entry.ours = []
            self._save_if_possible(entry)

    def _save_if_possible(self, entry: Entry) -> None:
        """On a full disk, we still know it here. After a kill the state is then unknown, and the file stays."""
        with suppress(OSError):
            self._journal.save(entry)


def _may_change(path: Path) -> bool:
    """If not, the script's call is about to fail by itself."""
    return os.access(path, os.W_OK)


def _is_beside_database(path: Path) -> bool:
    return database_of(path) != path and database_of(path).is_file()


def _is_written_by_many(path: Path) -> bool:
    """Writers of such a file keep each other's data, so it needs no new copy each time that it is opened."""
    return is_sqlite(path) or bool(journals.is_held_open(path))


def _moves(old: Path, new: Path) -> Iterator[tuple[Path, Path]]:
    yield old, new
    if state_of(old).is_folder:
        for inner in old.iterdir():
            yield from _moves(inner, new / inner.name)


def _pending_events(descriptor: int) -> Iterator[tuple[int, int, str]]:
    with suppress(BlockingIOError):
        while data := os.read(descriptor, 2**16):
            offset = 0
            while offset < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                yield watch, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
