"""Adds up the counters that the processes of a command under `exec` have written."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any


def read_counters(folder: Path) -> Counter[tuple[Any, ...]]:
    totals: Counter[tuple[Any, ...]] = Counter()
    for path in folder.iterdir():
        # A process may be making the file just now.
        if content := path.read_bytes():
            totals[tuple(json.loads(content[8:]))] += int.from_bytes(content[:8], sys.byteorder)
    return totals


def call_report(folder: Path) -> dict[str, Any]:
    modules: dict[str, dict[str, Any]] = {}
    for (kind, *name), calls in read_counters(folder).most_common():
        if kind != "calls":
            continue
        class_name, reason = name
        module = modules.setdefault(class_name, {"package_calls": 0, "eager_calls": 0, "reasons": {}})
        module["eager_calls" if reason else "package_calls"] += calls
        if reason:
            module["reasons"][reason] = calls
    totals = {field: sum(module[field] for module in modules.values()) for field in ("package_calls", "eager_calls")}
    return {"format": 1, **totals, "modules": dict(sorted(modules.items()))}
