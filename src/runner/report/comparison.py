"""`compare`: what differs between runs, side by side."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from runner.display.blocks import Block, Paragraph, Table
from runner.display.numbers import figure, setting, unit_of
from runner.display.run_files import RunFiles, flatten

_COMPARED = ("versions", "device", "environment", "inputs", "hub_revisions", "git", "host")
_HASH_SHOWN = 12
_DETAIL = re.compile(
    r"(^|\.)(ranks|findings|changes|notes|stages|traces|framework_settings|alternatives)(\.|$)|_(low|high)(_|$)"
)


def compare_runs(runs: list[RunFiles], names: list[str]) -> Iterator[Block]:
    sections: list[tuple[str, Callable[[RunFiles], Any], Callable[[str, Any], str]]] = [
        ("Settings", lambda run: run.config, lambda _, value: setting(value)),
        ("Versions, device and inputs", _provenance, _fact),
        ("Results, with their ratio to the first run's", _results, figure),
    ]
    for title, read, show in sections:
        values = [flatten(read(run)) for run in runs]
        keys = dict.fromkeys(key for run_values in values for key in run_values)
        rows = [
            [key, *(_cell(key, run_values, values[0], show) for run_values in values)]
            for key in keys
            if any(run_values.get(key) != values[0].get(key) for run_values in values)
        ]
        yield Table(["", *names], rows, title) if rows else Paragraph(f"{title.partition(', with')[0]}: the same.")


def _cell(key: str, values: dict[str, Any], first: dict[str, Any], show: Callable[[str, Any], str]) -> str:
    if key not in values:
        return "-"
    pair = (values[key], first.get(key, 0))
    are_amounts = all(type(value) in (int, float) and value > 0 for value in pair) and unit_of(key) != "pct"
    ratio = f" ({values[key] / first[key]:.2f}×)" if show is figure and are_amounts and values is not first else ""
    return show(key, values[key]) + ratio


def _provenance(run: RunFiles) -> dict[str, Any]:
    """A recipe's steps and a sweep's points know the device and the inputs."""
    facts = {name: run.record.provenance.get(name) or {} for name in _COMPARED}
    for part in filter(None, run.parts().values()):
        for name, found in _provenance(part).items():
            facts[name] = {**facts[name], **found} if isinstance(found, dict) else facts[name]
    return facts


def _fact(key: str, value: Any) -> str:
    return setting(value)[:_HASH_SHOWN] if key.startswith(("inputs", "git", "hub")) else setting(value)


def _results(run: RunFiles) -> dict[str, Any]:
    """Without the long lists and the ends of ranges, which each run's own report shows."""
    fields = {key: value for key, value in flatten(run.result).items() if not _DETAIL.search(key)}
    return {"status": run.record.status, "duration_s": run.record.duration_s, **fields}
