"""Where a run's directory goes unless the user chooses one, and finding it again."""

import os
import re
from datetime import datetime
from pathlib import Path

from runner.errors import Refused
from runner.formats.files import absolute
from runner.formats.run_record import CONFIG_FILE, RECORD_FILE

LATEST = "latest"


def outputs_root() -> Path:
    return absolute("outputs")


def new_run_path(name: str) -> Path:
    now = datetime.now()
    day = outputs_root() / f"{now:%Y-%m-%d}"
    if os.access(day, os.F_OK) and not os.access(day, os.W_OK):
        # In a shared outputs/, the day's folder belongs to whoever came first.
        day = day.with_name(f"{day.name}_user{os.getuid()}")
    label = re.sub(r"[^\w.-]+", "_", name)[:60]
    # The random suffix keeps apart runs that start in the same second, on one machine or on several.
    return day / f"{now:%H-%M-%S}_{label}_{os.urandom(4).hex()}"


def list_runs(root: Path) -> list[Path]:
    """Runs under `root`, without their steps and points."""
    runs = []
    for folder, children, files in os.walk(root):
        if RECORD_FILE in files:
            runs.append(Path(folder))
            children.clear()
    return sorted(runs)


def find_run(word: str) -> Path:
    """By its path, as `latest`, or by the end of its name. `/<step>` or `/<point>` may follow the last two."""
    path = absolute(word)
    path = path.parent if path.name in (RECORD_FILE, CONFIG_FILE) else path
    if (path / RECORD_FILE).is_file():
        return path.resolve()
    head, _, part = word.partition("/")
    if head == LATEST:
        matches = [outputs_root() / LATEST] if (outputs_root() / LATEST).exists() else []
    else:
        matches = [run for run in list_runs(outputs_root()) if head and run.name.endswith(head)]
    if len(matches) > 1:
        raise Refused(
            f"'{head}' ends the names of {len(matches)} runs, such as {matches[0].name} and {matches[1].name}"
        )
    if not matches or not (matches[0] / part / RECORD_FILE).is_file():
        raise Refused(f"there is no run '{word}', here or under {outputs_root()}; `python -m runner runs` lists them")
    return (matches[0] / part).resolve()
