"""`python -m runner exec -- COMMAND`: runs a program unchanged, with what was warmed.

Without `--report` it replaces this process, and it must start quickly, so it imports neither Hydra nor torch.
What only `--tuning` or `--report` needs is imported there.
"""

import argparse
import dataclasses
import errno
import os
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from runner.backends.cache_folder import PACKAGE_MANIFEST, PACKAGES, default_cache_dir, mark_in_use
from runner.backends.kernel_cache import ProgramSetup
from runner.backends.registry import caches_in
from runner.backends.rocm.backend import user_db_folder
from runner.backends.rocm.find_db import read_keys
from runner.errors import EXIT_REFUSED, Refused, refusing
from runner.formats.consent import ASSUMPTIONS
from runner.formats.files import absolute, ensure_writable, hash_path, scratch_folder, write_json
from runner.inject.environment import ExecSettings, with_injection

NAME = "exec"
USAGE = (
    "python -m runner exec [--cache-dir DIR] [--find-db FILE] [--tuning RUN] [--allow NAME,NAME] [--report FILE] "
    "-- COMMAND [ARG...]"
)
_AGAIN = "The tuning is applied, but nothing shows that it is still faster and trains the same; run tune_training again"
_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
# The `si_code` of a signal from the terminal, which the child has got too.
_FROM_KERNEL = 0x80
# Enough to tell a find-db from another kind of file.
_CHECKED_BYTES = 2**16
# glibc raises these limits as a process frees larger blocks, up to these values. Smaller tensors would leave them
# lower than they were in the trial, and each step would give its memory back and then wait for new pages.
_MALLOC_LIMITS = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(64 * 2**20)}
_MAKE_TENSORS_SMALLER = {"bf16", "padding", "labelled_logits", "sdpa"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refused(f"exec: {message}. Usage: {USAGE}")


def parse_options(words: list[str]) -> argparse.Namespace:
    parser = _Parser(usage=USAGE, description="Run a program unchanged, with what was warmed.", allow_abbrev=False)
    parser.add_argument("--cache-dir", metavar="DIR", help="a warm.cache_dir; by default, warm's default folders")
    parser.add_argument(
        "--find-db", metavar="FILE", help="a find-db or conv_problems.txt; convolutions are then adapted on any device"
    )
    parser.add_argument("--report", metavar="FILE", help="at the end, write what packages served and caches missed")
    parser.add_argument("--tuning", metavar="RUN", help="a run of job=tune_training, or its tuning.json")
    about_allow = f"accept changes that cannot be proved right at each use: {', '.join(ASSUMPTIONS)}"
    parser.add_argument("--allow", metavar="NAME,NAME", action="append", default=[], help=about_allow)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(words)
    if options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("there is no command to run")
    if "" in (options.cache_dir, options.find_db, options.report, options.tuning):
        parser.error("an option's value is empty")
    options.allow = [name.strip() for names in options.allow for name in names.split(",")]
    for name in options.allow:
        if name not in ASSUMPTIONS:
            raise Refused(f"--allow: unknown name '{name}'; the names are {', '.join(ASSUMPTIONS)}")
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
        settings = _with_tuning(settings, options.tuning, options.command, setup.warnings)
        if _MAKE_TENSORS_SMALLER.intersection(settings.changes) and os.environ.keys().isdisjoint(_MALLOC_LIMITS):
            setup.variables.update(_MALLOC_LIMITS)
    # Importing the terminal's library would take longer than all the rest of this command.
    for warning in setup.warnings:
        text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in warning)
        print(f"warning: {text}", file=sys.stderr, flush=True)
    # Python finds its environment from the name that it was started by.
    command = options.command if shutil.which(options.command[0]) else [program, *options.command[1:]]
    if options.report:
        _run_and_report(absolute(options.report), program, command, setup, settings)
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
    packages = str(root / PACKAGES) if any(root.glob(f"{PACKAGES}/[!.]*/{PACKAGE_MANIFEST}")) else None
    if needs_cache and not find_db and not setup.holds_kernels and not packages:
        places = [chosen] if chosen else [user_db_folder(), default_cache_dir()]
        state = "does not exist" if chosen and not chosen.exists() else "is empty"
        where = " and ".join(map(str, places))
        setup.warnings.append(f"the cache in {where} {state}, so no kernel is warmed; run a warm job first")
    return ExecSettings.of(setup, root, find_db=str(find_db) if find_db else None, packages_folder=packages)


def _find_program(name: str) -> str:
    # The environment that holds accel-runner need not be activated.
    program = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    if program:
        return program
    if name.endswith(".py") and Path(name).is_file():
        raise Refused(f"exec: {name} is not a command; write: exec -- python {name}")
    if "=" in name:
        options = "--cache-dir, --find-db, --tuning, --allow and --report"
        raise Refused(f"exec: {name} is not a command. Its options are {options}; variables go before it")
    if "/" in name and Path(name).exists():
        raise Refused(f"exec: {name} is not an executable file")
    raise Refused(f"exec: there is no command '{name}'")


def _checked_find_db(path: Path) -> Path:
    if path.exists() and not path.is_file():
        raise Refused(f"--find-db: {path} is not a plain file, and every process of the program has to read it")
    with refusing(f"--find-db: cannot read {path}", OSError):
        if path.stat().st_size and not read_keys(path, _CHECKED_BYTES):
            raise Refused(f"--find-db: {path} names no convolution problem; give a find-db or a conv_problems.txt")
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


def _with_tuning(settings: ExecSettings, word: str, command: list[str], warnings: list[str]) -> ExecSettings:
    """Adds what a `tune_training` run found, and says what is left out or has changed since."""
    from runner.backends import fingerprint
    from runner.formats.run_record import find_run
    from runner.formats.tuning_file import TUNING_FILE, Tuning

    path = absolute(word)
    if not path.is_file():
        path = (path if path.is_dir() else find_run(word)) / TUNING_FILE
    if not path.is_file():
        raise Refused(f"--tuning: {path.parent} has no {TUNING_FILE}; it must be a finished run of job=tune_training")
    tuning = Tuning.read(path)
    settings = dataclasses.replace(settings, changes=tuning.applied(settings.allowed), tuned_with_torch=tuning.torch)
    left_out = tuning.left_out(settings.allowed)
    for change, names in left_out.items():
        assumed = ", and that ".join(ASSUMPTIONS[name] for name in names)
        remedy = f"--allow {','.join(names)} applies it, and assumes that {assumed}"
        warnings.append(f"the tuning's {change} is left out. {remedy}")
    if not settings.changes:
        if not left_out:
            warnings.append(f"{path} has kept no change, so the program runs as it is")
        return settings
    script = Path(tuning.script).name
    given = next((word for word in command if Path(word).name == script), None)
    if given is None:
        warnings.append(f"the tuning is for the script {script}, which this command does not name. {_AGAIN}")
    elif tuning.script_sha256 and Path(given).is_file() and hash_path(Path(given)) != tuning.script_sha256:
        warnings.append(f"the script {given} has changed since the tuning. {_AGAIN}")
    if differences := fingerprint.differences(tuning.machine, fingerprint.host_facts()):
        warnings.append(f"the machine has changed since the tuning: {'; '.join(differences)}. {_AGAIN}")
    return settings


def _run_and_report(
    report: Path, program: str, command: list[str], setup: ProgramSetup, settings: ExecSettings
) -> NoReturn:
    """Runs the command as a child, and ends as it has ended: with its exit code, or by its signal."""
    from runner.inject.compiler_hooks.records import CacheWatch
    from runner.process.counts import read_counts

    if report.is_dir():
        raise Refused(f"--report: {report} is a folder")
    ensure_writable(report.parent, "--report")
    with scratch_folder() as scratch:
        watch = CacheWatch(caches_in(Path(str(settings.cache_root))), setup)
        awaited = {*_PASSED_ON, signal.SIGCHLD}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        child = os.fork()
        if not child:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            try:
                _become(program, command, setup, dataclasses.replace(settings, report_folder=str(scratch)))
            except Refused as refusal:
                print(f"error: {refusal}", file=sys.stderr, flush=True)
            finally:
                # The child must not clean up what is the parent's.
                os._exit(EXIT_REFUSED)
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            received = signal.sigwaitinfo(awaited)
            if received.si_signo != signal.SIGCHLD and received.si_code != _FROM_KERNEL:
                os.kill(child, received.si_signo)
        counts = read_counts(scratch)
        caches = {name: dataclasses.asdict(usage) for name, usage in watch.finish(counts).items()}
        write_json(report, {**_call_report(counts), "caches": caches})
    code = os.waitstatus_to_exitcode(ended[1])
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    sys.exit(code)


def _call_report(counts: Counter[tuple[Any, ...]]) -> dict[str, Any]:
    modules: dict[str, dict[str, Any]] = {}
    for (kind, *name), calls in counts.most_common():
        if kind != "calls":
            continue
        class_name, reason = name
        module = modules.setdefault(class_name, {"package_calls": 0, "eager_calls": 0, "reasons": {}})
        module["eager_calls" if reason else "package_calls"] += calls
        if reason:
            module["reasons"][reason] = calls
        module["speculated_calls"] = counts["speculated", class_name]
    fields = ("package_calls", "eager_calls", "speculated_calls")
    totals = {field: sum(module[field] for module in modules.values()) for field in fields}
    return {"format": 1, **totals, "modules": dict(sorted(modules.items()))}
