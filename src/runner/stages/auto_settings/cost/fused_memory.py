"""Memory under Megatron and its like: fused layers, and flat buffers that live for the whole run."""

import numpy as np

from runner.stages.auto_settings.cost import memory_model
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.footprint import BYTES, OPERAND_BYTES, Footprint
from runner.stages.auto_settings.cost.memory_model import StageMemory
from runner.stages.auto_settings.layouts import Array
from runner.stages.auto_settings.settings import AutoSettingsJob


def fused_memory(held: Footprint, c: Coefficients) -> StageMemory:
    stages, memory = held.stages, held.memory
    everything = held.shared + held.experts
    gradient_bytes = memory_model.gradient_bytes(held.job)
    on_device = c["unswapped_share"] if "swap-attention" in memory.savers else 1
    dense = on_device * c["activation_scale"] * _kept(held, False)
    routed = on_device * c["expert_activation_scale"] * _kept(held, True) if held.model.experts else dense
    mlp = held.mlp_bytes(bool(held.model.experts))
    # ZeRO-3 gathers the running layer and the next. From stage 2 on, a layer's gradient is whole until it is scattered.
    gathered = np.where(stages.zero == 3, np.minimum(2 * held.largest_layer + held.tables, everything), 0)
    unscattered = np.where(stages.zero >= 2, gradient_bytes * np.maximum(held.largest_layer, held.embedding), 0)
    # Fused gradient accumulation keeps a dummy gradient for each shape of weight.
    dummies = BYTES * (held.model.weights(False).split / stages.tp + np.where(stages.is_last, held.head, 0))
    weight_bytes = _weight_bytes(held)
    return StageMemory(
        weights=weight_bytes * np.where(stages.zero == 3, held.sharded, everything),
        gradients=gradient_bytes * np.where(stages.zero >= 2, held.sharded, everything),
        optimizer=_optimizer_bytes(held.job) * held.updated,
        buffers=weight_bytes * gathered + unscattered + c["weight_buffer_scale"] * dummies,
        optimizer_step=memory.optimizer_step_bytes * held.updated,
        logits=memory_model.loss_bytes(held, c) + np.where(stages.is_last, 2 * held.layer_input, 0),
        working=np.where(stages.layers > 0, c["working_scale"] * (mlp + held.scores), 0),
        dense_saved=np.maximum(dense, held.layer_input),
        expert_saved=np.maximum(routed, held.layer_input),
        input_saved=held.layer_input,
        absent_from_logs=c["first_step_share"] * memory_model.moment_bytes(held.job) * held.updated,
        **memory_model.layers_and_slack(held, c),
    )


def _weight_bytes(held: Footprint) -> Array | float:
    """A low precision needs each matrix and its transpose. Gathered as FP8, they replace the 16-bit weights."""
    precision = held.job.auto_settings.precision
    in_16_bits = held.memory.weight_bytes
    if OPERAND_BYTES[precision] == BYTES:
        return in_16_bits
    copies = 2 * OPERAND_BYTES[precision]
    if precision == "nvfp4":
        return in_16_bits + copies
    return np.where(held.stages.zero >= 1, copies, in_16_bits + copies)


def _optimizer_bytes(job: AutoSettingsJob) -> float:
    if not job.memory.master_weights:
        return memory_model.moment_bytes(job) / 2
    if job.auto_settings.precision == "fp16":
        return job.memory.optimizer_bytes + memory_model.MASTER_BYTES
    # A bf16 weight is the upper half of its float32 copy.
    return job.memory.optimizer_bytes - (2 if "reuse-fp32-param" in job.memory.savers else 0)


def _kept(held: Footprint, with_experts: bool) -> Array:
    """What one layer keeps, in the job's precision and without the modules that it recomputes."""
    stages = held.stages
    narrowed = OPERAND_BYTES[held.job.auto_settings.precision] / BYTES
    # These three are kept only as the inputs of matrix products.
    norm_outputs = 2 * held.layer_input
    activation_output = BYTES * held.inside_tokens * held.mlp_width(with_experts)
    routed = held.routed if with_experts else 0
    mlp = held.mlp_bytes(with_experts) - activation_output - routed * (1 - narrowed)
    mlp = mlp + np.where(held.recomputes("moe_act"), 0, narrowed * activation_output)
    kept = held.saved(with_experts) - held.mlp_bytes(with_experts) - norm_outputs
    kept = kept + np.where(held.recomputes("layernorm"), 0, narrowed * norm_outputs)
    kept = kept + np.where(held.recomputes("moe" if with_experts else "mlp"), 0, mlp)
    if held.model.kv_lora_rank:
        kept = kept - np.where(held.recomputes("mla_up_proj"), held.qkv + held.expanded_keys, 0)
    return np.asarray(kept + np.where(stages.selective, 0, held.scores))
