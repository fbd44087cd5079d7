"""Bytes as C or C++ source, a block at a time, and back again."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from runner.formats.files import hash_blocks
from runner.stages.embed.header.names import SIZE_SUFFIX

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


@dataclass(frozen=True)
class Payload:
    name: str
    # A file is read a block at a time, however large it is.
    content: bytes | Path

    def open(self) -> BinaryIO:
        return self.content.open("rb") if isinstance(self.content, Path) else io.BytesIO(self.content)

    def blocks(self) -> Iterator[bytes]:
        with self.open() as source:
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
    """With no comma after the last."""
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


def decode_numbers(body: bytes) -> bytes:
    """Raises ValueError for anything but a list of bytes."""
    words = re.sub(rb"//[^\n]*|/\*.*?\*/", b" ", body, flags=re.DOTALL).replace(b",", b" ").split()
    return bytes(int(word, 8 if re.fullmatch(rb"0\d+", word) else 0) for word in words)


def decode_literals(body: bytes) -> bytes:
    """Raises ValueError for an escape that we do not write."""
    text = b"".join(re.findall(rb'"([^"]*)"', body))
    if re.search(rb"\\(?![0-3][0-7]{2})", text):
        raise ValueError("it holds an escape that is not three octal digits")
    return text.decode("unicode_escape").encode("latin-1")
