"""`program.py WORK DEVICE [compile]` runs a model with random weights, and prints its steady time and some values."""

import json
import statistics
import sys
import time

import torch
import transformers as hf

WORK, DEVICE, IS_COMPILED = sys.argv[1], sys.argv[2], sys.argv[3:] == ["compile"]
IS_SMALL = DEVICE == "cpu"
SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
LLAMA_1B = {
    **{"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True},
}
TOKENS, WARM_UP_ROUNDS, ROUNDS = 32, 3, 5


def build(model_class, config):
    with torch.device(DEVICE):
        return model_class(config).to(torch.float32 if IS_SMALL else torch.bfloat16).eval()


def token_ids(length):
    return torch.randint(3, 100, (1, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)


def encoder():
    model = build(hf.BertModel, hf.BertConfig(**SMALL if IS_SMALL else {}))
    model = torch.compile(model, mode="reduce-overhead") if IS_COMPILED else model
    texts = [token_ids(length) for length in (16, 32, 64, 128)] * 5

    def run():
        return [model(input_ids=ids).last_hidden_state[0, -1].float().cpu() for ids in texts]

    return run, run


def generation():
    model = build(hf.LlamaForCausalLM, hf.LlamaConfig(**SMALL if IS_SMALL else LLAMA_1B))
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    if IS_COMPILED:
        options.update(cache_implementation="static", compile_config=hf.CompileConfig(mode="reduce-overhead"))
    prompt = token_ids(20)

    def run(**more):
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options, **more)

    def logits():
        # Random weights give near ties, so the tokens are prescribed.
        only_token = {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids)]}
        steps = run(output_logits=True, return_dict_in_generate=True, **only_token).logits
        return [step[0, :100].float().cpu() for step in steps]

    return run, logits


def convolution():
    layer = torch.nn.Conv2d(3, 4, 3, padding=1).to(DEVICE)
    source = torch.randn(3, 3, 13, 15).to(DEVICE)

    def run():
        return list(layer(source).flatten(1).cpu())

    return run, run


def seconds_of(run):
    start = time.perf_counter()
    run()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


hf.logging.set_verbosity_error()
torch.manual_seed(0)
with torch.no_grad():
    timed, values = {"encoder": encoder, "generation": generation, "convolution": convolution}[WORK]()
    times = [seconds_of(timed) for _ in range(WARM_UP_ROUNDS + ROUNDS)]
    print(
        json.dumps({"seconds": statistics.median(times[WARM_UP_ROUNDS:]), "values": [row.tolist() for row in values()]})
    )
