"""A transformer's `config.json`, from a file, a folder or the hub, and the architecture that it describes.

Importing transformers takes longer than a search, so the most common families are read here, from a complete config.
Any other config is left to `from_transformers`.
"""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.errors import Refused, refusing
from runner.formats import typed
from runner.formats.files import read_text
from runner.process import events
from runner.workload.model.architecture import Architecture
from runner.workload.settings import ModelSettings

_MAX_BYTES = 16 * 2**20


def read_config(model: ModelSettings) -> dict[str, Any]:
    config = {**(_read(model.config_file() or _download(model)) if model.id else {}), **model.config}
    if not isinstance(config.get("model_type"), str):
        raise Refused(f"{model.id or 'model.config'} has no model_type, such as llama")
    return config


def _download(model: ModelSettings) -> Path:
    hub = importlib.import_module("huggingface_hub")
    # The hub's client raises its own types, and those of whichever HTTP library it uses.
    with refusing(f"model.id: '{model.id}' is no file or folder, and the hub says", Exception):
        path = Path(hub.hf_hub_download(model.id, "config.json", revision=model.revision))
    events.record(hub_revisions={model.id: path.parent.name})
    return path


def _read(path: Path) -> dict[str, Any]:
    def to_object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | float:
        merged = dict(pairs)
        # JSON has no infinity, so transformers saves one as {"__float__": "Infinity"}.
        if list(merged) == ["__float__"]:
            return float(str(merged["__float__"]))
        if clash := [key for key, value in pairs if merged[key] is not value and merged[key] != value]:
            raise Refused(f"{path} gives '{clash[0]}' twice, with different values")
        return merged

    with refusing(f"{path} is not JSON", ValueError, RecursionError):
        config = json.loads(read_text(path, _MAX_BYTES), object_pairs_hook=to_object)
    if not isinstance(config, dict):
        raise Refused(f"{path} holds no settings")
    return config


def architecture_of(config: dict[str, Any], with_modules: bool = False) -> tuple[Architecture, list[str]]:
    """Also returns a note on each approximation. `with_modules` is for training transformers' own implementation."""
    with refusing("the model's config", ValueError):
        sizes = quick_sizes(config)
        if sizes and not with_modules:
            return sizes, []
        # It imports torch, which takes seconds.
        from runner.workload.model.from_transformers import read

        return read(config)


def positions_of(config: dict[str, Any]) -> int | None:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    positions = text.get("n_positions") or text.get("max_position_embeddings")
    return positions if isinstance(positions, int) else None


def position_notes(config: dict[str, Any], seq_len: int) -> list[str]:
    positions = positions_of(config)
    if positions is None or positions >= seq_len:
        return []
    return [
        f"Warning: the model has {positions:,} positions, fewer than the {seq_len:,} tokens planned for. "
        f"Extend its positions, or give auto_settings.seq_len={positions}."
    ]


class _NeedsTransformers(Exception):
    """The config leaves a size to transformers' defaults, or has a feature that is not read here."""


class _Config(dict[str, Any]):
    def size(self, *names: str, derived: int | None = None, lowest: int = 1) -> int:
        for name in names:
            if self.get(name) is not None:
                value = typed.build(int, self[name], name)
                if not lowest <= value < 2**24:
                    raise Refused(f"the model's {name} must be from {lowest} to {2**24 - 1}, not {value}")
                return value
        if derived is None:
            raise _NeedsTransformers
        return derived

    def flag(self, name: str, default: bool) -> bool:
        return default if self.get(name) is None else typed.build(bool, self[name], name)

    def require(self, name: str, *allowed: Any) -> None:
        if self.get(name) not in (None, *allowed):
            raise _NeedsTransformers


def _llama_like(config: _Config, kv_derived: bool = False, head_derived: bool = True) -> dict[str, Any]:
    hidden = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    return {
        "layers": config.size("num_hidden_layers"),
        "hidden": hidden,
        "ffn": config.size("intermediate_size"),
        "heads": heads,
        "kv_heads": config.size("num_key_value_heads", derived=heads if kv_derived else None),
        "head_dim": config.size("head_dim", derived=hidden // heads if head_derived else None),
        "vocab": config.size("vocab_size"),
        "tied": config.flag("tie_word_embeddings", False),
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


def _routing(config: _Config, width: str = "moe_intermediate_size") -> dict[str, Any]:
    config.require("decoder_sparse_step", 1)
    config.require("moe_layer_freq", 1)
    dense = config.get("mlp_only_layers") or []
    config.require("mlp_only_layers", list(range(len(dense) if isinstance(dense, list) else 0)))
    return {
        "experts": config.size("num_local_experts", "num_experts", "n_routed_experts"),
        "topk": config.size("num_experts_per_tok"),
        "expert_ffn": config.size(width),
        "dense_layers": len(dense),
    }


def _deepseek(config: _Config) -> dict[str, Any]:
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
    if "q_lora_rank" not in config:
        raise _NeedsTransformers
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
        "expert_groups": config.size("n_group", derived=8),
        "topk_groups": config.size("topk_group", derived=4),
    }


FAMILIES: dict[str, Callable[[_Config], dict[str, Any]]] = {
    "deepseek_v3": _deepseek,
    "llama": _llama,
    "mixtral": lambda config: {**_llama_like(config), **_routing(config, "intermediate_size")},
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": lambda config: {**_qwen3(config, head_derived=True), **_routing(config)},
}


def quick_sizes(config: dict[str, Any]) -> Architecture | None:
    names = config.get("architectures") or []
    is_causal = isinstance(names, list) and all(str(name).endswith("CausalLM") for name in names)
    # Qwen's configs give a window and switch it off.
    has_window = config.get("use_sliding_window", config.get("sliding_window"))
    if config["model_type"] not in FAMILIES or not is_causal or has_window:
        return None
    try:
        return Architecture(**FAMILIES[config["model_type"]](_Config(config)))
    except _NeedsTransformers:
        return None
