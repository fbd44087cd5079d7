"""An exported program as an ONNX graph without weights. ONNX Runtime and OpenVINO both build from it."""

import os
import time
import weakref
from typing import Any, NamedTuple

import torch

from ...errors import Failed
from ..guards.watch import memory_of
from .engine import why_not_installed

SETTINGS = {"opset": 20}
# Making the graph is nearly all of a build, for both engines.
EXPORT_S, EXPORT_PER_TENSOR_S = 3.0, 0.015
# Before this, the exporter cannot leave its own optimiser out, which would merge the weights into new constants.
_OLDEST_TORCH = "2.8"


class _Conversion(NamedTuple):
    model: Any
    weight_names: list[str]
    seconds: float


_conversions: "weakref.WeakKeyDictionary[Any, _Conversion]" = weakref.WeakKeyDictionary()


def turn_off_telemetry() -> None:
    """ONNX Runtime reads this when it is imported, and the exporter's libraries may import it."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def why_cannot_export(extra: str) -> str | None:
    if torch.__version__ < _OLDEST_TORCH:
        return f"packages need torch {_OLDEST_TORCH} or later, and this is {torch.__version__}"
    return why_not_installed(extra, "onnx", "onnxscript")


def graph_with_weight_inputs(program: "torch.export.ExportedProgram") -> tuple[Any, list[str]]:
    """A new `onnx.ModelProto`, and the names of its last inputs, which are the weights."""
    turn_off_telemetry()
    import onnx_ir

    if program not in _conversions:
        started = time.perf_counter()
        model, names = _convert(program)
        _conversions[program] = _Conversion(model, names, time.perf_counter() - started)
    conversion = _conversions[program]
    return onnx_ir.to_proto(conversion.model), conversion.weight_names


def refuse_types(program: "torch.export.ExportedProgram", supported: tuple[torch.dtype, ...], message: str) -> None:
    for node in program.graph.nodes:
        value = node.meta.get("val")
        # Numbers leave the graph as float64 scalars, which are not computed with.
        if not isinstance(value, torch.Tensor) or not value.dim() or value.dtype in supported:
            continue
        if value.is_floating_point() or value.is_complex():
            raise Failed(message.format(value.dtype))


def weight_array(weight: torch.Tensor) -> Any:
    """A view that does not keep the memory alive: the guard sees before each call that it is still the weight's."""
    import numpy

    if not weight.is_cpu or not weight.is_contiguous() or not weight.numel():
        return weight.detach().to("cpu", copy=True).contiguous().numpy()
    return numpy.frombuffer(memory_of(weight), str(weight.dtype).removeprefix("torch.")).reshape(weight.shape)


def conversion_s(program: "torch.export.ExportedProgram") -> float:
    """How long the program's graph took to make, or 0 if it has none yet."""
    return _conversions[program].seconds if program in _conversions else 0.0


def _convert(program: "torch.export.ExportedProgram") -> tuple[Any, list[str]]:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    from onnxscript import optimizer

    converted: Any = torch.onnx.export(
        program, dynamo=True, optimize=False, opset_version=SETTINGS["opset"], verbose=False
    )
    graph = converted.model.graph
    names = []
    for name in [*program.state_dict, *program.constants]:
        weight = graph.initializers.pop(name, None)
        if weight is not None and (weight.uses() or weight.is_graph_output()):
            weight.const_value = None
            graph.inputs.append(weight)
            names.append(name)
    optimizer.optimize(converted.model)
    # The notes hold stack traces, which are most of the file and name this machine's paths.
    ClearMetadataAndDocStringPass()(converted.model)
    graph.metadata_props.clear()
    return converted.model, names
