"""A decoder-only transformer by its sizes, and its parameters by how they are sharded."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Weights(NamedTuple):
    """One layer's parameters."""

    # Split by tensor parallelism.
    split: int
    # Held whole by each of those ranks: norms, routers and latent projections.
    whole: int
    # In all routed experts.
    experts: int


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    # Without the rotary part of latent attention.
    head_dim: int
    vocab: int
    tied: bool = False
    gated: bool = True
    experts: int = 0
    topk: int = 0
    expert_ffn: int = 0
    shared_expert_ffn: int = 0
    # With experts, this many layers at the start have none.
    dense_layers: int = 0
    q_lora_rank: int = 0
    kv_lora_rank: int = 0
    rope_head_dim: int = 0
    v_head_dim: int = 0
    # Small parameters beyond a Llama's, such as biases: in each layer, in each expert layer, and beside the embedding.
    layer_extras: int = 0
    expert_layer_extras: int = 0
    embedding_extras: int = 0

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key and value heads")
        if self.experts and not (1 <= self.topk <= self.experts and self.expert_ffn):
            raise ValueError(f"{self.experts} experts need their width, and a topk from 1 to {self.experts}")

    @property
    def first_expert_layer(self) -> int:
        return min(self.dense_layers, self.layers) if self.experts else self.layers

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated else 2

    @property
    def qk_dim(self) -> int:
        return self.head_dim + self.rope_head_dim

    @property
    def v_dim(self) -> int:
        return self.v_head_dim or self.head_dim

    def takes_all_to_all(self, tp: Any, cp: Any) -> Any:
        """Context parallelism splits the heads, where they can be split; else keys and values travel round a ring."""
        return (cp > 1) & (self.kv_heads % (tp * cp) == 0)

    def weights(self, with_experts: bool) -> Weights:
        hidden, queries = self.hidden, self.heads * self.qk_dim
        split, whole = self.heads * self.v_dim * hidden, 2 * hidden + self.layer_extras
        if self.kv_lora_rank:
            split += (self.q_lora_rank or hidden) * queries + self.kv_lora_rank * self.heads * (
                self.head_dim + self.v_dim
            )
            whole += (hidden + 1) * (self.q_lora_rank + self.kv_lora_rank) + hidden * self.rope_head_dim
        else:
            split += hidden * (queries + self.kv_heads * (self.qk_dim + self.v_dim))
        per_unit = self.mlp_matrices * hidden
        if not with_experts:
            return Weights(split + per_unit * self.ffn, whole, 0)
        whole += hidden * self.experts + self.expert_layer_extras
        return Weights(split + per_unit * self.shared_expert_ffn, whole, per_unit * self.expert_ffn * self.experts)

    def active_weights(self, with_experts: bool) -> float:
        """Those that one token passes through."""
        weights = self.weights(with_experts)
        return weights.split + weights.whole + weights.experts * self.topk / (self.experts or 1)

    @property
    def parameters(self) -> int:
        dense = self.first_expert_layer
        layers = dense * sum(self.weights(False)) + (self.layers - dense) * sum(self.weights(True))
        return layers + self.vocab * self.hidden * (1 if self.tied else 2) + self.hidden + self.embedding_extras

    def attention_flops(self, seq_len: int) -> float:
        """One layer's forward pass for one token, which on average sees half the sequence."""
        return seq_len * self.heads * (self.qk_dim + self.v_dim)

    def flops_per_token(self, seq_len: int) -> float:
        """Forward and backward, with nothing recomputed: what MFU counts."""
        dense = self.first_expert_layer
        weights = dense * self.active_weights(False) + (self.layers - dense) * self.active_weights(True)
        return 6 * (weights + self.vocab * self.hidden) + 3 * self.layers * self.attention_flops(seq_len)
