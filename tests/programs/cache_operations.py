"""`cache_operations.py STEPS MODEL ...` does the same random things to a model's cache and to an eager twin's.

Both must give the same logits and the same cache, and so must all tensors that the program has kept.
"""

import copy
import random
import sys

import torch
from generating import build, generate, prompts

from runner.packages import kv_cache


def with_twin(name):
    """No package serves a class of another name. The keywords are those that `generate` gives to a step."""
    model, twin = build(name), build(name)
    twin.__class__ = type("Twin", (type(twin),), {})
    keywords = {}
    hook = twin.register_forward_pre_hook(lambda _, args, kwargs: keywords.update(kwargs), with_kwargs=True)
    generate(twin, prompts(twin, 3), 2)
    hook.remove()
    return model, twin, keywords


class Request:
    def __init__(self, model, keywords):
        self.model = model
        self.keywords = {key: value for key, value in keywords.items() if not isinstance(value, torch.Tensor)}
        self.name = next(key for key, value in keywords.items() if kv_cache.is_cache(value))
        self.cache = type(keywords[self.name])(config=model.config)
        self.mask = torch.ones(1, 0, dtype=torch.int64)
        self.kept, self.copies, self.offset = [], [], 0

    @property
    def layer(self):
        return self.cache.layers[-1]

    def feed(self, tokens, last=None):
        past = self.mask.shape[1]
        positions = torch.arange(past, past + tokens).repeat(len(self.mask), 1)
        # The text repeats itself, so that most guesses are right.
        ids = positions % 5 + 3 if last is None else torch.full_like(positions, last)
        self.mask = torch.nn.functional.pad(self.mask, (0, tokens), value=1)
        given = {"input_ids": ids, "position_ids": positions + self.offset, "attention_mask": self.mask}
        self.kept.append(self.model(**{**self.keywords, **given, self.name: self.cache}).logits)

    def step(self):
        self.feed(1)

    def other_token(self):
        self.feed(1, last=50)

    def several_tokens(self):
        self.feed(3)

    def skip_positions(self):
        self.offset += 2

    def hide_a_token(self):
        self.mask = self.mask.clone()
        self.mask[:, -2] = 0

    def crop(self):
        if all(type(layer).__name__ == "DynamicLayer" for layer in self.cache.layers) and self.mask.shape[1] > 5:
            self.cache.crop(-2)
            self.mask = self.mask[:, :-2]

    def keep_keys(self):
        self.kept.append(self.layer.keys)

    def keep_a_slice(self):
        self.kept.append(self.layer.values[..., -3:, :])

    def keep_all(self):
        self.kept += kv_cache.contents(self.cache).tensors.values()

    def drop_kept(self):
        self.kept = []

    def write_into_kept(self):
        for tensor in self.kept:
            if tensor.is_floating_point():
                tensor.mul_(0.5)

    def write_into_cache(self):
        self.layer.values.mul_(-1)

    def write_through_numpy(self):
        self.layer.values.numpy()[..., -1, :] = 1

    def write_into_weights(self):
        self.model.lm_head.weight.data.neg_()

    def copy_cache(self):
        self.copies.append((copy.deepcopy(self.cache), self.mask))

    def go_back_to_a_copy(self):
        if self.copies:
            self.cache, self.mask = self.copies.pop()

    def two_beams(self):
        self.reorder([0, 0])

    def one_beam(self):
        self.reorder([len(self.mask) - 1])

    def reorder(self, rows):
        self.cache.reorder_cache(torch.tensor(rows))
        self.mask = self.mask[rows]

    def seen(self):
        return [*self.kept, *(tensor.clone() for tensor in kv_cache.contents(self.cache).tensors.values())]


RARE = """other_token several_tokens skip_positions hide_a_token crop keep_keys keep_a_slice keep_all drop_kept
    write_into_kept write_into_cache write_through_numpy copy_cache go_back_to_a_copy two_beams one_beam one_beam"""


def run(name, steps):
    model, twin, keywords = with_twin(name)
    generator = random.Random(name)
    for step in range(steps):
        if step % 150 == 0:
            requests = [Request(one, keywords) for one in (model, twin)]
            for request in requests:
                request.feed(12)
        operation = generator.choice(RARE.split()) if generator.random() < 0.3 else "step"
        # It makes an engine load all weights again, which it does only a few times.
        operation = "write_into_weights" if step % 150 == 9 else operation
        with torch.inference_mode(step % 300 > 200), torch.no_grad():
            for request in requests:
                getattr(request, operation)()
            where = f"{name}, step {step}, {operation}"
            torch.testing.assert_close(*map(Request.seen, requests), rtol=1e-3, atol=1e-3, msg=where)
    print(name, "is the same")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[2:]:
        run(name, int(sys.argv[1]))
