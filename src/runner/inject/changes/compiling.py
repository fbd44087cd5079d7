"""`torch.compile` on the model. It is compiled in place, so its checkpoints keep their keys."""

from collections.abc import Callable
from typing import Any

from .change import Change, Proposal, Seen
from .outermost import around_training_calls


def _propose(seen: Seen) -> Proposal | None:
    if seen.is_compiled:
        return None
    # On a CPU the time is in matrix products and convolutions, which stay as they are.
    saving = 0.3 * seen.shares["host_wait"] + seen.shares["kernel_wait"]
    saving += (0.03 if seen.device == "cpu" else 0.2) * seen.shares["compute"]
    return Proposal(saving, True, "torch._inductor.config.fallback_random = True\nmodel.compile()")


def _install(_: Any) -> None:
    around_training_calls(_compiled)


def _compiled(module: Any, call: Callable[[], Any]) -> Any:
    if module._compiled_call_impl is None and module._modules:
        import torch._inductor.config

        # Otherwise dropout draws other numbers.
        torch._inductor.config.fallback_random = True
        module.compile()
    return call()


COMPILE = Change("compile", _propose, _install, start_up_s=45.0)
