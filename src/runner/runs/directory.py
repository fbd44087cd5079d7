"""Making a run's directory, and finding it again."""

import os
import re
from datetime import datetime
from pathlib import Path

from runner.errors import Refused
from runner.formats.files import absolute, ensure_writable
from runner.formats.run_record import CONFIG_FILE, RECORD_FILE

LATEST = "latest"


def outputs_root() -> Path:
    return absolute("outputs")


def create_run_directory(name: str, chosen: Path | None) -> Path:
    now = datetime.now()
    label = re.sub(r"[^\w.-]+", "_", name)[:60]
    # The random suffix keeps apart runs that start in the same second, on one machine or on several.
    directory = chosen or outputs_root() / f"{now:%Y-%m-%d}" / f"{now:%H-%M-%S}_{label}_{os.urandom(4).hex()}"
    ensure_writable(directory, "the run's directory; hydra.run.dir chooses another")
    for taken in (directory / RECORD_FILE, directory / CONFIG_FILE):
        if taken.exists():
            raise Refused(f"{taken} exists and would be overwritten: choose another directory, or resume that run")
    return directory


def point_latest_at(directory: Path) -> None:
    root = outputs_root()
    link = root / LATEST
    # A run in a directory that the user chose does not create outputs/.
    if not os.access(root, os.W_OK) or (link.exists() and not link.is_symlink()):
        return
    # Relative, so that the link survives a move of outputs/ and a mount in a container.
    scratch = root / f".{LATEST}.{os.urandom(4).hex()}"
    scratch.symlink_to(directory.relative_to(root) if directory.is_relative_to(root) else directory)
    scratch.replace(link)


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
