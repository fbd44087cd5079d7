"""What a model's config says beyond its sizes. It changes no prediction, but the written settings must build it."""

from dataclasses import dataclass, field
from typing import Any

from runner.errors import Refused
from runner.formats import typed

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


@dataclass(frozen=True)
class Details:
    family: str
    is_known: bool
    rope_theta: float
    # "default", "llama3", "yarn" and so on, with the settings of that kind.
    rope_type: str
    rope: dict[str, Any]
    norm_epsilon: float
    activation: str
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    # Whether the weights of the chosen experts add up to 1.
    normalises_topk: bool
    # DeepSeek's router: `n_group`, `topk_group` and `routed_scaling_factor`.
    grouped_router: dict[str, float] = field(default_factory=dict)

    @property
    def has_llama3_scaling(self) -> bool:
        """With the frequencies of Llama 3.1, which Megatron and torchtitan have built in."""
        names = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
        return self.rope_type == "llama3" and [self.rope.get(name) for name in names] == [1, 4, 8192]

    def beyond_llama(self) -> list[str]:
        """The parts that a plain Llama does not have, apart from its rotary embedding."""
        if not self.is_known:
            return [f"whatever sets a {self.family} model apart from a Llama of its sizes"]
        parts = {
            "the norms on queries and keys": self.qk_norm,
            "the attention's biases": self.qkv_bias,
            "the MLP's biases": self.mlp_bias,
            f"the activation {self.activation}": self.activation != "silu",
        }
        return [part for part, is_there in parts.items() if is_there]


def details_of(config: dict[str, Any]) -> Details:
    family = config["model_type"].replace("kimi_k2", "deepseek_v3")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    values = {**_DEFAULTS.get(family, {}), **{name: value for name, value in text.items() if value is not None}}
    # transformers 5 keeps the base and the scaling together, and earlier releases apart.
    rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
    if not isinstance(rope, dict):
        raise Refused(f"the model's rope_scaling must be a mapping, not {rope}")

    def read(kind: type, name: str, default: Any) -> Any:
        return typed.build(kind, rope.get(name, values.get(name, default)), name)

    router = ("n_group", "topk_group", "routed_scaling_factor") if family == "deepseek_v3" else ()
    has_attention_bias = family != "qwen2" and read(bool, "attention_bias", False)
    return Details(
        family=family,
        is_known=family in _DEFAULTS,
        rope_theta=read(float, "rope_theta", 10_000),
        rope_type=str(rope.get("rope_type") or rope.get("type") or "default"),
        rope=rope,
        norm_epsilon=read(float, "rms_norm_eps", 1e-6),
        activation=str(values.get("hidden_act", "silu")),
        qk_norm=_DEFAULTS.get(family, {}).get("qk_norm", False),
        qkv_bias=has_attention_bias or read(bool, "qkv_bias", False),
        output_bias=has_attention_bias,
        mlp_bias=read(bool, "mlp_bias", False),
        normalises_topk=read(bool, "norm_topk_prob", False),
        grouped_router={name: read(float, name, 1) for name in router},
    )
