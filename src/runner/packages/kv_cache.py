"""The KV caches of transformers as plain tensors, and back again.

A cache is found by its type, so its keyword does not matter, and transformers is never imported here. Only this file
knows what a layer holds. The others ask `token_dimension` and `length_of`.
"""

import copy
import functools
import re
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
# transformers' names for the new tokens, their positions in the text and in the cache, and the mask of real tokens.
IDS = "input_ids"
POSITIONS = "position_ids"
PLACES = "cache_position"
MASK = "attention_mask"

# The axes of a decoder's call: its new tokens, those in the cache, and those that an encoder has read.
SEQUENCE = "sequence"
PAST = "past"
SOURCE = "source"
# A decode step has up to this many tokens, with the guessed ones.
MAX_TOKENS = 8
# The length of the mask.
CONTEXT = f"{PAST}+{SEQUENCE}"
# A length that is no axis of its own is a formula. A sliding window keeps at most a number of the past tokens.
_FORMULA = re.compile(rf"(?:{PAST}|min\({PAST},(\d+)\))(\+{SEQUENCE})?")
# A sliding layer counts its tokens. A graph needs that count as a size, so it gets a tensor of that length.
COUNTER = f"{SELF}.tokens"
# Ends the name of a sliding layer's tensor, with the number of tokens that it keeps.
_LAST = ".last_"


class CacheTensor(NamedTuple):
    dimensions: int | None = None
    # The dimension to which each call appends its tokens. None for a state of fixed size.
    grows_in: int | None = None
    # Whether a call writes into it, instead of replacing it. The attribute may be a dictionary of such tensors.
    in_place: bool = False


@dataclass(frozen=True)
class LayerKind:
    module: str
    class_name: str
    # By the layer's attributes. A name that two kinds share must grow in the same dimension.
    tensors: Mapping[str, CacheTensor]
    # Attributes that follow from the tensors. A package leaves them as its first call did.
    flags: tuple[str, ...] = ()
    # Attributes that choose what a call does. They are part of its signature.
    settings: tuple[str, ...] = ()

    @functools.cached_property
    def attributes(self) -> set[str]:
        return {*self.tensors, *self.flags, *self.settings}

    def joined(self, other: "LayerKind", class_name: str) -> "LayerKind":
        tensors = {**self.tensors, **other.tensors}
        return LayerKind(self.module, class_name, tensors, self.flags + other.flags, self.settings + other.settings)


# [batch, heads, tokens, head size]
_KEYS_AND_VALUES = dict.fromkeys(("keys", "values"), CacheTensor(dimensions=4, grows_in=2))
DYNAMIC = LayerKind(LIBRARY, "DynamicLayer", _KEYS_AND_VALUES, ("is_initialized", "device", "dtype"))
_SLIDING = LayerKind(
    LIBRARY,
    "DynamicSlidingWindowLayer",
    _KEYS_AND_VALUES,
    flags=(*DYNAMIC.flags, "cumulative_length", "_sliding_window_tensor"),
    settings=("sliding_window", "record_past"),
)
# For convolution, linear-attention and state-space layers.
_LINEAR = LayerKind(
    LIBRARY,
    "LinearAttentionLayer",
    dict.fromkeys(("conv_states", "recurrent_states", "cumulative_length_linear"), CacheTensor(in_place=True)),
    flags=("device", "dtype", "is_conv_states_initialized", "is_recurrent_states_initialized", "max_batch_size"),
    settings=("number_of_states", "has_previous_state", "conv_kernel_size", "record_past"),
)
_KINDS = (
    DYNAMIC,
    _SLIDING,
    _LINEAR,
    _LINEAR.joined(DYNAMIC, "LinearAttentionAndFullAttentionLayer"),
    _LINEAR.joined(_SLIDING, "LinearAttentionAndSlidingWindowAttentionLayer"),
    # For a layer that uses another's keys and values, or has no attention.
    LayerKind(LIBRARY, "DummyLayer", {}, ("is_initialized", "keys", "values")),
)
LAYER_KINDS = {(kind.module, kind.class_name): kind for kind in _KINDS}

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
    # Whether something besides the cache refers to a tensor that grows.
    is_shared: bool


def is_cache(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(LIBRARY), "Cache", ()))


def is_cache_tensor(name: str | None) -> bool:
    return str(name).startswith((SELF, CROSS))


def among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The call's cache, or None."""
    return next(filter(is_cache, (*args, *kwargs.values())), None)


@functools.cache
def _description(name: str | None) -> CacheTensor:
    if name == COUNTER:
        return CacheTensor(dimensions=1, grows_in=0)
    if not is_cache_tensor(name):
        return CacheTensor()
    attribute = str(name).split(".")[2]
    return next(kind.tensors[attribute] for kind in LAYER_KINDS.values() if attribute in kind.tensors)


def token_dimension(name: str | None) -> int | None:
    """Where a cache's tensor has its tokens. None for a state of fixed size, and for any other input."""
    return _description(name).grows_in


def grows(name: str | None) -> bool:
    return token_dimension(name) is not None and str(name).startswith(SELF)


def is_written_in_place(name: str | None) -> bool:
    return _description(name).in_place


def length_of(name: str) -> str:
    _, is_sliding, limit = name.partition(_LAST)
    return f"min({PAST},{limit})" if is_sliding else PAST


def is_formula(length: Any) -> bool:
    return length != PAST and _FORMULA.fullmatch(str(length)) is not None


def size_of(length: str, sizes: Mapping[str, Any]) -> Any:
    formula = None if length in sizes else _FORMULA.fullmatch(length)
    if formula is None:
        return sizes[length]
    limit, with_new_tokens = formula.groups()
    size = min(sizes[PAST], int(limit)) if limit else sizes[PAST]
    return size + sizes[SEQUENCE] if with_new_tokens else size


def classes() -> list[tuple[str, str]]:
    """The module and the name of each imported class whose code updates a cache."""
    known = [(LIBRARY, "DynamicCache"), (LIBRARY, "EncoderDecoderCache"), *LAYER_KINDS]
    return [(module, name) for module, name in known if hasattr(sys.modules.get(module), name)]


def contents(cache: Any) -> Contents:
    """Raises `Unsupported` unless all of its layers are of known kinds, and hold the same tokens."""
    tensors: dict[str, torch.Tensor] = {}
    attributes = {}
    layout = []
    is_shared = False
    for name, part in _parts(cache).items():
        if type(part) is not sys.modules[LIBRARY].DynamicCache or not hasattr(part, "layers"):
            raise Unsupported(f"{NAME} of the kind {type(part).__name__}")
        if part.offloading:
            raise Unsupported(f"{NAME} that is offloaded")
        kinds = [_kind_of(type(layer)) for layer in part.layers]
        is_shared = is_shared or any(map(_is_shared, part.layers, kinds))
        filled_layers = _add_tensors(tensors, name, part.layers, kinds)
        if name == CROSS and sum(cache.is_updated.values()) != filled_layers:
            raise Unsupported(f"{NAME} that is filled only in part")
        if settings := _settings_of(part.layers, kinds):
            attributes[f"{name} settings"] = repr(settings)
        if part.layer_class_to_replicate:
            kinds.append(_kind_of(part.layer_class_to_replicate))
        if any(kind is not DYNAMIC for kind in kinds):
            # Two kinds may hold the same tensors, and update them in other ways.
            attributes[f"{name} layers"] = " ".join(kind.class_name for kind in kinds)
        layout.append((len(part.layers), any(getattr(layer, "is_initialized", False) for layer in part.layers)))
        attributes.update(_other_attributes(part))
    attributes.update(_other_attributes(cache))
    return Contents(tensors, attributes, tuple(layout), is_shared)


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


def _settings_of(layers: list[Any], kinds: list[LayerKind]) -> list[dict[str, Any]]:
    with_settings = [(vars(layer), kind.settings) for layer, kind in zip(layers, kinds, strict=True) if kind.settings]
    settings = [{name: state.get(name) for name in names} for state, names in with_settings]
    if any(of_layer.get("record_past") for of_layer in settings):
        raise Unsupported(f"{NAME} that records its past, as for assisted generation")
    started = [of_layer["has_previous_state"] for of_layer in settings if "has_previous_state" in of_layer]
    # Their code for a prompt is a loop over its chunks, which a graph would have to unroll.
    if started and not any(any(flags.values()) if isinstance(flags, dict) else flags for flags in started):
        raise Unsupported(f"{NAME} with recurrent layers that are still empty. Only its decode steps can be packaged")
    return settings


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


_ONLY_THE_HOLDERS = _references([object()], 0)


def is_held(holder: Any, key: Any) -> bool:
    """Whether anything besides this container refers to the entry."""
    return _references(holder, key) > _ONLY_THE_HOLDERS


def _is_shared(layer: Any, kind: LayerKind) -> bool:
    """Ask before taking the layer's tensors."""
    state = vars(layer)
    growing = [name for name, description in kind.tensors.items() if description.grows_in is not None]
    return any(state.get(name) is not None and is_held(state, name) for name in growing)


class _Slot(NamedTuple):
    """Where a layer keeps a tensor."""

    # Follows the layer's own name.
    name: str
    holder: dict[Any, Any]
    key: Any
    tensor: torch.Tensor
    description: CacheTensor


def _slots(layer: Any) -> list[_Slot]:
    """Those that have a tensor, which may be an empty one."""
    state = vars(layer)
    slots = []
    for name, description in _kind_of(type(layer)).tensors.items():
        value = state.get(name)
        if isinstance(value, dict):
            filled = [key for key in value if value[key] is not None]
            slots += [_Slot(f"{name}.{key}", value, key, value[key], description) for key in filled]
        elif value is not None:
            is_sliding = description.grows_in is not None and "sliding_window" in state
            ending = f"{_LAST}{layer.sliding_window - 1}" if is_sliding else ""
            slots.append(_Slot(name + ending, state, name, value, description))
    return slots


def _add_tensors(tensors: dict[str, torch.Tensor], part_name: str, layers: list[Any], kinds: list[LayerKind]) -> int:
    """Returns how many layers are filled, which is all or none."""
    # While a module is exported, the lengths are symbols, which a set cannot hold.
    lengths = []
    wanted = found = 0
    counted = None
    for index, (layer, kind) in enumerate(zip(layers, kinds, strict=True)):
        if not vars(layer).keys() <= kind.attributes:
            raise Unsupported(f"{NAME} whose layers have attributes of the program's own")
        wanted += sum(not description.in_place for description in kind.tensors.values())
        for name, _, key, tensor, (dimensions, grows_in, in_place) in _slots(layer):
            if tensor.numel() == 0:
                continue
            if dimensions and tensor.dim() != dimensions:
                raise Unsupported(f"{NAME} whose {key} do not have {dimensions} dimensions")
            if _LAST in name:
                lengths.append(layer.cumulative_length)
                counted = tensor
            elif grows_in is not None:
                lengths.append(tensor.shape[grows_in])
            found += not in_place
            tensors[f"{part_name}.{index}.{name}"] = tensor
    is_uneven = any(length != lengths[0] for length in lengths[1:])
    has_only_counts = not found and any(vars(layer).get("cumulative_length") for layer in layers)
    if found not in (0, wanted) or is_uneven or has_only_counts:
        raise Unsupported(f"{NAME} that is filled only in part")
    if counted is not None:
        if part_name != SELF:
            raise Unsupported(f"{NAME} that keeps only a window of the encoder's tokens")
        tensors[COUNTER] = counted.new_zeros(lengths[0], dtype=torch.uint8)
    return len(layers) if found else 0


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
            vars(layer).update(_own_state(layer))
            for slot in _slots(layer):
                tensor = tensors.get(f"{name}.{index}.{slot.name}", slot.tensor)
                slot.holder[slot.key] = tensor.clone() if slot.description.in_place else tensor
                if _LAST in slot.name and COUNTER in tensors:
                    layer.cumulative_length = tensors[COUNTER].numel()
    return duplicate


def _own_state(layer: Any) -> dict[str, Any]:
    return {name: dict(value) if isinstance(value, dict) else value for name, value in vars(layer).items()}


def store(cache: Any, example: Any, tensors: Iterator[torch.Tensor]) -> None:
    """Changes `cache` as an eager call would. `example` is what such a call has left, with other tensors."""
    for part, example_part in zip(_parts(cache).values(), _parts(example).values(), strict=True):
        part.layers += [object.__new__(type(layer)) for layer in example_part.layers[len(part.layers) :]]
        sliding = []
        for layer, example_layer in zip(part.layers, example_part.layers, strict=True):
            before = {slot.name: slot.tensor for slot in _slots(layer) if slot.description.in_place}
            vars(layer).update(_own_state(example_layer))
            for slot in _slots(layer):
                if slot.tensor.numel():
                    tensor = next(tensors)
                    slot.holder[slot.key] = before[slot.name].copy_(tensor) if slot.name in before else tensor
                    if _LAST in slot.name:
                        sliding.append(layer)
        count = len(next(tensors)) if sliding else 0
        for layer in sliding:
            layer.cumulative_length = count
    if CROSS in _parts(cache):
        cache.is_updated.update(example.is_updated)


def without_tensors(cache: Any) -> Any:
    """An example for `store`, which keeps nothing of the program's alive."""
    return copy_with(cache, dict.fromkeys(contents(cache).tensors, torch.zeros(())))


def without_layers(cache: Any) -> Any:
    duplicate = copy_with(cache, {})
    for part in _parts(duplicate).values():
        part.layers = []
    return duplicate


def keep_whole_windows(cache: Any) -> None:
    """For an export: sliding layers drop no token, so that one graph serves all lengths. `CacheStep` drops them."""
    plain = sys.modules[LIBRARY].DynamicLayer

    def update(layer: Any, keys: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        layer.cumulative_length += keys.shape[-2]
        return plain.update(layer, keys, *args, **kwargs)

    def get_mask_sizes(layer: Any, query: Any) -> tuple[Any, Any]:
        dropped = layer.cumulative_length - layer.keys.shape[-2]
        return plain.get_mask_sizes(layer, query)[0] - dropped, dropped

    methods = {"update": update, "get_mask_sizes": get_mask_sizes}
    for layer in _parts(cache)[SELF].layers:
        kind: Any = type(layer)
        if "sliding_window" in vars(layer):
            if any(getattr(kind, name).__globals__["__name__"] != LIBRARY for name in methods):
                raise Unsupported(f"{NAME} whose sliding layers the program has changed")
            layer.__class__ = type(kind.__name__, (kind,), {**methods, "__module__": kind.__module__})
