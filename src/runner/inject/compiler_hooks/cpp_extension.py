"""`torch.utils.cpp_extension`: a lock that dies with its holder, and builds that are found by their content."""

import inspect
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...backends.extension_builds import BUILD_LOCK, NINJA_FILE, Build
from ...formats.files import only_writer, scratch_folder
from ..intercept import patch
from . import records

_NAME = "cpp_extension"
_thread = threading.local()


def install() -> None:
    library: Any = sys.modules["torch.utils.cpp_extension"]
    _lock_around(library, "load_inline")
    _lock_around(library, "_jit_compile")
    # torch's own lock is a file that a killed build leaves behind.
    already_locked = SimpleNamespace(try_acquire=lambda: True, release=lambda: None)
    library.FileBaton = lambda *args, **kwargs: already_locked
    need_ninja = library.verify_ninja_availability

    @patch(library, "_run_ninja_build")
    def build(build_directory: str, *args: Any, original: Any, **kwargs: Any) -> None:
        def run() -> None:
            need_ninja()
            original(build_directory, *args, **kwargs)

        cache = _cache_for_this_build()
        wanted = None
        with records.not_fatal("an extension is left to ninja"):
            wanted = cache and Build(Path(build_directory).absolute())
        if cache and wanted:
            _provide(wanted, cache, run)
        else:
            run()

    @patch(library, "verify_ninja_availability")
    def need_ninja_only_to_build(*, original: Any) -> None:
        if not _cache_for_this_build():
            original()


def _cache_for_this_build() -> Path | None:
    """A `setup.py` runs ninja too, outside the lock."""
    return records.folder_of(_NAME) if getattr(_thread, "has_lock", False) else None


def _lock_around(library: Any, name: str) -> None:
    """From writing the source to loading the library: two programs may give one name to different extensions."""

    @patch(library, name)
    def call(*args: Any, original: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "has_lock", False):
            return original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        folder = Path(given.get("build_directory") or library._get_build_directory(given["name"], False))
        with only_writer(folder / BUILD_LOCK, say=lambda _: None):
            _thread.has_lock = True
            try:
                return original(*args, **kwargs)
            finally:
                _thread.has_lock = False


def _provide(build: Build, cache: Path, run_ninja: Callable[[], None]) -> None:
    stored = changed_header = None
    with records.not_fatal(f"{build.target} is built again"):
        stored, changed_header = build.find(cache)
        if not stored and build.store_earlier_build(cache):
            stored, changed_header = build.find(cache)
    if stored:
        records.hit(_NAME)
        build.put_in_place(stored)
        return
    records.miss(_NAME, lambda: (build.target, build.facts), changed_header and f"{changed_header} has changed")
    ninja_file = build.folder / NINJA_FILE
    # The compilers of a killed build may still be writing, so each build has a folder of its own.
    with scratch_folder(build.folder) as outputs:
        ninja_file.write_text(build.text_with_outputs_in(outputs.name))
        started_ns = ninja_file.stat().st_mtime_ns
        try:
            run_ninja()
        finally:
            ninja_file.write_text(build.text)
        with records.not_fatal(f"{build.target} is not kept"):
            build.store(cache, outputs, started_ns)
        build.put_in_place(outputs / build.target)
