"""Builds of C++ extensions, stored by the content of what went into them.

ninja goes by paths and time stamps. So it builds again after a move, and not after an edit that has an old time stamp.
"""

import filecmp
import itertools
import json
import os
import platform
import re
import shlex
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..formats.files import hash_blocks, hash_path, read_versioned_json, replacing, write_json
from .fingerprint import processor_fingerprint

FORMAT = 1
# A listing in a bundle, which may have digests in the place of names.
_BUNDLED_FORMAT = 2
BUILDS = "stored-builds"
NINJA_FILE = "build.ninja"
_NINJA_DEPENDENCIES = ".ninja_deps"
BUILD_LOCK = ".build.lock"
_HEADERS_FILE = "headers.json"
_INCLUDE_FLAGS = ("-isystem", "-iquote", "-idirafter", "-I")
_INCLUDE_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH")
_OPTIONAL_HEADER = re.compile(rb'__has_include\s*\(\s*["<]([^">]+)')
_HIDDEN_NAME = re.compile(r"#[0-9a-f]{32}")
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inc", ".inl", ".cu", ".hip")


def digest(value: Any) -> str:
    return hash_blocks([json.dumps(value, sort_keys=True).encode()])[:32]


class Build:
    """What the `build.ninja` in a folder asks for."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.text = folder, (folder / NINJA_FILE).read_text()
        self.target: str = re.findall(r"(?m)^default (.*)$", self.text)[0]
        sources = re.findall(r"(?m)^build .*: \w*compile (.*)$", self.text)
        self._sources = sorted((Path(source.replace("$ ", " ")) for source in sources), key=lambda path: path.name)
        # Where headers are looked for. A header is stored by its path below one of these, which a move keeps.
        self._roots = [source.parent for source in self._sources]
        # Headers that change only with torch, Python or the system.
        self._ignored = [Path("/usr/include"), Path("/usr/lib/gcc")]
        self._system_roots: list[Path] = []
        self._inputs = list(self._sources)
        self._hidden_names: dict[Path, dict[str, str]] = {}
        # What the key is made of. A value that begins with # is a digest.
        self.facts = {"the machine": platform.machine()}
        variables = re.findall(r"(?m)^(\w+) = (.*)$", self.text)
        words = {name: _words(value) for name, value in variables}
        words["cflags"] += [f"-I{folder}" for name in _INCLUDE_VARIABLES for folder in _folders_in(name)]
        words["ldflags"] += [f"-L{folder}" for folder in _folders_in("LIBRARY_PATH")]
        flags = {name: list(self._without_paths(of_variable)) for name, of_variable in words.items()}
        self.facts["a flag or a linked file"] = f"#{digest(flags)}"
        self.facts["the processor"] = f"#{digest(processor_fingerprint())}" if "=native" in self.text else ""
        self.facts.update({source.name: f"#{hash_path(source)}" for source in self._sources})
        self._key = digest([self.target, self.facts])

    def _without_paths(self, words: list[str]) -> Iterator[str]:
        libraries = [word[2:] for word in words if word.startswith("-l")]
        libraries += [word for previous, word in itertools.pairwise(words) if previous == "-l"]
        for previous, word in itertools.pairwise(["", *words]):
            flag = next((flag for flag in _INCLUDE_FLAGS if word.startswith(flag) and word != flag), None)
            if flag or previous in _INCLUDE_FLAGS:
                is_system = (flag or previous) in ("-isystem", "-idirafter")
                yield self._include_folder(self.folder / word.removeprefix(flag or ""), is_system)
            elif word.startswith("-L") and word != "-L" or previous == "-L":  # noqa: RUF021
                yield self._library_folder(self.folder / word.removeprefix("-L"), libraries)
            elif previous and os.path.isfile(self.folder / word):  # noqa: PTH113 - it takes a flag of any length
                # A shared library is found again at run time, perhaps by this path.
                yield f"{word if '.so' in word else ''} {self._content(self.folder / word)}"
            else:
                yield word

    def _include_folder(self, folder: Path, is_system: bool) -> str:
        folder = Path(os.path.normpath(folder))
        if any(map(folder.is_relative_to, self._ignored)):
            return "ignored"
        if (folder / "ATen").is_dir() and (folder.parent / "version.py").is_file():
            self.facts["torch"] = f"#{self._content(folder.parent / 'version.py')}"
        elif (folder / "Python.h").is_file():
            self.facts["Python"] = folder.name
        else:
            self._roots.append(folder)
            if is_system:
                self._system_roots.append(folder)
            return "root"
        self._ignored.append(folder)
        return "ignored"

    def _library_folder(self, folder: Path, libraries: list[str]) -> str:
        """The code of a static library goes into the extension."""
        archives = [folder / (name[1:] if name.startswith(":") else f"lib{name}.a") for name in libraries]
        return " ".join(self._content(archive) for archive in archives if archive.is_file())

    def _content(self, path: Path) -> str:
        self._inputs.append(path)
        return str(hash_path(path))

    def find(self, cache: Path) -> tuple[Path | None, str | None]:
        """The stored file. If there is none: the name of a header that has changed, if that is why."""
        changed = None
        for listing in sorted((cache / BUILDS / self._key).glob(f"*/{_HEADERS_FILE}")):
            headers = read_versioned_json(listing, _BUNDLED_FORMAT)["headers"]
            changed = next((Path(header["path"]).name for header in headers if not self._is_same(header)), None)
            if not changed and listing.with_name(self.target).is_file():
                return listing.with_name(self.target), None
        return None, changed

    def _is_same(self, header: dict[str, Any]) -> bool:
        return ({hash_path(place) for place in self._places(header)} - {None} or {None}) == {header["sha256"]}

    def _places(self, header: dict[str, Any]) -> list[Path]:
        """A header outside the roots may have moved with them, or may have stayed."""
        return [self._revealed(self._roots[header["root"]], path) for path in (header["path"], *header["also"])]

    def _revealed(self, folder: Path, path: str) -> Path:
        """Finds the folders that a bundle names only by their digests."""
        for step in Path(path).parts:
            if _HIDDEN_NAME.fullmatch(step) and folder.is_dir():
                if folder not in self._hidden_names:
                    self._hidden_names[folder] = {_hidden(entry.name): entry.name for entry in folder.iterdir()}
                step = self._hidden_names[folder].get(step, step)
            folder /= step
        return folder

    def put_in_place(self, library: Path) -> None:
        target = self.folder / self.target
        if not target.exists() or not filecmp.cmp(library, target, shallow=False):
            # ninja must not take this file for its own work.
            for log in (_NINJA_DEPENDENCIES, ".ninja_log"):
                (self.folder / log).unlink(missing_ok=True)
            _copy_library(library, target)

    def text_with_outputs_in(self, folder: str) -> str:
        outputs = re.findall(r"(?m)^build (.*?): ", self.text)
        output = re.compile(rf"(?<=[^$] )({'|'.join(map(re.escape, outputs))})(?=[: ]|$)")
        lines = [f"builddir = {folder}"]
        for line in listing_all_headers(self.text).splitlines():
            names_outputs = line.startswith(("build ", "default "))
            lines.append(output.sub(rf"{folder}/\1", line) if names_outputs else line)
        return "\n".join([*lines, ""])

    def store(self, cache: Path, built_in: Path, built_at_ns: int) -> bool:
        """Stores what ninja has built in that folder, unless an input has changed since that time."""
        listing = self._listing_if_unchanged(built_in, built_at_ns)
        if listing is None:
            return False
        stored = cache / BUILDS / self._key / digest(listing)[:16]
        stored.mkdir(parents=True, exist_ok=True)
        _copy_library(built_in / self.target, stored / self.target)
        write_json(stored / _HEADERS_FILE, {"format": FORMAT, "headers": listing})
        return True

    def _listing_if_unchanged(self, built_in: Path, built_at_ns: int) -> list[dict[str, Any]] | None:
        headers = self._headers(built_in)
        if not all(path.is_file() for path in (*self._inputs, *headers)):
            return None
        listing = list(self._describe(headers))
        # A header that has come since then may hide the one that was compiled.
        namesakes = [place for header in listing for place in self._places(header) if place.is_file()]
        if any(self._changed_at_ns(path) > built_at_ns for path in (*self._inputs, *headers, *namesakes)):
            return None
        return listing

    def _changed_at_ns(self, path: Path) -> int:
        """An edit can keep the old modification time, and a renamed folder or a new link changes no file's times."""
        times = [path.stat().st_mtime_ns]
        if path.parent == self.folder:
            return times[0]
        for step in (path, *path.parents):
            status = step.lstat()
            # A new file in a folder sets both of the folder's times. Renaming the folder sets only one.
            if step is path or step.is_symlink() or status.st_ctime_ns != status.st_mtime_ns:
                times.append(status.st_ctime_ns)
        return max(*times, path.stat().st_ctime_ns)

    def looks_up_to_date(self) -> bool:
        """Whether torch has built it in the folder without us, and the time stamps show no change since."""
        library = self.folder / self.target
        if not library.is_file() or not (self.folder / _NINJA_DEPENDENCIES).is_file():
            return False
        self._inputs.append(self.folder / NINJA_FILE)
        return self._listing_if_unchanged(self.folder, library.stat().st_mtime_ns) is not None

    def store_earlier_build(self, cache: Path) -> bool:
        """Only if the time stamps prove that it was built from today's files."""
        if not self.looks_up_to_date():
            return False
        built_at_ns = (self.folder / self.target).stat().st_mtime_ns
        folders = {folder for path in (*self._inputs, *self._headers(self.folder)) for folder in path.parents}
        # The folders around the build would have taken it along.
        for folder in folders - {self.folder, *self.folder.parents}:
            # A rename changes the times of a folder and of its parent. New files in both would hide it.
            if min(folder.stat().st_ctime_ns, folder.parent.stat().st_ctime_ns) > built_at_ns:
                return False
        return self.store(cache, self.folder, built_at_ns)

    def _headers(self, built_in: Path) -> list[Path]:
        paths = {Path(os.path.normpath(self.folder / name)) for name in _dependencies(built_in / _NINJA_DEPENDENCIES)}
        if len(re.findall(r"(?m)^rule \w*compile", self.text)) > self.text.count("depfile ="):
            # hipcc and SYCL's compiler are not asked which headers they read.
            paths.update(path for root in self._roots for path in root.rglob("*") if path.suffix in _HEADER_SUFFIXES)
        if built_in == self.folder:
            # torch's own command does not ask the compiler for the headers of these folders.
            paths.update(path for root in self._system_roots for path in root.rglob("*") if path.is_file())
        ignored = tuple(f"{folder}/" for folder in self._ignored)
        paths -= set(self._sources)
        return sorted(path for path in paths if path.suffix != ".o" and not str(path).startswith(ignored))

    def _describe(self, headers: list[Path]) -> Iterator[dict[str, Any]]:
        source_text = b"".join(source.read_bytes() for source in self._sources)
        below: set[str] = set()
        for text in (source_text, *(header.read_bytes() for header in headers)):
            below.update(map(os.fsdecode, _OPTIONAL_HEADER.findall(text)))
        for header in headers:
            paths = [os.path.relpath(header, root) for root in self._roots]
            inside = {path for path in paths if not path.startswith("../")}
            below |= inside
            if not inside or os.fsencode(header) in source_text:
                nearest = min(paths, key=lambda path: path.count("../"))
                also = [str(header)]
                yield {"root": paths.index(nearest), "path": nearest, "also": also, "sha256": hash_path(header)}
        # Under every root, since a new file of this name in another one could be found first.
        for path in sorted(below):
            for position, root in enumerate(self._roots):
                yield {"root": position, "path": path, "also": [], "sha256": hash_path(root / path)}


def listing_all_headers(ninja_text: str) -> str:
    """Headers from `-isystem` folders count too."""
    return ninja_text.replace("$cxx -MMD ", "$cxx -MD ")


def hide_folders(cache: Path) -> None:
    """For a bundle: the folders of headers outside the roots can tell a user's name and projects."""
    for listing in cache.glob(f"{BUILDS}/*/*/{_HEADERS_FILE}"):
        headers = read_versioned_json(listing, _BUNDLED_FORMAT)["headers"]
        outside = [header for header in headers if header["also"]]
        for header in outside:
            header["path"] = _with_hidden_folders(header["path"])
            header["also"] = list(map(_with_hidden_folders, header["also"]))
        if outside:
            write_json(listing, {"format": _BUNDLED_FORMAT, "headers": headers})


def _with_hidden_folders(path: str) -> str:
    *folders, name = path.split("/")
    return "/".join([*map(_hidden, folders), name])


def _hidden(name: str) -> str:
    return name if name in ("", "..") or _HIDDEN_NAME.fullmatch(name) else f"#{digest(name)}"


def _words(flags: str) -> list[str]:
    """Also those that `-Wl,` passes on to the linker."""
    return [part for word in shlex.split(flags) for part in (word.split(",") if word.startswith("-Wl,") else [word])]


def _folders_in(variable: str) -> list[str]:
    return [folder for folder in os.environ.get(variable, "").split(os.pathsep) if folder]


def _copy_library(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        shutil.copy(source, scratch)


def _dependencies(log: Path) -> Iterator[str]:
    """The paths in ninja's log. After a heading, each record has its size first. The top bit marks other records."""
    data, position = log.read_bytes() if log.exists() else b"", 16
    while position + 4 <= len(data):
        (size,) = struct.unpack_from("<i", data, position)
        if size > 0:
            # The last four bytes are a checksum.
            yield os.fsdecode(data[position + 4 : position + size].rstrip(b"\0"))
        position += 4 + (size & 0x7FFFFFFF)
