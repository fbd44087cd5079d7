"""Putting the hooks into a process of the user's program."""

from __future__ import annotations

import atexit
import json
import multiprocessing.util
import sys
from pathlib import Path
from typing import Any

from . import patches
from .observer import Observer, seed_everything
from .recorder import Recorder
from .script_profiler import ScriptProfiler


def install(recorder: Recorder) -> None:
    patches.force_ddp_options(recorder)
    if not recorder.job["profile"]["step_module"]:
        patches.follow_optimizer(recorder)
    if recorder.plan["is_trial"]:
        seed_everything(recorder.torch, recorder.job["seed"])
        recorder.observer = Observer(recorder.torch, recorder.status)
    else:
        recorder.modules.follow()
    recorder.facts.watch_loaders()
    recorder.theirs = ScriptProfiler(recorder)
    # A forked process ends without `atexit`, and keeps only the finalizers that are made after the fork.
    multiprocessing.util.register_after_fork(recorder, _finish_with_process)


def install_in_descendant(settings: str) -> None:
    plan_file, backend = json.loads(settings)
    try:
        plan = json.loads(Path(plan_file).read_bytes())
    except FileNotFoundError:
        # The run has ended, and this process outlived it.
        return
    recorder = Recorder(plan, backend, is_first=False)
    install(recorder)
    recorder.save()
    print_error = sys.excepthook

    def note_and_print(kind: Any, error: BaseException, stack: Any) -> None:
        recorder.note_error(error)
        print_error(kind, error, stack)

    sys.excepthook = note_and_print
    atexit.register(recorder.finish_and_save)


def _finish_with_process(recorder: Recorder) -> None:
    multiprocessing.util.Finalize(None, recorder.finish_and_save, exitpriority=0)
