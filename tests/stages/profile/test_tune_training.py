"""`job=tune_training`."""

import dataclasses
import math
import os
import shutil
import sys

import pytest
from support import PROGRAMS, job

from runner.formats.consent import ASSUMPTIONS
from runner.inject.training_changes.change import Seen
from runner.inject.training_changes.models import DDP_BUCKETS
from runner.inject.training_changes.registry import CHANGES
from runner.inject.variables import USERS_MODULES_VARIABLE
from runner.stages.profile.result import TrialResult, TuningResult
from runner.stages.profile.tuning import same_training
from runner.stages.profile.tuning.search import conclude, find_place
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


def problems(plain, changed, limits=None):
    limits = limits or same_training.limits_for(plain.observed[0])
    ranks = zip(plain.observed, changed.observed, strict=True)
    return [same_training.why_different(expected, actual, (expected, expected), limits) for expected, actual in ranks]


def workers_for(plain):
    return {"workers": {"identity": plain.observed[0]["facts"]["loader"]["identity"], "settings": {"num_workers": 2}}}


@pytest.mark.parametrize(
    "first, later, problem",
    [
        (1, [1.2, 0.8], None),
        (1.2, [1, 1], "loss number 1 "),
        (1, [1.3, 1.3], "mean loss"),
        (1, [1, math.nan], "is nan"),
    ],
)
def test_late_losses_may_drift_apart_but_must_keep_their_level(first, later, problem):
    plain = {"batches": [], "generators": [], "steps": [], "losses": [1.0] * 100}
    changed = {**plain, "losses": [first] * 20 + later * 40}
    found = same_training.why_different(plain, changed, (plain, plain), same_training.FLOAT32)
    assert problem in found if problem else found is None


@pytest.mark.slow
def test_a_loader_that_waits_is_offered_workers_despite_a_disturbed_trial_and_no_file_is_harmed(shell):
    shutil.copy(SCRIPT, shell.folder / "train.py")
    checkpoint = shell.write("model.pt", "weeks of work")
    shell.env.update(WAIT_S="0.03", STEPS="60", PLANTED="disturbance")
    done = shell.run("job=tune_training", "profile.script=train.py", "profile.budget_s=900", "--", "plain")
    tuning = done.result["tuning"]
    assert "workers" in tuning["offered"] and tuning["offered_speedup_low"] > 1 and "workers" not in tuning["kept"]
    assert checkpoint.read_text() == "weeks of work"
    allow = ",".join(tuning["allow"])
    assert f"--allow {allow} -- python train.py plain" in done.out
    assert ASSUMPTIONS["workers"] in " ".join(done.out.split())
    assert done.out.index("starts up to") < done.out.index("plain run 1") and "num_workers=" in done.out
    assert [row["change"] for row in done.table("trials.csv")] == [trial["change"] for trial in tuning["trials"]]
    assert "num_workers=" in (done.directory / "report.html").read_text()
    assert "workers is left out" in shell.run("exec", "--tuning", "outputs/latest", "--", "true").err
    command = ["exec", "--tuning", "outputs/latest", "--allow", allow, "--", sys.executable, "train.py", "plain"]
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
    plain = trials(way, f"profile.nproc={ranks}").run("", {})
    buckets = {"ddp_buckets": {"gradient_as_bucket_view": True, "bucket_cap_mb": 100}}
    changed = trials(way, f"profile.nproc={ranks}", IS_TUNED="1").run("", {**FUSED, **workers_for(plain), **buckets})
    assert problems(plain, changed) == [None] * ranks
    observed = changed.observed[0]
    assert len(observed["losses"]) > 10 and len(observed["batches"]) > 10
    assert ("has_ddp" in observed["facts"]) == (ranks > 1)


@pytest.mark.slow
def test_other_kernels_for_tf32_convolutions_train_the_same(trials):
    plain = trials("tf32").run("", {})
    assert problems(plain, trials("tf32").run("", {"cudnn_benchmark": True})) == [None]
    assert "by 1%" in problems(plain, trials("tf32", PLANTED="all").run("", {}))[0]


@pytest.mark.slow
def test_steps_that_a_gradient_scaler_skips_are_not_compared(trials):
    plain = trials("scaler").run("", {})
    assert "by 1%" in problems(plain, trials("scaler", PLANTED="all").run("", {}))[0]


@pytest.mark.slow
def test_a_trial_waits_for_the_device_and_buckets_are_only_for_ddp(trials):
    run = trials("queue").run("", {})
    assert run.step_s > 0.025
    seen = Seen({"exposed_comm": 0.5}, 0.0, world_size=2, cores=1, **run.observed[0]["facts"])
    assert "hardly waits" in DDP_BUCKETS.propose(seen)
    assert DDP_BUCKETS.propose(dataclasses.replace(seen, has_ddp=True)).saving > 0


@pytest.mark.slow
def test_other_dropout_masks_are_noticed_and_hide_no_error(trials):
    plain = trials("plain", DROPS_IMAGES="1").run("", {})
    changed = trials("plain", DROPS_IMAGES="1").run("", {"channels_last": True})
    assert problems(plain, changed) == [None] and same_training.has_other_masks(*plain.observed, *changed.observed)
    wrong = trials("plain", DROPS_IMAGES="1", PLANTED="all").run("", FUSED)
    assert "by 1%" in problems(plain, wrong)[0] and not same_training.has_other_masks(*plain.observed, *wrong.observed)


@pytest.mark.slow
def test_one_process_takes_steps_with_and_without_a_change_in_turns(trials):
    changed, plain = trials("sleep").in_turns("", [{"channels_last": True}, {}])
    assert changed.process == plain.process and 0.02 < changed.step_s < plain.step_s and plain.step_s > 0.04


@pytest.mark.slow
def test_a_budget_that_allows_no_trial_is_said_and_each_change_has_one_row(shell):
    done = shell.run("tune", "profile.budget_s=1", "profile.allow=[tf32]", "--", "python", SCRIPT, "plain")
    reasons = {trial["change"]: trial["reason"] for trial in done.result["tuning"]["trials"]}
    assert sorted(reasons) == sorted(row["change"] for row in done.table("trials.csv")) == sorted(CHANGES)
    assert (
        "raise profile.budget_s" in reasons["channels_last"] and reasons["tf32"] in done.out and all(reasons.values())
    )
    assert "no change was measured" in done.out and "measurably" not in done.out


def test_an_edit_by_hand_has_its_file_and_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "main.py").write_text("# torch.optim.SGD(...)\nimport data\noptimizer = torch.optim.AdamW(weights)\n")
    (tmp_path / "data.py").write_text("held_out = DataLoader(rest)\nloader = DataLoader(rows, shuffle=True)\n")
    places = [
        find_place(CHANGES[name], sorted(tmp_path.iterdir())) for name in ("fused_optimizer", "workers", "padding")
    ]
    assert places == ["main.py:3", "data.py:2", None]


def test_a_pair_of_processes_has_a_wider_interval_than_steps_in_turns():
    plain = Run(1.0, 0.001, 0, 0, 0, [], process=1)
    assert speedup_of([(plain, Run(1.1, 0.001, 0, 0, 0, [], process=1))]).high < 1
    assert speedup_of([(plain, Run(1.1, 0.001, 0, 0, 0, [], process=2))]).high > 1


def test_noise_between_runs_is_no_speed_up():
    def pairs(*ratios):
        return [(Run(ratio, 0.001, 0, 0, 0, []), Run(1.0, 0.001, 0, 0, 0, [])) for ratio in ratios]

    assert speedup_of(pairs(1.3, 1.32, 1.28)).reaches(1.03)
    assert not speedup_of(pairs(1.3, 1.01, 1.2)).reaches(1.03) and not speedup_of(pairs(1.3, 0.99)).reaches(1.03)


@pytest.mark.parametrize(
    "kept, offered, outcomes, speedups",
    [
        (2, 4, ["kept", "offered"], (2, 4)),
        (2, 1.5, ["kept", "not faster"], (2, 2)),
        (1, 4, ["offered", "offered"], (1, 4)),
        (1, 1, ["not faster", "not faster"], (1, 1)),
    ],
)
def test_the_closing_runs_decide_what_is_kept_and_what_is_offered(kept, offered, outcomes, speedups):
    ways = {"plain": 1, "kept": kept, "offered": offered}
    runs = {way: Run(1 / speedup, 0.001, 0, 0, 0, []) for way, speedup in ways.items()}
    trials = [TrialResult("threads", "kept", "", "", 10), TrialResult("workers", "offered", "", "", 10)]
    result = TuningResult(trials=trials)
    conclude(result, 3 * [runs])
    assert [trial.outcome for trial in trials] == outcomes and (result.speedup, result.offered_speedup) == speedups


@pytest.mark.slow
def test_a_single_process_has_as_many_threads_as_it_has_without_us(shell):
    del shell.env["OMP_NUM_THREADS"]
    code = "import torch; print('threads', torch.get_num_threads(), end='!')"
    done = shell.run("job=profile_script", f"profile.script={shell.write('train.py', code)}", code=1)
    assert shell.python(code) in (done.directory / "run.log").read_text()


@pytest.mark.slow
def test_a_script_without_an_optimizer_is_stopped_and_its_costs_are_named(shell):
    code = """
        import torch
        from torch.utils.checkpoint import checkpoint
        body = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(16)))
        model = torch.nn.ModuleDict({"body": body, "lm_head": torch.nn.Linear(512, 6000)})
        type(model).forward = lambda self, x: self.lm_head(checkpoint(self.body, x, use_reentrant=False))
        while True:
            model.zero_grad()
            model(torch.randn(256, 512)).sum().backward()
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-1e-9)
    """
    done = shell.run("profile", "profiler=quick", "--", "python", shell.write("train.py", code))
    assert done.result["stopped_at_step"] < 60 and "each call of backward() is a step" in done.out
    assert {"recomputing", "output_layer"} <= {finding["kind"] for finding in done.result["findings"]}
