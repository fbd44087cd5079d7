"""Runs the commands of the device test's checks, each check within its own time limit, and keeps their logs."""

import json
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from contextlib import suppress
from pathlib import Path

import wheels

PROGRAM = Path(__file__).resolve().with_name("program.py")
# A job that is told to stop ends its program, which is in a process group of its own.
GRACE_S = 10
DESCRIBE = """
import json, sys, torch, transformers
from runner.workload.settings import DeviceSettings
from runner.workload.hardware import open_device
device = open_device(DeviceSettings(backend=sys.argv[1]), "DEVICE=cpu")
more = {"name": device.name, "transformers": transformers.__version__, "type": device.handle.type}
print(json.dumps({**device.fingerprint(), **more}))
"""


class Failure(Exception):
    pass


def require(condition, problem):
    if not condition:
        raise Failure(problem)


class Machine:
    def __init__(self, device, folder):
        self.folder = folder
        search_path = [wheels.ROOT / "src", folder / "packages", *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, search_path)), "HF_HUB_OFFLINE": "1"}
        self.start("machine", 120)
        self.facts = json.loads(self.python("-c", DESCRIBE, device).splitlines()[-1])
        self.is_gpu = self.facts["type"] != "cpu"

    def start(self, check, limit_s):
        self._deadline = time.monotonic() + limit_s
        self._logs = self.folder / "logs" / check
        shutil.rmtree(self._logs, ignore_errors=True)
        self._logs.mkdir(parents=True)

    def python(self, *words, **variables):
        """Returns what it printed. That goes to files, so a command that is cut off leaves it too."""
        command = [sys.executable, *map(str, words)]
        number = len(list(self._logs.glob("*.out")))
        out, err = self._logs / f"{number}.out", self._logs / f"{number}.err"
        err.write_text(f"$ {shlex.join(command)}\n")
        with out.open("w") as out_file, err.open("a") as err_file:
            files = {"stdin": subprocess.DEVNULL, "stdout": out_file, "stderr": err_file}
            environment = {**self._environment, **variables}
            process = subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True, **files)
        try:
            process.wait(self._deadline - time.monotonic())
        finally:
            if process.returncode is None:
                _stop(process)
        require(not process.returncode, err.read_text(errors="replace")[-1500:].strip())
        return out.read_text(errors="replace")

    def job(self, name, *words):
        run = self.folder / "outputs/latest"
        run.unlink(missing_ok=True)
        try:
            self.python("-m", "runner", f"job={name}", *words)
        finally:
            for path in filter(Path.exists, (run / "run.log", run / "result.json")):
                shutil.copy(path, self._logs / f"{name}.{path.name}")
        return json.loads((run / "result.json").read_text())

    def program(self, work, *more, exec_options=(), **variables):
        prefix = ["-m", "runner", "exec", *exec_options, "--", sys.executable] if exec_options else []
        output = self.python(*prefix, PROGRAM, work, self.facts["type"], *more, **variables)
        return json.loads(output.splitlines()[-1])

    def eager(self, work):
        """All checks of one work share this run."""
        stored = self.folder / f"{work}.eager.json"
        if not stored.exists():
            stored.write_text(json.dumps(self.program(work)))
        return json.loads(stored.read_text())

    def under_exec(self, work, figures, *options):
        """Returns the report. The values must be those of a plain run."""
        eager = self.eager(work)
        report_file = self._logs / "report.json"
        served = self.program(work, exec_options=[*options, "--report", report_file])
        report = json.loads(report_file.read_text())
        rows = zip(eager["values"], served["values"], strict=True)
        errors = [math.dist(expected, actual) / math.hypot(*expected) for expected, actual in rows]
        figures.update(served["times"], model=served.get("model"), relative_error=max(errors), calls=report["modules"])
        # The GPU's models are in bfloat16 or TF32. There, rounding may also send a token to another expert.
        limit = (0.3 if work == "experts" else 0.1) if self.is_gpu else 1e-4
        require(all(error < limit for error in errors), f"the values differ by {max(errors):.2g} of their size")
        return report

    def keep_manifests(self, cache):
        for path in self.folder.glob(f"{cache}/packages/*/manifest.json"):
            shutil.copy(path, self._logs / f"{path.parent.name}.manifest.json")

    def pack_logs(self, archive):
        unfinished = archive.with_name(f"{archive.name}.tmp")
        with tarfile.open(unfinished, "w:gz") as tar:
            tar.add(self.folder / "logs", "logs")
        unfinished.replace(archive)


def _stop(process):
    os.killpg(process.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
