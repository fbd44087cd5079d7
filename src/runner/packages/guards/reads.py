"""The Python values that a forward pass reads: how each is reached from the module, and a digest of it.

A `Read` is one step from an earlier read, such as an attribute or a global variable. Following the steps in another
process finds the same values there, and shows which dictionary entries must be watched to notice a change.
A `Guard` does that, and checks before each call that all which the forward pass read is still what it was.
"""

import ast
import enum
import hashlib
import inspect
import numbers
import operator
import re
import sys
import threading
import types
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import weights
from ..forwards import unwrapped
from .watch import ABSENT, Watch

_PLAIN = (
    *(type(None), type(...), numbers.Number, str, bytes, range, slice, enum.Enum, re.Pattern),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
_COMMON_PLAIN_TYPES = frozenset({type(None), bool, int, float, str})
CONTAINERS = (dict, list, tuple, set, frozenset, deque, types.MappingProxyType)
# These run no Python code, so reading through them has no effect.
_C_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType, type(vars(inspect.Arguments)["args"]))
_SAME_AS = "same as "
_SIMPLE_CONSTANTS = (type(None), int, float, complex, str, bytes)


class Read(NamedTuple):
    # The position of the read that this one starts from. The module itself is at position 0.
    owner: int
    step: str
    key: str
    # None if only the later steps matter.
    digest: str | None


def digest(text: str, length: int = 12) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def same_as(position: int) -> str:
    """The digest of a second way to an object, whose attributes are listed under the first."""
    return f"{_SAME_AS}{position}"


def is_second_way(read: Read) -> bool:
    return str(read.digest).startswith(_SAME_AS)


def is_plain(value: Any) -> bool:
    kind: type = type(value)
    if kind is tuple or kind is torch.Size:
        return all(map(is_plain, value))
    # Without a cache of the answers, which would keep the program's classes alive.
    if kind in _COMMON_PLAIN_TYPES:
        return True
    return issubclass(kind, _PLAIN) or (kind.__module__ == "numpy" and kind.__name__.startswith("bool"))


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray)


def describe(value: Any) -> str:
    """The same in every process. It holds names, types and shapes, and only a digest of any value."""
    kind = type(value)
    if value is ABSENT:
        return "absent"
    if is_plain(value):
        return digest(value.type if kind is torch.device else repr(value))
    if issubclass(kind, torch.Tensor):
        return weights.describe(value)
    if is_array(value):
        return f"array of {value.dtype} {list(value.shape)}"
    if kind is types.FunctionType:
        return f"code {_function_digest(value)}"
    if kind in (property, staticmethod, classmethod, types.MethodType):
        return describe(value.fget if kind is property else value.__func__)
    if issubclass(kind, type) or kind in (types.BuiltinFunctionType, types.MethodDescriptorType):
        return str(value.__qualname__)
    if kind.__name__ in ("ufunc", "OpOverload", "OpOverloadPacket", "dtype"):
        return str(value)
    if kind is torch.jit.ScriptFunction:
        return f"code {digest(value.code)}"
    return kind.__name__


def matches(read: Read, value: Any, earlier: Sequence[Any]) -> bool:
    if read.digest is None:
        return True
    if is_second_way(read):
        return value is earlier[int(read.digest.removeprefix(_SAME_AS))]
    return read.digest == describe(value)


def _function_digest(function: Any) -> str:
    parts: list[Any] = []
    while type(function := unwrapped(function)) is types.FunctionType:
        parts += [function.__code__, function.__defaults__ or (), tuple((function.__kwdefaults__ or {}).values())]
        function = vars(function).get("__wrapped__")
    return digest(_constant_text(tuple(parts)))


def _constant_text(value: Any) -> str:
    """Line numbers and file names are left out, so moving a function does not change its digest."""
    if isinstance(value, types.CodeType):
        return _constant_text((value.co_code, value.co_names, value.co_consts))
    if isinstance(value, tuple):
        return f"({','.join(map(_constant_text, value))})"
    if isinstance(value, frozenset):
        return _constant_text(tuple(sorted(map(_constant_text, value))))
    return repr(value) if isinstance(value, _SIMPLE_CONSTANTS) else type(value).__name__


def follow(owner: Any, step: str, key: str, watch: Watch) -> Any:
    """The value that one step leads to, or ABSENT. `watch` gets all that the step has looked at."""
    if owner is ABSENT:
        return ABSENT
    try:
        value = unwrapped(_STEPS[step](owner, key, watch))
    except (AttributeError, LookupError, TypeError, ValueError):
        # The owner is another kind of object now, which its own digest shows.
        return ABSENT
    if issubclass(type(value), torch.Tensor):
        watch.add_tensor(value)
    return value


def _attribute(owner: Any, name: str, watch: Watch) -> Any:
    """Python's own look-up, except that a property or a method is returned and not called."""
    kind = type(owner)
    watch.add_class_of(owner)
    if issubclass(kind, type):
        found = _class_attribute(owner, name, watch)
        if name not in ("__dict__", "__name__", "__mro__", "__class__") and found is not ABSENT:
            return found
    inherited = _class_attribute(kind, name, watch)
    if isinstance(inherited, _C_DESCRIPTORS) or (issubclass(kind, threading.local) and inherited is ABSENT):
        return watch.attribute(owner, name)
    if hasattr(type(inherited), "__set__") or issubclass(kind, type) or not kind.__dictoffset__:
        return inherited
    attributes = object.__getattribute__(owner, "__dict__")
    if issubclass(kind, nn.Module) and inherited is ABSENT and name not in attributes:
        for registry in ("_parameters", "_buffers", "_modules"):
            if name in attributes[registry]:
                return watch.entry(attributes[registry], name)
        # It may be registered later, in any of them.
        for registry in ("_parameters", "_buffers", "_modules"):
            watch.entry(attributes[registry], name)
    found = watch.entry(attributes, name)
    return inherited if found is ABSENT else found


def _class_attribute(kind: type, name: str, watch: Watch) -> Any:
    base = next((base for base in kind.__mro__ if name in vars(base)), object)
    if issubclass(kind, nn.Module) and base is object:
        # Thousands of names of weights and layers are on no class. Only a data descriptor could hide one.
        return vars(object).get(name, ABSENT) if name.startswith("__") else watch.class_entry(kind, name)
    for earlier in kind.__mro__[: kind.__mro__.index(base) + 1]:
        found = watch.class_entry(earlier, name)
    return found


def _variable(function: Any, name: str, watch: Watch) -> Any:
    """A closure variable, a global variable or a built-in, as the function sees it."""
    if name in function.__code__.co_freevars:
        return watch.attribute(function.__closure__[function.__code__.co_freevars.index(name)], "cell_contents")
    found = watch.entry(function.__globals__, name)
    return watch.entry(function.__builtins__, name) if found is ABSENT else found


def _item(container: Any, key: str, watch: Watch) -> Any:
    """A key that is no constant in the code may be private, so it is given as `#` and its digest."""
    if not key.startswith("#"):
        wanted = ast.literal_eval(key)
    else:
        wanted = next((known for known in container if is_plain(known) and describe(known) == key[1:]), ABSENT)
        if wanted is ABSENT:
            watch.probe(container, _all_keys)
            return ABSENT
    if isinstance(container, dict):
        return watch.entry(container, wanted)
    return watch.probe(container, _getitem, wanted)


def _contains(container: Any, description: str, watch: Watch) -> bool:
    for member in container:
        if describe(member) == description:
            return bool(watch.probe(container, operator.contains, member))
    watch.probe(container, _all_keys)
    return False


def _all_keys(container: Any) -> tuple[Any, ...]:
    return tuple(key if is_plain(key) else id(key) for key in container)


def _getitem(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return ABSENT


def members(container: Any) -> list[Any]:
    """A dictionary's keys and then its values, or the items of any other container, in an order that lasts."""
    if type(container) is dict:
        return [*container, *container.values()]
    if isinstance(container, dict | types.MappingProxyType):
        keys = list(container)
        return [*keys, *(dict.get(container, key) if isinstance(container, dict) else container[key] for key in keys)]
    return sorted(container, key=describe) if isinstance(container, set | frozenset) else list(container)


def _contents(container: Any, key: str, watch: Watch) -> tuple[Any, ...]:
    """The plain members. The key `hooks` leaves out a dictionary's keys, which count all hooks of the process."""
    watch.add_container(container)
    found = members(container)[len(container) if key == "hooks" else 0 :]
    return tuple(describe(member) if is_plain(member) else None for member in found)


def _values(array: Any, key: str, watch: Watch) -> str:
    watch.add_values(array)
    checksum = zlib.crc32(array.tobytes()) if is_array(array) else weights.checksum(array)
    return f"{checksum:08x}"


def _torch_settings(_: Any) -> tuple[Any, ...]:
    modes = torch.overrides._get_current_function_mode_stack()
    return (torch.get_default_dtype(), *(type(mode).__name__ for mode in modes))


def _current_value(source: Any) -> Any:
    return source() if callable(source) else source.get(ABSENT)


_STEPS: dict[str, Callable[[Any, str, Watch], Any]] = {
    "attribute": _attribute,
    "variable": _variable,
    "item": _item,
    "contains": _contains,
    "length": lambda container, _, watch: watch.probe(container, len),
    "contents": _contents,
    "member": lambda container, position, _: members(container)[int(position)],
    "values": _values,
    "base": lambda owner, position, _: (owner if isinstance(owner, type) else type(owner)).__mro__[int(position)],
    "import": lambda _, name, watch: watch.entry(sys.modules, name),
    "unwrapped": lambda function, _, __: inspect.unwrap(getattr(function, "fget", function)),
    # Of a context variable, or of a cached function without parameters.
    "current": lambda source, _, watch: watch.probe(source, _current_value),
    "torch": lambda _, __, watch: watch.probe(torch, _torch_settings),
    # An attribute that `packages/remembered.py` checks.
    "remembered": lambda *_: ABSENT,
}


def explain(reads: Sequence[Read], position: int, value: Any) -> str:
    """What has changed, for a message. It shows no value."""
    name = name_of(reads, position)
    expected = str(reads[position].digest)
    now = describe(value)
    if name.rpartition(".")[2] == "training" and value is True:
        return "it is in training mode; call eval()"
    if expected.startswith("code ") and now.startswith("code "):
        return f"the code of {name} is different"
    if issubclass(type(value), torch.Tensor) and not expected.startswith(_SAME_AS):
        return f"{name} was {expected} and is {now} here"
    return f"{name} is different"


def name_of(reads: Sequence[Read], position: int) -> str:
    owner, step, key, _ = reads[position]
    if position == 0:
        return ""
    if step in ("variable", "import"):
        return key
    if step == "torch":
        return "torch's default type or function mode"
    start = name_of(reads, owner)
    if step in ("attribute", "remembered"):
        return f"{start}.{key}".lstrip(".")
    if step == "item" and start.endswith("environ._data"):
        return "an environment variable" if key.startswith("#") else f"the environment variable {key[2:-1]}"
    if step == "member" and start.endswith("_modules"):
        # A layer of a Sequential or a ModuleList, whose keys come before its values.
        count = sum(read.owner == owner and read.step == step for read in reads)
        return f"{start.removesuffix('_modules')}{int(key) - count}"
    return f"{start}[{'...' if key.startswith('#') else key}]" if step in ("item", "member") else start


class Guard:
    def __init__(self, reads: Sequence[Read]) -> None:
        self.reads = list(reads)
        # The value of each read, with None for the module. It is a new list whenever any of them was replaced.
        self.values: list[Any] = []
        self.has_other_weights = False
        self._watch: Watch | None = None
        self._different: int | None = None

    def difference(self, module: nn.Module) -> str | None:
        if self._watch is not None and self._watch.is_current():
            return None
        # A module that is different usually stays so, and one read is quicker to follow than all.
        if self._different is not None and not is_second_way(self.reads[self._different]):
            value = self.value_at(module, self._different)
            if not matches(self.reads[self._different], value, ()):
                return explain(self.reads, self._different, value)
        watch = Watch(module)
        values = [module]
        for position, read in enumerate(self.reads[1:], start=1):
            values.append(follow(values[read.owner], read.step, read.key, watch))
            if not matches(read, values[-1], values):
                self._different = position
                before = self.values[position] if self.values else None
                self.has_other_weights = any(isinstance(one, torch.Tensor | nn.Module) for one in (before, values[-1]))
                # The old watch stays for an option that is set back, but it must not keep old tensors alive.
                if self.has_other_weights:
                    self.values = []
                    self._watch = None
                return explain(self.reads, position, values[-1])
        self.values = [None if value is module else value for value in values]
        self._watch = watch
        self._different = None
        self.has_other_weights = False
        return None

    def reads_tensor(self, tensor: torch.Tensor) -> bool:
        """`forward` may ask whether an input is that very tensor."""
        return self._watch is not None and self._watch.has_tensor(tensor)

    def accept(self, module: nn.Module, names: Sequence[str]) -> None:
        """From now on, attributes of these names are expected to stay as they are now."""
        for position, read in enumerate(self.reads):
            if read.step == "attribute" and read.key in names:
                self.reads[position] = read._replace(digest=describe(self.value_at(module, position)))

    def value_at(self, module: nn.Module, position: int) -> Any:
        if position == 0:
            return module
        read = self.reads[position]
        return follow(self.value_at(module, read.owner), read.step, read.key, Watch(module))
