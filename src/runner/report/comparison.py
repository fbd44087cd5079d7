"""`compare`: what differs between runs, side by side."""

from collections.abc import Callable, Iterator
from typing import Any

from runner.display.blocks import Block, Paragraph, Table
from runner.display.numbers import figure, setting
from runner.display.run_files import RunFiles, flatten

_COMPARED = ("versions", "device", "environment", "inputs", "hub_revisions", "git", "host")
_HASH_SHOWN = 12


def compare(runs: list[RunFiles], names: list[str]) -> Iterator[Block]:
    sections: list[tuple[str, Callable[[RunFiles], Any], Callable[[str, Any], str]]] = [
        ("Settings", lambda run: run.config, lambda _, value: setting(value)),
        ("Versions, device and inputs", _provenance, _fact),
        ("Results", _results, figure),
    ]
    for title, read, show in sections:
        values = [flatten(read(run)) for run in runs]
        keys = dict.fromkeys(key for run_values in values for key in run_values)
        rows = [
            [key, *(show(key, run_values[key]) if key in run_values else "-" for run_values in values)]
            for key in keys
            if any(run_values.get(key) != values[0].get(key) for run_values in values)
        ]
        yield Table(["", *names], rows, title) if rows else Paragraph(f"{title}: the same.")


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
    fields = flatten(run.result)
    return {"status": run.record.status, "duration_s": run.record.duration_s, **fields}
