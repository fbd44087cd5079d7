"""From a Hugging Face config to an architecture, for the families whose parameters we count as transformers does."""

from collections.abc import Callable
from typing import Any

from runner.errors import Refused
from runner.formats import typed
from runner.stages.auto_settings.model.architecture import Architecture


class _Config:
    """A size that the config leaves out is refused, unless transformers derives it from the others."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def size(self, *names: str, derived: int | None = None, lowest: int = 1) -> int:
        name = next((name for name in names if self.values.get(name) is not None), None)
        if name is None:
            if derived is None:
                raise Refused(f"the model's config has no {names[0]}")
            return derived
        value = typed.build(int, self.values[name], name)
        if not lowest <= value < 2**24:
            raise Refused(f"the model's {name} must be from {lowest} to {2**24 - 1}, not {value}")
        return value

    def flag(self, name: str, default: bool) -> bool:
        return default if self.values.get(name) is None else typed.build(bool, self.values[name], name)

    def require(self, name: str, *allowed: Any) -> None:
        if self.values.get(name) not in (None, *allowed):
            raise Refused(f"a model with {name}={self.values[name]} cannot be priced")


def _llama_like(
    config: _Config, kv_derived: bool = False, head_derived: bool = True, tied: bool = False
) -> dict[str, Any]:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    return {
        "layers": config.size("num_hidden_layers"),
        "hidden": hidden,
        "ffn": config.size("intermediate_size"),
        "heads": heads,
        "kv_heads": config.size("num_key_value_heads", derived=heads if kv_derived else None),
        "head_dim": config.size("head_dim", derived=hidden // heads if head_derived else None),
        "vocab": config.size("vocab_size"),
        "tied": config.flag("tie_word_embeddings", tied),
    }


def _qkv_biases(sizes: dict[str, Any]) -> int:
    return int((sizes["heads"] + 2 * sizes["kv_heads"]) * sizes["head_dim"])


def _attention_biases(config: _Config, sizes: dict[str, Any]) -> int:
    return int(config.flag("attention_bias", False) * (_qkv_biases(sizes) + sizes["hidden"]))


def _llama(config: _Config) -> dict[str, Any]:
    sizes = _llama_like(config, kv_derived=True)
    mlp_biases = config.flag("mlp_bias", False) * (2 * sizes["ffn"] + sizes["hidden"])
    return {**sizes, "layer_extras": _attention_biases(config, sizes) + mlp_biases}


def _qwen2(config: _Config) -> dict[str, Any]:
    sizes = _llama_like(config)
    return {**sizes, "layer_extras": config.flag("qkv_bias", True) * _qkv_biases(sizes)}


def _qwen3(config: _Config, head_derived: bool = False) -> dict[str, Any]:
    sizes = _llama_like(config, head_derived=head_derived)
    return {**sizes, "layer_extras": 2 * sizes["head_dim"] + _attention_biases(config, sizes)}


def _gemma(config: _Config, more_norms: int = 0, head_norms: int = 0) -> dict[str, Any]:
    sizes = _llama_like(config, head_derived=False, tied=True)
    norms = more_norms * sizes["hidden"] + head_norms * sizes["head_dim"]
    return {**sizes, "layer_extras": norms + _attention_biases(config, sizes)}


def _olmo2(config: _Config) -> dict[str, Any]:
    sizes = _llama_like(config, kv_derived=True)
    norms = (sizes["heads"] + sizes["kv_heads"]) * sizes["head_dim"]
    return {**sizes, "layer_extras": norms + _attention_biases(config, sizes)}


def _routing(config: _Config, width: str = "moe_intermediate_size") -> dict[str, Any]:
    config.require("decoder_sparse_step", 1)
    config.require("moe_layer_freq", 1)
    dense = config.values.get("mlp_only_layers") or []
    config.require("mlp_only_layers", list(range(len(dense) if isinstance(dense, list) else 0)))
    experts = config.size("num_local_experts", "num_experts", "n_routed_experts")
    return {
        "experts": experts,
        "topk": config.size("num_experts_per_tok"),
        "expert_ffn": config.size(width),
        "dense_layers": len(dense),
    }


def _qwen2_moe(config: _Config) -> dict[str, Any]:
    shared = config.size("shared_expert_intermediate_size", lowest=0)
    return {
        **_qwen2(config),
        **_routing(config),
        "shared_expert_ffn": shared,
        "expert_layer_extras": config.size("hidden_size"),
    }


def _deepseek(config: _Config) -> dict[str, Any]:
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
    if "q_lora_rank" not in config.values:
        raise Refused("the model's config has no q_lora_rank; null means that queries are not compressed")
    sizes = {**_llama_like(config, kv_derived=True), **_routing(config)}
    return {
        **sizes,
        "kv_heads": sizes["heads"],
        "head_dim": config.size("qk_nope_head_dim"),
        "rope_head_dim": config.size("qk_rope_head_dim"),
        "v_head_dim": config.size("v_head_dim"),
        "q_lora_rank": config.size("q_lora_rank", derived=0),
        "kv_lora_rank": config.size("kv_lora_rank"),
        "shared_expert_ffn": config.size("n_shared_experts", lowest=0) * sizes["expert_ffn"],
        "dense_layers": config.size("first_k_dense_replace", lowest=0),
    }


def _plain(layers: int, hidden: int, ffn: int, heads: int, vocab: int, tied: bool, positions: int) -> dict[str, Any]:
    """GPT's layers: a plain MLP, and a bias on every matrix and norm."""
    sizes = {"layers": layers, "hidden": hidden, "ffn": ffn, "heads": heads, "kv_heads": heads, "vocab": vocab}
    extras = {"layer_extras": 7 * hidden + ffn, "embedding_extras": (positions + 1) * hidden}
    return {**sizes, **extras, "head_dim": hidden // heads, "tied": tied, "gated": False}


def _gpt2(config: _Config) -> dict[str, Any]:
    config.require("add_cross_attention", False)
    hidden = config.size("n_embd", "hidden_size")
    layers, heads = config.size("n_layer", "num_hidden_layers"), config.size("n_head", "num_attention_heads")
    ffn, tied = config.size("n_inner", derived=4 * hidden), config.flag("tie_word_embeddings", True)
    return _plain(
        layers,
        hidden,
        ffn,
        heads,
        config.size("vocab_size"),
        tied,
        config.size("n_positions", "max_position_embeddings"),
    )


def _gpt_neox(config: _Config) -> dict[str, Any]:
    config.require("attention_bias", True)
    sizes = _llama_like(config, kv_derived=True)
    layers, hidden, ffn, heads = (sizes[name] for name in ("layers", "hidden", "ffn", "heads"))
    return _plain(layers, hidden, ffn, heads, sizes["vocab"], sizes["tied"], positions=0)


def _opt(config: _Config) -> dict[str, Any]:
    hidden = config.size("hidden_size")
    config.require("word_embed_proj_dim", hidden)
    config.require("_remove_final_layer_norm", False)
    for name in ("do_layer_norm_before", "enable_bias", "layer_norm_elementwise_affine"):
        config.require(name, True)
    layers, ffn, heads = (config.size(name) for name in ("num_hidden_layers", "ffn_dim", "num_attention_heads"))
    tied, positions = config.flag("tie_word_embeddings", True), config.size("max_position_embeddings") + 2
    return _plain(layers, hidden, ffn, heads, config.size("vocab_size"), tied, positions)


FAMILIES: dict[str, Callable[[_Config], dict[str, Any]]] = {
    "deepseek_v2": _deepseek,
    "deepseek_v3": _deepseek,
    "gemma": _gemma,
    "gemma2": lambda config: _gemma(config, more_norms=2),
    "gemma3_text": lambda config: _gemma(config, more_norms=2, head_norms=2),
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "llama": _llama,
    "mistral": _llama_like,
    "mixtral": lambda config: {**_llama_like(config), **_routing(config, "intermediate_size")},
    "olmo2": _olmo2,
    "opt": _opt,
    "phi3": lambda config: _llama_like(config, kv_derived=True),
    "qwen2": _qwen2,
    "qwen2_moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3_moe": lambda config: {**_qwen3(config, head_derived=True), **_routing(config)},
}


def architecture_of(config: dict[str, Any]) -> Architecture:
    family = config["model_type"]
    if family not in FAMILIES:
        raise Refused(f"model_type '{family}' cannot be priced; those that can are {', '.join(FAMILIES)}")
    try:
        return Architecture(**FAMILIES[family](_Config(config)))
    except ValueError as error:
        raise Refused(f"the model's config: {error}") from error
