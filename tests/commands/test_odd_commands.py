"""Pasted commands, short names and `resume` with changes, beyond their plain cases."""

import sys

import pytest
import yaml
from support import job

EMBED = ["job=embed_cache", "embed.raw=true"]
RECIPE = "embed.raw: true\nsteps:\n  first: {job: embed_cache, embed.inputs: a}\n"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    (tmp_path / "bin").mkdir()
    return tmp_path


@pytest.fixture
def shell(shell):
    shell.write("a", b"a")
    shell.write("b", b"bb")
    return shell


def settings_of(directory):
    return yaml.safe_load((directory / "config.yaml").read_text())


def test_a_module_is_not_taken_for_the_command_of_its_name(here):
    (here / "bin/serve").touch(0o755)
    command = job("warm", "--", "python", "-m", "serve").warm.command()
    assert command[1:] == ["-m", "serve"] and command[0].endswith("/python")


def test_another_version_of_python_is_not_taken_for_ours(here, monkeypatch):
    for name in ("python3.7", "python"):
        (here / "bin" / name).touch(0o755)
    monkeypatch.setattr(sys, "executable", str(here / "bin/python"))
    assert job("profile", "--", "python3.7", "train.py").profile.python == str(here / "bin/python3.7")
    assert job("profile", "--", "python3.6", "train.py").profile.python == "python3.6"


def test_a_python_that_is_set_beats_the_active_environment(here, monkeypatch):
    (here / "bin/python").touch(0o755)
    monkeypatch.setenv("CONDA_PREFIX", str(here))
    assert job("profile", "profile.python=lab", "--", "python", "train.py").profile.python == "lab"


def test_the_separator_may_follow_the_script(here):
    assert job("profile", "train.py", "--", "--lr", "1").profile.args == "--lr 1"


def test_a_later_model_replaces_an_earlier_id(here):
    expected = job("job=auto_settings", "model=llama3_8b").model
    assert job("job=auto_settings", "model=Qwen/Qwen3-32B", "model=llama3_8b").model == expected


def test_a_correction_counts_after_an_earlier_resume_and_inside_the_runs_directory(shell):
    # Without embed.raw, the step fails only when it reads its input.
    shell.write("recipe.yaml", RECIPE.replace("true", "false"))
    assert shell.start("recipe=recipe.yaml", "hydra.run.dir=.").wait()
    assert shell.start("resume", ".").wait()
    shell.write("recipe.yaml", RECIPE)
    assert "recipe.yaml has changed" in shell.run("resume", ".").out


def test_a_correction_counts_for_a_step_that_has_not_started_or_whose_file_is_renamed(shell):
    shell.write("recipe.yaml", RECIPE.replace("true", "false") + "  second: {job: mine.yaml}\n")
    shell.write("mine.yaml", "job: embed_cache\nembed.inputs: a\n")
    assert shell.start("recipe=recipe.yaml").wait()
    mine = shell.write("mine.yaml", "job: embed_cache\nembed.inputs: b\n")
    assert shell.start("resume", "latest").wait()
    assert settings_of(shell.latest)["steps"]["second"]["embed"]["inputs"] in ("b", ["b"])

    mine.rename(shell.folder / "renamed.yaml")
    shell.write("recipe.yaml", RECIPE + "  second: {job: renamed.yaml}\n")
    shell.run("resume", "latest")


def test_a_new_step_does_not_overwrite_the_users_files(shell):
    shell.write("recipe.yaml", RECIPE)
    shell.run("recipe=recipe.yaml", "hydra.run.dir=mine")
    precious = shell.write("mine/second/config.yaml", "precious")
    shell.write("recipe.yaml", RECIPE + "  second: {job: embed_cache, embed.inputs: b}\n")
    assert "would be overwritten" in shell.refused("resume", "mine")
    assert precious.read_text() == "precious"


def test_a_replay_of_latest_does_not_become_a_later_run(shell):
    shell.run(*EMBED, "embed.inputs=a")
    replay = shell.run("job=outputs/latest/config.yaml").directory
    before = settings_of(replay)
    shell.run(*EMBED, "embed.inputs=b")
    assert "nothing has changed" in shell.run("resume", replay).out
    assert "another run by now" in shell.refused("resume", replay, "seed=1")
    assert settings_of(replay) == before


def test_a_longer_sweep_keeps_its_finished_points(shell):
    shell.run("-m", *EMBED, "seed=1", "embed.inputs=a,b")
    assert shell.run("resume", "latest", "seed=1,2").out.count("skipped") == 2


def test_a_search_is_resumed_although_its_file_has_changed(shell):
    text = "job: embed_cache\nembed.raw: true\n"
    shell.write("mine.yaml", text)
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "objective=size_bytes"]
    shell.run("-m", "job=mine.yaml", *search, "embed.inputs=a,b")
    shell.write("mine.yaml", text + "# a note\n")
    assert "skipped" in shell.run("resume", "latest").out


def test_an_old_scripts_run_takes_overrides(shell):
    shell.run("embed-cache", "-o", "out.h", "a", "embed.raw=true")
    assert settings_of(shell.run("resume", "latest", "seed=1").directory)["seed"] == 1


def test_an_override_that_would_be_ignored_is_refused(shell):
    shell.run(*EMBED, "embed.inputs=a", "--", "--lr", "1")
    for word in ("profile.args=x", "hydra.run.dir=other", "+dry_run=true"):
        assert "resume cannot change" in shell.refused("resume", "latest", word)
