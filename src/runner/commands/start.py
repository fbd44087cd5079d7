"""Starting a job, recipe or sweep, and the flags that only show something, such as `--help`, `--cfg` and `--info`."""

import logging
import os
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.hydra import Hydra
from omegaconf import DictConfig

from runner.config import interpolation
from runner.config.catalog import GROUPS, Catalog, purpose
from runner.config.composition import compose, is_launch_setting
from runner.config.jobs import stored_text
from runner.config.launch import read_launch
from runner.config.reading import trees, yaml_files
from runner.config.reading.overrides import Arguments, Swept
from runner.config.request import Request, Work, all_overrides, read_catalog, read_request, stored_work
from runner.config.sweeps import Sweep
from runner.config.work import read_launch_only
from runner.display import terminal
from runner.display.numbers import figure
from runner.display.run_files import read_run
from runner.display.shell_lines import short_path
from runner.errors import EXIT_OK, Refused, suggest
from runner.formats import typed
from runner.formats.files import shipped
from runner.formats.redaction import redact_stored
from runner.formats.run_record import REPORT_FILE
from runner.report.page import summarise
from runner.runs import interrupts
from runner.runs.directory import point_latest_at
from runner.runs.hydra_setup import hydra_config
from runner.runs.recording import Run
from runner.runs.sweeps.launchers import check_launcher
from runner.runs.work import check_work, finish_run, start_run
from runner.stages.job import NOT_READ_YET

_USAGE = """\
python -m runner job=NAME|FILE [key=value ...]     run a job
python -m runner recipe=NAME|FILE [key=value ...]  run a recipe's steps in order
python -m runner -m job=NAME key=a,b,c             sweep
python -m runner exec -- COMMAND [ARG...]          run a program, warmed
python -m runner cache list | cache clean          see or trim what is stored
python -m runner runs | show RUN | logs [-f] RUN | stop RUN | resume RUN
python -m runner compare RUN RUN...    RUN is a path, `latest` or a name's end
python -m runner cache-warmer | run-profiling | embed-cache   old scripts' flags

dry_run=true checks and prints the plan; --cfg job prints the settings.
Also: background=true, timeout_s=3600, seed=0, hydra.run.dir=FOLDER.
"""


def start(arguments: Arguments) -> int:
    if arguments.help:
        _print_help(read_catalog(arguments))
    elif arguments.version:
        terminal.line(f"accel-runner {metadata.version('accel-runner')}, Hydra {metadata.version('hydra-core')}")
    elif arguments.hydra_flags:
        _ask_hydra(arguments)
    elif arguments.info:
        _show_info(arguments)
    elif arguments.cfg:
        show_config(arguments)
    elif not (arguments.overrides or arguments.config_name or arguments.config_path):
        _print_listing(read_catalog(arguments))
    else:
        return _start(read_request(arguments))
    return EXIT_OK


def _start(request: Request) -> int:
    work = request.work
    # First, since it moves the work's secrets to where redaction looks for them.
    stored_work(work)
    plan = check_work(work, request.directory)
    if request.switches.dry_run:
        for warning in request.warnings:
            terminal.warn(warning)
        outcome = "an input is not read yet" if any(NOT_READ_YET in line for line in plan) else "checked"
        terminal.line("\n".join([f"{work.name} (dry run: {outcome}, and nothing written)", *plan]))
        return EXIT_OK
    if isinstance(work, Sweep) and work.launcher:
        check_launcher(work.launcher)
    with interrupts.deferred():
        run = start_run(work, request.directory)
        for warning in filter(None, [point_latest_at(request.directory), *request.warnings]):
            run.warn(warning)
        return carry_out(work, run, request.switches.background)


def carry_out(work: Work, run: Run, background: bool) -> int:
    if background and (pid := run.detach()):
        terminal.line(f"directory: {short_path(run.directory)}\npid: {pid}")
        # The detached process has the run's lock and log now.
        os._exit(EXIT_OK)
    terminal.line(f"{work.name} in {short_path(run.directory)}", "bold")
    record = finish_run(work, run)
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


def _print_listing(catalog: Catalog) -> None:
    for kind in ("job", "recipe"):
        if options := catalog.options(kind):
            terminal.line(f"{kind.capitalize()}s", "bold")
            for name, path in options.items():
                terminal.line(f"  {name:<18} {purpose(path)}")
    terminal.line("\nRun one with job=NAME or recipe=NAME. --help says more.")


def _print_help(catalog: Catalog) -> None:
    terminal.line(_USAGE)
    terminal.line("Config groups (group=option)", "bold")
    for group in sorted(GROUPS):
        terminal.hanging(f"  {group:<11}", ", ".join(catalog.options(group)))
    terminal.line("")
    _print_listing(catalog)


def show_config(arguments: Arguments) -> None:
    """The job's settings are always resolved and checked. Hydra's own are resolved only with `--resolve`."""
    names_work = read_catalog(arguments).primary or not all(map(is_launch_setting, arguments.overrides))
    if arguments.cfg == "hydra" and not names_work:
        settings = {}
        hydra = read_launch_only(arguments.overrides, read_catalog(arguments)).hydra
    else:
        request = read_request(arguments)
        settings, hydra = stored_work(request.work), request.work.setup.hydra
        for warning in request.warnings:
            terminal.warn(warning)
        context = request.work.settings if isinstance(request.work, Sweep) else settings
    if arguments.cfg != "job":
        hydra = {key: value for key, value in hydra.items() if key not in ("help", "hydra_help")}
        if arguments.resolve:
            # Hydra knows the number only inside a sweep's point.
            hydra = trees.merged(hydra, {"job": {"num": 0}}) if hydra["job"]["num"] == trees.MISSING else hydra
            hydra = trees.map_text(
                interpolation.resolve({"hydra": hydra}, context if settings else {})["hydra"], stored_text
            )
        else:
            hydra = trees.merged(hydra, {"job": {"env_set": trees.map_text(hydra["job"]["env_set"], stored_text)}})
        settings = {**(settings if arguments.cfg == "all" else {}), "hydra": hydra}
    terminal.output(yaml_files.dump(_select(settings, arguments.package)))


def _select(settings: Any, package: str | None) -> Any:
    for part in package.split(".") if package and package != "_global_" else ():
        known = settings if isinstance(settings, dict) else {}
        if part not in known:
            raise Refused(f"--package: there is no '{part}'{suggest(part, known)}")
        settings = settings[part]
    return settings


class _Loader:
    """The part of Hydra's config loader that `--info` uses."""

    def __init__(self, arguments: Arguments) -> None:
        overrides = [override for override in all_overrides(arguments) if not isinstance(override.value, Swept)]
        if any(override.key == "recipe" for override in overrides):
            raise Refused("--info shows how one job is composed; for a recipe's steps use --cfg job")
        self._composition = compose(overrides, read_catalog(arguments), skip_missing=True)
        self._hydra = read_launch(self._composition, overrides, {"name": self._composition.name or "job"}).hydra

    def compute_defaults_list(self, **_: object) -> Any:
        return self._composition.defaults

    def load_configuration(self, **_: object) -> DictConfig:
        tree = trees.merged({}, self._composition.tree)
        for edit in self._composition.edits:
            trees.apply(tree, edit.key, edit.value, removes=edit.removes)
        shown = trees.map_text(tree, lambda path, text: text if "${" in text else stored_text(path, text))
        return hydra_config(typed.plain(self._hydra), shown)


def _show_info(arguments: Arguments) -> None:
    def without_secrets(entry: logging.LogRecord) -> bool:
        entry.msg, entry.args = redact_stored(entry.getMessage()), None
        return True

    logging.getLogger(Hydra.__module__).addFilter(without_secrets)
    loader: Any = _Loader(arguments)
    Hydra("accel-runner", loader).show_info(str(arguments.info), "config", [])


def _ask_hydra(arguments: Arguments) -> None:
    """Hand a question about Hydra itself to its own command line."""
    words = [override.word for override in arguments.overrides if override.key in ("install", "uninstall")]
    sys.argv[:] = ["accel-runner", *words, *arguments.hydra_flags]
    hydra.main(str(shipped("conf")), "config", version_base="1.3")(lambda _: None)()
