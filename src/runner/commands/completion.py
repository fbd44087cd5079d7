"""Shell completion. Hydra writes the shell's side of it, but knows neither our recipes nor our settings."""

import re

from runner.commands import cache, exec_program, old_scripts, past_runs
from runner.config.catalog import GROUPS, Catalog
from runner.config.schema import all_settings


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
            offered += [exec_program.NAME, cache.NAME, *past_runs.NAMES, *old_scripts.NAMES]
    return sorted({candidate for candidate in offered if candidate.startswith(word)})
