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


def unflatten(example: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """An output with the structure of `example` that holds these tensors."""
    return _refill(example, iter(tensors))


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
