"""torchtitan's TOML config: FSDP2 with tensor, context and pipeline parallelism."""

import itertools
import json
from typing import Any

from runner.stages.auto_settings.layouts import chunk_sizes
from runner.stages.auto_settings.writers.writer import Training, Written

# torchtitan takes a model by name. These are its Llama 3 flavours, by their layers, hidden size, MLP and heads.
_FLAVOURS = {(32, 4096, 14336, 32): "8B", (80, 8192, 28672, 64): "70B", (126, 16384, 53248, 128): "405B"}
_CONVERTERS = {"fp8": "quantize.linear.float8", "mxfp8": "quantize.linear.mx"}
_CAVEAT = "This file is for torchtitan 0.2. From 0.3 on it reads no TOML: put these values into a config function."
_NO_FLAVOUR = "the model itself, since torchtitan takes one by name and has no Llama 3 flavour of these sizes"


def _left_out(training: Training) -> dict[str, bool]:
    details = training.details
    has_its_scaling = details.has_llama3_scaling and details.rope.get("factor") == 8
    return details.beyond_llama() | {
        f"the rotary base of {details.rope_theta:,.0f}": details.rope_theta != 500_000,
        "a rotary embedding without Llama 3.1's scaling": not has_its_scaling,
        f"the norms' epsilon of {details.norm_epsilon:g}": details.norm_epsilon != 1e-5,
        "the task's head": bool(training.model.task_outputs),
    }


def write(training: Training) -> Written:
    job, layout, model = training.job, training.layout, training.model
    is_llama3 = (model.kv_heads, model.head_dim, model.vocab, model.tied) == (8, 128, 128256, False)
    flavour = _FLAVOURS.get((model.layers, model.hidden, model.ffn, model.heads)) if is_llama3 else None
    config: dict[str, dict[str, Any]] = {
        "model": {"name": "llama3", "flavor": flavour} if flavour else {},
        "training": {
            # A pipeline cuts the local batch into micro-batches. Without one, gradients are accumulated.
            "local_batch_size": layout.mbs * (layout.microbatches if layout.pp > 1 else 1),
            "global_batch_size": job.auto_settings.global_batch,
            "seq_len": layout.seq_len,
            "dtype": "float32" if job.memory.master_weights else "bfloat16",
        },
        "parallelism": _parallelism(training),
        "activation_checkpoint": {"mode": layout.recompute, "selective_ac_option": "op"},
        "compile": {"enable": job.fused_kernels},
    }
    if converter := _CONVERTERS.get(job.auto_settings.precision):
        config["model"]["converters"] = [converter]
        config[converter] = {"filter_fqns": ["output"]}
    lines = [
        f"# For a model with dim={model.hidden}, n_layers={model.layers}, n_heads={model.heads},",
        f"# n_kv_heads={model.kv_heads}, vocab_size={model.vocab} and an MLP of {model.ffn}.",
    ]
    if not flavour:
        lines.append("# Under [model], give the name and flavor that have these sizes.")
    for table, values in config.items():
        # These values are written the same way in JSON and in TOML.
        lines += ["", f"[{table}]", *(f"{name} = {json.dumps(value)}" for name, value in values.items())]
    left_out = _left_out(training) if flavour else {_NO_FLAVOUR: True}
    return Written({"torchtitan.toml": "\n".join(lines)}, left_out, _CAVEAT)


def _parallelism(training: Training) -> dict[str, Any]:
    job, layout = training.job, training.layout
    settings: dict[str, Any] = {
        "data_parallel_shard_degree": layout.dp,
        "fsdp_reshard_after_forward": "always" if layout.zero == 3 else "never",
        "tensor_parallel_degree": layout.tp,
        "enable_async_tensor_parallel": layout.tp > 1 and "tp" in job.overlap and job.fused_kernels,
        "context_parallel_degree": layout.cp,
        "pipeline_parallel_degree": layout.pp,
    }
    if layout.pp > 1:
        numbers = itertools.count()
        sizes = chunk_sizes(layout.stage_layers, layout.vpp)
        parts = [[f"layers.{next(numbers)}" for _ in range(size)] for size in sizes]
        parts[0].insert(0, "tok_embeddings")
        parts[-1] += ["norm", "output"]
        settings["pipeline_parallel_schedule"] = "Interleaved1F1B" if layout.vpp > 1 else "1F1B"
        settings["pipeline_parallel_microbatch_size"] = layout.mbs
        settings["module_fqns_per_model_part"] = parts
    return settings
