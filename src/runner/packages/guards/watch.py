"""Remembers which objects lie in many places, and tells quickly whether any was replaced.

A model has a thousand such places or more, and they are checked before each call. So they are kept in parallel lists,
which `map` compares without running Python code.
"""

import ctypes
import gc
import sys
import weakref
from collections.abc import Callable
from itertools import repeat
from operator import attrgetter, is_
from types import MappingProxyType
from typing import Any

import torch

ABSENT: Any = type("Absent", (), {})()
IMMUTABLE_TYPE = 1 << 8
_NUMBERS_AND_TEXT = (bool, int, float, str, bytes, tuple)


def _older_address_of(tensor: torch.Tensor) -> int:
    return int(torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size())  # type: ignore[attr-defined]


# `data_ptr` would count as a write: see `packages/guards/weight_writes.py`.
address_of: Callable[[torch.Tensor], int] = getattr(torch.Tensor, "const_data_ptr", _older_address_of)


class Values:
    """A copy of a tensor's or an array's bytes. The caller checks first that a tensor is still at its address."""

    def __init__(self, array: Any) -> None:
        self._array = array
        now = self._now()
        self._copy = now.clone() if isinstance(now, torch.Tensor) else bytearray(now)

    def _now(self) -> Any:
        array = self._array
        if not isinstance(array, torch.Tensor):
            return array.data.cast("B") if array.flags.c_contiguous and array.size else array.tobytes()
        if not array.is_cpu or not array.numel():
            return array.detach().flatten().contiguous().view(torch.uint8)
        if not hasattr(self, "_memory"):
            self._memory = memory_of(array)
        return self._memory

    def is_current(self) -> bool:
        if isinstance(self._copy, torch.Tensor):
            return torch.equal(self._copy, self._now())
        # A bytearray on the left makes this a memcmp.
        return bool(self._copy == self._now())


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The stretch of memory that holds a CPU tensor. `Tensor.numpy()` would count as a write, and forbid resizing."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return memoryview((ctypes.c_char * (length * tensor.element_size())).from_address(address_of(tensor))).cast("B")


class _Entries:
    def __init__(self, get: Callable[..., Any]) -> None:
        self._get = get
        self._known: set[tuple[int, Any]] = set()
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []

    def add(self, identity: int, holder: Any, key: Any, value: Any) -> None:
        if (identity, key) not in self._known:
            self._known.add((identity, key))
            self._holders.append(holder)
            # A manifest has a copy of a name for each read. The interned one is found without comparing characters.
            self._keys.append(sys.intern(key) if type(key) is str else key)
            self._values.append(value)

    def are_current(self) -> bool:
        if all(map(is_, map(self._get, self._holders, self._keys, repeat(ABSENT)), self._values)):
            return True
        # A program may assign an equal number before each call.
        now = list(map(self._get, self._holders, self._keys, repeat(ABSENT)))
        if not all(map(_is_same, now, self._values)):
            return False
        self._values = now
        return True


def _is_same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is not type(before) or type(now) not in _NUMBERS_AND_TEXT:
        return False
    if type(now) is tuple:
        return len(now) == len(before) and all(map(_is_same, now, before))
    return repr(now) == repr(before)


class Watch:
    """It holds only a weak reference to `module`, so that `exec` does not keep a module alive."""

    def __init__(self, module: object) -> None:
        self._module = weakref.ref(module)
        self._module_class = type(module)
        self._entries = _Entries(dict.get)
        self._attributes = _Entries(getattr)
        self._instances: dict[int, Any] = {}
        self._classes: list[type] = []
        self._probes: dict[Any, tuple[Callable[..., Any], Any, tuple[Any, ...], Any]] = {}
        self._empty: list[Any] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._tensors: dict[int, torch.Tensor] = {}
        self._layouts: list[list[Any]] = [[], [], [], []]
        self._values: list[Values] = []

    def entry(self, dictionary: dict[Any, Any], key: Any) -> Any:
        value = dict.get(dictionary, key, ABSENT)
        if value is self._module():
            return self.probe(dictionary, dict.get, key)
        self._entries.add(id(dictionary), dictionary, key, value)
        return value

    def class_entry(self, kind: type, name: str) -> Any:
        value = vars(kind).get(name, ABSENT)
        if not kind.__flags__ & IMMUTABLE_TYPE:
            # The dictionary behind the class's read-only view, which is three times as quick to look into.
            (entries,) = gc.get_referents(vars(kind))
            self._entries.add(id(entries), entries, name, value)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        """For slots, and for attributes that C code provides."""
        value = getattr(owner, name, ABSENT)
        if owner is self._module() or value is self._module():
            return self.probe(owner, getattr, name, ABSENT)
        # A class gives a new view of its dictionary each time.
        if type(value) is not MappingProxyType:
            self._attributes.add(id(owner), owner, name, value)
        return value

    def probe(self, owner: Any, look: Callable[..., Any], *arguments: Any) -> Any:
        """For the few values that lie in no dictionary."""
        value = look(owner, *arguments)
        self._probes[look, id(owner), arguments] = (look, self._held(owner), arguments, self._held(value))
        return value

    def _held(self, value: Any) -> Any:
        return self._module if value is self._module() else value

    def add_class_of(self, instance: Any) -> None:
        can_change = not type(instance).__flags__ & IMMUTABLE_TYPE
        if can_change and instance is not self._module() and id(instance) not in self._instances:
            self._instances[id(instance)] = instance
            self._classes.append(type(instance))

    def add_container(self, container: Any) -> None:
        if not isinstance(container, tuple | frozenset):
            if len(container):
                self._containers.append((container, _flat(container)))
            else:
                self._empty.append(container)

    def add_tensor(self, tensor: torch.Tensor) -> None:
        """Assigning to `.data`, as `.half()` does, keeps the tensor and changes its memory."""
        if id(tensor) not in self._tensors and tensor.layout == torch.strided and not tensor.is_nested:
            self._tensors[id(tensor)] = tensor
            for layout, look in zip(self._layouts, _LAYOUT, strict=True):
                layout.append(look(tensor))

    def has_tensor(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._tensors

    def add_values(self, array: Any) -> None:
        self._values.append(Values(array))

    def is_current(self) -> bool:
        try:
            return self._is_current()
        except (ValueError, RuntimeError):
            # A closure variable was deleted, or another thread is changing a container.
            return False

    def _is_current(self) -> bool:
        module = self._module()
        tensors = self._tensors.values()
        if type(module) is not self._module_class or any(self._empty):
            return False
        if not (self._entries.are_current() and self._attributes.are_current()):
            return False
        if not all(map(is_, map(type, self._instances.values()), self._classes)):
            return False
        for look, layout in zip(_LAYOUT, self._layouts, strict=True):
            if list(map(look, tensors)) != layout:
                return False
        for look, owner, arguments, value in self._probes.values():
            now = look(module if owner is self._module else owner, *arguments)
            if now is not value and not _is_same(now, module if value is self._module else value):
                return False
        for container, before in self._containers:
            items = _flat(container)
            if len(items) != len(before) or not (all(map(is_, items, before)) or all(map(_is_same, items, before))):
                return False
        return all(values.is_current() for values in self._values)


_LAYOUT: tuple[Callable[..., Any], ...] = (address_of, attrgetter("dtype"), torch.Tensor.size, torch.Tensor.stride)


def _flat(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict | MappingProxyType) else list(container)
