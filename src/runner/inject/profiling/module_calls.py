"""Calls of modules: as steps where there is no optimizer, and as ranges in the trace.

`Module._call_impl` is replaced only while it is needed, because a global hook would change what torch.compile makes.
"""

import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..intercept import after_import
from .host_watch import ScriptFacts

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
