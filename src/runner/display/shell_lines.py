"""Shell lines that a summary offers."""

import re
import shlex
from pathlib import Path

from runner.display.blocks import Code
from runner.formats.typed import escape_interpolation


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def exec_command(options: list[str], command: list[str] | None = None) -> Code:
    return Code(shlex.join(["python", "-m", "runner", "exec", *options, "--", *(command or ["YOUR_COMMAND"])]))


def override(key: str, text: str) -> str:
    """`key=text`, in quotes if Hydra's grammar would read part of the text as its own syntax."""
    if re.fullmatch(r"[\w./-]+", text) and text.lower() != "null":
        return f"{key}={text}"
    # Inside quotes, backslashes count only before a quote, also the closing one.
    escaped = re.sub(r'(\\*)("|$)', lambda match: match[1] * 2 + (match[2] and '\\"'), escape_interpolation(text))
    return f'{key}="{escaped}"'
