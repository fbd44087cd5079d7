"""`exec --tuning` on scripts that do something new late in their training. The right result is the plain run's."""

import json
import sys
import typing

import pytest
from support import PROGRAMS

from runner.backends.fingerprint import host_facts
from runner.formats.consent import ASSUMPTIONS
from runner.formats.tuning_file import CHANGE_NAMES, Tuning
from runner.inject.training_changes.registry import CHANGES
from runner.stages.profile.settings import ChangeWithConsent

FUSED = {"fused_optimizer": "fused"}
ABOUT = {"speedup": 1.5, "script": "train.py", "script_sha256": None, "machine": host_facts(), "torch": "2.0"}


def for_loader(**settings):
    return {"identity": "Numbers with RandomSampler", "settings": settings}


def tuned(shell, changes, code, *options, exit_code=0, **fields):
    Tuning(changes, **{**ABOUT, **fields}).write(shell.folder)
    script = shell.write("train.py", code)
    return shell.run("exec", "--tuning", "tuning.json", *options, "--", sys.executable, script, code=exit_code)


def with_consent(shell, changes, code, **fields):
    return tuned(shell, changes, code, allowed=[name for name in changes if name in ASSUMPTIONS], **fields)


def test_every_change_can_be_stored_and_only_the_proved_ones_need_no_consent():
    assert set(CHANGES) == CHANGE_NAMES
    proved = {"fused_optimizer", "foreach_optimizer", "threads", "cudnn_benchmark", "sdpa", "labelled_logits"}
    assert CHANGE_NAMES - set(ASSUMPTIONS) == proved
    assert {"padding", "other_dropout", "bf16"} < set(typing.get_args(ChangeWithConsent)) <= set(ASSUMPTIONS) - {"int8"}


def test_an_offer_is_applied_only_as_far_as_it_is_allowed():
    offered = {"workers": 1, "threads": 1, "compile": 1}
    tuning = Tuning({**FUSED, "bf16": "cpu"}, **ABOUT, offered=offered, allowed=["bf16"])
    assert list(tuning.applied([])) == list(tuning.applied(["no_grad"])) == ["fused_optimizer", "bf16"]
    assert list(tuning.applied(["workers"])) == ["fused_optimizer", "bf16", "workers", "threads"]
    assert list(tuning.left_out([])) == ["workers", "compile"] and list(tuning.left_out(["workers"])) == ["compile"]


def test_a_change_that_draws_other_masks_needs_that_consent():
    offered = {"sdpa": True, "padding": True, "channels_last": True, "no_checkpointing": True}
    tuning = Tuning(FUSED, **ABOUT, offered=offered, other_masks=["sdpa", "padding", "channels_last"])
    assert list(tuning.applied([])) == list(tuning.applied(["padding"])) == ["fused_optimizer"]
    assert list(tuning.applied(["no_checkpointing"])) == ["fused_optimizer", "no_checkpointing"]
    assert list(tuning.applied(["other_dropout"])) == ["fused_optimizer", "sdpa", "channels_last"]
    assert tuning.left_out(["other_dropout"]) == {"padding": ["padding"], "no_checkpointing": ["no_checkpointing"]}


def test_a_first_version_keeps_its_precision_but_needs_consent_for_workers_and_says_so_once(shell):
    code = """
        import subprocess, sys, torch
        class Numbers(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, index): return torch.utils.data.get_worker_info() is not None
        (is_in_worker,) = torch.utils.data.DataLoader(Numbers(), shuffle=True)
        print(bool(is_in_worker), torch.get_float32_matmul_precision())
        if not is_in_worker and len(sys.argv) == 1:
            subprocess.run([sys.executable, __file__, "again"], check=True)
    """
    changes = {"workers": for_loader(num_workers=1), "tf32": "high"}
    shell.write("old.json", json.dumps({"format": 1, "changes": changes, **ABOUT}))
    command = ["--", sys.executable, shell.write("train.py", code)]
    without = shell.run("exec", "--tuning", "old.json", *command)
    assert without.out == 2 * "False high\n" and without.err.count("left out") == 1
    assert "--allow workers" in without.err and ASSUMPTIONS["workers"] in without.err
    allowed = shell.run("exec", "--tuning", "old.json", "--allow", "workers", *command)
    assert allowed.out == "True high\n" and "left out" not in allowed.err


def test_another_machine_is_named_and_a_bad_tuning_is_refused(shell):
    said = tuned(shell, FUSED, "import torch", machine={**host_facts(), "cores": "512"}).err
    assert "cores was 512" in said and "measured with torch 2.0" in said and "is empty" not in said
    stored = json.loads((shell.folder / "tuning.json").read_text())
    for change, cause in (
        ({"changes": {"magic": 1}}, "'magic'"),
        ({"offered": {"magic": 1}}, "'magic'"),
        ({"machine": []}, "'machine'"),
        ({"allowed": "workers"}, "'allowed'"),
        ({"format": 3}, "newer"),
    ):
        shell.write("tuning.json", json.dumps({**stored, **change}))
        assert cause in shell.refused("exec", "--tuning", "tuning.json", "--", "true")
    assert "has no tuning.json" in shell.refused("exec", "--tuning", str(PROGRAMS), "--", "true")
    assert "there is no run" in shell.refused("exec", "--tuning", "typo", "--", "true")


def test_each_optimizer_step_is_the_plain_one_and_is_fast_where_that_is_proved(shell):
    changes = {**FUSED, "foreach_optimizer": "foreach"}
    forms = json.loads(tuned(shell, changes, (PROGRAMS / "optimizes.py").read_text()).out)
    usual = {case.split()[0]: form for case, form in forms.items() if case.endswith(" nothing")}
    assert [name for name, form in usual.items() if form == "fused"] == ["AdamW", "Adam", "SGD", "Adagrad"]
    assert list(usual.values()).count("foreach") == 7
    assert {forms[f"SGD {event}"] for event in ("unfreeze", "sparse_gradient", "add_other_types")} == {"fused"}
    assert {forms[f"AdamW {event}"] for event in ("other_strides", "tie", "tensor_rate")} == {"plain"}


def test_checkpoints_copies_and_torchscript_are_as_without_the_tuning(shell):
    code = """
        import copy, pathlib, torch
        from safetensors.torch import save_file
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3))
        optimizer = torch.optim.AdamW(model.parameters())
        if pathlib.Path("saved").exists():
            optimizer.load_state_dict(torch.load("saved"))
        images = torch.ones(1, 2, 4, 4)
        with torch.profiler.profile() as profile:
            output = model(images)
            output.sum().backward()
            optimizer.step()
        is_fused = any("_fused_adam" in event.name for event in profile.events())
        is_bf16 = torch.equal(output, output.bfloat16().float())
        saved = optimizer.state_dict()
        torch.save(saved, "saved"), save_file(model.state_dict(), "weights")
        torch.jit.script(copy.deepcopy(model))(images)
        print(is_fused, is_bf16, not output.is_contiguous(), int(saved["state"][0]["step"]))
        print(optimizer.defaults, saved["param_groups"], *model.state_dict())
    """
    changes = {**FUSED, "channels_last": True, "bf16": "cpu"}
    outputs = [with_consent(shell, changes, code).out, shell.python(code), with_consent(shell, changes, code).out]
    applied, rest = zip(*(output.splitlines() for output in outputs), strict=True)
    assert applied == ("True True True 1", "False False False 2", "True True True 3") and len(set(rest)) == 1


def test_an_image_with_one_channel_gets_channels_last_too(shell):
    code = "import torch; print(torch.nn.Conv2d(1, 2, 3)(torch.ones(2, 1, 4, 4)).stride(1))"
    assert with_consent(shell, {"channels_last": True}, code).out == "1\n"


def test_a_change_that_makes_tensors_smaller_keeps_their_pages_unless_the_user_has_set_the_limits(shell):
    # The Makefile sets these limits too.
    shell.env.pop("GLIBC_TUNABLES", None)
    code = """
        import resource
        def step():
            return len([bytearray(2**20) for _ in range(20)])
        step()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(10):
            step()
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 20)
    """
    assert tuned(shell, FUSED, code).out == "False\n"
    assert with_consent(shell, {"bf16": "cpu"}, code).out == "True\n"
    words = ["exec", "--tuning", "tuning.json", "--", sys.executable, "train.py"]
    assert shell.run(*words, env={"MALLOC_TRIM_THRESHOLD_": "0"}).out == "False\n"


def test_kept_workers_keep_the_order_also_in_nested_loops_copies_and_forks(shell):
    code = """
        import copy, multiprocessing, os, torch
        class Numbers(torch.utils.data.Dataset):
            def __len__(self): return 6
            def __getitem__(self, index): return index, os.getpid()
        def numbers(batches): return [batch[0].tolist() for batch in batches]
        def in_a_pool(): return numbers(loader)
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(Numbers(), 2, shuffle=True)
        reader = iter(loader)
        epochs = [list(reader), list(loader)]
        ahead = getattr(reader, "_prefetch_factor", None)
        del reader
        epochs += [[next(iter(loader))], list(loader)]
        pids = {int(epoch[0][1][0]) for epoch in epochs}
        print(ahead, len(pids), os.getpid() in pids)
        print([numbers(epoch) for epoch in epochs], [numbers([batch, next(iter(loader))]) for batch in loader])
        print(numbers(copy.deepcopy(loader)), loader.num_workers, loader.persistent_workers, flush=True)
        child = multiprocessing.get_context("fork").Process(target=lambda: print(numbers(loader), flush=True))
        child.start(), child.join()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(in_a_pool), numbers(loader))
    """
    changes = {
        "workers": for_loader(num_workers=2),
        "prefetch": for_loader(prefetch_factor=4),
        "persistent_workers": for_loader(persistent_workers=True),
    }
    plain = shell.python(code).splitlines()
    kept = with_consent(shell, changes, code).out.splitlines()
    assert (plain[0], kept[0]) == ("None 1 True", "4 1 False") and plain[1:] == kept[1:]


@pytest.mark.parametrize("ending, exit_code", [("pass", 0), ("sys.excepthook = print; 1 / 0", 1)])
def test_a_script_and_its_fork_end_with_their_files_flushed(shell, ending, exit_code):
    code = f"""
        import gc, os, signal, sys, torch
        class Numbers(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, index): return torch.ones(4)
        class Net(torch.nn.Linear):
            def forward(self, rows): return super().forward(rows)
        model = Net(4, 1)
        model.itself = model
        optimizer = torch.optim.AdamW(model.parameters())
        log = open("log", "w")
        forks_log = open("forks_log", "w")
        loader = torch.utils.data.DataLoader(Numbers(), shuffle=True)
        for step, rows in enumerate(loader):
            model(rows).sum().backward()
            optimizer.step()
            torch.ones(10**6).sum()
            if step == 3:
                if os.fork() == 0:
                    signal.alarm(60)
                    forks_log.write(str(int(torch.ones(10**6).sum())))
                    sys.exit()
                os.wait()
                log.write(f"{{torch.get_num_threads()}} threads, frozen: {{gc.get_freeze_count() > 0}}")
                {ending}
    """
    changes = {**FUSED, "threads": 2, "freeze_gc": True, "bf16": "cpu", "workers": for_loader(num_workers=1)}
    changes["persistent_workers"] = for_loader(persistent_workers=True)
    with_consent(shell, changes, code, exit_code=exit_code)
    assert (shell.folder / "log").read_text() == "2 threads, frozen: True"
    assert (shell.folder / "forks_log").read_text() == "1000000"


@pytest.mark.slow
def test_a_compiled_model_runs_later_hooks_can_be_copied_and_is_freed(shell):
    code = """
        import copy, gc, pickle, torch, weakref
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 4)
            def forward(self, rows):
                return self.layer(rows)
        def is_right(model, factor):
            output = model(rows)
            output.backward(rows, retain_graph=True)
            output.backward(rows)
            print("Compiled" in output.grad_fn.name(), end=" ", file=log)
            return torch.allclose(output, factor * torch.nn.functional.linear(rows, *model.parameters()), atol=1e-6)
        log = open("log", "w")
        rows = torch.randn(2, 4)
        model = Net()
        assert is_right(model, 1)
        copied = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        copied.layer.reset_parameters()
        assert is_right(copied, 1)
        torch.fx.symbolic_trace(torch.nn.Sequential(copied))
        calls = []
        model.layer.register_forward_hook(lambda module, args, output: calls.append(1))
        assert is_right(model, 1) and calls == [1]
        freed = weakref.ref(model)
        del model
        gc.collect()
        assert freed() is None
    """
    with_consent(shell, {"compile": True}, code)
    assert (shell.folder / "log").read_text() == "True True True "
