"""TensorRT through ONNX Runtime's provider, and MIGraphX on AMD. The package holds the built engine.

The weights are inputs of that engine. So it holds none of them, and runs on the module's own memory.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...errors import CacheMismatch, Failed
from ...formats.files import read_versioned_json, write_json
from . import onnx_graph
from .engine import BuildOptions, Options, allows_tf32, with_variable
from .onnxruntime import BoundSession, import_runtime

_IS_AMD = bool(torch.version.hip)
_PROVIDER = "MIGraphXExecutionProvider" if _IS_AMD else "TensorrtExecutionProvider"
_DESCRIPTION = "engine.json"
_FORMAT = 1


def _why_unavailable(device: torch.device) -> str | None:
    if cause := onnx_graph.why_cannot_build("onnxruntime", extra="onnx"):
        return cause
    if _PROVIDER not in import_runtime().get_available_providers():
        return f"the installed build of ONNX Runtime has no {_PROVIDER}"
    return None if device.type == "cuda" else f"it does not run on {device.type}"


def _open(model: Path | bytes, device: torch.device, tf32: str | None, **options: Any) -> Any:
    runtime = import_runtime()
    settings = runtime.SessionOptions()
    settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [(_PROVIDER, {"device_id": device.index or 0, **options})]
    # TensorRT uses TF32 unless this variable forbids it, and loads an engine only under the setting of its build.
    with with_variable("NVIDIA_TF32_OVERRIDE", tf32):
        session = runtime.InferenceSession(model, settings, providers=providers, enable_fallback=False)
    if session.get_providers()[0] != _PROVIDER:
        raise Failed(f"ONNX Runtime could not start its {_PROVIDER}")
    return session


def _build(program: "torch.export.ExportedProgram", code: Path, options: BuildOptions) -> list[str]:
    onnx_graph.refuse_types(program, (torch.float16, torch.float32), "it is given no {}")
    editor, names = onnx_graph.editor_for(program, options)
    inputs = [value.name for value in editor.graph.input if value.name not in names]
    if len(inputs) > len(program.graph_signature.user_inputs):
        raise Failed("it is given no mixture of experts")
    weights = {name: {**program.state_dict, **program.constants}[name] for name in names}
    if not all(weight.device == options.device and weight.is_contiguous() for weight in weights.values()):
        raise Failed("it needs contiguous weights that are all on the GPU")
    outputs = [value.name for value in editor.graph.output]
    tf32 = None if allows_tf32() else "0"
    if _IS_AMD:
        code.write_bytes(editor.model.SerializeToString())
        _compile_for_migraphx(program, code, options, inputs, weights)
    else:
        has_half = any(value.dtype == torch.float16 for value in onnx_graph.tensors_in(program))
        _compile_for_tensor_rt(editor.model, code, options, inputs, tf32, has_half)
    description = {"inputs": inputs, "outputs": outputs, "tf32": tf32, "onnxruntime": import_runtime().__version__}
    write_json(code.with_name(_DESCRIPTION), {"format": _FORMAT, **description})
    return names


def _compile_for_tensor_rt(
    model: Any, code: Path, options: BuildOptions, inputs: list[str], tf32: str | None, has_half: bool
) -> None:
    """With a profile for each dynamic input, opening a session builds the engine. It is saved as a one-node model."""
    import onnx

    assert options.profile
    declared = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    dynamic = {name for name, shape in declared.items() if not all(size.HasField("dim_value") for size in shape)}
    settings: dict[str, Any] = {"trt_fp16_enable": has_half, "trt_dump_ep_context_model": True}
    settings.update(trt_ep_context_file_path=str(code), trt_ep_context_embed_mode=1)
    for end, shapes in zip(("min", "opt", "max"), options.profile, strict=True):
        # The module's state comes after its inputs, and has fixed sizes.
        sizes = {name: "x".join(map(str, shape)) for name, shape in zip(inputs, shapes, strict=False)}
        if named := [f"{name}:{text}" for name, text in sizes.items() if name in dynamic]:
            settings[f"trt_profile_{end}_shapes"] = ",".join(named)
    _open(model.SerializeToString(), options.device, tf32, **settings)
    built = onnx.load(code).graph if code.exists() else None
    if not built or {value.name for value in built.output} != {value.name for value in model.graph.output}:
        raise Failed("TensorRT does not take the whole graph")
    if not {value.name for value in built.input} <= declared.keys():
        raise Failed("TensorRT takes only the last part of the graph")


def _compile_for_migraphx(
    program: Any, code: Path, options: BuildOptions, inputs: list[str], weights: dict[str, Any]
) -> None:
    """It has no profiles. It compiles for the sizes of its first call, and saves that beside the model."""
    assert options.profile
    nodes = {node.name: node for node in program.graph.nodes}
    examples = [nodes[name].meta["val"] for name in program.graph_signature.user_inputs]
    shapes = [*options.profile.typical, *(example.shape for example in examples[len(options.profile.typical) :])]
    tensors = dict(weights)
    for name, shape, example in zip(inputs, shapes, examples, strict=True):
        tensors[name] = torch.ones(shape, dtype=example.dtype, device=options.device)
    session = _open(code.read_bytes(), options.device, None, migraphx_model_cache_dir=str(code.parent))
    BoundSession(session, options.device).run(tensors)
    if not any(code.parent.glob("*.mxr")):
        raise Failed("MIGraphX has not saved its program; that needs ONNX Runtime 1.23 or later")


class _LoadedCode:
    def __init__(self, code: Path, device: torch.device, options: Options) -> None:
        description = read_versioned_json(code.with_name(_DESCRIPTION), _FORMAT)
        # MIGraphX would compile again without a word.
        if (built_with := description["onnxruntime"]) != import_runtime().__version__:
            raise CacheMismatch(f"it was built with ONNX Runtime {built_with}")
        settings = {"migraphx_model_cache_dir": str(code.parent)} if _IS_AMD else {}
        session = _open(code.read_bytes(), device, description["tf32"], **settings)
        self._session = BoundSession(session, device, description["outputs"])
        self._inputs = description["inputs"]

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        self._session.keep(constants)

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self._session.run(dict(zip(self._inputs, tensors, strict=True)))


ENGINE = onnx_graph.engine(
    name="tensorrt",
    code_file="engine.onnx",
    build_s=30.0,
    build_per_tensor_s=0.2,
    is_native=True,
    # Before its version 10, TensorRT computes int64 in 32 bits.
    integer_limit=2**24,
    why_unavailable=_why_unavailable,
    build=_build,
    load=_LoadedCode,
    sizes="one" if _IS_AMD else "range",
    needs_gpu=True,
)
