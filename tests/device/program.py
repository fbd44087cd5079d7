"""`program.py WORK DEVICE [compile]` runs a model with random weights, and prints its times and some values."""

import json
import statistics
import sys
import time
from pathlib import Path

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
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}
DECODER = {**SMALL, "num_key_value_heads": 2} if IS_SMALL else LLAMA_1B
# For the models that no target names. They only have to show that their kind is served.
SHALLOW = {**DECODER, "num_hidden_layers": 2 if IS_SMALL else 4, "head_dim": 16 if IS_SMALL else 64}
TOKENS = 32 if IS_SMALL else 64
# The first round meets each shape for the first time, and the next two capture and validate.
WARM_UP_ROUNDS = 3
ROUNDS = 1 if IS_SMALL else 5
printed = {}


def build(make, *arguments, dtype=torch.bfloat16):
    with torch.device(DEVICE):
        model = make(*arguments).to(torch.float32 if IS_SMALL else dtype).eval()
    printed["model"] = type(model).__name__
    return model


def token_ids(length, batch=1):
    return torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)


def compiled_if_asked(model):
    return torch.compile(model, mode="reduce-overhead") if IS_COMPILED else model


def answering(answer, inputs):
    """Each work gives the calls of one round, and a function for the values to compare."""
    calls = [lambda one=one: answer(one).float().cpu() for one in inputs]
    return calls, lambda: [call() for call in calls]


def encoder():
    model = compiled_if_asked(build(hf.BertModel, hf.BertConfig(**SMALL if IS_SMALL else {})))
    texts = [token_ids(length) for length in (16, 32, 64, 128)] * 5
    return answering(lambda ids: model(input_ids=ids).last_hidden_state[0, -1], texts)


def resnet():
    from torchvision.models.resnet import Bottleneck, ResNet, resnet50

    make = (lambda: ResNet(Bottleneck, [1, 1, 1, 1], width_per_group=4)) if IS_SMALL else resnet50
    model = compiled_if_asked(build(make, dtype=torch.float32))
    side = 32 if IS_SMALL else 224
    return answering(lambda image: model(image)[0, :100], torch.randn(20, 1, 3, side, side).to(DEVICE))


def generating(model, prompt):
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    if IS_COMPILED:
        config = hf.CompileConfig(mode="reduce-overhead")
        # Otherwise a CPU compiles nothing.
        config._compile_all_devices = True
        options.update(cache_implementation="static", compile_config=config)

    def run(**more):
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options, **more)

    def logits():
        # Random weights give near ties, so the tokens are prescribed.
        only_token = {"prefix_allowed_tokens_fn": lambda _, ids: [3 + len(ids) % 97]}
        steps = run(output_logits=True, return_dict_in_generate=True, **only_token).logits
        return [step[-1, :100].float().cpu() for step in steps]

    return [run], logits


def generation():
    return generating(build(hf.LlamaForCausalLM, hf.LlamaConfig(**DECODER)), token_ids(20))


def long_context():
    return generating(build(hf.LlamaForCausalLM, hf.LlamaConfig(**DECODER)), token_ids(200 if IS_SMALL else 4096, 8))


def sliding_window():
    """The answer starts inside the window, and grows beyond it."""
    kinds = ["sliding_attention", "full_attention"] * (SHALLOW["num_hidden_layers"] // 2)
    config = hf.Gemma3TextConfig(**SHALLOW, sliding_window=32, layer_types=kinds)
    return generating(build(hf.Gemma3ForCausalLM, config), token_ids(20))


def experts():
    width = SHALLOW["hidden_size"] // 4
    config = hf.Qwen3MoeConfig(**SHALLOW, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=width)
    return generating(build(hf.Qwen3MoeForCausalLM, config), token_ids(20))


def convolution():
    layer = torch.nn.Conv2d(3, 4, 3, padding=1).to(DEVICE)
    return answering(lambda images: layer(images).flatten(), [torch.randn(3, 3, 13, 15).to(DEVICE)])


def now():
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()


def seconds_of(calls):
    start = now()
    for call in calls:
        call()
    return now() - start


if IS_SMALL and not IS_COMPILED:
    sys.path.append(str(Path(__file__).parents[1] / "stand_ins" / "graphs"))
    import stand_in_graphs  # noqa: F401
hf.logging.set_verbosity_error()
torch.manual_seed(0)
with torch.no_grad():
    calls, values = globals()[WORK]()
    times = {"first_answer_s": seconds_of(calls[:1])}
    times["first_round_s"] = times["first_answer_s"] + seconds_of(calls[1:])
    later = [seconds_of(calls) for _ in range(WARM_UP_ROUNDS - 1 + ROUNDS)]
    times["round_s"] = statistics.median(later[-ROUNDS:])
    print(json.dumps({**printed, "times": times, "values": [row.tolist() for row in values()]}))
