"""A profiled script leaves the user's files as they were. test_protection.py has the ways in which it may write."""

import shutil
import signal
import sys
import textwrap

import pytest
import torch
from released import Release
from support import PROGRAMS, wait_until
from users_project import fill_project, kill_all, snapshot

JOB = ["job=profile_script", "profile.script=train.py", "profiler=quick", "device=cpu"]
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


@pytest.fixture
def project(shell):
    return fill_project(shell)


def test_what_a_stopped_script_saves_is_kept_whole_in_the_run(shell, project):
    shell.write("train.py", TRAINS)
    before = snapshot(project)
    done = shell.run(*JOB)
    kept, step = done.directory / "script_files", done.result["stopped_at_step"]
    assert snapshot(project) == before and f"The script was stopped at step {step}." in done.out
    assert (torch.load(kept / "model.pt"), torch.load(kept / "ckpt-2/w")) == (step, "at exit")
    assert "weight" in torch.load(kept / "last.pt")
    assert "accelerate.commands" not in done.out and "Your files are as they were before." in done.out


@pytest.mark.slow
def test_a_script_that_clears_the_outputs_folder_loses_nothing(shell):
    earlier = shell.write("outputs/model.pt", "finished")
    shell.write("train.py", "import shutil; shutil.rmtree('outputs')")
    assert "hydra.run.dir chooses another" in shell.run(*JOB, code=1).err and earlier.read_text() == "finished"


def start_until_it_saves(shell):
    process = shell.start(*JOB, "--", "hang")
    wait_until((shell.folder / "last.pt").exists)
    return process


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_the_files_are_put_back_at_once_if_only_the_runner_gets_a_signal(shell, project, number, code):
    shell.write("train.py", TRAINS)
    before = snapshot(project)
    process = start_until_it_saves(shell)
    process.send_signal(number)
    out, _ = process.communicate()
    wait_until(lambda: not shell.processes())
    assert process.returncode == code and snapshot(project) == before
    assert ("your files are as they were" in out) == (number == signal.SIGINT)


@pytest.mark.slow
def test_after_all_is_killed_the_next_look_puts_back_what_the_user_has_not_changed_since(shell, project):
    shell.write("train.py", TRAINS)
    kill_all(shell, start_until_it_saves(shell))
    retrained = shell.write("model.pt", "retrained")
    shell.run("show", shutil.copytree(shell.latest, shell.folder / "outputs/copy"))
    assert not (project / "ckpt-1/w").exists()
    shown = shell.run("show", "latest")
    assert (project / "ckpt-1/w").read_text() == "the user's ckpt-1/w"
    assert retrained.read_text() == "retrained" and "model.pt is not as it was" in shown.err
    assert (shown.directory / "script_files/model.pt.original").read_text() == "the user's model.pt"


@pytest.mark.slow
def test_a_journal_of_version_1_gives_up_its_originals(shell, project):
    release = Release("125c0da", shell)
    shell.write("train.sh", "rm -r ckpt-1 latest; echo new | tee model.pt last.pt; sleep 600")
    process = shell.start("job=profile_script", "profile.script=train.sh", "device=cpu", env=release.environment)
    wait_until(lambda: (project / "last.pt").exists() and (project / "last.pt").read_text())
    kill_all(shell, process)
    assert '"format": 1' in (shell.latest / ".journal/journal.json").read_text()
    shown = shell.run("show", "latest")
    assert (project / "ckpt-1/w").read_text() == "the user's ckpt-1/w" and (project / "latest/w").exists()
    # That release did not note what the script left, so this might be the user's.
    assert (project / "model.pt").read_text() == "new\n" and "model.pt.original" in shown.err
    assert (shown.directory / "script_files/model.pt.original").read_text() == "the user's model.pt"


@pytest.mark.slow
def test_where_the_kernel_cannot_help_that_is_said_first_and_nothing_is_claimed(shell, project):
    shell.write("train.py", f"print('the script starts')\n{textwrap.dedent(TRAINS)}")
    # A process can have only one listener, so inside another profile the kernel refuses ours.
    shell.wrapper = [sys.executable, PROGRAMS / "protected.py", "outputs/outer"]
    process = shell.start(*JOB, "hydra.run.dir=inner")
    out, err = process.communicate()
    log = (project / "outputs/outer/script_files/inner/run.log").read_text()
    assert log.index("Your files are not protected") < log.index("the script starts")
    assert "not protected" in err and "not protected" in out and "as they were" not in out
