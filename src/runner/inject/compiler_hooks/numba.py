"""Numba's compiled functions, each in a file that is named by all that went into it.

Numba's own cache goes by the path of the source, so a move defeats it. It also misses a change to a function or a
constant in another file, which it has compiled in.
"""

import argparse
import collections
import enum
import glob
import hashlib
import io
import itertools
import os
import pickle
import sys
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy

from ...backends.extension_builds import digest
from ...formats.files import hash_path, replacing
from ..intercept import patch
from . import records

_NAME = "numba"
_cached_functions: "weakref.WeakSet[Any]" = weakref.WeakSet()
# Numba has its own code for what these and the standard library define.
_LIBRARIES = ("numba", "numpy", "llvmlite")
_STANDARD_FOLDER = os.path.dirname(os.__file__)  # noqa: PTH120
# For each function that this process has compiled or loaded: what it depended on then, which may have changed since.
_compiled_with: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
_PLAIN_VALUES = (int, float, complex, str, bytes, type(None), enum.Enum, numpy.dtype, slice)


def install() -> None:
    folder = records.folder_of(_NAME)
    if not folder:
        return
    cache = sys.modules["numba.core.caching"].Cache
    dispatcher = sys.modules["numba.core.dispatcher"].Dispatcher

    @patch(cache, "__init__")
    def start_with_our_files(self: Any, function: Any, *, original: Any) -> None:
        original(self, function)
        _cached_functions.add(function)
        with records.not_fatal("a function stays in Numba's own files"):
            # So does a notebook's cell or a zipped module.
            if Path(function.__code__.co_filename).is_file():
                self._cache_file = _Entries(folder, function, self._cache_file, self._impl.filename_base)

    @patch(dispatcher, "enable_caching")
    def enable_with_options(self: Any, *, original: Any) -> None:
        original(self)
        if isinstance(entries := self._cache._cache_file, _Entries):
            entries.options = _options_of(self)
            entries.context = self.targetctx
            self._cache.load_overload = self._cache._load_overload

    _watch_compiling(sys.modules["numba.core.compiler"])
    _number_functions_uniquely()
    os.register_at_fork(after_in_child=_number_functions_uniquely)


def _number_functions_uniquely() -> None:
    """Only a number tells the machine code of one factory's functions apart, and each process would count from 1."""
    first = int.from_bytes(os.urandom(6), "big")
    sys.modules["numba.core.bytecode"].FunctionIdentity._unique_ids = itertools.count(first)


def _watch_compiling(compiler: Any) -> None:
    """All of Numba's decorators compile through this function, under one lock."""
    depth = 0

    @patch(compiler, "compile_extra")
    def compile_watched(typingctx: Any, targetctx: Any, func: Any, *args: Any, original: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if isinstance(func, types.FunctionType) and not _is_from_library(func):
            with records.not_fatal(f"a later change to what {func.__name__} reads may be missed"):
                _note_compiled(func)
            # A function that another one calls is stored as a part of that one.
            if not depth and func not in _cached_functions:
                records.log(_NAME, _name_of(func), "it is not declared with cache=True")
        depth += 1
        try:
            return original(typingctx, targetctx, func, *args, **kwargs)
        finally:
            depth -= 1


class _Entries:
    """In the place of Numba's `IndexDataCacheFile`. It has no index, so processes need no lock."""

    def __init__(self, folder: Path, function: Any, numbas_own: Any, base_name: str) -> None:
        self._folder = folder
        self._function = function
        self._numbas_own = numbas_own
        self._base_name = base_name
        self._source = _source_of(function)
        self.options = ""
        # If it is set, Numba has not prepared it for a load.
        self.context: Any = None

    def _lasting(self, key: Any) -> Any:
        """Numba's key pickles the closure. A function or a class in it brings a path, or a number that is random."""
        signature, processor, (code, closure) = key
        if cells := self._function.__closure__:
            values = _without_code(tuple(cell.cell_contents for cell in cells))
            closure = hashlib.sha256(self._numbas_own._dump(values)).hexdigest()
        return signature, processor, (code, closure)

    def _facts(self, key: Any, used: "Dependencies") -> dict[str, str]:
        signature, processor, code = self._lasting(key)
        return {
            "the source file": f"#{self._source}",
            "the signature": str(signature),
            "an option": f"#{digest(self.options)}",
            "the module's name": str(self._function.__module__),
            "Numba": sys.modules["numba"].__version__,
            "the processor": f"#{digest(processor)}",
            "the code or its closure": f"#{digest([code, _code_of(self._function.__code__)])}",
            # The entries of earlier releases may share a name, and then one runs in the place of another.
            **({"a unique name for a closure's machine code": "yes"} if self._function.__closure__ else {}),
            **{name: f"#{digest(text)}" for name, text in used.texts.items()},
        }

    def _path(self, facts: dict[str, str]) -> Path:
        return self._folder / f"{self._base_name[-150:]}.{digest(facts)}.nbc"

    def load(self, key: Any) -> Any:
        data = symbols = None
        if _takes_a_function(key):
            records.log(_NAME, _name_of(self._function), "Numba cannot cache a function that takes another one")
            return None
        with records.not_fatal(f"{_name_of(self._function)} is compiled again"):
            data, symbols = self._find(key)
        if data is None:
            records.miss(_NAME, lambda: (_name_of(self._function), self._facts(key, Dependencies(self._function))))
            return None
        records.hit(_NAME)
        if self.context:
            _prepare_to_load(self.context, symbols)
        return data

    def _find(self, key: Any) -> tuple[Any, list[str] | None]:
        used = Dependencies(self._function)
        _note_compiled(self._function)
        path = self._path(self._facts(key, used))
        if path.is_file():
            stored_key, data, symbols = _Unpickler(io.BytesIO(path.read_bytes())).load()
            return data if stored_key == self._lasting(key) else None, symbols
        return self._load_numbas_own(key) if used.are_in_own_file else None, None

    def _load_numbas_own(self, key: Any) -> Any:
        """From a folder that Numba has filled without us. Its index tells whether the source file is the same."""
        name = glob.escape(f"{self._base_name}.nbi")
        for index in (*self._folder.glob(name), *self._folder.glob(f"*/{name}")):
            files = type(self._numbas_own)(str(index.parent), self._base_name, self._numbas_own._source_stamp)
            if (data := files.load(key)) is not None:
                return data
        return None

    def save(self, key: Any, data: Any) -> None:
        if _takes_a_function(key):
            return
        with records.not_fatal(f"{_name_of(self._function)} is not kept"):
            symbols = _outside_symbols(data) if self.context else None
            with replacing(self._path(self._facts(key, Dependencies(self._function)))) as scratch:
                scratch.write_bytes(self._numbas_own._dump((self._lasting(key), data, symbols)))

    def flush(self) -> None:
        self._numbas_own.flush()
        for path in self._folder.glob(f"{glob.escape(self._base_name[-150:])}.*.nbc"):
            path.unlink(missing_ok=True)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if (module, name) != ("numba.core.environment", "_rebuild_env"):
            return found
        environments = sys.modules[module]

        def rebuild(owner: str, constants: list[Any], key: str) -> Any:
            # Numba's own array functions need no globals once compiled, and their modules import SciPy.
            if not owner.startswith("numba.np.") or owner in sys.modules or environments.lookup_environment(key):
                return found(owner, constants, key)
            environment = environments.Environment({"__name__": owner})
            environment.consts[:] = constants
            environment.env_name = key
            environments.Environment._memo[key] = environment
            return environment

        return rebuild


def _takes_a_function(key: Any) -> bool:
    """Its type has the function's address in it."""
    return " at 0x" in str(key[0])


def _name_of(function: Any) -> str:
    return f"{function.__qualname__} in {Path(function.__code__.co_filename).name}"


def _outside_symbols(data: Any) -> list[str]:
    """What a compiled function expects to find in the process."""
    (_, _, (_, bitcode)), *_ = data
    module = sys.modules["llvmlite.binding"].parse_bitcode(bitcode)
    values = (*module.functions, *module.global_variables)
    return [value.name for value in values if value.is_declaration and not value.name.startswith("llvm.")]


def _prepare_to_load(context: Any, symbols: list[str] | None) -> None:
    """Numba would import all of its compiler, which takes longer than compiling a small function."""
    sys.modules["numba.core.runtime.nrt"].rtsys.initialize(context)
    if symbols is None or not all(map(sys.modules["llvmlite.binding"].address_of_symbol, symbols)):
        context.refresh()


class Dependencies:
    """What Numba compiles into a function besides its own code: the functions and values that it names, as text."""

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
            self._add_function(label, function, _options_of(value))
        else:
            self._note(label, _text_of(value), is_known=_is_from_library(value) and _has_own_name(label, value))
            # The text of an enumeration has its members already.
            is_users_object = not _is_from_library(value) and not isinstance(value, enum.Enum | enum.EnumMeta)
            if isinstance(value, types.SimpleNamespace | argparse.Namespace) or is_users_object:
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
        if _is_from_library(function):
            self._note(label, function.__qualname__, is_known=_has_own_name(label, function))
            return
        text = f"{_source_of(function)} {_code_of(function.__code__)} {options}"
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


def _has_own_name(label: str, value: Any) -> bool:
    """Under another name, a setting may have chosen the function."""
    return callable(value) and label.partition(" ")[0] == getattr(value, "__name__", None)


def _without_code(value: Any) -> Any:
    """With None for each function and class in it, which `Dependencies` describes."""
    if isinstance(value, tuple):
        return tuple(map(_without_code, value))
    is_users_class = isinstance(value, type | enum.Enum) and not _is_from_library(value)
    return None if is_users_class or _python_function(value) else value


def _note_compiled(function: Any) -> None:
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


def _options_of(compiled: Any) -> str:
    options = {**getattr(compiled, "targetoptions", {}), **getattr(compiled, "locals", {})}
    return str(sorted((name, _text_of(value)) for name, value in options.items()))


def _text_of(value: Any) -> str:
    if isinstance(value, numpy.ndarray | numpy.generic):
        return f"{value.dtype} {value.shape} {value.strides} {hashlib.sha256(value.tobytes()).hexdigest()}"
    if isinstance(value, set | frozenset):
        return str(sorted(map(_text_of, value)))
    if isinstance(value, _PLAIN_VALUES) or type(value).__module__.startswith("numba.core.types"):
        return repr(value)
    if isinstance(value, type) and not _is_from_library(value):
        file = getattr(sys.modules.get(value.__module__), "__file__", None)
        members = list(value) if issubclass(value, enum.Enum) else getattr(value, "_fields", "")
        return f"{value.__qualname__} {members} {file and hash_path(Path(file))}"
    return f"{type(value).__name__} {getattr(value, '__name__', '')}"


def _users_overloads() -> list[Any]:
    registry = sys.modules["numba.core.typing.templates"].builtin_registry
    templates = (*registry.functions, *registry.attributes)
    functions = (getattr(template, "_overload_func", None) for template in templates)
    return [function for function in functions if function and not _is_from_library(function)]


def _is_from_library(value: Any) -> bool:
    module = getattr(value, "__module__", None) or type(value).__module__
    return _is_library(str(module))


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # A program's own module may have such a name.
    file = getattr(sys.modules.get(package), "__file__", None)
    return not file or file.startswith(_STANDARD_FOLDER)


def _source_of(function: Any) -> str | None:
    return hash_path(Path(function.__code__.co_filename))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _code_of(value: Any) -> str:
    """Of a code object, or a constant in one. The file may have been edited since this process has read it."""
    if isinstance(value, types.CodeType):
        return f"{value.co_code.hex()} {value.co_names} {list(map(_code_of, value.co_consts))}"
    return _text_of(value) if isinstance(value, frozenset) else repr(value)
