"""What each stage holds, counted from the model's sizes alone: no coefficient enters here."""

import numpy as np

from runner.stages.auto_settings.memory_settings import MemorySettings
from runner.stages.auto_settings.model.architecture import Architecture
from runner.stages.auto_settings.search.layouts import Array, Stages

# Activations are 16 bits wide.
BYTES = 2


class Footprint:
    def __init__(self, model: Architecture, stages: Stages, memory: MemorySettings) -> None:
        self.model, self.stages, self.memory = model, stages, memory
        dense, routed = model.weights(False), model.weights(True)
        self.embedding = model.vocab * model.hidden / stages.tp
        # A tied embedding is held twice once its two uses are on different stages.
        tables = np.where(model.tied & (stages.pp == 1), 1, stages.is_first * 1 + stages.is_last)
        dense_layer, expert_layer = (weights.split / stages.tp + weights.whole for weights in (dense, routed))
        layer_experts = routed.experts / (stages.tp * stages.ep)
        # Parameters on one device.
        self.shared = stages.dense_layers * dense_layer + stages.expert_layers * expert_layer + tables * self.embedding
        self.shared += stages.is_first * model.embedding_extras + stages.is_last * model.hidden
        self.experts = stages.expert_layers * layer_experts
        self.largest_layer = np.maximum(dense_layer, expert_layer + layer_experts if model.experts else 0)
        self.tables = tables * self.embedding
        # Those of them whose state a device keeps once ZeRO shards it.
        self.replicas = stages.dp * stages.cp
        self.sharded = (self.shared + self.experts * stages.ep) / self.replicas
        self.updated = np.where(stages.zero >= 1, self.sharded, self.shared + self.experts)

        # Bytes of one micro-batch. What lies between the tensor-parallel blocks is split only by sequence parallelism.
        self.outside_tokens = stages.tokens / np.where(stages.sp, stages.tp, 1)
        self.layer_input = BYTES * model.hidden * self.outside_tokens
        self.all_to_all = model.takes_all_to_all(stages.tp, stages.cp)
        self.qkv = (
            BYTES
            * stages.tokens
            * (model.heads * model.qk_dim + model.kv_heads * (model.qk_dim + model.v_dim))
            / stages.tp
        )
        self.attended = BYTES * stages.tokens * model.heads * model.v_dim / stages.tp
        # The softmax, the dropout's mask and its output.
        score_bytes = 0 if memory.flash_attention else 5
        self.scores = score_bytes * model.heads * stages.tokens * stages.seq_len / stages.tp
        self.logits = stages.is_last * stages.tokens * model.vocab / stages.tp

    def mlp_bytes(self, with_experts: bool) -> Array:
        """The input and output of the activation function, and for experts each token's copies."""
        model, tokens = self.model, self.stages.tokens
        if not with_experts:
            return np.asarray(BYTES * tokens * model.mlp_matrices * model.ffn / self.stages.tp)
        inner = model.mlp_matrices * (model.topk * model.expert_ffn + model.shared_expert_ffn) / self.stages.tp
        return np.asarray(
            BYTES * (tokens * (inner + model.topk * model.hidden) + self.outside_tokens * 2 * model.experts)
        )

    def saved(self, with_experts: bool) -> Array:
        """What one layer keeps for its backward pass."""
        model, stages = self.model, self.stages
        # The input and output of each norm.
        norms = 4 * self.layer_input + 2 * BYTES * self.outside_tokens * (model.q_lora_rank + model.kv_lora_rank)
        attention = self.qkv + self.attended + self.scores * ~stages.selective
        # Latent attention also keeps the keys as they left the projection, before their rotary part was joined on.
        attention = (
            attention + (BYTES if model.kv_lora_rank else 0) * stages.tokens * model.heads * model.head_dim / stages.tp
        )
        return np.asarray(norms + attention + self.mlp_bytes(with_experts))
