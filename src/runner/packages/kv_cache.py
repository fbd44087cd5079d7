"""The key-value caches of transformers as plain tensors, and back again.

A cache is found by its type, so its keyword does not matter, and transformers is never imported here.
"""

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

LIBRARY = "transformers.cache_utils"
CLASSES = ("DynamicCache", "EncoderDecoderCache", "DynamicLayer")
# How the names of a cache's tensors start. The first part grows with each call, and the second holds an encoder's.
SELF, CROSS = "cache[self]", "cache[cross]"
# Each tensor is [batch, heads, tokens, head size].
TOKENS = 2
NAME = "a key-value cache"
# The attributes that `contents` accounts for, and a mark that only `generate` reads.
_KNOWN_ATTRIBUTES = frozenset(
    {
        "layers",
        "layer_class_to_replicate",
        "self_attention_cache",
        "cross_attention_cache",
        "is_updated",
        "_is_user_defined",
    }
)
_LAYER_STATE = frozenset({"keys", "values", "is_initialized", "device", "dtype"})


class Unsupported(TypeError):
    """The message names the cache, and completes "its calls carry"."""


class Contents(NamedTuple):
    # An empty cache has none.
    tensors: dict[str, torch.Tensor]
    # Its other attributes, which the module may read.
    attributes: dict[str, Any]
    # Empty caches differ in this, and so does what a call makes of them.
    layout: tuple[Any, ...]


def is_cache(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(LIBRARY), "Cache", ()))


def is_cache_tensor(name: str | None) -> bool:
    return str(name).startswith((SELF, CROSS))


def among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The call's cache, or None."""
    return next(filter(is_cache, (*args, *kwargs.values())), None)


def contents(cache: Any) -> Contents:
    """Raises `Unsupported` unless the cache only appends each call's keys and values, in all of its layers."""
    library, found = sys.modules[LIBRARY], Contents({}, {}, ())
    layout = []
    for name, part in _parts(cache).items():
        if type(part) is not library.DynamicCache or not hasattr(part, "layers"):
            raise Unsupported(f"{NAME} of the kind {type(part).__name__}")
        if part.offloading:
            raise Unsupported(f"{NAME} that is offloaded")
        filled = _filled_layers(part, library.DynamicLayer)
        for index, layer in enumerate(filled):
            found.tensors[f"{name}.{index}.keys"], found.tensors[f"{name}.{index}.values"] = layer.keys, layer.values
        if name == CROSS and sum(cache.is_updated.values()) != len(filled):
            raise Unsupported(f"{NAME} that is filled only in part")
        layout.append((len(part.layers), any(layer.is_initialized for layer in part.layers)))
        found.attributes.update(_other_attributes(part))
    found.attributes.update(_other_attributes(cache))
    return found._replace(layout=tuple(layout))


def is_supported(value: Any) -> bool:
    try:
        return is_cache(value) and bool(contents(value).layout)
    except Unsupported:
        return False


def _filled_layers(part: Any, plain_layer: type) -> list[Any]:
    kinds = {*map(type, part.layers), part.layer_class_to_replicate or plain_layer}
    if other := next((kind for kind in kinds if kind is not plain_layer), None):
        raise Unsupported(f"{NAME} with layers of the kind {other.__name__}")
    if not all(vars(layer).keys() <= _LAYER_STATE for layer in part.layers):
        raise Unsupported(f"{NAME} whose layers have attributes of the program's own")
    filled = [layer for layer in part.layers if layer.keys is not None and layer.keys.numel() != 0]
    if not filled:
        return []
    if any(layer.keys.dim() != 4 or layer.values.dim() != 4 for layer in filled):
        raise Unsupported(f"{NAME} whose tensors do not have four dimensions")
    tokens = filled[0].keys.shape[TOKENS]
    if len(filled) != len(part.layers) or any(layer.keys.shape[TOKENS] != tokens for layer in filled):
        raise Unsupported(f"{NAME} that is filled only in part")
    return filled


def _other_attributes(cache: Any) -> dict[str, Any]:
    """Those that are false are left out, so that a new cache has none, like a call without one."""
    return {name: value for name, value in vars(cache).items() if name not in _KNOWN_ATTRIBUTES and value is not False}


def _parts(cache: Any) -> dict[str, Any]:
    if type(cache) is sys.modules[LIBRARY].EncoderDecoderCache:
        return {SELF: cache.self_attention_cache, CROSS: cache.cross_attention_cache}
    return {SELF: cache}


def copy_with(cache: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """A cache that a call may change without changing `cache`. It has `tensors` in place of those of the same names."""
    duplicate = copy.copy(cache)
    if CROSS in _parts(cache):
        duplicate.self_attention_cache, duplicate.cross_attention_cache = map(copy.copy, _parts(cache).values())
        duplicate.is_updated = dict(cache.is_updated)
    for name, part in _parts(duplicate).items():
        part.layers = list(map(copy.copy, part.layers))
        for index, layer in enumerate(part.layers):
            if layer.keys is not None and f"{name}.{index}.keys" in tensors:
                layer.keys, layer.values = tensors[f"{name}.{index}.keys"], tensors[f"{name}.{index}.values"]
    return duplicate


def store(cache: Any, example: Any, tensors: Iterator[torch.Tensor]) -> None:
    """Changes `cache` as an eager call would. `example` is what such a call has left, with other tensors."""
    for part, example_part in zip(_parts(cache).values(), _parts(example).values(), strict=True):
        part.layers += map(copy.copy, example_part.layers[len(part.layers) :])
        for layer, example_layer in zip(part.layers, example_part.layers, strict=True):
            if example_layer.keys is not None and example_layer.keys.numel():
                vars(layer).update(vars(example_layer), keys=next(tensors), values=next(tensors))
    if CROSS in _parts(cache):
        cache.is_updated.update(example.is_updated)
