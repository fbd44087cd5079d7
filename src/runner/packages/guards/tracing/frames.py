"""Follows the instructions of one Python frame, to see which values they reach.

The tracer gets an event before each bytecode instruction. Python does not show the operand stack, so the tracer keeps
its own copy of the top of it, for the few instructions that reach a value: variables, attributes, items and calls.
Any other instruction empties that copy, and whatever was on it counts as read whole. An attribute of an unknown object
counts as read on every known object. So a gap in this model adds reads, and never loses one.
"""

import contextvars
import dis
import functools
import inspect
import sys
import sysconfig
import types
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..reads import CONTAINERS, describe, is_plain
from ..watch import ABSENT

if TYPE_CHECKING:
    from .tracer import Tracer

_UNKNOWN: Any = type("Unknown", (), {})()
_STANDARD = (f"{sysconfig.get_path('stdlib')}/", "<frozen")
OURS = f"{Path(__file__).parents[3]}/"
_OURS_IN_A_CALL = tuple(f"{OURS}{folder}/" for folder in ("packages", "runtime", "building", "inject"))
# These are known to cache only facts about the process, and to branch on sizes only between equal ways to compute.
# All other code counts as the user's, wherever it is installed.
_KNOWN_LIBRARIES = frozenset(
    {"accelerate", "diffusers", "einops", "huggingface_hub", "kernels", "packaging", "peft", "sentence_transformers"}
    | {"timm", "torchaudio", "torchvision", "transformers", "typing_extensions"}
)
# Nothing that runs below these is followed. They keep caches, and their results depend only on code.
TRUSTED = ("importlib", "_frozen_importlib", "inspect", "typing", "abc", "enum", "re", "warnings", "packaging")
_NO_EFFECT = ("NOP", "RESUME", "PRECALL", "KW_NAMES", "PUSH_NULL", "NOT_TAKEN", "JUMP_FORWARD", "JUMP_BACKWARD")
_CALLS = frozenset({"CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD"})
_CachedFunction = type(functools.cache(len))


@dataclass
class _Method:
    """An attribute that will probably be called. `function` is unknown if the attribute is."""

    owner: Any
    name: str
    function: Any = _UNKNOWN


@dataclass
class _Super:
    kind: Any
    instance: Any


def origin_of(code: types.CodeType, namespace: dict[str, Any]) -> str:
    """Whose code it is, with these global variables: "user", "library", "standard", "torch" or "not followed"."""
    return _origin(code.co_filename, str(namespace.get("__name__")))


@functools.lru_cache(maxsize=10_000)
def _origin(file: str, module_name: str) -> str:
    package = module_name.partition(".")[0]
    if file.startswith(_OURS_IN_A_CALL) or (package == "numpy" and _lies_in("numpy", file)):
        return "not followed"
    if _lies_in("torch", file):
        return "library" if module_name.startswith("torch.nn.") else "torch"
    if package in _KNOWN_LIBRARIES and _lies_in(package, file):
        return "library"
    is_installed = "site-packages" in file or "dist-packages" in file
    return "standard" if file.startswith(_STANDARD) and not is_installed else "user"


def _lies_in(package: str, file: str) -> bool:
    module = sys.modules.get(package)
    folders = tuple(f"{folder}/" for folder in getattr(module, "__path__", ()))
    return file.startswith(folders) or file == getattr(module, "__file__", None)


@functools.cache
def _instructions(code: types.CodeType) -> dict[int, dis.Instruction]:
    """By offset. An instruction with a long argument gets its only event at the prefix."""
    found: dict[int, dis.Instruction] = {}
    offsets = []
    for instruction in dis.get_instructions(code):
        offsets.append(instruction.offset)
        if instruction.opname != "EXTENDED_ARG":
            found[offsets[0]] = instruction
            offsets.clear()
    return found


class Frame:
    """The top of one frame's operand stack. Below the items that it holds, all is unknown."""

    def __init__(self, tracer: "Tracer", frame: types.FrameType, *, is_users: bool) -> None:
        self._tracer = tracer
        self._log = tracer.log
        self._frame = frame
        self.is_users = is_users
        self._instructions = _instructions(frame.f_code)
        self._stack: list[Any] = []
        # What the frames that this one called have returned since the last instruction, and whether that is its result.
        self.returned: list[Any] = []
        self._takes_returned = False
        # The variable that the last instruction has loaded after a store, which may have changed it.
        self._loaded_after_store: str | None = None
        self._lost: list[Any] = []
        self._is_call_understood = False
        self.asks_if_exporting = False
        code = frame.f_code
        self._first_argument = frame.f_locals.get(code.co_varnames[0], _UNKNOWN) if code.co_argcount else _UNKNOWN
        self._functions = self._log.functions_of(frame, self._first_argument)

    def forget_stack(self) -> None:
        self._takes_returned = False
        while self._stack:
            self._use(self._stack.pop())

    def _pop(self, count: int = 1) -> list[Any]:
        popped = [self._stack.pop() if self._stack else _UNKNOWN for _ in range(count)]
        return popped[::-1]

    def _use(self, value: Any) -> None:
        """The value goes where we cannot follow it."""
        if type(value) is _Method:
            self._use(value.function)
            value = value.owner
        if type(value) is _Super:
            value = value.instance
        if value is not _UNKNOWN and not is_plain(value):
            self._lost.append(value)
            if problem := self._log.read_whole(value):
                self._tracer.stop(problem)

    def step(self) -> None:
        if self._loaded_after_store:
            self._stack.append(self._frame.f_locals.get(self._loaded_after_store, _UNKNOWN))
            self._loaded_after_store = None
        if self.returned and self._takes_returned:
            self._stack[-1] = self.returned.pop()
        while self.returned:
            self._use(self.returned.pop())
        self._takes_returned = False
        instruction = self._instructions.get(self._frame.f_lasti)
        if instruction is None or instruction.opname in _NO_EFFECT:
            return
        if self.is_users:
            self._tracer.result.path.add((self._frame.f_code, instruction.offset))
        name = instruction.opname
        argument = instruction.argval
        stack = self._stack
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._log.add_constant(argument)
            stack.append(argument)
        elif name.startswith("LOAD_FAST") and name != "LOAD_FAST_AND_CLEAR":
            variables = self._frame.f_locals
            stack += [variables.get(key, _UNKNOWN) for key in (argument if type(argument) is tuple else [argument])]
        elif name == "STORE_FAST_LOAD_FAST":
            self._pop()
            self._loaded_after_store = argument[1]
        elif name in ("LOAD_GLOBAL", "LOAD_DEREF"):
            stack.append(self._variable(argument, is_global=name == "LOAD_GLOBAL"))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._push_attribute(self._pop()[0], argument)
        elif name == "LOAD_SUPER_ATTR":
            self._push_attribute(_Super(*self._pop(3)[1:]), argument)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            self._push_item(*self._pop(2))
        elif name in _CALLS:
            self._pop(1 if name.endswith("_KW") else 0)
            function, *arguments = self._pop(argument + 1)
            self._call(function, arguments)
        elif name == "CONTAINS_OP":
            key, container = self._pop(2)
            if type(container) is set and (type(key) is str or isinstance(key, type)) and self._log.knows(container):
                # Libraries register classes in sets, which grow with each import.
                self._log.read(container, "contains", describe(key))
            elif not isinstance(container, dict) or self._item(container, key) is _UNKNOWN:
                self._use(key)
                self._use(container)
            stack.append(_UNKNOWN)
        elif name in ("STORE_FAST", "POP_TOP", "RETURN_VALUE") or name.endswith(("IF_NONE", "IF_NOT_NONE")):
            self._pop()
        elif name in ("COPY", "DUP_TOP", "SWAP", "ROT_TWO"):
            depth = argument or (1 if name == "DUP_TOP" else 2)
            stack[:0] = [_UNKNOWN] * (depth - len(stack))
            if name in ("COPY", "DUP_TOP"):
                stack.append(stack[-depth])
            else:
                stack[-1], stack[-depth] = stack[-depth], stack[-1]
        elif name == "FORMAT_SIMPLE" or (name == "FORMAT_VALUE" and not instruction.arg):
            self._push_text(self._pop())
        elif name == "BUILD_STRING":
            self._push_text(self._pop(argument))
        elif name in ("IS_OP", "COMPARE_OP") or (name.startswith(("BINARY_", "INPLACE_")) and name != "BINARY_SLICE"):
            for operand in self._pop(2):
                if name != "IS_OP":
                    self._use(operand)
            stack.append(_UNKNOWN)
        else:
            self._other_instruction(name, argument)

    def _push_text(self, parts: list[Any]) -> None:
        """Names are often computed, as in `getattr(self, f"layer{index}")`."""
        for part in parts:
            self._use(part)
        is_known = all(type(part) in (str, int) for part in parts)
        self._stack.append("".join(map(str, parts)) if is_known else _UNKNOWN)

    def _other_instruction(self, name: str, argument: Any) -> None:
        if name in ("STORE_ATTR", "DELETE_ATTR"):
            self._assign(self._pop()[0], argument)
        elif name == "STORE_SUBSCR" and self.is_users and self._log.knows([_UNKNOWN, _UNKNOWN, *self._stack][-2]):
            self._tracer.result.assigned["an item"] = self._tracer.users_line()
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self._variable(argument, is_global=True)
            self._tracer.result.assigned[argument] = self._tracer.users_line()
            self._tracer.undo.save_entry(self._frame.f_globals, argument, argument)
        elif name in ("STORE_DEREF", "DELETE_DEREF") and argument in self._frame.f_code.co_freevars:
            self._variable(argument, is_global=False)
            for function in self._functions:
                self._tracer.result.assigned[argument] = self._tracer.users_line()
                cell = function.__closure__[function.__code__.co_freevars.index(argument)]
                self._tracer.undo.save_attribute(cell, "cell_contents", argument)
        elif name == "IMPORT_NAME":
            self._log.read_import(argument, self._frame.f_globals, level=self._pop(2)[0])
        elif name == "IMPORT_FROM":
            self._log.read_on_any(argument)
        self.forget_stack()

    def _variable(self, name: str, *, is_global: bool) -> Any:
        frame = self._frame
        if is_global:
            self._log.read_global(self._functions, frame.f_globals, name)
            return frame.f_globals.get(name, frame.f_builtins.get(name, _UNKNOWN))
        if name in frame.f_code.co_freevars:
            for function in self._functions:
                self._log.read(function, "variable", name)
        return frame.f_locals.get(name, _UNKNOWN)

    def _push_attribute(self, owner: Any, name: str, *, is_raw: bool = False) -> None:
        """A raw look-up is `object.__getattribute__`, which skips the owner's own."""
        if type(owner) is _Method:
            owner = owner.function
        if owner is _UNKNOWN:
            self._log.read_on_any(name)
            self._stack.append(_Method(owner, name))
            return
        if type(owner) is _Super:
            owner, value, is_raw = owner.instance, self._log.read_inherited(owner.instance, owner.kind, name), True
        else:
            value = self._log.read_attribute(owner, name)
        kind = type(value)
        has_own_lookup = not is_raw and type(type(owner).__getattribute__) is types.FunctionType
        if kind in (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType):
            value = _Method(owner, name)
        elif kind is types.FunctionType or kind is _CachedFunction:
            # It may be bound to the owner, which then arrives as the first argument of a followed frame.
            value = _Method(_UNKNOWN if self._is_followed(value) else owner, name, value)
        elif kind in (staticmethod, classmethod):
            value = _Method(_UNKNOWN, name, value.__func__)
        elif value is ABSENT or hasattr(kind, "__get__") or has_own_lookup:
            # Python code gives the value, if anything does. Or it is a method that Cython has compiled.
            if callable(value) and (problem := self._log.read_whole(owner)):
                self._tracer.stop(problem)
            self._takes_returned = not isinstance(owner, torch.Tensor)
            value = _Method(_UNKNOWN, name)
        self._stack.append(value)

    def _item(self, container: Any, key: Any) -> Any:
        """Unknown unless the container is of a built-in kind, and can be looked into without running any code."""
        is_sequence = type(container) in (list, tuple) and type(key) is int
        if (isinstance(container, dict) or is_sequence) and key is not _UNKNOWN and is_plain(key):
            return self._log.read_item(container, key)
        return _UNKNOWN

    def _push_item(self, container: Any, key: Any) -> None:
        value = _UNKNOWN
        if type(getattr(type(container), "__getitem__", None)) is types.FunctionType:
            self._takes_returned = not isinstance(container, torch.Tensor)
        else:
            value = self._item(container, key)
        if value is _UNKNOWN or (value is ABSENT and hasattr(container, "__missing__")):
            self._use(container)
            self._use(key)
        self._stack.append(_UNKNOWN if value is ABSENT else value)

    def _assign(self, owner: Any, name: Any) -> None:
        if isinstance(owner, torch.Tensor) and self._tracer.tensors.known_behind(owner):
            self._tracer.stop(f"it changes its own state: each call sets {name} of a tensor")
            # Only a kernel library gets here. bitsandbytes points a weight at the same memory in each call.
            return
        is_unknown = owner is _UNKNOWN or type(owner) is _Method
        if self.is_users and (is_unknown or self._log.knows(owner)):
            self._tracer.result.assigned[name if type(name) is str else "an attribute"] = self._tracer.users_line()
        if type(name) is str:
            self._log.save_attribute(None if is_unknown else owner, name)
        elif is_unknown or self._log.knows(owner):
            for candidate in self._lost if is_unknown else [owner]:
                self._log.read_all_attributes(candidate)

    def _is_followed(self, function: Any) -> bool:
        if type(function) is not types.FunctionType:
            return False
        origin = origin_of(function.__code__, function.__globals__)
        is_trusted = str(function.__module__).partition(".")[0] in TRUSTED
        return origin == "user" or (origin in ("library", "standard") and not is_trusted)

    def _call(self, callee: Any, arguments: list[Any]) -> None:
        function = callee.function if type(callee) is _Method else callee
        result = self._call_of_builtin(callee, function, arguments)
        self._is_call_understood = result is not None
        if result is not None:
            self._stack.append(_UNKNOWN if result[0] is ABSENT else result[0])
            return
        if self._is_followed(getattr(function, "__func__", None) if type(function) is types.MethodType else function):
            self._takes_returned = not function.__code__.co_flags & inspect.CO_GENERATOR
            for argument in arguments:
                self._use(argument if type(argument) is _Method else _UNKNOWN)
        else:
            for value in (callee, *arguments):
                self._use(value)
        self._stack.append(_UNKNOWN)

    def _call_of_builtin(self, callee: Any, function: Any, arguments: list[Any]) -> tuple[Any] | None:
        """The result of a call that reads or writes state by itself, or None for any other call."""
        owner, method = (callee.owner, callee.name) if type(callee) is _Method else (_UNKNOWN, "")
        if method in ("__getattribute__", "__setattr__", "__delattr__") and function is _UNKNOWN:
            function = getattr if method == "__getattribute__" else setattr
            if not isinstance(owner, type):
                arguments = [self._first_argument if owner is _UNKNOWN else owner, *arguments]
        first, second = [*arguments, _UNKNOWN, _UNKNOWN][:2]
        if (function is getattr or function is hasattr) and type(second) is str:
            self._push_attribute(first, second, is_raw=method == "__getattribute__")
            value = self._stack.pop()
            for default in arguments[2:]:
                self._use(default)
            if function is hasattr or (len(arguments) > 2 and self._takes_returned):
                # A look-up that fails returns None to us, and the default to the program.
                self._takes_returned = False
                value = _UNKNOWN
            return (value,)
        if function is super:
            given = arguments or [self._frame.f_locals.get("__class__"), self._first_argument]
            return (_Super(given[0], given[-1]),)
        if function is setattr or function is delattr:
            self._assign(first, second)
            self._use(arguments[-1])
            return (_UNKNOWN,)
        if function is len and isinstance(first, CONTAINERS):
            return (self._log.read(first, "length") if self._log.knows(first) else len(first),)
        if function is isinstance or function is callable:
            self._use(second)
            return (_UNKNOWN,)
        if function is type and len(arguments) == 1 and self._log.knows(first):
            return (self._log.read(first, "base", "0") if not isinstance(first, type) else _UNKNOWN,)
        if function is str and len(arguments) == 1 and (type(first) is type or type(first) in (int, str)):
            return (str(first),)
        if method == "get" and function is _UNKNOWN and (value := self._item(owner, first)) is not _UNKNOWN:
            self._use(second)
            return (value,)
        if type(owner) is contextvars.ContextVar and method == "get":
            # The call may have set it, so what counts is the value outside the call.
            self._tracer.outer_context.run(self._log.read, owner, "current")
            return (owner.get(_UNKNOWN),)
        if type(function) is _CachedFunction:
            return self._call_of_cached(function, arguments)
        return None

    def _call_of_cached(self, function: Any, arguments: list[Any]) -> tuple[Any] | None:
        """What it read when it filled its cache cannot be seen now. Libraries cache only facts about the process."""
        code = getattr(function.__wrapped__, "__code__", None)
        if code is None or origin_of(code, function.__wrapped__.__globals__) != "user":
            return None
        if arguments or code.co_argcount or not function.cache_info().currsize:
            self._tracer.stop(f"it uses the cache of {function.__name__}, whose contents cannot be checked")
        return (self._log.read(function, "current"),)

    def on_c_call(self, function: Any) -> None:
        if function in (getattr, hasattr, setattr, delattr, vars) and not self._is_call_understood:
            # The name was computed, so it can be any.
            for owner in self._lost:
                self._log.read_all_attributes(owner)
        self._is_call_understood = False
        owner = getattr(function, "__self__", None)
        if isinstance(owner, torch.Tensor) and function.__name__ in ("tolist", "numpy", "item"):
            self._tracer.tensors.read_by_python += self._tracer.tensors.known_behind(owner)
