"""The weights that an ONNX graph takes, made from the module's own when the graph is bound."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...formats.files import read_versioned_json, write_json
from ..guards.watch import address_of

FILE, FORMAT = "weights.json", 1
UNCHANGED, INT8 = "unchanged", "int8"
# An int8 weight is stored without a sign, around this.
ZERO_POINT = 128
# Converting this many values at a time keeps the memory for it small.
_VALUES_AT_A_TIME = 2**20


class Weight(NamedTuple):
    # The name of the module's tensor.
    source: str
    # `UNCHANGED`, `INT8`, or the name of a floating-point type. A changed weight is a matrix of [outputs, inputs].
    form: str = UNCHANGED
    is_transposed: bool = False
    # How many of a row's int8 values share a scale.
    block: int = 0

    @property
    def name(self) -> str:
        """In the graph."""
        if self.form == UNCHANGED:
            return self.source
        return f"{self.source}.{self.form}{'.transposed' if self.is_transposed else ''}"

    @property
    def scales_name(self) -> str:
        return f"{self.name}.scales"


def write_weights(code: Path, weights: Iterable[Weight]) -> None:
    write_json(code.with_name(FILE), {"format": FORMAT, "weights": list(weights)})


def read_weights(code: Path) -> list[Weight] | None:
    """None for a package of manifest format 2, which takes each weight unchanged."""
    if not code.with_name(FILE).exists():
        return None
    return [Weight(*weight) for weight in read_versioned_json(code.with_name(FILE), FORMAT)["weights"]]


def make_weights(weights: Iterable[Weight], constants: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """NumPy arrays, by their names in the graph."""
    arrays = {}
    for weight in weights:
        tensor = constants[weight.source]
        if weight.form == UNCHANGED:
            arrays[weight.name] = _view(tensor)
            continue
        matrix = tensor.detach().cpu().t() if weight.is_transposed else tensor.detach().cpu()
        if weight.form == INT8:
            arrays[weight.name], arrays[weight.scales_name] = map(as_array, _quantised(matrix, weight.block))
        else:
            arrays[weight.name] = as_array(matrix.to(getattr(torch, weight.form), copy=True))
    return arrays


def as_array(tensor: torch.Tensor) -> Any:
    """NumPy has no bfloat16, so that comes as its bits."""
    tensor = tensor.detach().contiguous()
    if tensor.untyped_storage().resizable() and tensor.is_cpu and tensor.numel():
        # After `Tensor.numpy()`, the program could never resize its tensor again.
        return _array_on(tensor, owner=tensor)
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _view(weight: torch.Tensor) -> Any:
    """It does not keep the memory alive: the guard sees before each call that it is still the weight's."""
    if not weight.is_cpu or not weight.is_contiguous() or not weight.numel():
        return as_array(weight.detach().to("cpu", copy=True))
    return _array_on(weight, owner=None)


def _array_on(tensor: torch.Tensor, owner: torch.Tensor | None) -> Any:
    import numpy

    memory = {"data": (address_of(tensor), False), "shape": tuple(tensor.shape), "typestr": _type_code(tensor.dtype)}
    return numpy.asarray(SimpleNamespace(__array_interface__={**memory, "version": 3}, owner=owner))


@functools.cache
def _type_code(dtype: torch.dtype) -> str:
    import numpy

    return str(numpy.dtype("uint16" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")).str)


def _quantised(matrix: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Symmetric, with a scale for each block: the layout of ONNX Runtime's MatMulNBits, which OpenVINO reads too."""
    rows, columns = matrix.shape
    values = torch.empty(rows, columns // block, block, dtype=torch.uint8, device="cpu")
    scales = torch.empty(rows, columns // block, 1, dtype=torch.float32, device="cpu")
    step = max(_VALUES_AT_A_TIME // columns, 1)
    for part, part_values, part_scales in zip(matrix.split(step), values.split(step), scales.split(step), strict=True):
        blocks = part.float().unflatten(1, (-1, block))
        part_scales.copy_(blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (ZERO_POINT - 1))
        part_values.copy_((blocks / part_scales).round_().add_(ZERO_POINT))
    return values, scales.squeeze(-1)
