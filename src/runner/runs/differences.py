"""What differs between a recorded run and now: for a replay to say, and for `resume` to decide by."""

import functools
import json
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.errors import Refused
from runner.formats.run_record import CONFIG_FILE, RECORD_FILE, Record, read_record, read_result
from runner.process.interpreter import python_command
from runner.runs import provenance


def differences(label: str, then: Mapping[str, Any] | None, now: Mapping[str, Any] | None) -> list[str]:
    then, now = then or {}, now or {}
    return [
        f"{label}{key} was {then.get(key, 'absent')} and is {now.get(key, 'absent')} now"
        for key in {**then, **now}
        if then.get(key) != now.get(key)
    ]


def changed_inputs(recorded: Mapping[str, str | None], named: Mapping[str, str | None]) -> list[str]:
    """`named` holds the hashes of what the job names today. The record also has the modules that it imported."""
    now = {**provenance.hashes([Path(path) for path in recorded if path not in named]), **named}
    changed = [
        f"{path} {'has changed' if now[path] else 'is gone'}" for path in recorded if now[path] != recorded[path]
    ]
    return changed + [f"{path} is new" for path in named if path not in recorded]


@dataclass(frozen=True)
class Replay:
    directory: Path
    then: dict[str, Any]

    @classmethod
    def of(cls, directory: Path) -> "Replay | None":
        return cls(directory, read_record(directory).provenance) if (directory / RECORD_FILE).is_file() else None

    @classmethod
    def of_config(cls, config: Path, running_in: Path | None) -> "Replay | None":
        is_stored = config.name == CONFIG_FILE and config.parent != running_in
        return cls.of(config.parent) if is_stored else None

    def changes_at_start(self, now: Mapping[str, Any]) -> list[str]:
        found = changed_inputs(self.then.get("inputs", {}), now["inputs"])
        for section, label in (("versions", ""), ("environment", "$"), ("git", "git ")):
            found += differences(label, self.then.get(section), now.get(section))
        found += differences(
            "", *({key: facts.get(key) for key in ("host", "working_dir")} for facts in (self.then, now))
        )
        return [f"not as in the run replayed: {change}" for change in found]

    def changes_in(self, section: str, facts: Mapping[str, Any]) -> list[str]:
        """For what only the child can see. Inputs were compared at the start."""
        then = {key: value for key, value in self.then.get(section, {}).items() if key in facts}
        found = differences(f"{section} ", then, facts) if then and section != "inputs" else []
        return [f"not as in the run replayed: {change}" for change in found]


def why_not_reusable(
    directory: Path, record: Record, now: Mapping[str, Any], device: "DeviceQuery | None"
) -> str | None:
    """None if the finished job in `directory` is still valid. `now` is the provenance that it would get today."""
    then = record.provenance
    if record.status != "ok":
        return f"it {'was interrupted' if record.status == 'interrupted' else record.status}"
    if (read_result(directory) or {}).get("budget_used_up"):
        return "its budget ended before its work did"
    if then.get("config_sha256") != now["config_sha256"]:
        return "its config has changed"
    found = changed_inputs(then.get("inputs", {}), now["inputs"]) + differences(
        "", then.get("versions"), now["versions"]
    )
    found += [f"its output {path} is gone" for path in record.outputs if not (directory / path).exists()]
    if not found and device and "device" in then:
        here = _probe(device) or {}
        found = differences("device ", then["device"], {key: here.get(key) for key in then["device"]})
    return found[0] if found else None


@dataclass(frozen=True)
class DeviceQuery:
    backend: str
    index: int
    environment: tuple[tuple[str, str], ...]


@functools.cache
def _probe(device: DeviceQuery) -> Any:
    """Asks a child, since this process never imports torch."""
    command = python_command("runner.workload.hardware", json.dumps({"backend": device.backend, "index": device.index}))
    answer = subprocess.run(command, env=dict(device.environment), capture_output=True, text=True, errors="replace")
    if answer.returncode:
        raise Refused(f"cannot tell which device is here: {(answer.stderr.strip().splitlines() or ['no answer'])[-1]}")
    return json.loads(answer.stdout.splitlines()[-1])
