"""The commands about runs that exist: runs, show, logs, stop, resume and compare."""

import argparse
import os
import platform
import re
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from runner.commands import old_scripts
from runner.commands.start import carry_out, print_outcome
from runner.config.jobs import Composed
from runner.config.reading.overrides import Override, Parser, Swept, last_text, parse_arguments, parse_override
from runner.config.request import Work, load_work, read_request
from runner.config.sweeps import Sweep
from runner.display import terminal
from runner.display.blocks import Paragraph, Table, short_path
from runner.display.numbers import figure, figures, setting, unit_of
from runner.display.run_files import RunFiles, flatten, read_run
from runner.errors import EXIT_FAILED, EXIT_OK, Failed, Refused, refusing
from runner.formats import run_record, typed
from runner.formats.files import absolute
from runner.formats.redaction import HIDDEN, redact_command
from runner.formats.run_record import CONFIG_FILE, RECORD_FILE, Record, find_run, outputs_root, read_record
from runner.process.descendants import end_processes
from runner.report.page import write_page
from runner.runs.child import deferred_interrupts
from runner.runs.directory import clean_up, process_identity
from runner.runs.execute import check_work, open_run, planned_paths, reason_to_redo, store
from runner.runs.provenance import changed_inputs, hashes
from runner.runs.sweep import cancel_jobs, queued

NAMES = ("runs", "show", "logs", "stop", "resume", "compare")
# What `resume` cannot change.
_FIXED = ("job", "recipe", "stage", "dry_run", "hydra.run.dir", "hydra.sweep.dir")
_NAMES_LATEST = re.compile(r"""([=,\['"]|outputs/)latest(?![\w.-])""")
# Enough for the runner to end its children, cancel its Slurm jobs and write its report.
_PATIENCE_S = 45.0
_COMPARED = ("versions", "device", "environment", "inputs", "hub_revisions", "git", "host")
_HASH_SHOWN = 12
_DETAIL = re.compile(
    r"(^|\.)(ranks|findings|changes|notes|stages|traces|\w+_settings|remedies|alternatives)(\.|$)|_(low|high)(_|$)"
)


def run_command(words: list[str]) -> int:
    parser = Parser(prog="python -m runner")
    commands = parser.add_subparsers()

    def command(name: str, action: Callable[[argparse.Namespace], int | None], takes_run: bool = True) -> Parser:
        subparser = commands.add_parser(name, description=action.__doc__)
        subparser.set_defaults(action=action)
        if takes_run:
            subparser.add_argument("run", metavar="RUN", type=find_run, help="a path, `latest` or a name's end")
        return subparser

    command("runs", _runs, takes_run=False).add_argument("folder", nargs="?", help="outputs/ if not given")
    command("show", _show)
    command("logs", _logs).add_argument("-f", "--follow", action="store_true", help="go on until the run has ended")
    command("stop", _stop)
    command("resume", _resume).add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    command("compare", _compare).add_argument("others", metavar="RUN", type=find_run, nargs="+")
    arguments = parser.parse_args(words)
    if "run" in arguments and arguments.action is not _stop:
        for directory in (arguments.run, *getattr(arguments, "others", ())):
            clean_up(directory)
    return arguments.action(arguments) or EXIT_OK


def _runs(arguments: argparse.Namespace) -> int:
    """List runs, oldest first."""
    root = absolute(arguments.folder) if arguments.folder else outputs_root()
    if arguments.folder and not root.is_dir():
        raise Refused(f"{root} is not a folder")
    rows, damaged = [], []
    for directory in run_record.list_runs(root):
        try:
            record = read_record(directory)
        except Refused as refusal:
            damaged.append(str(refusal))
            continue
        if record.status == "interrupted":
            clean_up(directory)
        name = record.name if record.kind == "job" else f"{record.name} ({record.kind})"
        took = figure("duration_s", record.duration_s)
        rows.append([record.started_at, _handle(directory), name, record.status, took])
    if rows:
        cells = [[handle, started[:19].replace("T", " "), *rest] for started, handle, *rest in sorted(rows)]
        terminal.draw([Table(["run", "started", "name", "status", "time"], cells)])
    else:
        terminal.line(f"There are no runs in {root}.")
    for problem in damaged:
        terminal.error(problem)
    return EXIT_FAILED if damaged else EXIT_OK


def _show(arguments: argparse.Namespace) -> None:
    """Print a run's true outcome and summary, and draw its report again."""
    directory = arguments.run
    record = read_record(directory)
    terminal.line(f"{record.name}, started {record.started_at[:19].replace('T', ' ')}", "bold")
    for warning in record.warnings:
        terminal.warn(warning)
    if record.status != "running" and os.access(directory, os.W_OK):
        run_record.settle(directory)
        write_page(directory)
    print_outcome(directory)


def _logs(arguments: argparse.Namespace) -> None:
    """Print a run's log."""
    path = arguments.run / run_record.LOG_FILE
    if not path.is_file():
        raise Refused(f"{path} does not exist")
    with path.open("rb") as log:
        while True:
            going_on = arguments.follow and read_record(arguments.run).status == "running"
            sys.stdout.buffer.writelines(log)
            sys.stdout.buffer.flush()
            if not going_on:
                return
            time.sleep(0.1)


def _stop(arguments: argparse.Namespace) -> None:
    """End a run and all its processes."""
    directory = arguments.run
    record = read_record(directory)
    process, host = record.process, record.provenance.get("host")
    if record.status == "running":
        runner = _same_process(process)
        if runner is None:
            place = f"on {host}" if host != platform.node() else "under a process that cannot be seen from here"
            raise Refused(f"{directory} is running {place}; stop it there")
        if process.get("shared"):
            # Its process runs the whole recipe or sweep, so only this part's child is ended.
            end_processes(process["mark"], None, grace_s=3.0)
        else:
            _signal(runner, signal.SIGTERM)
        if not _wait_for_end(directory) and not process.get("shared"):
            _signal(runner, signal.SIGKILL)
    # What a killed runner may have left behind.
    if process.get("slurm_jobs") and record.exit_code is None and (waiting := queued(process["slurm_jobs"])):
        cancel_jobs(waiting)
    if "mark" in process:
        end_processes(process["mark"], None, grace_s=3.0)
    if record.status == "running" and not _wait_for_end(directory):
        raise Failed(f"{directory} is still running")
    clean_up(directory)
    happened = "is stopped" if record.status == "running" else "was not running"
    terminal.line(f"{short_path(directory)} {happened}: {read_record(directory).status}")


def _resume(arguments: argparse.Namespace) -> int:
    """Go on with a job, recipe or sweep, with its files as they are now. Work that is still valid is skipped."""
    directory = arguments.run
    given = [parse_override(word) for word in arguments.overrides]
    background = typed.build(bool, last_text(given, "background") or False, "background")
    overrides = [override for override in given if override.key != "background"]
    record = read_record(directory)
    if record.status == "running":
        raise Refused(f"{directory} is still running")
    started_in = Path(record.provenance.get("working_dir", "."))
    if started_in.is_dir():
        # The run's relative paths and the user's modules are found from there.
        os.chdir(started_in)
    else:
        terminal.warn(f"{started_in}, where the run was started, is gone: its relative paths now start here")
    is_part = (directory.parent / RECORD_FILE).exists()
    if is_part:
        whole = short_path(directory.parent)
        if overrides:
            raise Refused(f"this is a part of {whole}; resume that to change {overrides[0].key}")
        terminal.warn(f"this is a part of {whole}; resume that too, to bring its summary up to date")
    changes = [] if is_part else _changed_config_files(record)
    if overrides or changes:
        reasons = [*changes, *redact_command([override.word for override in overrides])]
        terminal.line(f"reading the settings again: {', '.join(reasons[:3])}")
        work = _composed_again(record, directory, overrides)
    else:
        work = load_work(directory)
    if isinstance(work, Composed):
        reason = reason_to_redo(work, directory)
        terminal.line(f"running it again: {reason}" if reason else "finished before, and nothing has changed")
        if not reason:
            print_outcome(directory)
            return EXIT_OK
    with deferred_interrupts():
        run = open_run(work, directory)
        # The stored settings do not say which files they came from, and the next resume must know.
        run.record.provenance["config_files"] = record.provenance.get("config_files", {})
        run.save()
        return carry_out(work, run, background)


def _changed_config_files(record: Record) -> list[str]:
    """A file that is gone leaves the stored settings as they are. So does the config of a run that was replayed."""
    sources = {}
    for name, digest in record.provenance.get("config_files", {}).items():
        path = Path(name)
        is_stored = path.name == CONFIG_FILE and any((folder / RECORD_FILE).exists() for folder in path.parents[:2])
        if path.exists() and not is_stored:
            sources[name] = digest
    return changed_inputs(sources, {})


def _composed_again(record: Record, directory: Path, overrides: list[Override]) -> Work:
    """From the command that began the run. The overrides become a part of it, for the next time."""
    if any(override.key in _FIXED for override in overrides) or "search" in read_run(directory).config:
        raise Refused("resume cannot change what is run, or where, or a sweeper's search; start a new run")
    command = record.provenance["command"]
    words = _with_overrides(command[3:], overrides)
    arguments = parse_arguments(words)
    place = "hydra.sweep.dir" if record.kind == "sweep" else "hydra.run.dir"
    arguments.overrides.append(Override(place, typed.escape_interpolation(str(directory))))
    request = read_request(arguments)
    work = request.work
    if isinstance(work, Sweep) != (record.kind == "sweep"):
        raise Refused("resume cannot turn a sweep into one run, or one run into a sweep; start a new run")
    # First, since it moves the work's secrets to where redaction and the stored settings look for them.
    work.stored()
    check_work(work)
    for path in set(planned_paths(work, directory)) - set(planned_paths(load_work(directory), directory)):
        is_in_earlier_part = path.parent != directory and (path.parent / RECORD_FILE).exists()
        if os.path.lexists(path) and not is_in_earlier_part:
            raise Refused(f"{path} exists and would be overwritten: move it away, or start a new run")
    for warning in request.warnings:
        terminal.warn(warning)
    store(work, directory)
    record.provenance.update(command=[*command[:3], *redact_command(words)], config_files=hashes(work.files))
    record.write(directory)
    return work


def _with_overrides(command: list[str], overrides: list[Override]) -> list[str]:
    """The words of a run's command, with these in place of its earlier settings of the same names."""
    earlier = parse_arguments(old_scripts.translate(command) if command[0] in old_scripts.NAMES else command).typed
    end = earlier.index("--") if "--" in earlier else len(earlier)
    words, program = earlier[:end], earlier[end:]
    for override in overrides:
        if program and override.key.endswith((".script", ".args")):
            raise Refused(f"resume cannot change {override.key} of a run that has words after --; start a new run")
        same = [word for word in words if word.lstrip("+~").partition("=")[0] == override.key]
        # A swept setting keeps its place, and so the points keep their order.
        place = words.index(same[0]) if same and isinstance(override.value, Swept) else len(words)
        words = [word for word in words if word not in same]
        words.insert(place, override.word)
    if any(HIDDEN in word for word in program):
        raise Refused("the run's command had a secret after --, which was not stored; start a new run")
    for word in set(words) - {override.word for override in overrides}:
        if HIDDEN in word:
            raise Refused(f"the run's command had a secret that was not stored; give it again, for {word}")
        if _NAMES_LATEST.search(word):
            raise Refused(f"{word} means another run by now; give that setting again, or start a new run")
    return [*words, *program]


def _handle(directory: Path) -> str:
    if directory.is_relative_to(outputs_root()):
        parts = directory.relative_to(outputs_root()).parts
        if len(parts) > 1 and (suffix := re.fullmatch(r"\d\d-\d\d-\d\d_.*_([0-9a-f]{8})", parts[1])):
            return "/".join([suffix[1], *parts[2:]])
    return short_path(directory)


def _same_process(recorded: dict[str, Any]) -> psutil.Process | None:
    """The recorded process, unless its PID now belongs to another."""
    with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        process = psutil.Process(recorded["pid"])
        if process_identity(process.pid).items() <= recorded.items():
            return process
    return None


def _signal(process: psutil.Process, number: int) -> None:
    with refusing("the run's process belongs to another user", psutil.AccessDenied), suppress(psutil.NoSuchProcess):
        process.send_signal(number)


def _wait_for_end(directory: Path) -> bool:
    deadline = time.monotonic() + _PATIENCE_S
    while read_record(directory).status == "running":
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _compare(arguments: argparse.Namespace) -> None:
    """Show the settings, versions and results in which runs differ."""
    runs = [read_run(directory) for directory in (arguments.run, *arguments.others)]
    sections: list[tuple[str, Callable[[RunFiles], Any], Callable[[str, list[Any]], list[str]]]] = [
        ("Settings", lambda run: run.config, _settings),
        ("Versions, device and inputs", _provenance, _settings),
        ("Results, with their ratio to the first run's", _results, _with_ratios),
    ]
    for title, read, show in sections:
        flat = [flatten(read(run)) for run in runs]
        by_key = {key: [its.get(key) for its in flat] for its_keys in flat for key in its_keys}
        rows = [[key, *show(key, values)] for key, values in by_key.items() if values.count(values[0]) < len(values)]
        if rows:
            terminal.draw([Table(["", *(_handle(run.directory) for run in runs)], rows, title)])
        else:
            terminal.draw([Paragraph(f"{title.partition(', with')[0]}: the same.")])


def _settings(key: str, values: list[Any]) -> list[str]:
    length = _HASH_SHOWN if key.startswith(("inputs", "git", "hub")) else None
    return ["-" if value is None else setting(value)[:length] for value in values]


def _with_ratios(key: str, values: list[Any]) -> list[str]:
    cells = figures(key, values)
    for index, value in enumerate(values[1:], start=1):
        if all(type(amount) in (int, float) and amount > 0 for amount in (value, values[0])) and unit_of(key) != "pct":
            cells[index] += f" ({value / values[0]:.2f}×)"
    return cells


def _provenance(run: RunFiles) -> dict[str, Any]:
    """A recipe's steps and a sweep's points know the device and the inputs."""
    facts = {name: run.record.provenance.get(name) or {} for name in _COMPARED}
    for part in filter(None, run.parts().values()):
        for name, found in _provenance(part).items():
            facts[name] = {**facts[name], **found} if isinstance(found, dict) else facts[name]
    return facts


def _results(run: RunFiles) -> dict[str, Any]:
    """Without the long lists and the ends of ranges, which each run's own report shows."""
    fields = {key: value for key, value in flatten(run.result).items() if not _DETAIL.search(key)}
    return {"status": run.record.status, "duration_s": run.record.duration_s, **fields}
