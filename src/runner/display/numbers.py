"""Numbers and a result's fields as people read them. A field's name carries its unit."""

import itertools
import json
import math
import re
from typing import Any

# A rate such as `tokens_per_s` is no time.
_UNIT = re.compile(r"(?<!_per)(?<!_gb)(?<!_tok)_(s|ms|us|pct|gib|bytes)(?=\.|$)")
# In seconds or in bytes.
_SIZE_OF = {"µs": 1e-6, "us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "days": 86400}
_SIZE_OF.update(B=1, bytes=1, KiB=2**10, MiB=2**20, GiB=2**30, gib=2**30)


def unit_of(field: str) -> str:
    match = _UNIT.search(field)
    if field.rpartition(".")[2] == "days":
        return "days"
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
    if unit in ("s", "ms", "us"):
        return duration(value * _SIZE_OF[unit])
    if unit == "days":
        return duration(value * 86400) if value < 2 else f"{value:,.1f} days"
    if unit in ("gib", "bytes"):
        return size(value * 2**30 if unit == "gib" else value)
    if unit == "pct":
        return percent(value)
    return f"{value:,.0f}" if isinstance(value, int) or 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def figures(field: str, values: list[Any]) -> list[str]:
    """All in the unit of the largest, and with as many decimals as the smallest needs."""
    amounts = [value for value in values if type(value) in (int, float) and value >= 0]
    if unit_of(field) not in _SIZE_OF or not any(amounts):
        return [figure(field, value) for value in values]
    unit = figure(field, max(amounts)).split()[1]
    scale = _SIZE_OF[unit_of(field)] / _SIZE_OF[unit]
    smallest = scale * min(filter(None, amounts))
    decimals = 0 if smallest >= 100 or unit == "B" else max(1 - math.floor(math.log10(smallest)), 1)
    return [f"{value * scale:,.{decimals}f} {unit}" if value in amounts else figure(field, value) for value in values]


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


def duration_us(microseconds: float | str | None) -> str:
    """It also takes a cell of a CSV file, which may be empty."""
    return "-" if microseconds is None or microseconds == "" else duration(float(microseconds) / 1e6)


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
