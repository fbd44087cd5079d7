"""The embed stage: one of its four tasks. Three have their own files, and `inspect`, which reads any kind, is here."""

import os
import struct
from collections import Counter
from pathlib import Path

from runner.display.numbers import count
from runner.errors import Refused
from runner.formats.files import csv_text, ensure_writable, replacing, write_text
from runner.process import events
from runner.stages.embed.bundle.archive import read_bundle
from runner.stages.embed.bundle.create import bundle
from runner.stages.embed.bundle.restore import restore
from runner.stages.embed.header.encoding import content_of, find_declarations, mapped
from runner.stages.embed.header.megengine import parse, readable
from runner.stages.embed.header.write import write_header
from runner.stages.embed.result import EmbedResult, Item
from runner.stages.embed.settings import DEFAULT_OUTPUTS, EmbedJob, EmbedSettings


def run(job: EmbedJob, run_dir: Path) -> EmbedResult:
    settings = job.embed
    output = job.output_file()
    if settings.task == "header":
        return write_header(settings, output or run_dir / DEFAULT_OUTPUTS["header"])
    if settings.task == "bundle":
        return bundle(job, output or run_dir / DEFAULT_OUTPUTS["bundle"])
    return restore(job) if settings.task == "restore" else inspect(settings, output)


def inspect(settings: EmbedSettings, output: Path | None) -> EmbedResult:
    """`job=inspect_cache`: what a dump, header or bundle holds, and extracting it."""
    result = EmbedResult(str(output) if output else None, changed=output is not None)
    if output:
        ensure_writable(output, "what is extracted; embed.output chooses another")
        if any(output.iterdir()):
            raise Refused(f"embed.output: {output} is not empty; job=restore_cache merges a bundle into a cache")
        events.produced(output)
    files = settings.header_inputs()
    have_distinct_names = len({file.name for file in files}) == len(files)
    for path in files:
        name = path.name if have_distinct_names else os.path.relpath(path, os.path.commonpath(files))
        folder = output and (output / name if len(files) > 1 else output)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        with path.open("rb") as file:
            opening = file.read(4096)
        # A dump's first bytes are a small count, and no text holds a NUL.
        look = _bundle if opening.startswith(b"\x1f\x8b\x08") else _dump if b"\0" in opening or not opening else _header
        for item in look(path, folder, result):
            result.items.append(Item(f"{name}: {item.name}", item.size_bytes, item.detail) if len(files) > 1 else item)
    return result


def _bundle(path: Path, folder: Path | None, result: EmbedResult) -> list[Item]:
    manifest = read_bundle(path)
    result.fingerprint = manifest.fingerprint
    return (read_bundle(path, folder) if folder else manifest).items()


def _dump(path: Path, folder: Path | None, result: EmbedResult) -> list[Item]:
    categories, trailing = parse(path.read_bytes(), str(path))
    if trailing:
        result.notes.append(f"{trailing:,} bytes follow the dump in {path.name}, which MegEngine ignores.")
    if folder:
        rows: list[list[object]] = [["category", "key_hex", "value_hex", "cost_us"]]
        for name, entries in categories:
            rows += [[readable(name), key.hex(), value.hex(), _cost_us(name, value)] for key, value in entries]
        write_text(folder / "entries.csv", csv_text(rows))
    items = []
    for name, entries in categories:
        size_bytes = sum(len(key) + len(value) for key, value in entries)
        items.append(Item(readable(name), size_bytes, count(len(entries), "entry")))
    return items


def _cost_us(category: bytes, value: bytes) -> float | None:
    is_cost = category.startswith(b"layout_transform_profile") and len(value) == 4
    return struct.unpack("<f", value)[0] if is_cost else None


def _header(path: Path, folder: Path | None, result: EmbedResult) -> list[Item]:
    items, seen = [], Counter[str]()
    with mapped(path) as text:
        for declaration in find_declarations(text, path):
            content = content_of(text, declaration, path)
            try:
                categories = parse(content, "its content")[0]
                holds = f"a dump of {count(sum(len(entries) for _, entries in categories), 'entry')}"
            except Refused:
                holds = "not a whole dump"
            items.append(Item(declaration.name, len(content), f"{declaration.kind}, {holds}"))
            if folder:
                # A header may define one array several times, under different conditions.
                seen[declaration.name] += 1
                number = f".{seen[declaration.name]}" if seen[declaration.name] > 1 else ""
                with replacing(folder / f"{declaration.name}{number}.cache") as scratch:
                    scratch.write_bytes(content)
    if not items:
        raise Refused(f"{path} is no dump, no bundle, and no header with arrays")
    return items
