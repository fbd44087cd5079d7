"""OpenVINO, for float32 and bfloat16 modules on the CPU."""

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..precision import KEEP
from . import onnx_graph
from .engine import Engine, Options, why_not_installed
from .onnx_weights import INT8, ZERO_POINT, Weight, as_array, make_weights, read_weights

if TYPE_CHECKING:
    from .onnx_editor import Editor, Product

_NAME = "openvino"
_CONVERTER = "openvino.tools.ovc"
# It computes int64 in 32 bits, and many operators even in float32.
_INTEGER_LIMIT = 2**23
_TYPES = {"fp16": "float16", "bf16": "bfloat16"}
# Models apply these to positions, which bfloat16 cannot tell apart from 256 on.
_ON_POSITIONS = ("Sin", "Cos", "Log")


@functools.cache
def _import() -> Any:
    """`import openvino` also imports its converter, which sends telemetry. So the converter is hidden meanwhile."""
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        openvino: Any = importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]

    def converter_on_demand(name: str) -> Any:
        if name != "convert_model":
            raise AttributeError(f"module 'openvino' has no attribute {name!r}")
        return importlib.import_module(_CONVERTER).convert_model

    # The program may use the converter itself.
    vars(openvino).setdefault("__getattr__", converter_on_demand)
    return openvino


@functools.cache
def _core() -> Any:
    return _import().Core()


def _why_unavailable(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "it is used only on the CPU"
    return why_not_installed(_NAME, "openvino") or onnx_graph.why_cannot_export(_NAME)


def _build(program: "torch.export.ExportedProgram", code: Path, precision: str) -> list[str]:
    types = (torch.float32, torch.bfloat16)
    onnx_graph.refuse_types(program, types, "it would compute this module's {} in float32")
    editor, names = onnx_graph.editor_for(program)
    if precision != KEEP:
        editor.replace_products(functools.partial(_product, editor, precision))
    editor.finish(code)
    code.write_bytes(editor.model.SerializeToString())
    return names


def _product(editor: "Editor", precision: str, product: "Product") -> str | None:
    """It recognises these nodes, and converts each weight as it reads it for the product."""
    import numpy
    import onnx

    weight = (
        product.as_int8() if precision == INT8 else Weight(product.source, _TYPES[precision], product.is_transposed)
    )
    if weight is None or (precision != INT8 and product.source_type != onnx.TensorProto.FLOAT):
        return None
    editor.take(weight, product)
    matrix = editor.add("Cast", weight.name, to=onnx.TensorProto.FLOAT)
    if precision == INT8:
        zero_point = editor.add("Cast", editor.constant(numpy.uint8(ZERO_POINT)), to=onnx.TensorProto.FLOAT)
        scales = editor.add("Unsqueeze", weight.scales_name, editor.constant([2]))
        matrix = editor.add("Mul", editor.add("Sub", matrix, zero_point), scales)
        matrix = editor.add("Reshape", matrix, editor.constant([product.outputs, product.inputs]))
    return editor.add("MatMul", product.activation, editor.add("Transpose", matrix, perm=[1, 0]))


class _LoadedCode:
    def __init__(self, code: Path, device: torch.device, options: Options) -> None:
        self._openvino = _import()
        self._code, self._weights, self._precision = code.read_bytes(), read_weights(code), options.precision

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        openvino = self._openvino
        model = _core().read_model(self._code, b"")
        weights = make_weights(self._weights or map(Weight, constants), constants)
        arrays: dict[tuple[str, str], Any] = {}
        addresses = set()
        for parameter in model.get_parameters():
            for name in parameter.output(0).get_names() & weights.keys():
                for use in parameter.output(0).get_target_inputs():
                    key = (name, f"{use.get_node().get_type_name()} {use.get_node().get_attributes()}")
                    if use.get_node().get_type_name() == "Gather":
                        arrays[key] = weights[name]
                    elif key not in arrays:
                        # It caches a repacked weight by its address, and would give it to an operator of another kind.
                        array = weights[name]
                        arrays[key] = array.copy() if array.ctypes.data in addresses else array
                        addresses.add(array.ctypes.data)
                    values = self._as_value(arrays[key], parameter.get_element_type() == openvino.Type.bf16)
                    weight = openvino.op.Constant(values, shared_memory=arrays[key].ndim > 0)
                    use.replace_source_output(weight.output(0))
                model.remove_parameter(parameter)
        model.validate_nodes_and_infer_types()
        settings = {
            "INFERENCE_PRECISION_HINT": "bf16" if self._computes_in_bfloat16(model) else "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "PERFORMANCE_HINT": "LATENCY",
            # Pinning would also pin the program's own thread.
            "ENABLE_CPU_PINNING": False,
        }
        self._compiled, self._arrays = _core().compile_model(model, "CPU", settings), arrays
        self._idle_requests: list[Any] = []

    def _computes_in_bfloat16(self, model: Any) -> bool:
        """Otherwise only the weights have the lower precision."""
        if self._precision != "bf16" or "BF16" not in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            return False
        return not any(node.get_type_name() in _ON_POSITIONS for node in model.get_ops())

    def _as_value(self, array: Any, is_bfloat16: bool) -> Any:
        openvino = self._openvino
        return openvino.Tensor(array, openvino.Shape(list(array.shape)), openvino.Type.bf16) if is_bfloat16 else array

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # A request serves one thread at a time.
        idle = self._idle_requests
        try:
            request = idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        values = [self._as_value(as_array(tensor), tensor.dtype == torch.bfloat16) for tensor in tensors]
        request.infer(values, share_inputs=True, share_outputs=True)
        results = []
        for output in request.output_tensors:
            result = torch.from_numpy(output.data.copy())
            results.append(result.view(torch.bfloat16) if output.element_type == self._openvino.Type.bf16 else result)
        idle.append(request)
        return results


OPENVINO = Engine(
    name=_NAME,
    code_file="model.onnx",
    settings=onnx_graph.SETTINGS,
    build_s=onnx_graph.EXPORT_S,
    build_per_tensor_s=onnx_graph.EXPORT_PER_TENSOR_S,
    copies_weights=True,
    can_share_weights=False,
    is_native=False,
    integer_limit=_INTEGER_LIMIT,
    why_unavailable=_why_unavailable,
    build=_build,
    load=_LoadedCode,
    lower_precisions=lambda device: (*_TYPES, INT8),
    reused_s=onnx_graph.conversion_s,
)
