"""Taking a directory for a run, and tidying it. After a kill, that is done when the run is next looked at."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from runner.display import terminal
from runner.display.numbers import count
from runner.display.shell_lines import short_path
from runner.errors import Refused
from runner.formats.files import ensure_writable
from runner.formats.journal import KEPT_FOLDER, UNSAID_FILE, Journal
from runner.formats.put_back import first_doubts, put_back_if_left
from runner.formats.run_record import LATEST, RECORD_FILE, is_locked, outputs_root, read_record, take_lock
from runner.formats.scratch import remove_leftovers
from runner.process.descendants import end_processes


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


def clean_up(directory: Path) -> None:
    records = [*directory.glob(f"*/{RECORD_FILE}"), *directory.glob(f"*/*/{RECORD_FILE}")]
    for part in (directory, *(record.parent for record in records)):
        if os.access(part, os.W_OK):
            remove_leftovers(part)
            _put_files_back(part)


def _put_files_back(directory: Path) -> None:
    if is_locked(directory):
        return
    if Journal(directory).is_ours():
        end_processes(read_record(directory).process["mark"], None, grace_s=0)
    for doubt in first_doubts(finish_files(directory)):
        terminal.warn(f"after a killed run: {doubt}")


def finish_files(directory: Path) -> list[str]:
    """Puts back what the run's own processes could not. Returns why the user's files may not be as they were."""
    doubts: list[str] = []
    if restored := put_back_if_left(directory):
        doubts += restored.doubts.values()
        if restored.put_back:
            terminal.warn(f"put back {count(restored.put_back, 'file')} that the script had changed")
        if restored.moved:
            terminal.warn(f"what the script wrote is in {short_path(directory / KEPT_FOLDER)}")
    with suppress(FileNotFoundError):
        doubts += (directory / UNSAID_FILE).read_text(encoding="utf-8").splitlines()
        (directory / UNSAID_FILE).unlink()
    return list(dict.fromkeys(doubts))
