"""Outputs that share memory with another output, an input or a weight, as `hidden[:, 0]` does with `hidden`.

An engine gives each output memory of its own, and then a later write into one would not show in the other. So such an
output is made as a view again. Each call proves the view by comparing it with the engine's values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .strategies.strategy import FallBack

# ("output", its position), ("input", its path) or ("read", its position among the reads).
Source = tuple[str, Any]


class View(NamedTuple):
    position: int
    source: Source
    # For each dimension, the source's that it runs along, or None if it repeats one value. None for a reshaping.
    axes: list[int | None] | None
    # Its first index in each of the source's dimensions. A negative one counts from the end.
    starts: list[int]


def find_views(results: Sequence[torch.Tensor], others: Mapping[Source, torch.Tensor]) -> list[View]:
    """From an eager call. Raises `TypeError` for an overlap that no `View` describes."""
    sources: dict[int, list[tuple[Source, torch.Tensor]]] = {}
    for source, tensor in others.items():
        sources.setdefault(_storage_of(tensor), []).append((source, tensor))
    views = []
    for position, tensor in sorted(enumerate(results), key=lambda entry: -entry[1].numel()):
        candidates = sources.setdefault(_storage_of(tensor), [])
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


def restore_views(results: list[torch.Tensor], views: Sequence[View], find: Callable[[Source], torch.Tensor]) -> None:
    for view in views:
        computed = results[view.position]
        base = results[view.source[1]] if view.source[0] == "output" else find(view.source)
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
        return base.as_strided(shape, [0 if axis is None else base.stride(axis) for axis in view.axes], offset)
    except RuntimeError:
        # At these sizes, it would reach beyond the base.
        return None


def _describe(position: int, tensor: torch.Tensor, source: Source, base: torch.Tensor) -> View | None:
    offset = int(tensor.storage_offset() - base.storage_offset())
    is_whole = offset == 0 and tensor.numel() == base.numel()
    if tensor is base or (is_whole and tensor.is_contiguous() and base.is_contiguous()):
        return View(position, source, None, [])
    if tensor.dtype != base.dtype or offset < 0:
        return None
    # The outermost in memory comes first. Of two with one stride, the longer does.
    order = sorted(range(base.dim()), key=lambda axis: (base.stride()[axis], base.shape[axis]), reverse=True)
    starts = [0] * base.dim()
    for axis in order:
        if base.shape[axis] > 1 and base.stride(axis):
            start, offset = divmod(offset, base.stride(axis))
            starts[axis] = start if 2 * start < base.shape[axis] else start - base.shape[axis]
    axes = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        along = next((axis for axis in order if base.stride(axis) == stride and base.shape[axis] >= size), None)
        if along is None and stride and size > 1:
            return None
        axes.append(along)
    return None if offset else View(position, source, axes, starts)


def _storage_of(tensor: torch.Tensor) -> int:
    is_plain = tensor.layout == torch.strided and not tensor.is_nested
    return int(tensor.untyped_storage()._cdata) if is_plain else id(tensor)


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For two tensors on one storage. The halves of `chunk` do not overlap."""
    if first is second or first.dtype != second.dtype:
        return True
    is_used = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool, device="cpu")
    is_used.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(is_used.as_strided(second.shape, second.stride(), second.storage_offset()).any())
