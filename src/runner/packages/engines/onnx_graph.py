"""An exported program as an ONNX graph without weights. ONNX Runtime and OpenVINO both build from it."""

import functools
import importlib.util
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...errors import Failed
from ...formats.files import read_versioned_json
from ..guards.watch import address_of
from .engine import BuildOptions, Engine, why_torch_is_too_old

if TYPE_CHECKING:
    from .onnx_editor import Editor

WEIGHTS_FILE = "weights.json"
WEIGHTS_FORMAT = 1
_SETTINGS = {"opset": 20, "weights": WEIGHTS_FORMAT}
UNCHANGED = "unchanged"
# Follows an input's name in that of an output. An engine gets the same memory for both, and then copies nothing.
WRITTEN = ".written"
INT8 = "int8"
GROUPED_PRODUCT = "GroupedProduct"
# An int8 weight is stored without a sign, around this.
ZERO_POINT = 128
# Converting this many values at a time keeps the memory for it small.
_VALUES_AT_A_TIME = 2**20


class Weight(NamedTuple):
    """One that the graph takes. It is made from the module's own when the graph is bound."""

    # The name of the module's tensor. `name[3]` is one expert's matrix in it.
    source: str
    # `UNCHANGED`, `INT8`, or the name of a floating-point type. A changed weight is a matrix of [outputs, inputs].
    form: str = UNCHANGED
    is_transposed: bool = False
    # How many of a row's int8 values share a scale.
    block: int = 0

    @property
    def name(self) -> str:
        if self.form == UNCHANGED:
            return self.source
        return f"{self.source}.{self.form}{'.transposed' if self.is_transposed else ''}"

    @property
    def scales_name(self) -> str:
        return f"{self.name}.scales"


def read_weights(code: Path) -> list[Weight] | None:
    """None for a package of manifest format 2, which takes each weight unchanged."""
    if not code.with_name(WEIGHTS_FILE).exists():
        return None
    return [Weight(*weight) for weight in read_versioned_json(code.with_name(WEIGHTS_FILE), WEIGHTS_FORMAT)["weights"]]


def make_weights(weights: Iterable[Weight], constants: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """NumPy arrays, by their names in the graph."""
    arrays = {}
    for weight in weights:
        name, _, expert = weight.source.removesuffix("]").rpartition("[")
        tensor = constants[weight.source] if weight.source in constants else constants[name].detach()[int(expert)]
        if weight.form == UNCHANGED:
            arrays[weight.name] = array_view(tensor)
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


def array_view(weight: torch.Tensor) -> Any:
    """It does not keep the memory alive. For a weight, the guard sees before each call that it is still there."""
    if not weight.is_cpu or not weight.is_contiguous() or not weight.numel():
        return as_array(weight.detach().to("cpu", copy=True))
    return _array_on(weight, owner=None)


def _array_on(tensor: torch.Tensor, owner: torch.Tensor | None) -> Any:
    import numpy

    dtype = numpy.dtype("uint16" if tensor.dtype == torch.bfloat16 else str(tensor.dtype).removeprefix("torch."))
    memory = {"data": (address_of(tensor), False), "shape": tuple(tensor.shape), "typestr": dtype.str}
    return numpy.asarray(SimpleNamespace(__array_interface__={**memory, "version": 3}, owner=owner))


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


class _Conversion(NamedTuple):
    model: Any
    weight_names: list[str]
    seconds: float


_conversions: "weakref.WeakKeyDictionary[Any, _Conversion]" = weakref.WeakKeyDictionary()


def turn_off_telemetry() -> None:
    """ONNX Runtime reads this when it is imported, and the exporter's libraries may import it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def why_cannot_build(library: str, *, extra: str) -> str | None:
    for name in (library, "onnx", "onnxscript"):
        if importlib.util.find_spec(name) is None:
            return f"{name} is not installed (it is in the extra accel-runner[{extra}])"
    return why_torch_is_too_old()


def editor_for(program: "torch.export.ExportedProgram", options: BuildOptions) -> tuple["Editor", list[str]]:
    """For a new copy of the program's graph, and the names of the graph's last inputs, which are the weights."""
    turn_off_telemetry()
    import onnx_ir

    from .onnx_editor import Editor

    if program not in _conversions:
        _conversions[program] = _convert(program)
    conversion = _conversions[program]
    editor = Editor(onnx_ir.to_proto(conversion.model), conversion.weight_names)
    editor.split_experts()
    editor.return_written(options.written)
    if any(value.dtype == torch.bfloat16 for value in tensors_in(program)):
        editor.compute_bfloat16_in_float32()
    return editor, conversion.weight_names


def tensors_in(program: "torch.export.ExportedProgram") -> list[torch.Tensor]:
    return [value for node in program.graph.nodes if isinstance(value := node.meta.get("val"), torch.Tensor)]


def refuse_types(program: "torch.export.ExportedProgram", supported: tuple[torch.dtype, ...], message: str) -> None:
    for value in tensors_in(program):
        # Numbers leave the graph as float64 scalars, which are not computed with.
        if value.dim() and value.dtype not in supported and (value.is_floating_point() or value.is_complex()):
            raise Failed(message.format(value.dtype))


def _convert(program: "torch.export.ExportedProgram") -> _Conversion:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    started = time.perf_counter()
    converted: Any = torch.onnx.export(
        program, dynamo=True, optimize=False, opset_version=_SETTINGS["opset"], verbose=False
    )
    graph = converted.model.graph
    names = []
    for name in [*program.state_dict, *program.constants]:
        weight = graph.initializers.pop(name, None)
        if weight is not None and (weight.uses() or weight.is_graph_output()):
            weight.const_value = None
            graph.inputs.append(weight)
            names.append(name)
    _optimise(converted.model)
    # The notes hold stack traces, which are most of the file and name this machine's paths.
    ClearMetadataAndDocStringPass()(converted.model)
    graph.metadata_props.clear()
    return _Conversion(converted.model, names, time.perf_counter() - started)


def _optimise(model: Any) -> None:
    """As onnxscript does by default, but for one rule that tries each pair of slices: most of a minute for a Llama."""
    from onnxscript import optimizer, rewriter

    rules = [rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule.name != "SlicesSplit"]
    optimizer.inline(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.rewrite(model, rules)
    optimizer.optimize(model, num_iterations=0)


# An `Engine` with what those of this graph have in common.
engine = functools.partial(
    Engine,
    graph="onnx",
    code_file="model.onnx",
    settings=_SETTINGS,
    # The times of making the graph, which is nearly all of a build for ONNX Runtime and OpenVINO.
    build_s=3.0,
    build_per_tensor_s=0.015,
    reused_s=lambda program: _conversions[program].seconds if program in _conversions else 0.0,
)
