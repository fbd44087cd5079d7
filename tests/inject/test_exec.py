"""`exec` on real programs. `--find-db` lets the CPU stand in for the GPU."""

import json
import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support import PROGRAMS, network, wait_until

from runner.backends.rocm import exec_files
from runner.inject.miopen import CALLS_BEFORE_SEARCH, MissCounter

CONVOLVE = [sys.executable, PROGRAMS / "convolve.py"]


def key(batch, height, width):
    """Of the layer in convolve.py."""
    return f"3-{height}-{width}-3x3-2-{height}-{width}-{batch}-1x1-1x1-1x1-0-NCHW-FP32-F"


@pytest.fixture
def under_exec(shell):
    """Runs a command with one warmed size, 2x16x16."""
    find_db = shell.write("warmed.txt", f"{key(2, 16, 16)}=Solver:0.1\n")
    return lambda *command, **options: shell.run(
        "exec", "--cache-dir", "cache", "--find-db", find_db, "--", *command, **options
    )


def python(shell, code):
    return [sys.executable, shell.write("program.py", code)]


def test_the_program_takes_the_place_of_exec(shell):
    script = 'echo "$$ $1"; read line; echo "$line"; grep SigIgn /proc/$$/status; exit 7'
    command = [sys.executable, "-m", "runner", "exec", "--", "sh", "-c", script, "sh", "--find-db a=b $x"]
    with subprocess.Popen(command, env=shell.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        first, second, ignored = process.communicate("typed\n")[0].splitlines()
    assert (process.returncode, first, second) == (7, f"{process.pid} --find-db a=b $x", "typed")
    assert not int(ignored.split()[1], 16) & 1 << (signal.SIGPIPE - 1)
    assert not list(shell.folder.iterdir())


def test_neither_exec_nor_a_program_without_torch_imports_anything_heavy(shell, under_exec):
    done = under_exec(sys.executable, "-c", "pass", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.err.splitlines()}
    assert "runner" in imported and not imported & {"torch", "hydra", "omegaconf", "rich", "numpy"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "there is no command to run"),
        (["--", "absent-command"], "there is no command 'absent-command'"),
        (["--cache", "x", "--", "true"], "unrecognized arguments: --cache"),
        (["warm.cache_dir=x", "--", "true"], "options are --cache-dir"),
        (["--", "notes.py"], "exec -- python notes.py"),
        (["--find-db", "absent.txt", "--", "true"], "No such file"),
        (["--find-db", "notes.py", "--", "true"], "names no convolution problem"),
        (["--cache-dir", "notes.py", "--", "true"], "is not a folder"),
    ],
)
def test_bad_arguments_are_refused(shell, words, cause):
    shell.write("notes.py", "print(1)\n")
    assert cause in shell.refused("exec", *words)


def variables(finished):
    return dict(line.partition("=")[::2] for line in finished.out.splitlines())


def test_every_librarys_variables_are_set_and_no_time_stamp_is_left(shell):
    for name in ("inductor/a", "npu/b", "xpu/c", "miopen/db/gfx110060.HIP.3_6_2_f0.ufdb.txt"):
        shell.write(f"my cache/{name}", "x")
    stamp = shell.write("my cache/miopen/db/gfx110060.HIP.3_6_2_f0.ufdb.txt.time", str(10**18))
    done, cache = shell.run("exec", "--cache-dir=my cache", "--", "env"), shell.folder / "my cache"
    expected = {
        "MIOPEN_USER_DB_PATH": f"{cache}/miopen/db",
        "MIOPEN_CUSTOM_CACHE_DIR": f"{cache}/miopen/3.6.2",
        "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor",
        "ACL_OP_COMPILER_CACHE_DIR": f"{cache}/npu",
        "ACL_OP_COMPILER_CACHE_MODE": "enable",
        "NEO_CACHE_DIR": f"{cache}/xpu",
    }
    assert variables(done).items() >= expected.items() and "TRITON_CACHE_DIR" not in variables(done)
    assert done.err == "" and not stamp.exists()


def test_an_empty_cache_and_defeating_settings_are_warned_about(shell):
    done = shell.run("exec", "--", "true", env={"MIOPEN_FIND_MODE": "NORMAL"})
    assert "is empty" in done.err and "MIOPEN_FIND_MODE=NORMAL searches again" in done.err and done.out == ""
    assert "does not exist" in shell.run("exec", "--cache-dir", "typo", "--", "true").err
    shell.write("home/.cache/accel-runner/warm/inductor/a", "x")
    done = shell.run("exec", "--", "env", env={"TORCHINDUCTOR_CACHE_DIR": "/mine"})
    assert "hides the warmed" in done.err and variables(done)["TORCHINDUCTOR_CACHE_DIR"] == "/mine"


def test_near_sizes_are_adapted_and_far_ones_avoid_the_library_until_they_keep_coming_back(shell, under_exec):
    done = under_exec(*CONVOLVE, "2x16x16", "3x15x12", "1x40x8", *["1x32x32"] * 30)
    exact, *adapted, once = (below := json.loads(done.out))[:4]
    assert [exact, *adapted] == [[2, 3, 16, 16, True]] * 3 and once == [1, 3, 40, 8, False]
    assert [call[-1] for call in below[4:]] == [False] * CALLS_BEFORE_SEARCH + [True] * (30 - CALLS_BEFORE_SEARCH)
    assert "warning" not in done.err


def test_the_report_names_the_problems_that_were_missed(shell):
    options = ["--find-db", shell.write("warmed.txt", key(2, 16, 16)), "--report", "report.json"]
    shell.run("exec", *options, "--", *CONVOLVE, "3x15x12", "1x40x8", "1x40x8")
    report = json.loads((shell.folder / "report.json").read_text())["caches"]["miopen"]
    assert report["misses"] == 1 and report["missed"][0]["name"] == key(1, 40, 8)


@pytest.mark.slow
def test_the_next_warm_gives_the_command_that_warms_the_misses(shell, under_exec):
    """Here that command runs on the CPU."""
    under_exec(*CONVOLVE, "3x15x12", "1x40x8", *["1x32x32"] * 30)
    report = shell.run(*network("Small"), "warm.mode=coverage", "warm.cache_dir=cache")
    assert "missed 2 convolution problems in 31 calls" in report.out
    (command,) = (line for line in report.out.splitlines() if "shape_grid.file=" in line)
    warmed = shell.run(*shlex.split(command.replace("device=rocm", "device=cpu"))[3:])
    assert (warmed.directory / "conv_problems.txt").read_text().split() == [key(1, 32, 32), key(1, 40, 8)]
    assert warmed.result["calls_recorded"] == 31
    # A pass on the CPU fills no find-db, so they are still missed.
    assert warmed.result["exec_misses"]["problems"] == 2


def test_a_detached_process_in_another_environment_is_reached_and_keeps_its_own_modules(shell, under_exec):
    venv.create(shell.folder / "other", symlinks=True)
    (site,) = shell.folder.glob("other/lib/*/site-packages")
    # A plain path brings torch along, but not this project, which is installed through a `.pth` file.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shell.write("mine/sitecustomize.py", "GREETING = 'from the user'\n")
    shell.write("server/runner.py", "OWNER = 'the program'\n")
    server = """
        import json, os, sys, sitecustomize, runner
        assert "torch" not in sys.modules
        import convolve
        with open("answer.tmp", "w") as file:
            json.dump([sitecustomize.GREETING, runner.OWNER, convolve.run([(2, 14, 14)])], file)
        os.rename("answer.tmp", "answer.json")
    """
    shell.write("server/serve.py", server)
    start = "setsid other/bin/python server/serve.py </dev/null >server.log 2>&1 &"
    under_exec("sh", "-c", start, env={"PYTHONPATH": f"{shell.folder / 'mine'}:{PROGRAMS}"})
    wait_until(lambda: (shell.folder / "answer.json").exists() or "Error" in (shell.folder / "server.log").read_text())
    answer = json.loads((shell.folder / "answer.json").read_text())
    assert answer == ["from the user", "the program", [[2, 3, 16, 16, True]]]


def test_threads_and_forks_adapt_and_log_every_miss(shell, under_exec):
    program = """
        import concurrent.futures, multiprocessing, torch, convolve

        def work(width):
            source = torch.randn(2, 3, 15, 15)
            exact = torch._convolution(source, *convolve.LAYER.parameters(), [1], [1], [1], False, [0], 1, *[False] * 4)
            torch.testing.assert_close(convolve.LAYER(source), exact)
            convolve.LAYER(torch.randn(1, 3, 40, width))

        def fork(_):
            assert convolve.run([(2, 14, 14)]) == [[2, 3, 16, 16, True]]
            work(8)

        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(20, 60)))
        with multiprocessing.get_context("fork").Pool(3) as forks:
            forks.map(fork, range(6))
    """
    assert "accel-runner" not in under_exec(*python(shell, program)).err
    logged = exec_files.read_misses(shell.folder / "cache/miopen/db" / exec_files.MISSES_FILE)
    assert logged == {key(1, 40, 8): 6, **{key(1, 40, width): 1 for width in range(20, 60)}}


def test_the_miss_log_stays_bounded_and_loses_no_frequent_problem_under_many_writers(shell):
    log = shell.folder / "misses.txt"
    writer = f"""
        import pathlib, sys
        from runner.backends.rocm.exec_files import append_misses
        for turn in range(100):
            rare = {{f"3-{{sys.argv[1]}}-{{turn}}-{{n}}x1-{"0" * 50}": 1 for n in range(100)}}
            append_misses(pathlib.Path({str(log)!r}), {{"1-frequent": 2, **rare}})
    """
    # Written once: a process that starts while its script is written again may find it empty.
    command = python(shell, writer)
    writers = [subprocess.Popen([*command, str(number)]) for number in range(4)]
    assert [process.wait() for process in writers] == [0] * 4
    assert log.stat().st_size <= exec_files.MAX_BYTES and exec_files.read_misses(log)["1-frequent"] == 800


def test_a_read_only_cache_is_used_through_a_private_copy(shell):
    find_db = shell.write("cache/miopen/db/gfx1100_48.HIP.3_5_0_abc.ufdb.txt", f"{key(1, 8, 8)}=Solver\n")
    shell.write("cache/miopen/3.5.0/gfx1100_48.ukdb", "kernels")
    subprocess.run(["chmod", "-R", "a-w", shell.folder / "cache"], check=True)
    (shell.folder / "temp").mkdir()
    # Root may write anywhere, unless it gives up that right.
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*as_user, sys.executable, "-m", "runner", "exec", "--cache-dir", "cache", "--find-db", find_db, "--"]
    script = (
        f"{shlex.join(map(str, CONVOLVE))} 1x40x8 >/dev/null && cd $MIOPEN_CUSTOM_CACHE_DIR && echo new >>*.ukdb; pwd"
    )
    environment = {**shell.env, "TMPDIR": str(shell.folder / "temp")}
    done = subprocess.run([*command, "bash", "-c", script], cwd=shell.folder, env=environment, capture_output=True)
    copy = Path(done.stdout.decode().strip())
    assert b"is read-only" in done.stderr and copy.is_relative_to(shell.folder / "temp")
    assert (copy / "gfx1100_48.ukdb").read_text() == "kernelsnew\n"
    assert exec_files.read_misses(copy.parent / "db" / exec_files.MISSES_FILE) == {key(1, 40, 8): 1}


def test_after_a_fault_the_original_call_runs_with_one_warning(shell, under_exec):
    program = """
        import os, torch, convolve
        os.remove("warmed.txt")
        assert convolve.run([(2, 14, 14), (1, 9, 9)]) == [[2, 3, 14, 14, True], [1, 3, 9, 9, True]]
    """
    errors = under_exec(*python(shell, program), env={"PYTHONWARNINGS": "error::RuntimeWarning"}).err
    assert errors.count("accel-runner: warning") == 1 and "FileNotFoundError" in errors


def test_a_program_may_bring_its_own_convolution_and_its_open_file_is_flushed(shell, under_exec):
    program = """
        import torch

        class Layer(torch.nn.Conv2d):
            def forward(self, image):
                return super().forward(image)

        log = open("log.txt", "w")
        layer = Layer(3, 2, 3, padding=1)
        print([layer(torch.ones(2, 3, side, side)).shape[-1] for side in (14, 90)], file=log)
        library = torch.library.Library("aten", "IMPL")
        # torch never frees a kernel, so one with this program's globals would keep the file open.
        library.impl("convolution", eval("lambda source, *rest: source + 1", {}), "CPU")
        print(torch.conv1d(torch.ones(1, 1, 1), torch.ones(1, 1, 1)).item())
    """
    assert under_exec(*python(shell, program)).out == "2.0\n"
    assert (shell.folder / "log.txt").read_text() == "[14, 90]\n"


def test_the_count_of_misses_in_memory_is_bounded():
    counter = MissCounter(None)
    for number in range(120_000):
        counter.add(f"{number}-rare" if number % 1000 else "1-frequent")
    assert counter.calls("1-frequent") == 120 and len(counter._all_calls()) <= 50_000


def test_compiling_and_exporting_still_work(shell, under_exec):
    program = """
        import torch, convolve
        from torch._dynamo.utils import counters

        source = torch.randn(2, 3, 15, 15)
        expected = convolve.LAYER(source)
        batch = {"input": {0: torch.export.Dim("batch")}}
        exported = torch.export.export(convolve.LAYER, (source,), dynamic_shapes=batch).run_decompositions()
        assert [str(node.target) for node in exported.graph.nodes if node.op == "call_function"] == [
            "aten.convolution.default"
        ]
        for module in (exported.module(), torch.compile(convolve.LAYER, backend="aot_eager", fullgraph=True)):
            assert torch.equal(module(source), expected)
            assert convolve.sizes_below(lambda: module(source)) == [[2, 3, 16, 16, True]]

        # Dynamo skips this frame, but still looks at every Python function that it calls.
        @torch.compiler.disable(recursive=False)
        def eager(source):
            return torch.conv2d(source, convolve.LAYER.weight, convolve.LAYER.bias, 1, 1)

        counters.clear()
        assert torch.equal(torch.compile(lambda source: eager(source), backend="eager")(source), expected)
        assert not counters["stats"]["unique_graphs"]
    """
    assert "accel-runner" not in under_exec(*python(shell, program)).err


@pytest.mark.slow
def test_inductor_gets_the_strides_that_it_expects(shell, under_exec):
    program = """
        import torch, convolve
        source = torch.randn(2, 3, 15, 15, requires_grad=True)

        def loss(source):
            return convolve.LAYER(source).relu().sum()

        gradients = [torch.autograd.grad(function(source), source) for function in (loss, torch.compile(loss))]
        torch.testing.assert_close(*gradients)
    """
    assert "accel-runner" not in under_exec(*python(shell, program)).err
