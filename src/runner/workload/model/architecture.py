"""A decoder-only transformer by its sizes, its parameters by how they are sharded, and LoRA's adapters on it."""

import re
from dataclasses import dataclass
from math import comb
from typing import Any, NamedTuple, TypeVar

import numpy as np

from runner.errors import Refused, suggest
from runner.formats import typed

T = TypeVar("T")
ALL_LINEAR = "all-linear"
# One of these is in the name of each parameter of a vision or audio tower.
TOWER_NAMES = ("vision", "visual", "audio", "multi_modal")
# A table gives a model by its sizes alone, so other families' names for a module are mapped to Llama's.
_LLAMA_NAMES = {
    **dict.fromkeys(("c_attn", "qkv_proj", "query_key_value", "Wqkv"), ("q_proj", "k_proj", "v_proj")),
    **dict.fromkeys(("dense", "out_proj"), ("o_proj",)),
    **dict.fromkeys(("c_fc", "fc1", "dense_h_to_4h", "w3"), ("up_proj",)),
    **dict.fromkeys(("fc2", "dense_4h_to_h", "w2"), ("down_proj",)),
    "c_proj": ("o_proj", "down_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w1": ("gate_proj",),
}
# The families that differ from Llama only in what is read here, each with transformers' defaults for it.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {},
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "norm_topk_prob": True},
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
    "qwen3_moe": {"qk_norm": True},
    "deepseek_v3": {
        "qk_norm": True,
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    },
}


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
    # Small parameters beyond a Llama's, such as biases: in each layer, and beside the embedding.
    layer_extras: int = 0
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
        hidden = self.hidden
        dense = self.layers_without_experts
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
        groups = self.expert_groups
        chosen = self.topk_groups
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
        hidden = self.hidden
        queries = self.heads * self.qk_dim
        split = self.heads * self.v_dim * hidden
        whole = 2 * hidden + self.layer_extras
        if self.kv_lora_rank:
            split += (self.q_lora_rank or hidden) * queries
            split += self.kv_lora_rank * self.heads * (self.head_dim + self.v_dim)
            whole += (hidden + 1) * (self.q_lora_rank + self.kv_lora_rank) + hidden * self.rope_head_dim
        else:
            split += hidden * (queries + self.kv_heads * (self.qk_dim + self.v_dim))
        per_unit = self.mlp_matrices * hidden
        if not with_experts:
            return Weights(split + per_unit * self.ffn + self.dense_correction, whole, 0)
        split += per_unit * self.shared_expert_ffn + self.expert_correction
        whole += hidden * self.experts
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

    def flops_per_token(self, seq_len: Any, frozen: bool = False) -> Any:
        """Forward and backward, with nothing recomputed: what MFU counts. A frozen weight gets no gradient."""
        dense = self.layers_without_experts
        weights = dense * self.active_weights(False) + (self.layers - dense) * self.active_weights(True)
        matrices = (4 if frozen else 6) * (weights + self.outputs * self.hidden)
        return matrices + 3 * self.layers * self.attention_flops(seq_len)


class Adapters(NamedTuple):
    """In an average layer."""

    parameters: float
    # The widths that the adapters read and write for each token.
    inputs: float
    outputs: float
    widest: float


def target_names(targets: str | list[str]) -> list[str]:
    return re.findall(r"[^\s,;]+", targets) if isinstance(targets, str) else targets


def adapters_of(model: Architecture, rank: int, targets: str | list[str]) -> Adapters:
    known = {projection.name: projection for projection in model.projections}
    chosen: set[str] = set()
    for target in target_names(targets):
        names = (target,) if model.found_projections else _LLAMA_NAMES.get(target, (target,))
        if target == ALL_LINEAR:
            chosen.update(known)
        elif known.keys() >= set(names):
            chosen.update(names)
        else:
            raise Refused(
                f"lora_targets names '{target}', and the model's layers have only {', '.join(known)}"
                + suggest(target, known)
            )
    inputs = sum(known[name].inputs for name in chosen) / model.layers
    outputs = sum(known[name].outputs for name in chosen) / model.layers
    widest = max(max(known[name].inputs, known[name].outputs) for name in chosen) / model.layers
    return Adapters(rank * (inputs + outputs), inputs, outputs, widest)


class Details:
    """What a config says beyond its sizes. It changes no prediction, but the written settings must build it."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.family: str = config["model_type"].replace("kimi_k2", "deepseek_v3")
        self.is_known = self.family in _DEFAULTS
        defaults = _DEFAULTS.get(self.family, {})
        text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
        values = defaults | {name: value for name, value in text.items() if value is not None}
        # transformers 5 keeps the base and the scaling together, and earlier releases apart.
        self.rope: dict[str, Any] = values.get("rope_parameters") or values.get("rope_scaling") or {}
        if not isinstance(self.rope, dict):
            raise Refused(f"the model's rope_scaling must be a mapping, not {self.rope}")

        def read(kind: type[T], name: str, default: T) -> T:
            return typed.build(kind, self.rope.get(name, values.get(name, default)), name)

        # Empty where the checkpoint has 16 or 32 bits.
        quantization = config.get("quantization_config") or text.get("quantization_config") or {}
        self.quantization = typed.build(dict[str, Any], quantization, "quantization_config")
        self.output_bias = self.family != "qwen2" and read(bool, "attention_bias", False)
        self.rope_theta = read(float, "rope_theta", 10_000)
        # "default", "llama3", "yarn" and so on. `rope` has the settings of that kind.
        self.rope_type = str(self.rope.get("rope_type") or self.rope.get("type") or "default")
        # With the frequencies of Llama 3.1, which Megatron and torchtitan have built in.
        names = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        self.has_llama3_scaling = self.rope_type == "llama3" and [self.rope.get(name) for name in names] == [1, 4, 8192]
        self.norm_epsilon = read(float, "rms_norm_eps", 1e-6)
        self.activation = str(values.get("hidden_act", "silu"))
        self.qk_norm: bool = defaults.get("qk_norm", False)
        self.qkv_bias = self.output_bias or read(bool, "qkv_bias", False)
        self.mlp_bias = read(bool, "mlp_bias", False)
        self.has_all_biases = self.output_bias and self.mlp_bias
        # Whether the weights of the chosen experts add up to 1.
        self.normalises_topk = read(bool, "norm_topk_prob", False)
        # The settings of DeepSeek's router.
        router = ("n_group", "topk_group", "routed_scaling_factor") if self.family == "deepseek_v3" else ()
        self.grouped_router = {name: read(float, name, 1) for name in router}

    def beyond_llama(self) -> dict[str, bool]:
        """Each part that a plain Llama does not have, apart from its rotary embedding, and whether it is there."""
        if not self.is_known:
            return {f"whatever sets a {self.family} model apart from a Llama of its sizes": True}
        return {
            "the norms on queries and keys": self.qk_norm,
            "the attention's biases": self.qkv_bias,
            "the MLP's biases": self.mlp_bias,
            f"the activation {self.activation}": self.activation != "silu",
        }
