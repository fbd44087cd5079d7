"""Ordinary programs for `unchanged_programs.py`. Each does its work once, and again for each line of input.

python benchmarks/ordinary_program.py PROGRAM [ENGINE ONNX_FILE]

With an engine, its main module is replaced by hand. Later rounds have lengths and batch sizes that the first has not.
"""

import json
import random
import sys
import time
from pathlib import Path

import direct_engines
import numpy as np
import torch
import transformers
from PIL import Image

WORDS = [
    "a",
    "warm",
    "cache",
    "saves",
    "each",
    "later",
    "program",
    "the",
    "time",
    "that",
    "the",
    "first",
    "one",
    "paid",
    "to",
    "find",
    "its",
    "kernels",
]
AUTO = torch.export.Dim.AUTO


def replace_by_hand(module, example, dynamic, wrap):
    if len(sys.argv) < 4:
        return
    engine, path = sys.argv[2:]
    if not Path(path).exists():
        direct_engines.export(module, example, dict.fromkeys(example, dynamic), path)
    run = direct_engines.load(engine, path)

    def forward(*args, **kwargs):
        given = {**dict(zip(example, args, strict=False)), **kwargs}
        return wrap(run([given[name] for name in example])[0])

    module.forward = forward


def sentences():
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    names = ("input_ids", "attention_mask", "token_type_ids")
    example = {name: torch.ones(2, 9, dtype=torch.int64) for name in names}
    output = transformers.modeling_outputs.BaseModelOutput
    replace_by_hand(model[0].auto_model, example, {0: AUTO, 1: AUTO}, output)
    model.encode("first")
    MODULE_TIME.watch(model)

    def work(number):
        generator = random.Random(number)
        longest, batch_size = (33, 40) if number else (30, 32)
        texts = [" ".join(generator.choices(WORDS, k=generator.randint(3, longest))) for _ in range(200)]
        yield "single", lambda: [float(model.encode(text)[0]) for text in texts[:100]]
        yield "batches", lambda: model.encode(texts, batch_size=batch_size)[:, 0].tolist()

    return work


def _texts(number, words):
    generator = random.Random(number)
    return [" ".join(generator.choices(WORDS, k=generator.randint(*words))) for _ in range(40)]


def _on_texts(name, model_class, model_id, wrap, words, count, batch_size=1):
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(model_id),
        model_class.from_pretrained(model_id).eval(),
    )
    example = {key: torch.ones(2, 9, dtype=torch.int64) for key in tokenizer("a")}
    replace_by_hand(model, example, {0: AUTO, 1: AUTO}, wrap)

    @torch.inference_mode()
    def first_values(texts):
        return model(**tokenizer(texts, padding=True, return_tensors="pt"))[0].flatten(1)[:, 0].tolist()

    first_values(["first"] * batch_size)
    MODULE_TIME.watch(model)

    def work(number):
        texts = _texts(number, words)[:count]
        batches = [texts[start : start + batch_size] for start in range(0, count, batch_size)]
        yield name, lambda: [value for batch in batches for value in first_values(batch)]

    return work


def reranker():
    kind, output = transformers.AutoModelForSequenceClassification, lambda logits: (logits,)
    return _on_texts("reranker", kind, "cross-encoder/ms-marco-MiniLM-L6-v2", output, (10, 40), 40)


def long_texts():
    model_id = "sentence-transformers/all-mpnet-base-v2"
    return _on_texts("long_texts", transformers.AutoModel, model_id, lambda states: (states,), (370, 390), 4)


def entities():
    kind, output = transformers.AutoModelForTokenClassification, lambda logits: (logits,)
    return _on_texts("entities", kind, "dslim/bert-base-NER", output, (5, 20), 16, batch_size=2)


def letters():
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    replace_by_hand(model, {"input_values": torch.zeros(1, 16000)}, {1: AUTO}, lambda logits: (logits,))

    @torch.inference_mode()
    def first_value(samples):
        return float(model(input_values=torch.sin(torch.arange(samples) / 9)[None])[0][0, 0, 0])

    first_value(16000)
    MODULE_TIME.watch(model)

    def work(number):
        yield "letters", lambda: [first_value(16000 + 2000 * step + 100 * number) for step in range(4)]

    return work


def products():
    """One large matrix product, which no engine does faster."""
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(1024, 1024).requires_grad_(False), torch.randn(512, 1024)
    MODULE_TIME.watch(layer)

    def work(number):
        yield "products", lambda: [float(layer(rows)[0, 0]) for _ in range(30)]

    return work


def images():
    classify = transformers.pipeline("image-classification", "microsoft/resnet-50", device="cpu")
    outputs = transformers.modeling_outputs.ImageClassifierOutputWithNoAttention
    example = {"pixel_values": torch.zeros(1, 3, 224, 224)}
    replace_by_hand(classify.model, example, None, lambda logits: outputs(logits=logits))
    generator = np.random.default_rng(0)
    pictures = [Image.fromarray(generator.integers(0, 255, (240, 320, 3), dtype=np.uint8)) for _ in range(16)]
    classify(pictures[0])
    MODULE_TIME.watch(classify.model)

    def work(number):
        yield "images", lambda: [classify(picture)[0]["score"] for picture in pictures]
        if number and len(sys.argv) < 4:
            yield None, lambda: [labels[0]["score"] for labels in classify(pictures[:3], batch_size=3)]

    return work


def resnet50():
    """The example that Poros ships, with random weights."""
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet50().eval()
    replace_by_hand(model, {"x": torch.zeros(1, 3, 224, 224)}, None, lambda scores: scores)
    pictures = torch.randn(16, 1, 3, 224, 224)
    with torch.no_grad():
        model(pictures[0])
    MODULE_TIME.watch(model)

    def work(number):
        yield "resnet50", torch.no_grad()(lambda: [model(picture).mean().item() for picture in pictures])

    return work


def speech():
    transcribe = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    encoder, example = transcribe.model.get_encoder(), {"input_features": torch.zeros(1, 80, 3000)}
    replace_by_hand(encoder, example, None, transformers.modeling_outputs.BaseModelOutput)
    # The hooks see the encoder's own time, whichever way it runs.
    encoder.register_forward_pre_hook(lambda *_: PART_TIMES.append(-time.perf_counter()))
    encoder.register_forward_hook(lambda *_: PART_TIMES.append(time.perf_counter()))

    def text(pitch):
        sound = np.sin(np.arange(32000) / pitch).astype("float32")
        return transcribe(sound, generate_kwargs={"max_new_tokens": 8, "num_beams": 1, "language": "en"})["text"]

    text(9)
    MODULE_TIME.watch(encoder, transcribe.model)

    def work(number):
        yield "encoder", lambda: [text(5 + number + step) for step in range(3 if number else 6)]

    return work


PROGRAMS = (sentences, reranker, long_texts, entities, letters, products, images, resnet50, speech)
PART_TIMES = []


class ModuleTime:
    """The time in the calls of a program's outermost modules, measured without any code of accel-runner's."""

    total_s = 0.0

    def watch(self, *modules):
        for module in modules:
            module.register_forward_pre_hook(lambda *_: self._add(-time.perf_counter()))
            module.register_forward_hook(lambda *_: self._add(time.perf_counter()))

    def _add(self, seconds):
        self.total_s += seconds


MODULE_TIME = ModuleTime()


def report(work, number):
    seconds, results, started_s = {}, [], MODULE_TIME.total_s
    for name, run in work(number):
        PART_TIMES.clear()
        start = time.perf_counter()
        results += run()
        if name:
            module_s = MODULE_TIME.total_s - started_s
            seconds[name] = sum(PART_TIMES) or time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "results": results, "module_s": module_s}), flush=True)


if __name__ == "__main__":
    chosen = {program.__name__: program for program in PROGRAMS}[sys.argv[1]]()
    report(chosen, 0)
    for line in sys.stdin:
        report(chosen, int(line))
