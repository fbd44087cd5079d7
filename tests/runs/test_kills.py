"""SIGKILL at random moments, in each stage. RUNNER_TEST_KILLS=200 makes that many kills in all."""

import json
import os
import random
import shutil
import time

import psutil
import pytest
from made_traces import steps, text
from support import ONE_SHAPE, ROCM, Shell, wait_until

KILLS = int(os.environ.get("RUNNER_TEST_KILLS", "8"))
pytestmark = pytest.mark.slow
# Each job's share of the kills, and the file that shows whether its work is whole.
JOBS = {
    "header": (0.15, ["job=embed_cache", "embed.inputs=data.bin", "embed.raw=true", "embed.output=all.h"], "all.h"),
    "bundle": (0.15, ["job=bundle_cache", "embed.inputs=source", "embed.output=new.tgz"], "new.tgz"),
    "restore": (
        0.15,
        ["job=restore_cache", "embed.inputs=old.tgz", "embed.output=cache", "embed.force=true"],
        "cache/399",
    ),
    "auto_settings": (0.15, ["job=auto_settings"], "outputs/latest/layouts.csv"),
    "analyze": (0.15, ["job=analyze_traces", "profile.traces=trace.json"], "outputs/latest/steps.csv"),
    "warm": (0.15, [*ONE_SHAPE, *ROCM, "warm.cache_dir=cache"], "outputs/latest/conv_problems.txt"),
    "profile": (0.1, ["job=profile_model", "profiler=quick", "profile.seq_len=16"], None),
}


@pytest.fixture(scope="module")
def users_folder(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("user"))
    shell.write("data.bin", random.Random(0).randbytes(2**23))
    shell.write("trace.json", text(steps(2000)))
    shell.write("source/accel-runner.json", json.dumps({"format": 1, "fingerprint": {"backend": "cpu"}}))
    for number in range(400):
        shell.write(f"source/{number}", random.Random(number).randbytes(10_000))
    shell.run("job=bundle_cache", "embed.inputs=source", "embed.output=old.tgz")
    shutil.rmtree(shell.folder / "outputs")
    return shell.folder


def copy_of(users_folder, folder):
    shutil.copytree(users_folder, folder)
    shell = Shell(folder)
    (folder / "temp").mkdir()
    shell.env["TMPDIR"] = str(folder / "temp")
    return shell


def kill(shell, process, only_the_runner):
    for victim in shell.processes():
        if (victim.pid == process.pid) == only_the_runner:
            try:
                victim.kill()
            except psutil.NoSuchProcess:
                continue


@pytest.mark.parametrize("name", JOBS)
def test_no_false_ok_no_orphan_no_damage(tmp_path, users_folder, name):
    share, words, output = JOBS[name]
    users_files = {
        path.relative_to(users_folder): path.read_bytes() for path in users_folder.rglob("*") if path.is_file()
    }
    unbroken, chance = copy_of(users_folder, tmp_path / "unbroken"), random.Random(name)
    took = unbroken.run(*words).record["duration_s"]

    def is_whole(shell):
        if output is None:
            return bool(json.loads((shell.latest / "result.json").read_text())["ranks"])
        return (shell.folder / output).read_bytes() == (unbroken.folder / output).read_bytes()

    kills_left = max(round(share * KILLS), 1)
    for number in range(10 * kills_left):
        shell = copy_of(users_folder, tmp_path / str(number))
        process = shell.start(*words)
        wait_until(lambda shell=shell: shell.latest)
        time.sleep(chance.uniform(0, took))
        kill(shell, process, only_the_runner=chance.random() < 0.5)
        process.communicate()
        wait_until(lambda shell=shell: not shell.processes(), timeout=20)
        if json.loads((shell.latest / "run.json").read_text())["status"] == "ok":
            assert is_whole(shell)
        else:
            kills_left -= 1
        for file in (shell.folder / "cache").glob("[0-9]*"):
            assert file.read_bytes() == (users_folder / "source" / file.name).read_bytes()
        assert shell.run("resume", "latest").record["status"] == "ok" and is_whole(shell)
        assert all((shell.folder / path).read_bytes() == content for path, content in users_files.items())
        assert not list(shell.folder.rglob(".accel-runner-*"))
        shutil.rmtree(shell.folder)
        if not kills_left:
            break
    assert not kills_left, "too few kills came before the end"
