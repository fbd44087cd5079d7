"""What each stage holds, its peak memory, and the fewest layers to recompute so that it fits."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.stages.auto_settings.cost.coefficients import Coefficients
from runner.stages.auto_settings.layouts import MODULES, Array, Candidate, Stages
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Adapters, Architecture, adapters_of

# Activations are 16 bits wide.
BYTES = 2
# Of a matrix product's operands, with their scales.
OPERAND_BYTES = {"bf16": 2.0, "fp16": 2.0, "fp8": 1.0, "mxfp8": 1 + 1 / 32, "nvfp4": 0.5 + 1 / 16}
GIB = 2**30
MASTER_BYTES = 4
# How far the host can run ahead of the device: a queue of about a thousand launches, at some thirty a layer.
_MAX_QUEUED_LAYERS = 32


class Footprint:
    def __init__(self, job: AutoSettingsJob, model: Architecture, candidates: Sequence[Candidate]) -> None:
        stages = Stages(model, candidates)
        self.job, self.model, self.stages, self.memory = job, model, stages, job.memory
        self.candidates = candidates
        self.adapters = Adapters(0, 0, 0, 0)
        if job.is_frozen:
            self.adapters = adapters_of(model, job.auto_settings.lora_rank, job.auto_settings.lora_targets)
        self._count_parameters()
        # Bytes of one micro-batch. What lies between the tensor-parallel blocks is split only by sequence parallelism.
        self.outside_tokens = stages.tokens / np.where(stages.sp, stages.tp, 1)
        self.inside_tokens = stages.tokens / stages.tp
        self.layer_input = BYTES * model.hidden * self.outside_tokens
        self.all_to_all = model.takes_all_to_all(stages.tp, stages.cp)
        qkv_width = model.heads * model.qk_dim + model.kv_heads * (model.qk_dim + model.v_dim)
        self.qkv = BYTES * self.inside_tokens * qkv_width
        self.attended = BYTES * self.inside_tokens * model.heads * model.v_dim
        # Latent attention keeps the keys as they left the projection, before their rotary part was joined on.
        self.expanded_keys = BYTES * self.inside_tokens * (model.heads * model.head_dim if model.kv_lora_rank else 0)
        # The input and output of each norm.
        norms = 4 * self.layer_input + 2 * BYTES * self.outside_tokens * (model.q_lora_rank + model.kv_lora_rank)
        self._norms_and_attention = norms + self.qkv + self.attended + self.expanded_keys
        # The softmax, the dropout's mask and its output.
        score_bytes = 0 if job.memory.flash_attention else 5
        self.scores = score_bytes * model.heads * self.inside_tokens * stages.seq_len
        self.logits = np.where(stages.is_last, self.inside_tokens * model.outputs, 0)
        # The copies of its tokens that a device's experts get.
        self.routed = self.layer_input * model.topk * stages.expert_tp

    def _count_parameters(self) -> None:
        model, stages = self.model, self.stages
        dense, routed = model.weights(False), model.weights(True)
        self.embedding = model.vocab * model.hidden / stages.tp
        self.head = model.outputs * model.hidden / stages.tp
        # A tied embedding is held twice once its two uses are on different stages.
        has_own_head = stages.is_last & (stages.pp > 1) if model.tied else stages.is_last
        self.tables = np.where(stages.is_first, self.embedding, 0) + np.where(has_own_head, self.head, 0)
        dense_layer, expert_layer = (weights.split / stages.tp + weights.whole for weights in (dense, routed))
        layer_experts = routed.experts / (stages.expert_tp * stages.ep)
        self.shared = stages.dense_layers * dense_layer + stages.expert_layers * expert_layer + self.tables
        self.shared += np.where(stages.is_first, model.embedding_extras, 0) + np.where(stages.is_last, model.hidden, 0)
        self.experts = stages.expert_layers * layer_experts
        self.largest_layer = np.maximum(dense_layer, expert_layer + layer_experts) if model.experts else dense_layer
        # Those of them whose state a device keeps once ZeRO shards it.
        self.replicas = stages.dp * stages.cp
        self.expert_replicas = self.replicas * stages.tp / (stages.expert_tp * stages.ep)
        self.sharded = self.shared / self.replicas + self.experts / self.expert_replicas
        self.trained, self.trained_shard = self.shared + self.experts, self.sharded
        if self.job.is_frozen:
            self.trained = stages.layers * self.adapters.parameters + model.task_outputs * model.hidden
            self.trained_shard = self.trained / self.replicas
        self.updated = np.where(stages.zero >= 1, self.trained_shard, self.trained)

    def mlp_width(self, with_experts: bool) -> int:
        model = self.model
        return model.topk * model.expert_ffn + model.shared_expert_ffn if with_experts else model.ffn

    def mlp_bytes(self, with_experts: bool) -> Array:
        """The input and output of the activation function, and for experts each token's copies."""
        inner = BYTES * self.inside_tokens * self.model.mlp_matrices * self.mlp_width(with_experts)
        if not with_experts:
            return np.asarray(inner)
        return np.asarray(inner + self.routed + BYTES * self.outside_tokens * 2 * self.model.experts)

    def saved(self, with_experts: bool) -> Array:
        """What one fused layer keeps for its backward pass in 16 bits, without attention scores."""
        return np.asarray(self._norms_and_attention + self.mlp_bytes(with_experts))

    def recomputes(self, module: str) -> Array:
        """By the layout's own list, or for every layout by one of MindSpeed's savers."""
        saver = {"layernorm": "recompute-norm", "moe_act": "recompute-activation-function"}.get(module)
        return np.asarray((self.stages.modules & MODULES[module] > 0) | (saver in self.memory.savers))


@dataclass(frozen=True)
class StageMemory:
    """Bytes for each stage. Counts of recomputed layers are for one chunk, as the frameworks take them."""

    weights: Array
    gradients: Array
    optimizer: Array
    buffers: Array
    # What the optimizer's step, the loss and one layer's backward pass each take for a moment.
    optimizer_step: Array
    logits: Array
    working: Array
    # What a layer keeps of one micro-batch: a dense one, one with experts, and one that is recomputed.
    dense_saved: Array
    expert_saved: Array
    input_saved: Array
    layers: Array
    dense_layers: Array
    chunks: Array
    chunks_in_flight: Array
    # The allocator's overhead: a share of the transient memory, a share of the persistent memory, and a constant.
    transient_slack: float
    persistent_slack: float
    fixed_slack: Array
    # The part of the optimizer's state that did not exist yet when a logged peak of activations was taken.
    absent_from_logs: Array | float = 0.0
    # The rest is for eager frameworks. The gradients that do not exist before the backward pass.
    late_gradients: Array | float = 0.0
    # Gathered weights and whole gradients, which are gone when the optimizer steps.
    gathered: Array | float = 0.0
    # The peak near the end of the backward pass, when all gradients exist and the activations are gone.
    backward_end: Array | float = 0.0
    # Autocast keeps a recomputed layer's 16-bit weights until the forward pass ends, and the logits take this then.
    layer_casts: Array | float = 0.0
    forward_logits: Array | float = 0.0

    @functools.cached_property
    def chunk_layers(self) -> Array:
        return np.asarray(self.layers / self.chunks)

    @functools.cached_property
    def persistent(self) -> Array:
        return np.asarray(self.weights + self.gradients - self.late_gradients + self.optimizer + self.buffers)

    def activations(self, count: Array) -> Array:
        """The first layers are the recomputed ones, and dense layers come first."""
        recomputed = count * self.chunks
        dense_kept = np.maximum(self.dense_layers - recomputed, 0)
        experts_kept = self.layers - recomputed - dense_kept
        one_pass = dense_kept * self.dense_saved + experts_kept * self.expert_saved + recomputed * self.input_saved
        return np.asarray(one_pass * self.chunks_in_flight / self.chunks)

    def backward_extra(self, count: Array) -> Array:
        """A layer is recomputed in the memory that a kept layer has just freed, if any layer is kept."""
        largest = np.where(self.dense_layers < self.layers, self.expert_saved, self.dense_saved)
        return np.asarray(self.working + ((count > 0) & (count == self.chunk_layers)) * (largest - self.input_saved))

    def loss(self, count: Array) -> Array:
        return np.asarray(np.maximum(self.logits, self.forward_logits + count * self.layer_casts))

    @functools.cached_property
    def _after_activations(self) -> Array:
        return np.asarray(self.late_gradients + np.maximum(self.optimizer_step, self.gathered + self.backward_end))

    def transient(self, count: Array) -> Array:
        """The highest peak of the loss, the backward pass and the optimizer. The forward pass stays below them."""
        at_the_top = self.gathered + self.activations(count) + np.maximum(self.loss(count), self.backward_extra(count))
        return np.asarray(np.maximum(at_the_top, self._after_activations))

    def allocated(self, count: Array) -> Array:
        return np.asarray(self.persistent + np.maximum(self.transient(count) - self.absent_from_logs, 0))

    def reserved(self, count: Array) -> Array:
        transient = self.transient(count)
        # Gradients, and the optimizer's copies of them, have the sizes of the weights. So their blocks fit as well.
        like_weights = np.minimum(transient, self.late_gradients + self.optimizer_step)
        slack = (self.persistent + like_weights) * self.persistent_slack
        slack = slack + (transient - like_weights) * self.transient_slack + self.fixed_slack
        return np.asarray(self.persistent + transient + slack)

    def fewest_that_fit(self, limit: float) -> Array:
        """By bisection, since the peak never grows with the count. All layers where nothing fits."""
        fewest = np.zeros_like(self.layers)
        # Most stages of most layouts fit as they are, and drop out here.
        short = np.flatnonzero(self.reserved(fewest) > limit)
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        of_short = StageMemory(**{name: value[short] if np.ndim(value) else value for name, value in values.items()})
        low, high = fewest[short], of_short.chunk_layers
        while (low < high).any():
            middle = np.floor((low + high) / 2)
            fits = of_short.reserved(middle) <= limit
            low = np.where(fits, low, np.minimum(middle + 1, high))
            high = np.where(fits, middle, high)
        fewest[short] = high
        return fewest

    def parts(self, count: Array) -> dict[str, Array]:
        activations = self.activations(count)
        extra = self.backward_extra(count)
        loss = self.loss(count)
        at_the_top = self.transient(count) > self._after_activations
        in_loss = at_the_top & (loss >= extra)
        in_optimizer = ~at_the_top & (self.optimizer_step >= self.gathered + self.backward_end)
        return {
            "weights": self.weights,
            "gradients": self.gradients - np.where(at_the_top, self.late_gradients, 0),
            "optimizer": self.optimizer + np.where(in_optimizer, self.optimizer_step, 0),
            "activations": np.select(
                [in_loss, at_the_top, in_optimizer], [activations, activations + extra, 0], self.backward_end
            ),
            "logits": np.where(in_loss, loss, 0),
            "buffers": self.buffers + np.where(in_optimizer, 0, self.gathered),
        }


# The memory that fused and eager frameworks spend alike: the optimizer's state, the loss, the allocator's slack.


def gradient_bytes(job: AutoSettingsJob) -> float:
    """For each parameter. Megatron adds up fp16 gradients in 16 bits, and gives the optimizer a float32 copy."""
    in_16_bits = not job.memory.master_weights or (job.auto_settings.precision == "fp16" and not job.framework.is_eager)
    return min(job.memory.gradient_bytes, 2) if in_16_bits else job.memory.gradient_bytes


def moment_bytes(job: AutoSettingsJob) -> float:
    """The optimizer's state for each parameter in float32, without the master weights."""
    return max(job.memory.optimizer_bytes - MASTER_BYTES, 0)


def loss_bytes(held: Footprint, c: Coefficients) -> Array:
    job = held.job
    if job.loss == "chunked":
        # Liger's chunks hold as many logits as the hidden states have elements.
        chunk = np.minimum(held.logits, held.inside_tokens * held.model.hidden)
        return np.asarray(c["plain_logit_bytes"] * chunk)
    is_own = job.loss == job.framework.losses[0]
    return np.asarray(c["logit_bytes" if is_own else f"{job.loss}_logit_bytes"] * held.logits)


def layers_and_slack(held: Footprint, c: Coefficients) -> dict[str, Any]:
    """The fields of `StageMemory` that all frameworks share.

    A tensor that a collective used is freed only when the device has finished it, even with recomputing.
    The host is furthest ahead after the pipeline's warm-up, whose forward passes wait for no other stage.
    """
    stages = held.stages
    queued = np.minimum(stages.layers / stages.vpp * np.maximum(stages.chunks_in_flight - 1, 1), _MAX_QUEUED_LAYERS)
    saved = held.saved(bool(held.model.experts)) + np.where(stages.selective, 0, held.scores)
    awaiting_collectives = (1 - 1 / stages.tp) * queued * saved
    return {
        "layers": stages.layers,
        "dense_layers": stages.dense_layers,
        "chunks": stages.vpp,
        "chunks_in_flight": stages.chunks_in_flight,
        "transient_slack": c["activation_slack"],
        "persistent_slack": c["state_slack"],
        "fixed_slack": c["fixed_slack_gib"] * GIB + c["collective_slack"] * awaiting_collectives,
    }


def fused_memory(held: Footprint, c: Coefficients) -> StageMemory:
    """Under Megatron and its like: fused layers, and flat buffers that live for the whole run."""
    stages, memory = held.stages, held.memory
    everything = held.shared + held.experts
    each_gradient = gradient_bytes(held.job)
    on_device = c["unswapped_share"] if "swap-attention" in memory.savers else 1
    dense = on_device * c["activation_scale"] * _kept(held, False)
    routed = on_device * c["expert_activation_scale"] * _kept(held, True) if held.model.experts else dense
    mlp = held.mlp_bytes(bool(held.model.experts))
    # ZeRO-3 gathers the running layer and the next. From stage 2 on, a layer's gradient is whole until it is scattered.
    gathered = np.where(stages.zero == 3, np.minimum(2 * held.largest_layer + held.tables, everything), 0)
    unscattered = np.where(stages.zero >= 2, each_gradient * np.maximum(held.largest_layer, held.embedding), 0)
    # Fused gradient accumulation keeps a dummy gradient for each shape of weight.
    dummies = BYTES * (held.model.weights(False).split / stages.tp + np.where(stages.is_last, held.head, 0))
    weight_bytes = _weight_bytes(held)
    return StageMemory(
        weights=weight_bytes * np.where(stages.zero == 3, held.sharded, everything),
        gradients=each_gradient * np.where(stages.zero >= 2, held.sharded, everything),
        optimizer=_optimizer_bytes(held.job) * held.updated,
        buffers=weight_bytes * gathered + unscattered + c["weight_buffer_scale"] * dummies,
        optimizer_step=memory.optimizer_step_bytes * held.updated,
        logits=loss_bytes(held, c) + np.where(stages.is_last, 2 * held.layer_input, 0),
        working=np.where(stages.layers > 0, c["working_scale"] * (mlp + held.scores), 0),
        dense_saved=np.maximum(dense, held.layer_input),
        expert_saved=np.maximum(routed, held.layer_input),
        input_saved=held.layer_input,
        absent_from_logs=c["first_step_share"] * moment_bytes(held.job) * held.updated,
        **layers_and_slack(held, c),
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
        return moment_bytes(job) / 2
    if job.auto_settings.precision == "fp16":
        return job.memory.optimizer_bytes + MASTER_BYTES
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
