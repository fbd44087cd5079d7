"""Starting a job, recipe or sweep, and the flags that only show something, such as `--help`, `--cfg` and `--info`."""

import functools
import logging
import os
import sys
from argparse import Namespace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import hydra
from hydra._internal.hydra import Hydra

from runner.commands.help import print_help, print_listing
from runner.config import interpolation
from runner.config.composition import compose, is_launch_setting
from runner.config.jobs import stored_text
from runner.config.launch import read_launch, read_launch_only
from runner.config.reading import trees, yaml_files
from runner.config.reading.overrides import Swept
from runner.config.request import Request, Work, read_catalog, read_request
from runner.config.sweeps import Sweep
from runner.display import terminal
from runner.display.numbers import figure
from runner.display.run_files import read_run
from runner.display.shell_lines import short_path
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
from runner.stages.job import NOT_READ_YET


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
