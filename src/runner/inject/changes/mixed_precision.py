"""The model's training calls under autocast in bfloat16. Its weights and its outputs stay in float32."""

from collections.abc import Callable
from typing import Any

from .change import Change, Proposal, Seen
from .outermost import around_training_calls


def _propose(seen: Seen) -> Proposal | None:
    if seen.is_16_bit or not seen.has_fast_bfloat16:
        return None
    source = f"with torch.autocast({seen.device!r}, torch.bfloat16):\n    output = model(...)"
    return Proposal(0.4 * max(seen.shares["compute"] - seen.shares["optimizer"], 0), seen.device, source)


def _install(device: str) -> None:
    import torch
    from torch.utils import _pytree as pytree

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    def under_autocast(module: Any, call: Callable[[], Any]) -> Any:
        with torch.autocast(device, torch.bfloat16):
            output = call()
        return pytree.tree_map_only(torch.Tensor, widened, output)

    around_training_calls(under_autocast)


BF16 = Change("bf16", _propose, _install, lowers_precision=True)
