"""What a killed run could not do itself. It is done when that run is next looked at."""

import os
from contextlib import suppress
from pathlib import Path

from runner.display import terminal
from runner.display.numbers import count
from runner.display.shell_lines import short_path
from runner.formats.journal import KEPT_FOLDER, UNSAID_FILE, Journal
from runner.formats.put_back import first_doubts, put_back_if_left
from runner.formats.run_record import RECORD_FILE, is_locked, read_record
from runner.formats.scratch import remove_leftovers
from runner.process.descendants import end_processes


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
