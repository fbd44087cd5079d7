"""A bundle: a reproducible .tar.gz whose first member lists the others with their checksums.

Also whether a cache's packages are whole, and whether they can work on this machine. That needs no torch.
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
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from runner.backends import cache_folder, fingerprint
from runner.backends.rocm import backend as miopen
from runner.display.numbers import count
from runner.errors import Refused, refusing
from runner.formats import typed
from runner.formats.archives import BoundedHeader
from runner.formats.files import hash_blocks, hash_path, replacing
from runner.packages.engines.registry import ENGINE_NAMES, engine_named
from runner.stages.embed.result import Item

FORMAT = 1
_MANIFEST = "bundle.json"
_FILES = "cache/"
MAX_FILES = 1_000_000
_MAX_MANIFEST_BYTES = 256 * 2**20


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


def write_bundle(folder: Path, fingerprint: dict[str, str], output: Path) -> Manifest:
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    if len(paths) > MAX_FILES:
        raise Refused(f"the cache has {len(paths):,} files, and the limit for a bundle is {MAX_FILES:,}")
    members = {name: Member(path.stat().st_size, hash_path(path) or "") for name, path in paths.items()}
    manifest = Manifest(FORMAT, fingerprint, members)
    listing = json.dumps(manifest, default=vars, indent=1, sort_keys=True).encode()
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
                archive.addfile(_entry(_FILES + name, manifest.files[name].size_bytes, path.stat().st_mode), content)
    return manifest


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
    with refusing(f"{path}: its {_MANIFEST} is damaged", ValueError, KeyError, TypeError, RecursionError):
        data = json.load(content)
        if data["format"] > FORMAT:
            raise Refused(f"{path} has format {data['format']}, which needs a newer accel-runner")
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
            cause = problem.removeprefix(f"{cache}/")
            raise Refused(f"{bundle} holds a damaged package ({cause}); warm and bundle again")
        manifest = _package_manifest(package)
        # A later release may have more engines. `exec` says so.
        library = engine_named(manifest["engine"]).library if manifest.get("engine") in ENGINE_NAMES else None
        if not library:
            continue
        subject = f"the package {package.name} in {bundle}"
        if not find_spec(library):
            raise Refused(f"{subject} needs {library}. Install it with: pip install {library}")
        if here is None:
            continue
        # A package for the CPU also works beside a GPU.
        needs = {name: value for name, value in fingerprint.portable(manifest["fingerprint"]).items() if value != "cpu"}
        if differences := fingerprint.package_differences(needs, here):
            raise Refused(f"{subject} is for another machine: {'; '.join(differences)}")


def _package_manifest(package: Path) -> Any:
    return json.loads((package / cache_folder.PACKAGE_MANIFEST).read_bytes())
