"""What is changed in torch, so that the script need not be."""

import functools
import os
import socket
import weakref
from collections.abc import Callable
from typing import Any

from ..intercept import patch
from .recorder import StepRecorder

# Another optimizer is followed once it has made this many steps while the first made none.
_STEPS_TO_TAKE_OVER = 20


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
    state: dict[str, Any] = {"depth": 0, "first": lambda: None, "passed_over": 0, "in_backward": None}
    steps_of: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def is_in_backward() -> bool:
        return bool(torch._C._current_graph_task_id() != -1)

    def after_backward(*_: Any) -> None:
        if state["in_backward"] and not is_in_backward():
            state["in_backward"] = False
            recorder.tick()

    def stepped(optimizer: Any) -> None:
        if is_in_backward():
            # An optimizer for each weight, stepped from a hook. The profiler would crash if it advanced here.
            if state["in_backward"] is None:
                watch(torch.autograd, "backward", after=after_backward)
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
        recorder.modules.give_way_to_optimizer()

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
