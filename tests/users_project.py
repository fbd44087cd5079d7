"""A user's folder with files worth keeping, for the tests of what a profile does to them."""

import os
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress

import psutil
from support import need_program, skip_or_fail, wait_until


def fill_project(shell):
    names = ("model.pt", "ckpt-1/w", "ckpt-2/w", "logs/train.log", "data/large.bin", ".config/app", ".cache/notes")
    for name in names:
        shell.write(name, f"the user's {name}")
    (shell.folder / "latest").symlink_to("ckpt-2")
    os.link(shell.write("data/shared", "has two names"), shell.folder / "twin")
    with closing(sqlite3.connect(shell.folder / "runs.db")) as database:
        database.execute("create table runs (number)")
    return shell.folder


def snapshot(folder):
    found = {}
    for path in folder.rglob("*"):
        if {"outputs", "home"} & set(path.relative_to(folder).parts):
            continue
        facts = path.lstat()
        if path.is_symlink():
            found[path] = path.readlink()
        elif path.is_file():
            found[path] = (path.read_bytes(), facts.st_mode, facts.st_mtime_ns, facts.st_nlink)
        else:
            found[path] = facts.st_mode
    return found


def kill_all(shell, process):
    """As a cluster or a power cut does: no process sees another one die."""
    victims = shell.processes()
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.send_signal(number)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: not shell.processes())


def on_small_disk(folder, commands):
    """The start of a command that runs the shell's `commands`, with a disk of 1 MiB at `folder`."""
    if subprocess.run([need_program("unshare"), "-rm", "true"]).returncode:
        skip_or_fail("a small disk needs a mount namespace")
    folder.mkdir(parents=True)
    return ["unshare", "-rm", "sh", "-c", f"mount -t tmpfs -o size=1m none {folder} && {commands}", "-"]
