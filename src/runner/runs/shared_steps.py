"""A recipe's step that is the same at several points of a sweep runs at the first. The others get a link to it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from runner.config.jobs import Composed
from runner.formats.files import hash_blocks, write_text
from runner.formats.locks import only_writer
from runner.formats.run_record import RECORD_FILE, read_record
from runner.runs.job import config_hash

_FOLDER = ".steps"


@contextmanager
def linked_if_done(steps: list[Composed], directory: Path, why_redo: Callable[[Path], str | None]) -> Iterator[bool]:
    """Yields whether `directory` is now such a link. If not, the block runs the step, and other points wait for it.

    `steps` ends with this step. Those before it must be the same too, since it may use what they left on disk.
    """
    above = next((folder for folder in directory.parent.parents if (folder / RECORD_FILE).is_file()), None)
    if above is None or read_record(above).kind != "sweep" or directory.exists():
        yield False
        return
    note = above / _FOLDER / hash_blocks(config_hash(step).encode() for step in steps)[:16]
    with only_writer(note.with_suffix(".lock"), lambda text: None):
        done = above / note.read_text(encoding="utf-8") if note.exists() else None
        if done and (done / RECORD_FILE).is_file() and not why_redo(done):
            directory.symlink_to(os.path.relpath(done, directory.parent))
            yield True
            return
        write_text(note, str(directory.relative_to(above)))
        yield False
