"""A module's output as a flat list of tensors, which is all that a package returns, and back again."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

# Numbers may follow the input's size, so they travel as tensors. Other plain values are taken from an eager call.
_NUMBER_TYPES = {int: torch.int64, torch.SymInt: torch.int64, float: torch.float64, torch.SymFloat: torch.float64}
_CONSTANT_TYPES = (type(None), bool, str, bytes, torch.dtype, torch.device)


def flatten(output: Any) -> list[torch.Tensor]:
    tensors = []
    for leaf in pytree.tree_leaves(output):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif type(leaf) in _NUMBER_TYPES:
            tensors.append(torch.scalar_tensor(leaf, dtype=_NUMBER_TYPES[type(leaf)]))
        elif dataclasses.is_dataclass(leaf):
            tensors += flatten(list(_fields(leaf).values()))
        elif not isinstance(leaf, _CONSTANT_TYPES):
            raise TypeError(f"the output holds a {type(leaf).__name__}, which a package cannot return")
    return tensors


class Template:
    """An output's structure and plain values, without its tensors. `orders` are the manifest's `output_orders`."""

    def __init__(self, example: Any, orders: Sequence[list[int] | None]) -> None:
        self._orders = orders if any(orders) else None
        self._example = _refill(example, (torch.zeros((), dtype=tensor.dtype) for tensor in flatten(example)))
        leaves, self._structure = pytree.tree_flatten(self._example)
        self._has_only_tensors = all(isinstance(leaf, torch.Tensor) for leaf in leaves)

    @property
    def description(self) -> str:
        """Equal for two outputs that differ only in their tensors and numbers."""
        return repr(self._example)

    def fill(self, tensors: Sequence[torch.Tensor]) -> Any:
        if self._orders:
            tensors = list(map(_in_order, tensors, self._orders))
        if self._has_only_tensors:
            return self._structure.unflatten(tensors)
        return _refill(self._example, iter(tensors))


def _in_order(tensor: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    """Some engines give only contiguous tensors, and a later `view` of the program may need eager's strides."""
    if order is None or tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _refill(example: Any, tensors: Iterator[torch.Tensor]) -> Any:
    def replace(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return next(tensors)
        if type(leaf) in _NUMBER_TYPES:
            return next(tensors).item()
        if not dataclasses.is_dataclass(leaf):
            return leaf
        refilled = copy.copy(leaf)
        for name, value in _fields(leaf).items():
            object.__setattr__(refilled, name, _refill(value, tensors))
        return refilled

    return pytree.tree_map(replace, example)


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
