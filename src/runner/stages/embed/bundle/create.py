"""`job=bundle_cache`: gathering what warm runs left, or a library's own folder such as `~/.triton/cache`."""

import os
import pickletools
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.backends import fingerprint
from runner.backends.cache_folder import PACKAGE_MANIFEST, PACKAGES, STAMP, read_stamp
from runner.backends.compile_caches import COMPILE_CACHES, CPP_EXTENSION
from runner.backends.extension_builds import NINJA_FILE, Build, hide_folders, listing_all_headers
from runner.backends.kernel_cache import files_in
from runner.backends.registry import KERNEL_CACHES, caches_in
from runner.backends.rocm import backend as miopen
from runner.errors import Refused
from runner.formats.files import absolute, ensure_writable, files_under, hash_path, scratch_folder
from runner.formats.merging import copy_consistently, merge_into
from runner.formats.run_record import RECORD_FILE, read_result
from runner.process import events
from runner.stages.embed.bundle.archive import is_bundle, read_bundle, why_damaged, write_bundle
from runner.stages.embed.result import EmbedResult
from runner.stages.embed.settings import EmbedJob, with_companions

# Locks, unfinished files, SQLite's side files, and precompiled headers, which are huge and made again in seconds.
_LEFT_OUT = re.compile(
    r"(^|/)(locks|precompiled_headers|__pycache__|\.restoring)/|(\.(lock|tmp|gch|pch)|-(wal|shm|journal))$"
    r"|^(triton|aiter|flashinfer|sglang|vllm)/(.*/)?(tmp\.pid_[^/]*/.*|lock(_\w+)?)$"
    # Copies of weights or headers, and a verdict on the links between this host's GPUs.
    r"|^sglang/(paged_experts|ple|model_streamer|diffusion/host_spill)/|^vllm/assets/|^sglang/jit/(.*/)?\.staging-"
    r"|^aiter/[^/]+/templates/build/[^/]+/include/|(^|/)gpu_p2p_access_cache_for_[^/]*$|^bytecode/"
)
# What lies under these is in its place already.
_PARTS = tuple(f"{part}/" for part in (PACKAGES, *KERNEL_CACHES))
# Below the home folder, for the libraries whose files have no sure mark. FlashInfer adds this path to its variable.
_DEFAULT_FOLDERS = {
    ".nv/ComputeCache": "cuda_jit",
    ".cache/vllm": "vllm",
    ".cache/sglang": "sglang",
    ".cache/flashinfer": "flashinfer/.cache/flashinfer",
}


def fingerprint_here(job: EmbedJob, otherwise: str) -> dict[str, str]:
    """The one place where the stage needs torch."""
    from runner.workload.hardware import open_device

    device = open_device(job.device, otherwise)
    events.record(device=device.facts())
    return device.fingerprint()


def bundle(job: EmbedJob, output: Path) -> EmbedResult:
    result = EmbedResult(str(output))
    sources = list(dict.fromkeys(folder for path in job.embed.paths() for folder in with_companions(path)))
    ensure_writable(output.parent, "the bundle; embed.output chooses another")
    before = hash_path(output)
    if before and output.stat().st_size and not is_bundle(output):
        raise Refused(f"embed.output: {output} exists and is no bundle; choose another name, or remove that file")
    with scratch_folder(output.resolve().parent) as scratch, scratch_folder() as builds:
        # Listed before anything is gathered, since the output may lie inside a source.
        files = [(name, path) for source in sources for name, path in _files(source, sources) if path != output]
        unwanted = tuple(f"{folder}/" for folder in _folders_of_other_runs(job.embed.paths()))
        files = [(name, path) for name, path in files if not str(path).startswith(unwanted)]
        files = _with_stored_builds(files, builds, result.notes)
        if not files:
            nothing = f"there is nothing to bundle in {', '.join(map(str, sources))}."
            raise Refused(" ".join([nothing, *result.notes]).rstrip(". "))
        for package in {path.parent for name, path in files if name.startswith(f"{PACKAGES}/")}:
            if problem := why_damaged(package):
                raise Refused(f"{problem}; run the warm job again, which builds it anew")
        result.fingerprint = _fingerprint(job, sources, result.notes)
        _gather(files, scratch)
        _remove_paths(scratch)
        write_bundle(scratch, result.fingerprint, output)
    result.items = read_bundle(output).items()
    result.changed = hash_path(output) != before
    events.produced(output)
    return result


def _folders_of_other_runs(inputs: list[Path]) -> set[Path]:
    """Runs share the default cache, and a run stands only for its own packages and its program's kinds of cache."""
    everything, wanted = set(), set()
    for path in inputs:
        folder = with_companions(path)[0] / PACKAGES
        result = (read_result(path) or {}) if (path / RECORD_FILE).is_file() else None
        for package in folder.glob("*"):
            everything.add(package)
            if result is None or _is_package_of(result, package.name):
                wanted.add(package)
        is_program = result is not None and result.get("mode") == "program" and "caches" in result
        for name in caches_in(folder.parent):
            everything.add(folder.parent / name)
            if not (result and is_program) or name in result["caches"]:
                wanted.add(folder.parent / name)
    return everything - wanted


def _is_package_of(result: dict[str, Any], package: str) -> bool:
    if "packages" in result:
        return package in (result["packages"] or ())
    # A run of the first release names only its networks.
    return package.rpartition("-")[0] in result["networks"]


def _files(source: Path, sources: list[Path]) -> Iterator[tuple[str, Path]]:
    """Each file with its path in a cache folder as `warm.cache_dir` has it."""
    root = source if source.is_dir() else source.parent
    library = _library_of(source)
    for path in files_under(source) if source.is_dir() else [source]:
        name = Path(library or "", path.relative_to(root)).as_posix()
        unfinished = name.startswith(f"{PACKAGES}/") and not path.with_name(PACKAGE_MANIFEST).exists()
        if not path.is_file() or _LEFT_OUT.search(name) or ".tmp/" in name or unfinished:
            continue
        # The bundle has its own fingerprint.
        if name == STAMP or miopen.is_local(name):
            continue
        if not name.startswith(_PARTS):
            name = miopen.name_in_cache(path, sources) or name
        yield name, path


def _fingerprint(job: EmbedJob, sources: list[Path], notes: list[str]) -> dict[str, str]:
    stamps = {source: stamp for source in sources if (stamp := read_stamp(source))}
    if not stamps:
        notes.append("No warm run left its fingerprint in the inputs, so the bundle has this machine's.")
        return fingerprint_here(job, "the machine that filled the cache")
    (first, chosen), *others = stamps.items()
    for source, stamp in others:
        if differences := fingerprint.differences(chosen, stamp):
            text = f"{first} and {source} were filled on different machines: {differences[0].removesuffix(' here')}"
            if not job.embed.force:
                raise Refused(f"{text}; embed.force=true bundles them all the same")
            notes.append(f"{text}.")
    return chosen


def _gather(files: list[tuple[str, Path]], scratch: Path) -> None:
    """Databases of one name are merged. Other cache files are named by their content, so the first is kept."""
    for name, path in files:
        target = scratch / name
        target.parent.mkdir(parents=True, exist_ok=True)
        copy = target.with_name(f"{target.name}.tmp") if target.exists() else target
        copy_consistently(path, copy)
        if copy != target:
            merged = merge_into(target, copy, new_wins=False) is not None
            if not merged and not name.startswith(_PARTS) and hash_path(copy) != hash_path(target):
                raise Refused(f"{path} differs from another input's {name}, and a bundle can hold only one")
            copy.unlink()


def _library_of(folder: Path) -> str | None:
    """Where its files belong in a cache folder. None if it is a cache folder itself, or of no known library."""
    if not folder.is_dir() or any((folder / name).exists() for name in (STAMP, PACKAGES)):
        return None
    for ending, place in _DEFAULT_FOLDERS.items():
        if folder.match(ending):
            return place
    for name, cache in COMPILE_CACHES.items():
        if any(any(folder.glob(mark)) for mark in cache.marks):
            return name
    for name, cache in COMPILE_CACHES.items():
        if (value := os.environ.get(cache.variable)) and absolute(value) == folder:
            return name
    return None


def _with_stored_builds(files: list[tuple[str, Path]], scratch: Path, notes: list[str]) -> list[tuple[str, Path]]:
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


def _remove_paths(cache: Path) -> None:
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
