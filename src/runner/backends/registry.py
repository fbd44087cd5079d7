"""Every back end, and every kind of cache."""

from pathlib import Path

from runner.backends.ascend import ASCEND
from runner.backends.cpu import CPU
from runner.backends.cuda import CUDA
from runner.backends.kernel_cache import folder_cache
from runner.backends.rocm.backend import ROCM
from runner.backends.xpu import XPU

# `device=auto` takes the first accelerator that is present.
BACKENDS = {backend.name: backend for backend in (CPU, CUDA, ROCM, ASCEND, XPU)}

INDUCTOR_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
INDUCTOR = folder_cache(
    "inductor",
    INDUCTOR_VARIABLE,
    defeating_values={"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1", "TORCHINDUCTOR_FX_GRAPH_CACHE": "0"},
)
_TRITON = folder_cache("triton", "TRITON_CACHE_DIR", defeating_values={"TRITON_ALWAYS_COMPILE": "1"})
# These hold kernels for the device alone, so they also serve a host with another processor.
VENDOR_CACHES = {cache.part: cache for backend in BACKENDS.values() for cache in backend.caches}
KERNEL_CACHES = {**VENDOR_CACHES, INDUCTOR.part: INDUCTOR, _TRITON.part: _TRITON}


def own_folders() -> list[list[Path]]:
    """For each library that has default folders of its own, those folders."""
    return [cache.own_folders.folders() for cache in KERNEL_CACHES.values() if cache.own_folders]
