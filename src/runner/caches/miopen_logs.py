"""The convolution problems that a find-db or a `MIOPEN_ENABLE_LOGGING_CMD` log names."""

import functools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from runner.caches.miopen_keys import DEFAULT_LAYOUTS, ConvProblem
from runner.errors import Refused

_COMMAND = re.compile(r"MIOpenDriver(?:\.exe)? +conv(\w*) +(-.*)")
_KEY = re.compile(r"\s*(\d+-\d+-\d+-[\w-]*x[\w-]*)\s*(=|$)")
_TYPES = {"": "FP32", "fp16": "FP16", "bfp16": "BF16"}
# For depth, height and width.
_FLAGS = {
    "size": ("in_d", "H", "W"),
    "kernel": ("fil_d", "y", "x"),
    "padding": ("pad_d", "p", "q"),
    "stride": ("conv_stride_d", "u", "v"),
    "dilation": ("dilation_d", "l", "j"),
    "output_padding": ("trans_output_pad_d", "Y", "X"),
}
_DEFAULTS = {"padding": 0, "stride": 1, "dilation": 1, "output_padding": 0}
_DIRECTIONS = {1: "F", 2: "B", 4: "W"}


@dataclass(frozen=True)
class Problems:
    # How often each one is named.
    calls: Counter[ConvProblem]
    unreadable_lines: int


def read_problems(path: Path) -> Problems | None:
    """None if the file names no convolution, as a table does not."""
    return _read(path, path.stat().st_mtime_ns) if path.is_file() else None


@functools.lru_cache(maxsize=1)
def _read(path: Path, _changed: int) -> Problems | None:
    named: Counter[tuple[str, ...]] = Counter()
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            for line in lines:
                if "x" in line and (found := _COMMAND.search(line) or _KEY.match(line)):
                    named[found.groups() if found.re is _COMMAND else found.groups()[:1]] += 1
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from error
    calls: Counter[ConvProblem] = Counter()
    unreadable = 0
    for parts, times in named.items():
        try:
            calls.update(dict.fromkeys(from_command(*parts) if len(parts) == 2 else [ConvProblem.parse(*parts)], times))
        except (ValueError, KeyError, ZeroDivisionError):
            # Ranks that share a log cut into each other's lines.
            unreadable += times
    return Problems(calls, unreadable) if named else None


def from_command(type_suffix: str, arguments: str) -> list[ConvProblem]:
    """One problem for each direction that the command asks for."""
    flags = dict(re.findall(r"(?<!\S)--?([A-Za-z_]+)[ =]+(\w{1,10})\b", arguments))
    dimensions = 3 if flags.get("spatial_dim") == "3" else 2
    size, kernel, padding, stride, dilation, extra = (
        tuple(
            int(flags[flag] if name not in _DEFAULTS else flags.get(flag, _DEFAULTS[name]))
            for flag in own[-dimensions:]
        )
        for name, own in _FLAGS.items()
    )
    transposed = flags.get("m") == "trans"
    reach = [step * (width - 1) + 1 - 2 * pad for step, width, pad in zip(dilation, kernel, padding, strict=True)]
    out_size = tuple(
        (length - 1) * step + span + more if transposed else (length - span) // step + 1
        for length, step, span, more in zip(size, stride, reach, extra, strict=True)
    )
    layouts = [flags.get(f"{tensor}_layout", DEFAULT_LAYOUTS[dimensions]) for tensor in ("in", "fil", "out")]
    layout = layouts[0] if set(layouts) == {DEFAULT_LAYOUTS[dimensions]} else "-".join(layouts)
    # A transposed convolution is a plain one run backwards.
    ends = [(int(flags["c"]), size), (int(flags["k"]), out_size)][:: -1 if transposed else 1]
    asked = int(flags["F"]) or sum(_DIRECTIONS)
    problems = []
    for direction in (letter for bit, letter in _DIRECTIONS.items() if asked & bit):
        letter = direction.translate(str.maketrans("FB", "BF")) if transposed else direction
        (channels, lengths), (out_channels, out_lengths) = ends if letter == "F" else ends[::-1]
        geometry = (channels, lengths, kernel, out_channels, out_lengths, int(flags["n"]), padding, stride, dilation)
        problems.append(
            ConvProblem(
                *geometry, 0, layout, _TYPES.get(type_suffix, type_suffix.upper()), letter, int(flags.get("g", 1))
            )
        )
    return problems
