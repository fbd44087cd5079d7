"""Scripts for `tune_training.py`. Each prints its steady step time.

python benchmarks/training_script.py minilm|lora|dropout_cnn|slow_storage|tuned [by_hand]
"""

import sys
import time

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

WARM_UP_STEPS = 20
BY_HAND = "by_hand" in sys.argv


def minilm():
    import transformers
    from ordinary_program import WORDS

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).train()
    generator = numpy.random.default_rng(0)
    texts = [" ".join(generator.choice(WORDS, 40)) for _ in range(8 * 70)]

    def collate(batch):
        inputs = tokenizer(batch, truncation=True, max_length=32, return_tensors="pt")
        return {**inputs, "labels": inputs["input_ids"][:, 1] % 2}

    loader = DataLoader(texts, batch_size=8, shuffle=True, collate_fn=collate)
    return loader, lambda batch: model(**batch).loss, torch.optim.AdamW(model.parameters(), lr=2e-5)


def lora():
    """As tutorials write it: eager attention, a fixed length and gradient checkpointing."""
    import peft
    import transformers
    from ordinary_program import WORDS

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="sdpa" if BY_HAND else "eager")
    if not BY_HAND:
        model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM")).train()
    generator = numpy.random.default_rng(0)
    texts = [" ".join(generator.choice(WORDS, generator.integers(12, 28))) for _ in range(2 * 45)]

    def collate(batch):
        padding = "longest" if BY_HAND else "max_length"
        inputs = tokenizer(batch, padding=padding, truncation=True, max_length=64, return_tensors="pt")
        return {**inputs, "labels": inputs["input_ids"].where(inputs["attention_mask"] == 1, -100)}

    loader = DataLoader(texts, batch_size=2, collate_fn=collate)
    return loader, lambda batch: model(**batch).loss, torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)


def dropout_cnn():
    layers = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 12 * 12, 128), nn.ReLU(), nn.Linear(128, 10))
    if BY_HAND:
        model.to(memory_format=torch.channels_last)
    batches = [(torch.randn(64, 1, 28, 28), torch.randint(10, (64,)))] * 200
    return (
        batches,
        lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        torch.optim.SGD(model.parameters()),
    )


class Images(Dataset):
    def __len__(self):
        return 32 * 100

    def __getitem__(self, index):
        time.sleep(0.004)
        return numpy.random.default_rng(index).random((3, 32, 32), dtype="float32"), index % 10


def slow_storage():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    loader = DataLoader(Images(), batch_size=32, shuffle=True)
    return (
        loader,
        lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        torch.optim.AdamW(model.parameters()),
    )


def tuned():
    model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024))
    batches = [torch.randn(512, 1024)] * 120
    return batches, lambda rows: (model(rows) - rows).square().mean(), torch.optim.AdamW(model.parameters(), fused=True)


if __name__ == "__main__":
    batches, loss_of, optimizer = globals()[sys.argv[1]]()
    ends = []
    for batch in batches:
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    print((ends[-1] - ends[WARM_UP_STEPS]) / (len(ends) - 1 - WARM_UP_STEPS))
