"""MegEngine's cache dumps: little-endian counts and lengths, with no magic number and no checksum."""

import io
import re
import struct
from typing import Literal, NamedTuple

from runner.errors import Refused

OnConflict = Literal["error", "first", "last"]
# Only layout costs may lose their device. Fast-run and JIT entries would never be found again.
_LAYOUT_DEVICE = re.compile(rb"(layout_transform_profile:plat=cuda);dev=.*", re.DOTALL)
_LONGEST_NAME = 255


class Category(NamedTuple):
    name: bytes
    entries: list[tuple[bytes, bytes]]


def parse(data: bytes, source: str) -> tuple[list[Category], int]:
    """The categories, and the number of bytes after them, which MegEngine's own writer can leave."""
    stream = io.BytesIO(data)

    def refusal(at: int, problem: str) -> Refused:
        return Refused(f"{source}, offset {at}: {problem}, so this is not a whole MegEngine dump")

    def number(what: str, bytes_each: int) -> int:
        offset = stream.tell()
        left = len(data) - offset - 4
        if left < 0:
            raise refusal(offset, f"it ends before {what}")
        value = int.from_bytes(stream.read(4), "little")
        if value * bytes_each > left:
            raise refusal(offset, f"{what} is {value:,}, with {left:,} bytes left")
        return value

    def text(what: str) -> bytes:
        return stream.read(number(f"the length of {what}", 1))

    categories = []
    for _ in range(number("the number of categories", 8)):
        name = text("a category's name")
        if len(name) > _LONGEST_NAME or b"\0" in name:
            start = stream.tell() - len(name)
            raise refusal(start, f"a category's name holds a NUL or is over {_LONGEST_NAME} bytes long")
        entries = []
        for _ in range(number("the number of entries", 8)):
            entries.append((text("a key"), text("a value")))
            if not entries[-1][1]:
                raise refusal(stream.tell() - 4, "a value is empty")
        categories.append(Category(name, entries))
    return categories, len(data) - stream.tell()


def serialise(categories: list[Category]) -> bytes:
    parts = [struct.pack("<I", len(categories))]
    for name, entries in categories:
        parts += [struct.pack("<I", len(name)), name, struct.pack("<I", len(entries))]
        parts += [part for entry in entries for text in entry for part in (struct.pack("<I", len(text)), text)]
    return b"".join(parts)


def strip_devices(categories: list[Category], on_conflict: OnConflict, source: str) -> list[Category]:
    """Merges the categories that become one. An entry keeps the place where its key first stood."""
    # As the loader reads it: a device's last value for a key is the one that counts.
    by_device: dict[bytes, dict[bytes, bytes]] = {}
    for name, entries in categories:
        by_device.setdefault(name, {}).update(entries)
    merged: dict[bytes, dict[bytes, tuple[bytes, bytes]]] = {}
    for name, values in by_device.items():
        stripped = _LAYOUT_DEVICE.fullmatch(name)
        kept = merged.setdefault(stripped[1] if stripped else name, {})
        for key, value in values.items():
            earlier, owner = kept.setdefault(key, (value, name))
            if earlier != value and on_conflict == "error":
                conflict = f"'{readable(owner)}' and '{readable(name)}' disagree on the key '{readable(key)[:80]}'"
                raise Refused(f"{source}: {conflict}; embed.on_conflict=first or last picks one")
            if on_conflict == "last":
                kept[key] = (value, name)
    return [Category(name, [(key, value) for key, (value, _) in kept.items()]) for name, kept in merged.items()]


def readable(text: bytes) -> str:
    return repr(text)[2:-1]
