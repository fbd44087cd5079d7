"""Memory of plain PyTorch layers under FSDP, DeepSpeed or no wrapper, with or without adapters."""

from typing import Any

import numpy as np

from runner.stages.auto_settings.cost import memory_model
from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.cost.memory_model import BYTES, MASTER_BYTES, Footprint, StageMemory
from runner.stages.auto_settings.frameworks import SUB_GROUP_SIZE
from runner.stages.auto_settings.layouts import Array

# Four bits, and double-quantised scales for blocks of 64.
_NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)
# Two moments, each with a float32 scale for a block of 256.
_8_BIT_MOMENT_BYTES = 2 * (1 + 4 / 256)
# Of the plain loss's three float32 tensors, the forward pass has two, beside the 16-bit logits.
_FORWARD_SHARE_OF_LOSS = 10 / 12


def eager_memory(held: Footprint, c: Coefficients) -> StageMemory:
    job, model, stages = held.job, held.model, held.stages
    autocast = _autocasts_float32(held)
    state = _state(held, c)
    gradient_bytes = state.pop("gradient_bytes")
    # With one micro-batch, gradients appear only in its backward pass. DeepSpeed's have a buffer of their own.
    is_late = (stages.microbatches == 1) & (not job.framework.keeps_16_bit_weights)
    kept_input = held.layer_input * np.where(autocast, 2, 1)
    if job.is_frozen:
        kept_input = kept_input * (1 + np.where(stages.zero >= 2, c["sharded_adapter_copies"], 0))

    # Attention and the MLP each have one.
    gathered_inputs = 2 * _gathered_input(held, c)
    dense = c["activation_scale"] * (_saved(held, False) + gathered_inputs)
    routed = c["expert_activation_scale"] * (_saved(held, True) + gathered_inputs) if model.experts else dense
    # The gradients of the MLP's two widest tensors, and of the residual stream.
    working = BYTES * held.inside_tokens * (2 if model.gated else 1) * held.mlp_width(bool(model.experts))
    # An adapter works on a float32 copy of what it reads or writes, and casts the result back.
    working = working + (MASTER_BYTES + BYTES) * held.inside_tokens * held.adapters.widest
    working = c["working_scale"] * (working + 2 * kept_input + held.scores)
    one_layer = np.maximum(dense, routed)
    if stages.selective.any():
        by_operator = c["activation_scale"] * _saved_by_operator(held)
        working = working + np.where(stages.selective, dense - by_operator, 0)
        dense = routed = np.where(stages.selective, by_operator, dense)

    # The gradient of a whole table, before it is scattered or added to the one that exists.
    table_gradient = 0 if job.is_frozen else np.where(autocast, MASTER_BYTES, BYTES) * held.embedding
    head_gradient = table_gradient * model.outputs / model.vocab
    # A table's first gradient is the one that is kept, so it is among the late gradients.
    is_in_place = is_late & (stages.zero < 2) & (not model.tied)
    at_the_bottom = one_layer + working - np.where(is_in_place, table_gradient, 0)
    at_the_embedding = np.where(is_in_place, 0, table_gradient * (2 if model.tied else 1))
    head_casts = np.where(autocast & stages.is_last, BYTES * held.head, 0)
    head_input = 0 if job.is_frozen else BYTES
    final_norm = (_norm_bytes(held) + head_input + np.where(autocast, 2, 0)) * model.hidden * held.outside_tokens
    final_norm = np.where(stages.is_last, final_norm + _gathered_input(held, c), 0) + head_casts
    logits = memory_model.loss_bytes(held, c)
    if not c.get("ignores_dtensor_copies"):
        # torch's loss over a split vocabulary is a chain of operators, with one more float32 copy of the logits.
        logits = logits + np.where(stages.tp > 1, MASTER_BYTES * held.logits, 0)
    # The head's backward pass has the logits' 16-bit gradient and its own.
    in_the_head = head_gradient + (logits if job.loss == "chunked" else BYTES * held.logits)
    return StageMemory(
        **state,
        buffers=np.zeros_like(stages.layers),
        late_gradients=np.where(is_late, state["gradients"], 0),
        gathered=c["weight_buffer_scale"] * _gathered(held, gradient_bytes),
        backward_end=np.maximum(at_the_bottom, at_the_embedding),
        logits=final_norm + np.maximum(logits, np.where(stages.is_last, in_the_head, 0)),
        forward_logits=final_norm + _FORWARD_SHARE_OF_LOSS * logits,
        layer_casts=np.where(autocast, BYTES * held.largest_layer, 0),
        working=working + np.where(is_late & (stages.zero < 2), head_gradient, 0),
        dense_saved=np.maximum(dense, kept_input),
        expert_saved=np.maximum(routed, kept_input),
        input_saved=kept_input,
        **memory_model.layers_and_slack(held, c),
    )


def host_bytes(held: Footprint) -> Array:
    """What one node offloads: the optimizer's state with float32 gradients, and perhaps its shards of the weights."""
    offload = held.stages.offload
    optimizer = np.where(offload >= 1, (held.memory.optimizer_bytes + MASTER_BYTES) * held.updated, 0)
    weights = np.where(offload == 2, stored_weight_bytes(held) / held.replicas, 0)
    return np.asarray((optimizer + weights) * np.minimum(held.stages.dp, held.job.auto_settings.devices_per_node))


def stored_weight_bytes(held: Footprint) -> Array:
    """A stage's weights before ZeRO shards them. QLoRA quantises the layers' linear modules."""
    model = held.model
    total = held.memory.weight_bytes * (held.shared + held.experts + model.tower_parameters)
    if held.job.auto_settings.method != "qlora":
        return np.asarray(total)
    quantised = sum(projection.weights for projection in model.projections) * held.stages.layers / model.layers
    if not model.stacked_experts:
        quantised = quantised + held.experts
    return np.asarray(total - quantised * (held.memory.weight_bytes - _NF4_BYTES))


def _autocasts_float32(held: Footprint) -> Array:
    """Without a wrapper that casts the weights, the residual stream is float32 and each product casts its operands."""
    job = held.job
    has_float32_weights = job.memory.master_weights and not job.is_frozen and not job.framework.keeps_16_bit_weights
    return np.asarray((held.stages.zero == 0) & has_float32_weights)


def _state(held: Footprint, c: Coefficients) -> dict[str, Any]:
    """Weights, gradients and the optimizer's state."""
    job, memory, stages = held.job, held.memory, held.stages
    # Against float32. PEFT's adapters are float32 even on a 16-bit model.
    width: Any = 1.0
    if not memory.master_weights and not job.is_frozen:
        width = 0.5 + 0.5 * np.where(stages.zero >= 2, c["upcast_share"], 0)
    gradient_bytes = width * memory.gradient_bytes
    optimizer_bytes = width * memory_model.moment_bytes(job)
    stored = stored_weight_bytes(held)
    if job.framework.keeps_16_bit_weights:
        gradient_bytes = memory.gradient_bytes
        optimizer_bytes += MASTER_BYTES if memory.master_weights else 0
        weights = stored + (BYTES * held.trained if job.is_frozen else 0)
        weights = np.where(stages.zero == 3, weights / held.replicas, weights)
    else:
        weights = stored + (width * MASTER_BYTES - (0 if job.is_frozen else memory.weight_bytes)) * held.trained
        weights = np.where(stages.zero >= 2, weights / held.replicas, weights)
    gradients = gradient_bytes * np.where(stages.zero >= 2, held.trained_shard, held.trained)
    updated_on_device = np.where(stages.offload == 0, held.updated, 0)
    optimizer = optimizer_bytes * updated_on_device
    updated_at_once = updated_on_device
    if memory.optimizer != "adamw":
        optimizer = _bitsandbytes_state(held)
        updated_at_once = np.zeros_like(updated_on_device)
    elif job.framework.keeps_16_bit_weights:
        updated_at_once = np.where(stages.zero == 3, np.minimum(updated_on_device, SUB_GROUP_SIZE), updated_on_device)
    return {
        "weights": np.where(stages.offload == 2, 0, weights),
        "gradients": np.where((stages.offload > 0) & (stages.zero >= 2), 0, gradients),
        "optimizer": optimizer,
        "optimizer_step": width * memory.optimizer_step_bytes * updated_at_once,
        "gradient_bytes": gradient_bytes,
    }


def _bitsandbytes_state(held: Footprint) -> Array:
    """A paged state counts too: it leaves the device only under pressure, and steps are then far slower."""
    moments = 2 * MASTER_BYTES
    if not held.memory.optimizer.endswith("8bit"):
        return np.asarray(moments * held.updated)
    # The Trainer keeps an embedding's moments in float32.
    in_float32 = 0 if held.job.is_frozen else held.embedding
    return np.asarray(moments * in_float32 + _8_BIT_MOMENT_BYTES * (held.updated - in_float32))


def _gathered(held: Footprint, gradient_bytes: Any) -> Array:
    job, stages = held.job, held.stages
    stored = stored_weight_bytes(held)
    layer = (stored - BYTES * held.tables) / np.maximum(stages.layers, 1)
    # ZeRO-3 holds the running layer, the prefetched one, and the tables. FSDP's ZeRO-2 keeps all that it has gathered.
    weights = np.where(stages.zero == 3, np.minimum(2 * layer + BYTES * held.tables, stored), 0)
    if not job.framework.keeps_16_bit_weights:
        weights = np.where(stages.zero == 2, stored, weights)
    trained_layer = held.adapters.parameters if job.is_frozen else held.largest_layer
    # A layer's whole gradient, and the copy that is being scattered. A pipeline scatters once, at the step's end.
    scattering = np.where(stages.pp > 1, gradient_bytes * held.trained, (BYTES + gradient_bytes) * trained_layer)
    # DDP's buckets are a second copy of the gradients.
    buckets = np.where((stages.zero == 0) & (stages.dp > 1), gradient_bytes * held.trained, 0)
    dequantised = BYTES * held.model.hidden * held.model.ffn if job.auto_settings.method == "qlora" else 0
    return np.asarray(weights + np.where(stages.zero >= 2, scattering, 0) + buckets + dequantised)


def _norm_bytes(held: Footprint) -> float:
    """For each element. A fused norm keeps only its input."""
    saved = held.model.saved_bytes
    if held.job.fused_kernels:
        return BYTES
    return saved.frozen_norm if held.job.is_frozen else saved.norm


def _gathered_input(held: Footprint, c: Coefficients) -> Array | float:
    """The other ranks' share of a split linear module's input. DTensor keeps it, where Megatron gathers it again."""
    if c.get("ignores_dtensor_copies"):
        return 0.0
    return np.asarray(BYTES * held.model.hidden * held.stages.tokens - held.layer_input)


def _saved(held: Footprint, with_experts: bool) -> Array:
    """What one layer keeps for its backward pass. A frozen linear module does not keep its input."""
    job, model = held.job, held.model
    width = held.inside_tokens * held.mlp_width(with_experts)
    norms = _norm_bytes(held) * model.norm_width * held.outside_tokens
    # A gate's product keeps both of its factors.
    mlp = (model.saved_bytes.activation + (2 * BYTES if model.gated else 0)) * width
    saved = norms + held.qkv + held.attended + held.scores + mlp
    if with_experts:
        saved = saved + (1 if job.is_frozen else 2) * held.routed
    if job.is_frozen:
        # Each adapter casts its input to float32 and keeps that. Autocast turns it back into 16 bits.
        adapter_bytes = BYTES if job.memory.master_weights else MASTER_BYTES
        ranks = job.auto_settings.lora_rank * held.adapters.inputs / model.hidden
        return np.asarray(saved + adapter_bytes * held.inside_tokens * (held.adapters.inputs + ranks))
    inputs = 2 * held.layer_input + BYTES * width
    # Under autocast each module has its own 16-bit input and weight, and the norms keep float32.
    each_input = BYTES * held.inside_tokens * sum(one.inputs for one in model.projections) / model.layers
    cast = np.maximum(each_input - held.attended, inputs) + 2 * held.layer_input + BYTES * held.largest_layer
    return np.asarray(saved + np.where(_autocasts_float32(held), cast, inputs))


def _saved_by_operator(held: Footprint) -> Array:
    """torchtitan keeps the layer's input, attention's output, and every other product: q, v, the gate and the down."""
    model = held.model
    products = model.heads * model.qk_dim + model.kv_heads * model.v_dim + model.ffn
    return np.asarray(2 * held.layer_input + held.attended + BYTES * held.inside_tokens * products)
