"""An exported program as an ONNX graph without weights. ONNX Runtime and OpenVINO both build from it."""

import os
import time
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...errors import Failed
from . import onnx_weights
from .engine import why_not_installed

if TYPE_CHECKING:
    from .onnx_editor import Editor

SETTINGS = {"opset": 20, "weights": onnx_weights.FORMAT}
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


def editor_for(program: "torch.export.ExportedProgram") -> tuple["Editor", list[str]]:
    """For a new copy of the program's graph, and the names of the graph's last inputs, which are the weights."""
    turn_off_telemetry()
    import onnx_ir

    from .onnx_editor import Editor

    if program not in _conversions:
        started = time.perf_counter()
        model, names = _convert(program)
        _conversions[program] = _Conversion(model, names, time.perf_counter() - started)
    conversion = _conversions[program]
    editor = Editor(onnx_ir.to_proto(conversion.model), conversion.weight_names)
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


def conversion_s(program: "torch.export.ExportedProgram") -> float:
    """How long the program's graph took to make, or 0 if it has none yet."""
    return _conversions[program].seconds if program in _conversions else 0.0


def _convert(program: "torch.export.ExportedProgram") -> tuple[Any, list[str]]:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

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
    _optimise(converted.model)
    # The notes hold stack traces, which are most of the file and name this machine's paths.
    ClearMetadataAndDocStringPass()(converted.model)
    graph.metadata_props.clear()
    return converted.model, names


def _optimise(model: Any) -> None:
    """As onnxscript does by default, but for one rule that tries each pair of slices: most of a minute for a Llama."""
    from onnxscript import optimizer, rewriter

    rules = [rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule.name != "SlicesSplit"]
    optimizer.inline(model)
    for _ in range(2):
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.rewrite(model, rules)
    optimizer.optimize(model, num_iterations=0)
