"""The time that a device computes for one micro-batch on each stage: matrix products, attention, memory traffic."""

from typing import Any, NamedTuple

import numpy as np

from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.footprint import BYTES, OPERAND_BYTES, Footprint
from runner.stages.auto_settings.search.layouts import Array

# Bytes for each parameter and micro-batch: the weight read twice, and its float32 gradient added to.
_TRAINED_TRAFFIC = 12
# Read twice; or read as 4 bits, written as 16 and read again, in both passes.
_FROZEN_TRAFFIC = {"lora": 4, "qlora": 9}


class DeviceTime(NamedTuple):
    # Forward and backward.
    layers: Array
    attention: Array
    head: Array
    # The forward pass of all layers, and of the parts that selective recomputing repeats.
    forward: Array
    selective: Array


def device_time(held: Footprint, c: Coefficients) -> DeviceTime:
    job, model, stages = held.job, held.model, held.stages
    flops, bandwidth = (job.device.peak_tflops or 0) * 1e12, (job.device.memory_gb_s or 0) * 1e9
    tokens, layers = held.inside_tokens, stages.layers
    # Forward, the input's gradient, and the weight's unless it is frozen.
    products = 2 if job.is_frozen else 3
    at_full_speed = 2 * tokens / (_matmul_flops(held, c) * c["matmul_efficiency"])
    # Beside routed experts, attention has most of the weights that tensor parallelism splits.
    split_width = (model.heads * model.v_dim if model.experts else model.ffn) / stages.tp
    weight_s = at_full_speed * _narrow_slowdown(held, c, model.hidden, split_width)
    shared = stages.dense_layers * sum(model.weights(False)) + stages.expert_layers * sum(model.weights(True)[:2])
    experts_s = _experts_s(held, at_full_speed * _narrow_slowdown(held, c, model.hidden), c)
    matrices = weight_s * shared + experts_s

    attention = 3 * tokens * layers * model.attention_flops(stages.seq_len) / (flops * c["attention_efficiency"])
    if not job.memory.flash_attention:
        # A kernel that keeps the scores also computes the masked half.
        attention = 2 * attention + layers * held.scores * c["activation_passes"] / bandwidth
    traffic = _traffic_bytes(held, c) / bandwidth
    forward = matrices + (attention + traffic) / 3
    if job.framework.is_eager:
        # torch's checkpoint stops once it has all that the backward pass needs, which is before the last product.
        forward = forward - weight_s * stages.dense_layers * model.hidden * model.ffn

    head = 2 * products * held.logits * model.hidden / (flops * c["matmul_efficiency"])
    head = head * _narrow_slowdown(held, c, model.hidden)
    logit_bytes = job.memory.logit_bytes if job.loss == job.framework.losses[0] else 12 if job.loss == "plain" else 4
    head = head + held.logits * logit_bytes * c["activation_passes"] / bandwidth

    if job.framework.is_eager:
        # Checkpointing by operator repeats all but attention and every other product.
        selective = np.where(stages.selective, matrices / 2 + traffic / 3, 0)
    else:
        selective = np.where(stages.selective, attention / 3, 0) + _modules_s(held, weight_s, experts_s, bandwidth)
    return DeviceTime(products * matrices + attention + traffic, attention, head, forward, selective)


def _matmul_flops(held: Footprint, c: Coefficients) -> Any:
    precision = held.job.auto_settings.precision
    efficiency = 1 if OPERAND_BYTES[precision] == BYTES else c[f"{precision}_efficiency"]
    return held.job.peak_tflops * 1e12 * efficiency


def _narrow_slowdown(held: Footprint, c: Coefficients, *widths: Array | float) -> Any:
    """A product also pays for each value that it reads or writes, and a narrow matrix does little work with each.

    So small models, and matrices that tensor parallelism has split, stay further below the peak.
    """
    device = held.job.device
    flops_per_byte = 1e3 * (device.peak_tflops or 0) / (device.memory_gb_s or 1)
    return 1 + sum(c["operand_passes"] * flops_per_byte / width for width in widths)


def _experts_s(held: Footprint, weight_s: Array, c: Coefficients) -> Array | float:
    """The routed experts' forward pass. A grouped product is slow where each expert gets few rows."""
    model, stages = held.model, held.stages
    if not model.experts:
        return 0.0
    rows = held.outside_tokens * model.topk * stages.ep * stages.expert_tp / model.experts
    efficiency = c["expert_efficiency"] * rows / (rows + c["expert_half_rows"])
    active = model.weights(True).experts * model.topk / model.experts
    return np.asarray(weight_s * stages.expert_layers * active / efficiency)


def _traffic_bytes(held: Footprint, c: Coefficients) -> Array:
    """What the kernels between the products read and write, forward and backward."""
    job, model, stages = held.job, held.model, held.stages
    saved = stages.dense_layers * held.saved(False)
    if model.experts:
        saved = saved + stages.expert_layers * held.saved(True)
    weight_traffic = _FROZEN_TRAFFIC.get(job.auto_settings.method, _TRAINED_TRAFFIC)
    moved = saved * c["activation_passes"] + weight_traffic * (held.shared + held.experts)
    if model.experts:
        moved = moved + stages.expert_layers * held.routed * c["routing_passes"]
    if OPERAND_BYTES[job.auto_settings.precision] < BYTES:
        moved = moved + saved * c["cast_passes"]
    if not job.fused_kernels and model.gated:
        # RMSNorm and rotary embeddings are chains of small operators. GPT's LayerNorm is one kernel anyway.
        moved = moved + stages.layers * (4 * held.layer_input + held.qkv) * c["unfused_passes"]
    if job.is_frozen:
        widths = held.adapters.inputs + held.adapters.outputs
        moved = moved + stages.layers * BYTES * held.inside_tokens * widths * c["adapter_passes"]
    return np.asarray(moved)


def _modules_s(held: Footprint, weight_s: Array, experts_s: Array | float, bandwidth: float) -> Array:
    """Repeating the forward pass of Megatron's named modules."""
    model, stages = held.model, held.stages
    width = stages.dense_layers * held.mlp_width(False) + stages.expert_layers * held.mlp_width(True)
    per_unit = model.mlp_matrices * model.hidden
    expanding = model.heads * (model.q_lora_rank * model.qk_dim + model.kv_lora_rank * (model.head_dim + model.v_dim))
    seconds = {
        "layernorm": 4 * held.layer_input * stages.layers / bandwidth,
        "moe_act": BYTES * held.inside_tokens * model.mlp_matrices * width / bandwidth,
        "mla_up_proj": weight_s * stages.layers * expanding,
        "mlp": weight_s * stages.dense_layers * per_unit * model.ffn,
        "moe": weight_s * stages.expert_layers * per_unit * model.shared_expert_ffn + experts_s,
    }
    return np.asarray(sum(np.where(held.recomputes(name), module_s, 0) for name, module_s in seconds.items()))
