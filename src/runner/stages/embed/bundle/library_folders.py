"""Bundling a folder that a library has filled by itself, such as `~/.triton/cache`."""

import os
from pathlib import Path

from runner.backends import cache_folder
from runner.backends.compile_caches import COMPILE_CACHES, CPP_EXTENSION
from runner.backends.extension_builds import NINJA_FILE, Build
from runner.backends.kernel_cache import files_in
from runner.formats.files import absolute

# Below the home folder, for the libraries whose files have no sure mark. FlashInfer adds this path to its variable.
_DEFAULT_FOLDERS = {
    ".nv/ComputeCache": "cuda_jit",
    ".cache/vllm": "vllm",
    ".cache/sglang": "sglang",
    ".cache/flashinfer": "flashinfer/.cache/flashinfer",
}


def library_of(folder: Path) -> str | None:
    """Where its files belong in a cache folder. None if it is a cache folder itself, or of no known library."""
    if not folder.is_dir() or any((folder / name).exists() for name in (cache_folder.STAMP, cache_folder.PACKAGES)):
        return None
    for ending, place in _DEFAULT_FOLDERS.items():
        if folder.match(ending):
            return place
    for name, cache in COMPILE_CACHES.items():
        if any(any(folder.glob(mark)) for mark in cache.marks):
            return name
    for name, cache in COMPILE_CACHES.items():
        if (value := os.environ.get(str(cache.variable))) and absolute(value) == folder:
            return name
    return None


def with_stored_builds(files: list[tuple[str, Path]], scratch: Path, notes: list[str]) -> list[tuple[str, Path]]:
    """An extension's build folder is of no use at another path. What torch has built there becomes a stored build."""
    part = f"{CPP_EXTENSION.part}/"
    folders = {path.parent for name, path in files if name.startswith(part) and path.name == NINJA_FILE}
    folders = {folder for folder in folders if b"-DTORCH_EXTENSION_NAME=" in (folder / NINJA_FILE).read_bytes()}
    for folder in sorted(folders):
        # Without ninja's log, it was built under `exec` and is stored already.
        if (folder / ".ninja_log").exists() and not Build(folder).store_earlier_build(scratch):
            notes.append(f"The extension in {folder} is left out: its sources have changed or moved since its build.")
    stored = [(f"{part}{name}", scratch / name) for name in sorted(files_in(scratch))]
    return [(name, path) for name, path in files if path.parent not in folders] + stored
