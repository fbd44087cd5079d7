"""What a program does late, and how it ends, is the same in a warm job, under `exec` and without us."""

import json
import subprocess
import sys
import textwrap

import pytest
from support import PROGRAMS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("as without us")]
SCRIPT = PROGRAMS / "hard_cases.py"
FORCED = ["job=warm_program", "warm.engines=[onnxruntime]", "warm.min_speedup=0", "warm.cache_dir=cache"]


@pytest.fixture(scope="module")
def warmed(module_shell):
    module_shell.env["WHOLE_EXIT"] = "1"
    return module_shell.run(*FORCED, f"warm.script={SCRIPT}")


def served_like_plain(shell, *command, allow=()):
    """Returns the report's modules, and the warnings."""
    command = [sys.executable, *(textwrap.dedent(str(word)) for word in command)]
    plain = subprocess.run(command, cwd=shell.folder, env=shell.env, capture_output=True, text=True, check=True)
    served = shell.run("exec", "--cache-dir", "cache", *allow, "--report", "report.json", "--", *command)
    assert served.out == plain.stdout
    return json.loads((shell.folder / "report.json").read_text())["modules"], served.err.splitlines()


def test_calls_unlike_the_recorded_ones_give_the_plain_result(module_shell, warmed):
    code = """
        long = torch.ones(2, 200, dtype=torch.int64)
        show(flagging(long), counting(long), attending(rows, rows))
        print(flagging.is_long, counting.seen)
        pooling(torch.randn(2, 7, 8))
        hidden, last, again, tail, bias = pooling(rows)
        hidden.zero_(), tail.zero_(), bias.add_(1)
        show(last, again, rows, pooling.bias)
        print(looped(rows).resize_(10_000).shape, rows.resize_(10_000).shape)
    """
    modules, _ = served_like_plain(module_shell, SCRIPT, code)
    served = {name: calls["package_calls"] for name, calls in modules.items()}
    assert served == {"Attending": 2, "Counting": 2, "Flagging": 2, "Large": 2, "Looped": 3, "Pooling": 4}


@pytest.mark.parametrize("address", ["weight.data_ptr()", "numpy.from_dlpack(weight.detach()).ctypes.data"])
def test_a_write_through_an_early_address_is_followed(module_shell, warmed, address):
    code = f"""
        import ctypes, numpy
        large = Large(1200, 1200)
        weight = large.weight
        first = ctypes.c_float.from_address({address})
        for value in (1, 1, 100, 100):
            first.value = value
            print(round(large(torch.ones(2, 1200))[0, 0].item(), 2))
    """
    modules, _ = served_like_plain(module_shell, SCRIPT, code)
    assert modules["Large"]["package_calls"] == 5


def test_a_served_module_is_freed_and_pickled_as_without_us(module_shell, warmed):
    code = """
        import gc, pickle, weakref
        print(pickle.dumps(looped._state_dict_pre_hooks), type(pickle.loads(pickle.dumps(large))._state_dict_pre_hooks))
        references = [weakref.ref(value) for value in (large, large.weight, looped, looped.layer.weight)]
        del large, looped
        print([reference() is None for reference in references[:2]])
        gc.collect()
        print([reference() is None for reference in references])
    """
    modules, _ = served_like_plain(module_shell, SCRIPT, code)
    assert modules["Looped"]["package_calls"] == modules["Large"]["package_calls"] == 2


def test_other_modules_of_a_packaged_name_run_in_silence_and_each_reason_is_said_once(module_shell, warmed):
    program = """
        import torch
        from torch import nn
        class Looped(nn.Sequential): pass
        class Large(nn.Linear): pass
        class Special(torch.Tensor): pass
        torch.manual_seed(0)
        torch.set_grad_enabled(False)
        print(Looped(nn.LazyLinear(3))(torch.ones(2, 8)).shape, Looped(nn.Linear(8, 2))(torch.ones(2, 8)).shape)
        large = Large(1200, 1200, device="meta")
        print(large(torch.ones(2, 1200, device="meta")).shape)
        large.to_empty(device="cpu").reset_parameters()
        for rows in [torch.ones(2, 1200), torch.ones(2, 2, 1200), torch.ones(2, 1200).as_subclass(Special)] * 3:
            large(rows)
    """
    modules, warnings = served_like_plain(module_shell, module_shell.write("another.py", program))
    assert modules.keys() == {"Large"} and modules["Large"]["package_calls"] == 2
    assert len(warnings) == 2 and "a shape outside" in warnings[0] and "not a plain tensor" in warnings[1]


def test_a_fork_or_a_thread_never_waits_for_a_first_call(module_shell, warmed):
    code = """
        import os, signal, threading
        inside, go_on = threading.Event(), threading.Event()
        other = Large(1200, 1200)

        def pause_in_forward(frame, event, _):
            if event == "call" and frame.f_code.co_name == "forward" and not inside.is_set():
                inside.set()
                go_on.wait()

        def first_call():
            sys.setprofile(pause_in_forward)
            with torch.no_grad():
                other(torch.ones(2, 1200))

        thread = threading.Thread(target=first_call, daemon=True)
        thread.start()
        inside.wait()
        signal.alarm(60)
        if not os.fork():
            signal.alarm(20)
            os._exit(other(torch.ones(2, 1200)).shape[0])
        print(os.waitstatus_to_exitcode(os.wait()[1]), other(torch.ones(3, 1200)).shape)
        go_on.set()
        thread.join()
    """
    modules, _ = served_like_plain(module_shell, SCRIPT, code)
    assert modules["Large"]["reasons"]["a fork while another thread was in a package"] == 1


OPEN_FILES = """
    import gc, multiprocessing, weakref, torch
    from torch import nn

    class Net(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(4, 4), nn.Tanh())
            self.itself = [self]

    class Logging(nn.Linear):
        def __del__(self):
            self.log.write("freed\\n")

    def work():
        layer = Logging(4, 4)
        layer.log = open("worker.txt", "w")
        layer.log.write(f"{layer(torch.ones(2, 4)).shape}\\n")

    worker = multiprocessing.Process(target=work)
    worker.start()
    worker.join()
    results, deleted = open("results.txt", "w"), []
    for _ in range(8):
        model = Net()
        deleted.append(weakref.ref(model[0].weight))
        for _ in range(3):
            output = model(torch.ones(2, 4))
            results.write(f"{output.shape}\\n")
    gc.collect()
    print("models alive:", sum(weight() is not None for weight in deleted) <= 2)
"""


def test_open_files_are_flushed_and_deleted_models_are_freed(shell):
    def take_lines():
        files = [shell.folder / name for name in ("results.txt", "worker.txt")]
        lines = [len(file.read_text().splitlines()) for file in files]
        for file in files:
            file.unlink()
        return lines

    shell.env["WHOLE_EXIT"] = "1"
    script = shell.write("open_files.py", OPEN_FILES)
    done = shell.run(*FORCED, f"warm.script={script}")
    assert take_lines() == [24, 2] and "models alive: True" in (done.directory / "run.log").read_text()
    assert {network["engine"] for network in done.result["networks"].values()} == {"onnxruntime"}
    modules, _ = served_like_plain(shell, script, allow=["--allow", "no_grad"])
    assert take_lines() == [24, 2] and modules["Net"]["package_calls"] == 16
