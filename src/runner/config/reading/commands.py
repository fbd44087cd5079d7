"""A command as a user types it after `--`, as the settings of a job that runs a program."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

_PYTHON = re.compile(r"python[\d.]*")
_ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)


def program_settings(command: str, *, takes_python: bool) -> dict[str, str]:
    """`script` and `args`, and with `takes_python` also the interpreter if it is not ours."""
    first, *rest = shlex.split(command)
    if _ASSIGNMENT.fullmatch(first):
        return {"script": "env", "args": command}
    python = _other_python(first) if _PYTHON.fullmatch(Path(first).name) else None
    as_typed = {"script": python or first, "args": shlex.join(rest)}
    if not _PYTHON.fullmatch(Path(first).name) or (python and not takes_python):
        return as_typed
    # A job's output is never buffered anyway.
    rest = rest[1:] if rest[:1] == ["-u"] else rest
    # As a `script`, a module's name would mean the command or the file of that name.
    if rest[:1] == ["-m"] and len(rest) > 1 and not shutil.which(rest[1]) and not Path(rest[1]).is_file():
        rest = rest[1:]
    elif not rest or not rest[0].endswith(".py"):
        return as_typed
    return {"script": rest[0], "args": shlex.join(rest[1:]), **({"python": python} if python else {})}


def _other_python(name: str) -> str | None:
    """A plain `python` is the runner's own, unless an environment is active."""
    is_plain = name in ("python", "python3", f"python3.{sys.version_info.minor}")
    if is_plain and not {"VIRTUAL_ENV", "CONDA_PREFIX"} & set(os.environ):
        return None
    if not (found := shutil.which(name)):
        return name
    path, ours = Path(found).absolute(), Path(sys.executable)
    return None if path.parent == ours.parent and path.samefile(ours) else str(path)
