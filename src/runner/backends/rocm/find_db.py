"""MIOpen's find-db: a text file with one `key=result` line for each convolution problem that it has searched."""

import json
from pathlib import Path

USER_DB_VARIABLE = "MIOPEN_USER_DB_PATH"
KERNELS_VARIABLE = "MIOPEN_CUSTOM_CACHE_DIR"
FIND_MODE_VARIABLE = "MIOPEN_FIND_MODE"
# MIOpen reads the whole file again whenever it stores a result. At this size that takes about a fifth of a second.
SLOW_FROM_LINES = 100_000


def read_keys(path: Path, max_bytes: int = -1) -> set[str]:
    """The problems in a find-db, or in a list of bare keys such as conv_problems.txt."""
    with path.open("rb") as file:
        raw = file.read(max_bytes)
    keys = set()
    for line in raw.decode(json.detect_encoding(raw), errors="replace").splitlines():
        key, equals, result = line.strip().partition("=")
        if key[:1].isdigit() and "x" in key and (result or not equals):
            keys.add(key.rstrip())
    return keys


def remove_time_stamps(folder: Path) -> None:
    """A `.time` file holds the machine's uptime at MIOpen's last write.

    After a reboot, or on another machine, that time lies in the future, and MIOpen then reads the whole database at
    every look-up. A missing stamp does no harm.
    """
    for stamp in folder.glob("*.txt.time"):
        stamp.unlink(missing_ok=True)
