"""What each stage holds, counted from the model's sizes alone: no coefficient enters here."""

from collections.abc import Sequence

import numpy as np

from runner.stages.auto_settings.layouts import MODULES, Array, Candidate, Stages
from runner.stages.auto_settings.settings import AutoSettingsJob
from runner.workload.model.architecture import Adapters, Architecture, adapters_of

# Activations are 16 bits wide.
BYTES = 2
# Of a matrix product's operands, with their scales.
OPERAND_BYTES = {"bf16": 2.0, "fp16": 2.0, "fp8": 1.0, "mxfp8": 1 + 1 / 32, "nvfp4": 0.5 + 1 / 16}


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
