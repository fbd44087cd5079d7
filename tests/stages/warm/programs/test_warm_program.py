import json
import shutil
import signal
import struct
import subprocess
import sys
import sysconfig
import textwrap

import psutil
import pytest
from support import PROGRAMS, busy_core, need_program, wait_until

from runner.stages.embed.bundle.archive import write_bundle

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("program")]
SCRIPT = PROGRAMS / "answers.py"
FORCED = ["job=warm_program", "warm.engines=[onnxruntime]", "warm.min_speedup=0", "warm.cache_dir=cache"]
JOB = [*FORCED, f"warm.script={SCRIPT}"]
LENGTHS = ["--", "4", "9"]
# Counts the calls that run a layer eagerly, without a hook or anything else that a package would notice.
EAGER_CALLS = """
def eager_calls(call):
    seen = []
    sys.setprofile(lambda frame, event, _: seen.append((frame.f_code.co_name, event)))
    output = call()
    sys.setprofile(None)
    return output, seen.count(("_call_impl", "call")) > 2
"""


@pytest.fixture(scope="module")
def warmed(module_shell):
    return module_shell.run(*JOB, *LENGTHS)


def under_exec(shell, after="", *, cache="cache", script=SCRIPT, python=sys.executable, env=None):
    variables = {"ANSWERS_AFTER": EAGER_CALLS + textwrap.dedent(after), **(env or {})}
    return shell.run("exec", "--cache-dir", cache, "--", python, script, "1", "70", env=variables)


def test_it_goes_down_to_the_module_without_state_and_measures_the_program(warmed):
    result = warmed.result
    service, encoder = result["networks"]["Service"], result["networks"]["Encoder"]
    assert (service["engine"], encoder["engine"]) == (None, "onnxruntime")
    assert 0 < result["speedup_low"] <= result["speedup"] <= result["speedup_high"] and result["threads"] == 1
    assert "90% interval" in warmed.out and "MiB more memory" in warmed.out and "first calls take" in warmed.out
    assert encoder["speedup"] > 0 and 50 < encoder["time_pct"] < service["time_pct"] == 100
    assert (result["calls_recorded"], result["calls_covered_pct"], result["program"]) == (80, 100, None)
    assert "Service stays eager: it changes its own state: each call sets requests (answers.py line " in warmed.out
    assert warmed.out.index("runs once") < warmed.out.index("recording the program")
    assert f"exec --cache-dir cache -- python {SCRIPT} 4 9" in warmed.out
    assert (warmed.directory / "run.log").read_text().count("requests 80") == 1


def test_no_input_and_no_weight_is_kept(module_shell, warmed):
    files = [path for path in (module_shell.folder / "cache").rglob("*") if path.is_file() and path.stat().st_size]
    names = sorted(path.name for path in files if "bytecode" not in path.parts)
    assert names == ["accel-runner.json", "manifest.json", "model.onnx", "weights.json"]
    kept = b"".join(path.read_bytes() for path in [*files, *warmed.directory.iterdir()])
    assert b"private" not in kept
    # A graph may hold a matrix transposed, so the start of its first column is looked for too.
    after = """
        for weight in service.parameters():
            print(weight.flatten()[:4].numpy().tobytes().hex(), weight.t().flatten()[:4].numpy().tobytes().hex())
    """
    printed = under_exec(module_shell, after, cache="none").out.partition("requests 80")[2]
    pieces = list(map(bytes.fromhex, printed.split()))
    assert len(pieces) == 14 and [piece for piece in pieces if piece in kept] == []


def test_exec_serves_unseen_sizes_and_the_module_stays_what_it_was(module_shell, warmed):
    after = """
        import copy, io
        output, was_eager = eager_calls(lambda: service(ids_for(33, batch=5)))
        print(f"{output.sum():.3f}", type(service.encoder).__name__, sorted(vars(service.encoder)))
        print(list(service.state_dict()))
        file = io.BytesIO()
        torch.save(service, file)
        file.seek(0)
        for duplicate in (copy.deepcopy(service), torch.load(file, weights_only=False)):
            duplicate(ids_for(3))
            output, copy_was_eager = eager_calls(lambda: duplicate(ids_for(3)))
            print(f"{output.sum():.3f}")
        batch = {"tokens": (ids_for(3), ids_for(3)), "owner": "private words", "images": None}
        print(service.encoder(batch, return_dict=True)["turned"].stride())
        print(was_eager, copy_was_eager)
    """
    plain, served = under_exec(module_shell, after, cache="none"), under_exec(module_shell, after)
    assert served.out == plain.out.replace("True True", "False False") != plain.out and served.err == ""


def test_exec_follows_a_merged_lora_and_falls_back_for_an_option(module_shell, warmed):
    after = """
        service.encoder.blocks[1].mix.weight.data += torch.ones(16, 1) @ torch.ones(1, 16) / 9
        print(f"{service(ids_for(5)).sum():.3f}")
        service.encoder.blocks[2].gain = 3.0
        print(f"{service(ids_for(5)).sum():.3f} {service(ids_for(6)).sum():.3f}")
    """
    plain, served = under_exec(module_shell, after, cache="none"), under_exec(module_shell, after)
    (warning,) = served.err.splitlines()
    assert served.out == plain.out and "blocks.2.gain is different" in warning


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (
            "self.mix(hidden).tanh()",
            "self.mix(hidden).tanh().clamp(-9, 9)",
            "the code of blocks.0.forward is different",
        ),
        ("nn.Embedding(50, 16)", "nn.Embedding(51, 16)", "table.weight was float32 [50, 16]"),
        ("import sys\n", "import sys\nsys.modules['onnxruntime'] = None\n", "it needs onnxruntime"),
    ],
)
def test_a_package_that_does_not_fit_means_eager_and_one_line(module_shell, warmed, old, new, cause):
    script = module_shell.write("edited.py", SCRIPT.read_text().replace(old, new))
    plain, served = under_exec(module_shell, script=script, cache="none"), under_exec(module_shell, script=script)
    (warning,) = served.err.splitlines()
    assert served.out == plain.out and cause in warning


def test_compiling_scripting_and_training_work_under_exec(module_shell, warmed):
    after = """
        service.encoder.table.weight.data.mul_(2)
        batch = {"tokens": (ids_for(3), ids_for(3)), "owner": "private words", "images": None}
        compiled = torch.compile(service.encoder, backend="eager", fullgraph=True)
        reads_data = torch.compile(lambda: service.encoder.table.weight.data.sum(), backend="eager", fullgraph=True)
        print(f"{compiled(batch, return_dict=True)['pooled'].sum():.3f} {reads_data():.3f}")
        with torch.enable_grad():
            service(ids_for(4)).sum().backward()
        print(f"{service.encoder.table.weight.grad.sum():.2f}")
    """
    assert under_exec(module_shell, after).out == under_exec(module_shell, after, cache="none").out


def test_exec_serves_an_environment_without_accel_runner(module_shell, warmed):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", module_shell.folder / "other"], check=True)
    # A path in a .pth file does not bring that folder's own .pth files along, so `runner` is not there.
    (site,) = module_shell.folder.glob("other/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    after = """
        from importlib.util import find_spec
        print(getattr(find_spec("runner"), "origin", None), eager_calls(lambda: service(ids_for(4)))[1])
    """
    served = under_exec(module_shell, after, python=module_shell.folder / "other/bin/python")
    assert served.out.endswith("None False\n") and served.err == ""


def test_a_second_run_builds_nothing_compares_whole_runs_and_a_bundle_carries_the_package(module_shell, warmed):
    variables = {"ANSWERS_AFTER": "print(os.getpid())"}
    again = module_shell.run(*JOB, "warm.compare=true", *LENGTHS, env=variables)
    assert "nothing is built" in again.out and "building with" not in again.out
    assert (again.directory / "run.log").read_text().count("requests 80") == 3
    runs = again.result["program"]
    assert not runs["same_output"] and [line[0] for line in runs["differences"]] == ["-", "+"]
    assert runs["steady_speedup"] > 0 and runs["differences"][1] in again.out
    module_shell.run("job=bundle_cache", f"embed.inputs={again.directory}", "embed.output=bundle.tar.gz")
    module_shell.run("job=restore_cache", "device=cpu", "embed.inputs=bundle.tar.gz", "embed.output=restored")
    served = under_exec(module_shell, "print(eager_calls(lambda: service(ids_for(4)))[1])", cache="restored")
    assert served.out.endswith("False\n")


def test_the_report_counts_the_calls_of_all_processes_however_they_end(module_shell, warmed):
    after = """
        if not os.fork():
            service(ids_for(4))
            os.kill(os.getpid(), 9)
        os.wait()
        service(ids_for(600))
        sys.exit(7)
    """
    words = ["exec", "--cache-dir", "cache", "--report", "report.json", "--", sys.executable, SCRIPT, "4"]
    module_shell.run(*words, code=7, env={"ANSWERS_AFTER": textwrap.dedent(after)})
    report = json.loads((module_shell.folder / "report.json").read_text())
    assert (report["package_calls"], report["eager_calls"]) == (39, 3)
    reasons = report["modules"]["Encoder"]["reasons"]
    assert reasons["a shape outside the package"] == reasons["onnxruntime loaded before a fork"] == 1


def test_an_onnx_package_is_restored_for_another_processor_but_not_damaged_or_without_its_engine(module_shell, warmed):
    copy = shutil.copytree(module_shell.folder / "cache", module_shell.folder / "elsewhere")
    stamp = json.loads((copy / "accel-runner.json").read_text())
    stamp["fingerprint"].update(processor="Another Processor", processor_features="sse2")
    (copy / "accel-runner.json").write_text(json.dumps(stamp))
    bundle = ["job=bundle_cache", "embed.inputs=elsewhere", "embed.output=elsewhere.tar.gz"]
    restore = ["job=restore_cache", "device=cpu", "embed.inputs=elsewhere.tar.gz", "embed.output=here"]
    module_shell.run(*bundle)
    module_shell.write("hidden/sitecustomize.py", "import sys; sys.modules['onnxruntime'] = None")
    without_engine = {"PYTHONPATH": str(module_shell.folder / "hidden")}
    assert "pip install onnxruntime" in module_shell.refused(*restore, "embed.force=true", env=without_engine)
    assert not list(module_shell.folder.glob("here/packages/*"))
    module_shell.run(*restore)
    served = under_exec(module_shell, "print(eager_calls(lambda: service(ids_for(4)))[1])", cache="here")
    assert served.out.endswith("False\n")

    (code,) = copy.glob("packages/*/model.onnx")
    code.write_bytes(code.read_bytes()[:-1])
    assert "model.onnx is missing or damaged" in module_shell.refused(*bundle)
    for other in (copy / "accel-runner.json", *copy.glob(".*"), *copy.glob("packages/.*")):
        other.unlink()
    write_bundle(copy, stamp["fingerprint"], module_shell.folder / "elsewhere.tar.gz")
    assert "holds a damaged package" in module_shell.refused(*restore)


def test_another_version_of_a_library_is_named(module_shell, warmed):
    (path,) = shutil.copytree(module_shell.folder / "cache", module_shell.folder / "older").glob(
        "packages/*/manifest.json"
    )
    manifest = json.loads(path.read_text())
    manifest["libraries"]["torch"] = "2.9.1"
    next(read for read in manifest["reads"] if read[2] == "embedding")[3] = "code of that release"
    path.write_text(json.dumps(manifest))
    assert "it was built with torch 2.9.1, and this is" in under_exec(module_shell, cache="older").err


CAREFUL = """
    import pathlib, sys, threading, torch
    from torch import nn
    SETTINGS = {"scale": 2.0, "password": "hunter2"}

    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)) for _ in range(6))
            self.lock, self.people = threading.Lock(), ["alice@example.com"]
            self.index = {"gallery": torch.full((8, 1), 1234.5)}
            self.marks = [4321.75] * 8

        def forward(self, rows):
            with self.lock:
                for layer in self.layers:
                    rows = layer(rows).tanh()
            return (rows / torch.tensor(self.marks) @ self.index["gallery"] * SETTINGS["scale"])[: len(self.people)]

    class Audited(nn.Module):
        def __init__(self):
            super().__init__()
            self.scorer = Scorer()

        def forward(self, rows):
            with open("audit.log", "a") as log:
                print("scored", file=log)
            return self.scorer(rows)

    @torch.no_grad()
    def main():
        torch.manual_seed(0)
        model = Audited().eval()
        for line in sys.stdin:
            print(f"{model(torch.full((1, 8), float(line))).item():.4f}", file=ANSWERS)

    # It is never closed, so Python writes its buffer last of all.
    ANSWERS = open("answers.txt", "a")
    main()
"""


@pytest.mark.parametrize("can_fork", [True, False])
def test_the_program_runs_once_on_its_input_and_none_of_its_data_is_stored(shell, can_fork):
    """A process that cannot fork is tuned in place, as one that uses a GPU is."""
    no_memory = "import os\ndef fork(): raise OSError(12, 'no memory')\nos.fork = fork\n"
    script = shell.write("careful.py", ("" if can_fork else no_memory) + textwrap.dedent(CAREFUL))
    shell.write("input.txt", "".join(f"{number / 7}\n" for number in range(30)))
    shell.wrapper = ["sh", "-c", 'cat input.txt | "$@"', "sh"]
    done = shell.run(*FORCED, f"warm.script={script}", "--", "${HOME}")
    answers = (shell.folder / "answers.txt").read_text().splitlines()
    assert len(answers) == len((shell.folder / "audit.log").read_text().splitlines()) == 30
    assert "Audited stays eager: it calls open" in done.out and f"{script} '${{HOME}}'" in done.out
    stored = b"".join(path.read_bytes() for path in (shell.folder / "cache").rglob("*") if path.is_file())
    private = [b"hunter2", b"alice", b"4321", struct.pack("f", 1234.5), struct.pack("f", 4321.75)]
    assert [secret for secret in private if secret in stored] == []

    shell.run("exec", "--cache-dir", "cache", "--report", "report.json", "--", sys.executable, script)
    assert json.loads((shell.folder / "report.json").read_text())["package_calls"] == 29
    assert len((shell.folder / "audit.log").read_text().splitlines()) == 60
    under_exec = (shell.folder / "answers.txt").read_text().splitlines()[30:]
    assert list(map(float, under_exec)) == pytest.approx(list(map(float, answers)), abs=2e-4)


def test_workers_that_are_terminated_are_tuned_and_share_a_package(shell):
    program = """
        import multiprocessing, torch
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()).requires_grad_(False)
        def work(barrier):
            barrier.wait()
            return [float(net(torch.ones(2, 4)).sum()) for _ in range(10)]
        with multiprocessing.Manager() as manager, multiprocessing.Pool(2) as pool:
            pool.map(work, [manager.Barrier(2)] * 2, chunksize=1)
    """
    done = shell.run(*FORCED, f"warm.script={shell.write('pool.py', program)}")
    assert (done.result["calls_recorded"], done.result["calls_covered_pct"], len(done.result["packages"])) == (
        20,
        100,
        1,
    )
    assert not shell.processes()


def test_nothing_is_kept_or_claimed_without_a_speed_up_or_for_a_module_that_changed_since(shell):
    program = """
        import torch
        class Scaled(torch.nn.Linear):
            def forward(self, rows): return super().forward(rows) * SCALE
        layer, scaled, SCALE = torch.nn.Linear(300, 300), Scaled(300, 300), 1
        with torch.no_grad():
            for _ in range(30):
                layer(torch.ones(9, 300)), scaled(torch.ones(9, 300))
        SCALE = 2
    """
    done = shell.run(*FORCED, "warm.min_speedup=50", f"warm.script={shell.write('plain.py', program)}")
    result = done.result
    assert (result["speedup"], result["speedup_low"], result["speedup_high"], result["packages"]) == (1, 1, 1, [])
    assert "No measurable speed-up" in done.out and not list(shell.folder.glob("cache/packages/*/model.*"))
    assert "has changed since the program called it" in result["networks"]["Scaled"]["why_eager"]


def test_a_busy_machine_is_named_and_leaves_no_verdict(shell):
    program = """
        import os, torch
        torch.set_num_threads(max(len(os.sched_getaffinity(0)), 2))
        layer = torch.nn.Linear(300, 300).requires_grad_(False)
        for _ in range(30):
            layer(torch.ones(9, 300))
    """
    with busy_core():
        done = shell.run(*FORCED, "warm.min_speedup=50", f"warm.script={shell.write('plain.py', program)}")
    assert "Other programs kept the cores busy" in done.out and "warm.min_speedup asks for 50×" in done.out
    assert not list(shell.folder.glob("cache/packages/*/manifest.json"))


def test_a_program_with_one_call_is_told_that_it_gets_no_faster(shell):
    program = """
        import torch
        # Eager pays for each layer, and the engine joins them.
        layers = [layer for _ in range(60) for layer in (torch.nn.Linear(4, 4), torch.nn.ReLU())]
        torch.nn.Sequential(*layers).requires_grad_(False)(torch.ones(2, 4))
    """
    done = shell.run(*FORCED, f"warm.script={shell.write('once.py', program)}")
    is_claimed = done.result["speedup"] > 1
    assert done.result["packages"] and ("as short as this one, the modules get no faster" in done.out) == is_claimed


def test_a_full_temp_folder_is_not_blamed_on_the_program(shell):
    shell.wrapper = [need_program("prlimit"), "--fsize=500000"]
    assert "the temp folder cannot be written" in shell.run(*JOB, *LENGTHS, code=1).err


def test_the_budget_ends_a_server_and_a_later_run_builds(shell):
    forever = {"ANSWERS_AFTER": "while True: service(ids_for(5))"}
    short = shell.run(*JOB, "warm.budget_s=1", *LENGTHS, env=forever)
    assert short.result["budget_used_up"] and "budget was used up before its build" in short.out
    longer = shell.run(*JOB, "warm.budget_s=4", "warm.compare=true", *LENGTHS, env=forever)
    assert longer.result["networks"]["Encoder"]["engine"] and "does not end by itself" in longer.out
    assert not shell.processes()


def test_a_stopped_run_leaves_nothing_behind(shell):
    (shell.folder / "temp").mkdir()
    variables = {"ANSWERS_AFTER": "while True: service(ids_for(5))", "TMPDIR": str(shell.folder / "temp")}
    process = shell.start(*JOB, *LENGTHS, env=variables)
    wait_until(lambda: list(shell.folder.glob("temp/*/recording/*.log")))
    process.send_signal(signal.SIGINT)
    shell.finish(process, code=130)
    assert not list(shell.folder.glob("temp/.accel-runner-*")) and not shell.processes()


def test_calls_with_an_unknown_cache_a_backward_pass_or_torchscript_are_explained(shell):
    program = """
        import torch
        class KeyValueCache: pass
        class Decoder(torch.nn.Linear):
            def forward(self, ids, cache): return super().forward(ids)
        class Trained(torch.nn.Linear): pass
        decoder, trained = Decoder(900, 900), Trained(900, 900)
        scripted = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()))
        for _ in range(30):
            trained(torch.ones(9, 900)).sum().backward()
            with torch.no_grad():
                decoder(torch.ones(9, 900), KeyValueCache()), scripted(torch.ones(2))
    """
    done = shell.run("job=warm_program", f"warm.script={shell.write('odd.py', program)}")
    causes = {name: network["why_eager"] for name, network in done.result["networks"].items()}
    assert causes["Decoder"] == "its calls carry a key-value cache of the kind KeyValueCache"
    assert "backward pass" in causes["Trained"]
    assert "TorchScript" in causes["RecursiveScriptModule"]
    assert (done.result["calls_recorded"], done.result["calls_covered_pct"]) == (90, 0)
    assert "No measurable speed-up" in done.out


def test_a_program_that_fails_or_calls_nothing_is_a_failure(shell):
    killed = (
        "import os, torch\nif not os.fork(): torch.nn.Linear(1, 1)(torch.ones(1)), os.kill(os.getpid(), 9)\nos.wait()"
    )
    for code, message in (
        ("raise SystemExit(3)", "exit code 3"),
        ("pass", "no call reached a module"),
        (killed, "SIGKILL"),
    ):
        assert message in shell.run("job=warm_program", f"warm.script={shell.write('bad.py', code)}", code=1).err


DETACHES = """
    import os, pathlib, subprocess, sys, time
    if sys.argv[1:]:
        import torch
        pathlib.Path("pid").write_text(str(os.getpid()))
        layer = torch.nn.Conv2d(3, 3, 1)
        time.sleep(2)
        for width in range(8, 12):
            layer(torch.zeros(1, 3, 8, width))
        while not os.path.exists("go on"):
            time.sleep(0.1)
        layer(torch.zeros(1, 3, 8, 8))
        print("served after the run")
        pathlib.Path("done").touch()
    else:
        subprocess.Popen([sys.executable, __file__, "serve"], start_new_session=True)
"""


@pytest.mark.parametrize(("job", "budget_s"), [("record_shapes", 12), ("warm_program", 3)])
def test_a_detached_server_is_recorded_and_left_running(shell, job, budget_s):
    script = shell.write("start.py", DETACHES)
    try:
        done = shell.run(f"job={job}", f"warm.script={script}", f"warm.budget_s={budget_s}")
        assert done.result["calls_recorded"] == 4 and "server is still running" in done.out
        assert psutil.pid_exists(int((shell.folder / "pid").read_text()))
    finally:
        shell.write("go on", "")
    wait_until((shell.folder / "done").exists, timeout=30)
