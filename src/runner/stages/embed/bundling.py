"""`job=bundle_cache`: gathering what warm runs left into one archive."""

import importlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from runner import events
from runner.caches import fingerprint, folders, miopen
from runner.caches.merging import copy_consistently, merge_into
from runner.errors import Refused
from runner.files import ensure_writable, hash_path
from runner.records import RECORD_FILE, read_result
from runner.stages.embed.archive import read_bundle, write_bundle
from runner.stages.embed.result import EmbedResult
from runner.stages.embed.settings import EmbedJob

# Locks, unfinished files, SQLite's side files, and precompiled headers, which are huge and made again in seconds.
_LEFT_OUT = re.compile(
    r"(^|/)(locks|precompiled_headers|__pycache__|\.restoring)/|(\.(lock|tmp|gch|pch|txt\.time)|-(wal|shm|journal))$"
)


def fingerprint_here(job: EmbedJob, otherwise: str) -> dict[str, str]:
    """The one place where the stage needs torch."""
    device = importlib.import_module("runner.workload.hardware").open_device(job.device, otherwise)
    events.record(device=device.facts())
    facts: dict[str, str] = device.fingerprint()
    return facts


def bundle(job: EmbedJob, output: Path) -> EmbedResult:
    result = EmbedResult(str(output))
    sources = list(dict.fromkeys(folder for path in job.embed.paths() for folder in _with_companions(path)))
    ensure_writable(output.parent, "the bundle; embed.output chooses another")
    before = hash_path(output)
    with tempfile.TemporaryDirectory(".tmp", ".", output.parent) as scratch:
        # Listed before anything is gathered, since the output may lie inside a source.
        files = [(name, path) for source in sources for name, path in _files(source) if path != output]
        if not files:
            raise Refused(f"there is nothing to bundle in {', '.join(map(str, sources))}")
        result.fingerprint = _fingerprint(job, sources, result.notes)
        _gather(files, Path(scratch))
        write_bundle(Path(scratch), result.fingerprint, output)
    result.items, result.changed = read_bundle(output).items(), hash_path(output) != before
    events.produced(output)
    return result


def _with_companions(path: Path) -> list[Path]:
    """A warm run stands for its cache, and MIOpen's results are of little use without its kernels."""
    if (path / RECORD_FILE).is_file():
        cache = (read_result(path) or {}).get("cache_dir")
        if not cache or not Path(cache).exists():
            raise Refused(f"embed.inputs: the run {path} left no cache, or that is gone")
        path = Path(cache)
    has_kernels = path == miopen.user_db_folder() and miopen.kernels_folder().is_dir()
    return [path, miopen.kernels_folder()] if has_kernels else [path]


def _files(source: Path) -> Iterator[tuple[str, Path]]:
    """Each file with its path in a cache folder as `warm.cache_dir` has it."""
    root = source if source.is_dir() else source.parent
    for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
        name = path.relative_to(root).as_posix()
        if path.is_symlink() and path.is_dir():
            raise Refused(f"{path} is a link to a folder; give that folder in embed.inputs, or remove the link")
        unfinished = name.startswith(f"{folders.PACKAGES}/") and not (path.parent / folders.PACKAGE_MANIFEST).exists()
        if not path.is_file() or _LEFT_OUT.search(name) or ".tmp/" in name or unfinished or name == folders.STAMP:
            continue
        if source in (miopen.user_db_folder(), miopen.kernels_folder()):
            name = _miopen_name(path, name)
        yield name, path


def _miopen_name(path: Path, name: str) -> str:
    if path.suffix != ".ukdb":
        return f"{folders.MIOPEN_RESULTS}/{name}"
    # A folder that MIOpen was given has no release in its name, but the results beside it do.
    releases = [name.rpartition("/")[0], *miopen.releases_in(miopen.user_db_folder())]
    numbers = next(filter(None, (re.match(r"\d+\.\d+\.\d+", release) for release in releases)), None)
    if not numbers:
        raise Refused(
            f"cannot tell which MIOpen release compiled {path}: there is no find-db in {miopen.user_db_folder()}"
        )
    return f"miopen/{numbers[0]}/{path.name}"


def _fingerprint(job: EmbedJob, sources: list[Path], notes: list[str]) -> dict[str, str]:
    stamps = {source: stamp for source in sources if (stamp := folders.read_stamp(source))}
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
    """Databases of one name are merged. Other files are named for their content, so the first of a name will do."""
    for name, path in files:
        target = scratch / name
        target.parent.mkdir(parents=True, exist_ok=True)
        copy = target.with_name(f"{target.name}.tmp") if target.exists() else target
        copy_consistently(path, copy)
        if copy != target:
            merge_into(target, copy, new_wins=False)
            copy.unlink()
