"""For `warm_program`: when a recorded process ends, or the job asks, packages are built for its live modules.

That happens in a fork, which has the modules as they are. The program's own process goes on or ends at once, so it
never sees a module half-traced, and a crash of a compiler costs it nothing. A process that uses a GPU cannot be
forked. It builds in place, while new calls wait.
"""

import ctypes
import dataclasses
import io
import json
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..building.recording import findings
from ..building.recording.findings import Findings, Request
from ..errors import CacheMismatch, Failed, about_os_error, one_line
from ..formats.files import only_writer, write_json
from ..process import events
from . import imports
from .compiler_hooks import records
from .messages import warn_about_fault

if TYPE_CHECKING:
    from ..building.recording.recorder import CallRecorder
    from ..building.recording.recording import Recording

_POLL_S = 0.1
_RUNNING_CALL_S = 60.0
_OMP_PAUSE_HARD = 2


def start_recorder(folder: str | Path, *, keeps_calls: bool) -> "CallRecorder":
    from ..building.recording.recorder import CallRecorder

    return CallRecorder(
        Path(folder), keeps_calls=keeps_calls, on_fault=lambda error: warn_about_fault("a call was not recorded", error)
    )


class BuildAtExit:
    """Made at the start of the process, so that a server finds our signal handler and not the default one."""

    def __init__(self, settings: str) -> None:
        self._request = Request(**json.loads(settings))
        self._folder = Path(self._request.folder)
        self._recorder: CallRecorder | None = None
        self._exit = os._exit
        self._start_process()
        os.register_at_fork(after_in_child=self._start_process)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_terminate)

    def _start_process(self) -> None:
        self._once = threading.RLock()
        self._is_due = False

    def start_recording(self) -> None:
        # They cannot be imported once the interpreter is ending.
        import concurrent.futures.process
        import concurrent.futures.thread  # noqa: F401

        self._recorder = start_recorder(self._folder, keeps_calls=True)
        self._recorder.on_first_call = self._on_first_call
        # Python and multiprocessing both call this last, which is not so for `atexit`.
        join_threads = threading._shutdown  # type: ignore[attr-defined]

        def shut_down() -> None:
            join_threads()
            self._hand_over()

        def exit_now(code: int) -> None:
            self._hand_over()
            self._exit(code)

        threading._shutdown, os._exit = shut_down, exit_now  # type: ignore[attr-defined, assignment]

    def _on_first_call(self) -> None:
        self._is_due = True
        threading.Thread(target=self._wait_for_stop, daemon=True).start()

    def _wait_for_stop(self) -> None:
        while self._folder.exists() and not (self._folder / findings.STOP).exists():
            time.sleep(_POLL_S)
        self._hand_over()

    def _on_terminate(self, number: int, _: Any) -> None:
        self._hand_over()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _hand_over(self) -> None:
        with self._once:
            if not self._is_due or not self._recorder or not self._folder.exists():
                return
            self._is_due = False
            with records.not_fatal("this process got no packages"), self._recorder.paused(_RUNNING_CALL_S):
                recording = self._recorder.recording
                recording.saved_in_imports_s = imports.saved_s
                name = self._recorder.log.path.with_suffix("")
                if recording.uses_accelerator or not self._build_in_fork(recording, name):
                    write_json(name.with_suffix(findings.NOTICE), {"pid": os.getpid(), "is_fork": False})
                    self._build(recording, name)
            # A worker ends without Python's exit steps, and what a deleted module holds must be freed before that.
            self._recorder.forget_calls()

    def _build_in_fork(self, recording: "Recording", name: Path) -> bool:
        # OpenMP's threads do not survive a fork, and it must know that.
        if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_HARD)
        try:
            middle = os.fork()
        except (OSError, RuntimeError):
            # There is not enough memory, or this Python does not fork while it ends.
            return False
        if middle:
            with suppress(ChildProcessError):
                os.waitpid(middle, 0)
            return True
        # Forked twice, so that the program has no child that it does not know of.
        try:
            os.setsid()
            _let_go_of_files(name.with_suffix(findings.OUTPUT))
            if builder := os.fork():
                write_json(name.with_suffix(findings.NOTICE), {"pid": builder, "is_fork": True})
            else:
                for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
                    signal.signal(number, signal.SIG_DFL)
                signal.set_wakeup_fd(-1)
                threading.Thread(target=self._end_with_job, daemon=True).start()
                while not (self._folder / findings.GO).exists():
                    time.sleep(_POLL_S)
                self._build(recording, name)
        except BaseException:  # noqa: BLE001 - this copy must never return into the program
            traceback.print_exc()
        finally:
            self._exit(0)

    def _end_with_job(self) -> None:
        while self._folder.exists() and Path(f"/proc/{self._request.job_pid}").exists():
            time.sleep(_POLL_S * 5)
        os.killpg(0, signal.SIGKILL)

    def _build(self, recording: "Recording", name: Path) -> None:
        from ..building.recording.builder import Builder

        assert self._recorder
        records.stop()
        for variable, value in self._request.build_variables.items():
            os.environ.pop(variable, None)
            if value is not None:
                os.environ[variable] = value
        # Compilers use pools of threads, which refuse work once the interpreter is ending.
        vars(threading)["_SHUTTING_DOWN"] = vars(sys.modules["concurrent.futures.thread"])["_shutdown"] = False
        # One process at a time, so that none disturbs another's timing.
        with only_writer(self._folder / "lock", lambda text: None), self._recorder.not_recording():
            # Progress is no count: the job must get each message, and in order. So it has a file of its own.
            events.connect(os.open(name.with_suffix(findings.EVENTS), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
            try:
                found = Builder(recording, self._request).run()
            except (Failed, CacheMismatch) as error:
                found = Findings(error=str(error))
            except Exception as error:  # noqa: BLE001 - the traceback goes to the log, and the cause to the user
                traceback.print_exc()
                found = Findings(error=about_os_error(error) if isinstance(error, OSError) else one_line(error))
            write_json(name.with_suffix(findings.FINDINGS), dataclasses.asdict(found))


def _let_go_of_files(output: Path) -> None:
    """The program's readers must see its pipes end, its ports must be free, and we must not flush its buffers."""
    nothing = os.open(os.devnull, os.O_RDWR)
    log = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        if descriptor not in (nothing, log):
            os.dup2(log if descriptor in (1, 2) else nothing, descriptor)
    # The old objects may hold text that the program will write itself.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((sys.stdout, sys.stderr)))
    sys.stdout = sys.stderr = io.TextIOWrapper(io.FileIO(log, "a"), errors="backslashreplace", write_through=True)
