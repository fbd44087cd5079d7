"""What a trial call does besides computing. Changes in memory are undone, and all else is stopped before it happens."""

import random
import sys
import types
from collections import deque
from collections.abc import Callable
from functools import partial
from operator import delitem, eq, is_, setitem
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ...forwards import OperatorMode
from ..reads import members
from ..watch import ABSENT

# Modules whose functions and classes in C only compute, and the exceptions among them.
_PURE_MODULES = (
    *("builtins", "math", "cmath", "_operator", "functools", "_functools", "itertools", "collections", "_collections"),
    *("_abc", "_bisect", "_heapq", "re", "_sre", "_struct", "_json", "_codecs", "_string", "unicodedata", "sys"),
    *("operator", "types", "typing", "_typing", "weakref", "_weakref", "_thread", "_contextvars", "decimal"),
    *("torch", "torchvision", "numpy", "optree"),
)
_IMPURE_NAMES = (
    *("print", "input", "open", "exec", "eval", "breakpoint", "globals"),
    *("start_new_thread", "start_joinable_thread", "tofile", "fromfile", "dump"),
)
_PURE_ELSEWHERE = frozenset({"fspath", "getpid"})
_METHODS_IN_C = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.BuiltinFunctionType)
_GENERATOR = "a generator of random numbers"


class SideEffect(BaseException):
    """Ends a trial call. A module's own `except Exception` does not catch it."""


def why_impure(function: Any) -> str | None:
    """For a function, method or class that is written in C."""
    owner = getattr(function, "__self__", None)
    kind = getattr(function, "__objclass__", None) or (owner if isinstance(owner, type) else type(owner))
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, type) or owner is None or isinstance(owner, types.ModuleType):
        origin = getattr(function, "__objclass__", function)
    else:
        origin = next((base for base in kind.__mro__ if type(vars(base).get(name)) in _METHODS_IN_C), kind)
        # A function that pybind11 or PyO3 has made.
        if kind.__name__.startswith(("PyCapsule", "pybind11")):
            origin = function
    module = getattr(origin, "__module__", None) or type(function).__module__
    is_pure = module.partition(".")[0] in _PURE_MODULES and ".random" not in module and name not in _IMPURE_NAMES
    if is_pure or name in _PURE_ELSEWHERE:
        return None
    if "random" in module:
        return "it draws random numbers"
    label = name if module in ("builtins", "io", "_io") else f"{module.lstrip('_')}.{name}"
    return f"it calls {label}, which a package would leave out"


class Undo:
    """Copies of what the call may change, each made just before it can."""

    def __init__(self, device: torch.device) -> None:
        # Each puts one thing back, and returns its name if it had changed.
        self._restorers: dict[Any, Callable[[], str | None]] = {}
        self._save_generator(torch.get_rng_state, torch.set_rng_state, torch.equal)
        self._save_generator(random.getstate, random.setstate, eq)
        if device.type != "cpu":
            api = torch.get_device_module(device)
            set_state = partial(api.set_rng_state, device=device)
            self._save_generator(partial(api.get_rng_state, device), set_state, torch.equal)
        if numpy := sys.modules.get("numpy.random"):
            # The third part of its state is the position.
            self._save_generator(numpy.get_state, numpy.set_state, lambda now, before: now[2] == before[2])

    def _save(self, key: Any, name: Callable[[], str], get: Any, put: Any, is_same: Any) -> None:
        if key in self._restorers:
            return
        before = get()

        def restore() -> str | None:
            if is_same(get(), before):
                return None
            put(before)
            return name()

        self._restorers[key] = restore

    def _save_generator(self, get: Any, put: Any, is_same: Any) -> None:
        self._save(get, lambda: _GENERATOR, get, put, is_same)

    def save_container(self, container: Any, name: Callable[[], str]) -> None:
        if isinstance(container, dict | list | set | deque):
            self._save(id(container), name, partial(members, container), partial(_refill, container), _same_members)

    def save_array(self, array: Any, name: Callable[[], str]) -> None:
        if array.flags.writeable:
            put = partial(setitem, array, ...)
            self._save(id(array), name, array.copy, put, lambda now, before: now.tobytes() == before.tobytes())

    def save_entry(self, dictionary: dict[str, Any], key: str, name: str) -> None:
        self._save_value(dictionary, key, name, lambda: dictionary.get(key, ABSENT), setitem, delitem)

    def save_attribute(self, owner: Any, key: str, name: str) -> None:
        if isinstance(owner, nn.Module):
            holders: list[Any] = [vars(owner), owner._parameters, owner._buffers, owner._modules]
            for holder in holders:
                self.save_entry(holder, key, name)
            return

        def current() -> Any:
            if isinstance(getattr(type(owner), key, None), types.MemberDescriptorType | types.GetSetDescriptorType):
                return getattr(owner, key, ABSENT)
            return getattr(owner, "__dict__", {}).get(key, ABSENT)

        self._save_value(owner, key, name, current, setattr, delattr)

    def _save_value(self, owner: Any, key: str, name: str, get: Any, assign: Any, delete: Any) -> None:
        def put(before: Any) -> None:
            if before is ABSENT:
                delete(owner, key)
            else:
                assign(owner, key, before)

        self._save((id(owner), key), lambda: name, get, put, is_)

    def run(self) -> tuple[list[str], bool]:
        """Returns the names of what had changed, and whether random numbers were drawn."""
        changed = {name for restore in reversed(self._restorers.values()) if (name := restore())}
        return sorted(changed - {_GENERATOR}), _GENERATOR in changed


def _same_members(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and all(map(is_, now, before))


def _refill(container: Any, before: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(before) // 2
        for key, value in zip(before[:half], before[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)


class TensorEffects(OperatorMode):
    """Sees each operator. It copies a tensor just before a write, since copying all would double the memory."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._by_storage: dict[int, list[torch.Tensor]] = {}
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.used_ids: set[int] = set()
        # The ids of the tensors that the call has filled before it used them. Their earlier values do not matter.
        self.overwritten: set[int] = set()
        self.on_value_read: Callable[[], None] = lambda: None
        # Tensors of the module whose values went into Python code.
        self.read_by_python: list[torch.Tensor] = []

    def add(self, tensor: torch.Tensor) -> None:
        self._by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)

    def known_behind(self, view: Any) -> list[torch.Tensor]:
        if not isinstance(view, torch.Tensor) or view.layout != torch.strided or view.is_nested:
            return []
        return self._by_storage.get(view.untyped_storage()._cdata, [])

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            # A quantised weight's class runs the operator on its inner tensors, and those calls come here again.
            return NotImplemented
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        if "c10d" in operator.namespace:
            raise SideEffect("it communicates with other processes")
        if torch.Tag.nondeterministic_seeded in operator.tags and kwargs.get("generator") is not None:
            raise SideEffect("it draws random numbers")
        if name in ("_local_scalar_dense", "item", "is_nonzero"):
            self.on_value_read()
            self.read_by_python += self.known_behind(args[0])
        self._note_uses(name, args, kwargs)
        # Batch norm writes its statistics without declaring that.
        updates_statistics = "batch_norm" in name and any(value is True for value in args[5:6])
        for position, argument in enumerate(operator._schema.arguments):
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written or (updates_statistics and argument.name.startswith("running_")):
                given = args[position] if position < len(args) else kwargs.get(argument.name)
                for target in given if isinstance(given, list | tuple) else [given]:
                    for tensor in self.known_behind(target):
                        if id(tensor) not in self._saved:
                            self._saved[id(tensor)] = (tensor, tensor.detach().clone())
        return operator(*args, **kwargs)

    def _note_uses(self, name: str, args: Any, kwargs: Any) -> None:
        is_copy = name == "copy_"
        sources = args[1:] if is_copy else args
        for value in pytree.tree_leaves((sources, kwargs)):
            self.used_ids.update(map(id, self.known_behind(value)))
        for tensor in self.known_behind(args[0]) if is_copy else ():
            if tensor is args[0] and id(tensor) not in self.used_ids:
                self.overwritten.add(id(tensor))

    def undo(self) -> list[torch.Tensor]:
        """Returns the tensors that were written."""
        for tensor, before in self._saved.values():
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(before)
        return [tensor for tensor, _ in self._saved.values()]
