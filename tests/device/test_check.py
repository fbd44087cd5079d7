"""The device test itself, on the CPU, in an environment that has only torch and transformers."""

import json
import runpy
import subprocess
import sys
import tarfile
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import wait_until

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


def outcomes(output):
    return [figures["outcome"] for figures in json.loads(output.read_text())["checks"].values()]


def logs(output):
    with tarfile.open(output.with_suffix(".tar.gz")) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def test_it_runs_from_the_small_wheels_and_loses_nothing_to_a_stop_or_a_failure(shell):
    wheels, output = shell.folder / "wheels", shell.folder / "figures.json"
    fetch = f"import pathlib, wheels; wheels.fetch(pathlib.Path({str(wheels)!r}))"
    subprocess.run([sys.executable, "-c", fetch], cwd=HERE, check=True)
    assert sum(path.stat().st_size for path in wheels.iterdir()) < 10e6
    venv.create(shell.folder / "env", symlinks=True)
    (site,) = shell.folder.glob("env/lib/*/site-packages")
    for name in ("torch", "transformers"):
        link_with_requirements(name, site)
    assert not any((site / name).exists() for name in ("hydra", "scipy", "matplotlib", "accelerate"))
    # The wheels have no bytecode.
    shell.env.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [shell.folder / "env/bin/python", HERE / "check.py", "--device=cpu", f"--wheels={wheels}"]
    command += [f"--output={output}", f"--folder={shell.folder}"]
    resnet = site / "torchvision/models/resnet.py"
    resnet.parent.mkdir(parents=True)

    resnet.write_text("import time; print('hanging', flush=True); open('hangs', 'w'); time.sleep(600)")
    names = ["resnet", "encoder", "generation", "bundle", "training", "convolution"]
    with subprocess.Popen([*command, *names], env=shell.env) as process:
        try:
            wait_until((shell.folder / "run/hangs").exists)
        finally:
            process.terminate()
    assert outcomes(output) == ["cut off"] + 5 * ["not run"]
    assert logs(output)["logs/resnet/0.out"] == b"hanging\n" and not shell.processes()

    resnet.write_text("raise OSError('broken')")
    done = subprocess.run([*command, "--resume"], env=shell.env, capture_output=True, text=True)
    assert outcomes(output) == ["failed"] + 5 * ["passed"] and done.returncode == 1, done.stdout + done.stderr
    kept = logs(output)
    assert b"broken" in kept["logs/resnet/0.err"] and kept["logs/generation/warm_program.run.log"]
    assert any(name.startswith("logs/encoder/BertModel") and name.endswith("manifest.json") for name in kept)
    checks = json.loads(output.read_text())["checks"]
    assert checks["generation"]["calls"]["LlamaForCausalLM"]["package_calls"] > 140
    assert checks["generation"]["first_round_s"] and checks["generation"]["eager"]["first_round_s"]
    assert checks["training"]["predicted_gib"] == pytest.approx(checks["training"]["measured_gib"], rel=0.05)


def test_the_targets_take_our_faster_way_and_only_checks_that_passed():
    def passed(round_s, **more):
        return {"outcome": "passed", "round_s": round_s, "speedup": 12 / round_s, "first_answer_s": 1, **more}

    checks = {
        "generation": passed(4),
        "inductor_generation": passed(2),
        "compiled_generation": passed(3, first_answer_s=40, second_process={"first_answer_s": 8}),
        "encoder": passed(6),
        "inductor_encoder": {**passed(1), "outcome": "failed"},
        "training": {"outcome": "passed", "memory_error_pct": -6, "step_error_pct": -14},
    }
    targets = runpy.run_path(HERE / "targets.py")
    rows = targets["table"](checks, is_gpu=True)
    assert [row["figure"] for row in rows] == [6, 1.5, 40, 8, None, 2, None, -6, -14]
    assert [row["is_met"] for row in rows] == [True, True, True, False, None, False, None, False, True]
    assert targets["as_text"](rows[0]).endswith("6.00 (the peer: 4.00), met")
