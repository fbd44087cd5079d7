"""Reads the convolution problems in a `MIOPEN_ENABLE_LOGGING_CMD` log, a find-db, or the miss log of `exec`."""

import functools
import gzip
import io
import json
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from runner.backends.rocm.keys import DEFAULT_LAYOUTS, ConvProblem
from runner.errors import Refused, refusing

# Ranks that share a log can write two commands on one line. No option has a capital M, so that letter ends a command.
_COMMAND = re.compile(r"""(?:MIOpenDriver(?:\.exe)?["']?\s+|^[\s"']*)conv(\w*)\s+(-[^M]*)""")
_KEY = re.compile(r"\s*(\d+-\d+-\d+-[\w-]*x[\w-]*)\s*(?:calls=(\d{1,18})|=|$)")
_OPTION = re.compile(r"(?<!\S)--?([A-Za-z_]+)[\s=]+(\w{1,10})\b")
MAX_LINE = 10_000_000
_GZIP_MAGIC = b"\x1f\x8b"
_TYPES = {"": "FP32", "fp16": "FP16", "bfp16": "BF16"}
_LONG_OPTIONS = {
    "n": "batchsize",
    "c": "in_channels",
    "k": "out_channels",
    "H": "in_h",
    "W": "in_w",
    "y": "fil_h",
    "x": "fil_w",
    "p": "pad_h",
    "q": "pad_w",
    "u": "conv_stride_h",
    "v": "conv_stride_w",
    "l": "dilation_h",
    "j": "dilation_w",
    "Y": "trans_output_pad_h",
    "X": "trans_output_pad_w",
    "m": "mode",
    "g": "group_count",
    "F": "forw",
    "I": "in_layout",
    "f": "fil_layout",
    "O": "out_layout",
    "_": "spatial_dim",
}
# The bits of `--forw`. A transposed convolution is a plain one that runs backwards.
_DIRECTIONS = {1: "F", 2: "B", 4: "W"}
_TRANSPOSED_DIRECTIONS = {1: "B", 2: "F", 4: "W"}


@dataclass(frozen=True)
class Problems:
    # How often each one is named.
    calls: Counter[ConvProblem]
    unreadable_lines: int


def read_problems(path: Path) -> Problems | None:
    """None if the file is of another kind, such as a table of shapes."""
    if not path.is_file():
        return None
    return _read(path, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=1)
def _read(path: Path, _modified_ns: int) -> Problems | None:
    with refusing(f"cannot read {path}", OSError, EOFError, zlib.error), path.open("rb") as file:
        compressed = file.peek(2).startswith(_GZIP_MAGIC)
        content = gzip.GzipFile(fileobj=file) if compressed else file
        encoding = json.detect_encoding(content.peek(4))
        return _parse(io.TextIOWrapper(content, encoding, errors="replace"), path)


def _parse(text: io.TextIOWrapper, path: Path) -> Problems | None:
    commands: Counter[tuple[str, str]] = Counter()
    calls: Counter[ConvProblem] = Counter()
    unreadable = 0
    is_log = False
    while line := text.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise Refused(f"{path} has a line of more than {MAX_LINE:,} characters, which is the limit")
        is_log = is_log or "MIOpenDriver" in line or "MIOpen(" in line
        if found := _KEY.match(line):
            try:
                calls[ConvProblem.parse(found[1])] += int(found[2] or 1)
            except ValueError:
                unreadable += 1
        elif "conv" in line:
            commands.update(_COMMAND.findall(line))
    for (type_suffix, arguments), times in commands.items():
        try:
            calls.update(dict.fromkeys(from_command(type_suffix, arguments), times))
        except (ValueError, KeyError, ZeroDivisionError):
            # Ranks that share a log also cut each other's lines short.
            unreadable += times
    if calls or unreadable:
        return Problems(calls, unreadable)
    if is_log:
        raise Refused(f"{path} names no convolution; MIOPEN_ENABLE_LOGGING_CMD=1 makes a program log them")
    return None


def from_command(type_suffix: str, arguments: str) -> list[ConvProblem]:
    """One problem for each direction that a MIOpenDriver command asks for."""
    options = {_LONG_OPTIONS.get(name, name): value for name, value in _OPTION.findall(arguments)}
    axes = "dhw" if options.get("spatial_dim") == "3" else "hw"

    def sizes(prefix: str, default: int | str = "") -> tuple[int, ...]:
        """Raises if an option that has no default is missing."""
        return tuple(int(options.get(f"{prefix}_{axis}", default)) for axis in axes)

    transposed = options.get("mode") == "trans"
    default_layout = DEFAULT_LAYOUTS[len(axes)]
    layouts = [options.get(f"{tensor}_layout", default_layout) for tensor in ("in", "fil", "out")]
    call = ConvProblem(
        in_channels=int(options["in_channels"]),
        in_size=sizes("in"),
        kernel=sizes("fil"),
        out_channels=int(options["out_channels"]),
        out_size=(),
        batch=int(options["batchsize"]),
        padding=sizes("pad", 0),
        stride=sizes("conv_stride", 1),
        dilation=sizes("dilation", 1),
        bias=0,
        layout=default_layout if set(layouts) == {default_layout} else "-".join(layouts),
        dtype=_TYPES.get(type_suffix, type_suffix.upper()),
        direction="B" if transposed else "F",
        groups=int(options.get("group_count", 1)),
    ).with_out_size(sizes("trans_output_pad", 0))
    # 0 asks for all directions.
    asked = int(options["forw"]) or sum(_DIRECTIONS)
    directions = _TRANSPOSED_DIRECTIONS if transposed else _DIRECTIONS
    return [call.in_direction(letter) for bit, letter in directions.items() if asked & bit]
