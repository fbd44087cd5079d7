"""`generating.py short|all MODEL ...` generates with tiny random models in several ways, and prints the tokens."""

import sys
import warnings

import torch
import transformers as hf

SIZES = {"vocab_size": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
LLAMA = {
    **SIZES,
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.3},
    **{"num_attention_heads": 4, "num_key_value_heads": 2},
}
# For what does not depend on an earlier layer. A second one makes each export half as long again.
ONE_LAYER = {**LLAMA, "num_hidden_layers": 1}
BART = {
    **SIZES,
    **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1, "init_std": 0.3},
}
WINDOWED = {**LLAMA, "head_dim": 8, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
SHARING = {
    **WINDOWED,
    **{"num_hidden_layers": 4, "layer_types": 2 * WINDOWED["layer_types"], "num_kv_shared_layers": 2},
    **{"global_head_dim": 16, "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8},
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {
    **{"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
STATE_SPACE = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "head_dim": 8}
# Both change their frequencies after this many tokens.
SWITCH = 160
LONGROPE = {
    **{"original_max_position_embeddings": SWITCH, "max_position_embeddings": 4 * SWITCH},
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]},
}
DYNAMIC_ROPE = {"max_position_embeddings": SWITCH, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}
VISION = {
    "text_config": {**ONE_LAYER, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
    "vision_config": {"depth": 1, "hidden_size": 16, "out_hidden_size": 32, "intermediate_size": 16, "num_heads": 2},
    **{"image_token_id": 95, "vision_start_token_id": 94, "vision_end_token_id": 93, "video_token_id": 92},
}
POSITIONS = 400
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(**SIZES, n_embd=32, n_layer=2, n_head=2, n_positions=POSITIONS, initializer_range=0.3)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)),
    "one_layer": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**ONE_LAYER)),
    "qwen": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**LLAMA, head_dim=8, attn_implementation="eager")),
    "sliding": lambda: hf.MistralForCausalLM(hf.MistralConfig(**LLAMA, sliding_window=6)),
    "gemma": lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**WINDOWED)),
    "shared": lambda: hf.Gemma4ForCausalLM(hf.Gemma4TextConfig(**SHARING)),
    "sinks": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**WINDOWED, num_local_experts=4, num_experts_per_tok=2)),
    "experts": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**LLAMA, **EXPERTS, head_dim=8)),
    "convolution": lambda: hf.Lfm2ForCausalLM(hf.Lfm2Config(**LLAMA, layer_types=["conv", "full_attention"])),
    "linear": lambda: hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**LLAMA, **LINEAR, head_dim=8)),
    "state_space": lambda: hf.FalconH1ForCausalLM(hf.FalconH1Config(**LLAMA, **STATE_SPACE)),
    "longrope": lambda: hf.Phi3ForCausalLM(hf.Phi3Config(**ONE_LAYER, **LONGROPE)),
    "dynamic_rope": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**ONE_LAYER, **DYNAMIC_ROPE)),
    "vision": lambda: hf.Qwen2_5_VLForConditionalGeneration(hf.Qwen2_5_VLConfig(**VISION)),
    "lora": lambda: with_lora(MODELS["one_layer"]()),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**SIZES, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2, decoder_start_token_id=0)
    ),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**BART)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(**BART, num_mel_bins=8, max_source_positions=10, begin_suppress_tokens=None)
    ),
}

hf.logging.set_verbosity_error()
# Most programs still have the older keyword for the cache.
warnings.filterwarnings("ignore", ".*past_key_values")


def with_lora(model):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def build(name):
    torch.manual_seed(0)
    return MODELS[name]().eval()


def prompts(model, *lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 8, 20, generator=generator)}
    mask = torch.tensor([[0] * (max(lengths) - length) + [1] * length for length in lengths])
    if model.config.is_encoder_decoder:
        mask = mask.flip(1)
    if hasattr(model.config, "vision_config"):
        return with_images(torch.randint(3, 90, mask.shape, generator=generator) * mask, mask, generator)
    return {"input_ids": torch.randint(3, 96, mask.shape, generator=generator) * mask, "attention_mask": mask}


def with_images(ids, mask, generator):
    """Each text is followed by an image of four tokens."""
    image = torch.tensor([[94, 95, 95, 95, 95, 93]]).repeat(len(ids), 1)
    ids = torch.cat([ids, image], 1)
    return {
        "input_ids": ids,
        "attention_mask": torch.cat([mask, torch.ones_like(image)], 1),
        "mm_token_type_ids": (ids == 95).long(),
        "pixel_values": torch.randn(16 * len(ids), 3 * 2 * 14 * 14, generator=generator),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * len(ids)),
    }


def generate(model, inputs, tokens=6, **options):
    return model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, **options)


class Collect:
    def __init__(self):
        self.tokens = []

    def put(self, tokens):
        self.tokens.append(tokens.tolist())

    def end(self):
        self.tokens.append("end")


def short(model):
    yield generate(model, prompts(model, 5), 12)
    if not model.config.is_encoder_decoder:
        return
    yield generate(model, prompts(model, 3, 7))


def with_generate(model):
    yield generate(model, prompts(model, 1))
    yield generate(model, prompts(model, 9, 2, 17, 1))
    yield generate(model, prompts(model, 150), 70)
    yield generate(model, prompts(model, 8, 4), num_beams=3, num_return_sequences=2)
    torch.manual_seed(7)
    yield generate(model, prompts(model, 4), do_sample=True, top_k=20)
    yield torch.rand(1)
    streamer, stop = Collect(), lambda ids, scores, **_: torch.full((len(ids),), ids.shape[1] >= 8)
    generate(model, prompts(model, 4), 9, streamer=streamer, stopping_criteria=hf.StoppingCriteriaList([stop]))
    yield streamer.tokens


def with_a_kept_cache(model):
    cache = hf.DynamicCache()
    text = generate(model, prompts(model, 6), past_key_values=cache)
    text = generate(model, {"input_ids": torch.cat([text, text[:, :4]], 1)}, past_key_values=cache)
    yield text, cache.get_seq_length()
    cache.crop(-9)
    cache.batch_repeat_interleave(2)
    text = torch.cat([text[:, :-9].repeat(2, 1), torch.tensor([[5], [6]])], 1)
    text = generate(model, {"input_ids": text}, past_key_values=cache)
    cache.reorder_cache(torch.tensor([1, 0]))
    yield generate(model, {"input_ids": text.flip(0)}, past_key_values=cache)
    cache.reset()
    yield generate(model, prompts(model, 3), past_key_values=cache)


@torch.inference_mode()
def by_hand(model, length, steps):
    output = model(prompts(model, length)["input_ids"])
    for _ in range(steps):
        token = output.logits[:, -1:].argmax(-1)
        output = model(token, past_key_values=output.past_key_values)
        yield token


if __name__ == "__main__":
    for name in sys.argv[2:]:
        model = build(name)
        results = list(short(model))
        if name == "gpt2":
            results += by_hand(model, 4, 5)
        if sys.argv[1] == "all":
            results += with_generate(model)
            if name in ("gpt2", "llama", "qwen"):
                results += with_a_kept_cache(model)
            if name == "gpt2":
                results += by_hand(model, POSITIONS - 20, 20)
        for result in results:
            print(name, result.tolist() if isinstance(result, torch.Tensor) else result)
