"""A library's `if` on the value of a tensor, as in dynamic RoPE: the graph has one branch, and checks for it."""

import sys
from collections import defaultdict
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode

from ...packages.guards.tracing.frames import origin_of

_MESSAGE = "the call takes another branch than the package"


class Branches(TorchFunctionMode):
    """First it watches real calls. In a trace, it then answers each `if` that has always gone the same way."""

    def __init__(self) -> None:
        super().__init__()
        self._outcomes: dict[Any, set[bool]] = defaultdict(set)
        self.checks = 0

    def are_checked_in(self, program: torch.export.ExportedProgram) -> bool:
        return sum(_MESSAGE in node.args for node in program.graph.nodes) == self.checks

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__bool__:
            return function(*args, **(kwargs or {}))
        frame: Any = sys._getframe()
        while frame.f_code.co_name == "__torch_function__":
            frame = frame.f_back
        outcomes = self._outcomes[frame.f_code, frame.f_lasti]
        (condition,) = args
        if not is_fake(condition):
            outcomes.add(bool(condition))
        # A user's own branch is more likely to go both ways, and each call on the other would be computed twice.
        elif len(outcomes) == 1 and origin_of(frame.f_code, frame.f_globals) != "user":
            (outcome,) = outcomes
            # Without a message, export would remove it as dead code.
            torch._assert_async(condition.bool() == outcome, _MESSAGE)
            self.checks += 1
            return outcome
        return bool(condition)
