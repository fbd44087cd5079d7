"""Intel GPUs."""

from runner.backends.backend import Backend, TorchDevice
from runner.backends.kernel_cache import folder_cache

# Only the driver's cache. SYCL's own (`SYCL_CACHE_PERSISTENT`) has crashed torch 2.13.
_DRIVER = folder_cache("xpu", "NEO_CACHE_DIR", is_drivers=True, defeating_values={"NEO_CACHE_PERSISTENT": "0"})
XPU = Backend("xpu", TorchDevice("xpu"), caches=(_DRIVER,))
