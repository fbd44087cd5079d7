import json

import pytest
import torch
import transformers
from support import job

from runner.errors import Refused
from runner.stages.auto_settings.model.families import FAMILIES, architecture_of
from runner.workload.transformer_config import read_config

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
    ("deepseek_v2", {**LATENT, "q_lora_rank": None}),
    ("deepseek_v3", {**LATENT, "q_lora_rank": 20}),
]


def transformers_own(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    return sum(weight.numel() for weight in model.parameters()), json.loads(model.config.to_json_string())


@pytest.mark.parametrize(("family", "more"), CASES, ids=[family for family, _ in CASES])
def test_parameter_counts_equal_transformers_own(family, more):
    config = {"model_type": family, **SIZES, **more}
    count, saved = transformers_own(config)
    assert architecture_of(config).parameters == architecture_of(saved).parameters == count


def test_every_family_has_a_case():
    assert {family for family, _ in CASES} == FAMILIES.keys()


@pytest.mark.parametrize(
    ("name", "billions"), [("llama3_8b", 8.0), ("llama3_70b", 70.6), ("mixtral_8x7b", 46.7), ("deepseek_v3", 671.0)]
)
def test_the_presets(name, billions):
    config = read_config(job("job=auto_settings", f"model={name}").model)
    assert architecture_of(config).parameters == transformers_own(config)[0] == pytest.approx(billions * 1e9, abs=5e7)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**SIZES, "model_type": "mamba"}, "cannot be priced"),
        ({**SIZES, "model_type": "mistral"}, "no num_key_value_heads"),
        ({**SIZES, "model_type": "llama", "num_key_value_heads": 3}, "cannot share"),
        ({**SIZES, "model_type": "llama", "hidden_size": "wide"}, "whole number"),
        (
            {**SIZES, **EXPERTS, "model_type": "qwen3_moe", "num_experts": 4, "decoder_sparse_step": 2},
            "cannot be priced",
        ),
    ],
)
def test_what_cannot_be_priced_is_refused(config, message):
    with pytest.raises(Refused, match=message):
        architecture_of(config)
