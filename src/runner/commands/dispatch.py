"""Chooses the command that the first word names. Without one, the words describe a job or a recipe."""

import os
import shlex
import sys
from pathlib import Path

from runner.commands import cache, exec_program, old_scripts, past_runs
from runner.commands.completion import completions
from runner.commands.start import start
from runner.config.catalog import Catalog
from runner.config.reading.overrides import parse_arguments
from runner.display import terminal
from runner.errors import EXIT_OK, Refused, suggest


def dispatch(words: list[str]) -> int:
    # As under `python -m`, for the user's callbacks and `pkg://` configs.
    sys.path.append(str(Path.cwd()))
    if words[:1] in (["-sc"], ["--shell-completion"]) and words[-1].startswith("query="):
        print("\n".join(completions(os.environ.get("COMP_LINE", ""))))
        return EXIT_OK
    if words and words[0] in old_scripts.NAMES:
        words = old_scripts.translate(words)
        terminal.line(shlex.join(["python", "-m", "runner", *words]), "cyan")
    if words[:1] == [cache.NAME]:
        return cache.run_command(words[1:])
    if words and words[0] in past_runs.NAMES:
        return past_runs.run_command(words)
    if words and words[0].replace("-", "_").isidentifier() and not words[0].startswith("-"):
        catalog = Catalog()
        named = [f"{kind}={name}" for kind in ("job", "recipe") for name in catalog.options(kind)]
        known = [exec_program.NAME, cache.NAME, *past_runs.NAMES, *old_scripts.NAMES, *named]
        raise Refused(f"unknown command '{words[0]}'{suggest(words[0], known)}")
    return start(parse_arguments(words))
