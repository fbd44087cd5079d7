"""What Numba compiles into a function besides its own code: the functions and values that it names."""

import argparse
import collections
import enum
import hashlib
import os
import sys
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy

from ...formats.files import hash_path

# Numba has its own code for what these and the standard library define.
_LIBRARIES = ("numba", "numpy", "llvmlite")
_STANDARD_FOLDER = os.path.dirname(os.__file__)  # noqa: PTH120
# For each function that this process has compiled or loaded: what it depended on then, which may have changed since.
_compiled_with: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
_PLAIN_VALUES = (int, float, complex, str, bytes, type(None), enum.Enum, numpy.dtype, slice)


class Dependencies:
    """The functions and values that Numba compiles into a function, each as text."""

    def __init__(self, function: Any, *, only_names: bool = False) -> None:
        self.texts: dict[str, str] = {}
        self.are_in_own_file = True
        self._file = function.__code__.co_filename
        self._seen = {id(function)}
        self._only_names = only_names
        self._follow(function)
        # No name in the caller leads to the code that `@overload` has registered.
        for implementation in () if only_names else _users_overloads():
            self._add(f"the overload {implementation.__qualname__}", implementation, ())

    def _follow(self, function: Any) -> None:
        names = sorted(set(_names_in(function.__code__)))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        values = {name: function.__globals__[name] for name in names if name in function.__globals__}
        values.update({name: cell.cell_contents for name, cell in cells if cell != types.CellType()})
        if function.__defaults__:
            values["a default"] = function.__defaults__
        for name, value in values.items():
            self._add(f"{name} in {function.__qualname__}", value, names)

    def _add(self, label: str, value: Any, names: Any) -> None:
        if isinstance(value, types.ModuleType):
            if not _is_library(value.__name__):
                self._add_parts(label, value, _named_attributes(value, names), names)
        elif isinstance(value, dict):
            self._note(label, str(list(map(_text_of, value))))
            self._add_parts(label, value, {f"item {place}": item for place, item in enumerate(value.values())}, names)
        elif isinstance(value, tuple | list):
            self._note(label, f"{type(value).__name__} {getattr(value, '_fields', len(value))}")
            for position, item in enumerate(value):
                self._add(f"{label}[{position}]", item, names)
        elif function := _python_function(value):
            self._add_function(label, function, options_of(value))
        else:
            self._note(label, _text_of(value), is_known=is_from_library(value) and _has_own_name(label, value))
            if isinstance(value, types.SimpleNamespace | argparse.Namespace) or _is_users_object(value):
                # The Python code of an `@overload` may read any object.
                self._add_parts(label, value, _named_attributes(value, names), names)

    def _add_parts(self, label: str, owner: Any, parts: dict[str, Any], names: Any) -> None:
        # Modules may import each other, and objects may hold each other.
        if id(owner) not in self._seen:
            self._seen.add(id(owner))
            for name, part in parts.items():
                self._add(f"{name} of {label}", part, names)
            self._seen.remove(id(owner))

    def _add_function(self, label: str, function: Any, options: str) -> None:
        if is_from_library(function):
            self._note(label, function.__qualname__, is_known=_has_own_name(label, function))
            return
        text = f"{source_of(function)} {code_of(function.__code__)} {options}"
        earlier = None if self._only_names else _compiled_with.get(function)
        if earlier and earlier != _named_by(function):
            self._note(label, earlier)
        self._note(label, text, is_known=function.__code__.co_filename == self._file and _has_own_name(label, function))
        if id(function) not in self._seen:
            self._seen.add(id(function))
            self._follow(function)

    def _note(self, label: str, text: str, *, is_known: bool = False) -> None:
        """`is_known` if the text follows from the function's own file."""
        self.texts[label] = self.texts.get(label, "") + text
        self.are_in_own_file = self.are_in_own_file and is_known


def _named_attributes(owner: Any, names: Any) -> dict[str, Any]:
    """Without running any code of the owner."""
    attributes = getattr(owner, "__dict__", {})
    if not isinstance(owner, types.ModuleType):
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        attributes = collections.ChainMap(attributes, *(dict(vars(kind)) for kind in classes))
    return {name: attributes[name] for name in names if name in attributes}


def _is_users_object(value: Any) -> bool:
    """The text of an enumeration has its members already."""
    return not is_from_library(value) and not isinstance(value, enum.Enum | enum.EnumMeta)


def _has_own_name(label: str, value: Any) -> bool:
    """Under another name, a setting may have chosen the function."""
    return callable(value) and label.partition(" ")[0] == getattr(value, "__name__", None)


def without_code(value: Any) -> Any:
    """With None for each function and class in it, which `Dependencies` describes."""
    if isinstance(value, tuple):
        return tuple(map(without_code, value))
    is_users_class = isinstance(value, type | enum.Enum) and not is_from_library(value)
    return None if is_users_class or _python_function(value) else value


def note_compiled(function: Any) -> None:
    if function not in _compiled_with:
        _compiled_with[function] = _named_by(function)


def _named_by(function: Any) -> str:
    return str(Dependencies(function, only_names=True).texts)


def _python_function(value: Any) -> Any:
    """Also from inside `@njit`, `@vectorize`, `@cfunc`, `@intrinsic` and `@stencil`."""
    if type(value).__module__.startswith("numba.") and not isinstance(value, type):
        holder = getattr(value, "_dispatcher", value)
        stencil = getattr(getattr(holder, "kernel_ir", None), "func_id", None)
        found = [getattr(holder, name, None) for name in ("py_func", "_pyfunc", "_defn")]
        value = next(filter(None, found), getattr(stencil, "func", None))
    return value if isinstance(value, types.FunctionType) else None


def options_of(compiled: Any) -> str:
    options = {**getattr(compiled, "targetoptions", {}), **getattr(compiled, "locals", {})}
    return str(sorted((name, _text_of(value)) for name, value in options.items()))


def _text_of(value: Any) -> str:
    if isinstance(value, numpy.ndarray | numpy.generic):
        return f"{value.dtype} {value.shape} {value.strides} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, set | frozenset):
        return str(sorted(map(_text_of, value)))
    if isinstance(value, _PLAIN_VALUES) or type(value).__module__.startswith("numba.core.types"):
        return repr(value)
    if isinstance(value, type) and not is_from_library(value):
        file = getattr(sys.modules.get(value.__module__), "__file__", None)
        members = list(value) if issubclass(value, enum.Enum) else getattr(value, "_fields", "")
        return f"{value.__qualname__} {members} {file and hash_path(Path(file))}"
    return f"{type(value).__name__} {getattr(value, '__name__', '')}"


def _users_overloads() -> list[Any]:
    registry = sys.modules["numba.core.typing.templates"].builtin_registry
    templates = (*registry.functions, *registry.attributes)
    functions = (getattr(template, "_overload_func", None) for template in templates)
    return [function for function in functions if function and not is_from_library(function)]


def is_from_library(value: Any) -> bool:
    module = getattr(value, "__module__", None) or type(value).__module__
    return _is_library(str(module))


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # A program's own module may have such a name.
    file = getattr(sys.modules.get(package), "__file__", None)
    return not file or file.startswith(_STANDARD_FOLDER)


def source_of(function: Any) -> str | None:
    return hash_path(Path(function.__code__.co_filename))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def code_of(code: types.CodeType) -> str:
    """The file may have been edited since this process has read it."""
    constants = [code_of(one) if isinstance(one, types.CodeType) else _constant(one) for one in code.co_consts]
    return f"{code.co_code.hex()} {code.co_names} {constants}"


def _constant(value: Any) -> str:
    return _text_of(value) if isinstance(value, frozenset) else repr(value)
