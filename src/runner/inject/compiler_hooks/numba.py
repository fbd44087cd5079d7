"""Numba's compiled functions, each in a file that is named by all that went into it.

Numba's own cache goes by the path of the source, so a move defeats it. It also misses a change to a function or a
constant in another file, which it has compiled in.
"""

import glob
import hashlib
import io
import itertools
import os
import pickle
import sys
import types
import weakref
from pathlib import Path
from typing import Any

from ...backends.extension_builds import digest
from ...formats.files import replacing
from ..intercept import patch
from . import records
from .numba_dependencies import (
    Dependencies,
    code_of,
    is_from_library,
    note_compiled,
    options_of,
    source_of,
    without_code,
)

_NAME = "numba"
_cached_functions: "weakref.WeakSet[Any]" = weakref.WeakSet()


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
            entries.options = options_of(self)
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
        if isinstance(func, types.FunctionType) and not is_from_library(func):
            with records.not_fatal(f"a later change to what {func.__name__} reads may be missed"):
                note_compiled(func)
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
        self._source = source_of(function)
        self.options = ""
        # If it is set, Numba has not prepared it for a load.
        self.context: Any = None

    def _lasting(self, key: Any) -> Any:
        """Numba's key pickles the closure. A function or a class in it brings a path, or a number that is random."""
        signature, processor, (code, closure) = key
        if cells := self._function.__closure__:
            values = without_code(tuple(cell.cell_contents for cell in cells))
            closure = hashlib.sha256(self._numbas_own._dump(values)).hexdigest()
        return signature, processor, (code, closure)

    def _facts(self, key: Any, used: Dependencies) -> dict[str, str]:
        signature, processor, code = self._lasting(key)
        return {
            "the source file": f"#{self._source}",
            "the signature": str(signature),
            "an option": f"#{digest(self.options)}",
            "the module's name": str(self._function.__module__),
            "Numba": sys.modules["numba"].__version__,
            "the processor": f"#{digest(processor)}",
            "the code or its closure": f"#{digest([code, code_of(self._function.__code__)])}",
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
        note_compiled(self._function)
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
