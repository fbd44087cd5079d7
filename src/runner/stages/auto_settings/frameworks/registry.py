"""Every framework that `memory.framework` can name."""

from runner.stages.auto_settings.frameworks.framework import Framework
from runner.stages.auto_settings.frameworks.megatron import MEGATRON, MINDSPEED
from runner.stages.auto_settings.frameworks.nanotron import NANOTRON
from runner.stages.auto_settings.frameworks.torchtitan import TORCHTITAN
from runner.stages.auto_settings.frameworks.trainer import DEEPSPEED, FSDP

_PLAIN_TORCH = Framework(
    "torch", write_settings=None, precisions=("bf16",), fused_kernels=False, overlap=("gradients",)
)
FRAMEWORKS = {
    framework.name: framework
    for framework in (MEGATRON, MINDSPEED, NANOTRON, FSDP, DEEPSPEED, TORCHTITAN, _PLAIN_TORCH)
}
