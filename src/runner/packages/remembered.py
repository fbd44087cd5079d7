"""Tensors that a module remembers for the last size it has seen, as detectors do with their anchors.

    if self.shape != shape:
        self.anchors = make_anchors(shape)
        self.shape = shape

A package computes them in each call. For a new size it stores them, as eager does. For the remembered size eager would
use the stored ones, so the call is served only if those are what the package has computed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..errors import CannotPackage
from .call import FallBack


class Remembered(NamedTuple):
    # The position of the module among the reads, and its attributes for the size and for the tensors.
    owner: int
    key: str
    names: list[str]

    def values(self, owner: Any) -> list[torch.Tensor]:
        sizes = [torch.scalar_tensor(size, dtype=torch.int64) for size in getattr(owner, self.key)]
        return [torch.stack(sizes), *(getattr(owner, name) for name in self.names)]

    def store(self, owner: Any, values: Sequence[torch.Tensor]) -> None:
        size, *tensors = values
        before: Any = getattr(owner, self.key, None)
        if not is_size(before) or not before:
            raise FallBack(f"no size in {self.key}")
        if list(before) != size.tolist():
            for name, tensor in zip(self.names, tensors, strict=True):
                setattr(owner, name, tensor.clone())
            setattr(owner, self.key, type(before)(size.tolist()))
            return
        for name, tensor in zip(self.names, tensors, strict=True):
            stored = getattr(owner, name)
            # Small values must agree as closely as large ones, since the module may divide by them.
            scale = min(1.0, float(tensor.float().abs().max())) if tensor.numel() else 0.0
            if stored.shape != tensor.shape or not torch.allclose(stored, tensor, rtol=1e-6, atol=1e-6 * scale):
                raise FallBack(f"a module that has changed ({name} is different)")


def is_size(value: Any) -> bool:
    return type(value) in (tuple, torch.Size) and all(type(size) is int for size in value)


class AnyOtherSize:
    """Stands for the remembered size in an export. It can only be compared, so the graph holds for all other sizes."""

    __hash__ = object.__hash__

    def __init__(self) -> None:
        self._compared: list[Any] = []

    def __eq__(self, other: object) -> bool:
        self._compared.append(other)
        return False

    def check(self, stored: Any, name: str) -> None:
        """The module must have compared it with the size that it then stores."""
        compared = {repr(tuple(size)) if isinstance(size, tuple) else None for size in self._compared}
        # The text has the symbols. Comparing those would tie the graph to their traced values.
        if not isinstance(stored, tuple) or compared != {repr(tuple(stored))}:
            raise CannotPackage(f"it changes its own state: each call sets {name}")
