"""A result's fields as people read them. A field's name carries its unit."""

import itertools
import json
import re
from typing import Any

from runner.display.units import duration, percent

_UNIT = re.compile(r"_(s|us|pct|gib|bytes)(?=\.|$)")


def unit_of(field: str) -> str:
    match = _UNIT.search(field)
    return match[1] if match else ""


def title_of(field: str) -> str:
    words = re.split(r"[._]", _UNIT.sub("", field))
    return " ".join(word for word, _ in itertools.groupby(words))


def figure(field: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return setting(value)
    unit = unit_of(field)
    if unit in ("s", "us"):
        return duration(value if unit == "s" else value / 1e6)
    if field.rpartition(".")[2] == "days" and value < 2:
        return duration(value * 86400)
    if unit in ("gib", "bytes"):
        return size(value * 2**30 if unit == "gib" else value)
    if unit == "pct":
        return percent(value)
    return f"{value:,.0f}" if isinstance(value, int) or 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def size(number_of_bytes: float) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if number_of_bytes >= 2**power:
            return f"{number_of_bytes / 2**power:.1f} {unit}"
    return f"{number_of_bytes:.0f} B"


def setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
