"""The exported graph on torch's own kernels. It needs no compiler, and is faster by running inside CUDA graphs."""

import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...errors import Failed
from .engine import BuildOptions, Engine, Options, why_torch_is_too_old


def _why_unavailable(device: torch.device) -> str | None:
    if not hasattr(torch.get_device_module(device), "CUDAGraph"):
        return f"it does not run on {device.type}"
    return why_torch_is_too_old()


def _build(program: "torch.export.ExportedProgram", code: Path, options: BuildOptions) -> list[str]:
    """The code is Python. Its `forward` takes the constants and then the inputs."""
    if program.graph.find_nodes(op="get_attr"):
        raise Failed("its graph has a branch or a loop")
    nodes = {node.name: node for node in program.graph.nodes}
    constants = [spec for spec in program.graph_signature.input_specs if spec.target]
    names = [spec.target if nodes[spec.arg.name].users else None for spec in constants]
    python = program.graph.python_code("self")
    lines = [_import_line(name, value) for name, value in python.globals.items() if value is not torch.device]
    code.write_text("\n".join([*lines, f"CONSTANTS = {names!r}", python.src]), encoding="utf-8")
    return [name for name in names if name]


def _import_line(name: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{name} = float('{value}')"
    if isinstance(value, types.ModuleType):
        return f"import {value.__name__} as {name}"
    module = "types" if value is types.NoneType else value.__module__
    return f"from {module} import {value.__name__} as {name}"


class _LoadedCode:
    def __init__(self, code: Path, device: torch.device, options: Options) -> None:
        def on_this_gpu(type: str, index: int | None = None) -> torch.device:
            return device if type == device.type else torch.device(type)

        self._code: dict[str, Any] = {"device": on_this_gpu}
        exec(compile(code.read_bytes(), code, "exec"), self._code)

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        self._constants = [constants[name] if name else None for name in self._code["CONSTANTS"]]

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(self._code["forward"](None, *self._constants, *tensors))


ENGINE = Engine(
    name="cuda_graph",
    code_file="graph.py",
    graph="unchanged",
    settings={},
    build_s=2.0,
    build_per_tensor_s=0.01,
    why_unavailable=_why_unavailable,
    build=_build,
    load=_LoadedCode,
    needs_gpu=True,
    captured="always",
    holds_all_scores=False,
)
