"""A run never loses a file that it did not write, and names the cause when it cannot work."""

import fcntl
import gzip
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import tarfile
import termios

import pytest
from support import need_program, network, read_table, skip_or_fail, wait_until

from runner.config.interpolation import resolve
from runner.config.reading.overrides import parse_override
from runner.display.blocks import override
from runner.formats.files import walk

EMBED = ["job=embed_cache", "embed.raw=true", "embed.inputs=data.bin"]
SHAPES = [*network("Small"), "warm.mode=coverage"]


@pytest.fixture(autouse=True)
def data(shell):
    shell.write("data.bin", b"data")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "home" not in path.parts}


def stamped_cache(shell, *names):
    for name in names:
        shell.write(f"cache/{name}", name)
    shell.write("cache/accel-runner.json", json.dumps({"format": 1, "fingerprint": {"backend": "cpu"}}))


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ([*EMBED, "hydra.run.dir=."], "result.json"),
        ([*EMBED, "hydra.run.dir=."], "report.html"),
        ([*EMBED, "hydra.run.dir=."], "cache_data.h"),
        ([*SHAPES, "shape_grid.file=shapes.csv", "hydra.run.dir=."], "shapes.csv"),
        (["job=profile_model", "hydra.run.dir=."], "traces/mine.json"),
        (["-m", *EMBED, "hydra.sweep.dir=."], "summary.csv"),
        (["-m", *EMBED, "hydra.sweep.dir=."], "0/config.yaml"),
        (["recipe=fit_and_profile", "hydra.run.dir=."], "plan/layouts.csv"),
    ],
)
def test_a_file_in_the_way_refuses_the_run_and_nothing_changes(shell, words, name):
    shell.write(name, "height,width\n8,8\n")
    before = contents(shell.folder)
    assert "exists and would be overwritten" in shell.refused(*words)
    assert contents(shell.folder) == before


def test_other_files_in_a_chosen_directory_stay_and_are_no_outputs(shell):
    mine = shell.write("summary.csv", "mine")
    shell.run(*EMBED, "hydra.run.dir=.")
    outputs = json.loads((shell.folder / "run.json").read_text())["outputs"]
    shell.write("data.bin", b"other")
    assert "data.bin has changed" in shell.run("resume", ".").out
    assert mine.read_text() == "mine" and "summary.csv" not in outputs and "cache_data.h" in outputs


def test_of_several_runs_on_one_directory_the_refused_ones_change_nothing(shell):
    runs = {seed: shell.start(*EMBED, "hydra.run.dir=one", f"seed={seed}") for seed in range(1, 5)}
    codes = {seed: (process.communicate(), process.returncode)[1] for seed, process in runs.items()}
    assert sorted(codes.values()) == [0, 2, 2, 2]
    assert f"seed: {min(codes, key=codes.get)}\n" in (shell.folder / "one/config.yaml").read_text()


def test_runs_that_write_through_links_share_one_lock_and_the_links_stay(shell):
    shell.write("real/all.h", "")
    for number in range(3):
        shell.write(f"{number}/in{number}", b"x" * 2**21)
        (shell.folder / f"{number}/all.h").symlink_to("../real/all.h")
    for process in [shell.start(*EMBED, f"embed.inputs={n}/in{n}", f"embed.output={n}/all.h") for n in range(3)]:
        shell.finish(process)
    assert (shell.folder / "real/all.h").read_text().count("static const std::vector") == 3
    assert all((shell.folder / f"{number}/all.h").is_symlink() for number in range(3))


def test_a_bundle_goes_through_a_link_and_never_over_another_file(shell):
    stamped_cache(shell, "kernel")
    (shell.folder / "link.tgz").symlink_to("real.tgz")
    for _ in range(2):
        shell.run("job=bundle_cache", "embed.inputs=cache", "embed.output=link.tgz")
    assert (shell.folder / "link.tgz").is_symlink() and tarfile.is_tarfile(shell.folder / "real.tgz")
    assert "is no bundle" in shell.refused("job=bundle_cache", "embed.inputs=cache", "embed.output=data.bin")
    assert "holds no array" in shell.refused(
        *EMBED, "embed.inputs=cache", "embed.output=data.bin", "embed.append=false"
    )
    assert (shell.folder / "data.bin").read_bytes() == b"data"


def test_an_output_that_would_be_lost_or_would_lose_an_input_is_refused(shell):
    assert "the run's own files" in shell.refused(*EMBED, "embed.output=run/result.json", "hydra.run.dir=run")
    kept = shell.write("in/a.cache", "text")
    assert "would overwrite the input" in shell.refused(*EMBED, "embed.inputs=in", "embed.output=in/a.cache")
    assert kept.read_text() == "text"


def test_a_special_file_is_not_replaced(shell):
    os.mkfifo(shell.folder / "pipe")
    assert "only a plain file" in shell.refused(*EMBED, "embed.output=pipe")
    assert (shell.folder / "pipe").is_fifo()


def test_linked_folders_are_followed_once_and_a_loop_ends(shell):
    shell.write("in/a", "")
    shell.write("elsewhere/b", "")
    for link, target in (("in/link", "../elsewhere"), ("in/link2", "../elsewhere"), ("elsewhere/up", "..")):
        (shell.folder / link).symlink_to(target)
    assert walk(shell.folder / "in") == ([shell.folder / "in/a", shell.folder / "in/link/b"], [])


@pytest.mark.parametrize("job", ["embed_cache", "bundle_cache"])
def test_an_entry_that_cannot_be_read_is_named(shell, job):
    shell.obey_permissions()
    stamped_cache(shell, "a", "closed/b")
    words = [f"job={job}", "embed.raw=true", "embed.inputs=cache"]
    (shell.folder / "cache/gone").symlink_to("nowhere")
    assert "cache/gone is a link to nowhere" in shell.refused(*words)
    (shell.folder / "cache/gone").unlink()
    (shell.folder / "cache/closed").chmod(0)
    assert "cache/closed: Permission denied" in shell.refused(*words)
    assert "Permission denied" in shell.refused(*words, "embed.inputs=cache/closed/b")


def test_inputs_of_one_name_are_extracted_apart(shell):
    for folder in "ab":
        shell.run(*EMBED, f"embed.inputs={shell.write(f'{folder}/net.cache', folder)}", f"embed.output={folder}/x.h")
    shell.run("job=inspect_cache", "embed.inputs=[a/x.h,b/x.h]", "embed.output=out")
    assert sorted(contents(shell.folder / "out").values()) == [b"a", b"b"]


@pytest.mark.slow
def test_a_cache_whose_list_of_files_is_longer_than_a_megabyte_is_restored(shell):
    stamped_cache(shell, *(f"{'d' * 200}/{'e' * 200}/{number:0200}" for number in range(2000)))
    shell.run("job=bundle_cache", "embed.inputs=cache", "embed.output='a,b.tgz'")
    printed = next(line for line in shell.run("show", "latest").out.splitlines() if "job=restore_cache" in line)
    done = shell.run(*shlex.split(printed)[3:], "embed.force=true", "embed.output=restored")
    assert len(done.record["outputs"]) > 2000


@pytest.mark.parametrize(
    "text", ["a,b", "it's", 'q"q', "${x}", "end\\", '\\"', "中 文", "[1]", "null", "a\\${b}", "x=y"]
)
def test_a_printed_override_reads_back_as_its_text(text):
    assert resolve({"key": parse_override(override("key", text)).value}, {})["key"] == text


def test_a_killed_runs_temporary_files_are_cleared_by_the_next(shell):
    shell.write("data.bin", bytes(2**26))
    process = shell.start(*EMBED, "embed.output=out/x.h")
    leftover = wait_until(lambda: next(shell.folder.glob("out/.*.tmp"), None))
    for own in shell.processes():
        own.kill()
    process.communicate()
    assert leftover.exists()
    shell.run(*EMBED, f"embed.inputs={shell.write('small', 'x')}", "embed.output=out/other.h")
    assert [path.name for path in (shell.folder / "out").iterdir()] == ["other.h"]


def test_a_character_that_the_terminal_lacks_is_escaped(shell):
    done = shell.run(*EMBED, "embed.output=größe.h", env={"PYTHONIOENCODING": "ascii"})
    assert r"gr\xf6\xdfe.h" in done.out and (shell.folder / "größe.h").exists()


def test_a_closed_pipe_does_not_end_a_sweep(shell):
    process = shell.start("-m", *EMBED, "seed=1,2,3")
    process.stdout.readline()
    process.stdout.close()
    assert process.wait() == 0 and process.stderr.read() == ""
    assert [row["status"] for row in read_table(shell.latest / "summary.csv")] == ["ok"] * 3


def test_a_closed_terminal_does_not_end_a_sweep(shell):
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = subprocess.Popen(
        [sys.executable, "-m", "runner", "-m", *EMBED, "seed=1,2,3"],
        cwd=shell.folder,
        env=shell.env,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        **streams,
    )
    os.close(theirs)
    os.read(ours, 1)
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    assert process.wait() == 0
    assert [row["status"] for row in read_table(shell.latest / "summary.csv")] == ["ok"] * 3


@pytest.mark.parametrize(("size", "words"), [("1m", ["embed.output=disk/x.h"]), ("4k", ["hydra.run.dir=disk/run"])])
def test_a_full_disk_gets_one_line(shell, size, words):
    if subprocess.run([need_program("unshare"), "-rm", "true"]).returncode:
        skip_or_fail("a small disk needs a mount namespace")
    shell.write("data.bin", bytes(2**21))
    (shell.folder / "disk").mkdir()
    shell.wrapper = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} none disk && exec "$@"', "-"]
    (line,) = shell.run(*EMBED, *words, code=1).err.splitlines()
    assert "the disk is full" in line and "disk/" in line


def test_a_shared_outputs_folder_with_another_users_runs(shell):
    if os.getuid():
        pytest.skip("only root can make another user's files")
    first = shell.run(*EMBED).directory
    for path in (shell.folder / "outputs", shell.folder / "outputs/latest", first.parent):
        os.lchown(path, 1234, 1234)
    (shell.folder / "outputs").chmod(0o1777)
    shell.obey_permissions()
    assert "belongs to another user" in shell.run(*EMBED).err
    assert shell.run("runs").out.count(" ok ") == 2


def huge_header(path):
    entry = tarfile.TarInfo("long name")
    entry.type, entry.size = tarfile.XHDTYPE, 3 * 2**30
    path.write_bytes(gzip.compress(entry.tobuf(tarfile.USTAR_FORMAT)))


def huge_line(path):
    with path.open("wb") as file:
        file.truncate(3 * 2**30)


def wide_table(path):
    names = ["devices,seq_len,dp,tp,pp,mbs,microbatches", *(f"c{number}" for number in range(14_000))]
    path.write_text(",".join(names) + "\n" + "1\n" * 100_000)


@pytest.mark.parametrize(
    ("words", "write", "limit"),
    [
        (["job=restore_cache", "embed.inputs=big"], huge_header, "the limit is 65,536"),
        ([*SHAPES, "shape_grid.file=big"], huge_line, "which is the limit"),
        (["job=score_layouts", "device=b200", "auto_settings.runs=big"], wide_table, "more than 1,000 columns"),
        (["-m", "job=auto_settings", "seed=shuffle(range(1000000000))"], None, "more than 10,000 values"),
        (
            [
                "job=auto_settings",
                "model=deepseek_v3",
                "auto_settings={devices: 720720, global_batch: 720720, seq_len: 1441440}",
            ],
            None,
            "layouts to price, which is the limit",
        ),
    ],
    ids=["tar", "line", "columns", "range", "layouts"],
)
def test_input_past_a_limit_is_refused_within_two_gib(shell, words, write, limit):
    if write:
        write(shell.folder / "big")
    shell.wrapper = [need_program("prlimit"), f"--as={2 * 2**30}"]
    assert limit in shell.refused(*words, env={"OPENBLAS_NUM_THREADS": "1"})


@pytest.mark.slow
def test_resume_notices_a_module_that_a_profiled_script_imports(shell):
    shell.write("code/helper.py", "WIDTH = 4\n")
    script = """
        import torch
        from helper import WIDTH
        layer = torch.nn.Linear(WIDTH, 1)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(9):
            layer(torch.ones(WIDTH)).backward()
            optimizer.step()
    """
    shell.run("job=profile_script", "profiler=quick", f"profile.script={shell.write('code/train.py', script)}")
    assert "nothing has changed" in shell.run("resume", "latest").out
    shell.write("code/helper.py", "raise SystemExit('edited')\n")
    assert "helper.py has changed" in shell.run("resume", "latest", code=1).out


def test_ctrl_c_during_a_bundle_leaves_no_hidden_copy(shell):
    shell.write("cache/accel-runner.json", json.dumps({"format": 1, "fingerprint": {"backend": "cpu"}}))
    for number in range(40):
        shell.write(f"cache/{number}", os.urandom(2**21))
    process = shell.start("job=bundle_cache", "embed.inputs=cache", "embed.output=out/bundle.tar.gz")
    wait_until(lambda: list(shell.folder.glob("out/.accel-runner-*/*")))
    process.send_signal(signal.SIGINT)
    shell.finish(process, code=130)
    assert list((shell.folder / "out").iterdir()) == []
