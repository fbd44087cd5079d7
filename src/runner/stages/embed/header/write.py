"""`job=embed_cache`: writing or checking a header."""

import codecs
import filecmp
import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from runner.display.numbers import count
from runner.errors import Failed, Refused
from runner.formats.files import ensure_writable, hash_blocks, hash_path, only_writer, replacing
from runner.process import events
from runner.stages.embed.header import encoding, megengine
from runner.stages.embed.header.encoding import SIZE_SUFFIX, Declaration, Payload
from runner.stages.embed.result import EmbedResult, Item
from runner.stages.embed.settings import EmbedSettings

# g++ copies a vector's braced list to the stack, which is 8 MiB by default.
_SAFE_VECTOR_BYTES = 4 * 2**20
_COPY_BYTES = 2**22
# Looser than reading a header, since `append=false` is also the way out of a damaged one.
_ANY_ARRAY = re.compile(rb"vector<\s*(std::)?uint8_t\s*>\s+\w+\s*=|const uint8_t \w+\[\]")


def write_header(settings: EmbedSettings, output: Path) -> EmbedResult:
    result = EmbedResult(str(output))
    files = encoding.array_names(settings.header_inputs())
    payloads = [_payload(name, path, settings, result) for name, path in files.items()]
    if settings.format == "vector" and any(payload.size > _SAFE_VECTOR_BYTES for payload in payloads):
        result.notes.append("A vector this large can overflow the stack at start-up; embed.format=string cannot.")
    data = {}
    if settings.format == "incbin":
        data = {encoding.data_file(output, array.name, array.digest()): array for array in payloads}
    if not settings.check:
        ensure_writable(output.parent, "the header; embed.output chooses another")
    # Two runs that append to one header would each lose the other's arrays. The folder's lock leaves no file.
    folder = output.resolve().parent
    with only_writer(folder, events.say) if folder.is_dir() else nullcontext(), encoding.mapped(output) as text:
        found = encoding.find_declarations(text, output) if settings.append else []
        if not settings.append and not settings.check and len(text) and not _ANY_ARRAY.search(text):
            raise Refused(f"embed.append=false would replace {output}, which holds no array; remove that file first")
        pieces = _new_text(text if settings.append else b"", found, payloads, settings.format)
        stale = {path: array for path, array in data.items() if not (hash_path(path) or "").startswith(array.digest())}
        if settings.check:
            if stale or hash_blocks(pieces) != hash_path(output):
                raise Failed(f"{output} is out of date; run again without embed.check", result)
            return result
        for path, payload in stale.items():
            _write_if_changed(path, payload.blocks())
        replaced = [array for array in found if array.kind == "incbin" and array.name in files]
        unused = {encoding.data_file_of(text, array, output) for array in replaced} - data.keys()
        result.changed = _write_if_changed(output, pieces) or bool(stale)
    for path in unused:
        path.unlink(missing_ok=True)
    events.produced(output, *data)
    return result


def _payload(name: str, path: Path, settings: EmbedSettings, result: EmbedResult) -> Payload:
    if not path.is_file():
        raise Refused(f"embed.inputs: {path} is not a file")
    payload, detail = Payload(name, path), "raw"
    if not settings.raw:
        data = path.read_bytes()
        try:
            categories, trailing = megengine.parse(data, str(path))
        except Refused as refusal:
            raise Refused(f"{refusal}; embed.raw=true embeds any file as it is") from refusal
        if trailing and not categories:
            raise Refused(f"{path}, offset 4: data follows an empty dump; embed.raw=true embeds any file as it is")
        if settings.strip_platform:
            categories = megengine.strip_devices(categories, settings.on_conflict, str(path))
            data = megengine.serialise(categories)
            if trailing:
                result.notes.append(f"{count(trailing, 'byte')} after the dump in {path.name} left out.")
        payload = Payload(name, data)
        detail = count(sum(len(category.entries) for category in categories), "entry")
    result.items.append(Item(name, payload.size, detail))
    return payload


def _new_text(text: Any, found: list[Declaration], payloads: list[Payload], kind: str) -> Iterator[bytes]:
    """The old text with each array of the same name replaced, and the other arrays added after the last."""
    new = {payload.name: payload for payload in payloads}
    kinds = {**{array.name: array.kind for array in found}, **dict.fromkeys(new, kind)}
    for name in kinds:
        if kinds[name] in ("array", "incbin") and name + SIZE_SUFFIX in kinds:
            raise Refused(f"{name}{SIZE_SUFFIX} would name both an array and the size of {name}: rename one")
    line_break = b"\r\n" if b"\r\n" in text[:4096] else b"\n"

    def spelt(pieces: Iterable[bytes]) -> Iterator[bytes]:
        return (piece.replace(b"\n", line_break) for piece in pieces)

    position = len(codecs.BOM_UTF8) if text[:3] == codecs.BOM_UTF8 else 0
    yield text[:position]
    yield from spelt([_preamble(text, found, kind)])
    last_of: dict[str, Declaration] = {}
    for old in (array for array in found if array.name in new):
        yield from _copy(text, position, old.start)
        # `embed_cache.py` repeats an array on its second run. A repeat under another #if is intended, and stays.
        before = last_of.get(old.name)
        if before is None or text.find(b"\n#", before.end, old.start) >= 0:
            yield from spelt(encoding.declaration(new[old.name], kind))
        position, last_of[old.name] = old.end, old
    if added := [payload for name, payload in new.items() if name not in last_of]:
        place = _place_for_more(text, found)
        yield from _copy(text, position, place)
        if place > 0 and text[place - 1 : place] != b"\n":
            yield line_break
        for payload in added:
            yield line_break
            yield from spelt(encoding.declaration(payload, kind))
            yield line_break
        position = place
    yield from _copy(text, position, len(text))


def _preamble(text: Any, found: list[Declaration], kind: str) -> bytes:
    """A header that holds such arrays already gets its includes from somewhere."""
    if any(encoding.INCLUDES[array.kind] == encoding.INCLUDES[kind] for array in found):
        return b""
    includes = (f"#include <{name}>\n".encode() for name in encoding.INCLUDES[kind])
    opening = text[:_COPY_BYTES]
    missing = b"".join(line for line in includes if line.strip() not in opening)
    return missing if len(text) else b"#pragma once\n\n" + missing


def _place_for_more(text: Any, found: list[Declaration]) -> int:
    """Inside the namespace that the other arrays are in, and the include guard, but under no other condition."""
    guarded = bool(re.search(rb"#ifndef (\w+)\s+#define \1\b", text[: found[0].start if found else len(text)]))
    if not found:
        guard = re.search(rb"(?m)^#endif\b.*\s*\Z", text) if guarded else None
        return guard.start() if guard else len(text)
    rest_of_line = re.compile(rb"[ \t]*(//[^\n]*)?\r?\n").match(text, found[-1].end)
    place = rest_of_line.end() if rest_of_line else found[-1].end
    # The ends of the conditions that are open here, innermost first.
    ends, depth = [place], 0
    for line in re.compile(rb"(?m)^[ \t]*#[ \t]*(if|endif).*\n?").finditer(text, place):
        depth += 1 if line[1] == b"if" else -1
        if depth < 0:
            depth, ends = 0, [*ends, line.end()]
    return int(ends[max(len(ends) - 1 - guarded, 0)])


def _copy(text: Any, start: int, end: int) -> Iterator[bytes]:
    for position in range(start, end, _COPY_BYTES):
        yield text[position : min(position + _COPY_BYTES, end)]
        encoding.release(text)


class _Unchanged(Exception):
    pass


def _write_if_changed(path: Path, pieces: Iterable[bytes]) -> bool:
    """An unchanged file keeps its time stamp, so that nothing is built again."""
    with suppress(_Unchanged), replacing(path) as scratch:
        with scratch.open("wb") as file:
            file.writelines(pieces)
        if path.exists() and filecmp.cmp(path, scratch, shallow=False):
            raise _Unchanged
        return True
    return False
