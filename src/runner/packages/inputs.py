"""A network's inputs: making them for given axis sizes, and recognising them in a call."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from .kv_cache import MASK, PAST, SOURCE, SUMS, with_sums

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class TensorSpec:
    shape: list[int | str]
    dtype: str
    name: str | None = None

    def shape_for(self, sizes: Mapping[str, Any]) -> list[Any]:
        sizes = with_sums(sizes)
        return [sizes[size] if isinstance(size, str) else size for size in self.shape]


def work_of(sizes: Mapping[str, int]) -> int:
    """A measure of a call's size: the product of its axes, without the tokens that are only attended to."""
    return math.prod(size for axis, size in sizes.items() if axis not in (PAST, SOURCE))


@dataclass(frozen=True)
class Inputs:
    tensors: list[TensorSpec]
    channels_last: bool = False
    # Keywords that the module takes and never reads.
    ignored: list[str] = field(default_factory=list)
    # Whether an input with other strides is copied. If not, the call falls back to eager.
    any_strides: bool = False
    # Whether the sizes inside the network are formulas of the axes.
    has_formulas: ClassVar[bool] = True

    @property
    def axes(self) -> tuple[str, ...]:
        sizes = (size for spec in self.tensors for size in spec.shape)
        return tuple(dict.fromkeys(size for size in sizes if isinstance(size, str) and size not in SUMS))

    def empty(self, sizes: Mapping[str, Any], device: torch.device) -> list[torch.Tensor]:
        return [
            torch.empty(
                spec.shape_for(sizes),
                dtype=getattr(torch, spec.dtype),
                device=device,
                memory_format=self._memory_format(spec),
            )
            for spec in self.tensors
        ]

    def random(self, sizes: Mapping[str, int], device: torch.device, seed: int) -> list[torch.Tensor]:
        """Leaves torch's global generator alone. Whole numbers are 0 or 1, which any embedding and any mask takes."""
        generator = torch.Generator().manual_seed(seed)
        tensors = self.empty(sizes, torch.device("cpu"))
        for tensor in tensors:
            if tensor.is_floating_point():
                tensor.normal_(generator=generator)
            else:
                tensor.random_(0, 2, generator=generator)
                # A row that is masked whole has no defined attention.
                (tensor[..., :1] if tensor.dim() else tensor).fill_(1)
        return [tensor.to(device) for tensor in tensors]

    def call(self, function: Any, tensors: Sequence[torch.Tensor]) -> Any:
        args, kwargs = self.arguments(tensors)
        return function(*args, **kwargs)

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[list[Any], dict[str, Any]]:
        given = list(zip(self.tensors, tensors, strict=True))
        keywords: dict[str, Any] = {}
        for spec, tensor in given:
            if spec.name:
                # `batch.state` is the entry `state` of the dictionary that is passed as `batch`.
                *dictionaries, key = spec.name.split(".")
                functools.reduce(lambda outer, name: outer.setdefault(name, {}), dictionaries, keywords)[key] = tensor
        return [tensor for spec, tensor in given if not spec.name], keywords

    def sizes_of(self, tensors: Sequence[Any], device: torch.device) -> dict[str, int] | str:
        """The axis sizes that these tensors have, or in what they differ from such inputs."""
        sizes: dict[str, int] = {}
        for spec, tensor in zip(self.tensors, tensors, strict=True):
            if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.device != device:
                return f"an input that is not a plain tensor on {device}"
            if tensor.dtype != getattr(torch, spec.dtype):
                return f"an input that is not {spec.dtype}"
            if tensor.dim() != len(spec.shape):
                return "a shape outside the package"
            for wanted, size in zip(spec.shape, tensor.shape, strict=True):
                if size != (sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted):
                    return "a shape outside the package"
            if not tensor.is_contiguous(memory_format=self._memory_format(spec)):
                return "an input with other strides"
        for length, axes in SUMS.items():
            if length in sizes and sizes.pop(length) != sum(sizes[axis] for axis in axes):
                return "a mask that is not as long as the context"
        return sizes

    def complete_shapes(self, shapes: Sequence[Sequence[int] | None]) -> list[tuple[int, ...]] | None:
        """A decoder's call may lack its cache and its mask, for which `shapes` has None. None if it lacks more."""
        sizes = {PAST: 0}
        for spec, shape in zip(self.tensors, shapes, strict=True):
            if shape is not None:
                sizes.update(zip(map(str, spec.shape), shape, strict=False))
        missing = [spec for spec, shape in zip(self.tensors, shapes, strict=True) if shape is None]
        if not all(spec.name == MASK or (PAST in spec.shape and not sizes[PAST]) for spec in missing):
            return None
        try:
            return [
                tuple(spec.shape_for(sizes) if shape is None else shape)
                for spec, shape in zip(self.tensors, shapes, strict=True)
            ]
        except KeyError:
            return None

    def complete(self, tensors: Sequence[torch.Tensor | None], device: torch.device) -> list[torch.Tensor] | None:
        """With a cache of no tokens and a mask that hides nothing, where the call has none."""
        given = [tensor for tensor in tensors if tensor is not None]
        if len(given) == len(tensors):
            return given
        shapes = self.complete_shapes([None if tensor is None else tensor.shape for tensor in tensors])
        if shapes is None:
            return None
        return [
            torch.ones(shape, dtype=getattr(torch, spec.dtype), device=device) if tensor is None else tensor
            for spec, shape, tensor in zip(self.tensors, shapes, tensors, strict=True)
        ]

    def _memory_format(self, spec: TensorSpec) -> torch.memory_format:
        formats = _CHANNELS_LAST if self.channels_last else {}
        return formats.get(len(spec.shape), torch.contiguous_format)
