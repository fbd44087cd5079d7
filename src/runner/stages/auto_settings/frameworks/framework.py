"""What a training framework provides. Its numbers, such as bytes for each parameter, are in `conf/memory/`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from runner.stages.auto_settings.result import Layout
from runner.workload.model.architecture import Architecture, Details

if TYPE_CHECKING:
    from runner.stages.auto_settings.settings import AutoSettingsJob

Loss = Literal["plain", "fused", "chunked"]
Traffic = Literal["gradients", "weights", "tp"]
# Text by file name. The first file is the result's `framework_settings`.
Files = dict[str, str]


@dataclass(frozen=True)
class Training:
    """All that a framework's settings are written from."""

    job: "AutoSettingsJob"
    model: Architecture
    details: Details
    layout: Layout
    # Where the files will lie, for one that must name another.
    folder: Path


@dataclass(frozen=True)
class Framework:
    name: str
    # None for plain PyTorch, which is measured on fake tensors and not priced.
    write_settings: Callable[[Training], Files] | None
    # The parts of the model that those settings cannot express. The Trainer loads the model itself.
    left_out: Callable[[Training], list[str]] = lambda training: []
    # What the summary must say about those settings.
    caveat: str | None = None
    # Its layers are plain PyTorch modules, which keep more activations than Megatron's fused ones.
    is_eager: bool = False
    # It keeps 16-bit weights all the time, beside the float32 ones. FSDP casts the float32 ones as it gathers them.
    keeps_16_bit_weights: bool = True
    # Those that it has a setting for. The first is its own.
    losses: tuple[Loss, ...] = ("plain",)
    precisions: tuple[str, ...] = ("bf16", "fp16")
    # What it is set up with unless the `memory` group says otherwise.
    fused_kernels: bool = True
    overlap: tuple[Traffic, ...] = ()
    supports_experts: bool = True
    has_adapters: bool = False
    has_savers: bool = False
    recomputes_modules: bool = False
    offloads: bool = False
    # The peak of allocated memory in its logs is usually that of the first step.
    logs_first_step: bool = False
    # The framework whose measured runs stand in for its own.
    borrows_from: str | None = None

    @property
    def is_measured(self) -> bool:
        return self.write_settings is None
