"""OpenVINO, for float32 modules on the CPU."""

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from . import onnx_graph
from .engine import Engine, why_not_installed

_NAME = "openvino"
_CONVERTER = "openvino.tools.ovc"
# It computes int64 in 32 bits, and many operators even in float32.
_INTEGER_LIMIT = 2**23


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


def _build(program: "torch.export.ExportedProgram", code: Path) -> list[str]:
    onnx_graph.refuse_types(program, (torch.float32,), "it would compute this module's {} in float32")
    model, names = onnx_graph.graph_with_weight_inputs(program)
    code.write_bytes(model.SerializeToString())
    return names


class _LoadedCode:
    def __init__(self, code: Path, device: torch.device) -> None:
        self._openvino = _import()
        self._code = code.read_bytes()

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        openvino = self._openvino
        model = _core().read_model(self._code, b"")
        arrays: dict[tuple[str, str], Any] = {}
        addresses = set()
        for parameter in model.get_parameters():
            for name in parameter.output(0).get_names() & constants.keys():
                for use in parameter.output(0).get_target_inputs():
                    # It caches a repacked weight by its address, and would give it to an operator of another kind.
                    key = (name, f"{use.get_node().get_type_name()} {use.get_node().get_attributes()}")
                    if key not in arrays:
                        array = onnx_graph.weight_array(constants[name])
                        arrays[key] = array.copy() if array.ctypes.data in addresses else array
                        addresses.add(array.ctypes.data)
                    weight = openvino.op.Constant(arrays[key], shared_memory=arrays[key].ndim > 0)
                    use.replace_source_output(weight.output(0))
                model.remove_parameter(parameter)
        model.validate_nodes_and_infer_types()
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "PERFORMANCE_HINT": "LATENCY",
            # Pinning would also pin the program's own thread.
            "ENABLE_CPU_PINNING": False,
        }
        self._compiled, self._weights = _core().compile_model(model, "CPU", settings), arrays
        self._idle_requests: list[Any] = []

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # A request serves one thread at a time.
        idle = self._idle_requests
        try:
            request = idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        request.infer([tensor.numpy(force=True) for tensor in tensors], share_inputs=True, share_outputs=True)
        arrays = [output.data.copy() for output in request.output_tensors]
        idle.append(request)
        return [torch.from_numpy(array) for array in arrays]


OPENVINO = Engine(
    name=_NAME,
    code_file="model.onnx",
    settings=onnx_graph.SETTINGS,
    build_s=onnx_graph.EXPORT_S,
    build_per_tensor_s=onnx_graph.EXPORT_PER_TENSOR_S,
    copies_weights=True,
    is_native=False,
    integer_limit=_INTEGER_LIMIT,
    why_unavailable=_why_unavailable,
    build=_build,
    load=_LoadedCode,
    reused_s=onnx_graph.conversion_s,
)
