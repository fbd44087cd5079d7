"""Reading tar and zip archives that come from elsewhere."""

import gzip
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from runner.errors import Refused, refusing

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".zip")
# The part of a tar header that holds a long name. `tarfile` reads it whole, whatever size it claims.
_MAX_HEADER_BYTES = 2**16
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, gzip.BadGzipFile)


class BoundedHeader(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        if not self.isreg() and self.size > _MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes, and the limit is {_MAX_HEADER_BYTES:,}")
        return super()._proc_member(archive)  # type: ignore[misc,no-any-return]


def is_archive(path: Path) -> bool:
    """By its content, since a download may have any name."""
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"\x1f\x8b"):
        try:
            with gzip.open(path) as packed:
                start = packed.read(512)
        except (OSError, EOFError, zlib.error):
            return path.name.endswith(SUFFIXES)
    return start.startswith(b"PK\x03\x04") or start[257:262] == b"ustar" or path.name.endswith((".tar.xz", ".tar.bz2"))


def unpack(path: Path, folder: Path, suffixes: tuple[str, ...]) -> None:
    """Files with other endings are made empty, so that their names can still be seen. Links are left out."""
    with refusing(f"{path} is not a whole archive", *_DAMAGE):
        for name, size, content in _members(path):
            parts = [part for part in PurePosixPath(name).parts if part not in ("/", "..")]
            # macOS adds a second file beside each.
            if not parts or parts[-1].startswith("._") or "__MACOSX" in parts:
                continue
            target = folder.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            if name.endswith(suffixes) and size > shutil.disk_usage(folder).free:
                raise Refused(f"{path}: {name} does not fit into {folder.parent}; TMPDIR chooses another folder")
            with target.open("wb") as copy:
                if name.endswith(suffixes):
                    shutil.copyfileobj(content, copy)


def _members(path: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    with zipped.open(entry) as zipped_content:
                        yield entry.filename, entry.file_size, zipped_content
        return
    with tarfile.open(path, "r|*", tarinfo=BoundedHeader) as archive:
        for member in archive:
            if member.isreg() and (content := archive.extractfile(member)):
                yield member.name, member.size, content
