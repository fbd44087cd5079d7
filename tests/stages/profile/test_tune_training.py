"""`job=tune_training`."""

import dataclasses
import os
import shutil
import sys

import pytest
from support import PROGRAMS, job

from runner.formats.consent import ASSUMPTIONS
from runner.inject.training_changes.change import Seen
from runner.inject.training_changes.models import DDP_BUCKETS
from runner.inject.variables import USERS_MODULES_VARIABLE
from runner.stages.profile.result import TrialResult, TuningResult
from runner.stages.profile.tuning import same_training
from runner.stages.profile.tuning.search import Run, Trials, conclude, speedup_of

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


@pytest.mark.slow
def test_a_loader_that_waits_is_offered_workers_despite_a_disturbed_trial_and_no_file_is_harmed(shell):
    shutil.copy(SCRIPT, shell.folder / "train.py")
    checkpoint = shell.write("model.pt", "weeks of work")
    shell.env.update(WAIT_S="0.03", STEPS="60", PLANTED="disturbance")
    done = shell.run("job=tune_training", "profile.script=train.py", "profile.budget_s=900", "--", "plain")
    tuning = done.result["tuning"]
    assert "workers" in tuning["offered"] and tuning["offered_speedup_low"] > 1 and "workers" not in tuning["kept"]
    assert checkpoint.read_text() == "weeks of work"
    allow = ",".join(tuning["offered"])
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
    assert not DDP_BUCKETS.propose(seen) and DDP_BUCKETS.propose(dataclasses.replace(seen, has_ddp=True))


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
