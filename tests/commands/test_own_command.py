"""What a new user types: a pasted command, a model's id, a short device name, `--help`, and `resume`."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import job, need_program, request

from runner.errors import Refused

PLAN = "{job: auto_settings, model: llama3_8b, device: h200}"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    "command, script, args",
    [
        ("python train.py --epochs 3", "train.py", "--epochs 3"),
        (f"{sys.executable} -u train.py 'a b' '${{x}}'", "train.py", "'a b' '${x}'"),
        ("python3 -m lab.train -m", "lab.train", "-m"),
        ("python -X dev train.py", "python", "-X dev train.py"),
        ("torchrun --nproc-per-node 2 train.py", "torchrun", "--nproc-per-node 2 train.py"),
        ("SEED=1 python train.py", "env", "SEED=1 python train.py"),
    ],
)
def test_a_short_command_is_the_same_job(command, script, args):
    words = shlex.split(command)
    for short, name in (("warm", "warm_program"), ("profile", "profile_script"), ("tune", "tune_training")):
        composed = job(short, "seed=3", "--", *words)
        settings = getattr(composed, composed.stage)
        assert (settings.script, settings.args, composed.seed, composed.name) == (script, args, 3, name)
        assert composed == job(f"job={name}", "seed=3", "--", *words)


def test_a_script_that_is_set_gets_only_arguments_and_the_separator_may_be_left_out():
    assert job("profile", "profile.script=a.py", "--", "python", "b.py").profile.args == "python b.py"
    assert job("profile", "seed=1", "train.py", "--lr", "1") == job("profile", "seed=1", "--", "train.py", "--lr", "1")


def test_another_python_stays_the_one_that_runs():
    assert job("profile", "--", "/opt/lab/bin/python", "train.py").profile.python == "/opt/lab/bin/python"
    assert job("warm", "--", "/opt/lab/bin/python", "serve.py").warm.script == "/opt/lab/bin/python"


@pytest.mark.slow
def test_a_pasted_torchrun_command_is_profiled_on_both_ranks_and_replays(shell):
    code = """
        import torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer = torch.optim.SGD(model.parameters())
        while True:
            model(torch.ones(8)).sum().backward()
            optimizer.step()
    """
    shell.write("train.py", code)
    done = shell.run("profile", "profiler=quick", "--", "torchrun", "--standalone", "--nproc-per-node", "2", "train.py")
    assert done.result["world_size"] == 2
    assert job(f"job={done.directory}").profile.args == "--standalone --nproc-per-node 2 train.py"


def test_a_model_is_named_by_its_id_or_folder_and_a_device_by_a_part_of_its_name():
    Path("mine").mkdir()
    Path("plan.yaml").write_text("job: auto_settings\nmodel: Qwen/Qwen3-32B\ndevice: 4090\n")
    for name in ("Qwen/Qwen3-32B", "mine"):
        assert job("job=auto_settings", f"model={name}") == job("job=auto_settings", "model=hf", f"model.id={name}")
    from_file = job("job=plan.yaml")
    assert from_file.model.id == "Qwen/Qwen3-32B"
    for name in ("rtx_4090", "RTX4090"):
        assert job("job=auto_settings", f"device={name}").device == from_file.device


@pytest.mark.parametrize(
    "words, hint",
    [
        ("job=profile_script script=x.py", "did you mean 'profile.script'?"),
        ("warm script=x.py", "did you mean 'warm.script'?"),
        ("job=auto_settings device=h100", "device=h100_80gb or device=h100_96gb"),
        ("job=auto_settings device=h20", "unknown device"),
        ("tune", "your command after --"),
    ],
)
def test_a_hint_leads_to_the_jobs_own_setting(words, hint):
    with pytest.raises(Refused) as refusal:
        request(*words.split())
    assert hint in str(refusal.value)


def test_help_after_a_job_shows_its_example_and_only_its_settings(shell):
    said = shell.run("tune", "--help").out
    assert "runner tune -- python train.py" in said and "profile.allow=" in said and "Consent" in said
    assert "warm." not in said and "profile.mbs" not in said and "Config groups" not in said
    assert "auto_settings.devices=8" in shell.run("job=auto_settings", "--help").out


def test_resume_takes_up_a_corrected_recipe_and_overrides_and_keeps_what_they_leave(shell):
    def write(file):
        shell.write("lab.yaml", f"steps:\n  plan: {PLAN}\n  pack: {{job: embed_cache, embed: {file}}}\n")

    shell.write("data.bin", "abc")
    write('{raw: true, inputs: ["${results.plan.cap_gib}"], output: a.h}')
    failed = shell.run("recipe=lab.yaml", code=2)
    planned_at = failed.json("plan/run.json")["started_at"]
    write("{raw: true, inputs: [data.bin], output: a.h}")
    assert shell.run("resume", "latest").directory == failed.directory and (shell.folder / "a.h").exists()
    shell.run("resume", "latest", "steps.pack.embed.output=b.h")
    assert (shell.folder / "b.h").exists() and failed.json("plan/run.json")["started_at"] == planned_at
    done = shell.run("resume", "latest", "steps.plan.auto_settings.devices=4")
    assert done.result["steps"]["pack"]["output"].endswith("b.h") and "× 4" in done.out
    stored = (done.directory / "config.yaml").read_text()
    assert "unknown setting" in shell.refused("resume", "latest", "steps.plan.auto_settings.device=4")
    assert (done.directory / "config.yaml").read_text() == stored


def test_a_run_leaves_a_checkout_clean_and_hides_none_of_the_users_files(shell):
    def untracked():
        command = [need_program("git"), "status", "--porcelain", "-uall", "outputs"]
        return subprocess.check_output(command, cwd=shell.folder, text=True)

    subprocess.run([need_program("git"), "init", "-q", shell.folder], check=True)
    shell.run("job=auto_settings")
    assert untracked() == ""
    shell.write("outputs/notes.txt", "mine")
    assert untracked() == "?? outputs/notes.txt\n"
