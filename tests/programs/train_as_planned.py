"""Fine-tunes a model with the files of a plan, as docs/planning.md shows: train_as_planned.py MODEL SETTINGS."""

import importlib
import json
import os
import sys
import time
from pathlib import Path

import peft
import torch
import transformers
from transformers.quantizers import AutoQuantizationConfig

name, folder = sys.argv[1:]
settings = {path.stem: json.loads(path.read_text()) for path in Path(folder).glob("*.json")}
for_this_test = {"max_steps": 4, "logging_steps": 1, "learning_rate": 3e-3, "save_strategy": "no", "use_cpu": True}
arguments = transformers.TrainingArguments("trained", **settings["training_arguments"], **for_this_test)
if "deepspeed" in settings:
    # accelerate does this itself, except on the CPU.
    importlib.import_module("deepspeed").init_distributed("gloo")
if "quantization_config" in settings:
    settings["model"]["quantization_config"] = transformers.BitsAndBytesConfig(**settings["quantization_config"])
if "dequantization" in settings:
    settings["model"]["quantization_config"] = AutoQuantizationConfig.from_dict(settings["dequantization"])
model = getattr(transformers, settings["loading"]["auto_class"]).from_pretrained(name, **settings["model"])
for path, weight in model.named_parameters():
    if any(part in path for part in settings["loading"]["frozen"]):
        weight.requires_grad_(False)
if "lora_config" in settings:
    model = peft.get_peft_model(model, peft.LoraConfig(**settings["lora_config"]))

batches = []
model.register_forward_pre_hook(lambda _, __, inputs: batches.append(len(inputs["input_ids"])), with_kwargs=True)
tokens = torch.arange(16)
trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64)
trainer.train()
if trainer.is_world_process_zero():
    seen = {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "sequences_a_step": sum(batches) * arguments.world_size // 4,
        "distributed": trainer.accelerator.distributed_type.value,
        "trained": [path for path, weight in model.named_parameters() if weight.requires_grad],
        "types": sorted({str(weight.dtype) for weight in model.parameters()}),
        "modules": sorted({type(module).__name__ for module in model.modules()}),
    }
    Path("seen.json").write_text(json.dumps(seen))
if torch.distributed.is_initialized() and "deepspeed" not in settings:
    # Files, because a rank that leaves gloo's barrier first would close the connection that the other still reads.
    Path(f"done.{arguments.process_index}").touch()
    while len(list(Path().glob("done.*"))) < arguments.world_size:
        time.sleep(0.02)
    # gloo's threads may still free tensors while Python shuts down, and that aborts the process.
    os._exit(0)
