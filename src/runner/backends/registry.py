"""Every back end, and every kind of cache."""

import importlib.util
import re
import sys
from pathlib import Path

from runner.backends.backend import Backend, TorchDevice
from runner.backends.compile_caches import COMPILE_CACHES, users_caches
from runner.backends.kernel_cache import KernelCache
from runner.backends.rocm.backend import ROCM

CPU = Backend("cpu", TorchDevice("cpu"), is_accelerator=False)
# Only the driver's cache. SYCL's own (`SYCL_CACHE_PERSISTENT`) has crashed torch 2.13.
_DRIVER = KernelCache("xpu", "NEO_CACHE_DIR", is_drivers=True, defeating_values={"NEO_CACHE_PERSISTENT": "0"})
XPU = Backend("xpu", TorchDevice("xpu"), cache=_DRIVER)
# cuDNN keeps its plans in the process, so an eager pass leaves nothing on disk.
CUDA = Backend(
    "cuda",
    TorchDevice("cuda", version_fields={"hip": False}),
    library_versions=lambda torch: {"runtime": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())},
    has_convolution_library=True,
)

_OPERATORS = KernelCache(
    "npu", "ACL_OP_COMPILER_CACHE_DIR", is_drivers=True, switches={"ACL_OP_COMPILER_CACHE_MODE": "enable"}
)
# Huawei's NPUs.
ASCEND = Backend(
    "npu",
    TorchDevice("npu", plugin="torch_npu", profiler="torch_npu.profiler"),
    library_versions=lambda torch: {"torch_npu": str(sys.modules["torch_npu"].__version__)},
    cache=_OPERATORS,
    has_fused_optimizer=False,
)

# `device=auto` takes the first accelerator that is present.
BACKENDS = {backend.name: backend for backend in (CPU, CUDA, ROCM, ASCEND, XPU)}

# These hold kernels for the device alone, so they also serve a host with another processor.
VENDOR_CACHES = {backend.cache.part: backend.cache for backend in BACKENDS.values() if backend.cache}
KERNEL_CACHES = {**VENDOR_CACHES, **COMPILE_CACHES}


def caches_in(root: Path) -> dict[str, KernelCache]:
    """With those that users' jobs have added to this cache folder."""
    return {**KERNEL_CACHES, **users_caches(root)}


def name_for_device_type(device_type: str) -> str:
    """The back end that the installed torch means by, for example, "cuda". This does not import torch."""
    spec = importlib.util.find_spec("torch")
    file = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    source = file.read_text() if file and file.is_file() else ""
    fields_set = re.findall(r"(?m)^(\w+)[^=\n]*=\s*['\"]", source)
    for backend in BACKENDS.values():
        fields = backend.device.version_fields.items()
        if backend.device.type == device_type and all((name in fields_set) == is_set for name, is_set in fields):
            return backend.name
    return device_type
