"""Taking a directory for a run."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from runner.errors import Refused
from runner.formats.files import ensure_writable
from runner.formats.run_paths import LATEST, outputs_root
from runner.formats.run_record import RECORD_FILE, take_lock
from runner.runs.after_kill import clean_up


def claim_directory(directory: Path, planned: Iterable[Path]) -> BinaryIO:
    """Returns the directory's lock. `planned` are the paths that the run may write, and none of them may exist."""
    planned = list(planned)
    refuse_if_taken(directory, planned)
    ensure_writable(directory, "the run's directory; hydra.run.dir chooses another")
    lock = take_lock(directory)
    try:
        # Another run may have come and gone meanwhile.
        refuse_if_taken(directory, planned)
    except Refused:
        lock.close()
        raise
    return lock


def refuse_if_taken(directory: Path, planned: Iterable[Path]) -> None:
    for path in planned:
        if os.path.lexists(path):
            advice = ", or resume that run" if (directory / RECORD_FILE).exists() else ""
            raise Refused(f"{path} exists and would be overwritten: choose another directory{advice}")
        if blocker := next((parent for parent in path.parents if os.path.isfile(parent)), None):  # noqa: PTH113
            raise Refused(f"cannot write to {path.parent}: the file {blocker} is in the way")


def point_latest_at(directory: Path) -> str | None:
    """Returns a warning if the link stays as it is."""
    root = outputs_root()
    link = root / LATEST
    # A run in a directory that the user chose does not create outputs/.
    if not os.access(root, os.W_OK) or (os.path.lexists(link) and not link.is_symlink()):
        return None
    if os.access(link, os.W_OK):
        # The run before may have been killed, and nobody else will write into its directory.
        clean_up(link.resolve())
    # Relative, so that the link survives a move of outputs/ and a mount in a container.
    scratch = root / f".{LATEST}.{os.urandom(4).hex()}"
    scratch.symlink_to(directory.relative_to(root) if directory.is_relative_to(root) else directory)
    try:
        scratch.replace(link)
    except PermissionError:
        scratch.unlink()
        return f"{link} belongs to another user and still points at their run; name this run by its directory"
    return None
