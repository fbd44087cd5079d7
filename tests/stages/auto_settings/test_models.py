import json

import peft
import pytest
import torch
import transformers
from support import job, plan

from runner.errors import Refused
from runner.workload.model.architecture import adapters_of
from runner.workload.model.reading import FAMILIES, architecture_of, position_notes, quick_sizes, read_config

SIZES = {"num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 8, "vocab_size": 99}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24, "num_key_value_heads": 2}
LATENT = {"n_routed_experts": 8, "n_shared_experts": 2, "first_k_dense_replace": 1, "kv_lora_rank": 12, "v_head_dim": 6}
LATENT.update(EXPERTS, qk_nope_head_dim=10, qk_rope_head_dim=4, num_key_value_heads=8)
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
CASES = [
    ("llama", {}),
    ("llama", {**GROUPED, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    *((family, GROUPED) for family in ("mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "olmo2")),
    ("phi3", {"pad_token_id": 0}),
    ("gpt_neox", {}),
    ("gpt2", {"n_positions": 40}),
    ("opt", {"ffn_dim": 72, "max_position_embeddings": 40}),
    ("mixtral", {**EXPERTS, "num_local_experts": 4}),
    ("qwen2_moe", {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 40, "mlp_only_layers": [0]}),
    ("qwen3_moe", {**EXPERTS, "num_experts": 4}),
    ("qwen3_moe", {**EXPERTS, "num_experts": 4, "decoder_sparse_step": 2}),
    ("mistral", {}),
    ("deepseek_v2", {**LATENT, "q_lora_rank": None}),
    ("deepseek_v3", {**LATENT, "q_lora_rank": 20}),
]


CURRENT = ["qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "gpt_oss", "llama4", "gemma3", "gemma4", "glm4_moe"]
CURRENT += ["kimi_k2", "mistral3", "olmo3", "smollm3", "nemotron_h", "deepseek_v4"]


def sizes_of(config):
    return architecture_of(config)[0]


def transformers_own(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    return sum(weight.numel() for weight in model.parameters()), json.loads(model.config.to_json_string())


@pytest.mark.parametrize(("family", "more"), CASES, ids=[family for family, _ in CASES])
def test_parameter_counts_equal_transformers_own(family, more):
    config = {"model_type": family, **SIZES, **more}
    count, saved = transformers_own(config)
    assert sizes_of(config).parameters == sizes_of(saved).parameters == count
    assert architecture_of(saved, with_modules=True)[0].parameters == count


@pytest.mark.parametrize(("given", "found"), [({}, (8, 4)), ({"n_group": 4, "topk_group": 2}, (4, 2))])
@pytest.mark.parametrize("with_modules", [False, True])
def test_the_groups_of_deepseeks_router_are_read(given, found, with_modules):
    config = {"model_type": "deepseek_v3", **SIZES, **LATENT, "q_lora_rank": 20, **given}
    model, _ = architecture_of(config, with_modules)
    assert (model.expert_groups, model.topk_groups) == found


def test_every_family_that_is_read_without_transformers_has_a_case():
    quick = [family for family, more in CASES if quick_sizes({"model_type": family, **SIZES, **more})]
    assert set(quick) == FAMILIES.keys()


@pytest.mark.parametrize("family", CURRENT)
def test_current_families_at_their_default_sizes(tmp_path, family):
    whole = transformers.AutoConfig.for_model("deepseek_v3" if family == "kimi_k2" else family)
    text = whole.get_text_config()
    is_causal = type(text) in transformers.AutoModelForCausalLM._model_mapping
    with torch.device("meta"):
        model = (transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel).from_config(text)
    head = 0 if is_causal or getattr(text, "tie_word_embeddings", False) else text.vocab_size * text.hidden_size
    whole.save_pretrained(tmp_path)
    words = ["job=auto_settings", "model=hf", f"model.id={tmp_path}", f"model.config.model_type={family}"]
    sizes, notes = architecture_of(read_config(job(*words).model))
    assert sizes.parameters == sum(weight.numel() for weight in model.parameters()) + head
    has_no_scores = family in ("qwen3_next", "qwen3_5", "qwen3_5_moe", "nemotron_h")
    assert any("state-space" in note for note in notes) == has_no_scores


GEMMA = {"model_type": "gemma3_text", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}


def test_defaults_and_a_nested_text_config_come_from_transformers():
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    nested, notes = architecture_of({"model_type": "gemma3", "text_config": GEMMA, "vision_config": tower})
    assert sizes_of(GEMMA).parameters == nested.parameters == 18_455_616
    assert nested.tower_parameters > 0 and "tower is approximated" in notes[0]


def test_a_reward_model_has_one_output_and_no_vocabulary_logits():
    config = {**GEMMA, "model_type": "llama", "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 128256}
    sizes = sizes_of({**config, "architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}})
    assert (sizes.parameters, sizes.outputs) == (8_348_288, 1)


def test_a_sequence_past_the_models_positions_gets_a_warning():
    config = {"model_type": "gpt2", "n_positions": 1024}
    assert "1,024 positions" in position_notes(config, 4096)[0] and not position_notes(config, 1024)


def test_a_window_limits_attentions_work():
    full, windowed = (sizes_of({"model_type": "mistral", **SIZES, "sliding_window": size}) for size in (None, 128))
    pairs = sum(min(position + 1, 128) for position in range(8192))
    assert windowed.attention_flops(8192) / full.attention_flops(8192) == pytest.approx(pairs / (8192**2 / 2), rel=0.01)
    assert windowed.attention_flops(100) == full.attention_flops(100)


@pytest.mark.parametrize(
    ("family", "targets"), [("llama", "all-linear"), ("qwen3", ["q_proj", "v_proj"]), ("gpt2", ["c_attn"])]
)
def test_adapters_have_as_many_parameters_as_pefts(family, targets):
    config = {"model_type": family, **SIZES, "num_key_value_heads": 2}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    lora = peft.LoraConfig(r=4, target_modules=targets, fan_in_fan_out=family == "gpt2")
    trained, _ = peft.get_peft_model(model, lora).get_nb_trainable_parameters()
    sizes, _ = architecture_of(config, with_modules=True)
    assert adapters_of(sizes, 4, targets).parameters * sizes.layers == pytest.approx(trained)


@pytest.mark.parametrize(
    ("name", "billions"), [("llama3_8b", 8.0), ("llama3_70b", 70.6), ("mixtral_8x7b", 46.7), ("deepseek_v3", 671.0)]
)
def test_the_presets(name, billions):
    config = read_config(job("job=auto_settings", f"model={name}").model)
    assert sizes_of(config).parameters == transformers_own(config)[0] == pytest.approx(billions * 1e9, abs=5e7)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, "has no num_attention_heads"),
        ({"model_type": "bert"}, "not a decoder-only"),
        ({"model_type": "t5"}, "not a decoder-only"),
        ({**SIZES, "model_type": "my_own"}, "does not know it"),
        ({"model_type": "gemma3_text", "num_hidden_layers": 10**7}, "2,000, which is the limit"),
        ({**SIZES, "model_type": "llama", "num_key_value_heads": 3}, "cannot share"),
        ({**SIZES, "model_type": "llama", "hidden_size": "wide"}, "whole number"),
    ],
)
def test_what_cannot_be_priced_is_refused(config, message):
    with pytest.raises(Refused, match=message):
        architecture_of(config)


@pytest.mark.parametrize(
    ("words", "part"),
    [
        ("model.config.hidden_act=gelu", "the activation gelu"),
        ("model.config.attention_bias=true", "biases on only some"),
        ("model.config.rope_scaling={rope_type:linear,factor:2.0}", "the rotary scaling linear"),
        ("model.config.model_type=gemma2", "sets a gemma2 model apart"),
        ("memory=nanotron model.config.model_type=qwen2", "the attention's biases"),
        ("memory=torchtitan model.config.vocab_size=32000", "no Llama 3 flavour"),
        ("memory=torchtitan model.config.rope_theta=10000.0", "the rotary base of 10,000"),
    ],
)
def test_what_the_settings_cannot_express_is_named(tmp_path, words, part):
    notes = plan(tmp_path, "job=auto_settings", *words.split()).notes
    assert [note for note in notes if "cannot express" in note and part in note]
