"""A graph reads and writes fixed addresses. This copies a call's tensors to them, and the results back out.

A decoder's cache has a new length in each step. So it is padded at its start to the length of a bucket, and the mask
hides the padding, as in a left-padded batch. The program's own cache never holds any of it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..caches import SELF, TOKENS
from ..inputs import CONTEXT, MASK, PAST, Inputs

_SMALLEST_BUCKET, _BUCKETS_IN_A_DOUBLING = 64, 4
_POSITIONS, _PLACE_IN_CACHE = "position_ids", "cache_position"


def can_pad(inputs: Inputs) -> bool:
    """A model that is not given its positions takes them from the cache's length, which the padding changes."""
    shapes = {spec.name: spec.shape for spec in inputs.tensors}
    others = [name for name, shape in shapes.items() if PAST in shape or CONTEXT in shape]
    is_known = all(name == MASK or str(name).startswith(SELF) for name in others)
    return is_known and _POSITIONS in shapes and shapes.get(MASK, [])[1:] == [CONTEXT]


def padded_length(past: int) -> int:
    """With the new token it fills a bucket. Some padding is always added, so each comparison with eager tests it."""
    step = max(_SMALLEST_BUCKET, 2 ** (past + 1).bit_length() // (2 * _BUCKETS_IN_A_DOUBLING))
    return ((past + 1) // step + 1) * step - 1


class Results(NamedTuple):
    """A cache's tensors of one shape are stacked, so that one copy takes them all."""

    single: dict[int, torch.Tensor]
    stacked: list[tuple[list[int], torch.Tensor]]

    def copies(self, padding: int) -> list[torch.Tensor]:
        found = {position: tensor.clone() for position, tensor in self.single.items()}
        for positions, stack in self.stacked:
            layers = stack[..., padding:, :].clone(memory_format=torch.contiguous_format)
            # Without `detach`, autograd would refuse a later write into one of these views.
            found.update(zip(positions, map(torch.Tensor.detach, layers.unbind()), strict=True))
        return [found[position] for position in sorted(found)]


class StaticBuffers:
    def __init__(self, names: Sequence[str | None], tensors: Sequence[torch.Tensor], padding: int) -> None:
        self._mask = names.index(MASK) if padding else None
        self._place = names.index(_PLACE_IN_CACHE) if padding and _PLACE_IN_CACHE in names else None
        cached = [position for position, name in enumerate(names) if padding and str(name).startswith(SELF)]
        self._stacks = []
        inputs: dict[int, torch.Tensor] = {}
        for positions in _by_shape(tensors, cached):
            batch, heads, tokens, size = tensors[positions[0]].shape
            stack = tensors[positions[0]].new_empty(len(positions), batch, heads, tokens + padding, size)
            self._stacks.append((positions, stack))
            inputs.update(zip(positions, stack.unbind(), strict=True))
        if self._mask is not None:
            mask = tensors[self._mask]
            inputs[self._mask] = mask.new_empty(len(mask), mask.shape[1] + padding)
        self._unpadded = [position for position in range(len(tensors)) if position not in inputs]
        inputs.update({position: torch.empty_like(tensors[position]) for position in self._unpadded})
        self.inputs = [inputs[position] for position in range(len(tensors))]

    def fill(self, tensors: Sequence[torch.Tensor], padding: int) -> None:
        for position in self._unpadded:
            self.inputs[position].copy_(tensors[position])
        for positions, stack in self._stacks:
            # A NaN from an earlier call would get through the mask.
            stack[..., :padding, :].zero_()
            stack[..., padding:, :].copy_(torch.stack([tensors[position] for position in positions]))
        if self._mask is not None:
            self.inputs[self._mask][:, :padding].zero_()
            self.inputs[self._mask][:, padding:].copy_(tensors[self._mask])
        if self._place is not None:
            self.inputs[self._place].add_(padding)

    def clear(self) -> None:
        for tensor in self.inputs:
            tensor.zero_()

    def results_of(self, outputs: Sequence[torch.Tensor]) -> Results:
        shapes = {
            (*stack.shape[1 : TOKENS + 1], stack.shape[TOKENS + 1] + 1, stack.shape[-1]) for _, stack in self._stacks
        }
        grown = [position for position, tensor in enumerate(outputs) if tuple(tensor.shape) in shapes]
        stacked = [(at, torch.stack([outputs[position] for position in at])) for at in _by_shape(outputs, grown)]
        return Results({position: tensor for position, tensor in enumerate(outputs) if position not in grown}, stacked)


def _by_shape(tensors: Sequence[torch.Tensor], positions: list[int]) -> list[list[int]]:
    groups = defaultdict(list)
    for position in positions:
        groups[tensors[position].shape, tensors[position].dtype].append(position)
    return list(groups.values())
