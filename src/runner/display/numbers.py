"""Numbers and a result's fields as people read them. A field's name carries its unit."""

import itertools
import json
import re
from typing import Any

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


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def count(number: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("ss") else f"{noun}s"
    if noun.endswith("ry"):
        plural = f"{noun[:-1]}ies"
    return f"{number:,} {noun if number == 1 else plural}"


def percent(share_pct: float) -> str:
    """Only an exact 100 is shown as 100%, and only an exact 0 as 0%, so rounding hides no gap."""
    if share_pct in (0, 100):
        return f"{share_pct:.0f}%"
    if share_pct < 0:
        return f"-{percent(-share_pct)}"
    if share_pct > 100:
        return f"{max(share_pct, 101):,.0f}%"
    return f"{min(share_pct, 99.9):.3g}%" if share_pct >= 1 else f"{max(share_pct, 0.01):.2f}%"
