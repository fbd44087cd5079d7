"""DDP with fewer and larger buckets, in which the gradients lie without a copy."""

import functools
import inspect
from typing import Any

from .change import Change, Proposal, Seen

_MIN_SHARE = 0.05


def _propose(seen: Seen) -> Proposal | None:
    if seen.world_size == 1 or seen.shares["exposed_comm"] < _MIN_SHARE:
        return None
    source = "DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=100)"
    return Proposal(0.25 * seen.shares["exposed_comm"], {"gradient_as_bucket_view": True, "bucket_cap_mb": 100}, source)


def _install(options: dict[str, Any]) -> None:
    import torch

    wrapper: Any = torch.nn.parallel.DistributedDataParallel
    start = wrapper.__init__

    @functools.wraps(start)
    def start_with_options(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(start).bind(*args, **kwargs)
        given.arguments.update(options)
        start(*given.args, **given.kwargs)

    wrapper.__init__ = start_with_options


DDP_BUCKETS = Change("ddp_buckets", _propose, _install)
