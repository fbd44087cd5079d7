"""What is changed in torch, so that the script need not be: its optimizers, its profiler, and the calls of modules."""

import functools
import os
import shutil
import socket
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...formats.files import replacing
from ..intercept import after_import, patch
from .host_watch import ScriptFacts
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


if TYPE_CHECKING:
    from .recorder import StepRecorder

# Without `step_module`, the first outermost module that is called this often is taken for the step.
_CALLS_TO_BE_THE_STEP = 3


class _Depth(threading.local):
    calls = 0
    steps = 0


class ModuleCalls:
    def __init__(self, recorder: "StepRecorder") -> None:
        self._recorder = recorder
        self._torch = recorder.torch
        self._original = recorder.torch.nn.Module._call_impl
        self._chosen: str | None = recorder.job["profile"]["step_module"]
        self._step_class = self._chosen
        # How often each class was called from outside any module.
        self.seen: Counter[str] = Counter()
        self._follows = self._marks = False
        self._depth = _Depth()
        self._labels: dict[int, str] = {}

    def follow(self) -> None:
        self._follows = True
        self._update()
        if self._chosen:
            # A program may call `forward` itself.
            from ...packages.forwards import Wrappers

            def around_forward(module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
                if type(module).__name__ != self._chosen:
                    return forward(module, *args, **kwargs)
                return self._as_step(lambda: forward(module, *args, **kwargs))

            Wrappers(around_forward).wrap_new_modules(lambda kind: kind.__name__ == self._chosen)

    def guess_steps(self, guess: str | None) -> None:
        """Drops the steps of another guess. Those were only an evaluation or a check before the training."""
        self._follows = False
        self._update()
        status = self._recorder.status
        if status.get("guessed_module") not in (None, guess):
            self._recorder.discard()
            status.update(updates=0, step=0)
        status["guessed_module"] = guess

    def mark_calls(self, is_on: bool) -> None:
        # Compiled code guards on the method, and would be compiled again.
        dynamo = sys.modules.get("torch._dynamo.utils")
        self._marks = is_on and not (dynamo and dynamo.counters.get("frames"))
        self._update()

    def _update(self) -> None:
        wanted = self._replacement if self._follows or self._marks else self._original
        if self._torch.nn.Module._call_impl is not wanted:
            self._torch.nn.Module._call_impl = wanted

    @functools.cached_property
    def _replacement(self) -> Callable[..., Any]:
        original = self._original
        is_compiling = self._torch.compiler.is_compiling
        watched = self._watched

        def _call_impl(module: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(module, *args, **kwargs)
            return watched(module, args, kwargs)

        def hide_from_dynamo() -> None:
            """After a graph break, it would compile these as if they were part of the program."""
            ours = (self._watched, self._note_outermost, self._as_step, self._marked, ScriptFacts.note_call)
            for function in (_call_impl, *ours):
                self._torch._dynamo.eval_frame.skip_code(function.__code__)

        after_import("torch._dynamo", hide_from_dynamo)
        return _call_impl

    def _watched(self, module: Any, args: Any, kwargs: Any) -> Any:
        depth = self._depth
        name = type(getattr(module, "_modules", {}).get("_orig_mod", module)).__name__
        if self._follows and not depth.calls:
            self._note_outermost(module, name)
        if self._follows and name == self._step_class and (self._chosen or not depth.calls):
            return self._as_step(self._marked, module, args, kwargs)
        return self._marked(module, args, kwargs)

    def _note_outermost(self, module: Any, name: str) -> None:
        self.seen[name] += 1
        is_candidate = self._step_class is None and self.seen[name] >= _CALLS_TO_BE_THE_STEP
        if is_candidate and any(True for _ in module.parameters()):
            self._step_class = self._recorder.status["guessed_module"] = name
        self._recorder.save_now_and_then()

    def _as_step(self, call: Callable[..., Any], *arguments: Any) -> Any:
        self._depth.steps += 1
        try:
            output = call(*arguments)
        finally:
            self._depth.steps -= 1
        if not self._depth.steps and self._follows:
            # A guess must not end the program, which may yet train. The runner ends it if nothing else comes.
            self._recorder.tick(may_stop=bool(self._chosen) or self._recorder.are_all_done())
        return output

    def _marked(self, module: Any, args: Any, kwargs: Any) -> Any:
        self._depth.calls += 1
        try:
            if not self._marks:
                return self._original(module, *args, **kwargs)
            self._recorder.facts.note_call(module, args, kwargs, is_outermost=self._depth.calls == 1)
            with self._torch._C._profiler._RecordFunctionFast(self._labels.get(id(module)) or self._label(module)):
                return self._original(module, *args, **kwargs)
        finally:
            self._depth.calls -= 1

    def _label(self, root: Any) -> str:
        for path, module in root.named_modules():
            self._labels.setdefault(id(module), f"nn.Module: {type(module).__name__}@{path}".replace('"', "'"))
        return self._labels[id(root)]
