"""Starting a job, recipe or sweep, or only saying what it would do."""

import os
from importlib import metadata
from pathlib import Path

from runner.commands import showing
from runner.commands.listing import print_help, print_listing
from runner.config.reading.arguments import Arguments
from runner.config.request import Request, Work, read_catalog, read_request, stored_work, work_name
from runner.config.sweeps import Sweep
from runner.display import terminal
from runner.display.numbers import figure
from runner.display.run_files import read_run
from runner.display.shell_lines import short_path
from runner.errors import EXIT_OK
from runner.formats.run_record import REPORT_FILE
from runner.report.summary import summarise
from runner.runs import interrupts
from runner.runs.background import detach
from runner.runs.directory import point_latest_at
from runner.runs.recording import Run
from runner.runs.sweeps.launchers import check_launcher
from runner.runs.work import check_work, finish_run, start_run
from runner.stages.job import NOT_READ_YET


def start(arguments: Arguments) -> int:
    if arguments.help:
        print_help(read_catalog(arguments))
    elif arguments.version:
        terminal.line(f"accel-runner {metadata.version('accel-runner')}, Hydra {metadata.version('hydra-core')}")
    elif arguments.hydra_flags:
        showing.ask_hydra(arguments)
    elif arguments.info:
        showing.show_info(arguments)
    elif arguments.show_config:
        showing.show_config(arguments)
    elif not (arguments.overrides or arguments.config_name or arguments.config_path):
        print_listing(read_catalog(arguments))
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
        terminal.line("\n".join([f"{work_name(work)} (dry run: {outcome}, and nothing written)", *plan]))
        return EXIT_OK
    if isinstance(work, Sweep) and work.launcher:
        check_launcher(work.launcher)
    with interrupts.deferred():
        run = start_run(work, request.directory)
        for warning in filter(None, [point_latest_at(request.directory), *request.warnings]):
            run.warn(warning)
        return carry_out(work, run, request.switches.background)


def carry_out(work: Work, run: Run, background: bool) -> int:
    if background and (pid := detach(run)):
        terminal.line(f"directory: {short_path(run.directory)}\npid: {pid}")
        # The detached process has the run's lock and log now.
        os._exit(EXIT_OK)
    terminal.line(f"{work_name(work)} in {short_path(run.directory)}", "bold")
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
