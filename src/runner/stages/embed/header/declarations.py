"""Finding the arrays in a header: ours in any format, `embed_cache.py`'s, and both after clang-format."""

import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import Refused
from runner.stages.embed.header import encoding
from runner.stages.embed.header.names import SIZE_SUFFIX

_BYTE = rb"(?:std::)?uint8_t"
_START = re.compile(
    # Comments and literals are matched only to skip them.
    rb'//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|"(?:[^"\\\n]|\\.){0,4000}"'
    rb"|\b(?:static\s+)?(?:const\s+)?std::vector\s*<\s*%b\s*>\s+(?P<vector>\w+)\s*=?\s*(?P<lambda>\[\s*\]\s*)?\{"
    rb"|\balignas\s*\(16\)\s*static\s+const\s+%b\s+(?P<array>\w+)\s*\[\s*\]\s*=\s*\{"
    rb"|\bextern\s+const\s+%b\s+(?P<incbin>\w+)\s*\[\s*\]\s*__asm__" % (_BYTE, _BYTE, _BYTE)
)
_SIZE = rb"\s*;\s*static\s+const\s+size_t\s+\w+%b\s*=\s*(?P<size>\d+)\s*;" % SIZE_SUFFIX.encode()
_ENDS = {
    "vector": re.compile(rb"\}\s*;"),
    "string": re.compile(rb"\}\s*\(\s*\)\s*;"),
    "array": re.compile(rb"\}" + _SIZE),
    "incbin": re.compile(rb"\)" + _SIZE),
}
_WINDOW = 2**22


@dataclass(frozen=True)
class Declaration:
    name: str
    kind: str
    start: int
    end: int
    body: slice
    # Stated only by the formats that are plain arrays.
    size: int | None


@contextmanager
def mapped(path: Path) -> Iterator[Any]:
    """The file's bytes without reading them in; none if it is absent."""
    if not path.exists() or not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        yield text


def find_declarations(text: Any, path: Path) -> list[Declaration]:
    if b"\0" in text[:4096]:
        raise Refused(f"{path} is not a header in UTF-8 or ASCII")
    found, position = [], 0
    while start := _START.search(text, position):
        position = start.end()
        if start[0].startswith(b"/*") and not start[0][2:].endswith(b"*/"):
            raise Refused(f"{path}, line {_line(text, start.start())}: a comment is never closed")
        if kind := next((name for name in ("vector", "array", "incbin") if start[name]), None):
            name, kind = start[kind].decode(), "string" if start["lambda"] else kind
            # A list ends at its first brace. Looking further would take other code for part of the array.
            end = (
                _ENDS[kind].search(text, position)
                if kind == "incbin"
                else _ENDS[kind].match(text, _closing(text, position))
            )
            if not end:
                raise Refused(f"{path}, line {_line(text, start.start())}: the array {name} has no closing `}};`")
            size = int(end["size"]) if kind in ("array", "incbin") else None
            found.append(Declaration(name, kind, start.start(), end.end(), slice(position, end.start()), size))
            position = end.end()
    return found


def _line(text: Any, position: int) -> int:
    return int(text[:position].count(b"\n")) + 1


def _closing(text: Any, position: int) -> int:
    """A window at a time, giving its pages back, so that a large header does not stay in memory."""
    while position < len(text):
        if (brace := text.find(b"}", position, position + _WINDOW)) >= 0:
            return int(brace)
        position += _WINDOW
        release(text)
    return len(text)


def release(text: Any) -> None:
    if isinstance(text, mmap.mmap):
        text.madvise(mmap.MADV_DONTNEED)


def data_file_of(text: Any, declaration: Declaration, header: Path) -> Path:
    # clang-format may have broken the literal in two.
    digest = re.search(rb"embedded_([0-9a-f]{16})_", re.sub(rb'"\s*"', b"", text[declaration.body]))
    if not digest:
        raise Refused(f"{header}: the array {declaration.name} names no data file")
    return encoding.data_file(header, declaration.name, digest[1].decode())


def content_of(text: Any, declaration: Declaration, header: Path) -> bytes:
    try:
        if declaration.kind == "incbin":
            return data_file_of(text, declaration, header).read_bytes()
        decode = encoding.decode_literals if declaration.kind == "string" else encoding.decode_numbers
        return decode(text[declaration.body])[: declaration.size]
    except (OSError, ValueError) as error:
        raise Refused(f"{header}: cannot read the array {declaration.name}: {str(error)[:200]}") from error
