"""Reading files that a person saved, and writing files so that no reader, other writer or crash meets half of one.

The one kind of lock is `flock`, which the kernel releases when its holder dies. Each temporary file or folder is locked
by its maker. One that can be locked has lost its maker, and the next run in that folder removes it.
"""

import csv
import errno
import fcntl
import fnmatch
import functools
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import Refused, refusing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SPREADSHEET = "a spreadsheet's own file or a zip archive, not text; save the sheet as CSV (UTF-8)"
# By a file's first bytes.
_NOT_TEXT = {
    b"PK\x03\x04": _SPREADSHEET,
    b"\xd0\xcf\x11\xe0": _SPREADSHEET,
    b"\x1f\x8b": "compressed, not text; unpack it with gunzip",
}
_NAME = re.compile(r"\.accel-runner-[0-9a-f]{12}\.tmp")
_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty scratch file that replaces `path`, or a link's target, if the block ends well."""
    target = writable_target(path)
    try:
        with _scratch(target.parent, lambda new: new.touch(exist_ok=False)) as scratch:
            yield scratch
            with scratch.open("rb") as written:
                os.fsync(written.fileno())
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
    except OSError as error:
        # A failed write names no file, and the scratch file's name would tell the user nothing.
        if error.errno and (error.filename is None or is_scratch(Path(error.filename).name)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def writable_target(path: Path) -> Path:
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    if os.path.lexists(target) and not target.is_file():
        kind = "a folder" if target.is_dir() else "a device, a pipe or a loop of links"
        raise Refused(f"{path} is {kind}, and only a plain file can be written there")
    return target


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        # A path on the command line need not be valid UTF-8.
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(data, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_versioned_json(path: Path, newest_format: int) -> dict[str, Any]:
    with refusing(f"cannot read {path}", OSError, ValueError):
        data = json.loads(path.read_bytes())
    if not isinstance(data, dict) or not isinstance(data.get("format"), int):
        raise Refused(f"{path} has no format number, so accel-runner did not write it")
    if data["format"] > newest_format:
        raise Refused(f"{path} has format {data['format']}, which needs a newer accel-runner")
    return data


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Rows as CSV, with an apostrophe before text that a spreadsheet would run as a formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([_cell(value) for value in row] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return "'" + value
    return value


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as table:
        return list(csv.DictReader(table))


def ensure_writable(folder: Path, purpose: str) -> None:
    """Make the folder and prove it by writing there: permission bits say nothing of read-only mounts."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise Refused(f"cannot write to {folder} ({purpose}): {reason}") from error


def absolute(path: str | os.PathLike[str]) -> Path:
    """A user's path with `~` expanded, relative to the working directory. Links stay as the user wrote them."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def overlaps(pattern: Path, path: Path) -> bool:
    """Whether one lies inside the other, if the pattern's wildcards match."""
    pairs = zip(pattern.parts, path.parts, strict=False)
    return all(part == name or fnmatch.fnmatchcase(name, part) for part, name in pairs)


def shipped(folder: str) -> Path:
    """`conf` or `recipes`. An installed package holds these folders itself; a checkout has them at its top."""
    package = Path(__file__).resolve().parents[1]
    return package / folder if (package / folder).is_dir() else package.parents[1] / folder


def walk(root: Path) -> tuple[list[Path], list[str]]:
    """A folder's files in order, and a message for each entry that cannot be read. Links are followed."""
    files, problems = [], []
    real_root = root.resolve()
    pending, seen = [root], {real_root}
    while pending:
        folder = pending.pop()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
            for entry in (entry for entry in entries if not is_scratch(entry.name)):
                path = folder / entry.name
                if entry.is_symlink() and not os.access(path, os.F_OK):
                    problems.append(f"{path} is a link to {path.readlink()}, which does not exist or cannot be reached")
                elif entry.is_file():
                    files.append(path)
                elif entry.is_dir() and not entry.is_symlink():
                    pending.append(path)
                elif entry.is_dir():
                    # Each linked folder once, and none that is listed anyway or that holds the root.
                    target = path.resolve()
                    if seen.isdisjoint((target, *target.parents)) and not real_root.is_relative_to(target):
                        pending.append(path)
                        seen.add(target)
        except OSError as error:
            problems.append(f"cannot read {error.filename or folder}: {error.strerror}")
    return sorted(files), problems


def files_under(root: Path) -> list[Path]:
    """For work whose result would be incomplete without some file."""
    files, problems = walk(root)
    if problems:
        raise Refused(problems[0])
    return files


def hash_path(path: Path) -> str | None:
    """SHA-256 of a file, or of a folder's names and contents. None for what is absent or is no plain file."""
    if path.is_dir():
        files, _ = walk(path)
        return hash_blocks(os.fsencode(f"{file.relative_to(path)}\0{hash_path(file)}\n") for file in files)
    if not path.is_file():
        return None
    with refusing(f"cannot read {path}", OSError), path.open("rb") as content:
        return hash_blocks(iter(lambda: content.read(2**20), b""))


def hash_blocks(blocks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def read_text(path: Path, max_bytes: int) -> str:
    """UTF-8, or what a byte order mark says. Other encodings cannot be told apart, so they are refused."""
    with refusing(f"cannot read {path}", OSError), path.open("rb") as file:
        raw = file.read(max_bytes + 1)
    for start, advice in _NOT_TEXT.items():
        if raw.startswith(start):
            raise Refused(f"{path} is {advice}")
    if len(raw) > max_bytes:
        raise Refused(f"{path} is larger than {max_bytes / 2**20:g} MiB, which is the limit")
    try:
        # Despite its module, this function knows nothing of JSON: it tells UTF-8, UTF-16 and UTF-32 apart.
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Refused(f"{path}, line {line}: not {error.encoding.upper()} text; save the file as UTF-8") from error


def is_scratch(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def scratch_folder(parent: Path | None = None) -> AbstractContextManager[Path]:
    """A private folder, by default in the system's temp folder."""
    return _scratch(parent or Path(tempfile.gettempdir()), lambda path: path.mkdir(0o700))


@contextmanager
def _scratch(folder: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    _start_using(folder)
    while True:
        path = folder / f".accel-runner-{os.urandom(6).hex()}.tmp"
        create(path)
        # Another run may take it for a leftover before it is locked.
        with suppress(FileNotFoundError):
            descriptor = _open(path)
            if try_lock(descriptor) is not False and path.exists():
                break
            os.close(descriptor)
    try:
        yield path
    finally:
        _remove(path)
        os.close(descriptor)


def remove_leftovers(folder: Path) -> None:
    # Other users' leftovers are theirs to remove, and a folder may allow writing without listing.
    with suppress(PermissionError, FileNotFoundError):
        for name in filter(is_scratch, os.listdir(folder)):  # noqa: PTH208 - a cache has too many files for Paths
            with suppress(OSError):
                descriptor = _open(folder / name)
                try:
                    if try_lock(descriptor):
                        _remove(folder / name)
                finally:
                    os.close(descriptor)


# Each is told of every folder that gets scratch files, so that another process can clear it if this one is stopped.
folder_listeners: list[Callable[[Path], None]] = []


@functools.cache
def _start_using(folder: Path) -> None:
    remove_leftovers(folder)
    for listener in folder_listeners:
        listener(folder)


def _open(path: Path) -> int:
    return os.open(path, os.O_NOFOLLOW | (os.O_RDONLY if path.is_dir() else os.O_RDWR))


def _remove(path: Path) -> None:
    if path.is_dir():
        # A program that was left running may still write into it.
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def try_lock(descriptor: int) -> bool | None:
    """True if the lock is taken, False if another process holds it, and None if this file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS_HERE:
            raise
        return None
    return True


@contextmanager
def only_writer(path: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Waits for the lock on a lock file, or on a folder itself, which leaves no file behind."""
    folder = path if path.is_dir() else path.parent
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    locked = None
    try:
        locked = try_lock(descriptor)
        if locked is None:
            say(f"{folder} cannot be locked, so let one run at a time write to it")
        elif not locked:
            say(f"another run is writing to {folder}; waiting for it")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        if locked is not None:
            # Closing would not be enough: a process that was forked meanwhile keeps a copy of the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
