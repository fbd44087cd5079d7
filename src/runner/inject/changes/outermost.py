"""Puts a function around the training calls of the script's outermost modules. It changes no module."""

import functools
import threading
from collections.abc import Callable
from typing import Any


def around_training_calls(handler: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """`handler` gets the module, and a function that makes the call."""
    import torch

    call, thread = torch.nn.Module.__call__, threading.local()

    def call_through_handler(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or getattr(thread, "is_inside", False) or not torch.is_grad_enabled():
            return call(self, *args, **kwargs)
        # Checkpointing calls parts of the model again during the backward pass.
        if torch._C._current_graph_task_id() != -1 or not any(weight.requires_grad for weight in self.parameters()):
            return call(self, *args, **kwargs)
        thread.is_inside = True
        try:
            return handler(self, functools.partial(call, self, *args, **kwargs))
        finally:
            thread.is_inside = False

    torch.nn.Module.__call__ = call_through_handler  # type: ignore[method-assign]
