"""ONNX Runtime, in whichever build is installed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from . import onnx_graph
from .engine import Engine, why_not_installed

_NAME = "onnxruntime"
# By torch's device type, the best first. torch calls AMD's GPUs "cuda" too.
_PROVIDERS = {
    "cpu": ("CPUExecutionProvider",),
    "cuda": ("CUDAExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider"),
}
_ONLY_FATAL_MESSAGES = 4


def _import() -> Any:
    onnx_graph.turn_off_telemetry()
    import onnxruntime

    # For a program that had imported it before the variable was set.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _provider(device_type: str) -> str | None:
    available = _import().get_available_providers()
    return next((name for name in _PROVIDERS.get(device_type, ()) if name in available), None)


def _why_unavailable(device: torch.device) -> str | None:
    if cause := why_not_installed(_NAME, "onnxruntime") or onnx_graph.why_cannot_export(_NAME):
        return cause
    if _provider(device.type) is None:
        return f"the installed build of ONNX Runtime does not run on {device.type}"
    return None


def _build(program: "torch.export.ExportedProgram", code: Path) -> list[str]:
    import onnx

    onnx_graph.refuse_types(program, (torch.float16, torch.float32, torch.float64), "ONNX Runtime is given no {}")
    model, names = onnx_graph.graph_with_weight_inputs(program)
    first_weight = len(model.graph.input) - len(names)
    # It optimises only initializers. These name a file that is never read, because `bind` supplies their values.
    for weight in model.graph.input[first_weight:]:
        tensor_type = weight.type.tensor_type
        initializer = model.graph.initializer.add(
            name=weight.name,
            data_type=tensor_type.elem_type,
            dims=[size.dim_value for size in tensor_type.shape.dim],
            data_location=onnx.TensorProto.EXTERNAL,
        )
        initializer.external_data.add(key="location", value="weights")
    del model.graph.input[first_weight:]
    code.write_bytes(model.SerializeToString())
    return names


class _LoadedCode:
    def __init__(self, code: Path, device: torch.device) -> None:
        self._runtime = _import()
        self._code = code.read_bytes()
        self._device = device

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        options = self._runtime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL_MESSAGES
        options.intra_op_num_threads = torch.get_num_threads()
        # Its idle threads would keep spinning after a call, on the cores that the eager parts need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        arrays = list(map(onnx_graph.weight_array, constants.values()))
        weights = [self._runtime.OrtValue.ortvalue_from_numpy(array) for array in arrays]
        options.add_external_initializers(list(constants), weights)
        provider = _provider(self._device.type)
        if provider is None:
            raise RuntimeError(f"the installed build of ONNX Runtime does not run on {self._device.type}")
        session = self._runtime.InferenceSession(
            self._code, options, providers=[(provider, self._provider_options(provider))], enable_fallback=False
        )
        if session.get_providers()[0] != provider:
            raise RuntimeError(f"ONNX Runtime could not start its {provider}")
        self._input_names = [value.name for value in session.get_inputs()]
        self._session = session

    def _provider_options(self, provider: str) -> dict[str, Any]:
        if self._device.type == "cpu":
            return {}
        options: dict[str, Any] = {"device_id": self._device.index}
        if provider == "CUDAExecutionProvider":
            options.update(use_tf32=int(torch.backends.cuda.matmul.allow_tf32), cudnn_conv_algo_search="HEURISTIC")
        return options

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # GPU tensors pass through the host. The benchmark includes that cost.
        feeds = dict(zip(self._input_names, map(_array, tensors), strict=True))
        return [torch.from_numpy(array).to(self._device) for array in self._session.run(None, feeds)]


def _array(tensor: torch.Tensor) -> Any:
    return tensor.contiguous().numpy(force=True)


ONNX_RUNTIME = Engine(
    name=_NAME,
    code_file="model.onnx",
    settings=onnx_graph.SETTINGS,
    build_s=onnx_graph.EXPORT_S,
    build_per_tensor_s=onnx_graph.EXPORT_PER_TENSOR_S,
    copies_weights=True,
    is_native=False,
    integer_limit=None,
    why_unavailable=_why_unavailable,
    build=_build,
    load=_LoadedCode,
    reused_s=onnx_graph.conversion_s,
)
