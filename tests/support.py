"""Using the product as a user does: in a folder of one's own, through the command line."""

import csv
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from runner.config.reading.overrides import parse_arguments
from runner.config.request import read_request
from runner.formats.run_record import COMMON_FILES
from runner.stages import JOB_TYPES
from runner.stages.auto_settings import run as auto_settings

ROOT = Path(__file__).parents[1]
PROGRAMS = Path(__file__).parent / "programs"
STAND_INS = Path(__file__).parent / "stand_ins"

ROCM = ["device=rocm", f"device.env.PYTHONPATH={STAND_INS / 'rocm'}:{PROGRAMS}"]


@dataclass
class Finished:
    code: int
    out: str
    err: str
    directory: Path | None

    def json(self, name):
        return json.loads((self.directory / name).read_text())

    @property
    def result(self):
        return self.json("result.json")

    @property
    def record(self):
        return self.json("run.json")

    def table(self, name):
        return read_table(self.directory / name)


class Shell:
    def __init__(self, folder):
        self.folder = folder
        # A command that each run is started through.
        self.wrapper = []
        home = folder / "home"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("MIOPEN_", "PYTEST_"))}
        # One thread, since two tests run at once.
        self.env.update(HOME=str(home), XDG_CACHE_HOME=str(home / ".cache"), OMP_NUM_THREADS="1")
        self.env["PYTHONPATH"] = str(PROGRAMS)
        # These are slow to fill and hold nothing of ours.
        self.env.setdefault("MPLCONFIGDIR", str(Path.home() / ".cache" / "matplotlib"))
        self.env.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return path

    def start(self, *words, env=None):
        command = [*self.wrapper, sys.executable, "-m", "runner", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(command, cwd=self.folder, env={**self.env, **(env or {})}, text=True, **pipes)

    def finish(self, process, code=0, timeout=900):
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.terminate()
        finished = Finished(process.returncode, out, err, self.latest)
        log = self.latest / "run.log" if self.latest else None
        assert finished.code == code, f"{out}\n{err}\n{log.read_text()[-4000:] if log and log.exists() else ''}"
        assert "Traceback" not in err, err
        if self.runs_this_checkout and self.latest and self.latest.is_relative_to(self.folder / "outputs"):
            assert_only_declared_files(self.latest)
        return finished

    def run(self, *words, code=0, env=None):
        return self.finish(self.start(*words, env=env), code)

    def refused(self, *words, env=None):
        """The one line that the refusal ends with."""
        line = self.run(*words, code=2, env=env).err.splitlines()[-1]
        assert line.startswith("error: ")
        return line

    def obey_permissions(self):
        """Root may read and write anything, until it gives up these capabilities."""
        if not os.getuid():
            dropped = "-dac_override,-dac_read_search,-fowner"
            self.wrapper = [need_program("setpriv"), f"--bounding-set={dropped}", f"--inh-caps={dropped}"]

    def python(self, code, env=None):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        done = subprocess.run(command, cwd=self.folder, env={**self.env, **(env or {})}, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    @property
    def runs_this_checkout(self):
        return self.env.get("PYTHONPATH") == str(PROGRAMS)

    @property
    def latest(self):
        link = self.folder / "outputs" / "latest"
        return link.resolve() if link.exists() else None

    def processes(self):
        """Whatever still lives that was started from this shell."""
        alive = []
        for process in psutil.process_iter():
            try:
                if process.environ().get("HOME") == self.env["HOME"] and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
            except psutil.Error:
                continue
        return alive


def assert_only_declared_files(directory):
    """A file that a stage does not declare could overwrite the user's, in a directory that they chose."""
    stage = json.loads((directory / "run.json").read_text())["stage"]
    # Under `chdir`, the user's own code writes there too.
    if stage and "chdir" not in (directory / "config.yaml").read_text():
        declared = (*COMMON_FILES, *JOB_TYPES[stage].run_files, ".")
        assert [path.name for path in directory.iterdir() if not path.name.startswith(declared)] == []


def request(*words):
    return read_request(parse_arguments([str(word) for word in words]))


def job(*words):
    return request(*words).work.job


def plan(folder, *words):
    """An auto-settings job's result, without the second that a new process takes."""
    composed = job(*words)
    composed.describe()
    return auto_settings.run(composed, folder)


def network(target, shape="[batch, 3, height, width]", **arguments):
    """Overrides that warm one of tests/programs/nets.py on four small shapes."""
    build = "".join(f", {name}: {value}" for name, value in arguments.items())
    model = f"model.networks.main={{build: {{_target_: nets.{target}{build}}}, inputs: [{{shape: {shape}}}]}}"
    return ["stage=warm", model, "shape_grid.min_side=8", "shape_grid.max_side=16", "shape_grid.step=8"]


# With no axis, a warm run on a GPU has no unwarmed shapes to time, which spares four fresh processes.
ONE_SHAPE = network("Small", shape="[1, 3, 8, 8]")[:2]


def read_table(path):
    with path.open(newline="", encoding="utf-8") as table:
        return list(csv.DictReader(table))


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def need_program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if not path:
        skip_or_fail(f"{name} is not installed")
    return path


def skip_or_fail(reason):
    """In CI, a test must not pass by being skipped."""
    if os.environ.get("RUNNER_TEST_NO_SKIPS"):
        pytest.fail(reason)
    pytest.skip(reason)


@contextmanager
def busy_core():
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()
