"""What selects a package for a call: its signature, and the state of torch around it.

A call's signature is all of it but the sizes and values of its tensors: the nesting, keywords, flags and numbers.
"""

import copy
import hashlib
import inspect
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

from . import kv_cache
from .inputs import type_name
from .kv_cache import MASK

TRACER = "a tracer on"
_CONSTANT_TYPES = (type(None), bool, int, float, torch.dtype)
_MAX_ITEMS = 256
_MAX_DEPTH = 8

Arguments = tuple[Sequence[Any], dict[str, Any]]


class FallBack(Exception):
    """This call must run eagerly, and nothing was changed. The message completes "a call with"."""


class OtherWeights(FallBack):
    """The package is of a lower precision, and its error was measured with other weights."""


@dataclass
class FlatCall:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    # The text of each plain value, and the type and keys of each container.
    constants: dict[str, str] = field(default_factory=dict)
    # For a tensor that the call has several times: the path under which `tensors` has it, by each other path.
    repeated: dict[str, str] = field(default_factory=dict)
    # An argument that is none of these, so that no package can take the call. It completes "its calls carry".
    opaque: str | None = None
    # The key-value cache. Its tensors are among the others, and whether there is one is no part of the digest.
    cache: Any = None
    cache_variant: str = ""
    cache_layout: tuple[Any, ...] = ()
    # Whether the program also keeps one of the cache's tensors somewhere else.
    cache_is_shared: bool = False

    @property
    def digest(self) -> str:
        """A package stores only this, because arguments may be private."""
        return hashlib.sha256(repr(sorted(self.constants.items())).encode(errors="backslashreplace")).hexdigest()[:16]


class Call(NamedTuple):
    """A call that a package takes, with the package's inputs for it."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    tensors: list[torch.Tensor]
    cache: Any = None
    variant: str = ""
    cache_layout: tuple[Any, ...] = ()
    # For each input and each weight, whether it needs a gradient. Empty if gradients are off.
    gradients: tuple[bool, ...] = ()
    # The program's own tensors by their paths. `tensors` may have copies of them.
    given: Mapping[str, torch.Tensor] = {}
    cache_is_shared: bool = True
    sizes: Mapping[str, int] = {}
    # The module's guards, if they are still to be checked. It raises `FallBack`.
    check_later: Callable[[], None] | None = None
    # The description of the output that eager has given for such a call. None while the call is compared with eager.
    structure: str | None = None

    @property
    def validation_key(self) -> tuple[Any, ...]:
        """In each process, the first call with each key is compared with eager."""
        return self.variant, self.cache_layout, self.gradients


def variant_of(call: FlatCall, input_names: Collection[str | None]) -> str:
    """Says which of a package's optional inputs, the cache and the mask, the call has."""
    lacks_mask = MASK in input_names and MASK not in call.tensors
    return f"{call.cache_variant}; no mask" if lacks_mask else call.cache_variant


class Parameters:
    """Names a function's arguments, so that it does not matter whether one was given by position or by keyword."""

    def __init__(self, function: Callable[..., Any], *, has_self: bool = False, ignored: Sequence[str] = ()) -> None:
        parameters = list(inspect.signature(function).parameters.values())[1 if has_self else 0 :]
        by_position = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._positional = [parameter.name for parameter in parameters if parameter.kind in by_position]
        self._none_by_default = {parameter.name for parameter in parameters if parameter.default is None}
        self._ignored = set(ignored)

    def name_at(self, position: int) -> str:
        return self._positional[position] if position < len(self._positional) else str(position)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> FlatCall:
        named = {self.name_at(position): value for position, value in enumerate(args)}
        if not named.keys().isdisjoint(kwargs):
            return FlatCall(opaque="a repeated argument")
        call = FlatCall()
        for name, value in {**named, **kwargs}.items():
            if name in self._ignored or (value is None and name in self._none_by_default):
                continue
            if call.cache is None and kv_cache.is_cache(value):
                _add_cache(call, name, value)
            else:
                _add(call, name, value, _MAX_DEPTH)
        _merge_repeated_tensors(call)
        return call

    def replace_tensors(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The same call in new containers, with these tensors at their paths."""
        repeated = self.flatten(args, kwargs).repeated if tensors else {}
        tensors = {**tensors, **{path: tensors[first] for path, first in repeated.items() if first in tensors}}
        new_args = [_replace(value, self.name_at(position), tensors) for position, value in enumerate(args)]
        return new_args, {name: _replace(value, name, tensors) for name, value in kwargs.items()}


def _add(call: FlatCall, path: str, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        call.tensors[path] = value
    elif isinstance(value, _CONSTANT_TYPES):
        call.constants[path] = repr(value)
    elif isinstance(value, torch.device):
        call.constants[path] = value.type
    elif isinstance(value, str):
        call.constants[path] = hashlib.sha256(value.encode(errors="backslashreplace")).hexdigest()[:16]
    elif isinstance(value, MutableMapping | list | tuple) and len(value) <= _MAX_ITEMS and depth:
        items = _items(value)
        call.constants[path] = f"{type(value).__name__}({', '.join(str(key) for key, _ in items)})"
        for key, item in items:
            _add(call, f"{path}.{key}", item, depth - 1)
    elif "Cache" in type(value).__name__:
        call.opaque = f"{kv_cache.NAME} of the kind {type(value).__name__}"
    else:
        call.opaque = f"an object of the type {type(value).__name__}"


def _merge_repeated_tensors(call: FlatCall) -> None:
    """A `forward` may branch on `key is query`, so `f(x, x)` has another signature than `f(x, y)`."""
    if len(set(map(id, call.tensors.values()))) == len(call.tensors):
        return
    first_paths: dict[int, str] = {}
    for path, tensor in sorted(call.tensors.items()):
        first = first_paths.setdefault(id(tensor), path)
        if first != path and not kv_cache.is_cache_tensor(path):
            call.repeated[path] = first
            call.constants[path] = f"same as {first}"
            del call.tensors[path]


def _add_cache(call: FlatCall, name: str, cache: Any) -> None:
    try:
        contents = kv_cache.contents(cache)
    except kv_cache.Unsupported as cause:
        call.opaque = str(cause)
        return
    call.tensors.update(contents.tensors)
    for attribute, value in contents.attributes.items():
        _add(call, f"cache[{attribute}]", value, depth=0)
    state = "filled" if any(path.startswith(kv_cache.SELF) for path in contents.tensors) else "empty"
    call.cache = cache
    call.cache_layout = contents.layout
    call.cache_is_shared = contents.is_shared
    call.cache_variant = f"{name}={type(cache).__name__}, {state}"


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, MutableMapping) else enumerate(container))


def _replace(value: Any, path: str, tensors: Mapping[str, torch.Tensor]) -> Any:
    if path in tensors:
        return tensors[path]
    if kv_cache.is_supported(value):
        return kv_cache.copy_with(value, tensors)
    if not isinstance(value, MutableMapping | list | tuple):
        return value
    items = {key: _replace(item, f"{path}.{key}", tensors) for key, item in _items(value)}
    if isinstance(value, tuple):
        # A named tuple is made from an iterable with `_make`.
        return getattr(type(value), "_make", type(value))(items.values())
    replaced = copy.copy(value)
    for key, item in items.items():
        replaced[key] = item
    return replaced


def autocast_type(device: torch.device) -> str | None:
    return type_name(torch.get_autocast_dtype(device.type)) if torch.is_autocast_enabled(device.type) else None


def autocast(device: torch.device, dtype: str | None, *, keeps_weights: bool = False) -> torch.autocast:
    """An export or a float64 reference must neither use nor fill the cache of converted weights.

    For timing, eager keeps them until the outermost block ends, as if one block held all calls.
    """
    if dtype is None:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, getattr(torch, dtype), cache_enabled=keeps_weights)


def why_context_needs_eager(device: torch.device) -> str | None:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a hook on all modules"
    is_traced = torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active()
    if is_traced or torch._C._len_torch_dispatch_stack() or torch.autograd.forward_ad._current_level >= 0:
        return TRACER
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph being captured"
    return None
