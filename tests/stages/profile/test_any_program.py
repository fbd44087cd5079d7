import json

import pytest
from support import PROGRAMS

pytestmark = pytest.mark.slow
PROGRAM = PROGRAMS / "ways_to_train.py"
JOB = ["job=profile_script", f"profile.script={PROGRAM}", "profiler=quick", "device=cpu"]


def kinds(done):
    return [finding["kind"] for finding in done.result["findings"]]


def steps_by_rank(done):
    return [(rank["rank"], rank["steps"]) for rank in done.result["ranks"]]


@pytest.mark.parametrize(("words", "ranks"), [(["closure"], 1), (["lightning", "1"], 1), (["lightning", "2"], 2)])
def test_a_closure_is_not_taken_for_the_optimizer(shell, words, ranks):
    done = shell.run(*JOB, "--", *words)
    assert steps_by_rank(done) == [(rank, 2) for rank in range(ranks)] and "optimizer" not in kinds(done)
    linear = next(row for row in done.table("modules.csv") if row["class"] == "Linear")
    assert float(linear["forward_us"]) > 0 and float(linear["backward_us"]) > 0 and not shell.processes()


def test_optimizers_that_step_in_the_backward_pass(shell):
    assert 50_000 < shell.run(*JOB, "--", "in_backward").result["ranks"][0]["step_us"] < 150_000


@pytest.mark.parametrize(
    "words",
    [
        ["--", "spawn"],
        ["--", "spawn", "fork"],
        ["--", "starts_itself"],
        [
            "profile.script=torchrun",
            "--",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            PROGRAM,
            "under_torchrun",
        ],
    ],
    ids=["spawn", "fork", "itself", "torchrun"],
)
def test_a_program_that_starts_its_own_ranks(shell, words):
    done = shell.run(*JOB, *words)
    assert steps_by_rank(done) == [(0, 2), (1, 2)] and done.result["world_size"] == 2
    assert {row["collective"] for row in done.table("collectives.csv")} == {"allreduce"} and not shell.processes()


def test_inference_through_a_shell_wrapper(shell):
    wrapper = shell.write("run.sh", f'#!/bin/sh\npython {PROGRAM} "$@"\n')
    done = shell.run(*JOB, f"profile.script={wrapper}", "--", "inference")
    assert steps_by_rank(done) == [(0, 2)] and "each call of Scorer is a step" in done.out


def test_step_module_ends_a_loop_that_calls_forward_itself(shell):
    done = shell.run(*JOB, "profile.step_module=Scorer", "--", "inference", "1000000000", "forward")
    assert steps_by_rank(done) == [(0, 2)]


def test_a_generate_loop(shell):
    done = shell.run(*JOB, "profile.step_module=LlamaForCausalLM", "--", "generate")
    calls = {row["module"]: row["calls"] for row in done.table("modules.csv")}
    assert steps_by_rank(done) == [(0, 2)] and calls["model.layers.1.mlp"] == "2"


def test_an_evaluation_before_the_training_is_not_what_is_profiled(shell):
    done = shell.run(*JOB, "--", "evaluates_first")
    assert done.result["mean_step"]["optimizer_us"] > 0 and "recompiling" not in kinds(done)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["profile.step_module=Absent", "--", "inference"], "it called Scorer (40×); profile.step_module=Scorer"),
        (["profile.script=clears.sh"], "A wrapper that sets PYTHONPATH must keep the old value"),
    ],
)
def test_where_no_step_is_seen_the_error_says_what_was(shell, words, message):
    shell.write("clears.sh", f"PYTHONPATH= python {PROGRAM} inference\n")
    assert message in shell.run(*JOB, *words, code=1).err


@pytest.mark.parametrize(
    ("words", "kind", "evidence"),
    [
        (["--", "stalls", "loader"], "slow_function", "): get_batch"),
        (["profiler=detailed", "profiler.wait=1", "--", "stalls", "loader"], "slow_function", "): get_batch"),
        (["--", "stalls", "gc"], "garbage_collection", "garbage collection"),
        (["--", "stalls", "recompile"], "recompiling", "recompiling"),
        (["profiler=default", "profiler.wait=9", "--", "stalls", "rare"], "rare_stall", "one in every 7"),
        (["profile.nproc=2", "--", "pipeline"], "pipeline_bubble", "pipeline bubble"),
    ],
    ids=["loader", "loader with stacks", "gc", "recompile", "rare", "pipeline"],
)
def test_a_stall_is_named(shell, words, kind, evidence):
    first = shell.run(*JOB, *words).result["findings"][0]
    assert first["kind"] == kind and evidence in first["evidence"]


def test_ranks_that_export_to_one_name_each_keep_their_trace(shell):
    done = shell.run(*JOB, "profile.nproc=2", "--", "one_trace_name")
    assert [rank for rank, _ in steps_by_rank(done)] == [0, 1]
    assert json.loads((done.directory / "script_files/one.json").read_text())["traceEvents"]
