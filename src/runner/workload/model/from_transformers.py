"""An architecture read off the model that transformers builds on the meta device, so no family needs code here."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from runner.errors import Refused, refusing
from runner.workload.model.architecture import TOWER_NAMES, Architecture, Projection, SavedBytes
from runner.workload.training import in_type, layers_of

MAX_LAYERS = 2000
# Models that come with their own code, and the family in transformers that has the same layers.
_SAME_AS = {"kimi_k2": "deepseek_v3"}
_TASKS = ("SequenceClassification", "TokenClassification", "QuestionAnswering")
_WINDOWED = ("sliding_attention", "chunked_attention")
_WITHOUT_SCORES = ("linear_attention", "mamba", "conv", "mlp", "moe")
_MLP_OUTPUTS = ("down_proj", "fc2", "dense_4h_to_h", "w2", "output_linear", "fc_out", "mlp.c_proj")
_MLP_GATES = ("gate_proj", "gate_up_proj", "w3", "input_linear")
# Averaged widths are rounded to this, so that tensor parallelism still divides them.
_WIDTH_STEP = 64


def read(config: dict[str, Any]) -> tuple[Architecture, list[str]]:
    """The architecture, and a note on each part that is only approximated."""
    transformers.logging.set_verbosity_error()
    whole = _config_of(config)
    text = whole.get_text_config()
    model, task_outputs, uncounted_head = _build(whole, text)
    layers = layers_of(model)
    if not layers:
        raise Refused(f"model_type '{whole.model_type}' cannot be priced: it has no stack of layers")
    kinds = _layer_kinds(text, len(layers))
    windowed = sum(kind in _WINDOWED for kind in kinds)
    sizes = Architecture(
        layers=len(layers),
        hidden=text.hidden_size,
        vocab=text.vocab_size,
        tied=bool(_setting(text, "tie_word_embeddings")) and not task_outputs,
        task_outputs=task_outputs,
        window=_setting(text, "sliding_window", "attention_chunk_size") if windowed else 0,
        window_layers=windowed,
        recurrent_layers=sum(kind in _WITHOUT_SCORES for kind in kinds),
        tower_parameters=_tower_parameters(whole, text),
        found_projections=_projections(layers),
        **_attention_sizes(text),
        **_mlp_sizes(text, layers),
    )
    sizes = _with_saved_bytes(sizes, layers)
    return _with_exact_count(sizes, layers, _count(model) + uncounted_head), _approximations(sizes, kinds)


def _config_of(config: dict[str, Any]) -> Any:
    family = _SAME_AS.get(config["model_type"], config["model_type"])
    if family not in transformers.CONFIG_MAPPING:
        raise Refused(
            f"model_type '{family}' cannot be priced: transformers {transformers.__version__} does not know it. "
            "If its layers are a known family's, name that with model.config.model_type=..."
        )
    for values in (config, config.get("text_config")):
        for name in ("num_hidden_layers", "n_layer"):
            if isinstance(values, dict) and isinstance(values.get(name), int) and values[name] > MAX_LAYERS:
                raise Refused(f"the model's {name} is more than {MAX_LAYERS:,}, which is the limit")
    # Stored weights may be quantised. Training starts from 16 bits, or quantises them its own way.
    values = {name: value for name, value in config.items() if name != "quantization_config"}
    # Its validation raises types of its own and of the hub's client.
    with refusing("transformers refuses the model's config", Exception):
        whole = transformers.AutoConfig.for_model(**{**values, "model_type": family})
    family = whole.model_type
    if _setting(whole, "is_encoder_decoder") or family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise Refused(f"model_type '{family}' cannot be priced: it is not a decoder-only transformer")
    for name in ("hidden_size", "num_attention_heads", "vocab_size"):
        if _setting(whole.get_text_config(), name) < 1:
            raise Refused(f"model_type '{family}' cannot be priced: its config has no {name} above 0")
    return whole


def _setting(config: Any, *names: str) -> Any:
    """The first of these that is set, or 0. Where a setting differs between layers, the first layer's."""
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[0]
    return next((value for name in names if (value := getattr(config, name, None))), 0)


def _build(whole: Any, text: Any) -> tuple[nn.Module, int, int]:
    """The text model, its task's outputs, and the parameters of a head that transformers keeps outside it."""
    names = whole.architectures or ()
    task = next((task for task in _TASKS if any(name.endswith(task) for name in names)), None)
    outputs = 0 if task is None else 2 if task == "QuestionAnswering" else whole.num_labels
    if outputs:
        text.num_labels = outputs
    auto_class = getattr(transformers, f"AutoModelFor{task or 'CausalLM'}")
    head = 0
    if type(text) not in auto_class._model_mapping:
        auto_class = transformers.AutoModel
        if outputs or not _setting(text, "tie_word_embeddings"):
            head = (outputs or text.vocab_size) * text.hidden_size
    return _on_meta(auto_class, text), outputs, head


def _on_meta(auto_class: Any, config: Any) -> nn.Module:
    in_16_bits = in_type(config, torch.bfloat16)
    errors = (ValueError, TypeError, LookupError, AssertionError, RuntimeError, ZeroDivisionError)
    with refusing("transformers cannot build this model", *errors), torch.device("meta"):
        model: nn.Module = auto_class.from_config(config, attn_implementation="eager", **in_16_bits)
    return model


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _tower_parameters(whole: Any, text: Any) -> int:
    if whole is text or type(whole) not in transformers.AutoModelForImageTextToText._model_mapping:
        return 0
    weights = _on_meta(transformers.AutoModelForImageTextToText, whole).named_parameters()
    return sum(weight.numel() for path, weight in weights if any(name in path for name in TOWER_NAMES))


def _layer_kinds(text: Any, count: int) -> list[str]:
    if kinds := getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None):
        return list(kinds)[:count]
    if _setting(text, "sliding_window") and getattr(text, "use_sliding_window", True):
        return ["sliding_attention"] * count
    return ["full_attention"] * count


def _attention_sizes(text: Any) -> dict[str, Any]:
    heads = _setting(text, "num_attention_heads")
    if rank := _setting(text, "kv_lora_rank"):
        return {
            "heads": heads,
            "kv_heads": heads,
            "head_dim": text.qk_nope_head_dim,
            "rope_head_dim": text.qk_rope_head_dim,
            "v_head_dim": text.v_head_dim,
            "q_lora_rank": _setting(text, "q_lora_rank"),
            "kv_lora_rank": rank,
        }
    kv_heads = _setting(text, "num_key_value_heads") or (1 if _setting(text, "multi_query") else heads)
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": _setting(text, "head_dim") or text.hidden_size // heads}


def _linear_modules(layer: nn.Module) -> Iterator[tuple[str, int, int]]:
    """Each one's path, inputs and outputs, without the routed experts."""
    for path, module in layer.named_modules():
        if isinstance(module, nn.Linear) and "experts" not in path.split("."):
            yield path, module.in_features, module.out_features
        elif isinstance(module, Conv1D):
            yield path, module.weight.shape[0], module.weight.shape[1]


def _routed_weights(layer: nn.Module) -> dict[str, torch.Tensor]:
    weights = layer.named_parameters()
    return {path: weight for path, weight in weights if "experts" in path.split(".") and "bias" not in path}


def _mlp_sizes(text: Any, layers: list[nn.Module]) -> dict[str, Any]:
    dense = [layer for layer in layers if not _routed_weights(layer)]
    routed = [layer for layer in layers if _routed_weights(layer)]
    paths = {part for layer in layers for path, _ in layer.named_parameters() for part in path.split(".")}
    gated = any(name in paths for name in _MLP_GATES)
    sizes = {"gated": gated, "ffn": _mlp_width(dense)}
    if not routed:
        return sizes
    experts = _setting(text, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    topk = _setting(text, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    if not isinstance(topk, int) or not isinstance(experts, int) or not experts or not topk:
        raise Refused(f"model_type '{text.model_type}' cannot be priced: its config has no count of experts or no topk")
    weights = _routed_weights(routed[0]).values()
    groups = _setting(text, "n_group")
    topk_groups = _setting(text, "topk_group")
    if groups and topk_groups and _setting(text, "topk_method") != "greedy":
        sizes.update(expert_groups=groups, topk_groups=topk_groups)
    return {
        **sizes,
        "experts": experts,
        "topk": topk,
        "expert_ffn": sum(weight.numel() for weight in weights) // (experts * (3 if gated else 2) * text.hidden_size),
        "shared_expert_ffn": _mlp_width(routed),
        "dense_layers": len(dense),
        "interleaved": dense != layers[: len(dense)],
        "stacked_experts": any(weight.dim() == 3 for weight in weights),
    }


def _mlp_width(layers: list[nn.Module]) -> int:
    widths = [
        sum(inputs for path, inputs, _ in _linear_modules(layer) if path.endswith(_MLP_OUTPUTS)) for layer in layers
    ]
    if len(set(widths)) > 1:
        return _WIDTH_STEP * round(statistics.mean(widths) / _WIDTH_STEP)
    return max(widths, default=0)


def _projections(layers: list[nn.Module]) -> tuple[Projection, ...]:
    by_name = defaultdict(list)
    for layer in layers:
        for path, inputs, outputs in _linear_modules(layer):
            by_name[path.rpartition(".")[2]].append((inputs, outputs, inputs * outputs))
    return tuple(Projection(name, *map(sum, zip(*sizes, strict=True))) for name, sizes in by_name.items())


def _with_saved_bytes(sizes: Architecture, layers: list[nn.Module]) -> Architecture:
    """Families differ in how many norms they have, and in how much each norm and activation function keeps."""
    modules = [(path.rpartition(".")[2], module) for layer in layers for path, module in layer.named_modules()]
    norms = [
        (name, module, weight.numel())
        for name, module in modules
        if type(module).__name__.endswith("Norm") and (weight := getattr(module, "weight", None)) is not None
    ]
    heads = {"q": sizes.heads, "k": sizes.kv_heads}
    width = sum(size * (heads.get(name[0], 1) if size == sizes.head_dim else 1) for name, _, size in norms)
    norm = next((module for _, module, size in norms if size == sizes.hidden), None)
    activation = next((module for name, module in modules if name in ("act_fn", "act", "activation_fn")), None)
    saved = sizes.saved_bytes
    if norm:
        trained = _saved_bytes(norm, sizes.hidden)
        saved = SavedBytes(trained, _saved_bytes(norm.requires_grad_(False), sizes.hidden), saved.activation)
    if activation:
        saved = saved._replace(activation=_saved_bytes(activation, sizes.hidden))
    return dataclasses.replace(sizes, found_saved=saved, found_norm_width=width / len(layers))


def _saved_bytes(module: nn.Module, width: int) -> float:
    """For each element of the input. The output is not counted, since the next module keeps it."""
    tokens = 3
    saved = []
    given = torch.empty(1, tokens, width, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: given):
        output = module(given)
    storages = {tensor.untyped_storage() for tensor in saved if tensor.numel() == given.numel()}
    return sum(storage.nbytes() for storage in storages - {output.untyped_storage()}) / given.numel()


def _with_exact_count(sizes: Architecture, layers: list[nn.Module], parameters: int) -> Architecture:
    """Whatever the sizes do not explain is added as corrections, so that the count is transformers' own."""
    vectors = sum(weight.numel() for layer in layers for weight in layer.parameters() if weight.dim() == 1)
    norms = 2 * sizes.hidden + sizes.q_lora_rank + sizes.kv_lora_rank
    sizes = dataclasses.replace(sizes, layer_extras=vectors // len(layers) - norms)
    corrections: dict[str, Any] = {}
    for name, with_experts in (("dense_correction", False), ("expert_correction", True)):
        if counts := [_count(layer) for layer in layers if bool(_routed_weights(layer)) == with_experts]:
            corrections[name] = sum(counts) // len(counts) - sum(sizes.weights(with_experts))
    sizes = dataclasses.replace(sizes, **corrections)
    return dataclasses.replace(sizes, embedding_extras=parameters - sizes.parameters)


def _approximations(sizes: Architecture, kinds: list[str]) -> list[str]:
    notes = []
    if sizes.recurrent_layers:
        notes.append(
            f"{sizes.recurrent_layers} of {sizes.layers} layers are state-space, linear-attention or MLP blocks. Their "
            "weights are exact; their activations and time are approximated by an average layer's without scores."
        )
    if other := sorted(set(kinds) - {*_WINDOWED, *_WITHOUT_SCORES, "full_attention", "attention"}):
        notes.append(f"Layers of the kind {' and '.join(other)} are approximated as full attention.")
    if sizes.tower_parameters:
        notes.append(
            f"The text model is planned. The vision or audio tower is approximated as {sizes.tower_parameters:,} more "
            "frozen parameters, with no activations and no time."
        )
    return notes
