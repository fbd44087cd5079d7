"""A run's files, read once for whatever is to be drawn from them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from runner.errors import Refused, refusing
from runner.formats.files import read_csv
from runner.formats.run_record import CONFIG_FILE, RECORD_FILE, Record, read_record, read_result

NOT_STARTED = "not started"


@dataclass(frozen=True)
class RunFiles:
    directory: Path
    record: Record
    config: dict[str, Any]
    result: dict[str, Any]

    def parts(self) -> dict[str, "RunFiles | None"]:
        """A recipe's steps or a sweep's points by folder name, with None for those that have not started."""
        numbers = map(str, range(len(self.config.get("points", ()))))
        names = self.config.get("steps") or self.config.get("subdirs") or numbers
        folders = {name: self.directory / name for name in names}
        return {name: read_run(folder) if (folder / RECORD_FILE).exists() else None for name, folder in folders.items()}

    def table(self, name: str) -> list[dict[str, str]]:
        """No rows if the run left no such file."""
        return read_csv(self.directory / name) if (self.directory / name).exists() else []


def read_run(directory: Path, record: Record | None = None) -> RunFiles:
    with refusing(f"cannot read {directory / CONFIG_FILE}", OSError, yaml.YAMLError):
        config = yaml.load((directory / CONFIG_FILE).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    if not isinstance(config, dict):
        raise Refused(f"{directory / CONFIG_FILE} holds no settings")
    return RunFiles(directory, record or read_record(directory), config, read_result(directory) or {})


def flatten(data: Any, prefix: str = "") -> dict[str, Any]:
    """Values by dotted path. A list of plain values stays one value."""
    nested = isinstance(data, dict) or (isinstance(data, list) and any(isinstance(item, dict) for item in data))
    if not nested:
        return {prefix: data}
    items = data.items() if isinstance(data, dict) else enumerate(data)
    return {path: leaf for key, value in items for path, leaf in flatten(value, f"{prefix}.{key}".lstrip(".")).items()}
