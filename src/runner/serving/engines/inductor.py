"""AOTInductor, torch's own ahead-of-time compiler."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .engine import Engine, Options

_SETTINGS = {
    "aot_inductor.package_constants_in_so": False,
    "always_keep_tensor_constants": True,
    # The server may run with more threads than the machine that built the package had.
    "cpp.dynamic_threads": True,
    # Plan for many threads, or a loop is split along the batch alone and a batch of 1 runs on one core.
    "cpp.threads": 64,
    "cpp.min_chunk_size": 16,
}
# Before this, a loader copies the weights that it is given, and takes no device.
_OLDEST_TORCH = "2.8"


def _why_unavailable(device: torch.device) -> str | None:
    # The compiler's modules are imported in the functions that build, because a server that only loads needs none.
    from torch.utils import cpp_extension

    if torch.__version__ < _OLDEST_TORCH:
        return f"packages need torch {_OLDEST_TORCH} or later, and this is {torch.__version__}"
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        return f"there is no C++ compiler ({compiler} is not on PATH; CXX names another)"
    home = "ROCM_HOME" if torch.version.hip else "CUDA_HOME"
    if device.type == "cuda" and not getattr(cpp_extension, home):
        return f"there is no toolkit to compile against for the GPU (set {home})"
    return None


def _build(program: "torch.export.ExportedProgram", code: Path, precision: str) -> list[str]:
    from torch._inductor import aoti_compile_and_package, config

    settings: dict[str, Any] = dict(_SETTINGS)
    # The wrapper only calls kernels, and optimising it is a third of the build. Older releases lack the setting.
    if hasattr(config.aot_inductor, "compile_wrapper_opt_level"):
        settings["aot_inductor.compile_wrapper_opt_level"] = "O0"
    # A pool of compiling processes would outlive a build in a user's program.
    settings["compile_threads"] = 1
    with torch.no_grad():
        aoti_compile_and_package(program, package_path=str(code), inductor_configs=settings)
    names: list[str] = _open(code, None).get_constant_fqns()
    return names


def _open(code: Path, device_index: int | None) -> Any:
    # The public loader compiles processor probes, which takes seconds; the fingerprint has made those checks.
    index = -1 if device_index is None else device_index
    return torch._C._aoti.AOTIModelPackageLoader(str(code), "model", False, 1, index)


class _LoadedCode:
    def __init__(self, code: Path, device: torch.device, options: Options) -> None:
        self._loader = _open(code, device.index)
        self._bound: Mapping[str, torch.Tensor] = {}

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        if constants:
            self._loader.load_constants(dict(constants), False, True, True)
        # The loader keeps only pointers.
        self._bound = constants

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results: list[torch.Tensor] = self._loader.run(list(tensors))
        return results


INDUCTOR = Engine(
    name="inductor",
    code_file="model.pt2",
    settings=_SETTINGS,
    build_s=10.0,
    build_per_tensor_s=0.12,
    copies_weights=False,
    can_share_weights=True,
    is_native=True,
    integer_limit=None,
    why_unavailable=_why_unavailable,
    build=_build,
    load=_LoadedCode,
)
