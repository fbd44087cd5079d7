"""However a run ends, its status is true and no process is left."""

import json
import os
import signal
import subprocess

import pytest
from support import network, wait_until

HANG = [*network("misbehave", how="hang"), "warm.mode=coverage"]


def hanging(shell):
    path = shell.folder / "hanging"
    return int(wait_until(lambda: path.exists() and path.read_text()))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal(shell, number, code):
    process = shell.start(*HANG)
    hanging(shell)
    process.send_signal(number)
    assert shell.finish(process, code).record["status"] == "interrupted"
    assert not shell.processes()


@pytest.mark.parametrize(("how", "cause"), [("kill", "killed by SIGKILL"), ("exit", "before the stage was done")])
def test_a_child_that_dies(shell, how, cause):
    done = shell.run(*network("misbehave", how=how), "warm.mode=coverage", code=1)
    assert done.record["status"] == "failed" and cause in done.err


def test_a_time_limit(shell):
    assert "time limit" in shell.run(*HANG, "timeout_s=1", code=1).record["error"]
    assert not shell.processes()


def test_a_background_run_is_followed_and_stopped(shell):
    started = shell.run(*HANG, "background=true")
    assert f"pid: {started.record['process']['pid']}" in started.out
    follower = shell.start("logs", "-f", "latest")
    hanging(shell)
    assert "running" in shell.run("runs").out
    assert "still running" in shell.refused("resume", "latest")
    shell.run("stop", started.directory.name[-8:])
    assert "stopped by SIGTERM" in shell.finish(follower).out
    assert started.record["status"] == "interrupted"
    wait_until(lambda: not shell.processes())


def test_a_killed_runner_takes_its_processes_along_and_its_pid_is_never_signalled_again(shell):
    started = shell.run(*HANG, "background=true")
    hanging(shell)
    record = started.record
    os.kill(record["process"]["pid"], signal.SIGKILL)
    wait_until(lambda: not shell.processes())
    with subprocess.Popen(["sleep", "60"]) as bystander:
        record["process"]["pid"] = bystander.pid
        (started.directory / "run.json").write_text(json.dumps(record))
        shell.run("stop", "latest")
        assert bystander.poll() is None
        bystander.kill()
    assert "the runner was killed" in shell.run("show", "latest").err
    assert started.record["status"] == "interrupted"
