"""LeRobot cannot run here, so a script with its layout and arguments takes its place."""

import json
import re
from pathlib import Path

import pytest
from support import PROGRAMS, job, request

from runner.commands.start import check_work
from runner.errors import Refused

CONFIG = """\
policy:
  output_dir: nested/decoy
  gradient_checkpointing: True
output_dir: "ckpt/my pi05"  # a comment
job_name: 'pi05'
steps: 20
"""


@pytest.fixture
def words(shell):
    shell.write("lerobot/src/lerobot/configs/pi05.yaml", CONFIG)
    shell.write("lerobot/src/lerobot/scripts/lerobot_train_profiling.py", (PROGRAMS / "train.py").read_bytes())
    return ["job=profile_pi05", f"profile.project_dir={shell.folder / 'lerobot'}"]


def command(*words):
    return job(*words).launch(Path("RUN"), "1").command


def test_a_dry_run_prints_the_command_and_variables(shell, words):
    for name in ("python", "accelerate"):
        shell.write(f"home/.conda/envs/mine/bin/{name}", "")
    environment = {"PI05_FUSE_PALIGEMMA_QKV": "0", "HOST_CACHE_CAPACITY": "1", "LEROBOT_ENV_NAME": "mine"}
    out = shell.run(
        *words, "dry_run=true", "profile.recompute_layers=0", "profile.mixed_precision=bf16", env=environment
    ).out
    lines = {
        "PI05_FUSE_PALIGEMMA_QKV=0",
        "HOST_CACHE_CAPACITY=20",
        "LEROBOT_PROFILE_WAIT=12",
        "LEROBOT_DDP_STATIC_GRAPH=auto",
    }
    assert lines <= {line.strip() for line in out.splitlines()}
    for part in ("envs/mine/bin/python -m", "--num_processes 8", "--multi_gpu", "--mixed_precision bf16", "--steps=21"):
        assert part in out
    assert re.search(
        r"'--output_dir=ckpt/my pi05_\d{8}_\d{6}' --job_name=pi05_\d{8}_\d{6} --policy.gradient_checkpointing=false",
        out,
    )


def test_it_runs_in_the_project_and_stops_after_the_window(shell, words):
    done = shell.run(*words, "device=cpu", "profile.nproc=1")
    environment = json.loads((done.directory / "script_files/seen0.json").read_text())["environment"]
    hook, project, *_ = environment["PYTHONPATH"].split(":")
    assert hook.endswith("inject/startup") and project == f"{shell.folder}/lerobot/src"
    assert environment["LEROBOT_PROFILE_DIR"] == str(done.directory / "traces")
    assert done.result["ranks"][0]["steps"] == 3


def test_resuming_takes_the_checkpoints_config(shell, words):
    checkpoint = "lerobot/ckpt/my pi05_20260101_000000/checkpoints/last"
    config = shell.write(f"{checkpoint}/pretrained_model/train_config.json", '{"steps": 100}')
    shell.write(f"{checkpoint}/training_state/training_step.json", '{"step": 100}')
    assert command(*words, "profile.resume=true")[-3:] == [f"--config_path={config}", "--resume=true", "--steps=121"]


def test_plain_lerobot(shell, words):
    scripts = shell.folder / "lerobot/src/lerobot/scripts"
    (scripts / "lerobot_train_profiling.py").rename(scripts / "lerobot_train.py")
    assert str(scripts / "lerobot_train.py") in command(*words)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("profile.config=pi0", "pi0.yaml does not exist"),
        ("profile.nproc=0", "at least 1"),
        ("profile.resume=true", "no checkpoint"),
        ("profile.recompute_layers=3", "`all` or 0"),
        ("profile.project_dir=absent", "not a folder"),
        ("profile.python=absent", "no interpreter"),
    ],
)
def test_refusals(words, override, message):
    with pytest.raises(Refused, match=message):
        check_work(request(*words, override).work)
