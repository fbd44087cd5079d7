"""The KV caches of transformers as plain tensors, and back again.

A cache is found by its type, so its keyword does not matter, and transformers is never imported here. Only this file
knows what a layer holds. The others ask `token_dimension` and `SUMS`.
"""

import copy
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

NAME = "a key-value cache"
LIBRARY = "transformers.cache_utils"
# How the names of a cache's tensors start. The first part grows with each call, and the second holds an encoder's.
SELF = "cache[self]"
CROSS = "cache[cross]"
# transformers' name for a mask with 1 for each real token.
MASK = "attention_mask"

# The axes of a decoder's call: its new tokens, those in the cache, and those that an encoder has read.
SEQUENCE = "sequence"
PAST = "past"
SOURCE = "source"
# The length of the mask.
CONTEXT = f"{PAST}+{SEQUENCE}"
# The lengths that are no axes of their own, with the axes that add up to each.
SUMS = {CONTEXT: (PAST, SEQUENCE)}


class CacheTensor(NamedTuple):
    dimensions: int
    # The dimension to which each call appends its tokens. None for a state of fixed size, which each call replaces.
    grows_in: int | None


@dataclass(frozen=True)
class LayerKind:
    module: str
    class_name: str
    # By the layer's attributes. A name that two kinds share must grow in the same dimension.
    tensors: Mapping[str, CacheTensor]
    # Its other attributes. They must follow from the tensors, since a package leaves them as its first call did.
    flags: tuple[str, ...] = ()


# [batch, heads, tokens, head size]
_KEYS_OR_VALUES = CacheTensor(dimensions=4, grows_in=2)
DYNAMIC = LayerKind(
    LIBRARY, "DynamicLayer", {"keys": _KEYS_OR_VALUES, "values": _KEYS_OR_VALUES}, ("is_initialized", "device", "dtype")
)
LAYER_KINDS = {(kind.module, kind.class_name): kind for kind in (DYNAMIC,)}

# The attributes that `contents` accounts for, and a mark that only `generate` reads.
_KNOWN_ATTRIBUTES = frozenset(
    {"layers", "layer_class_to_replicate", "self_attention_cache", "cross_attention_cache", "is_updated"}
    | {"_is_user_defined"}
)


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


def token_dimension(name: str | None) -> int | None:
    """Where a cache's tensor has its tokens. None for a state of fixed size, and for any other input."""
    attribute = str(name).rpartition(".")[2]
    for kind in LAYER_KINDS.values() if is_cache_tensor(name) else ():
        if attribute in kind.tensors:
            return kind.tensors[attribute].grows_in
    return None


def with_sums(sizes: Mapping[str, Any]) -> dict[str, Any]:
    """These sizes of axes, and the lengths that follow from them."""
    sums = {length: sum(sizes[axis] for axis in axes) for length, axes in SUMS.items() if sizes.keys() >= set(axes)}
    return {**sizes, **sums}


def classes() -> list[tuple[str, str]]:
    """The module and the name of each imported class whose code updates a cache."""
    known = [(LIBRARY, "DynamicCache"), (LIBRARY, "EncoderDecoderCache"), *LAYER_KINDS]
    return [(module, name) for module, name in known if module in sys.modules]


def contents(cache: Any) -> Contents:
    """Raises `Unsupported` unless all of its layers are of known kinds, and hold the same tokens."""
    tensors: dict[str, torch.Tensor] = {}
    attributes = {}
    layout = []
    for name, part in _parts(cache).items():
        if type(part) is not sys.modules[LIBRARY].DynamicCache or not hasattr(part, "layers"):
            raise Unsupported(f"{NAME} of the kind {type(part).__name__}")
        if part.offloading:
            raise Unsupported(f"{NAME} that is offloaded")
        kinds = [_kind_of(type(layer)) for layer in part.layers]
        filled_layers = _add_tensors(tensors, name, part.layers, kinds)
        if name == CROSS and sum(cache.is_updated.values()) != filled_layers:
            raise Unsupported(f"{NAME} that is filled only in part")
        if part.layer_class_to_replicate:
            kinds.append(_kind_of(part.layer_class_to_replicate))
        if any(kind is not DYNAMIC for kind in kinds):
            # Two kinds may hold the same tensors, and update them in other ways.
            attributes[f"{name} layers"] = " ".join(kind.class_name for kind in kinds)
        layout.append((len(part.layers), any(getattr(layer, "is_initialized", False) for layer in part.layers)))
        attributes.update(_other_attributes(part))
    attributes.update(_other_attributes(cache))
    return Contents(tensors, attributes, tuple(layout))


def is_supported(value: Any) -> bool:
    try:
        return is_cache(value) and bool(contents(value).layout)
    except Unsupported:
        return False


def _kind_of(layer_class: type) -> LayerKind:
    kind = LAYER_KINDS.get((layer_class.__module__, layer_class.__name__))
    if kind is None:
        raise Unsupported(f"{NAME} with layers of the kind {layer_class.__name__}")
    return kind


def _tensors_of(layer: Any, kind: LayerKind) -> dict[str, torch.Tensor]:
    """By their attributes. An empty layer has none."""
    state = vars(layer)
    return {name: state[name] for name in kind.tensors if state.get(name) is not None and state[name].numel() != 0}


def _add_tensors(tensors: dict[str, torch.Tensor], part_name: str, layers: list[Any], kinds: list[LayerKind]) -> int:
    """Returns how many layers are filled, which is all or none."""
    lengths = []
    is_filled: set[bool] = set()
    for index, (layer, kind) in enumerate(zip(layers, kinds, strict=True)):
        if vars(layer).keys() - kind.tensors.keys() - set(kind.flags):
            raise Unsupported(f"{NAME} whose layers have attributes of the program's own")
        held = _tensors_of(layer, kind)
        is_filled.update(name in held for name in kind.tensors)
        for name, tensor in held.items():
            dimensions, grows_in = kind.tensors[name]
            if tensor.dim() != dimensions:
                raise Unsupported(f"{NAME} whose {name} do not have {dimensions} dimensions")
            if grows_in is not None:
                lengths.append(tensor.shape[grows_in])
            tensors[f"{part_name}.{index}.{name}"] = tensor
    # While a module is exported, the lengths are symbols, which a set cannot hold.
    if len(is_filled) > 1 or any(length != lengths[0] for length in lengths[1:]):
        raise Unsupported(f"{NAME} that is filled only in part")
    return len(layers) if True in is_filled else 0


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
            for attribute in _kind_of(type(layer)).tensors:
                path = f"{name}.{index}.{attribute}"
                if path in tensors and getattr(layer, attribute, None) is not None:
                    setattr(layer, attribute, tensors[path])
    return duplicate


def store(cache: Any, example: Any, tensors: Iterator[torch.Tensor]) -> None:
    """Changes `cache` as an eager call would. `example` is what such a call has left, with other tensors."""
    for part, example_part in zip(_parts(cache).values(), _parts(example).values(), strict=True):
        part.layers += map(copy.copy, example_part.layers[len(part.layers) :])
        for layer, example_layer in zip(part.layers, example_part.layers, strict=True):
            if filled := _tensors_of(example_layer, _kind_of(type(example_layer))):
                vars(layer).update(vars(example_layer))
                for attribute in filled:
                    setattr(layer, attribute, next(tensors))
    if CROSS in _parts(cache):
        cache.is_updated.update(example.is_updated)
