"""What is changed in torch, so that the script need not be, and giving way to a profiler that it starts itself."""

import functools
import os
import shutil
import socket
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...formats.files import replacing
from ..intercept import patch
from .recorder import StepRecorder
from .step_times import BACKWARD_PASSES

# Another optimizer is followed once it has made this many steps while the first made none.
_STEPS_TO_TAKE_OVER = 20
_PASSES_TO_BE_TRAINING = 3
# How often our schedule restarts after the script has profiled briefly. After that, the script's profiler is used.
_MAX_RESTARTS = 3


def watch(owner: Any, name: str, before: Any = None, after: Any = None) -> None:
    """Both callbacks get the call's positional and keyword arguments."""

    @patch(owner, name)
    def watched(*args: Any, original: Any, **kwargs: Any) -> Any:
        if before:
            before(args, kwargs)
        value = original(*args, **kwargs)
        if after:
            after(args, kwargs)
        return value


def follow_optimizer(recorder: StepRecorder) -> None:
    """The public post hook fires inside torch's own range of the step, and twice under ZeRO."""
    torch = recorder.torch
    optimizers = torch.optim.Optimizer
    state: dict[str, Any] = {
        "depth": 0,
        "first": lambda: None,
        "passed_over": 0,
        "in_backward": None,
        "backward_passes": 0,
    }
    steps_of: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def is_in_backward() -> bool:
        return bool(torch._C._current_graph_task_id() != -1)

    def after_backward(*_: Any) -> None:
        if is_in_backward():
            return
        state["backward_passes"] += 1
        if not recorder.status.get("has_optimizer") and state["backward_passes"] >= _PASSES_TO_BE_TRAINING:
            # The script updates its weights by hand, unless it makes an optimizer later.
            recorder.modules.guess_steps(BACKWARD_PASSES)
            recorder.tick()
        elif state["in_backward"]:
            state["in_backward"] = False
            recorder.tick()

    def stepped(optimizer: Any) -> None:
        if is_in_backward():
            # An optimizer for each weight, stepped from a hook. The profiler would crash if it advanced here.
            state["in_backward"] = True
            return
        if state["in_backward"] is not None:
            return
        state["passed_over"] += 1
        steps_of[optimizer] = steps_of.get(optimizer, 0) + 1
        if state["passed_over"] > _STEPS_TO_TAKE_OVER and not recorder.status["own_profiler"]:
            recorder.discard()
            state["first"] = lambda: None
            recorder.status.update(updates=0, step=steps_of[optimizer] - 1)
        if state["first"]() in (None, optimizer):
            if state["first"]() is None:
                recorder.note_optimizer(optimizer)
            state.update(first=weakref.ref(optimizer), passed_over=0)
            recorder.tick()

    def made(*_: Any) -> None:
        recorder.status["has_optimizer"] = True
        recorder.modules.guess_steps(None)

    @patch(optimizers, "profile_hook_step", is_static=True)
    def add_tick(step: Callable[..., Any], *, original: Any) -> Callable[..., Any]:
        ranged = original(step)

        @functools.wraps(ranged)
        def ticking(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            state["depth"] += 1
            try:
                value = ranged(optimizer, *args, **kwargs)
            finally:
                state["depth"] -= 1
            if state["depth"] == 0:
                stepped(optimizer)
            return value

        return ticking

    watch(optimizers, "__init__", after=made)
    watch(torch.autograd, "backward", after=after_backward)


def force_ddp_options(recorder: StepRecorder) -> None:
    forced = {name: value for name, value in recorder.job["profile"]["ddp"].items() if value is not None}
    if forced:
        watch(recorder.torch.nn.parallel.DistributedDataParallel, "__init__", lambda _, given: given.update(forced))


def stand_in_for_torchrun(recorder: StepRecorder) -> None:
    """A single process gets no rendezvous variables. Set sooner, they would change what accelerate does."""

    def alone(_: Any, given: dict[str, Any]) -> None:
        if given.get("world_size", 1) not in (1, -1):
            return
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        defaults = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({**defaults, **os.environ})

    if "RANK" not in os.environ and recorder.torch.distributed.is_available():
        watch(recorder.torch.distributed, "init_process_group", before=alone)


class ScriptProfiler:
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
        if matters and args[0] is not self._recorder.profiler and getattr(args[0], "enabled", True):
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
