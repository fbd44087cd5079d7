"""A module's output as a flat list of tensors, which is all that an engine returns, and back again."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils import _pytree as pytree
from torch.utils.hooks import unserializable_hook

from . import kv_cache
from .call import FallBack
from .weights import copy_of

# Numbers may follow the input's size, so they travel as tensors. Other plain values are taken from an eager call.
_NUMBER_TYPES = {int: torch.int64, torch.SymInt: torch.int64, float: torch.float64, torch.SymFloat: torch.float64}
_CONSTANT_TYPES = (type(None), bool, str, bytes, torch.dtype, torch.device)
# ("output", its position), ("input", its path) or ("read", its position among the reads).
Source = tuple[str, Any]


class Result(NamedTuple):
    """What a call gives: its output, and its key-value cache argument, which it has changed."""

    output: Any
    cache: Any = None


def result_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Result:
    return Result(function(*args, **kwargs), kv_cache.among(args, kwargs))


def flatten(output: Any) -> list[torch.Tensor]:
    """The tensors of a key-value cache come last, and once."""
    tensors, cache = _tensors_and_cache(output)
    if cache is None:
        return tensors
    try:
        return [*tensors, *kv_cache.contents(cache).tensors.values()]
    except kv_cache.Unsupported as cause:
        raise TypeError(f"the output holds {cause}, which a package cannot return") from None


def without_cache(output: Any) -> list[torch.Tensor]:
    return _tensors_and_cache(output)[0]


def _tensors_and_cache(output: Any) -> tuple[list[torch.Tensor], Any]:
    tensors = []
    cache = None
    for leaf in _leaves(output):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif type(leaf) in _NUMBER_TYPES:
            tensors.append(torch.scalar_tensor(leaf, dtype=_NUMBER_TYPES[type(leaf)]))
        elif kv_cache.is_cache(leaf) and (cache is None or cache is leaf):
            cache = leaf
        elif not isinstance(leaf, _CONSTANT_TYPES):
            raise TypeError(f"the output holds a {type(leaf).__name__}, which a package cannot return")
    return tensors, cache


def _leaves(output: Any) -> Iterator[Any]:
    for leaf in pytree.tree_leaves(output, is_leaf=kv_cache.is_cache):
        if dataclasses.is_dataclass(leaf):
            yield from _leaves([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        else:
            yield leaf


def structure_of(output: Any) -> str:
    """Equal for two outputs that differ only in their tensors and numbers."""
    zeros = (torch.zeros((), dtype=tensor.dtype) for tensor in without_cache(output))
    return re.sub(r" at 0x\w+", "", repr(_refill(output, zeros, kv_cache.NAME)))


class Template:
    """A result's structure and plain values, without its tensors. `orders` are the manifest's `output_orders`."""

    def __init__(self, example: Result, orders: Sequence[list[int] | None], passed_through: Collection[int]) -> None:
        self._passed_through = passed_through
        self._orders = orders if any(orders) else None
        # The positions among the flat outputs.
        self.with_gradients = [at for at, tensor in enumerate(flatten(example)) if tensor.requires_grad]
        tensors, cache = _tensors_and_cache(example)
        self._tensor_count = len(tensors)
        self._cache = None if cache is None else kv_cache.without_tensors(cache)
        zeros = (torch.zeros((), dtype=tensor.dtype) for tensor in tensors)
        self._example = _refill(example.output, zeros, self._cache)
        self.description = structure_of(example.output)
        leaves, self._structure = pytree.tree_flatten(self._example, is_leaf=kv_cache.is_cache)
        self._has_only_tensors = all(isinstance(leaf, torch.Tensor) for leaf in leaves)

    def in_order(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """The engine's results, in memory like eager's."""
        tensors = list(map(_in_order, tensors, self._orders)) if self._orders else tensors
        for position in range(self._tensor_count):
            # Memory that an engine has allocated cannot be resized.
            if position not in self._passed_through and not tensors[position].untyped_storage().resizable():
                tensors[position] = copy_of(tensors[position])
        return tensors

    def fill(self, tensors: Sequence[torch.Tensor], cache: Any) -> Any:
        """The output. It also updates `cache`, which is the call's own, or None if the module makes one."""
        if self._cache is not None:
            cache = kv_cache.without_layers(self._cache) if cache is None else cache
            kv_cache.store(cache, self._cache, iter(tensors[self._tensor_count :]))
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
        if kv_cache.is_cache(leaf):
            return cache
        if isinstance(leaf, torch.Tensor):
            return next(tensors)
        if type(leaf) in _NUMBER_TYPES:
            return next(tensors).item()
        if not dataclasses.is_dataclass(leaf):
            return leaf
        refilled = copy.copy(leaf)
        for field in dataclasses.fields(leaf):
            object.__setattr__(refilled, field.name, _refill(getattr(leaf, field.name), tensors, cache))
        return refilled

    return pytree.tree_map(replace, example, is_leaf=kv_cache.is_cache)


# Outputs that share memory with another output, an input or a weight, as `hidden[:, 0]` does with `hidden`.
#
# An engine gives each output memory of its own, and then a later write into one would not show in the other. So such an
# output is made as a view again. Each call proves the view by comparing it with the engine's values.


class View(NamedTuple):
    position: int
    source: Source
    # For each dimension: the source's that it runs along, and its step there, which may be 0. None for a reshaping.
    axes: list[tuple[int, int]] | None
    # Its first index in each of the source's dimensions. A negative one counts from the end.
    starts: list[int]


def find_views(
    results: Sequence[torch.Tensor], inputs: Mapping[str, torch.Tensor], reads: Mapping[int, torch.Tensor]
) -> list[View]:
    """From an eager call. Raises `TypeError` for an overlap that no `View` describes."""
    sources: dict[int, list[tuple[Source, torch.Tensor]]] = {}
    for origin, tensors in (("input", inputs), ("read", reads)):
        for key, tensor in tensors.items():
            sources.setdefault(storage_of(tensor), []).append(((origin, key), tensor))
    views = []
    for position, tensor in sorted(enumerate(results), key=lambda entry: -entry[1].numel()):
        candidates = sources.setdefault(storage_of(tensor), [])
        overlapping = [(source, base) for source, base in candidates if _overlap(tensor, base)]
        if not overlapping:
            candidates.append((("output", position), tensor))
            continue
        found = (_describe(position, tensor, source, base) for source, base in overlapping)
        view = next(filter(None, found), None)
        if view is None:
            raise TypeError("the output shares memory with another tensor, in a way that a package cannot repeat")
        views.append(view)
    return views


def restore_views(
    results: list[torch.Tensor], views: Sequence[View], inputs: Mapping[str, torch.Tensor], reads: Sequence[Any]
) -> None:
    places: dict[str, Any] = {"output": results, "input": inputs, "read": reads}
    for view in views:
        computed = results[view.position]
        origin, key = view.source
        base = places[origin][key]
        if computed is base:
            continue
        shared = _make(view, base, computed.shape)
        if shared is None or not torch.equal(shared, computed):
            raise FallBack("outputs that share memory in another way than in the warm run")
        results[view.position] = shared


def _make(view: View, base: torch.Tensor, shape: torch.Size) -> torch.Tensor | None:
    try:
        if view.axes is None:
            return base if base.shape == shape else base.view(shape)
        offset = base.storage_offset()
        for start, size, stride in zip(view.starts, base.shape, base.stride(), strict=True):
            offset += (start if start >= 0 else size + start) * stride
        return base.as_strided(shape, [step * base.stride(axis) if step else 0 for axis, step in view.axes], offset)
    except RuntimeError:
        # At these sizes, it would reach beyond the base.
        return None


def _describe(position: int, tensor: torch.Tensor, source: Source, base: torch.Tensor) -> View | None:
    offset = int(tensor.storage_offset() - base.storage_offset())
    if tensor.dtype != base.dtype or offset < 0:
        return None
    is_whole = offset == 0 and tensor.numel() == base.numel()
    if tensor is base or (is_whole and tensor.is_contiguous() and base.is_contiguous()):
        return View(position, source, None, [])
    # The outermost in memory comes first. Of two with one stride, the longer does.
    order = sorted(range(base.dim()), key=lambda axis: (base.stride()[axis], base.shape[axis]), reverse=True)
    starts = [0] * base.dim()
    for axis in order:
        if base.shape[axis] > 1 and base.stride(axis):
            start, offset = divmod(offset, base.stride(axis))
            starts[axis] = start if 2 * start < base.shape[axis] else start - base.shape[axis]
    axes = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        dividing = [axis for axis in order if base.stride(axis) and stride % base.stride(axis) == 0]
        along = next((axis for axis in dividing if base.shape[axis] >= min(size, 2)), None)
        if along is None and stride and size > 1:
            return None
        axes.append((0, 0) if along is None else (along, stride // base.stride(along)))
    return None if offset else View(position, source, axes, starts)


def storage_of(tensor: torch.Tensor) -> int:
    is_plain = tensor.layout == torch.strided and not tensor.is_nested
    return int(tensor.untyped_storage()._cdata) if is_plain else id(tensor)


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For two tensors on one storage. The halves of `chunk` do not overlap."""
    if first is second or first.dtype != second.dtype:
        return True
    is_used = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool, device="cpu")
    is_used.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(is_used.as_strided(second.shape, second.stride(), second.storage_offset()).any())


# Under `--allow no_grad`, a package serves calls that have gradients on. A backward pass through their outputs raises.
#
# The autograd graph is in C++, where the garbage collector cannot see it. If it referred to the program's objects, they
# would never be freed, and its open files never flushed. So it holds only a name.


def refuse_backward(
    results: list[torch.Tensor], positions: Sequence[int], sources: Sequence[torch.Tensor], name: str
) -> None:
    """Replaces the results at `positions` by tensors that require gradients as eager's do, and raise if they get any.

    `sources` are the inputs and weights. Without a link to them, `autograd.grad` would skip the call in silence.
    """
    chosen = [results[position] for position in positions]
    linked = ServedCall.apply(chosen, name, *sources)  # type: ignore[no-untyped-call]
    for position, tensor in zip(positions, linked, strict=True):
        results[position] = tensor
        if len(positions) > 1:
            # The gradient of one output by another would end before it reaches `backward`.
            tensor.register_hook(unserializable_hook(functools.partial(_refuse, name)))


class ServedCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], name: str, *sources: torch.Tensor) -> Any:
        context.module_name = name
        context.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> NoReturn:
        _refuse(context.module_name)


def _refuse(name: str, *_: Any) -> NoReturn:
    raise RuntimeError(
        f"accel-runner: a backward pass goes through a call of {name} that a package has served, and a package gives "
        "no gradients. Run the program without --allow no_grad"
    )
