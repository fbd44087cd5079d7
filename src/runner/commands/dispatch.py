"""The words of a command line: choosing the command that the first names, and completing the last in a shell.

Hydra writes the shell's side of completion, but knows neither our recipes nor our settings.
"""

import dataclasses
import os
import re
import shlex
import sys
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from runner.commands import cache, exec_program, old_scripts, past_runs
from runner.commands.start import start
from runner.config.catalog import GROUPS, Catalog
from runner.config.jobs import SECTIONS
from runner.config.launch import Switches
from runner.config.reading.overrides import parse_arguments
from runner.display import terminal
from runner.errors import EXIT_OK, Refused, suggest
from runner.formats import typed
from runner.stages.job import Job

_COMMANDS = (exec_program.NAME, cache.NAME, *past_runs.NAMES, *old_scripts.NAMES)


def dispatch(words: list[str]) -> int:
    """If the first word names no command, the words describe a job or a recipe."""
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
        raise Refused(f"unknown command '{words[0]}'{suggest(words[0], [*_COMMANDS, *named])}")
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


class Setting(NamedTuple):
    key: str
    owner: type
    field: dataclasses.Field[Any]
    kind: Any

    def choices(self) -> list[str]:
        kinds = (self.kind, *typing.get_args(self.kind))
        words = [word for kind in kinds if typing.get_origin(kind) is Literal for word in typing.get_args(kind)]
        if bool in kinds:
            words += ["true", "false"]
        return words


def all_settings() -> Iterator[Setting]:
    """A part of a key that the user chooses is written NAME, and a place in a list N."""
    for prefix, owner in (("", Job), ("", Switches), *((f"{name}.", kind) for name, kind in SECTIONS.items())):
        yield from _of(owner, prefix)


def _of(owner: Any, prefix: str) -> Iterator[Setting]:
    for field in dataclasses.fields(owner):
        kind, key = typed.field_types(owner)[field.name], prefix + field.name
        part = {dict: "NAME", list: "N"}.get(typing.get_origin(kind))
        if dataclasses.is_dataclass(kind):
            yield from _of(kind, f"{key}.")
        elif part and dataclasses.is_dataclass(inner := typing.get_args(kind)[-1]):
            yield from _of(inner, f"{key}.{part}.")
        else:
            yield Setting(key, owner, field, kind)
