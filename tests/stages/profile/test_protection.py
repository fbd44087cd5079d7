"""However a script writes, the originals survive, and nobody else's work is rolled back."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from support import PROGRAMS, wait_until
from users_project import fill_project, kill_all, on_small_disk, snapshot

from runner.file_protection.journal import Journal
from runner.file_protection.put_back import put_back_if_left

# `pause()` lets the test act while the script waits.
PREAMBLE = (
    "import ctypes, mmap, os, shutil, sqlite3, subprocess, sys, tempfile; from pathlib import Path\n"
    "pause = lambda: input('\\n')\n"
)
FILL_DATABASE = (
    "d = sqlite3.connect('file:runs.db', uri=True, isolation_level=None); d.execute('pragma journal_mode={}');"
    "d.execute('insert into runs values (1)'); d.execute('insert into runs values (2)'); {}"
)
CHANGES = {
    "write": "open('model.pt', 'w').write('new')",
    "write often": "[Path('model.pt').write_text(str(n)) for n in range(200)]",
    "append": "open('logs/train.log', 'a').write('more')",
    "truncate": "os.truncate('model.pt', 1)",
    "cut an open file": "open('model.pt', 'r+').truncate(0)",
    "mapping": "f = open('model.pt', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.close(); m[:3] = b'new'",
    "hidden by its time": "t = os.stat('model.pt'); open('model.pt', 'r+').write('new');"
    "os.utime('model.pt', ns=(t.st_atime_ns, t.st_mtime_ns))",
    "replace": "for n in range(50): Path('new.tmp').write_text('new'); os.replace('new.tmp', 'model.pt')",
    "replace while open": "f = open('new.tmp', 'w'); os.replace('new.tmp', 'model.pt'); f.write('new'); f.close()",
    "exchange": "assert not ctypes.CDLL(None).renameat2(-100, b'ckpt-1', -100, b'logs', 2)",
    "rotate": "shutil.rmtree('ckpt-1'); os.rename('ckpt-2', 'ckpt-1'); os.makedirs('ckpt-2/a'); open('ckpt-2/w', 'w')",
    "rename, then write": "os.rename('model.pt', 'old.pt'); open('old.pt', 'a').write('new')",
    "move into a new folder, then write": "os.mkdir('b'); os.rename('ckpt-1', 'b/c'); open('b/c/w', 'w').write('new')",
    "move a folder with an open file": "f = open('logs/train.log', 'a'); os.rename('logs', 'l'); f.write('more')",
    "through a link": "open('latest/w', 'w').write('new')",
    "move a link": "os.remove('latest'); os.symlink('ckpt-1', 'latest')",
    "a folder becomes a link": "shutil.rmtree('ckpt-1'); os.symlink('ckpt-2', 'ckpt-1'); open('ckpt-1/w', 'w')",
    "a hard link": "open('twin', 'a').write('new'); open('data/shared', 'w').write('newer'); os.remove('twin')",
    "a new hard link": "os.link('model.pt', 'other'); open('other', 'a').write('new')",
    "a folder becomes a file": "shutil.rmtree('ckpt-1'); open('ckpt-1', 'w').write('new')",
    "from a descriptor": "d = os.open('ckpt-1', 0); os.open('../model.pt', os.O_WRONLY | os.O_TRUNC, dir_fd=d)",
    "through /dev/fd": "open(f'/dev/fd/{os.open(\"model.pt\", 0)}', 'w').write('new')",
    "openat2": "how = (ctypes.c_uint64 * 3)(os.O_WRONLY | os.O_TRUNC);"
    "assert ctypes.CDLL(None).syscall(437, -100, b'model.pt', how, ctypes.c_long(24)) > 0",
    "mode": "os.chmod('model.pt', 0o400); os.chmod('logs', 0o500); os.utime('twin'); os.mkfifo('pipe')",
    "copy": "shutil.copytree('ckpt-1', 'ckpt-2', dirs_exist_ok=True)",
    "a new module": "os.mkdir('m'); open('m/a.py', 'w'); import py_compile; py_compile.compile('m/a.py')",
    "temporary file": "os.rename(tempfile.mkstemp()[1], 'ckpt-3')",
    "caches and settings": "open('.config/app', 'w').write('new'); os.remove('.cache/notes')",
    "several ranks": "os.system('for r in 1 2 3 4; do (for n in $(seq 50); do echo $r >> logs/train.log;"
    "echo $r > model.pt; done) & done; wait')",
    "without our variables": "subprocess.run(['/bin/sh', '-c', 'echo new > model.pt'], env={}, check=True)",
    "rm and mv": "os.system('rm -rf ckpt-1 && mv ckpt-2 ckpt-1 && mv model.pt logs/')",
    "cp, mkdir and ln": "os.system('mkdir -p x/y; cp -a ckpt-1/. ckpt-2; cp -t logs twin; ln -sfn ckpt-1 latest')",
    "a read-only copy": "os.chmod('ckpt-1', 0o555); os.system('cp -a ckpt-1 copy')",
    "sed and tar": "os.system('sed -i s/user/script/ model.pt; tar c -C ckpt-1 w | tar x -C ckpt-2')",
    **{f"database, {mode}": FILL_DATABASE.format(mode, "d.close()") for mode in ("delete", "truncate", "wal")},
    **{f"open database, {mode}": FILL_DATABASE.format(mode, "os._exit(0)") for mode in ("persist", "wal")},
}


@pytest.fixture
def project(shell):
    # A user who is not root, and whose project is also the home folder.
    shell.obey_permissions()
    shell.env.update(HOME=str(shell.folder), XDG_CACHE_HOME=str(shell.folder / ".cache"))
    return fill_project(shell)


class Script:
    def __init__(self, shell, code, run="outputs/run"):
        self.run_dir = shell.folder / run
        command = [sys.executable, PROGRAMS / "protected.py", run, sys.executable, "-c", PREAMBLE + code]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*shell.wrapper, *command], cwd=shell.folder, env=shell.env, text=True, **pipes)

    def paused(self):
        assert self.process.stdout.readline() == "\n"
        return self

    def go_on(self):
        print(file=self.process.stdin, flush=True)
        return self

    def finish(self, code=0):
        *_, line = self.process.communicate("\n", timeout=120)[0].splitlines()
        outcome = json.loads(line)
        assert (self.process.returncode, outcome["code"]) == (0, code)
        return outcome

    def originals(self, name):
        return [path.read_text() for path in sorted(self.run_dir.glob(f"script_files/{name}.original*"))]

    def has_noted(self, path):
        journal = Journal(self.run_dir)
        journal.read()
        return [state.size for state in journal.newest[path].ours] == [path.stat().st_size]


@pytest.mark.parametrize("change", CHANGES)
def test_each_way_to_change_a_file_is_undone(shell, project, change):
    before = snapshot(project)
    script = Script(shell, f"{CHANGES[change]}\npause()".replace("os._exit(0)", "pause(); os._exit(0)")).paused()
    assert snapshot(project) != before
    assert b"large.bin" not in (script.run_dir / ".journal/entries.jsonl").read_bytes()
    assert script.finish()["doubts"] == {}
    assert snapshot(project) == before and not (script.run_dir / ".journal").exists()


def test_changes_are_undone_from_another_disk(shell, project):
    names = ("append", "replace", "rotate", "a new hard link", "move a link", "database, wal")
    before = snapshot(project)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as run_dir:
        assert Path(run_dir).stat().st_dev != project.stat().st_dev
        outcome = Script(shell, "\n".join(CHANGES[name] for name in names), run_dir).finish()
        assert outcome["doubts"] == {} and Path(run_dir, "script_files/model.pt").read_text() == "new"
    assert snapshot(project) == before


def test_new_files_in_a_cache_stay_and_a_file_that_is_only_opened_is_not_touched(shell, project):
    code = "os.mkdir('.cache/hub'); Path('.cache/hub/weights').write_text('new'); open('model.pt', 'r+').read()"
    inode = (project / "model.pt").stat().st_ino
    outcome = Script(shell, code).finish()
    assert (outcome["moved"], outcome["put_back"], outcome["doubts"]) == (0, 0, {})
    assert (project / ".cache/hub/weights").read_text() == "new" and (project / "model.pt").stat().st_ino == inode


@pytest.mark.parametrize("other", ["holds it open", "writes once"])
@pytest.mark.parametrize("ours", ["f.close()", "f.flush()"])
def test_a_shared_log_keeps_all_lines_and_its_original_is_named(shell, project, ours, other):
    log = project / "logs/train.log"
    script = Script(shell, f"f = open('logs/train.log', 'a'); f.write(', ours'); {ours}; pause()").paused()
    with log.open("a") as file:
        file.write(", theirs")
        file.flush()
        if other == "writes once":
            file.close()
        doubts = script.finish()["doubts"]
    assert log.read_text() == "the user's logs/train.log, ours, theirs"
    assert doubts[str(log)].endswith("script_files/logs/train.log.original")
    assert script.originals("logs/train.log") == ["the user's logs/train.log"]


def test_another_programs_line_is_noticed_also_while_we_get_no_time_to_run(shell, project):
    log = project / "logs/train.log"
    script = Script(shell, "f = open('logs/train.log', 'a'); pause(); f.write(', ours'); f.close(); pause()").paused()
    script.process.send_signal(signal.SIGSTOP)
    script.go_on().paused()
    with log.open("a") as file:
        file.write(", theirs")
    script.process.send_signal(signal.SIGCONT)
    assert list(script.finish()["doubts"]) == [str(log)]
    assert log.read_text() == "the user's logs/train.log, ours, theirs"


@pytest.mark.parametrize("stays_open", [True, False])
@pytest.mark.parametrize("mode", ["delete", "persist", "wal"])
def test_a_shared_database_keeps_all_rows(shell, project, mode, stays_open):
    code = "d = sqlite3.connect('runs.db', isolation_level=None); d.execute('insert into runs values (1)'); pause()"
    with closing(sqlite3.connect(project / "runs.db", isolation_level=None)) as database:
        database.execute(f"pragma journal_mode={mode}")
        script = Script(shell, code).paused()
        database.execute("insert into runs values (2)")
        if not stays_open:
            database.close()
        assert script.finish()["doubts"]
    with closing(sqlite3.connect(project / "runs.db")) as database:
        assert database.execute("select * from runs").fetchall() == [(1,), (2,)]


@pytest.mark.parametrize("change", ["write", "replace", "mapping"])
def test_what_the_user_saves_between_two_of_the_scripts_saves_comes_back(shell, project, change):
    script = Script(shell, f"Path('model.pt').write_text('1'); os.mkdir('new'); pause()\n{CHANGES[change]}").paused()
    shell.write("model.pt", "retrained")
    shell.write("new/notes", "mine")
    assert list(script.finish()["doubts"]) == [str(project / "model.pt")]
    assert (project / "model.pt").read_text() == "retrained" and (project / "new/notes").read_text() == "mine"
    assert script.originals("model.pt") == ["the user's model.pt"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("save", ["write", "replace", "f = open('model.pt', 'w')"])
def test_after_two_runs_at_once_the_users_original_is_in_place(shell, project, save, order):
    before = snapshot(project)
    # When its next call has been answered, a run has noted what the script did before.
    code = f"{CHANGES.get(save, save)}\nPath('new').write_text('new'); open(os.devnull, 'w'); pause()\n" * 2
    scripts = [Script(shell, code, f"outputs/{number}").paused() for number in range(2)]
    for script in scripts:
        script.go_on().paused()
    for number in order:
        scripts[number].finish()
        # The run that ends first may have kept a hard link to the original.
        shutil.rmtree(scripts[number].run_dir)
    assert snapshot(project) == before


def test_after_a_kill_only_what_is_known_to_be_the_scripts_goes(shell, project):
    elsewhere = shell.write("outputs/from the cluster", "older")
    code = "os.mkdir('new'); os.remove('ckpt-1/w'); log = open('logs/train.log', 'a'); log.write('!'); log.flush()\n"
    code += "for name in ('model.pt', 'new/last', 'ckpt-2/w'): Path(name).write_text('new')\npause()"
    script = Script(shell, code).paused()
    wait_until(lambda: script.has_noted(project / "ckpt-2/w"))
    kill_all(shell, script.process)
    os.link(elsewhere, project / "new/epoch90")
    elsewhere.replace(project / "model.pt")
    restored = put_back_if_left(script.run_dir)
    assert sorted(restored.doubts) == [str(project / "logs/train.log"), str(project / "model.pt")]
    assert (project / "model.pt").read_text() == "older" and script.originals("model.pt") == ["the user's model.pt"]
    assert [path.name for path in (project / "new").iterdir()] == ["epoch90"]
    assert [(project / name).read_text() for name in ("ckpt-1/w", "ckpt-2/w")] == [
        "the user's ckpt-1/w",
        "the user's ckpt-2/w",
    ]
    assert (script.run_dir / "script_files/ckpt-2/w").read_text() == "new"


def test_originals_come_back_without_space_in_the_runs_directory(shell, project):
    shell.wrapper = on_small_disk(project / "outputs", 'exec "$@"')
    before = snapshot(project)
    outcome = Script(shell, "Path('model.pt').write_bytes(bytes(2**21)); os.remove('ckpt-1/w')").finish()
    assert snapshot(project) == before and (outcome["dropped"], outcome["doubts"]) == (1, {})


def test_a_write_is_refused_if_its_original_does_not_fit(shell, project):
    shell.wrapper = on_small_disk(project / "outputs", 'exec "$@"')
    shell.write("model.pt", os.urandom(2**21))
    before = snapshot(project)
    refusal = Script(shell, "os.remove('ckpt-1/w'); os.system('echo new > model.pt')").finish()["refusal"]
    assert snapshot(project) == before
    assert "model.pt, since the original cannot be saved first: the disk is full" in refusal


def test_originals_come_back_on_a_disk_that_the_script_has_filled(shell):
    commands = 'cd disk && seq 99999 | tee ../was > model.pt && echo log > log && "$@" >&2; cat model.pt log'
    fills = "echo more >> log; cat /dev/zero > model.pt"
    command = [*on_small_disk(shell.folder / "disk", commands), sys.executable, PROGRAMS / "protected.py", "run"]
    done = subprocess.run([*command, "sh", "-c", fills], cwd=shell.folder, capture_output=True, text=True)
    assert "No space left" in done.stderr and done.stdout == (shell.folder / "was").read_text() + "log\n"


def test_a_program_with_its_own_mounts_is_named(shell, project):
    shell.wrapper = []
    command = on_small_disk(project / "disk", "echo new > disk/file")
    assert "as in a container" in str(Script(shell, f"subprocess.run({command}, check=True)").finish()["doubts"])
