"""Settings of the whole process: its threads, its garbage collector, and two of torch's flags for a GPU."""

import atexit
import gc
import os
from collections.abc import Callable
from typing import Any

from .change import Change, Proposal, Seen

_MIN_GC_SHARE = 0.02
# With this much of a step between operators, they are too small to share out.
_SMALL_OPERATORS_SHARE = 0.3


def _after_first_step(action: Callable[[], Any]) -> None:
    """By then the script has set itself up."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    pending = [action]

    def after_step(*_: Any) -> None:
        while pending:
            pending.pop()()

    register_optimizer_step_post_hook(after_step)


def _propose_threads(seen: Seen) -> Proposal | str:
    if seen.device != "cpu":
        return "the script trains on an accelerator"
    threads = seen.cores
    if seen.threads < seen.cores:
        saving = 0.6 * seen.shares["compute"] * (1 - seen.threads / seen.cores)
    elif seen.threads > seen.cores:
        saving = 0.5 * seen.shares["compute"]
    elif seen.threads > 1 and seen.shares["host_wait"] > _SMALL_OPERATORS_SHARE:
        threads = seen.threads // 2
        saving = 0.1 * seen.shares["compute"]
    else:
        return "the script has a thread for each core"
    return Proposal(saving, threads, f"torch.set_num_threads({threads})")


def _install_threads(torch: Any, threads: int) -> None:
    _after_first_step(lambda: _set_threads(torch, threads))


def _set_threads(torch: Any, threads: int) -> None:
    own_threads = torch.get_num_threads()
    torch.set_num_threads(threads)

    def restore() -> None:
        if torch.get_num_threads() == threads:
            torch.set_num_threads(own_threads)

    # OpenMP's threads do not survive a fork, and the child would wait for them for ever. With one thread it does not.
    if own_threads < threads:
        os.register_at_fork(after_in_child=restore)


def _propose_freezing(seen: Seen) -> Proposal | str:
    if seen.shares["gc"] < _MIN_GC_SHARE:
        return "garbage collection takes little time"
    return Proposal(seen.shares["gc"], True, "gc.collect()\ngc.freeze()  # after the first step")


def _freeze() -> None:
    gc.collect()
    gc.freeze()
    # Python's last collection is what closes the files that a script leaves open, and it skips frozen objects.
    atexit.register(gc.unfreeze)


def _propose_benchmark(seen: Seen) -> Proposal | str:
    if seen.device != "cuda" or not seen.has_convolutions:
        return "there are no convolutions on a GPU"
    return Proposal(0.1 * seen.shares["compute"], True, "torch.backends.cudnn.benchmark = True")


def _install_benchmark(torch: Any, _: Any) -> None:
    torch.backends.cudnn.benchmark = True


def _propose_tf32(seen: Seen) -> Proposal | str:
    if seen.device != "cuda" or seen.is_16_bit or not seen.has_fast_bfloat16:
        return "there is no float32 on a GPU that has TF32"
    return Proposal(0.3 * seen.shares["compute"], "high", 'torch.set_float32_matmul_precision("high")')


def _install_tf32(torch: Any, precision: str) -> None:
    torch.set_float32_matmul_precision(precision)


_START = (r"set_num_threads|cudnn\.benchmark", r"^(import|from) torch")
THREADS = Change("threads", _propose_threads, _install_threads, _START)
FREEZE_GC = Change("freeze_gc", _propose_freezing, lambda *_: _after_first_step(_freeze), (r"\.(step|train|fit)\(",))
CUDNN_BENCHMARK = Change("cudnn_benchmark", _propose_benchmark, _install_benchmark, _START)
TF32 = Change("tf32", _propose_tf32, _install_tf32, _START, lowers_precision=True)
