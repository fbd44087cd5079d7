"""`job=tune_training` and `exec --tuning`."""

import json
import os
import shutil
import sys

import pytest
from support import PROGRAMS, job

from runner.backends.fingerprint import host_facts
from runner.formats.tuning_file import CHANGE_NAMES, Tuning
from runner.inject.changes.registry import CHANGES
from runner.inject.variables import USERS_MODULES_VARIABLE
from runner.stages.profile.tuning import same_training
from runner.stages.profile.tuning.trials import Run, Trials, speedup_of

SCRIPT = PROGRAMS / "trains.py"
FUSED = {"fused_optimizer": "fused"}


@pytest.fixture
def trials(shell, monkeypatch):
    def make(way, *words, **variables):
        monkeypatch.chdir(shell.folder)
        monkeypatch.setattr(
            os, "environ", {**shell.env, **variables, USERS_MODULES_VARIABLE: str(shell.write("used", ""))}
        )
        (shell.folder / "run").mkdir(exist_ok=True)
        return Trials(job("job=tune_training", f"profile.script={SCRIPT}", *words, "--", way), shell.folder / "run", 14)

    return make


def problems(plain, changed, limits=same_training.FLOAT32):
    ranks = zip(plain.observed, changed.observed, strict=True)
    return [same_training.why_different(expected, actual, (expected, expected), limits) for expected, actual in ranks]


def workers_for(plain):
    return {"workers": {"identity": plain.observed[0]["facts"]["loader"]["identity"], "settings": {"num_workers": 2}}}


@pytest.mark.slow
def test_a_loader_that_waits_gets_workers_despite_a_disturbed_trial_and_no_file_is_harmed(shell):
    shutil.copy(SCRIPT, shell.folder / "train.py")
    checkpoint = shell.write("model.pt", "weeks of work")
    shell.env.update(WAIT_S="0.03", STEPS="60", PLANTED="disturbance")
    done = shell.run("job=tune_training", "profile.script=train.py", "profile.budget_s=900", "--", "plain")
    tuning = done.result["tuning"]
    assert "workers" in tuning["kept"] and tuning["speedup_low"] > 1 and checkpoint.read_text() == "weeks of work"
    assert done.out.index("starts up to") < done.out.index("plain run 1") and "num_workers=" in done.out
    assert [row["change"] for row in done.table("trials.csv")] == [trial["change"] for trial in tuning["trials"]]
    assert "num_workers=" in (done.directory / "report.html").read_text()
    command = ["exec", "--tuning", "outputs/latest", "--", sys.executable, "train.py", "plain"]
    assert "warning:" not in shell.run(*command, env={"STEPS": "2"}).err
    shell.write("train.py", "")
    assert "train.py has changed since the tuning" in shell.run(*command).err


@pytest.mark.slow
def test_what_trains_otherwise_is_told_from_what_does_not(trials):
    plain = trials("plain").run("", {})
    harmless = {**FUSED, **workers_for(plain), "channels_last": True, "threads": 2, "freeze_gc": True}
    assert problems(plain, trials("plain").run("", harmless)) == [None]
    assert (
        "gradients differ from the plain run's by 1%"
        in problems(plain, trials("plain", PLANTED="all").run("", FUSED))[0]
    )
    assert "weight 3 is +1%" in problems(plain, trials("plain", PLANTED="one").run("", FUSED))[0]
    in_bf16 = trials("plain").run("", {"bf16": "cpu"})
    assert problems(plain, in_bf16)[0] and problems(plain, in_bf16, same_training.LOWER_PRECISION) == [None]
    augmented = trials("plain", PLANTED="augmentation")
    assert problems(augmented.run("", {}), augmented.run("", workers_for(plain))) == [same_training.OTHER_BATCHES]


@pytest.mark.slow
@pytest.mark.parametrize("way, ranks", [("accelerate", 2), ("trainer", 1), ("lightning", 1)])
def test_changes_reach_each_framework(trials, way, ranks):
    of_way = trials(way, f"profile.nproc={ranks}")
    plain = of_way.run("", {})
    buckets = {"ddp_buckets": {"gradient_as_bucket_view": True, "bucket_cap_mb": 100}}
    changed = of_way.run("", {**FUSED, **workers_for(plain), **buckets})
    assert problems(plain, changed) == [None] * ranks
    observed = changed.observed[0]
    assert observed["facts"]["optimizer"]["fused"] and len(observed["losses"]) > 10 and len(observed["batches"]) > 10


def tuned(shell, changes, code, **fields):
    fields = {"script": "train.py", "script_sha256": None, "machine": host_facts(), "torch": "2.0", **fields}
    Tuning(changes, 1.5, **fields).write(shell.folder)
    return shell.run("exec", "--tuning", "tuning.json", "--", sys.executable, shell.write("train.py", code))


def test_a_checkpoint_is_as_without_the_tuning_and_resumes_both_ways(shell):
    code = """
        import pathlib, torch
        from safetensors.torch import save_file
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3))
        optimizer = torch.optim.AdamW(model.parameters())
        if pathlib.Path("saved").exists():
            optimizer.load_state_dict(torch.load("saved"))
        model(torch.ones(1, 2, 4, 4)).sum().backward()
        optimizer.step()
        saved = optimizer.state_dict()
        torch.save(saved, "saved"), save_file(model.state_dict(), "weights")
        print(optimizer.param_groups[0]["fused"], int(saved["state"][0]["step"]), end=" ")
        print(saved["param_groups"], *model.state_dict())
    """
    changes = {**FUSED, "channels_last": True, "bf16": "cpu"}
    outputs = [tuned(shell, changes, code).out, shell.python(code), tuned(shell, changes, code).out]
    fused, steps, rest = zip(*(output.split(" ", 2) for output in outputs), strict=True)
    assert (fused, steps, len(set(rest))) == (("True", "None", "True"), ("1", "2", "3"), 1)


def test_persistent_workers_keep_the_order_and_see_a_changed_data_set(shell):
    code = """
        import os, torch
        class Numbers(torch.utils.data.Dataset):
            offset = 0
            def __len__(self): return 6
            def __getitem__(self, index): return index + self.offset, os.getpid()
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(Numbers(), 6, shuffle=True, num_workers=1)
        epochs = [list(loader)[0] for _ in range(3)]
        loader.dataset.offset = 10
        epochs.append(list(loader)[0])
        print(len({int(pids[0]) for _, pids in epochs}), [numbers.tolist() for numbers, _ in epochs])
    """
    value = {"identity": "Numbers with RandomSampler", "settings": {"persistent_workers": True}}
    plain, kept = shell.python(code), tuned(shell, {"persistent_workers": value}, code).out
    assert (plain[0], kept[0]) == ("4", "2") and plain[1:] == kept[1:]


def test_every_change_can_be_stored_and_every_stored_one_applied():
    assert set(CHANGES) == CHANGE_NAMES


def test_another_machine_is_named_and_a_bad_tuning_is_refused(shell):
    said = tuned(shell, FUSED, "import torch", machine={**host_facts(), "cores": "512"}).err
    assert "cores was 512" in said and "measured with torch 2.0" in said and "is empty" not in said
    stored = json.loads((shell.folder / "tuning.json").read_text())
    for change, cause in (
        ({"changes": {"magic": 1}}, "'magic'"),
        ({"machine": []}, "'machine'"),
        ({"format": 2}, "newer"),
    ):
        shell.write("tuning.json", json.dumps({**stored, **change}))
        assert cause in shell.refused("exec", "--tuning", "tuning.json", "--", "true")
    assert "has no tuning.json" in shell.refused("exec", "--tuning", str(PROGRAMS), "--", "true")
    assert "there is no run" in shell.refused("exec", "--tuning", "typo", "--", "true")


def test_noise_between_runs_is_no_speed_up():
    def pairs(*ratios):
        return [(Run(ratio, 0.001, 0, 0, 0, []), Run(1.0, 0.001, 0, 0, 0, [])) for ratio in ratios]

    assert speedup_of(pairs(1.3, 1.32, 1.28)).reaches(1.03)
    assert not speedup_of(pairs(1.3, 1.01, 1.2)).reaches(1.03) and not speedup_of(pairs(1.3, 0.99)).reaches(1.03)


@pytest.mark.slow
def test_a_single_process_has_as_many_threads_as_it_has_without_us(shell):
    del shell.env["OMP_NUM_THREADS"]
    code = "import torch; print('threads', torch.get_num_threads(), end='!')"
    done = shell.run("job=profile_script", f"profile.script={shell.write('train.py', code)}", code=1)
    assert shell.python(code) in (done.directory / "run.log").read_text()
