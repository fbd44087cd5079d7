"""The `memory` group: what a training framework offers, and how it spends memory. The defaults are Megatron's."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, get_args

from runner.formats.typed import require_at_least
from runner.stages.auto_settings.frameworks import FRAMEWORKS, Loss, Traffic

# A type checker cannot follow choices that come from a dictionary.
if TYPE_CHECKING:
    FrameworkName = str
else:
    FrameworkName = Literal[tuple(FRAMEWORKS)]

Parallelism = Literal["tp", "sp", "pp", "vpp", "cp", "ep"]
Recompute = Literal["none", "selective", "partial", "full"]
Saver = Literal["recompute-activation-function", "recompute-norm", "swap-attention", "reuse-fp32-param"]


@dataclass(frozen=True)
class MemorySettings:
    framework: FrameworkName = "megatron"
    # What the allocator may reserve on one device: the device's memory less `runtime_gib` if not given.
    cap_gib: float | None = None
    # The share of the cap that is kept free.
    margin: float = 0.05
    # What the driver's context and the collectives' buffers take outside the allocator.
    runtime_gib: float = 3.0
    # A file that `calibrate` or `measure_device` wrote.
    calibration: str | None = None
    # The kinds of parallelism on offer, beside data parallelism.
    parallelism: list[Parallelism] = field(default_factory=lambda: list(get_args(Parallelism)))
    # The ZeRO stages on offer. A table with no such column takes the first.
    zero: list[int] = field(default_factory=lambda: [1, 0])
    recompute: list[Recompute] = field(default_factory=lambda: list(get_args(Recompute)))
    # Whether one count serves every stage's chunks, or each stage is given its own.
    recompute_count: Literal["shared", "per_stage"] = "shared"
    # `ends`: stages are equal but for the first and last. `cost`: the framework cuts by cumulative cost.
    stage_split: Literal["ends", "cost"] = "ends"
    # Bytes for each parameter. The optimizer's include the float32 copy of the weights.
    weight_bytes: float = 2.0
    gradient_bytes: float = 4.0
    optimizer_bytes: float = 12.0
    # The others are bitsandbytes' optimizers, for `memory=fsdp` without sharding.
    optimizer: Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"] = "adamw"
    # What the optimizer's step takes for a moment, for each parameter that it updates.
    optimizer_step_bytes: float = 0.0
    # False for training purely in 16 bits: no float32 copy, and 16-bit gradients and moments.
    master_weights: bool = True
    # On float32 logits, in one kernel on the stored logits, or on a few rows at a time. By default the framework's own.
    loss: Loss | None = None
    # Bytes for each logit at the peak of the framework's own loss, before calibration.
    logit_bytes: float = 4.0
    # Whether norms and rotary embeddings are fused kernels. As the framework has them if not given.
    fused_kernels: bool | None = None
    # Which of `gradients`, `weights` and `tp` are sent while the device computes. The framework's choice if not given.
    overlap: list[Traffic] | None = None
    # MindSpeed's memory savers, by the names of their flags.
    savers: list[Saver] = field(default_factory=list)
    # Without it the attention scores are kept, unless they are recomputed.
    flash_attention: bool = True
    # For `memory=torch`: autocast over float32 weights, as `profile.mixed_precision` does.
    mixed_precision: Literal["no", "bf16"] = "no"

    def __post_init__(self) -> None:
        require_at_least(self, 0, "runtime_gib", "weight_bytes", "gradient_bytes", "optimizer_bytes")
        require_at_least(self, 0, "margin", "optimizer_step_bytes")
        require_at_least(self, 1, "logit_bytes")
        if self.margin >= 1:
            raise ValueError(f"margin is a share of the cap, such as 0.05, so it cannot be {self.margin:g}")
        if self.cap_gib is not None and self.cap_gib <= 0:
            raise ValueError(f"cap_gib must be above 0, not {self.cap_gib:g}")
        if not self.zero or not set(self.zero) <= {0, 1, 2, 3}:
            raise ValueError("zero must list stages from 0 to 3")
        if self.savers and not FRAMEWORKS[self.framework].has_savers:
            raise ValueError(f"savers are MindSpeed's, and {self.framework} has none")
        if self.optimizer != "adamw" and (self.framework != "fsdp" or 0 not in self.zero):
            raise ValueError(f"optimizer {self.optimizer} cannot be sharded: it needs memory=fsdp, and ZeRO stage 0")
        if not self.recompute:
            raise ValueError("recompute must list at least one kind")
