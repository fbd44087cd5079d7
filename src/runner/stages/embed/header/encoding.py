"""Bytes as named arrays in C or C++ source, a block at a time, and back again.

It finds our arrays in any format, `embed_cache.py`'s, and both after clang-format.
"""

import io
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import Refused, refusing
from runner.formats.files import hash_blocks

INCLUDES = {
    "string": ("cstdint", "vector"),
    "vector": ("cstdint", "vector"),
    "array": ("stdalign.h", "stddef.h", "stdint.h"),
    "incbin": ("stddef.h", "stdint.h"),
}
_DECIMALS_A_LINE = 50
# At four characters a byte, far below the 16,380 that MSVC takes in one literal.
_STRING_BYTES_A_LINE = 200
_BLOCK_BYTES = 5000 * _STRING_BYTES_A_LINE
_WIDTH = 4
# `?` could start a trigraph. With none of the others inside a literal, a reader finds its end without parsing it.
_ESCAPED = b'"\\?;{}/'
_DECIMAL = [b"%d," % byte for byte in range(256)]
_LITERAL = [bytes([byte]) if 32 <= byte < 127 and byte not in _ESCAPED else b"\\%03o" % byte for byte in range(256)]
SIZE_SUFFIX = "_size"
# The keywords of C and C++, and what their compilers and the headers that we include may define.
_TAKEN = frozenset(
    """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
    xor xor_eq abort abs assert clock errno exit exp free index linux log main malloc NULL offsetof pow random read
    remove round select signal std stderr stdin stdout system time unix write
    """.split()  # noqa: SIM905
)
_BYTE = rb"(?:std::)?uint8_t"
_START = re.compile(
    # Comments and literals are matched only to skip them.
    rb'//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|"(?:[^"\\\n]|\\.){0,4000}"'
    rb"|\b(?:static\s+)?(?:const\s+)?std::vector\s*<\s*%b\s*>\s+(?P<vector>\w+)\s*=?\s*(?P<lambda>\[\s*\]\s*)?\{"
    rb"|\balignas\s*\(16\)\s*static\s+const\s+%b\s+(?P<array>\w+)\s*\[\s*\]\s*=\s*\{"
    rb"|\bextern\s+const\s+%b\s+(?P<incbin>\w+)\s*\[\s*\]\s*__asm__" % (_BYTE, _BYTE, _BYTE)
)


@dataclass(frozen=True)
class Payload:
    name: str
    # A file is read a block at a time, however large it is.
    content: bytes | Path

    def blocks(self) -> Iterator[bytes]:
        with self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content) as source:
            while block := source.read(_BLOCK_BYTES):
                yield block

    @property
    def size(self) -> int:
        return self.content.stat().st_size if isinstance(self.content, Path) else len(self.content)

    def digest(self) -> str:
        return hash_blocks(self.blocks())[:16]


def data_file(header: Path, name: str, digest: str) -> Path:
    """Where an `incbin` array's bytes are. The hash in the name reaches the source, so ccache sees each change."""
    return header.with_name(f"{header.name}.{name}.{digest}.bin")


def declaration(payload: Payload, kind: str) -> Iterator[bytes]:
    """From its first character to its last semicolon."""
    name = payload.name
    size = f"static const size_t {name}{SIZE_SUFFIX} = {payload.size};"
    if kind == "string":
        # In static storage: a braced list of this size would be copied to the stack.
        yield f'static const std::vector<uint8_t> {name} = [] {{\nstatic const unsigned char bytes[] =\n"'.encode()
        yield from _lines(payload, _LITERAL, _STRING_BYTES_A_LINE, b'"\n"')
        yield b'";\nreturn std::vector<uint8_t>(bytes, bytes + sizeof(bytes) - 1);\n}();'
    elif kind == "vector":
        yield f"static const std::vector<uint8_t> {name} = {{\n".encode()
        yield from _decimals(payload)
        yield b"};"
    elif kind == "array":
        yield f"alignas(16) static const uint8_t {name}[] = {{\n".encode()
        # C has no empty arrays.
        yield from _decimals(payload) if payload.size else [b"0"]
        yield f"}};\n{size}".encode()
    else:
        yield _incbin(name, payload.digest()).encode() + size.encode()


def _incbin(name: str, digest: str) -> str:
    """A COMDAT group, so that the linker keeps one copy. `__FILE__` finds the data wherever the header is moved."""
    symbol = f"embedded_{digest}_{name}"
    lines = [
        f".ifndef {symbol}",
        f'.pushsection .rodata.{symbol},\\"aG\\",%progbits,{symbol},comdat',
        f".weak {symbol}",
        f".hidden {symbol}",
        ".balign 16",
        f"{symbol}:",
        f'.incbin \\"" __FILE__ ".{name}.{digest}.bin\\"',
        ".byte 0",
        ".popsection",
        ".endif",
    ]
    assembly = "\n".join(f'"{line}\\n"' for line in lines)
    return f'extern const uint8_t {name}[] __asm__("{symbol}");\n__asm__(\n{assembly});\n'


def _decimals(payload: Payload) -> Iterator[bytes]:
    held = b""
    for text in _lines(payload, _DECIMAL, _DECIMALS_A_LINE, b"\n"):
        yield held
        held = text
    yield held[:-1]


def _lines(payload: Payload, spellings: list[bytes], per_line: int, line_break: bytes) -> Iterator[bytes]:
    """Four table look-ups spell each byte in four columns, and then the padding is deleted: no loop over bytes."""
    columns = [bytes(column) for column in zip(*(text.ljust(_WIDTH, b"\0") for text in spellings), strict=True)]
    for number, block in enumerate(payload.blocks()):
        padded = bytearray(_WIDTH * len(block))
        for index, column in enumerate(columns):
            padded[index::_WIDTH] = block.translate(column)
        lines = (padded[start : start + _WIDTH * per_line] for start in range(0, len(padded), _WIDTH * per_line))
        if number > 0:
            yield line_break
        yield line_break.join(lines).translate(None, b"\0")


def _decode_numbers(body: bytes) -> bytes:
    """Raises ValueError for anything but a list of bytes."""
    words = re.sub(rb"//[^\n]*|/\*.*?\*/", b" ", body, flags=re.DOTALL).replace(b",", b" ").split()
    return bytes(int(word, 8 if re.fullmatch(rb"0\d+", word) else 0) for word in words)


def _decode_literals(body: bytes) -> bytes:
    """Raises ValueError for an escape that we do not write."""
    text = b"".join(re.findall(rb'"([^"]*)"', body))
    if re.search(rb"\\(?![0-3][0-7]{2})", text):
        raise ValueError("it holds an escape that is not three octal digits")
    return text.decode("unicode_escape").encode("latin-1")


def _identifier(path: Path) -> str:
    name = re.sub(r"[^\x00-\x7f]", lambda found: f"u{ord(found[0]):04x}", path.name.removesuffix(".cache"))
    name = re.sub(r"\W", "_", name)
    is_reserved = name in _TAKEN or re.fullmatch(r"(\d|_[A-Z_]).*|(u?int\w*|size|ptrdiff)_t|", name)
    return f"cache_{name}" if is_reserved else name


def array_names(paths: list[Path]) -> dict[str, Path]:
    names: dict[str, Path] = {}
    for path in paths:
        if names.setdefault(name := _identifier(path), path) != path:
            raise Refused(f"{names[name]} and {path} would both be named {name}: rename one")
    return dict(sorted(names.items()))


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
            if kind == "incbin":
                end = _ENDS[kind].search(text, position)
            else:
                end = _ENDS[kind].match(text, _closing(text, position))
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
    return data_file(header, declaration.name, digest[1].decode())


def content_of(text: Any, declaration: Declaration, header: Path) -> bytes:
    with refusing(f"{header}: cannot read the array {declaration.name}", OSError, ValueError):
        if declaration.kind == "incbin":
            return data_file_of(text, declaration, header).read_bytes()
        decode = _decode_literals if declaration.kind == "string" else _decode_numbers
        return decode(text[declaration.body])[: declaration.size]
