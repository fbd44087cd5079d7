"""OpenVINO, for float32 and bfloat16 modules on the CPU."""

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..weights import copy_of
from . import onnx_graph
from .engine import BuildOptions, Options
from .onnx_graph import INT8, WRITTEN, ZERO_POINT, Weight, array_view, as_array, make_weights, read_weights

if TYPE_CHECKING:
    from .onnx_editor import Editor, Product

_CONVERTER = "openvino.tools.ovc"
_KEPT_SIZES = 16
_MAX_KEPT_KERNELS = 5000
_TYPES = {"fp16": "float16", "bf16": "bfloat16"}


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
    return onnx_graph.why_cannot_build("openvino", extra="openvino")


def _build(program: "torch.export.ExportedProgram", code: Path, options: BuildOptions) -> list[str]:
    types = (torch.float32, torch.bfloat16)
    onnx_graph.refuse_types(program, types, "it would compute this module's {} in float32")
    editor, names = onnx_graph.editor_for(program, options)
    editor.replace_products(functools.partial(_product, editor, options.precision))
    editor.finish(code)
    code.write_bytes(editor.model.SerializeToString())
    return names


def _product(editor: "Editor", precision: str, product: "Product") -> str | None:
    if precision == INT8 and (weight := product.as_int8()):
        return _int8_product(editor, product, weight)
    if product.is_in_bfloat16:
        return _half_product(editor, product, "bfloat16")
    return _half_product(editor, product, _TYPES[precision]) if precision in _TYPES else None


def _half_product(editor: "Editor", product: "Product", dtype: str) -> str:
    """With a float32 activation, it would convert the weight once, and keep the float32 copy."""
    matrix = product.source
    if product.source_type != dtype:
        weight = Weight(product.source, dtype, product.is_transposed)
        editor.take(weight, product)
        matrix = weight.name
    if product.source_type != dtype or not product.is_transposed:
        matrix = editor.add("Transpose", matrix, perm=[1, 0])
    return editor.cast(editor.add("MatMul", editor.cast(product.activation, dtype), matrix), "float32")


def _int8_product(editor: "Editor", product: "Product", weight: Weight) -> str:
    """It recognises these nodes, and converts each value as it reads it for the product."""
    editor.take(weight, product)
    values = editor.cast(weight.name, "float32")
    zero_point = editor.cast(editor.constant(ZERO_POINT, "uint8"), "float32")
    scales = editor.add("Unsqueeze", weight.scales_name, editor.constant([2]))
    blocks = editor.add("Mul", editor.add("Sub", values, zero_point), scales)
    matrix = editor.add("Reshape", blocks, editor.constant([product.outputs, product.inputs]))
    return editor.add("MatMul", product.activation, editor.add("Transpose", matrix, perm=[1, 0]))


def _has_bfloat16_units() -> bool:
    is_allowed = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(is_allowed and "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"))


def _widen_weights_while_reading(model: Any) -> Any:
    """Otherwise it would keep two float32 copies of each 16-bit weight, and read twice the memory in each call."""
    openvino = _import()
    ops = importlib.import_module("openvino.opset13")
    half = (openvino.Type.bf16, openvino.Type.f16)
    for node in model.get_ops():
        if node.get_type_name() == "MatMul" and node.get_output_element_type(0) in half:
            # The activation, before its cast.
            node.input(0).replace_source_output(node.input_value(0).get_node().input_value(0))
        elif node.get_type_name() == "Constant" and node.get_output_element_type(0) in half:
            for use in node.output(0).get_target_inputs():
                if use.get_node().get_type_name() in ("Gather", "MatMul", "Transpose"):
                    widened = ops.convert(node, openvino.Type.f32)
                    widened.get_rt_info()["decompression_0"] = ""
                    use.replace_source_output(widened.output(0))
    # It uses those kernels only for what it takes for a language model: one with attention and a variable.
    state = ops.read_value(ops.constant([[[[0.0]]]], openvino.Type.f32), "unused")
    attention = ops.assign(ops.scaled_dot_product_attention(state, state, state), "unused")
    return openvino.Model(results=model.get_results(), sinks=[attention], parameters=model.get_parameters())


class _LoadedCode:
    def __init__(self, code: Path, device: torch.device, options: Options) -> None:
        self._openvino = _import()
        self._code = code.read_bytes()
        self._weights = read_weights(code)
        self._precision = options.precision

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
        is_float32 = self._precision == INT8 or not any(array.itemsize == 2 for array in weights.values())
        if not is_float32 and not _has_bfloat16_units():
            model = _widen_weights_while_reading(model)
            is_float32 = True
        model.validate_nodes_and_infer_types()
        settings = {
            # The second keeps each operator's own type, and would not quantise the inputs of int8 products.
            **({"INFERENCE_PRECISION_HINT": "f32"} if is_float32 else {"EXECUTION_MODE_HINT": "ACCURACY"}),
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "PERFORMANCE_HINT": "LATENCY",
            # Pinning would also pin the program's own thread.
            "ENABLE_CPU_PINNING": False,
            # It keeps a kernel for each operator and size that it has seen, by default 5,000 of each kind.
            "CPU_RUNTIME_CACHE_CAPACITY": min(_KEPT_SIZES * max(len(weights), 1), _MAX_KEPT_KERNELS),
        }
        self._compiled = _core().compile_model(model, "CPU", settings)
        self._arrays = arrays
        inputs = {name: at for at, port in enumerate(self._compiled.inputs) for name in port.get_names()}
        names = [(at, name) for at, port in enumerate(self._compiled.outputs) for name in port.get_names()]
        # For each output that is written into an input: the position of that input.
        self._written = {at: inputs[name.removesuffix(WRITTEN)] for at, name in names if name.endswith(WRITTEN)}
        self._idle_requests: list[Any] = []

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
        # The request keeps its arrays, and one that kept a cache's storage would look like a view of the program's.
        arrays = [(array_view if at in self._written.values() else as_array)(one) for at, one in enumerate(tensors)]
        values = list(map(self._as_value, arrays, [one.dtype == torch.bfloat16 for one in tensors]))
        for output, position in self._written.items():
            if not isinstance(values[position], self._openvino.Tensor):
                values[position] = self._openvino.Tensor(values[position], shared_memory=True)
            request.set_output_tensor(output, values[position])
        request.infer(values, share_inputs=True, share_outputs=True)
        results = []
        for output in map(request.get_output_tensor, range(len(self._compiled.outputs) - len(self._written))):
            result = copy_of(torch.from_numpy(output.data))
            results.append(result.view(torch.bfloat16) if output.element_type == self._openvino.Type.bf16 else result)
        idle.append(request)
        return results


ENGINE = onnx_graph.engine(
    name="openvino",
    copies_weights=True,
    can_share_weights=False,
    # It computes int64 in 32 bits, and many operators even in float32.
    integer_limit=2**23,
    why_unavailable=_why_unavailable,
    build=_build,
    load=_LoadedCode,
    library="openvino",
    lower_precisions=lambda device: (*_TYPES, INT8),
)
