"""ONNX Runtime, in whichever build is installed."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ...errors import Failed
from ..guards.watch import address_of
from . import onnx_graph
from .engine import BuildOptions, Options, allows_tf32
from .onnx_graph import INT8, WRITTEN, Weight, as_array, make_weights, read_weights

if TYPE_CHECKING:
    from .onnx_editor import Editor, Product

# By torch's device type, the best first. torch calls AMD's GPUs "cuda" too.
_PROVIDERS = {
    "cpu": ("CPUExecutionProvider",),
    "cuda": ("CUDAExecutionProvider", "MIGraphXExecutionProvider", "ROCMExecutionProvider"),
}
_ONLY_FATAL_MESSAGES = 4
_OWN_OPERATORS = "com.microsoft"
_INT8_ACTIVATIONS = 4
# ONNX's numbers for them.
_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}


def _provider(device_type: str) -> str | None:
    available = import_runtime().get_available_providers()
    return next((name for name in _PROVIDERS.get(device_type, ()) if name in available), None)


def _why_unavailable(device: torch.device) -> str | None:
    if cause := onnx_graph.why_cannot_build("onnxruntime", extra="onnxruntime"):
        return cause
    if _provider(device.type) is None:
        return f"the installed build of ONNX Runtime does not run on {device.type}"
    return None


def _build(program: "torch.export.ExportedProgram", code: Path, options: BuildOptions) -> list[str]:
    is_on_cpu = all(value.is_cpu for value in onnx_graph.tensors_in(program))
    types = (torch.float16, torch.float32, torch.float64, *([torch.bfloat16] if is_on_cpu else []))
    onnx_graph.refuse_types(program, types, "ONNX Runtime is given no {}")
    editor, names = onnx_graph.editor_for(program, options)
    if is_on_cpu:
        editor.model.opset_import.add(domain=_OWN_OPERATORS, version=1)
        editor.replace_products(functools.partial(_product, editor, options.precision))
    weights = editor.finish(code)
    graph = editor.graph
    # It optimises only initializers. Each names a file, which `bind` supplies from memory.
    for weight in weights:
        tensor_type = weight.type.tensor_type
        initializer = graph.initializer.add(name=weight.name, data_type=tensor_type.elem_type, data_location="EXTERNAL")
        initializer.dims.extend(size.dim_value for size in tensor_type.shape.dim)
        initializer.external_data.add(key="location", value=_file_of(weight.name))
    del graph.input[len(graph.input) - len(weights) :]
    code.write_bytes(editor.model.SerializeToString())
    return names


def _file_of(weight: str) -> str:
    # A module's names may hold characters that a path must not.
    return hashlib.sha256(weight.encode()).hexdigest()[:16]


def _product(editor: "Editor", precision: str, product: "Product") -> str | None:
    if precision == INT8 and (weight := product.as_int8()):
        editor.take(weight, product)
        sizes = {"K": product.inputs, "N": product.outputs, "block_size": weight.block}
        options: dict[str, Any] = {"bits": 8, "accuracy_level": _INT8_ACTIVATIONS, "domain": _OWN_OPERATORS, **sizes}
        return editor.add("MatMulNBits", product.activation, weight.name, weight.scales_name, **options)
    if product.source_type != "float32":
        if precision == INT8:
            return None
        raise Failed("it would need a float32 copy of the module's bfloat16 weights, which is twice their size")
    if product.is_transposed:
        return None
    # It would keep a transposed copy of each weight until all are packed.
    return editor.add("FusedMatMul", product.activation, product.source, transB=1, domain=_OWN_OPERATORS)


class _LoadedCode:
    def __init__(self, code: Path, device: torch.device, options: Options) -> None:
        self._runtime = import_runtime()
        self._code = code.read_bytes()
        self._weights = read_weights(code)
        self._device = device
        self._options = options

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        options = self._runtime.SessionOptions()
        options.log_severity_level = _ONLY_FATAL_MESSAGES
        options.intra_op_num_threads = torch.get_num_threads()
        # Its idle threads would keep spinning after a call, on the cores that the eager parts need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if self._options.has_growing_inputs:
            # It would keep a plan and blocks of memory for each size that it has seen.
            options.enable_mem_pattern = options.enable_cpu_mem_arena = False
        # By default it runs the graph's checks last, and keeps all that they look at until then.
        options.execution_order = self._runtime.ExecutionOrder.PRIORITY_BASED
        arrays = make_weights(self._weights or map(Weight, constants), constants)
        # The other way came with its version 1.24.
        if self._weights is None or not hasattr(options, "add_external_initializers_from_files_in_memory"):
            values = list(map(self._runtime.OrtValue.ortvalue_from_numpy, arrays.values()))
            options.add_external_initializers(list(arrays), values)
        elif arrays:
            # Then it copies only the weights that it repacks for a faster product.
            options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
            options.add_session_config_entry("session.disable_prepacking", str(int(self._options.shares_weights)))
            files = [array.reshape(-1).view("uint8") for array in arrays.values()]
            names = list(map(_file_of, arrays))
            options.add_external_initializers_from_files_in_memory(names, files, list(map(len, files)))
        provider = _provider(self._device.type)
        if provider is None:
            raise RuntimeError(f"the installed build of ONNX Runtime does not run on {self._device.type}")
        settings: dict[str, Any] = {} if self._device.type == "cpu" else {"device_id": self._device.index}
        if provider == "CUDAExecutionProvider":
            settings.update(use_tf32=int(allows_tf32()), cudnn_conv_algo_search="HEURISTIC")
        providers = [(provider, settings)]
        session = self._runtime.InferenceSession(self._code, options, providers=providers, enable_fallback=False)
        if session.get_providers()[0] != provider:
            raise RuntimeError(f"ONNX Runtime could not start its {provider}")
        self._input_names = [value.name for value in session.get_inputs()]
        # NumPy's arrays are the quickest way in on the CPU, but they have no bfloat16.
        has_bfloat16 = any("bfloat16" in value.type for value in (*session.get_inputs(), *session.get_outputs()))
        writes_inputs = any(value.name.endswith(WRITTEN) for value in session.get_outputs())
        needs_binding = has_bfloat16 or writes_inputs or self._device.type != "cpu"
        self._bound = BoundSession(session, self._device) if needs_binding else None
        self._session = session
        self._arrays = arrays

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self._bound:
            return self._bound.run(dict(zip(self._input_names, tensors, strict=True)))
        feeds = dict(zip(self._input_names, map(as_array, tensors), strict=True))
        return list(map(torch.from_numpy, self._session.run(None, feeds)))


ENGINE = onnx_graph.engine(
    name="onnxruntime",
    copies_weights=True,
    why_unavailable=_why_unavailable,
    build=_build,
    load=_LoadedCode,
    library="onnxruntime",
    lower_precisions=lambda device: (INT8,) if device.type == "cpu" else (),
)


def import_runtime() -> Any:
    onnx_graph.turn_off_telemetry()
    import onnxruntime

    # For a program that had imported it before the variable was set.
    onnxruntime.disable_telemetry_events()
    return onnxruntime


class BoundSession:
    """Runs a session on torch's own memory, so that it can write there, and a GPU's tensors stay on the GPU."""

    def __init__(self, session: Any, device: torch.device, output_names: Sequence[str] = ()) -> None:
        self._session = session
        self._device = device
        self._place = (device.type, device.index or 0)
        self._input_names = {value.name for value in session.get_inputs()}
        names = output_names or [value.name for value in session.get_outputs()]
        self._output_names = [name for name in names if not name.endswith(WRITTEN)]
        self._written = {name.removesuffix(WRITTEN) for name in names if name.endswith(WRITTEN)}
        # A binding serves one thread at a time.
        self._idle_bindings: list[Any] = []
        # It has only addresses, and an empty tensor has none.
        self._kept: Mapping[str, torch.Tensor] = {}
        self._stand_by = torch.empty(16, device=device)

    def keep(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._kept = tensors
        self._idle_bindings = []

    def _bind(self, binding: Any, tensors: Mapping[str, torch.Tensor]) -> None:
        for name in self._input_names & tensors.keys():
            tensor = tensors[name]
            memory = (_TYPES[tensor.dtype], tensor.shape, address_of(tensor if tensor.numel() else self._stand_by))
            binding.bind_input(name, *self._place, *memory)
            if name in self._written:
                binding.bind_output(name + WRITTEN, *self._place, *memory)

    def run(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        idle = self._idle_bindings
        try:
            binding = idle.pop()
        except IndexError:
            binding = self._session.io_binding()
            self._bind(binding, self._kept)
        for name in self._output_names:
            binding.bind_output(name, *self._place)
        self._bind(binding, tensors)
        # It has a stream of its own, and may reuse the memory of earlier outputs that torch's kernels still read.
        torch.get_device_module(self._device).synchronize(self._device)
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        # These values lie in the binding's own list, so they are taken before it changes.
        values = binding.get_outputs()
        results = list(map(_as_tensor, values[: len(self._output_names)]))
        binding.clear_binding_outputs()
        idle.append(binding)
        return results


def _as_tensor(value: Any) -> torch.Tensor:
    # Before ONNX Runtime 1.26, only the object inside has this method.
    tensor: torch.Tensor = torch.from_dlpack(value._get_c_value().__dlpack__())
    return tensor.view(torch.bool) if value.data_type() == "tensor(bool)" else tensor
