"""What a killed run could not do itself. It is done when that run is next looked at."""

import os
from pathlib import Path

from runner.display import terminal
from runner.display.numbers import count
from runner.display.shell_lines import short_path
from runner.formats.journal import KEPT_FOLDER, Journal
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
    journal = Journal(directory)
    if not journal.is_ours() or is_locked(directory):
        return
    end_processes(read_record(directory).process["mark"], None, grace_s=0)
    restored, kept = journal.put_back(is_late=True), short_path(directory / KEPT_FOLDER)
    if restored.moved or restored.put_back:
        terminal.warn(f"a killed run's script had changed your files. They are back, and what it wrote is in {kept}")
    if restored.changed_since:
        terminal.warn(
            f"{count(restored.changed_since, 'file')} changed again after a killed run, and so stayed. "
            f"What was there before that run is in {kept}, with the ending .original"
        )
