import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
from support import PROGRAMS, skip_or_fail

FRAMEWORKS = Path(sys.prefix, "frameworks")


class Program:
    """Lives in `app/`, and is warmed into `cache/`."""

    def __init__(self, shell):
        self.shell, self.folder, self.cache = shell, "app", "cache"

    def use(self, *packages):
        """Only these, since torch behaves differently once it finds Triton."""
        if not (FRAMEWORKS / "installed").exists():
            skip_or_fail("run `make test-slow`, which installs the libraries")
        for name in packages:
            (self.shell.folder / "libraries").mkdir(exist_ok=True)
            for path in FRAMEWORKS.glob(f"{name}*"):
                (self.shell.folder / "libraries" / path.name).symlink_to(path)
        self.shell.env["PYTHONPATH"] = f"{self.shell.folder / 'libraries'}:{PROGRAMS}"
        self.shell.env["PATH"] += f":{FRAMEWORKS / 'bin'}"

    def write(self, name, text):
        return self.shell.write(f"{self.folder}/{name}", text)

    def edit(self, name, old, new):
        """The size and the time stamp stay."""
        path = self.shell.folder / self.folder / name
        before = path.stat()
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def warm(self, *words, **options):
        script = f"warm.script={self.folder}/main.py"
        return self.shell.run("job=warm_program", script, f"warm.cache_dir={self.cache}", *words, **options)

    def plain(self, **env):
        script = f"{self.shell.folder / self.folder}/main.py"
        return self.shell.python(
            f"import subprocess, sys; subprocess.run([sys.executable, {script!r}], check=True)", env
        )

    def ship(self, source=None):
        """As an image build does: all paths and time stamps are new, and the old files are gone."""
        source = source or self.cache
        self.shell.run("job=bundle_cache", f"embed.inputs={source}", "embed.output=bundle.tar.gz")
        self.shell.run(
            "job=restore_cache", "embed.inputs=bundle.tar.gz", "embed.output=opt/a cache", "embed.force=true"
        )
        old = self.shell.folder / self.folder
        self.folder, self.cache = "srv/my service", "opt/a cache"
        shutil.copytree(old, self.shell.folder / self.folder, copy_function=shutil.copy)
        shutil.rmtree(old)
        shutil.rmtree(self.shell.folder / source, ignore_errors=True)

    def bundled_files_with(self, text):
        with tarfile.open(self.shell.folder / "bundle.tar.gz") as bundle:
            return [member.name for member in bundle if text.encode() in bundle.extractfile(member).read()]

    def start(self, report="report.json", *arguments):
        script = f"{self.folder}/main.py"
        return self.shell.start(
            "exec", "--cache-dir", self.cache, "--report", report, "--", sys.executable, script, *arguments
        )

    def run(self, cache, *arguments):
        """What it prints, and the report on one cache."""
        done = self.shell.finish(self.start("report.json", *arguments))
        assert "accel-runner: warning" not in done.err
        return done.out.strip(), self.report(cache)

    def report(self, cache, file="report.json"):
        return json.loads((self.shell.folder / file).read_text())["caches"][cache]


@pytest.fixture
def program(shell):
    shell.env["PYTHONDONTWRITEBYTECODE"] = "1"
    return Program(shell)
