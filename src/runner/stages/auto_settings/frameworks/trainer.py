"""What FSDP and DeepSpeed share: the arguments of transformers' Trainer, of loading the model, and of PEFT."""

import json
import math
from typing import Any

import yaml

from runner.stages.auto_settings.frameworks.framework import Files, Training
from runner.stages.auto_settings.model.adapters import ALL_LINEAR, target_names


def mixed_precision(training: Training) -> str:
    """Under mixed precision accelerate upcasts sharded weights to float32, so pure 16-bit training must go without."""
    precision = training.job.auto_settings.precision
    return precision if training.job.memory.master_weights or precision == "fp8" else "no"


def accelerate_config(training: Training, distributed: dict[str, Any]) -> str:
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


def trainer_files(training: Training, **more_arguments: Any) -> Files:
    """Each file holds the keywords of one call."""
    job = training.job
    files = {"training_arguments.json": {**_arguments(training), **more_arguments}, "model.json": _loading(training)}
    if job.is_frozen:
        targets = target_names(job.auto_settings.lora_targets)
        files["lora_config.json"] = {
            "r": job.auto_settings.lora_rank,
            "lora_alpha": 2 * job.auto_settings.lora_rank,
            "lora_dropout": 0.0,
            "target_modules": ALL_LINEAR if ALL_LINEAR in targets else targets,
            "task_type": "SEQ_CLS" if training.model.task_outputs else "CAUSAL_LM",
        }
    if job.auto_settings.method == "qlora":
        files["quantization_config.json"] = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": _half_type(training),
            # Sharding needs the packed weights in a floating-point type.
            "bnb_4bit_quant_storage": _half_type(training) if training.layout.zero else "uint8",
        }
    return {name: json.dumps(values, indent=2) for name, values in files.items()}


def _half_type(training: Training) -> str:
    return "float16" if training.job.auto_settings.precision == "fp16" else "bfloat16"


def _loading(training: Training) -> dict[str, Any]:
    job, model = training.job, training.model
    is_float32 = job.memory.master_weights and not job.is_frozen and not job.framework.keeps_16_bit_weights
    attention = "sdpa" if job.memory.flash_attention else "eager"
    # For a window, sdpa builds a mask and computes the whole square.
    if job.memory.flash_attention and model.window_layers and model.window < training.layout.seq_len:
        attention = "flash_attention_2"
    return {"dtype": "float32" if is_float32 else _half_type(training), "attn_implementation": attention}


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
    if mixed_precision(training) in ("bf16", "fp16"):
        arguments[mixed_precision(training)] = True
    if job.loss != "plain" or job.fused_kernels:
        arguments["use_liger_kernel"] = True
        arguments["liger_kernel_config"] = {
            "cross_entropy": job.loss == "fused",
            "fused_linear_cross_entropy": job.loss == "chunked",
            "rms_norm": job.fused_kernels,
            "rope": job.fused_kernels,
        }
    return arguments
