"""What each training framework offers.

Its numbers, such as bytes for each parameter, are in `conf/memory/`. `writers/` writes a layout as its settings.
"""

from dataclasses import dataclass
from typing import Literal

Loss = Literal["plain", "fused", "chunked"]
Traffic = Literal["gradients", "weights", "tp"]
# ZeRO-3 updates this many parameters at a time.
SUB_GROUP_SIZE = 10**9


@dataclass(frozen=True)
class Framework:
    # Plain PyTorch is measured on fake tensors and not priced. It has no settings to write.
    is_measured: bool = False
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


FRAMEWORKS = {
    "megatron": Framework(
        losses=("fused", "plain"),
        precisions=("bf16", "fp16", "fp8", "mxfp8", "nvfp4"),
        overlap=("gradients", "weights", "tp"),
        recomputes_modules=True,
    ),
    "mindspeed": Framework(overlap=("gradients", "weights", "tp"), has_savers=True, logs_first_step=True),
    "nanotron": Framework(supports_experts=False),
    "fsdp": Framework(
        is_eager=True,
        keeps_16_bit_weights=False,
        losses=("plain", "fused", "chunked"),
        precisions=("bf16", "fp16", "fp8"),
        fused_kernels=False,
        overlap=("gradients",),
        has_adapters=True,
    ),
    "deepspeed": Framework(
        is_eager=True,
        losses=("plain", "fused", "chunked"),
        fused_kernels=False,
        overlap=("gradients",),
        has_adapters=True,
        offloads=True,
        borrows_from="fsdp",
    ),
    "torchtitan": Framework(
        is_eager=True,
        keeps_16_bit_weights=False,
        precisions=("bf16", "fp8", "mxfp8"),
        overlap=("tp",),
        supports_experts=False,
    ),
    "torch": Framework(is_measured=True, precisions=("bf16",), fused_kernels=False, overlap=("gradients",)),
}
