"""Bundling a folder that a library has filled by itself, such as `~/.triton/cache`."""

import os
import pickletools
import shutil
import subprocess
from pathlib import Path

from runner.backends import cache_folder
from runner.backends.compile_caches import COMPILE_CACHES, CPP_EXTENSION
from runner.backends.extension_builds import NINJA_FILE, Build, hide_folders, listing_all_headers
from runner.backends.kernel_cache import files_in
from runner.errors import Refused
from runner.formats.files import absolute
from runner.formats.scratch import scratch_folder
from runner.process import events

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
        if (folder / ".ninja_log").exists() and (reason := _why_left_out(folder, scratch)):
            notes.append(f"The extension in {folder} is left out: {reason}.")
    stored = [(f"{part}{name}", scratch / name) for name in sorted(files_in(scratch))]
    return [(name, path) for name, path in files if path.parent not in folders] + stored


def _why_left_out(folder: Path, cache: Path) -> str | None:
    """None if the extension is stored now."""
    if Build(folder).store_earlier_build(cache):
        return None
    if not Build(folder).looks_up_to_date():
        return "its sources have changed or moved since its build"
    doubt = "a folder of its sources may have been replaced since its build"
    if not shutil.which("ninja"):
        return f"{doubt}, and building it again needs ninja on PATH"
    events.say(f"building the extension in {folder} again, since {doubt}")
    with scratch_folder() as outputs:
        build = Build(folder)
        (outputs / NINJA_FILE).write_text(listing_all_headers(build.text))
        started_ns = (outputs / NINJA_FILE).stat().st_mtime_ns
        # Its output goes to the run's log.
        ninja = subprocess.run(["ninja"], cwd=outputs, check=False)
        if ninja.returncode or not build.store(cache, outputs, started_ns):
            return f"{doubt}, and building it again has failed"
    return None


def remove_paths(cache: Path) -> None:
    """From the files that `exec` has written, which are copies here. They may tell a user's name and projects."""
    hide_folders(cache / CPP_EXTENSION.part)
    for path in (cache / "numba").rglob("*.nbc"):
        path.write_bytes(_without_source_listing(path))


def _without_source_listing(path: Path) -> bytes:
    """Numba pickles the source with its paths and global values, only for `inspect_types` to print it."""
    content = path.read_bytes()
    try:
        texts = [value for _, value, _ in pickletools.genops(content) if isinstance(value, str)]
    except ValueError as error:
        raise Refused(f"the Numba cache's {path.name} is damaged; remove it, and run the warm job again") from error
    for text in texts:
        if text.startswith("# File: ") and "\n# --- LINE " in text:
            listing = text.encode(errors="surrogatepass")
            # A pickle has each text's length before it.
            content = content.replace(listing, b" " * len(listing))
    return content
