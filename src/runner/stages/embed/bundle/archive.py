"""A bundle: a reproducible .tar.gz whose first member lists the others with their checksums.

Also whether a cache's packages are whole, and whether they can work on this machine.
`job=restore_cache` verifies it, and merges it into a cache.
"""

import gzip
import io
import json
import re
import shutil
import tarfile
import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runner.backends import cache_folder, fingerprint
from runner.backends.registry import KERNEL_CACHES, VENDOR_CACHES, caches_in
from runner.backends.rocm import backend as miopen
from runner.display.numbers import count
from runner.errors import Refused
from runner.formats import typed
from runner.formats.archives import BoundedHeader
from runner.formats.files import ensure_writable, hash_blocks, hash_path, replacing
from runner.formats.locks import only_writer
from runner.formats.merging import merge_into
from runner.packages.engines.registry import ENGINE_NAMES, engine_named
from runner.process import events
from runner.stages.embed.result import EmbedResult, Item
from runner.stages.embed.settings import EmbedJob

FORMAT = 1
_MANIFEST = "bundle.json"
_FILES = "cache/"
MAX_FILES = 1_000_000
_MAX_MANIFEST_BYTES = 256 * 2**20
_STAGING = ".restoring"
_VENDOR_FILES = re.compile(rf"({'|'.join(VENDOR_CACHES)})/.*|.*(fdb\.txt|\.udb(\.txt)?|\.ukdb)")
# An ONNX graph is compiled where it runs. Its manifest says what it needs.
_PORTABLE_FILES = re.compile(
    rf"{cache_folder.PACKAGES}/[^/]+/(model\.onnx|graph\.py|manifest\.json|weights\.json|constants\.pt)"
)
_KEYED = tuple(f"{part}/" for part, cache in KERNEL_CACHES.items() if cache.names_its_hardware)
_OVERRIDE = "embed.force=true to restore it unchecked, as in an image build"


@dataclass(frozen=True)
class Member:
    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    format: int
    fingerprint: dict[str, str]
    # By their path in a cache folder.
    files: dict[str, Member]

    def items(self) -> list[Item]:
        sizes: Counter[str] = Counter()
        files: Counter[str] = Counter()
        for name, member in self.files.items():
            steps = name.split("/")
            # Each package gets a line of its own, and so does each of MIOpen's folders.
            part = "/".join(steps[:2]) if steps[0] in (cache_folder.PACKAGES, miopen.CACHE_PART) else steps[0]
            sizes[part] += member.size_bytes
            files[part] += 1
        return [Item(part, sizes[part], count(files[part], "file")) for part in sorted(files)]


def write_bundle(folder: Path, fingerprint: dict[str, str], output: Path) -> None:
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    if len(paths) > MAX_FILES:
        raise Refused(f"the cache has {len(paths):,} files, and the limit for a bundle is {MAX_FILES:,}")
    members = {name: Member(path.stat().st_size, hash_path(path) or "") for name, path in paths.items()}
    listing = json.dumps(Manifest(FORMAT, fingerprint, members), default=vars, indent=1, sort_keys=True).encode()
    if len(listing) > _MAX_MANIFEST_BYTES:
        raise Refused(f"the list of the cache's files is larger than {_MAX_MANIFEST_BYTES // 2**20} MiB, the limit")
    # No time, owner or file name gets in, so the same cache gives the same bytes.
    with (
        replacing(output) as scratch,
        scratch.open("wb") as file,
        gzip.GzipFile("", "wb", 6, file, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT) as archive,
    ):
        archive.addfile(_entry(_MANIFEST, len(listing), 0o644), io.BytesIO(listing))
        for name, path in paths.items():
            with path.open("rb") as content:
                archive.addfile(_entry(_FILES + name, members[name].size_bytes, path.stat().st_mode), content)


def _entry(name: str, size: int, mode: int) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = size, _plain_mode(mode)
    return entry


def _plain_mode(mode: int) -> int:
    return 0o755 if mode & 0o100 else 0o644


def read_bundle(path: Path, into: Path | None = None) -> Manifest:
    """Check every member against the manifest, and write them `into` an empty folder if one is given."""
    try:
        with gzip.open(path) as packed, tarfile.open(fileobj=packed, mode="r|", tarinfo=BoundedHeader) as archive:
            members = iter(archive)
            manifest = _manifest(path, archive, next(members, None))
            left = dict(manifest.files)
            for member in members:
                name = member.name.removeprefix(_FILES)
                expected = left.pop(name, None)
                if expected is None or not member.isreg() or member.size != expected.size_bytes:
                    raise Refused(f"{path}: '{member.name}' is not the plain file that the manifest lists")
                if _read_member(archive, member, into and into / name) != expected.sha256:
                    raise Refused(f"{path}: '{name}' does not match its checksum")
            if left:
                raise Refused(f"{path} lacks '{next(iter(left))}', which its manifest lists")
            # gzip's own checksum comes after the archive's end.
            packed.read(2**20)
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, IsADirectoryError) as error:
        raise Refused(f"{path} is not a whole bundle: {error}") from error
    return manifest


def is_bundle(path: Path) -> bool:
    """Whether it begins as one. It may be damaged further on."""
    try:
        with gzip.open(path) as packed:
            return packed.read(len(_MANIFEST) + 1) == f"{_MANIFEST}\0".encode()
    except (gzip.BadGzipFile, zlib.error, EOFError):
        return False


def _manifest(path: Path, archive: tarfile.TarFile, first: tarfile.TarInfo | None) -> Manifest:
    if first is None or first.name != _MANIFEST or not first.isreg():
        raise Refused(f"{path} is not a bundle: it does not begin with {_MANIFEST}")
    if first.size > _MAX_MANIFEST_BYTES:
        raise Refused(f"{path}: its {_MANIFEST} is larger than {_MAX_MANIFEST_BYTES // 2**20} MiB, which is the limit")
    content: Any = archive.extractfile(first)
    try:
        data = json.load(content)
        if data["format"] > FORMAT:
            raise Refused(f"{path} has format {data['format']}, which needs a newer accel-runner")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Refused(f"{path}: its {_MANIFEST} is damaged") from error
    manifest = typed.build(Manifest, data, f"{path}: {_MANIFEST}")
    for name in manifest.files:
        parts = name.split("/")
        inside_a_file = any("/".join(parts[:depth]) in manifest.files for depth in range(1, len(parts)))
        if inside_a_file or any(re.fullmatch(r"\.{0,2}|.*\0.*", part, re.DOTALL) for part in parts):
            raise Refused(f"{path}: '{name}' is not a path inside a cache")
    return manifest


def _read_member(archive: tarfile.TarFile, member: tarfile.TarInfo, target: Path | None) -> str | None:
    """Returns its checksum."""
    content: Any = archive.extractfile(member)
    if target is None:
        return hash_blocks(iter(lambda: content.read(2**20), b""))
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("xb") as copy:
        shutil.copyfileobj(content, copy)
    target.chmod(_plain_mode(member.mode))
    return hash_path(target)


def why_damaged(package: Path) -> str | None:
    try:
        return cache_folder.why_files_are_damaged(package, _package_manifest(package)["checksums"])
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"{package / cache_folder.PACKAGE_MANIFEST} is missing or damaged"


def refuse_unusable(cache: Path, bundle: Path, here: Mapping[str, str] | None) -> None:
    """`here` is this machine's fingerprint, or None if it is not to be compared."""
    for package in sorted((cache / cache_folder.PACKAGES).glob("*")):
        if problem := why_damaged(package):
            raise Refused(
                f"{bundle} holds a damaged package ({problem.removeprefix(f'{cache}/')}); warm and bundle again"
            )
        manifest = _package_manifest(package)
        # A later release may have more engines. `exec` says so.
        library = engine_named(manifest["engine"]).library if manifest.get("engine") in ENGINE_NAMES else None
        if not library:
            continue
        if not find_spec(library):
            raise Refused(
                f"the package {package.name} in {bundle} needs {library}. Install it with: pip install {library}"
            )
        if here is None:
            continue
        # A package for the CPU also works beside a GPU.
        needs = {name: value for name, value in fingerprint.portable(manifest["fingerprint"]).items() if value != "cpu"}
        if differences := fingerprint.package_differences(needs, here):
            raise Refused(f"the package {package.name} in {bundle} is for another machine: {'; '.join(differences)}")


def _package_manifest(package: Path) -> Any:
    return json.loads((package / cache_folder.PACKAGE_MANIFEST).read_bytes())


def fingerprint_here(job: EmbedJob, otherwise: str) -> dict[str, str]:
    """The one place where the stage needs torch."""
    from runner.workload.hardware import open_device

    device = open_device(job.device, otherwise)
    events.record(device=device.facts())
    return device.fingerprint()


def restore(job: EmbedJob) -> EmbedResult:
    settings = job.embed
    manifests = {path: read_bundle(path) for path in settings.paths()}
    root = job.output_file() or cache_folder.default_cache_dir()
    result = EmbedResult(str(root), fingerprint=next(iter(manifests.values())).fingerprint)
    here = None if settings.force else fingerprint_here(job, _OVERRIDE)
    if here is None:
        result.notes.append("The fingerprint was not compared with this machine's.")
    else:
        _refuse_mismatch(manifests, here)
    names = sorted({name for manifest in manifests.values() for name in manifest.files})
    # Their names tell which release of a library the other files are for.
    find_dbs = [name for name in names if name.endswith("fdb.txt")]
    # For each file: the folder that it must stay inside, and its path.
    places = {name: (root, root / name) for name in names}
    for name in names:
        if name.startswith(f"{miopen.CACHE_PART}/"):
            places[name] = miopen.restore_path(name, find_dbs, job.output_file())
    bases = sorted({base for base, _ in places.values()})
    for base, path in places.values():
        if not path.resolve().is_relative_to(base.resolve()):
            raise Refused(f"{path} leads out of {base} through a link, and nothing is written outside it")
        if path.is_dir() or any(parent.is_file() for parent in path.parents):
            raise Refused(f"cannot write {path}: a file or folder is in the way")
    result.output = str(root if root in bases or not bases else miopen.user_db_folder())
    tally: Counter[str] = Counter()
    with ExitStack() as held:
        # A warm run locks the folder of its find-db.
        for folder in sorted({*bases, *(path.parent for _, path in places.values() if path.name.endswith("fdb.txt"))}):
            ensure_writable(folder, "the cache; embed.output chooses another")
            held.enter_context(only_writer(folder / cache_folder.LOCK, events.say))
        staging = Path(result.output) / _STAGING
        held.callback(_remove_folder, staging)
        for path, manifest in manifests.items():
            targets = {name: places[name][1] for name in manifest.files}
            # It is left from the bundle before, or from a restore that was killed.
            _remove_folder(staging)
            read_bundle(path, staging)
            refuse_unusable(staging, path, here)
            tally += _merge(staging, targets, new_wins=settings.on_conflict == "last")
            result.items += manifest.items()
        for part, cache in caches_in(root).items():
            if paths := [path for name, (_, path) in places.items() if name.startswith(f"{part}/")]:
                result.cache_variables.update(cache.finish_restore(root, paths))
    if not cache_folder.read_stamp(Path(result.output)):
        cache_folder.write_stamp(Path(result.output), result.fingerprint)
    result.changed = bool(tally["files"] or tally["entries"])
    result.notes.append(
        f"Files added: {tally['files']:,}. Entries merged into files that were there: {tally['entries']:,}."
    )
    if kept := tally["kept"]:
        result.notes.append(f"Files that differ and were kept: {kept:,}. embed.on_conflict=last replaces them.")
    events.produced(*{path for _, path in places.values() if path.exists()})
    return result


def _refuse_mismatch(manifests: dict[Path, Manifest], here: dict[str, str]) -> None:
    for path, manifest in manifests.items():
        tied = [name for name in manifest.files if not _PORTABLE_FILES.fullmatch(name) and not name.startswith(_KEYED)]
        if not tied:
            continue
        ignored = fingerprint.HOST_FIELDS if all(map(_VENDOR_FILES.fullmatch, tied)) else ()
        then = {name: value for name, value in manifest.fingerprint.items() if name not in ignored}
        now = {name: value for name, value in here.items() if name not in ignored}
        if differences := fingerprint.differences(then, now):
            raise Refused(f"{path} is for another machine: {'; '.join(differences)}. Use {_OVERRIDE}.")


def _merge(staging: Path, targets: dict[str, Path], new_wins: bool) -> Counter[str]:
    """Each file is written atomically, and a package's manifest last, so the cache is valid at every moment."""
    tally: Counter[str] = Counter()
    of_packages = {name for name in targets if name.startswith(f"{cache_folder.PACKAGES}/")}
    sound = {folder for folder in {targets[name].parent for name in of_packages} if not why_damaged(folder)}
    for name in sorted(targets, key=lambda name: name.endswith(cache_folder.PACKAGE_MANIFEST)):
        new, target = staging / name, targets[name]
        # Two builds of one package differ in their bytes, so their files must not be mixed.
        if target.parent in sound or hash_path(target) == hash_path(new):
            continue
        if target.exists() and (added := merge_into(target, new, new_wins)) is not None:
            tally["entries"] += added
        elif target.exists() and not (new_wins or name in of_packages):
            tally["kept"] += 1
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as scratch:
                shutil.move(new, scratch)
            tally["files"] += 1
    return tally


def _remove_folder(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
