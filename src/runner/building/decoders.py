"""What building needs only for a decoder: a module whose calls are prefills and decode steps with a KV cache."""

import itertools
from typing import Any

import torch

from ..packages.cache_storage import CacheStep
from ..packages.call import Arguments, Call, Parameters
from ..packages.kv_cache import CONTEXT, MASK, PAST, SEQUENCE, SOURCE, is_formula, size_of
from .target import Shape, Target

# For each head of an attention. The scores of a few new tokens are smaller than the cache, whatever its length.
_MAX_SCORES = 2048**2
_FEW_TOKENS = 16
_LONG_CONTEXT = 300


def tie_sizes(target: Target, inputs: list[torch.Tensor]) -> None:
    """Otherwise each tensor of a cache has sizes of its own, and the trace is slow to find out that they are equal."""
    if PAST not in target.ranges:
        return
    sizes: dict[str, Any] = {}
    for spec, tensor in zip(target.inputs.of_code, inputs, strict=True):
        for axis, size in zip(spec.shape, tensor.shape, strict=True):
            if isinstance(axis, str):
                torch._check(size == sizes.setdefault(axis, size))
    if sizes.keys() >= {CONTEXT, PAST, SEQUENCE}:
        torch._check(sizes[CONTEXT] == sizes[PAST] + sizes[SEQUENCE])


def example_for_code(target: Target) -> list[torch.Tensor]:
    """The inputs that the module is traced with."""
    shape = target.traced_shape()
    tensors = target.example(shape)
    if not target.inputs.appends_in_place:
        return tensors
    step = CacheStep(target.inputs, Call((), {}, tensors, sizes=target.named(shape)))
    # A trace would fix a size of 1.
    return [tensor.clone() for tensor in step.for_code(tensors, kept=min(step.tokens, 2))]


def limit_on_scores(target: Target) -> list[str]:
    """An engine holds all of an attention's scores at once, and eager does not. So a long prefill runs eagerly."""
    names = {axis: f"a{position}" for position, axis in enumerate(target.ranges)}
    attended = [axis for axis in (PAST, SEQUENCE, SOURCE) if axis in names]
    if SEQUENCE not in attended or attended == [SEQUENCE]:
        return []
    largest = max(target.work(shape) * sum(map(target.named(shape).__getitem__, attended)) for shape in target.shapes)
    scores = f"{names.get('batch', 1)} * {names[SEQUENCE]} * ({' + '.join(map(names.__getitem__, attended))})"
    return [f"{names[SEQUENCE]} <= {_FEW_TOKENS} or {scores} <= {max(_MAX_SCORES, largest)}"]


def windows_of(target: Target) -> list[int]:
    """How many tokens its sliding layers keep."""
    lengths = {str(size) for spec in target.inputs.tensors for size in spec.shape if is_formula(size)} - {CONTEXT}
    return sorted(size_of(length, {PAST: target.ranges[PAST][1]}) for length in lengths)


def shapes_to_validate(target: Target) -> list[Shape]:
    """That of the variants, and a long context, since a model may treat distant tokens in a way of their own."""
    if PAST not in target.ranges:
        return []
    shapes = [{**target.named(target.traced_shape()), PAST: 0}]
    shapes.append({**target.named(min(target.shapes, key=target.work)), PAST: _LONG_CONTEXT})
    # A sliding layer is traced as if it dropped no token, so both sides of the end of each window are compared.
    for window in windows_of(target):
        for batch, past, tokens in itertools.product((1, 2), (window - 1, window, window + 5), (1, 3)):
            sizes = {**shapes[0], "batch": batch, PAST: past, SEQUENCE: tokens}
            shapes.append({axis: sizes[axis] for axis in target.ranges})
    return [tuple(sizes.values()) for sizes in shapes]


def with_padding_tokens(target: Target, arguments: Arguments) -> Arguments:
    """A module that gets no mask may make one from its token ids. The package would use a mask of ones."""
    parameters = Parameters(type(target.module).forward, has_self=True)
    tensors = parameters.flatten(*arguments).tensors
    padding = getattr(getattr(target.module, "config", None), "pad_token_id", None)
    padded = {path: tensor.clone() for path, tensor in tensors.items() if path.endswith("input_ids")}
    for ids in padded.values():
        ids[..., -1] = padding if type(padding) is int and padding > 0 else 0
    return parameters.replace_tensors(*arguments, padded)


def with_other_variants(calls: list[Arguments], parameters: Parameters) -> list[Arguments]:
    """One call of each variant. `generate` leaves out a mask that hides nothing, so later runs may have none."""
    unmasked = [(args, {name: value for name, value in kwargs.items() if name != MASK}) for args, kwargs in calls]
    variants: dict[tuple[str, bool], Arguments] = {}
    for call in (*calls, *unmasked):
        flat = parameters.flatten(*call)
        variants.setdefault((flat.cache_variant, MASK in flat.tensors), call)
    return [variants[key] for key in sorted(variants)]
