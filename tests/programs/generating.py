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
BART = {
    **SIZES,
    **{"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 1, "init_std": 0.3},
}
POSITIONS = 400
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(**SIZES, n_embd=32, n_layer=2, n_head=2, n_positions=POSITIONS, initializer_range=0.3)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)),
    "qwen": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**LLAMA, head_dim=8, attn_implementation="eager")),
    "sliding": lambda: hf.MistralForCausalLM(hf.MistralConfig(**LLAMA, sliding_window=6)),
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
    return {"input_ids": torch.randint(3, 96, mask.shape, generator=generator) * mask, "attention_mask": mask}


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
