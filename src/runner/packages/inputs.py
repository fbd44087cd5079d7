"""A network's inputs: making them for given sizes, recognising them in a call, and the sizes a package serves."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from .kv_cache import MASK, PAST, SEQUENCE, SOURCE, grows, is_formula, size_of, token_dimension

# transformers' argument for the positions whose logits are computed: how many of the last, or their indices.
KEPT = "logits_to_keep"
OTHER_SHAPE = "a shape outside the package"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class TensorSpec:
    shape: list[int | str]
    dtype: str
    name: str | None = None

    def shape_for(self, sizes: Mapping[str, Any]) -> list[Any]:
        return [size_of(size, sizes) if isinstance(size, str) else size for size in self.shape]

    def as_stored(self) -> "TensorSpec":
        """A cache's tensor as the code gets it: with the tokens first, and with room for the new ones."""
        shape = list(self.shape)
        length = shape.pop(token_dimension(self.name) or 0)
        return TensorSpec([f"{length}+{SEQUENCE}", *shape], self.dtype, self.name)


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
    # Whether the code writes the new tokens into the storage of the KV cache. If not, it returns a longer copy.
    appends_in_place: bool = False
    # Whether the code takes one more input: the positions whose logits it computes. The call asks for the last one.
    takes_kept: bool = False
    # Whether it takes a last input, for CUDA graphs: the padding at the mask's start that the storages do not have.
    takes_padding: bool = False
    # Whether the sizes inside the network are formulas of the axes.
    has_formulas: ClassVar[bool] = True

    @property
    def axes(self) -> tuple[str, ...]:
        sizes = (size for spec in self.tensors for size in spec.shape)
        return tuple(dict.fromkeys(size for size in sizes if isinstance(size, str) and not is_formula(size)))

    @functools.cached_property
    def stored(self) -> list[int]:
        """The positions of the tensors that the code appends to."""
        return [at for at, spec in enumerate(self.tensors) if self.appends_in_place and grows(spec.name)]

    @functools.cached_property
    def of_code(self) -> list[TensorSpec]:
        specs = [spec.as_stored() if at in self.stored else spec for at, spec in enumerate(self.tensors)]
        if self.takes_kept:
            specs.append(TensorSpec([KEPT], "int64", KEPT))
        if self.takes_padding:
            specs.append(TensorSpec([1], "int64"))
        return specs

    def empty(self, sizes: Mapping[str, Any], device: torch.device) -> list[torch.Tensor]:
        tensors = []
        for spec in self.tensors:
            dtype = getattr(torch, spec.dtype)
            order = self._memory_format(spec)
            tensors.append(torch.empty(spec.shape_for(sizes), dtype=dtype, device=device, memory_format=order))
        return tensors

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
        for position, (spec, tensor) in enumerate(zip(self.tensors, tensors, strict=True)):
            if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.device != device:
                return f"an input that is not a plain tensor on {device}"
            if tensor.dtype != getattr(torch, spec.dtype):
                return f"an input that is not {spec.dtype}"
            if tensor.dim() != len(spec.shape):
                return OTHER_SHAPE
            for wanted, size in zip(spec.shape, tensor.shape, strict=True):
                if size != (sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted):
                    return OTHER_SHAPE
            if position not in self.stored and not tensor.is_contiguous(memory_format=self._memory_format(spec)):
                return "an input with other strides"
        for length in list(filter(is_formula, sizes)):
            if sizes.pop(length) != size_of(length, sizes):
                return "a mask or a window that is not as long as the context"
        return sizes

    def complete_shapes(self, shapes: Sequence[Sequence[int] | None]) -> list[tuple[int, ...]] | None:
        """A decoder's call may lack its cache and its mask, for which `shapes` has None. None if it lacks more."""
        sizes = {PAST: 0}
        given = list(zip(self.tensors, shapes, strict=True))
        for spec, shape in given:
            sizes.update(zip(map(str, spec.shape), shape or (), strict=False))
        missing = [spec for spec, shape in given if shape is None]
        if not all(spec.name == MASK or (grows(spec.name) and not sizes[PAST]) for spec in missing):
            return None
        try:
            return [tuple(spec.shape_for(sizes) if shape is None else shape) for spec, shape in given]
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


@functools.cache
def compile_expressions(expressions: tuple[str, ...], axes: tuple[str, ...]) -> Callable[..., tuple[Any, ...]]:
    """One function of the axis sizes, in order, for Python expressions that call them a0, a1 and so on."""
    parameters = ", ".join(f"a{index}" for index in range(len(axes)))
    source = f"lambda {parameters}: ({''.join(f'({expression}), ' for expression in expressions)})"
    function: Callable[..., tuple[Any, ...]] = eval(source, {"math": math})
    return function


@dataclass
class Domain:
    """Which shapes a package serves. Compiled code checks nothing itself: outside its range its results are wrong."""

    # For each axis: the lowest size, the highest, and the number that every size is a multiple of.
    ranges: dict[str, list[int]]
    # Equalities that the compiler relied on.
    required: list[str] = field(default_factory=list)
    # Inequalities that it assumed. Most say only that a size is not 1, and the code is right without them.
    assumed: list[str] = field(default_factory=list)
    # Each entry is a set of broken assumptions under which the package was validated against eager. Stored manifests
    # fix this name.
    proven: list[list[int]] = field(default_factory=lambda: [[]])

    def broken(self, sizes: Mapping[str, int]) -> list[int] | None:
        """The assumptions that these sizes break, or None where the package must not even be tried."""
        for axis, (lowest, highest, multiple) in self.ranges.items():
            if not lowest <= sizes[axis] <= highest or sizes[axis] % multiple:
                return None
        guards = compile_expressions((*self.required, *self.assumed), tuple(self.ranges))
        try:
            holds = guards(*(sizes[axis] for axis in self.ranges))
        except ZeroDivisionError:
            return None
        if not all(holds[: len(self.required)]):
            return None
        return [index for index, held in enumerate(holds[len(self.required) :]) if not held]

    def serves(self, sizes: Mapping[str, int]) -> bool:
        return self.broken(sizes) in self.proven

    def in_words(self) -> str:
        fixed = dict(re.findall(r"^a(\d+) == (\d+)$", "\n".join(self.required), re.MULTILINE))
        parts = [
            f"{axis} {fixed.get(str(at)) or f'{lowest:,} to {highest:,}'}"
            for at, (axis, (lowest, highest, _)) in enumerate(self.ranges.items())
        ]
        return ", ".join(parts) or "only the recorded shapes"
