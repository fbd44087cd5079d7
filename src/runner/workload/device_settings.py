"""The `device` group."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from runner.backends.registry import BACKENDS
from runner.formats.typed import require_at_least

# A type checker cannot follow choices that come from a dictionary.
if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[("auto", *BACKENDS)]


@dataclass(frozen=True)
class DeviceSettings:
    backend: BackendName = "auto"
    index: int = 0
    # Set before torch is imported; null takes a variable away.
    env: dict[str, str | None] = field(default_factory=dict)
    # An AMD architecture such as gfx1100: whose find-db `warm.mode=coverage` reads.
    arch: str | None = None
    # What calibrations know the hardware by.
    name: str | None = None
    # For auto-settings: memory as the driver reports it, the dense bf16 peak, and the memory's bandwidth.
    memory_gib: float | None = None
    peak_tflops: float | None = None
    memory_gb_s: float | None = None
    # What one device can send in one direction, inside its node and to other nodes.
    node_link_gb_s: float | None = None
    network_gb_s: float | None = None

    def __post_init__(self) -> None:
        require_at_least(self, 0, "index", "memory_gib", "peak_tflops", "memory_gb_s", "node_link_gb_s", "network_gb_s")
        for name, value in self.env.items():
            if not name or "=" in name or "\0" in name + (value or ""):
                raise ValueError(f"env cannot set a variable named {name!r}")
