"""Makes a program's imports quicker, in two ways that change nothing else.

Where Python has no bytecode for an installed file, we keep it by the hash of the source. And the garbage collector
rests while a large library defines its classes, since it would look through them again and again.
"""

import gc
import marshal
import os
import sys
import time
from _imp import _fix_co_filename, source_hash  # type: ignore[attr-defined]
from importlib import _bootstrap_external as machinery

# Importing one of these does none of a program's own work, whose garbage must not pile up.
_LARGE_LIBRARIES = frozenset(
    {"accelerate", "cv2", "datasets", "diffusers", "lightning", "matplotlib", "numba", "numpy", "pandas", "peft"}
    | {"scipy", "sentence_transformers", "sklearn", "sympy", "timm", "torch", "torchvision", "transformers"}
)
# The user's own code may be private, and stays out of the cache.
_INSTALLED = ("/site-packages/", "/dist-packages/", os.__file__.removesuffix("os.py"))
# Python 3.12 freezes a few hundred objects itself. More are the program's, and must stay frozen.
_FROZEN_BY_PYTHON = 2000
# A pause saves a process at least this share of the time that it lasts.
_SAVED_SHARE = 0.15
saved_s = 0.0
# An entry while the collector rests. A fork by another thread does not go on with the import, and must wake it itself.
_pauses: list[None] = []


def speed_up(folder: str, *, may_create: bool) -> None:
    loader = machinery.SourceFileLoader
    compile_source = loader.source_to_code
    execute = loader.exec_module
    tag = f"{sys.implementation.cache_tag}-{machinery.MAGIC_NUMBER.hex()}-{sys.flags.optimize}"

    def source_to_code(self, source, path, *args, **kwargs):  # type: ignore[no-untyped-def]
        is_usual = type(self) is loader and type(source) is bytes and not args and not kwargs
        if not is_usual or not any(part in str(path) for part in _INSTALLED):
            return compile_source(self, source, path, *args, **kwargs)
        file = f"{folder}/{tag}/{source_hash(0, source).hex()}-{len(source)}"
        try:
            stored = self.get_data(file)
        except OSError:
            stored = b""
        if stored[:8] == source_hash(0, stored[8:]):
            code = marshal.loads(stored[8:])
            _fix_co_filename(code, os.fsdecode(path))
            return code
        code = compile_source(self, source, path)
        if may_create or os.access(folder, os.W_OK):
            data = marshal.dumps(code)
            # As for Python's own bytecode, this writes atomically, and a folder that is read-only is no error.
            self.set_data(file, source_hash(0, data) + data)
        return code

    def exec_module(self, module):  # type: ignore[no-untyped-def]
        global saved_s
        is_large = str(self.name).partition(".")[0] in _LARGE_LIBRARIES
        if not is_large or not gc.isenabled() or not any(part in str(self.path) for part in _INSTALLED):
            return execute(self, module)
        gc.collect(1)
        _pauses.append(None)
        gc.disable()
        started = time.monotonic()
        try:
            return execute(self, module)
        finally:
            # This makes the new objects old without a look at them. None stays frozen, so all are freed at exit.
            if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
                gc.freeze()
                gc.unfreeze()
            gc.enable()
            _pauses.pop()
            saved_s += _SAVED_SHARE * (time.monotonic() - started)

    os.register_at_fork(after_in_child=lambda: gc.enable() if _pauses else None)
    for method in (source_to_code, exec_module):
        # A warning that an import gives names the first frame outside Python's import machinery.
        method.__code__ = method.__code__.replace(co_filename=execute.__code__.co_filename)
        setattr(loader, method.__name__, method)
