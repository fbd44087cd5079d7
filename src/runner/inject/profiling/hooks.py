"""Putting the hooks into a process of the user's program, and giving way to a profiler that it starts itself."""

import atexit
import json
import shutil
import sys
from multiprocessing.util import Finalize, register_after_fork
from pathlib import Path
from typing import Any

from ...formats.files import replacing
from ..intercept import patch
from . import patches
from .observer import Observer, seed_everything
from .patches import watch
from .recorder import StepRecorder

# How often our schedule restarts after the script has profiled briefly. After that, the script's profiler is used.
_MAX_RESTARTS = 3


def install(recorder: StepRecorder) -> None:
    patches.force_ddp_options(recorder)
    if not recorder.job["profile"]["step_module"]:
        patches.follow_optimizer(recorder)
    if recorder.plan["is_trial"]:
        seed_everything(recorder.torch, recorder.job["seed"])
        recorder.observer = Observer(recorder.torch, recorder.status)
    else:
        recorder.modules.follow()
    recorder.facts.watch_loaders()
    recorder.theirs = _ScriptProfiler(recorder)
    # A forked process ends without `atexit`, and keeps only the finalizers that are made after the fork.
    register_after_fork(recorder, lambda _: Finalize(None, recorder.finish_and_save, exitpriority=0))


def install_in_descendant(settings: str) -> None:
    plan_file, backend = json.loads(settings)
    try:
        plan = json.loads(Path(plan_file).read_bytes())
    except FileNotFoundError:
        # The run has ended, and this process outlived it.
        return
    recorder = StepRecorder(plan, backend, is_first=False)
    install(recorder)
    recorder.save()
    print_error = sys.excepthook

    def note_and_print(kind: Any, error: BaseException, stack: Any) -> None:
        recorder.note_error(error)
        print_error(kind, error, stack)

    sys.excepthook = note_and_print
    atexit.register(recorder.finish_and_save)


class _ScriptProfiler:
    """Stops our profiler for the script's, and collects its traces. Two profilers at once crash Python."""

    def __init__(self, recorder: StepRecorder) -> None:
        self._recorder = recorder
        self._status = recorder.status
        self._profiler: Any = None
        self._last_exported: Any = None
        self._exported: list[Path] = []
        self._ended = False
        self._restarts = self._updates_before = 0
        torch = recorder.torch
        for kind in {recorder.api.profile, torch.profiler.profile}:
            watch(kind, "start", before=self._starting)
            watch(kind, "stop", after=self._stopped)
            self._export_through_our_folder(kind)
        watch(torch.profiler.profile, "_trace_ready", after=self._cycle_ended)
        watch(torch.autograd.profiler.profile, "__enter__", before=self._starting)
        watch(torch.autograd.profiler.profile, "__exit__", after=self._stopped)

    def _starting(self, args: Any, _: Any) -> None:
        matters = self._status["own_profiler"] or self._status["updates"] < self._recorder.window_end
        if matters and not self._recorder.in_our_call and getattr(args[0], "enabled", True):
            self._recorder.discard()
            self._status["own_profiler"] = True
            self._profiler = args[0]
            self._ended = False
            self._updates_before = self._status["updates"]

    def _saw_training(self) -> bool:
        return bool(self._status["updates"] > self._updates_before)

    def _stopped(self, args: Any, _: Any) -> None:
        if args[0] is not self._profiler:
            return
        self._ended = True
        # For example, the script only counted its model's FLOPs at the start.
        if not self._saw_training() and self._restarts < _MAX_RESTARTS:
            self._restarts += 1
            self._status.update(own_profiler=False, updates=0)
            for path in self._exported:
                path.unlink(missing_ok=True)
            self._profiler = None
            self._exported = []

    def _export_through_our_folder(self, kind: Any) -> None:
        """Ranks often export to one path, where each would overwrite the others' trace before we could copy it."""

        @patch(kind, "export_chrome_trace")
        def exporting(profiler: Any, path: Any, *args: Any, original: Any, **kwargs: Any) -> Any:
            if profiler is not self._profiler:
                return original(profiler, path, *args, **kwargs)
            self._last_exported = getattr(profiler, "profiler", None)
            folder = self._recorder.folder
            wanted = Path(path).absolute()
            if folder.parent in wanted.parents:
                self._exported.append(wanted)
                return original(profiler, path, *args, **kwargs)
            folder.mkdir(exist_ok=True)
            ours = folder / f"{len(self._exported)}.trace.json{'.gz' if wanted.suffix == '.gz' else ''}"
            self._exported.append(ours)
            value = original(profiler, str(ours), *args, **kwargs)
            if ours.is_file():
                with replacing(wanted) as scratch:
                    shutil.copyfile(ours, scratch)
            return value

    def _cycle_ended(self, args: Any, _: Any) -> None:
        """A handler that only prints a table saves nothing, and the next cycle would overwrite this one."""
        profiler = args[0]
        is_wanted = profiler is self._profiler and self._saw_training()
        if is_wanted and profiler.on_trace_ready and profiler.profiler is not self._last_exported:
            self._recorder.folder.mkdir(exist_ok=True)
            profiler.export_chrome_trace(str(self._recorder.folder / f"cycle{len(self._exported)}.trace.json"))

    def is_done(self) -> bool:
        in_folder = [path for path in self._recorder.folder.rglob("*.json*") if "trace" in path.name]
        return self._ended or max(len(self._exported), len(in_folder)) >= int(self._recorder.job["profiler"]["repeat"])

    def collect(self) -> None:
        self._recorder.folder.mkdir(exist_ok=True)
        results = getattr(getattr(self._profiler, "profiler", self._profiler), "kineto_results", None)
        if not self._exported and results is not None:
            # The script only printed a table.
            self._profiler.export_chrome_trace(str(self._recorder.folder / "trace.json"))
        self._status["recorded"] = bool(self._exported) or any(self._recorder.folder.iterdir())
