"""We stop the script early, so what it does to the user's files is undone.

A thread of ours answers the calls that `process/file_calls.py` holds. If we die, those calls fail, so the script can
do no harm without us.
"""

import errno
import os
import re
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from runner.errors import Failed, about_os_error
from runner.file_protection.journal import UNSAID_FILE, Journal
from runner.file_protection.put_back import Restored, put_back
from runner.formats.files import only_writer, write_text
from runner.formats.run_record import COMMON_FILES, LOCK_FILE
from runner.process import events
from runner.process.file_calls import FileCall, HeldCall, Unseen, adopt_orphans, hold_calls
from runner.stages.profile.capture.file_changes import FileChanges
from runner.stages.profile.result import TRACES_FOLDER

_T = TypeVar("_T")
# New files in these stay: they are downloads and compiled kernels. Files that were there are protected as anywhere.
_CACHES_AT_HOME = (".cache", ".config/miopen", ".triton", ".nv")
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "MPLCONFIGDIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "NUMBA_CACHE_DIR"),
)
_INDUCTORS_CACHE = re.compile(r"/torchinductor_[^/]*(/|$)")
_NO_USERS_FILE = re.compile(r"/(proc/|sys/|dev/(?!shm/))")
_SWEEP_S = 0.05

# Of all starts of the script in this job, as `Restored.doubts`.
doubts: dict[str, str] = {}


class Protection:
    """For one start of the script. `ours` are the runner's own files and folders that the script writes to."""

    def __init__(self, run_dir: Path, project: Path, ours: Sequence[Path], environment: Mapping[str, str]) -> None:
        self._project = project.resolve()
        self._journal = Journal(run_dir.resolve())
        self._guarded = {self._journal.run_dir / name for name in (*COMMON_FILES, LOCK_FILE, TRACES_FOLDER)}
        self._ours = tuple(f"{path.resolve()}/" for path in (*ours, run_dir / TRACES_FOLDER))
        home = Path(environment.get("HOME") or Path.home())
        caches = [home / name for name in _CACHES_AT_HOME]
        caches += [self._project / environment[name] for name in _CACHE_VARIABLES if environment.get(name)]
        # The script's own folder is no cache, wherever it lies.
        self._caches = [cache.resolve() for cache in caches if not self._project.is_relative_to(cache.resolve())]
        self._supervisor: threading.Thread | None = None
        self._has_ended = threading.Event()
        self._crash: Exception | None = None
        self._not_saved: str | None = None
        self._not_removed: str | None = None
        self.restored = Restored()
        # The runner asks us to end. The files must go back first.
        self.is_stopped = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """When the block ends, the script's processes must be gone."""
        events.send("files", are_back=False, doubts=list(doubts.values()))
        self._journal.start(self._project)
        before = signal.signal(signal.SIGTERM, self._stop)
        try:
            with only_writer(self._journal.folder, lambda text: None):
                try:
                    yield
                finally:
                    self._finish()
        finally:
            signal.signal(signal.SIGTERM, before)
            if self.is_stopped:
                signal.raise_signal(signal.SIGTERM)
        if self._crash:
            raise self._crash
        if self.restored.error:
            raise self.restored.error

    def _stop(self, *_: object) -> None:
        self.is_stopped = True

    def start(self, launch: Callable[[], _T]) -> _T:
        """A filter cannot be taken off again, so the script is launched by a thread that then ends."""
        with ThreadPoolExecutor(1) as thread:
            try:
                listener = thread.submit(hold_calls).result()
            except OSError as error:
                sentence = (
                    f"Your files are not protected, because this system does not let us watch the script's writes "
                    f"(seccomp: {error.strerror}). All that the script writes, replaces or deletes stays so."
                )
                if "kernel" not in doubts:
                    events.send("warn", text=sentence)
                doubts["kernel"] = sentence
            else:
                adopt_orphans(True)
                self._changes = FileChanges(self._journal, self._stays)
                self._supervisor = threading.Thread(target=self._supervise, args=[listener], daemon=True)
                self._supervisor.start()
            return thread.submit(launch).result()

    def raise_if_refused(self, *, has_crashed: bool) -> None:
        if self._not_saved:
            raise Failed(self._not_saved)
        # A script may well clear a folder that holds our directory, and ignore errors.
        if self._not_removed and has_crashed:
            raise Failed(self._not_removed)

    def _finish(self) -> None:
        if self._supervisor:
            self._has_ended.set()
            self._supervisor.join()
            self._changes.note_finished(has_ended=True)
            os.close(self._changes.events)
            adopt_orphans(False)
            doubts.update(self._changes.doubts)
        self.restored = put_back(self._journal)
        for subject, sentence in self.restored.doubts.items():
            # The first names the oldest original.
            doubts.setdefault(subject, sentence)
        if doubts:
            # If the runner has been killed, the next look at the run says this. On a full disk, the event must do.
            with suppress(OSError):
                write_text(self._journal.run_dir / UNSAID_FILE, "".join(f"{doubt}\n" for doubt in doubts.values()))
        events.send("files", are_back=True, doubts=list(doubts.values()))

    def _supervise(self, listener: int) -> None:
        poll = select.poll()
        poll.register(listener, select.POLLIN)
        poll.register(self._changes.events, select.POLLIN)
        swept_at = time.monotonic()
        try:
            while not self._has_ended.is_set():
                ready = dict(poll.poll(1000 * _SWEEP_S))
                if self._changes.events in ready:
                    self._changes.read_events()
                if ready.get(listener, 0) & select.POLLIN:
                    self._answer_next(listener)
                elif listener in ready:
                    # No process is left that has the filter.
                    poll.unregister(listener)
                if time.monotonic() > swept_at + _SWEEP_S:
                    self._changes.note_finished()
                    swept_at = time.monotonic()
        except Exception as error:  # noqa: BLE001 - the main thread raises it, once the files are back
            self._crash = error
        finally:
            os.close(listener)

    def _answer_next(self, listener: int) -> None:
        try:
            held = HeldCall(listener)
        except (FileNotFoundError, InterruptedError):
            return
        call = None
        try:
            call = held.read()
            if call and self._is_guarded(call):
                cause = "the profile's own directory is in there; hydra.run.dir chooses another"
                self._not_removed = f"the script may not remove {call.path}: {cause}"
                held.answer(errno.EACCES)
                return
            if call and not all(self._is_ignored(path) for path in (call.path, call.new_path) if path):
                self._changes.before(call)
        except Unseen as program:
            doubts[str(program)] = f"The script started {program}. What that wrote is not known, and not undone."
        except OSError as error:
            what = call.path if call else "a file whose name we cannot read"
            if not self._not_saved:
                cause = about_os_error(OSError(error.errno, error.strerror), self._journal.folder)
                self._not_saved = f"the script may not change {what}, since the original cannot be saved first: {cause}"
            held.answer(error.errno or errno.EIO)
            return
        held.answer(0)

    def _is_guarded(self, call: FileCall) -> bool:
        folder = self._journal.folder
        if call.action not in ("remove", "rename"):
            return False
        return call.path in self._guarded or folder in call.path.parents or folder.is_relative_to(call.path)

    def _is_ignored(self, path: Path) -> bool:
        return f"{path}/".startswith(self._ours) or bool(_NO_USERS_FILE.match(str(path)))

    def _stays(self, path: Path) -> bool:
        if "__pycache__" in (path.name, path.parent.name):
            # In a folder that the script has made, it goes with that folder.
            return Path(str(path).rpartition("/__pycache__")[0]) not in self._journal.newest
        if _INDUCTORS_CACHE.search(str(path)) or self._is_ignored(path):
            return True
        return any(path.is_relative_to(cache) or cache.is_relative_to(path) for cache in self._caches)
