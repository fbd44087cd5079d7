"""AOTInductor, torch's own ahead-of-time compiler."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from ...errors import CacheMismatch
from ..guards.watch import address_of
from .engine import BuildOptions, Engine, Options, why_torch_is_too_old, with_variable

_SETTINGS = {
    "aot_inductor.package_constants_in_so": False,
    "always_keep_tensor_constants": True,
    # The server may run with more threads than the machine that built the package had.
    "cpp.dynamic_threads": True,
    # Plan for many threads, or a loop is split along the batch alone and a batch of 1 runs on one core.
    "cpp.threads": 64,
    "cpp.min_chunk_size": 16,
}
# The code for a GPU assumes that each tensor starts at a multiple of this.
_ALIGNMENT_BYTES = 16


def _why_unavailable(device: torch.device) -> str | None:
    # The compiler's modules are imported in the functions that build, because a server that only loads needs none.
    from torch.utils import cpp_extension

    if cause := why_torch_is_too_old():
        return cause
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        return f"there is no C++ compiler ({compiler} is not on PATH; CXX names another)"
    home = "ROCM_HOME" if torch.version.hip else "CUDA_HOME"
    if device.type == "cuda" and not getattr(cpp_extension, home):
        return f"there is no toolkit to compile against for the GPU (set {home})"
    return None


def _build(program: "torch.export.ExportedProgram", code: Path, options: BuildOptions) -> list[str]:
    from torch._inductor import aoti_compile_and_package, config

    settings: dict[str, Any] = dict(_SETTINGS)
    # The wrapper only calls kernels, and optimising it is a third of the build. On a GPU those calls are the cost.
    if options.device.type == "cpu" and hasattr(config.aot_inductor, "compile_wrapper_opt_level"):
        settings["aot_inductor.compile_wrapper_opt_level"] = "O0"
    with torch.no_grad(), _with_driver_stub(options.device), compile_workers(options.device) as workers:
        aoti_compile_and_package(program, package_path=str(code), inductor_configs={**settings, **workers})
    return list(_open(code, options.device, is_captured=False).get_constant_fqns())


@contextmanager
def compile_workers(device: torch.device) -> Iterator[dict[str, Any]]:
    """Settings with which a GPU's kernels compile on all cores. Only a pool of the program's own outlives the block."""
    from torch._inductor import async_compile, config

    settings: dict[str, Any] = {"compile_threads": 1} if device.type == "cpu" else {}
    # Its timer's thread would stay for half a minute, and before torch 2.13 any thread prevents CUDA graphs.
    if hasattr(config, "quiesce_async_compile_pool"):
        settings["quiesce_async_compile_pool"] = False
    with ExitStack() as stack:
        if not async_compile.AsyncCompile.process_pool.cache_info().currsize:
            stack.callback(async_compile.shutdown_compile_workers)
        yield settings


def _with_driver_stub(device: torch.device) -> AbstractContextManager[None]:
    """The code is linked against the driver. torch finds its stub only if the CUDA_HOME variable is set."""
    from torch.utils.cpp_extension import CUDA_HOME

    if device.type != "cuda" or not CUDA_HOME:
        return nullcontext()
    stubs = [str(Path(CUDA_HOME, folder, "stubs")) for folder in ("lib64", "lib")]
    return with_variable("LIBRARY_PATH", os.pathsep.join(filter(None, [os.environ.get("LIBRARY_PATH"), *stubs])))


def _on(device: torch.device) -> Any:
    """The loader makes its GPU the current one, and its kernels run on the current one. -1 changes nothing."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def _open(code: Path, device: torch.device, *, is_captured: bool) -> Any:
    # The public loader compiles processor probes, which takes seconds; the fingerprint has made those checks.
    index = -1 if device.index is None else device.index
    with _on(device):
        # Unless it is told that only one thread runs it, it waits for events, which a capture does not allow.
        return torch._C._aoti.AOTIModelPackageLoader(str(code), "model", is_captured, 1, index)


def _is_aligned(tensor: torch.Tensor) -> bool:
    return address_of(tensor) % _ALIGNMENT_BYTES == 0


class _LoadedCode:
    def __init__(self, code: Path, device: torch.device, options: Options) -> None:
        self._loader = _open(code, device, is_captured=options.is_captured)
        self._device = device

    def bind(self, constants: Mapping[str, torch.Tensor]) -> None:
        if not all(tensor.is_cpu or _is_aligned(tensor) for tensor in constants.values()):
            raise CacheMismatch("one is a slice that does not start at a multiple of 16 bytes")
        if constants:
            with _on(self._device):
                self._loader.load_constants(dict(constants), False, True, True)
        # The loader keeps only pointers.
        self._bound = constants

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self._device.type == "cpu":
            return list(self._loader.run(list(tensors)))
        with _on(self._device):
            return list(self._loader.run([tensor if _is_aligned(tensor) else tensor.clone() for tensor in tensors]))


ENGINE = Engine(
    name="inductor",
    graph="compiled",
    code_file="model.pt2",
    settings=_SETTINGS,
    build_s=10.0,
    build_per_tensor_s=0.12,
    is_native=True,
    why_unavailable=_why_unavailable,
    build=_build,
    load=_LoadedCode,
    captured="optionally",
    queues_threads=True,
)
