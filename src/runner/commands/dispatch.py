"""The words of a command line: choosing the command that the first names, and completing the last in a shell.

Hydra writes the shell's side of completion, but knows neither our recipes nor our settings.
"""

import os
import re
import shlex
import sys
from pathlib import Path

from runner.commands import cache, exec_program, old_scripts, past_runs
from runner.commands.start import all_settings, start
from runner.config.catalog import GROUPS, Catalog
from runner.config.reading.overrides import SHORT_COMMANDS, parse_arguments
from runner.display import terminal
from runner.errors import EXIT_OK, Refused, suggest

_COMMANDS = (*SHORT_COMMANDS, exec_program.NAME, cache.NAME, *past_runs.NAMES, *old_scripts.NAMES)


def dispatch(words: list[str]) -> int:
    # As under `python -m`, for the user's callbacks and `pkg://` configs.
    sys.path.append(str(Path.cwd()))
    if words[:1] in (["-sc"], ["--shell-completion"]) and words[-1].startswith("query="):
        print("\n".join(completions(os.environ.get("COMP_LINE", ""))))
        return EXIT_OK
    first = words[0] if words else ""
    if first == cache.NAME:
        return cache.run_command(words[1:])
    if first in past_runs.NAMES:
        return past_runs.run_command(words)
    if first in old_scripts.NAMES:
        words = old_scripts.translate(words)
        terminal.line(shlex.join(["python", "-m", "runner", *words]), "cyan")
    elif first.replace("-", "_").isidentifier() and not first.startswith("-") and first not in _COMMANDS:
        catalog = Catalog()
        named = [f"{kind}={name}" for kind in ("job", "recipe") for name in catalog.options(kind)]
        raise Refused(f"unknown command '{first}'{suggest(first, [*_COMMANDS, *named])}")
    return start(parse_arguments(words))


def completions(line: str) -> list[str]:
    """For the last word of a command line. A key is completed one dotted part at a time."""
    words, catalog = line.split(" "), Catalog()
    word = words[-1]
    choices = {setting.key: setting.choices() for setting in all_settings() if not re.search("[A-Z]", setting.key)}
    choices.update({group: list(catalog.options(group)) for group in ("job", "recipe", *GROUPS)})
    if len(words) > 2 and words[1] in past_runs.NAMES:
        offered = ["latest"]
    elif len(words) > 2 and words[1] == exec_program.NAME:
        offered = [] if "--" in words[:-1] else ["--cache-dir", "--find-db", "--report", "--tuning", "--"]
    elif len(words) > 2 and words[1] == cache.NAME:
        offered = ["list", "clean"] if len(words) == 3 else ["--cache-dir"]
    elif "=" in word:
        key = word.partition("=")[0]
        offered = [f"{key}={choice}" for choice in choices.get(key, ())]
    else:
        depth = word.count(".") + 1
        offered = [".".join(key.split(".")[:depth]) + ("." if key.count(".") >= depth else "=") for key in choices]
        if len(words) == 2:
            offered += _COMMANDS
    return sorted({candidate for candidate in offered if candidate.startswith(word)})
