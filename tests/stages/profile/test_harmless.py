"""A script that we stop early leaves the user's files as they were."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time

import pytest
import torch
from support import wait_until

from runner.formats.journal import Journal
from runner.inject.environment import with_injection
from runner.stages.profile.capture.protect_files import start_journal

JOB = ["job=profile_script", "profile.script=train.py", "profiler=quick", "device=cpu"]
CHANGES = {
    "write": "open('model.pt', 'w').write('new')",
    "append": "open('logs/train.log', 'a').write('more')",
    "truncate": "os.truncate('model.pt', 1)",
    "replace": "Path('new.tmp').write_text('new'); os.replace('new.tmp', 'model.pt')",
    "rotate": "shutil.rmtree('ckpt-1'); os.rename('ckpt-2', 'ckpt-1'); os.makedirs('ckpt-2/a'); open('ckpt-2/w', 'w')",
    "rename, then write": "os.rename('model.pt', 'old.pt'); open('old.pt', 'w').write('new')",
    "move into a new folder, then write": "os.mkdir('b'); os.rename('ckpt-1', 'b/c'); open('b/c/w', 'w').write('new')",
    "through a link": "open('latest/w', 'w').write('new')",
    "move a link": "os.remove('latest'); os.symlink('ckpt-1', 'latest')",
    "a hard link": "open('twin', 'w').write('new')",
    "a folder becomes a file": "shutil.rmtree('ckpt-1'); open('ckpt-1', 'w').write('new')",
    "mode": "os.chmod('model.pt', 0o600)",
    "copy": "shutil.copytree('ckpt-1', 'ckpt-2', dirs_exist_ok=True)",
    "temporary file": "os.rename(tempfile.mkstemp()[1], 'ckpt-3')",
    "database": "import sqlite3; sqlite3.connect('runs.db').execute('create table more (a)')",
    "child process": "subprocess.run([sys.executable, '-c', 'open(\"model.pt\", \"w\")'])",
    "rm and mv": "os.system('rm -rf ckpt-1 && mv ckpt-2 ckpt-1 && mv model.pt logs/')",
    "cp, mkdir and ln": "os.system('mkdir -p x/y; cp -r ckpt-1/. ckpt-2; cp twin logs; ln -sfn ckpt-1 latest')",
    "native writers": "import torch, numpy; from safetensors.torch import save_file; torch.save(1, Path('model.pt'));"
    "save_file({}, 'ckpt-1/w'); torch.jit.script(torch.nn.ReLU()).save('ckpt-2/w'); numpy.ones(1).tofile('twin')",
}


def snapshot(folder):
    paths = (path for path in folder.rglob("*") if not {"outputs", "home"} & set(path.relative_to(folder).parts))
    return {
        path: path.readlink()
        if path.is_symlink()
        else path.is_dir() or (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for path in paths
    }


@pytest.fixture
def project(shell):
    for name in ("model.pt", "ckpt-1/w", "ckpt-2/w", "logs/train.log", "data/large.bin"):
        shell.write(name, f"the user's {name}")
    (shell.folder / "latest").symlink_to("ckpt-2")
    os.link(shell.write("data/shared", "has two names"), shell.folder / "twin")
    with sqlite3.connect(shell.folder / "runs.db") as database:
        database.execute("create table runs (number)")
    return shell.folder


@pytest.mark.parametrize("change", CHANGES)
def test_each_way_to_change_a_file_is_undone(shell, project, tmp_path_factory, monkeypatch, change):
    before, run_dir, scratch = snapshot(project), tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("ACCEL_RUNNER_USERS_MODULES", str(scratch / "modules"))
    environment = with_injection(shell.env, start_journal(run_dir, project, scratch, shell.env))
    code = f"import os, shutil, subprocess, sys, tempfile; from pathlib import Path; {CHANGES[change]}"
    subprocess.run([sys.executable, "-c", code], cwd=project, env=environment, check=True)
    assert snapshot(project) != before
    assert not any(b"large.bin" in path.read_bytes() for path in run_dir.glob(".journal/*"))
    Journal(run_dir).put_back(is_late=False)
    assert snapshot(project) == before and not (run_dir / ".journal").exists()


TRAINS = """
    import atexit, io, os, sys, threading, time, torch
    net = torch.nn.Linear(64, 64)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    atexit.register(lambda: torch.save("at exit", "ckpt-2/w"))

    def save_slowly():
        torch.save(net.state_dict(), buffer := io.BytesIO())
        with open("last.pt", "wb", buffering=0) as file:
            for start in range(0, buffer.tell(), 2048):
                file.write(buffer.getvalue()[start : start + 2048])
                time.sleep(0.2)

    try:
        for step in range(1, 10**6):
            net(torch.ones(64)).sum().backward()
            optimizer.step()
            if step == 3:
                os.remove("ckpt-1/w")
                torch.save(step, "model.pt")
                threading.Thread(target=save_slowly).start()
                time.sleep(600 if sys.argv[1:] else 0)
    finally:
        torch.save(step, "model.pt")
"""


def test_what_a_stopped_script_saves_is_kept_whole_in_the_run(shell, project):
    shell.write("train.py", TRAINS)
    before = snapshot(project)
    done = shell.run(*JOB)
    kept, step = done.directory / "script_files", done.result["stopped_at_step"]
    assert snapshot(project) == before and f"The script was stopped at step {step}." in done.out
    assert (torch.load(kept / "model.pt"), torch.load(kept / "ckpt-2/w")) == (step, "at exit")
    assert "weight" in torch.load(kept / "last.pt")
    assert "accelerate.commands" not in done.out


@pytest.mark.slow
def test_a_script_that_clears_the_outputs_folder_loses_nothing(shell):
    earlier = shell.write("outputs/model.pt", "finished")
    shell.write("train.py", "import shutil; shutil.rmtree('outputs')")
    assert "hydra.run.dir chooses another" in shell.run(*JOB, code=1).err and earlier.read_text() == "finished"


def start_and_kill(shell, victims):
    process = shell.start(*JOB, "--", "hang")
    wait_until((shell.folder / "last.pt").exists)
    chosen = [one for one in shell.processes() if victims == "all" or one.pid == process.pid]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in chosen:
            victim.send_signal(number)
    process.communicate()
    wait_until(lambda: not shell.processes())


@pytest.mark.slow
def test_the_files_are_put_back_at_once_if_only_the_runner_is_killed(shell, project):
    shell.write("train.py", TRAINS)
    before = snapshot(project)
    start_and_kill(shell, "runner")
    assert snapshot(project) == before


@pytest.mark.slow
def test_after_all_is_killed_the_next_look_puts_back_what_the_user_has_not_changed_since(shell, project):
    shell.write("train.py", TRAINS)
    before = snapshot(project)
    start_and_kill(shell, "all")
    time.sleep(1.5)
    retrained = shell.write("model.pt", "retrained")
    shell.run("show", shutil.copytree(shell.latest, shell.folder / "outputs/copy"))
    assert not (project / "ckpt-1/w").exists()
    shown = shell.run("show", "latest")
    assert snapshot(project) == {**before, retrained: snapshot(project)[retrained]}
    assert retrained.read_text() == "retrained" and "changed again" in shown.err
    assert (shown.directory / "script_files/model.pt.original").read_text() == "the user's model.pt"
