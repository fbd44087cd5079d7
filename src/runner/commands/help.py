"""What the command line says of itself: its usage, the jobs, and one job's settings."""

import dataclasses
import inspect
import re
import typing
from argparse import Namespace
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from runner.config.catalog import GROUPS, Catalog, opening_comments, purpose
from runner.config.jobs import SECTIONS, draft_job
from runner.config.launch import Switches
from runner.config.reading import trees
from runner.config.reading.overrides import Override, last_text, text_of
from runner.config.request import read_catalog
from runner.display import terminal
from runner.formats import typed
from runner.stages.job import Job

_USAGE = """\
python -m runner warm | profile | tune [key=value ...] -- COMMAND [ARG...]
python -m runner job=NAME|FILE [key=value ...]     run a job
python -m runner recipe=NAME|FILE [key=value ...]  run a recipe's steps in order
python -m runner -m job=NAME key=a,b,c             sweep
python -m runner exec -- COMMAND [ARG...]          run a program, warmed
python -m runner cache list | cache clean          see or trim what is stored
python -m runner runs | show RUN | logs [-f] RUN | stop RUN | resume RUN
python -m runner compare RUN RUN...    RUN is a path, `latest` or a name's end
python -m runner cache-warmer | run-profiling | embed-cache   old scripts' flags

--help after a job shows its settings.
dry_run=true checks and prints the plan; --cfg job prints the settings.
Also: background=true, timeout_s=3600, seed=0, hydra.run.dir=FOLDER.
"""


def print_listing(catalog: Catalog) -> None:
    for kind in ("job", "recipe"):
        if options := catalog.options(kind):
            terminal.line(f"{kind.capitalize()}s", "bold")
            for name, path in options.items():
                terminal.line(f"  {name:<18} {purpose(path)}")
    terminal.line("\nRun one with job=NAME or recipe=NAME. --help says more.")


def print_help(arguments: Namespace) -> None:
    catalog = read_catalog(arguments)
    for kind in ("job", "recipe"):
        if name := last_text(arguments.overrides, kind):
            terminal.line("\n".join(opening_comments(catalog.find(kind, name))))
            if kind == "job":
                _print_settings(name, catalog)
            return
    terminal.line(_USAGE)
    terminal.line("Config groups (group=option)", "bold")
    for group in sorted(GROUPS):
        terminal.hanging(f"  {group:<11}", ", ".join(catalog.options(group)))
    terminal.line("")
    print_listing(catalog)


def _print_settings(job_name: str, catalog: Catalog) -> None:
    draft = draft_job([Override("job", job_name)], catalog)
    values = draft.with_defaults()
    filled = trees.map_text(draft.tree, lambda _, text: "needed" if text == trees.MISSING else text)
    job = dataclasses.replace(draft, tree=filled).finish({}).job
    terminal.line("\nSettings", "bold")
    for setting in all_settings():
        section, _, name = setting.key.partition(".")
        if name and hasattr(job, section) and section not in GROUPS and not job.why_unread(setting.key):
            terminal.line(f"  {setting.key}={text_of(trees.select(values, setting.key))}")
            words = [word for word in setting.choices() if word not in ("true", "false")]
            if text := setting.comment() + (f" One of: {', '.join(words)}." if words else ""):
                terminal.hanging("     ", text.strip())
    groups = [group for group in GROUPS if hasattr(job, group) and not job.why_unread(group)]
    terminal.line(f"\nIt also takes the groups {', '.join(groups)}. --cfg job prints all settings." if groups else "")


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

    def comment(self) -> str:
        above = re.findall(rf"((?:^    # .*\n)*)^    {self.field.name}:", inspect.getsource(self.owner), re.MULTILINE)
        return " ".join(line.strip("# ") for line in above[0].splitlines())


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
