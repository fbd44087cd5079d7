"""What selects a package for a call: its signature, and the state of torch around it.

A call's signature is all of it but the sizes and values of its tensors: the nesting, keywords, flags and numbers.
"""

import copy
import hashlib
import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

TRACER = "a tracer on"
GRADIENTS = "gradients on (use torch.inference_mode())"
_CONSTANT_TYPES = (type(None), bool, int, float, torch.dtype)
_MAX_ITEMS = 256
_MAX_DEPTH = 8


@dataclass
class FlatCall:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    # The text of each plain value, and the type and keys of each container.
    constants: dict[str, str] = field(default_factory=dict)
    # The type of an argument that is none of these, such as a key-value cache. No package can take it.
    opaque: str | None = None

    @property
    def digest(self) -> str:
        return digest_of_constants(self.constants)


def digest_of_constants(constants: Mapping[str, str]) -> str:
    """A package stores only this, because arguments may be private."""
    return hashlib.sha256(repr(sorted(constants.items())).encode(errors="backslashreplace")).hexdigest()[:16]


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
            return FlatCall(opaque="repeated argument")
        call = FlatCall()
        for name, value in {**named, **kwargs}.items():
            if name not in self._ignored and not (value is None and name in self._none_by_default):
                _add(call, name, value, _MAX_DEPTH)
        return call

    def replace_tensors(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The same call in new containers, with these tensors at their paths."""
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
    else:
        call.opaque = type(value).__name__


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, MutableMapping) else enumerate(container))


def _replace(value: Any, path: str, tensors: Mapping[str, torch.Tensor]) -> Any:
    if path in tensors:
        return tensors[path]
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


def why_context_needs_eager(module: nn.Module, tensors: Sequence[torch.Tensor], device: torch.device) -> str | None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *module.parameters())):
        return GRADIENTS
    if torch.is_autocast_enabled(device.type):
        return "autocast on"
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a hook on all modules"
    is_traced = torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active()
    if is_traced or torch._C._len_torch_dispatch_stack() or torch.autograd.forward_ad._current_level >= 0:
        return TRACER
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph being captured"
    return None
