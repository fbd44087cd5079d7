"""Huawei's Ascend NPUs, through `torch_npu`."""

import sys
from typing import Any

from runner.backends.backend import Backend, TorchDevice
from runner.backends.kernel_cache import folder_cache


def _library_versions(_torch: Any) -> dict[str, str]:
    return {"torch_npu": str(sys.modules["torch_npu"].__version__)}


_OPERATORS = folder_cache(
    "npu", "ACL_OP_COMPILER_CACHE_DIR", is_drivers=True, switches={"ACL_OP_COMPILER_CACHE_MODE": "enable"}
)
ASCEND = Backend(
    "npu",
    TorchDevice("npu", plugin="torch_npu", profiler="torch_npu.profiler"),
    library_versions=_library_versions,
    caches=(_OPERATORS,),
    has_fused_optimizer=False,
)
