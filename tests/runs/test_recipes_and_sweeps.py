import re
import subprocess

import pytest
import yaml
from support import network, read_table, request

from runner.errors import Refused

RECIPE = """\
model.networks.main:
  build: {_target_: mine.build}
  inputs: [{shape: [batch, 3, 8, 8]}]
warm.mode: coverage
steps:
  first: {stage: warm, shape_grid.batch: [1, 2, 3]}
  second:
    stage: warm
    shape_grid.batch: {min: 1, max: "${results.first.shapes_planned}", step: 2}
"""
MINE = "import torch\ndef build():\n    return torch.nn.Conv2d(3, 2, 1)\n"


def test_a_recipe_passes_results_on_and_resumes_and_replays(shell):
    shell.write("mine.py", MINE)
    shell.write("recipe.yaml", RECIPE)
    for command in ("init -q", "add mine.py", "-c user.name=a -c user.email=a@example.com commit -qm first"):
        subprocess.run(["git", *command.split()], cwd=shell.folder, check=True)
    done = shell.run("recipe=recipe.yaml", "seed=3")
    assert done.json("second/result.json")["shapes_planned"] == 2
    assert done.record["provenance"]["git"]["dirty"] is False
    assert shell.run("resume", "latest").out.count("skipped") == 2

    (done.directory / "second" / "shapes.csv").unlink()
    resumed = shell.run("resume", "latest").out
    assert resumed.count("skipped") == 1 and "its output shapes.csv is gone" in resumed

    shell.write("mine.py", MINE + "# changed\n")
    replay = shell.run(f"recipe={done.directory}/config.yaml")
    assert "mine.py has changed" in replay.err and "git dirty was False and is True" in replay.err
    for name in ("config.yaml", "second/config.yaml"):
        assert (replay.directory / name).read_text() == (done.directory / name).read_text()
    assert yaml.safe_load((replay.directory / "first/config.yaml").read_text())["seed"] == 3


def test_a_killed_point_does_not_stop_a_sweep_and_resume_repeats_only_it(shell):
    words = [*network("misbehave", unless="mended"), "warm.mode=coverage", "model.networks.main.build.how=kill,=fine"]
    done = shell.run("-m", *words, "hydra.sweep.dir=my sweep", code=1)
    summary = shell.folder / "my sweep" / "summary.csv"
    rows = read_table(summary)
    assert [(row["model.networks.main.build.how"], row["status"]) for row in rows] == [
        ("kill", "failed"),
        ("'=fine", "ok"),
    ]
    assert "SIGKILL" in rows[0]["error"] and "1 of 2 points" in done.err

    compared = shell.run("compare", "my sweep/0", "my sweep/1").out
    assert "build.how" in compared and "failed" in compared and "seed" not in compared

    shell.write("mended", "")
    assert shell.run("resume", "my sweep").out.count("skipped") == 1
    assert [row["status"] for row in read_table(summary)] == ["ok", "ok"]


WITH_A_VARIABLE = """\
    kind: array
    steps:
      base: {job: embed_cache, embed: {inputs: data.bin, raw: true, output: base.h}}
      own: {extends: base, embed.format: "${kind}", embed.output: "${kind}.h"}
"""


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_a_recipes_own_variable_is_swept_and_a_step_without_it_runs_once(shell, launcher):
    shell.write("data.bin", b"x")
    shell.write("recipe.yaml", WITH_A_VARIABLE)
    done = shell.run("-m", "recipe=recipe.yaml", "+kind=array,vector", f"hydra/launcher={launcher}")
    assert ["std::vector" in (shell.folder / name).read_text() for name in ("array.h", "vector.h")] == [False, True]
    assert (done.directory / "0/base").samefile(done.directory / "1/base")
    assert not (done.directory / "0/own").samefile(done.directory / "1/own")
    assert shell.run("resume", "latest").record["status"] == "ok"


def test_a_name_that_nothing_refers_to_is_still_a_mistake(shell):
    recipe = shell.write("recipe.yaml", WITH_A_VARIABLE)
    with pytest.raises(Refused, match="unknown setting 'kinds'"):
        request(f"recipe={recipe}", "+kinds=vector")
    with pytest.raises(Refused, match="given twice"):
        request("-m", "job=auto_settings", "auto_settings.pin={tp:1},{tp:2}", "auto_settings.pin={mbs:1},{mbs:2}")


def test_a_finished_plan_is_not_made_again(shell):
    done = shell.run("job=auto_settings", "auto_settings.tokens=2e8")
    assert re.search(r"The training takes \d+ min", done.out)
    assert "nothing has changed" in shell.run("resume", "latest").out
