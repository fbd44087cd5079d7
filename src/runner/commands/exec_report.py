"""`exec --report`: runs the command as a child, and then writes what its packages served and its caches missed."""

import dataclasses
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from runner.backends.kernel_cache import ProgramSetup
from runner.backends.registry import caches_in
from runner.errors import EXIT_REFUSED, Refused
from runner.formats.files import ensure_writable, write_json
from runner.formats.scratch import scratch_folder
from runner.inject.compiler_hooks.records import CacheWatch
from runner.inject.environment import ExecSettings
from runner.process.counts import Name, read_counts

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
# The `si_code` of a signal from the terminal, which the child has got too.
_FROM_KERNEL = 0x80


def run_and_report(
    report: Path, setup: ProgramSetup, settings: ExecSettings, become: Callable[[ExecSettings], NoReturn]
) -> NoReturn:
    """Ends as the command has ended: with its exit code, or by its signal."""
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
            _start(become, dataclasses.replace(settings, report_folder=str(scratch)))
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


def _start(become: Callable[[ExecSettings], NoReturn], settings: ExecSettings) -> NoReturn:
    try:
        become(settings)
    except Refused as refusal:
        print(f"error: {refusal}", file=sys.stderr, flush=True)
    finally:
        # The child must not clean up what is the parent's.
        os._exit(EXIT_REFUSED)


def _call_report(counts: Counter[Name]) -> dict[str, Any]:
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
