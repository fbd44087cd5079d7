"""A decoder-only transformer by its sizes, and its parameters by how they are sharded."""

from dataclasses import dataclass
from math import comb
from typing import Any, NamedTuple

import numpy as np


class Weights(NamedTuple):
    """One layer's parameters."""

    # Split by tensor parallelism.
    split: int
    # Held whole by each of those ranks: norms, routers and latent projections.
    whole: int
    # In all routed experts.
    experts: int


class Projection(NamedTuple):
    """The linear modules of one name, added up over the layers. LoRA chooses its targets among these."""

    name: str
    inputs: int
    outputs: int
    weights: int


class SavedBytes(NamedTuple):
    """What transformers' modules keep for the backward pass, for each element of a 16-bit input."""

    norm: float
    frozen_norm: float
    activation: float


# Llama's RMSNorm keeps a float32 copy of its input, and the normalised input if its weight is trained.
_RMS_NORM_AND_SILU = SavedBytes(6, 4, 2)
_LAYER_NORM_AND_GELU = SavedBytes(2, 2, 2)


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
    # DeepSeek's router first chooses `topk_groups` of the groups, and then the experts among those.
    expert_groups: int = 1
    topk_groups: int = 1
    # With experts, this many layers have none. They come first, unless they are interleaved with the others.
    dense_layers: int = 0
    interleaved: bool = False
    q_lora_rank: int = 0
    kv_lora_rank: int = 0
    rope_head_dim: int = 0
    v_head_dim: int = 0
    # So many layers attend to a window, and so many have no attention scores at all.
    window: int = 0
    window_layers: int = 0
    recurrent_layers: int = 0
    # The outputs of a task's head, such as a reward model's one score. 0 for a language model.
    task_outputs: int = 0
    # Small parameters beyond a Llama's, such as biases: in each layer, in each expert layer, and beside the embedding.
    layer_extras: int = 0
    expert_layer_extras: int = 0
    embedding_extras: int = 0
    # How far the matrices of an average dense layer and expert layer are from what the sizes above give.
    dense_correction: int = 0
    expert_correction: int = 0
    # A vision or audio tower, which is held but not trained.
    tower_parameters: int = 0
    # The rest is known only of a model that transformers built.
    found_projections: tuple[Projection, ...] = ()
    found_saved: SavedBytes | None = None
    # The elements that a layer's norms see for each token.
    found_norm_width: float = 0
    # Experts in one 3-D tensor, which bitsandbytes leaves as they are.
    stacked_experts: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key and value heads")
        if self.experts and not (1 <= self.topk <= self.experts and self.expert_ffn):
            raise ValueError(f"{self.experts} experts need their width, and a topk from 1 to {self.experts}")
        if not 1 <= self.topk_groups <= self.expert_groups:
            raise ValueError(f"a router cannot choose {self.topk_groups} of {self.expert_groups} groups of experts")

    @property
    def layers_without_experts(self) -> int:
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

    @property
    def outputs(self) -> int:
        return self.task_outputs or self.vocab

    @property
    def saved_bytes(self) -> SavedBytes:
        return self.found_saved or (_RMS_NORM_AND_SILU if self.gated else _LAYER_NORM_AND_GELU)

    @property
    def norm_width(self) -> float:
        return self.found_norm_width or 2 * self.hidden + self.q_lora_rank + self.kv_lora_rank

    @property
    def projections(self) -> tuple[Projection, ...]:
        """A model that is known only by its sizes gets Llama's names."""
        if self.found_projections:
            return self.found_projections
        hidden, dense = self.hidden, self.layers_without_experts
        attention = {
            "q_proj": (hidden, self.heads * self.qk_dim),
            "k_proj": (hidden, self.kv_heads * self.qk_dim),
            "v_proj": (hidden, self.kv_heads * self.v_dim),
            "o_proj": (self.heads * self.v_dim, hidden),
        }
        found = [
            Projection(name, self.layers * inputs, self.layers * outputs, self.layers * inputs * outputs)
            for name, (inputs, outputs) in attention.items()
        ]
        narrow = hidden * (self.layers if self.shared_expert_ffn else dense)
        wide = dense * self.ffn + (self.layers - dense) * self.shared_expert_ffn
        for name in ("gate_proj", "up_proj") if self.gated else ("up_proj",):
            found.append(Projection(name, narrow, wide, hidden * wide))
        return (*found, Projection("down_proj", wide, narrow, hidden * wide))

    def takes_all_to_all(self, tp: Any, cp: Any) -> Any:
        """Context parallelism splits the heads, where they can be split; else keys and values travel round a ring."""
        return (cp > 1) & (self.kv_heads % (tp * cp) == 0)

    def chance_to_need_node(self, nodes: float) -> float:
        """The probability that a token has an expert on a given node. The experts are split in order over `nodes`."""
        groups, chosen = self.expert_groups, self.topk_groups
        on_node = max(int(groups / nodes), 1)
        # Below 1 where several nodes share a group.
        part_of_group = groups / nodes / on_node
        chance = 0.0
        for hits in range(1, min(on_node, chosen) + 1):
            chance_of_hits = comb(on_node, hits) * comb(groups - on_node, chosen - hits) / comb(groups, chosen)
            share_of_choice = min(hits * part_of_group / chosen, 1)
            chance += chance_of_hits * (1 - (1 - share_of_choice) ** self.topk)
        return chance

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
            return Weights(split + per_unit * self.ffn + self.dense_correction, whole, 0)
        split += per_unit * self.shared_expert_ffn + self.expert_correction
        whole += hidden * self.experts + self.expert_layer_extras
        return Weights(split, whole, per_unit * self.expert_ffn * self.experts)

    def active_weights(self, with_experts: bool) -> float:
        """Those that one token passes through."""
        weights = self.weights(with_experts)
        return weights.split + weights.whole + weights.experts * self.topk / (self.experts or 1)

    @property
    def parameters(self) -> int:
        """Without a tower."""
        dense = self.layers_without_experts
        layers = dense * sum(self.weights(False)) + (self.layers - dense) * sum(self.weights(True))
        head = 0 if self.tied else self.outputs * self.hidden
        return layers + self.vocab * self.hidden + head + self.hidden + self.embedding_extras

    def attention_flops(self, seq_len: Any) -> Any:
        """An average layer's forward pass for one token, which sees half the sequence unless a window limits it."""
        span = seq_len * (self.layers - self.window_layers - self.recurrent_layers)
        if self.window_layers:
            window = np.minimum(self.window, seq_len)
            span = span + self.window_layers * (2 * window - window * window / seq_len)
        return span / self.layers * self.heads * (self.qk_dim + self.v_dim)

    def flops_per_token(self, seq_len: int, frozen: bool = False) -> float:
        """Forward and backward, with nothing recomputed: what MFU counts. A frozen weight gets no gradient."""
        dense = self.layers_without_experts
        weights = dense * self.active_weights(False) + (self.layers - dense) * self.active_weights(True)
        matrices = (4 if frozen else 6) * (weights + self.outputs * self.hidden)
        return float(matrices + 3 * self.layers * self.attention_flops(seq_len))
