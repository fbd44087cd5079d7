"""`python -m runner exec -- COMMAND`: runs a program unchanged, with what was warmed.

Without `--report` it replaces this process, and it must start quickly, so it imports neither Hydra nor torch.
"""

import argparse
import dataclasses
import errno
import functools
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from runner.backends.cache_folder import PACKAGE_MANIFEST, PACKAGES, default_cache_dir, mark_in_use
from runner.backends.kernel_cache import ProgramSetup
from runner.backends.registry import caches_in
from runner.backends.rocm.backend import user_db_folder
from runner.backends.rocm.find_db import read_keys
from runner.errors import Refused
from runner.formats.consent import ASSUMPTIONS, check_names
from runner.formats.files import absolute
from runner.inject.environment import ExecSettings, with_injection

NAME = "exec"
USAGE = (
    "python -m runner exec [--cache-dir DIR] [--find-db FILE] [--tuning RUN] [--allow NAME,NAME] [--report FILE] "
    "-- COMMAND [ARG...]"
)
# Enough to tell a find-db from another kind of file.
_CHECKED_BYTES = 2**16


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refused(f"exec: {message}. Usage: {USAGE}")


def parse_options(words: list[str]) -> argparse.Namespace:
    parser = _Parser(usage=USAGE, description="Run a program unchanged, with what was warmed.", allow_abbrev=False)
    parser.add_argument("--cache-dir", metavar="DIR", help="a warm.cache_dir; by default, warm's default folders")
    parser.add_argument(
        "--find-db", metavar="FILE", help="a find-db or conv_problems.txt; convolutions are then adapted on any device"
    )
    parser.add_argument(
        "--report", metavar="FILE", help="when the command ends, write what the packages served and the caches missed"
    )
    parser.add_argument("--tuning", metavar="RUN", help="a run of job=tune_training, or its tuning.json")
    parser.add_argument(
        "--allow",
        metavar="NAME,NAME",
        action="extend",
        type=lambda names: [name.strip() for name in names.split(",")],
        default=[],
        help=f"accept changes that cannot be proved right at each use: {', '.join(ASSUMPTIONS)}",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(words)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("there is no command to run")
    if "" in (options.cache_dir, options.find_db, options.report, options.tuning):
        parser.error("an option's value is empty")
    check_names(options.allow, "--allow")
    return options


def exec_program(words: list[str]) -> NoReturn:
    options = parse_options(words)
    program = _find_program(options.command[0])
    find_db = _checked_find_db(absolute(options.find_db)) if options.find_db else None
    setup = ProgramSetup("report" if options.report else "exec")
    chosen = absolute(options.cache_dir) if options.cache_dir else None
    settings = _prepare(setup, chosen, find_db, needs_cache=bool(chosen) or not options.tuning)
    settings = dataclasses.replace(settings, allowed=options.allow)
    if options.tuning:
        from runner.commands.exec_tuning import read_tuning

        tuning = read_tuning(options.tuning, options.command, options.allow, setup.warnings)
        settings = dataclasses.replace(settings, changes=tuning.applied(options.allow), tuned_with_torch=tuning.torch)
    # Importing the terminal's library would take longer than all the rest of this command.
    for warning in setup.warnings:
        text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in warning)
        print(f"warning: {text}", file=sys.stderr, flush=True)
    # Python finds its environment from the name that it was started by.
    command = options.command if shutil.which(options.command[0]) else [program, *options.command[1:]]
    if options.report:
        from runner.commands.exec_report import run_and_report

        run_and_report(absolute(options.report), setup, settings, functools.partial(_become, program, command, setup))
    _become(program, command, setup, settings)


def _prepare(setup: ProgramSetup, chosen: Path | None, find_db: Path | None, *, needs_cache: bool) -> ExecSettings:
    if chosen and chosen.exists() and not chosen.is_dir():
        raise Refused(f"--cache-dir: {chosen} is not a folder; --find-db takes a file")
    root = chosen or default_cache_dir()
    mark_in_use(root, passes_on=True)
    for cache in caches_in(root).values():
        cache.prepare_program(chosen, setup)
    if find_db and not find_db.stat().st_size:
        setup.warnings.append(f"the find-db {find_db} is empty, so nothing is warmed")
    packages = root / PACKAGES
    has_packages = any(packages.glob(f"[!.]*/{PACKAGE_MANIFEST}"))
    if needs_cache and not find_db and not setup.holds_kernels and not has_packages:
        places = [chosen] if chosen else [user_db_folder(), default_cache_dir()]
        state = "does not exist" if chosen and not chosen.exists() else "is empty"
        where = " and ".join(map(str, places))
        setup.warnings.append(f"the cache in {where} {state}, so no kernel is warmed; run a warm job first")
    return ExecSettings.of(
        setup,
        root,
        find_db=str(find_db) if find_db else None,
        packages_folder=str(packages) if has_packages else None,
    )


def _find_program(name: str) -> str:
    # The environment that holds accel-runner need not be activated.
    program = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    if program:
        return program
    if name.endswith(".py") and Path(name).is_file():
        raise Refused(f"exec: {name} is not a command; write: exec -- python {name}")
    if "=" in name:
        raise Refused(
            f"exec: {name} is not a command. "
            "Its options are --cache-dir, --find-db, --tuning, --allow and --report; variables go before it"
        )
    if "/" in name and Path(name).exists():
        raise Refused(f"exec: {name} is not an executable file")
    raise Refused(f"exec: there is no command '{name}'")


def _checked_find_db(path: Path) -> Path:
    if path.exists() and not path.is_file():
        raise Refused(f"--find-db: {path} is not a plain file, and every process of the program has to read it")
    try:
        if path.stat().st_size and not read_keys(path, _CHECKED_BYTES):
            raise Refused(f"--find-db: {path} names no convolution problem; give a find-db or a conv_problems.txt")
    except OSError as error:
        raise Refused(f"--find-db: cannot read {path}: {error.strerror}") from error
    return path


def _become(program: str, command: list[str], setup: ProgramSetup, settings: ExecSettings) -> NoReturn:
    # Python ignores these two signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, command, with_injection(os.environ, {**setup.variables, **settings.variables()}))
    except OSError as error:
        hint = "; a script needs a #! line" if error.errno == errno.ENOEXEC else ""
        raise Refused(f"exec: cannot start {program}: {error.strerror}{hint}") from error
