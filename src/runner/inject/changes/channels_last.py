"""Convolutions on tensors whose channels are next to each other in memory.

Only their inputs are converted. Converted weights would change the checkpoints, and safetensors refuses them.
"""

from typing import Any

from .change import Change, Proposal, Seen


def _propose(seen: Seen) -> Proposal | None:
    if not seen.has_convolutions:
        return None
    return Proposal(0.15 * seen.shares["compute"], True, "images = images.to(memory_format=torch.channels_last)")


def _install(_: Any) -> None:
    import torch

    convolve = torch.nn.Conv2d._conv_forward

    def convolve_channels_last(self: Any, images: Any, *args: Any) -> Any:
        # No trial has run the script's evaluation, in which a `view` may need the usual order.
        if self.training and images.dim() == 4:
            images = images.contiguous(memory_format=torch.channels_last)
        return convolve(self, images, *args)

    torch.nn.Conv2d._conv_forward = convolve_channels_last  # type: ignore[method-assign, assignment]


CHANNELS_LAST = Change("channels_last", _propose, _install)
