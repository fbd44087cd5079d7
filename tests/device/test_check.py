"""The device test itself, on the CPU, in an environment that has only torch and transformers."""

import json
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def link_with_requirements(name, site):
    package = metadata.distribution(name)
    entries = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
    new = [entry for entry in entries if not (site / entry).exists()]
    for entry in new:
        (site / entry).symlink_to(package.locate_file(entry))
    for required in map(Requirement, package.requires or () if new else ()):
        if not required.marker or required.marker.evaluate({"extra": ""}):
            link_with_requirements(required.name, site)


def test_it_passes_from_the_small_wheels(shell):
    wheels, output = shell.folder / "wheels", shell.folder / "figures.json"
    fetch = f"import pathlib, wheels; wheels.fetch(pathlib.Path({str(wheels)!r}))"
    subprocess.run([sys.executable, "-c", fetch], cwd=HERE, check=True)
    assert sum(path.stat().st_size for path in wheels.iterdir()) < 10e6
    venv.create(shell.folder / "env", symlinks=True)
    (site,) = shell.folder.glob("env/lib/*/site-packages")
    for name in ("torch", "transformers"):
        link_with_requirements(name, site)
    assert not any((site / name).exists() for name in ("hydra", "scipy", "matplotlib", "accelerate"))
    command = [shell.folder / "env/bin/python", HERE / "check.py", "--device=cpu", f"--wheels={wheels}"]
    command += [
        f"--output={output}",
        f"--folder={shell.folder}",
        "encoder",
        "generation",
        "bundle",
        "training",
        "convolution",
    ]
    done = subprocess.run(command, env=shell.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads(output.read_text())["checks"]
    assert checks["generation"]["calls"]["LlamaForCausalLM"]["package_calls"] > 200
    assert checks["training"]["predicted_gib"] == pytest.approx(checks["training"]["measured_gib"], rel=0.05)
