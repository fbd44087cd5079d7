"""Programs for `generation.py`. Each does its work once, and again for each line of input.

python benchmarks/generating_program.py PROGRAM [ENGINE FOLDER]

With an engine, the model is converted by hand into FOLDER. Later rounds have other prompts and lengths than the first.
"""

import json
import random
import resource
import sys
import time
from pathlib import Path

import direct_engines
import torch
import transformers
from ordinary_program import WORDS
from prompts import OPENINGS, QUESTIONS, TEXTS

ENGINE, FOLDER = (sys.argv[2], Path(sys.argv[3])) if len(sys.argv) > 2 else (None, None)
GPT2, SMOLLM2, WHISPER = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "openai/whisper-base"
NEW_TOKENS = 32


def load(model_class, model_id, dtype=torch.float32):
    model = model_class.from_pretrained(model_id, dtype=dtype).eval()
    WEIGHTS_MIB.append(sum(weight.nbytes for weight in model.parameters()) / 2**20)
    if ENGINE in (*direct_engines.ENGINES, direct_engines.INT8) and hasattr(model, "generate"):
        direct_engines.replace_decoding(model, ENGINE, FOLDER)
    return model


def texts(number, *lengths):
    generator = random.Random(number)
    return [" ".join(generator.choices(WORDS, k=length)) for length in lengths]


def generate(model, inputs, tokens=NEW_TOKENS, **options):
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False, **options}
    if ENGINE == "prompt_lookup":
        options["prompt_lookup_num_tokens"] = 7
    return model.generate(**inputs, **options).tolist()


def converted(model_id):
    import ctranslate2

    if not (FOLDER / "ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(model_id).convert(str(FOLDER / "ctranslate2"))
    kind = ctranslate2.models.Whisper if model_id == WHISPER else ctranslate2.Generator
    return kind(str(FOLDER / "ctranslate2"), compute_type="float32", intra_threads=torch.get_num_threads())


def completing(model_id, parts, dtype=torch.float32):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = converted(model_id) if ENGINE == "ctranslate2" else load(transformers.AutoModelForCausalLM, model_id, dtype)

    def complete(prompts, tokens=NEW_TOKENS, longest=None):
        inputs = tokenizer(prompts, padding=True, truncation=bool(longest), max_length=longest, return_tensors="pt")
        if ENGINE != "ctranslate2":
            return generate(model, inputs, tokens)
        rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        words = [tokenizer.convert_ids_to_tokens(ids[mask == 1]) for ids, mask in rows]
        results = model.generate_batch(words, max_length=tokens, min_length=tokens, include_prompt_in_result=False)
        return [result.sequences_ids[0] for result in results]

    def work(number):
        tokens = NEW_TOKENS if number else 20
        yield "open-ended", lambda: complete([OPENINGS[number]], tokens)
        if "repeating" in parts:
            start = " ".join(TEXTS[number].split()[:6])
            yield "repeating", lambda: complete([f"{TEXTS[number]}\n\nAgain:\n\n{start}"], 56 if number else 20)
        if "batch" in parts:
            yield "batch", lambda: complete(texts(number, 5, 9, 12 + number, 7), tokens)
        if "long" in parts and number:
            yield "1,000 tokens of context", lambda: complete(texts(number, 1000), longest=980 + number)

    return work


def chatting(dtype):
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{SMOLLM2}-Instruct")
    model = load(transformers.AutoModelForCausalLM, f"{SMOLLM2}-Instruct", dtype)

    def ask(question, tokens):
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        return generate(model, inputs, tokens, min_new_tokens=0)

    def work(number):
        tokens = 96 if number else 32
        yield "correcting", lambda: ask(f"Correct the mistakes in this text:\n\n{TEXTS[number]}", tokens)
        yield "summarising", lambda: ask(f"Summarise this text:\n\n{TEXTS[number]}", tokens)
        yield "chat", lambda: ask(QUESTIONS[number], tokens)

    return work


def sample(model, length, tokens, seed, **options):
    """From random tokens, and at a high temperature, so that nothing can be guessed."""
    torch.manual_seed(seed)
    inputs = {"input_ids": torch.randint(3, 30_000, (1, length))}
    return generate(model, inputs, tokens, do_sample=True, temperature=5.0, top_k=50, **options)


def long_context():
    model = load(transformers.AutoModelForCausalLM, SMOLLM2)

    class Clock(transformers.generation.BaseStreamer):
        def put(self, tokens):
            times.append(time.perf_counter())

        def end(self):
            PARTS["its decode steps alone"] = times[-1] - times[1]
            times.clear()

    times = []

    def work(number):
        length, tokens = (4000 + number, 256) if number else (12, 20)
        yield (
            "4,000 tokens of context and 256 new ones",
            lambda: sample(model, length, tokens, number, streamer=Clock()),
        )

    return work


def random_model(family, **sizes):
    """About 200 million parameters."""
    torch.manual_seed(0)
    common = {"vocab_size": 32_000, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 14}
    common |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(family, **{**common, **sizes})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    WEIGHTS_MIB.append(sum(weight.nbytes for weight in model.parameters()) / 2**20)

    def work(number):
        yield "a short prompt", lambda: sample(model, 12 + number, 64 if number else 20, number)
        if number:
            yield "600 tokens of context", lambda: sample(model, 600 + number, 64, number)

    return work


def flan_t5():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    model = load(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small")

    def summarise(text):
        return generate(model, tokenizer(f"summarize: {text}", return_tensors="pt"), num_beams=3)

    def work(number):
        yield "three beams", lambda: [summarise(text) for text in texts(number, 30 + number, 45 + number)]

    return work


def whisper():
    """The sound is synthetic, and the text is held at the length of half a minute's speech."""
    processor, tokens = transformers.WhisperProcessor.from_pretrained(WHISPER), 80
    model = (
        converted(WHISPER) if ENGINE == "ctranslate2" else load(transformers.WhisperForConditionalGeneration, WHISPER)
    )

    def transcribe(pitch):
        sound = torch.sin(torch.arange(160_000) / pitch).numpy()
        features = processor(sound, sampling_rate=16_000, return_tensors="pt")["input_features"]
        if ENGINE != "ctranslate2":
            return generate(model, {"input_features": features}, tokens, language="en")
        import ctranslate2

        start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        # It stops at half of `max_length`.
        options = {"beam_size": 1, "max_length": 2 * tokens, "suppress_tokens": [-1, processor.tokenizer.eos_token_id]}
        (result,) = model.generate(ctranslate2.StorageView.from_array(features.numpy()), [start], **options)
        assert len(result.sequences_ids[0]) == tokens
        return result.sequences_ids

    def work(number):
        yield "30 s of sound", lambda: [transcribe(5 + number + step) for step in range(1 if number else 2)]

    return work


def dinov2():
    model = load(transformers.AutoModel, "facebook/dinov2-small")
    if ENGINE:
        path = FOLDER / "model.onnx"
        if not path.exists():
            direct_engines.export(model, {"pixel_values": torch.zeros(1, 3, 224, 224)}, None, path)
        run = direct_engines.load(ENGINE, path)
        model.forward = lambda pixel_values: run([pixel_values])

    def work(number):
        images = torch.randn(8, 1, 3, 224, 224, generator=torch.Generator().manual_seed(number))
        yield "gradients on", lambda: [model(pixel_values=image)[0][0, 0].argmax().item() for image in images]

    return work


PROGRAMS = {
    "gpt2": lambda: completing(GPT2, ("repeating", "batch", "long")),
    "smollm2": lambda: completing(SMOLLM2, ("batch", "long")),
    "smollm2_int8": lambda: completing(SMOLLM2, ()),
    "chat": lambda: chatting(torch.float32),
    "chat_bfloat16": lambda: chatting(torch.bfloat16),
    "long_context": long_context,
    "llama": lambda: random_model("llama"),
    "gemma3": lambda: random_model("gemma3_text", sliding_window=512),
    "lfm2": lambda: random_model("lfm2", full_attn_idxs=[2, 5, 8, 11], intermediate_size=4096),
    "qwen3_moe": lambda: random_model("qwen3_moe", num_experts=16, num_experts_per_tok=4, moe_intermediate_size=192),
    "flan_t5": flan_t5,
    "whisper": whisper,
    "dinov2": dinov2,
}
WEIGHTS_MIB = []
# Times that a program takes itself.
PARTS = {}


def report(work, number):
    seconds, results = {}, {}
    for name, run in work(number):
        start = time.perf_counter()
        results[name] = run()
        seconds[name] = time.perf_counter() - start
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    figures = {"seconds": seconds | PARTS, "results": results, "peak_mib": peak_mib, "weights_mib": sum(WEIGHTS_MIB)}
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    chosen = PROGRAMS[sys.argv[1]]()
    report(chosen, 0)
    for line in sys.stdin:
        report(chosen, int(line))
