"""Starting a job, recipe or sweep, and the flags that only show something, such as `--help`, `--cfg` and `--info`."""

import dataclasses
import functools
import inspect
import logging
import os
import re
import sys
import typing
from argparse import Namespace
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import hydra
from hydra._internal.hydra import Hydra

from runner.config import interpolation
from runner.config.catalog import GROUPS, Catalog, opening_comments, purpose
from runner.config.composition import compose, is_launch_setting
from runner.config.jobs import SECTIONS, draft_job, stored_text
from runner.config.launch import Switches, read_launch, read_launch_only
from runner.config.reading import trees, yaml_files
from runner.config.reading.overrides import Override, Swept, last_text, text_of
from runner.config.request import Request, Work, read_catalog, read_request
from runner.config.sweeps import Sweep
from runner.display import terminal
from runner.display.blocks import short_path
from runner.display.numbers import figure
from runner.display.run_files import read_run
from runner.errors import EXIT_OK, Refused, suggest
from runner.formats import typed
from runner.formats.files import ensure_writable, shipped
from runner.formats.redaction import redact_stored
from runner.formats.run_record import REPORT_FILE, take_lock
from runner.report.page import summarise
from runner.runs.child import deferred_interrupts
from runner.runs.directory import Run, point_latest_at, refuse_if_taken
from runner.runs.execute import check_work, finish_single, open_run, planned_paths, store
from runner.runs.hydra_setup import finish_run, hydra_config
from runner.runs.sweep import check_launcher, run_sweep
from runner.stages.job import NOT_READ_YET, Job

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


def start(arguments: Namespace) -> int:
    if arguments.help:
        print_help(arguments)
    elif arguments.version:
        terminal.line(f"accel-runner {metadata.version('accel-runner')}, Hydra {metadata.version('hydra-core')}")
    elif arguments.hydra_flags:
        _ask_hydra(arguments)
    elif arguments.info:
        _show_info(arguments)
    elif arguments.cfg:
        show_config(arguments)
    elif not (arguments.overrides or arguments.config_name or arguments.config_path):
        print_listing(read_catalog(arguments))
    else:
        return _start(read_request(arguments))
    return EXIT_OK


def _start(request: Request) -> int:
    work = request.work
    directory = request.directory
    # First, since it moves the work's secrets to where redaction looks for them.
    work.stored()
    plan = check_work(work)
    planned = list(planned_paths(work, directory))
    refuse_if_taken(directory, planned)
    if request.switches.dry_run:
        for warning in request.warnings:
            terminal.warn(warning)
        outcome = "an input is not read yet" if any(NOT_READ_YET in line for line in plan) else "checked"
        terminal.line("\n".join([f"{work.name} (dry run: {outcome}, and nothing written)", *plan]))
        return EXIT_OK
    if isinstance(work, Sweep) and work.launcher:
        check_launcher(work.launcher)
    with deferred_interrupts():
        # Nothing is written before the directory is ours.
        ensure_writable(directory, "the run's directory; hydra.run.dir chooses another")
        lock = take_lock(directory)
        # Another run may have come and gone meanwhile.
        refuse_if_taken(directory, planned)
        store(work, directory)
        run = open_run(work, directory, lock=lock)
        for warning in filter(None, [point_latest_at(directory), *request.warnings]):
            run.warn(warning)
        return carry_out(work, run, request.switches.background)


def carry_out(work: Work, run: Run, background: bool) -> int:
    if background and (pid := run.detach()):
        terminal.line(f"directory: {short_path(run.directory)}\npid: {pid}")
        # The detached process has the run's lock and log now.
        os._exit(EXIT_OK)
    terminal.line(f"{work.name} in {short_path(run.directory)}", "bold")
    if isinstance(work, Sweep):
        record = finish_run(run, work, functools.partial(run_sweep, work), ("multirun",))
    else:
        record = finish_single(work, run, ("run", "job"))
    print_outcome(run.directory)
    return record.exit_code or EXIT_OK


def print_outcome(directory: Path) -> None:
    run = read_run(directory)
    record = run.record
    terminal.draw(summarise(run))
    took = f" after {figure('duration_s', record.duration_s)}" if record.duration_s is not None else ""
    page = directory / REPORT_FILE
    where = short_path(page if page.exists() else directory)
    terminal.line(f"\n{record.status}{took}: {where}", terminal.STATUS_STYLES.get(record.status, ""))
    if record.error:
        terminal.error(record.error)


def show_config(arguments: Namespace) -> None:
    """The job's settings are always resolved and checked. Hydra's own are resolved only with `--resolve`."""
    names_work = read_catalog(arguments).primary or not all(map(is_launch_setting, arguments.overrides))
    if arguments.cfg == "hydra" and not names_work:
        settings = {}
        hydra = read_launch_only(arguments.overrides, read_catalog(arguments)).hydra
    else:
        request = read_request(arguments)
        settings, hydra = request.work.stored(), request.work.setup.hydra
        for warning in request.warnings:
            terminal.warn(warning)
        context = request.work.known_points[0].work.stored() if isinstance(request.work, Sweep) else settings
    if arguments.cfg != "job":
        hydra = {key: value for key, value in hydra.items() if key not in ("help", "hydra_help")}
        if arguments.resolve:
            # Hydra knows the number only inside a sweep's point.
            hydra = trees.merged(hydra, {"job": {"num": 0}}) if hydra["job"]["num"] == trees.MISSING else hydra
            hydra = interpolation.resolve({"hydra": hydra}, context if settings else {})["hydra"]
            hydra = trees.map_text(hydra, stored_text)
        else:
            hydra = trees.merged(hydra, {"job": {"env_set": trees.map_text(hydra["job"]["env_set"], stored_text)}})
        settings = {**(settings if arguments.cfg == "all" else {}), "hydra": hydra}
    for part in arguments.package.split(".") if arguments.package not in (None, "", "_global_") else ():
        known = settings if isinstance(settings, dict) else {}
        if part not in known:
            raise Refused(f"--package: there is no '{part}'{suggest(part, known)}")
        settings = settings[part]
    terminal.output(yaml_files.dump(settings))


def _show_info(arguments: Namespace) -> None:
    overrides = [override for override in arguments.overrides if not isinstance(override.value, Swept)]
    if any(override.key == "recipe" for override in overrides):
        raise Refused("--info shows how one job is composed; for a recipe's steps use --cfg job")
    composition = compose(overrides, read_catalog(arguments), skip_missing=True)
    launch = read_launch(composition, overrides, {"name": composition.name or "job"})
    for edit in composition.edits:
        trees.apply(composition.tree, edit.key, edit.value, removes=edit.removes)
    shown = trees.map_text(composition.tree, lambda path, text: text if "${" in text else stored_text(path, text))
    # All that Hydra asks of its config loader here.
    loader: Any = SimpleNamespace(
        compute_defaults_list=lambda **_: composition.defaults,
        load_configuration=lambda **_: hydra_config(typed.plain(launch.hydra), shown),
    )

    def without_secrets(entry: logging.LogRecord) -> bool:
        entry.msg, entry.args = redact_stored(entry.getMessage()), None
        return True

    logging.getLogger(Hydra.__module__).addFilter(without_secrets)
    Hydra("accel-runner", loader).show_info(str(arguments.info), "config", [])


def _ask_hydra(arguments: Namespace) -> None:
    words = [override.word for override in arguments.overrides if override.key in ("install", "uninstall")]
    sys.argv[:] = ["accel-runner", *words, *arguments.hydra_flags]
    hydra.main(str(shipped("conf")), "config", version_base="1.3")(lambda _: None)()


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
