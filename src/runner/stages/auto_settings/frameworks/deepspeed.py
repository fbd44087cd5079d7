"""transformers' Trainer with DeepSpeed's ZeRO."""

import json
from typing import Any

from runner.stages.auto_settings.frameworks import trainer
from runner.stages.auto_settings.frameworks.framework import Files, Framework, Training

_CONFIG_FILE = "deepspeed.json"
# ZeRO-3 updates this many parameters at a time.
SUB_GROUP_SIZE = 10**9


def _write_settings(training: Training) -> Files:
    job, layout, model = training.job, training.layout, training.model
    # The prediction counts buffers of one layer's size. DeepSpeed's own defaults are up to a billion elements.
    layer = sum(model.weights(bool(model.experts)))
    zero: dict[str, Any] = {
        "stage": layout.zero,
        "overlap_comm": "gradients" in job.overlap,
        "reduce_bucket_size": layer,
        "allgather_bucket_size": layer + layer % 2,
    }
    if layout.zero == 3:
        zero["sub_group_size"] = SUB_GROUP_SIZE
        zero["stage3_prefetch_bucket_size"] = layer
        zero["stage3_max_live_parameters"] = zero["stage3_max_reuse_distance"] = 2 * layer
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if layout.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if layout.offload == "weights":
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    precision: dict[str, Any] = {"enabled": True}
    # The host keeps float32. For 16 bits there, DeepSpeed demands an optimizer that the Trainer does not make.
    if not job.memory.master_weights and layout.offload == "none":
        precision.update(bf16_master_weights_and_grads=True, bf16_optimizer_states=True)
    config = {
        "train_batch_size": job.auto_settings.global_batch,
        "train_micro_batch_size_per_gpu": layout.mbs,
        "gradient_accumulation_steps": layout.microbatches,
        "gradient_clipping": 1.0,
        job.auto_settings.precision: precision,
        "zero_optimization": zero,
    }
    launch = {
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": {
            "deepspeed_config_file": str(training.folder / _CONFIG_FILE),
            "zero3_init_flag": layout.zero == 3,
        },
    }
    return {
        _CONFIG_FILE: json.dumps(config, indent=2),
        "accelerate.yaml": trainer.accelerate_config(training, launch),
        # The Trainer demands the precision that DeepSpeed has, with or without master weights.
        **trainer.trainer_files(training, **{job.auto_settings.precision: True}),
    }


DEEPSPEED = Framework(
    "deepspeed",
    _write_settings,
    is_eager=True,
    losses=("plain", "fused", "chunked"),
    fused_kernels=False,
    overlap=("gradients",),
    has_adapters=True,
    offloads=True,
    borrows_from="fsdp",
)
