"""`job=bundle_cache`: gathering what warm runs left into one archive."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.backends import cache_folder, fingerprint
from runner.backends.registry import KERNEL_CACHES, OWN_FOLDERS, caches_in
from runner.errors import Refused
from runner.formats.files import ensure_writable, files_under, hash_path
from runner.formats.merging import copy_consistently, merge_into
from runner.formats.run_record import RECORD_FILE, read_result
from runner.formats.scratch import scratch_folder
from runner.process import events
from runner.stages.embed.bundle.archive import is_bundle, read_bundle, write_bundle
from runner.stages.embed.bundle.library_folders import library_of, remove_paths, with_stored_builds
from runner.stages.embed.bundle.package_checks import why_damaged
from runner.stages.embed.result import EmbedResult
from runner.stages.embed.settings import EmbedJob, with_companions

# Locks, unfinished files, SQLite's side files, and precompiled headers, which are huge and made again in seconds.
_LEFT_OUT = re.compile(
    r"(^|/)(locks|precompiled_headers|__pycache__|\.restoring)/|(\.(lock|tmp|gch|pch)|-(wal|shm|journal))$"
    r"|^(triton|aiter|flashinfer|sglang|vllm)/(.*/)?(tmp\.pid_[^/]*/.*|lock(_\w+)?)$"
)
# What lies under these is in its place already.
_PARTS = tuple(f"{part}/" for part in (cache_folder.PACKAGES, *KERNEL_CACHES))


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
        files = with_stored_builds(files, builds, result.notes)
        if not files:
            raise Refused(
                f"there is nothing to bundle in {', '.join(map(str, sources))}. {' '.join(result.notes)}".rstrip(". ")
            )
        for package in {path.parent for name, path in files if name.startswith(f"{cache_folder.PACKAGES}/")}:
            if problem := why_damaged(package):
                raise Refused(f"{problem}; run the warm job again, which builds it anew")
        result.fingerprint = _fingerprint(job, sources, result.notes)
        _gather(files, scratch)
        remove_paths(scratch)
        write_bundle(scratch, result.fingerprint, output)
    result.items, result.changed = read_bundle(output).items(), hash_path(output) != before
    events.produced(output)
    return result


def _folders_of_other_runs(inputs: list[Path]) -> set[Path]:
    """Runs share the default cache, and a run stands only for its own packages and its program's kinds of cache."""
    everything, wanted = set(), set()
    for path in inputs:
        folder = with_companions(path)[0] / cache_folder.PACKAGES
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
    library = library_of(source)
    for path in files_under(source) if source.is_dir() else [source]:
        name = Path(library or "", path.relative_to(root)).as_posix()
        unfinished = (
            name.startswith(f"{cache_folder.PACKAGES}/") and not (path.parent / cache_folder.PACKAGE_MANIFEST).exists()
        )
        if not path.is_file() or _LEFT_OUT.search(name) or ".tmp/" in name or unfinished:
            continue
        # The bundle has its own fingerprint.
        if name == cache_folder.STAMP or any(cache.is_local(name) for cache in OWN_FOLDERS.values()):
            continue
        yield _name_in_cache(name, path, sources), path


def _name_in_cache(name: str, path: Path, sources: list[Path]) -> str:
    if not name.startswith(_PARTS):
        for cache in OWN_FOLDERS.values():
            if placed := cache.name_in_cache(path, sources):
                return placed
    return name


def _fingerprint(job: EmbedJob, sources: list[Path], notes: list[str]) -> dict[str, str]:
    stamps = {source: stamp for source in sources if (stamp := cache_folder.read_stamp(source))}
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
