"""Starting another Python process on one of our modules."""

import atexit
import gc
import os
import sys
from pathlib import Path

import psutil

# `-c` puts the working directory first, where a user's runner.py or torch.py would shadow ours. It goes last instead,
# so that users' own modules are still found. (`python -P` needs 3.11.)
_START = """\
import sys
sys.path[:] = [entry for entry in sys.path if entry] + [sys.argv.pop(1), sys.argv.pop(1)]
from runner.process.interpreter import collect_garbage_rarely
collect_garbage_rarely()
from {module} import main
sys.exit(main())
"""
# Under `hydra.job.chdir`, the folder in which the command was typed.
START_VARIABLE = "ACCEL_RUNNER_STARTED_IN"


def start_dir() -> Path:
    return Path(os.environ.get(START_VARIABLE) or Path.cwd())


def collect_garbage_rarely() -> None:
    """Importing torch makes a million objects. Looking for cycles among them takes a third of a short run."""
    gc.set_threshold(50_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """The garbage collection at exit takes a second. It is needed only to flush files that a module has left open."""
    open_files = psutil.Process().open_files()
    # Python flushes the standard streams in any case.
    if not any(file.fd > 2 and file.mode != "r" for file in open_files):
        gc.freeze()


def python_command(module: str, *arguments: str) -> list[str]:
    source_root = Path(__file__).parents[2]
    return [sys.executable, "-c", _START.format(module=module), str(source_root), str(start_dir()), *arguments]
