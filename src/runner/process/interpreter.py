"""Starting another Python process on one of our modules."""

import sys
from pathlib import Path

# `-c` puts the working directory first, where a user's runner.py or torch.py would shadow ours. It goes last instead,
# so that users' own modules are still found. (`python -P` needs 3.11.)
_START = """\
import os, sys
sys.path[:] = [entry for entry in sys.path if entry] + [sys.argv.pop(1), os.getcwd()]
from {module} import main
sys.exit(main())
"""


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that calls `main()` of `module`."""
    return [sys.executable, "-c", _START.format(module=module), str(Path(__file__).parents[2]), *arguments]
