"""transformers' Trainer under accelerate: with FSDP2, with DDP, or on one device."""

from typing import Any

from runner.backends.registry import BACKENDS
from runner.stages.auto_settings.frameworks import trainer
from runner.stages.auto_settings.frameworks.framework import Files, Framework, Training


def _write_settings(training: Training) -> Files:
    layout = training.layout
    distributed: dict[str, Any] = {"distributed_type": "NO", "mixed_precision": trainer.mixed_precision(training)}
    arguments: dict[str, Any] = {}
    if distributed["mixed_precision"] == "fp8":
        distributed["fp8_config"] = {"backend": "AO"}
    if layout.zero >= 2:
        distributed["distributed_type"] = "FSDP"
        distributed["fsdp_config"] = {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": layout.zero == 3,
            "fsdp_activation_checkpointing": layout.recompute == "full",
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        }
        # FSDP checkpoints already. Without syncing each batch, it would keep whole gradients between them.
        arguments["gradient_checkpointing"] = False
        arguments["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    elif layout.dp > 1:
        backend = BACKENDS.get(training.job.device.backend)
        # accelerate names DDP by torch's device type, except for CUDA's.
        kind = backend.device.type.upper().replace("CUDA", "GPU") if backend else "GPU"
        distributed["distributed_type"] = f"MULTI_{kind}"
        arguments["ddp_find_unused_parameters"] = False
    else:
        # Otherwise the Trainer takes all of the host's GPUs, and multiplies the batch.
        distributed["gpu_ids"] = str(training.job.device.index)
    return {
        "accelerate.yaml": trainer.accelerate_config(training, distributed),
        **trainer.trainer_files(training, **arguments),
    }


FSDP = Framework(
    "fsdp",
    _write_settings,
    is_eager=True,
    keeps_16_bit_weights=False,
    losses=("plain", "fused", "chunked"),
    precisions=("bf16", "fp16", "fp8"),
    fused_kernels=False,
    overlap=("gradients",),
    has_adapters=True,
)
