"""A module's output as a flat list of tensors, which is all that a package returns, and back again."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from . import caches

# Numbers may follow the input's size, so they travel as tensors. Other plain values are taken from an eager call.
_NUMBER_TYPES = {int: torch.int64, torch.SymInt: torch.int64, float: torch.float64, torch.SymFloat: torch.float64}
_CONSTANT_TYPES = (type(None), bool, str, bytes, torch.dtype, torch.device)


class Result(NamedTuple):
    """What a call gives: its output, and its key-value cache argument, which it has changed."""

    output: Any
    cache: Any = None


def result_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Result:
    return Result(function(*args, **kwargs), caches.among(args, kwargs))


def flatten(output: Any) -> list[torch.Tensor]:
    """The tensors of a key-value cache come last, and once."""
    tensors, cache = _tensors_and_cache(output)
    if cache is None:
        return tensors
    try:
        return [*tensors, *caches.contents(cache).tensors.values()]
    except caches.Unsupported as cause:
        raise TypeError(f"the output holds {cause}, which a package cannot return") from None


def without_cache(output: Any) -> list[torch.Tensor]:
    return _tensors_and_cache(output)[0]


def _tensors_and_cache(output: Any) -> tuple[list[torch.Tensor], Any]:
    tensors, cache = [], None
    for leaf in _leaves(output):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif type(leaf) in _NUMBER_TYPES:
            tensors.append(torch.scalar_tensor(leaf, dtype=_NUMBER_TYPES[type(leaf)]))
        elif caches.is_cache(leaf) and (cache is None or cache is leaf):
            cache = leaf
        elif not isinstance(leaf, _CONSTANT_TYPES):
            raise TypeError(f"the output holds a {type(leaf).__name__}, which a package cannot return")
    return tensors, cache


def _leaves(output: Any) -> Iterator[Any]:
    for leaf in pytree.tree_leaves(output, is_leaf=caches.is_cache):
        if dataclasses.is_dataclass(leaf):
            yield from _leaves(list(_fields(leaf).values()))
        else:
            yield leaf


class Template:
    """A result's structure and plain values, without its tensors. `orders` are the manifest's `output_orders`."""

    def __init__(
        self, example: Result, orders: Sequence[list[int] | None], passed_through: Collection[int] = ()
    ) -> None:
        self._passed_through = passed_through
        self._orders = orders if any(orders) else None
        # The positions among the flat outputs.
        self.with_gradients = [at for at, tensor in enumerate(flatten(example)) if tensor.requires_grad]
        tensors, cache = _tensors_and_cache(example)
        self._tensor_count, self._cache = len(tensors), None
        if cache is not None:
            self._cache = caches.copy_with(cache, dict.fromkeys(caches.contents(cache).tensors, torch.zeros(())))
        zeros = (torch.zeros((), dtype=tensor.dtype) for tensor in tensors)
        self._example = _refill(example.output, zeros, self._cache)
        leaves, self._structure = pytree.tree_flatten(self._example, is_leaf=caches.is_cache)
        self._has_only_tensors = all(isinstance(leaf, torch.Tensor) for leaf in leaves)

    @property
    def description(self) -> str:
        """Equal for two outputs that differ only in their tensors and numbers."""
        return repr(self._example)

    def in_order(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """The engine's results, in memory like eager's."""
        tensors = list(map(_in_order, tensors, self._orders)) if self._orders else tensors
        for position in range(self._tensor_count):
            # Memory that an engine has allocated cannot be resized.
            if position not in self._passed_through and not tensors[position].untyped_storage().resizable():
                tensors[position] = tensors[position].clone()
        return tensors

    def fill(self, tensors: Sequence[torch.Tensor], cache: Any) -> Any:
        """The output. It also updates `cache`, which is the call's own, or None if the module makes one."""
        if self._cache is not None:
            cache = caches.copy_with(self._cache, {}) if cache is None else cache
            caches.store(cache, self._cache, iter(tensors[self._tensor_count :]))
        if self._has_only_tensors:
            return self._structure.unflatten(tensors[: self._tensor_count])
        return _refill(self._example, iter(tensors), cache)


def _in_order(tensor: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    """Some engines give only contiguous tensors, and a later `view` of the program may need eager's strides."""
    if order is None or tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _refill(example: Any, tensors: Iterator[torch.Tensor], cache: Any) -> Any:
    def replace(leaf: Any) -> Any:
        if caches.is_cache(leaf):
            return cache
        if isinstance(leaf, torch.Tensor):
            return next(tensors)
        if type(leaf) in _NUMBER_TYPES:
            return next(tensors).item()
        if not dataclasses.is_dataclass(leaf):
            return leaf
        refilled = copy.copy(leaf)
        for name, value in _fields(leaf).items():
            object.__setattr__(refilled, name, _refill(value, tensors, cache))
        return refilled

    return pytree.tree_map(replace, example, is_leaf=caches.is_cache)


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
