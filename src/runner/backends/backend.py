"""What a vendor's back end provides. Nothing here imports torch: the functions that need it are given it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .kernel_cache import KernelCache


@dataclass(frozen=True)
class TorchDevice:
    """How torch reaches the device. This is plain data, because profiled programs get it as JSON."""

    # torch's name for the device, as in `torch.device(type)`.
    type: str
    # A module that adds the device to torch when it is imported.
    plugin: str | None = None
    # Fields of `torch.version` that must be set (True) or empty (False). They tell builds with one device type apart.
    version_fields: Mapping[str, bool] = field(default_factory=dict)
    profiler: str = "torch.profiler"


@dataclass(frozen=True)
class Backend:
    name: str
    device: TorchDevice
    is_accelerator: bool = True
    # The versions of the libraries that cached kernels depend on. A run's provenance keeps the one named `runtime`.
    library_versions: Callable[[Any], dict[str, str]] = lambda torch: {}
    # The cache that an eager pass fills. Without one, nothing outlives the process.
    cache: KernelCache | None = None
    # Whether `torch.backends.cudnn.enabled` switches a convolution library of this vendor.
    has_convolution_library: bool = False
    has_fused_optimizer: bool = True

    @property
    def keeps_find_db(self) -> bool:
        return self.cache is not None and self.cache.has_find_db
