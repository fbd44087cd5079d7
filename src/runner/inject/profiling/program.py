"""The processes of a rank, and putting the hooks into each.

The first checks the device, and runs the user's script or command, or the built-in loop.
"""

import atexit
import importlib
import importlib.util
import json
import os
import platform
import runpy
import shlex
import shutil
import sys
import traceback
from multiprocessing.util import Finalize, register_after_fork
from pathlib import Path
from typing import Any

from ..variables import PROFILE_PLAN_VARIABLE, PROFILE_VARIABLE
from . import patches
from .observer import Observer, seed_everything
from .recorder import StepRecorder


def main() -> int:
    plan_file = os.environ.pop(PROFILE_PLAN_VARIABLE)
    plan = json.loads(Path(plan_file).read_bytes())
    if plan["has_all_threads"]:
        # accelerate sets it to 1, also for a single process.
        os.environ.pop("OMP_NUM_THREADS", None)
    script = sys.argv[0] if sys.argv else None
    if script is None:
        sys.argv.append("profile_model")
        sys.path += [plan["runner_path"], plan["start_dir"]]
    else:
        sys.path.insert(0, str(Path(script).resolve().parent if Path(script).is_absolute() else Path.cwd()))
    backend, refusal = _choose_backend(plan)
    recorder = StepRecorder(plan, backend, is_first=True)
    status = recorder.status
    status["versions"] = {"python": platform.python_version(), "torch": str(recorder.torch.__version__)}
    command = _as_command(script) if script and not refusal else None
    if command == []:
        refusal = f"profile.script: there is no module or command '{script}'"
    status["refused"] = refusal
    recorder.save()
    if refusal:
        recorder.leave(1)
    # From here on, each Python process that this one starts gets the hooks when it imports torch.
    os.environ[PROFILE_VARIABLE] = json.dumps([plan_file, backend])
    try:
        try:
            if command:
                status["runs_a_command"] = True
                recorder.save()
                os.execv(command[0], [*command, *sys.argv[1:]])
            _run(recorder, script)
        except SystemExit as stop:
            if stop.code not in (0, None):
                raise
        recorder.finish()
    except BaseException as error:  # noqa: BLE001 - reported through the status file, and by the exit code
        traceback.print_exc()
        recorder.note_error(error)
    recorder.save()
    code = 1 if status.get("error") or status["refused"] else 0
    if code or status.get("was_stopped"):
        recorder.leave(code)
    return code


def _run(recorder: StepRecorder, script: str | None) -> None:
    if script is None:
        patches.force_ddp_options(recorder)
        importlib.import_module("runner.stages.profile.capture.builtin_loop").train(recorder)
        return
    _install(recorder)
    patches.stand_in_for_torchrun(recorder)
    if Path(script).is_absolute():
        runpy.run_path(script, run_name="__main__")
    else:
        runpy.run_module(script, run_name="__main__", alter_sys=True)


def _as_command(script: str) -> list[str] | None:
    """None for Python code, and an empty list for a name that is nothing."""
    # A wrapper's `python` and `torchrun` must be those of the training environment.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if not Path(script).is_absolute():
        found = shutil.which(script, path=search_path)
        if _is_runnable_module(script) or (found is None and "." in script):
            return None
        command = [found] if found else []
    elif Path(script).suffix == ".py" or not Path(script).is_file():
        return None
    else:
        with Path(script).open("rb") as file:
            first_line = file.readline(256)
        if first_line.startswith(b"#!") and b"python" not in first_line:
            command = [*shlex.split(os.fsdecode(first_line[2:])), script]
        elif first_line.startswith(b"\x7fELF"):
            command = [script]
        elif Path(script).suffix in (".sh", ".bash"):
            command = [shutil.which("bash") or "/bin/sh", script]
        else:
            return None
    os.environ["PATH"] = search_path
    return command


def _is_runnable_module(name: str) -> bool:
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if spec is None or spec.submodule_search_locations is None:
        return spec is not None
    return any(Path(folder, "__main__.py").is_file() for folder in spec.submodule_search_locations)


def _choose_backend(plan: dict[str, Any]) -> tuple[str, str | None]:
    """Also why the job's device cannot be used, if so."""
    job = plan["job"]
    devices = plan["devices"]
    wanted = job["device"]["backend"]
    on_cpu = wanted != "auto" and devices[wanted]["type"] == "cpu"
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch = importlib.import_module("torch")
    found = [] if on_cpu else [name for name, device in devices.items() if _is_present(torch, device)]
    backend = next(iter(found), "cpu") if wanted == "auto" else wanted
    kind = devices[backend]["type"]
    if kind == "cpu":
        # Without this, accelerate's processes each take themselves for rank 0 of 1.
        os.environ["ACCELERATE_USE_CPU"] = "true"
    elif backend not in found:
        present = ", ".join(found) or "only the CPU"
        return "cpu", f"device={backend} is not here: torch {torch.__version__} finds {present}"
    elif (number := getattr(torch, kind).device_count()) < job["profile"]["nproc"]:
        return backend, f"profile.nproc={job['profile']['nproc']}, but torch finds {number} {backend} device(s)"
    return backend, None


def _is_present(torch: Any, device: dict[str, Any]) -> bool:
    """Whether an accelerator is here. `device` is a back end's `TorchDevice`."""
    if device["type"] == "cpu":
        return False
    if device["plugin"]:
        if not importlib.util.find_spec(device["plugin"]):
            return False
        importlib.import_module(device["plugin"])
    if any(bool(getattr(torch.version, name)) != is_set for name, is_set in device["version_fields"].items()):
        return False
    return hasattr(torch, device["type"]) and bool(getattr(torch, device["type"]).is_available())


def _install(recorder: StepRecorder) -> None:
    patches.force_ddp_options(recorder)
    if not recorder.job["profile"]["step_module"]:
        patches.follow_optimizer(recorder)
    if recorder.plan["ways"]:
        seed_everything(recorder.torch, recorder.job["seed"])
        recorder.observer = Observer(recorder.torch, recorder.status, recorder.plan["ways"])
    else:
        recorder.modules.follow()
    recorder.facts.watch_loaders()
    recorder.theirs = patches.ScriptProfiler(recorder)
    # A forked process ends without `atexit`, and keeps only the finalizers that are made after the fork.
    register_after_fork(recorder, lambda _: Finalize(None, recorder.finish, exitpriority=0))


def install_in_descendant(settings: str) -> None:
    plan_file, backend = json.loads(settings)
    try:
        plan = json.loads(Path(plan_file).read_bytes())
    except FileNotFoundError:
        # The run has ended, and this process outlived it.
        return
    recorder = StepRecorder(plan, backend, is_first=False)
    _install(recorder)
    recorder.save()
    print_error = sys.excepthook

    def note_and_print(kind: Any, error: BaseException, stack: Any) -> None:
        recorder.note_error(error)
        print_error(kind, error, stack)

    sys.excepthook = note_and_print
    atexit.register(recorder.finish)
