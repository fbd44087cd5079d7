"""The tests start some thousand programs, whose searches for cycles among torch's objects take a third of their time.

With WHOLE_EXIT set, a program ends with Python's last search, as a user's does.
"""

import atexit
import gc
import os
import sys

# Our locks and recordings.
UNBUFFERED = (".lock", "/recording/")


def has_a_file_to_flush():
    for number in range(3, 256):
        path = f"/proc/self/fd/{number}"
        # The link has the permissions that the file was opened with. pathlib would slow every start down.
        is_written = os.path.isfile(path) and os.lstat(path).st_mode & 0o200  # noqa: PTH113
        if is_written and not any(part in os.readlink(path) for part in UNBUFFERED):  # noqa: PTH115
            return True
    return False


def skip_last_collection():
    if "torch" in sys.modules and "WHOLE_EXIT" not in os.environ and not has_a_file_to_flush():
        gc.freeze()


gc.set_threshold(1_000_000)
atexit.register(skip_last_collection)
