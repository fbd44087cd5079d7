"""Turns what the tracer sees into `Read`s. An object is *known* once a read has reached it from the module."""

import contextvars
import functools
import importlib.util
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...forwards import unwrapped
from ...remembered import Remembered, is_size
from ..reads import CONTAINERS, Read, describe, follow, is_array, is_plain, members, name_of, same_as
from ..watch import ABSENT, IMMUTABLE_TYPE, Watch
from .effects import TensorEffects, Undo, why_impure

_TENSOR_OPERATORS = ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "matmul", "pow", "neg", "getitem")
# Objects that only hold the function which a call of them runs.
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
}
# Objects in C whose state cannot change a result, or is followed in another way.
_HARMLESS = (
    *(type(threading.Lock()), type(threading.RLock()), threading.local, contextvars.ContextVar, weakref.ref),
    *(types.ModuleType, types.SimpleNamespace, types.FunctionType, types.CodeType, types.GenericAlias, *_WRAPPERS),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, type(int | str), type(functools.cache(len))),
)
_STEPS_TO_STORED_VALUES = ("attribute", "variable", "item", "contents")
_MAX_FRESH_ITEMS = 256
_MAX_FRESH_DEPTH = 4
_HEAP_TYPE = 1 << 9
IS_SUBCLASS = "is not a plain one, but of a class of its own"


class ReadLog:
    def __init__(self, module: nn.Module, entry: str = "forward") -> None:
        self.reads = [Read(0, "", "", None)]
        self.values: list[Any] = [module]
        # The installed packages whose code ran.
        self.libraries: set[str] = set()
        self._positions = {id(module): 0}
        self._steps: dict[tuple[int, str, str], int] = {}
        self._functions: dict[types.CodeType, list[Any]] = {}
        self._by_globals: dict[int, Any] = {}
        self._constants: set[Any] = set()
        self._watch = Watch(module)
        self._searched: dict[str, int] = {}
        self._whole: set[int] = set()
        # What the current call has assigned to in a module: the earlier value, by the module's position and the name.
        self._assigned: dict[tuple[int, str], Any] = {}
        self._undo = Undo(torch.device("cpu"))
        self._tensors = TensorEffects()
        self.read(module, "torch")
        self._tensor_class = self.read(self.read(module, "import", "torch"), "attribute", "Tensor")
        for name in _TENSOR_OPERATORS:
            self.read(self._tensor_class, "attribute", f"__{name}__")
        self.read(self.read(module, "base", "0"), "attribute", entry)

    def start(self, undo: Undo, tensors: TensorEffects) -> None:
        self._undo = undo
        self._tensors = tensors
        self._whole = set()
        self._assigned = {}
        for value in self.values:
            if issubclass(type(value), torch.Tensor):
                tensors.add(value)

    def knows(self, value: Any) -> bool:
        return id(value) in self._positions

    def position_of(self, value: Any) -> int:
        return self._positions[id(value)]

    def add_constant(self, value: Any) -> None:
        if type(value) is str:
            self._constants.update((value, value.encode(errors="replace")))

    def read(self, owner: Any, step: str, key: str = "") -> Any:
        """The value, which is ABSENT also if the owner is not known. A step is recorded once, with its first value."""
        position = self._positions.get(id(owner))
        if position is None:
            return ABSENT
        if (position, step, key) in self._steps and step in ("values", "contents"):
            return ABSENT
        value = follow(owner, step, key, self._watch)
        if (position, step, key) not in self._steps:
            self._steps[position, step, key] = len(self.reads)
            self._add(Read(position, step, key, None), value)
        return value

    def _add(self, read: Read, value: Any) -> None:
        is_object = value is not ABSENT and not is_plain(value)
        earlier = self._positions.get(id(value)) if is_object else None
        # Equal tuples are often one object by chance.
        is_new = is_object and (earlier is None or type(value) is tuple)
        if not read.owner or self.reads[read.owner].digest is not None:
            read = read._replace(digest=describe(value) if is_new or earlier is None else same_as(earlier))
        self.reads.append(read)
        self.values.append(value)
        if not is_new:
            return
        self._positions[id(value)] = len(self.reads) - 1
        kind = type(value)
        if issubclass(kind, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            self._tensors.add(value)
        elif kind is types.FunctionType:
            self._functions.setdefault(value.__code__, []).append(value)
            self._by_globals.setdefault(id(value.__globals__), value)
            if "__wrapped__" in vars(value):
                self.read(value, "attribute", "__wrapped__")
        elif kind is tuple and earlier is not None:
            self._whole.discard(id(value))
            self.read_whole(value)
        elif kind is weakref.ref:
            self.read(value, "current")
        for name in _WRAPPERS.get(kind, ()):
            self.read_whole(self.read(value, "attribute", name))

    def read_attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if issubclass(kind, torch.Tensor) and name not in vars(owner):
            self.read(self._tensor_class, "attribute", name)
            return follow(kind, "attribute", name, self._watch) if hasattr(kind, name) else ABSENT
        if is_array(owner):
            self.read_whole(owner)
            return ABSENT
        if self.knows(owner) and (not isinstance(owner, CONTAINERS) or _is_python_class(kind)):
            return self.read(owner, "attribute", name)
        # An object that the call has made. Its class may be known, and hold a default.
        self.read(kind, "attribute", name)
        return follow(owner, "attribute", name, Watch(self.values[0]))

    def read_inherited(self, instance: Any, after: Any, name: str) -> Any:
        """What `super()` finds in a method of the class `after`."""
        bases = (instance if isinstance(instance, type) else type(instance)).__mro__
        if after not in bases:
            self.read_on_any(name)
            return ABSENT
        for position in range(bases.index(after) + 1, len(bases)):
            if name in vars(bases[position]):
                owner = instance if self.knows(instance) else type(instance)
                self.read(self.read(owner, "base", str(position)), "attribute", name)
                return unwrapped(vars(bases[position])[name])
        return ABSENT

    def read_item(self, container: Any, key: Any) -> Any:
        if not self.knows(container):
            return follow(container, "item", repr(key), self._watch) if type(key) is int else container.get(key, ABSENT)
        is_public = key in self._constants or (type(key) is int and not isinstance(container, dict))
        return self.read(container, "item", repr(key) if is_public else f"#{describe(key)}")

    def read_global(self, functions: list[Any], namespace: dict[str, Any], name: str) -> None:
        function = functions[0] if functions else self._by_globals.get(id(namespace))
        if function is not None and name not in function.__code__.co_freevars:
            self.read(function, "variable", name)
        else:
            python_module = self.read(self.values[0], "import", str(namespace.get("__name__")))
            self.read(python_module, "attribute", name)

    def read_import(self, name: str, namespace: dict[str, Any], level: Any) -> None:
        if type(level) is int and level:
            name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
        for imported in {name, name.partition(".")[0]} & sys.modules.keys():
            self.read(self.values[0], "import", imported)

    def read_call_of(self, module: nn.Module) -> None:
        """What `nn.Module.__call__` reads."""
        self.read(module, "attribute", "forward")
        self.read(self.read(module, "base", "0"), "attribute", "__call__")
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            self.read_whole(self.read(module, "attribute", name), contents_key="hooks")

    def read_on_any(self, name: str) -> None:
        """An attribute of an object that the tracer has lost."""
        if name not in self._searched and hasattr(torch.Tensor, name):
            self.read(self._tensor_class, "attribute", name)
        if name.startswith("__") and name != "__dict__":
            return
        scratch = Watch(self.values[0])
        while (position := self._searched.get(name, 0)) < len(self.values):
            self._searched[name] = position + 1
            owner = self.values[position]
            if self._positions.get(id(owner)) != position or not _has_attributes(owner):
                continue
            value = follow(owner, "attribute", name, scratch)
            # A method shows itself by its frame when it is called.
            is_method = hasattr(type(value), "__get__") and not issubclass(type(owner), types.ModuleType)
            if value is not ABSENT and not is_method:
                self.read_whole(self.read(owner, "attribute", name))

    def read_all_attributes(self, owner: Any) -> None:
        if not self.knows(owner) or not _has_attributes(owner) or issubclass(type(owner), torch.Tensor):
            return
        self.read_whole(self.read(owner, "attribute", "__dict__"))
        for kind in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if not kind.__module__.startswith("torch.") and _is_python_class(kind):
                for name, value in list(vars(kind).items()):
                    if not name.startswith("__") and type(value) is not types.FunctionType:
                        self.read_whole(self.read(owner, "attribute", name))

    def read_whole(self, value: Any, contents_key: str = "", depth: int = 0) -> str | None:
        """For a value that C code gets. Returns a problem if it holds state that cannot be checked."""
        if not self.knows(value):
            # The call has made this container, but it may hold known ones.
            if type(value) in (tuple, list, dict) and len(value) <= _MAX_FRESH_ITEMS and depth < _MAX_FRESH_DEPTH:
                problems = [self.read_whole(member, depth=depth + 1) for member in members(value)]
                return next(filter(None, problems), None)
            return None
        if id(value) in self._whole:
            return None
        self._whole.add(id(value))
        # Finding a name takes long, and few are ever shown.
        name = functools.partial(name_of, self.reads, self.position_of(value))
        if is_array(value) and not value.dtype.hasobject:
            self.read(value, "values")
            self._undo.save_array(value, name)
        elif isinstance(value, CONTAINERS):
            self._undo.save_container(value, name)
            self.read(value, "contents", contents_key)
            for position, member in enumerate(members(value)):
                if not is_plain(member):
                    # A member's problem counts only once the member itself is used.
                    self.read_whole(self.read(value, "member", str(position)))
        elif problem := _why_opaque(value, name):
            self._whole.discard(id(value))
            return problem
        return None

    def save_attribute(self, owner: Any, name: str) -> None:
        """Before an assignment to `owner`, or to any object if that is None.

        It counts as a read too: if it stores the value that was there, a package may skip it only while that is so.
        """
        for candidate in [owner] if owner is not None else filter(_has_attributes, list(self.values)):
            if self.knows(candidate):
                if owner is not None:
                    before = self.read(candidate, "attribute", name)
                    if isinstance(owner, nn.Module):
                        self._assigned.setdefault((self.position_of(owner), name), before)
                path = name_of(self.reads, self.position_of(candidate))
                self._undo.save_attribute(candidate, name, f"{path}.{name}".lstrip("."))

    @contextmanager
    def expecting_no_change(self) -> Iterator[list[str]]:
        """Gives a list that gets the names of the plain values which the block has changed. They are put back."""
        undo = Undo(torch.device("cpu"))
        scratch = Watch(self.values[0])
        before = {}
        for position, read in enumerate(self.reads):
            owner = self.values[read.owner]
            if read.step not in _STEPS_TO_STORED_VALUES or not is_plain(self.values[position]):
                continue
            before[position] = describe(follow(owner, read.step, read.key, scratch))
            if read.step == "attribute":
                undo.save_attribute(owner, read.key, "")
            elif read.step == "variable":
                undo.save_entry(owner.__globals__, read.key, "")
            else:
                undo.save_container(owner, str)
        changed: list[str] = []
        yield changed
        for position, description in before.items():
            read = self.reads[position]
            owner = self.values[read.owner]
            # A library such as einops remembers each class of tensor that it has met, and a trace brings its own.
            for key in list(owner) if read.step == "contents" and type(owner) is dict else ():
                if isinstance(key, type) and key.__module__.startswith("torch._subclasses"):
                    del owner[key]
            if describe(follow(owner, read.step, read.key, scratch)) != description:
                changed.append(name_of(self.reads, position))
        if changed:
            undo.run()

    def remembered(self) -> list[Remembered]:
        """The modules in which the call has stored one new size, and tensors in place of others that it did not use."""
        found = []
        for position in dict.fromkeys(owner for owner, _ in self._assigned):
            before = {name: value for (owner, name), value in self._assigned.items() if owner == position}
            now = {name: getattr(self.values[position], name, ABSENT) for name in before}
            keys = [name for name in now if is_size(now[name]) and now[name] != before[name]]
            tensors = [name for name in now if type(now[name]) is torch.Tensor]
            names = [name for name in tensors if id(before[name]) not in self._tensors.used_ids]
            if len(keys) == 1 and names:
                found.append(Remembered(position, keys[0], names))
        return found

    def positions_of(self, remembered: Remembered) -> list[int]:
        return [self._steps[remembered.owner, "attribute", name] for name in (remembered.key, *remembered.names)]

    def leave_unguarded(self, remembered: Remembered) -> None:
        for position in self.positions_of(remembered):
            self.reads[position] = self.reads[position]._replace(step="remembered", digest=None)
        for position, read in enumerate(self.reads):
            if read.owner and self.reads[read.owner].digest is None:
                self.reads[position] = read._replace(digest=None)

    def replaced_tensors(self) -> list[int]:
        """The positions of the tensors of modules for which the call has put in others of the same shape."""
        positions = []
        for position, (read, value) in enumerate(zip(self.reads, self.values, strict=True)):
            owner = self.values[read.owner]
            if issubclass(type(value), torch.Tensor) and read.step == "attribute" and isinstance(owner, nn.Module):
                now = follow(owner, read.step, read.key, Watch(owner))
                if now is not value and describe(now) == describe(value):
                    positions.append(position)
        return positions

    def functions_of(self, frame: types.FrameType, first_argument: Any) -> list[Any]:
        """The known functions that a new frame may belong to. None if the call has made the function itself."""
        code = frame.f_code
        self.libraries.add(str(frame.f_globals.get("__name__")).partition(".")[0])
        if code not in self._functions and not code.co_name.startswith("<"):
            self._find_function(frame, first_argument)
        functions = [known for known in self._functions.get(code, ()) if _has_closure_of(known, frame)]
        for function in functions:
            # Only for the watch: an assignment to it changes the function's digest.
            self.read(function, "attribute", "__code__")
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self.read_whole(self.read(function, "attribute", name))
        return functions

    def _find_function(self, frame: types.FrameType, first_argument: Any) -> None:
        """Python or torch has called it for us: a method such as `__getitem__`, or the function behind `super()`."""
        name = frame.f_code.co_name
        owner = first_argument if self.knows(first_argument) else type(first_argument)
        # A static method, such as an autograd function's `forward`, has no owner among its arguments.
        owners = [owner, *(value for value in self.values if isinstance(value, type) and _is_python_class(value))]
        for owner in filter(self.knows, owners):
            for position, base in enumerate((owner if isinstance(owner, type) else type(owner)).__mro__):
                found = vars(base).get(name)
                if found is not None and _leads_to(found, frame.f_code):
                    self.read(owner, "attribute", name)
                    self.read(self.read(owner, "base", str(position)), "attribute", name)
                    return
        if _leads_to(frame.f_globals.get(name), frame.f_code):
            self.read_global([], frame.f_globals, name)


def _leads_to(function: Any, code: types.CodeType) -> bool:
    function = unwrapped(function)
    for name in ("fget", "__func__"):
        if type(function) in _WRAPPERS:
            function = getattr(function, name, function)
    while type(function) is types.FunctionType:
        if function.__code__ is code:
            return True
        function = vars(function).get("__wrapped__")
    return False


def _has_closure_of(function: Any, frame: types.FrameType) -> bool:
    """All functions from one decorator have the same code."""
    if function.__globals__ is not frame.f_globals:
        return False
    variables = frame.f_locals
    cells = zip(frame.f_code.co_freevars, function.__closure__ or (), strict=True)
    return all(name not in variables or cell.cell_contents is variables[name] for name, cell in cells)


def _is_python_class(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE) and not kind.__flags__ & IMMUTABLE_TYPE


def _has_attributes(value: Any) -> bool:
    kind = type(value)
    if value is ABSENT or issubclass(kind, torch.Tensor) or is_plain(value):
        return False
    return _is_python_class(kind) or issubclass(kind, type | types.ModuleType | types.SimpleNamespace | threading.local)


def _why_opaque(value: Any, name: Callable[[], str]) -> str | None:
    """Python classes are followed. An object in C, such as a file, a counter or a generator, hides its state."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized:
            return f"its tensor {name()} is not a plain one"
        return None if kind in (torch.Tensor, nn.Parameter) else f"its tensor {name()} {IS_SUBCLASS}"
    if issubclass(kind, type):
        return None if _is_python_class(value) or issubclass(value, BaseException) else why_impure(value)
    in_c = next(base for base in kind.__mro__ if not _is_python_class(base))
    # The tracer judges a warning when it is given, by whose code gives it.
    if in_c is object or issubclass(in_c, _HARMLESS) or value is warnings.warn:
        return None
    if callable(value):
        # A method of a list or a counter that the program has put aside.
        owner = getattr(value, "__self__", None)
        if isinstance(owner, CONTAINERS) or (owner is not None and hasattr(owner, "__next__")):
            return f"it calls {name()}, which a package would leave out"
        return why_impure(value)
    is_known = in_c.__module__.partition(".")[0] in ("torch", "numpy", "pybind11_builtins", "typing")
    if is_known and "Generator" not in kind.__name__:
        return None if not is_array(value) else f"it uses {name()}, an array of objects"
    return f"it uses {name()}, a {kind.__name__} whose state cannot be checked"
