"""transformers' Trainer: with FSDP2, with DeepSpeed's ZeRO, with DDP, or on one device."""

import json
import math
from typing import Any

import yaml

from runner.backends.registry import BACKENDS
from runner.stages.auto_settings.frameworks import SUB_GROUP_SIZE
from runner.stages.auto_settings.writers.writer import Training, Written
from runner.workload.model.architecture import ALL_LINEAR, TOWER_NAMES, target_names

_CONFIG_FILE = "deepspeed.json"
# The kinds of checkpoint that transformers can widen to 16 bits while it loads them.
_WIDENED = ("mxfp4", "fp8", "compressed-tensors")


def _mixed_precision(training: Training) -> str:
    """Under mixed precision accelerate upcasts sharded weights to float32, so pure 16-bit training must go without."""
    precision = training.job.auto_settings.precision
    return precision if training.job.memory.master_weights or precision == "fp8" else "no"


def _accelerate_config(training: Training, distributed: dict[str, Any]) -> str:
    layout, per_node = training.layout, training.job.auto_settings.devices_per_node
    config = {
        "compute_environment": "LOCAL_MACHINE",
        **distributed,
        "num_machines": math.ceil(layout.dp / per_node),
        "num_processes": layout.dp,
    }
    lines = [f"# Micro-batch {layout.mbs}, gradient accumulation {layout.microbatches}: see training_arguments.json."]
    if layout.dp > per_node:
        lines.append("# Launch with each machine's --machine_rank and --main_process_ip.")
    return "\n".join([*lines, yaml.safe_dump(config, sort_keys=False).strip()])


def _trainer_files(training: Training, distributed: dict[str, Any], more_arguments: dict[str, Any]) -> dict[str, str]:
    """Each JSON file but `loading.json` holds the keywords of one call."""
    job = training.job
    files = {"training_arguments.json": {**_arguments(training), **more_arguments}, "model.json": _loading(training)}
    has_tower = training.model.tower_parameters > 0
    task = "SequenceClassification" if training.model.task_outputs else "ImageTextToText" if has_tower else "CausalLM"
    files["loading.json"] = {"auto_class": f"AutoModelFor{task}", "frozen": TOWER_NAMES if has_tower else []}
    stored_as = training.details.quantization.get("quant_method")
    if stored_as in _WIDENED and job.auto_settings.method != "qlora":
        files["dequantization.json"] = {"quant_method": stored_as, "dequantize": True}
    if job.is_frozen:
        targets = target_names(job.auto_settings.lora_targets)
        files["lora_config.json"] = {
            "r": job.auto_settings.lora_rank,
            "lora_alpha": 2 * job.auto_settings.lora_rank,
            "lora_dropout": 0.0,
            "target_modules": ALL_LINEAR if ALL_LINEAR in targets else targets,
            "exclude_modules": f".*({'|'.join(TOWER_NAMES)}).*" if has_tower else None,
            "task_type": "SEQ_CLS" if training.model.task_outputs else "CAUSAL_LM",
        }
    if job.auto_settings.method == "qlora":
        files["quantization_config.json"] = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": training.half_type,
            # Sharding needs the packed weights in a floating-point type.
            "bnb_4bit_quant_storage": training.half_type if training.layout.zero else "uint8",
        }
    texts = {name: json.dumps(values, indent=2) for name, values in files.items()}
    return {"accelerate.yaml": _accelerate_config(training, distributed), **texts}


def _loading(training: Training) -> dict[str, Any]:
    job, model = training.job, training.model
    is_float32 = job.memory.master_weights and not job.is_frozen and not job.framework.keeps_16_bit_weights
    attention = "sdpa" if job.memory.flash_attention else "eager"
    # For a window, sdpa builds a mask and computes the whole square.
    if job.memory.flash_attention and model.window_layers and model.window < training.layout.seq_len:
        attention = "flash_attention_2"
    elif training.details.family == "gpt_oss":
        # sdpa has no attention sinks.
        attention = "eager"
    return {"dtype": "float32" if is_float32 else training.half_type, "attn_implementation": attention}


def _arguments(training: Training) -> dict[str, Any]:
    job, layout = training.job, training.layout
    arguments: dict[str, Any] = {
        "per_device_train_batch_size": layout.mbs,
        "gradient_accumulation_steps": layout.microbatches,
        "gradient_checkpointing": layout.recompute == "full",
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "optim": "adamw_torch" if job.memory.optimizer_step_bytes else "adamw_torch_fused",
    }
    if job.memory.optimizer != "adamw":
        arguments["optim"] = job.memory.optimizer
    # The Trainer has no argument for FP8, and takes that from accelerate.
    if (precision := _mixed_precision(training)) in ("bf16", "fp16"):
        arguments[precision] = True
    if job.loss != "plain" or job.fused_kernels:
        arguments["use_liger_kernel"] = True
        arguments["liger_kernel_config"] = {
            "cross_entropy": job.loss == "fused",
            "fused_linear_cross_entropy": job.loss == "chunked",
            "rms_norm": job.fused_kernels,
            "rope": job.fused_kernels,
        }
    return arguments


def write_for_fsdp(training: Training) -> Written:
    """Also for DDP, and for one device."""
    layout = training.layout
    distributed: dict[str, Any] = {"distributed_type": "NO", "mixed_precision": _mixed_precision(training)}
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
    return Written(_trainer_files(training, distributed, arguments))


def write_for_deepspeed(training: Training) -> Written:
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
    launch = {"deepspeed_config_file": str(training.folder / _CONFIG_FILE), "zero3_init_flag": layout.zero == 3}
    distributed = {"distributed_type": "DEEPSPEED", "deepspeed_config": launch}
    # The Trainer demands the precision that DeepSpeed has, with or without master weights.
    files = _trainer_files(training, distributed, {job.auto_settings.precision: True})
    return Written({_CONFIG_FILE: json.dumps(config, indent=2), **files})
