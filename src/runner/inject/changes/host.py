"""The thread count and the garbage collector. Both are set after the first step, when the script has set itself up."""

import gc
from collections.abc import Callable
from typing import Any

from .change import Change, Proposal, Seen

_MIN_GC_SHARE = 0.02
# With this much of a step between operators, they are too small to share out.
_SMALL_OPERATORS_SHARE = 0.3


def _after_first_step(action: Callable[[], Any]) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    pending = [action]

    def after_step(*_: Any) -> None:
        while pending:
            pending.pop()()

    register_optimizer_step_post_hook(after_step)


def _propose_threads(seen: Seen) -> Proposal | None:
    if seen.device != "cpu":
        return None
    if seen.threads < seen.cores:
        threads, saving = seen.cores, 0.6 * seen.shares["compute"] * (1 - seen.threads / seen.cores)
    elif seen.threads > seen.cores:
        threads, saving = seen.cores, 0.5 * seen.shares["compute"]
    elif seen.threads > 1 and seen.shares["host_wait"] > _SMALL_OPERATORS_SHARE:
        threads, saving = seen.threads // 2, 0.1 * seen.shares["compute"]
    else:
        return None
    return Proposal(saving, threads, f"torch.set_num_threads({threads})")


def _install_threads(threads: int) -> None:
    import torch

    _after_first_step(lambda: torch.set_num_threads(threads))


def _propose_freezing(seen: Seen) -> Proposal | None:
    if seen.shares["gc"] < _MIN_GC_SHARE:
        return None
    return Proposal(seen.shares["gc"], True, "gc.collect()\ngc.freeze()  # after the first step")


def _freeze() -> None:
    gc.collect()
    gc.freeze()


THREADS = Change("threads", _propose_threads, _install_threads)
FREEZE_GC = Change("freeze_gc", _propose_freezing, lambda _: _after_first_step(_freeze))
