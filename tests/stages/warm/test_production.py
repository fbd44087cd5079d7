"""From a real program's shapes to a cache that serves it."""

import subprocess
import sys
import threading

import pytest
import torch
from programs import nets
from support import PROGRAMS, ROCM, job, network

import runner

RECORD = ["job=record_shapes", f"warm.script={PROGRAMS / 'serve.py'}"]


def test_recording_sees_child_processes_and_its_file_is_warmed(shell):
    recorded = shell.run(*RECORD, "--", "3")
    rows = [(row["network"], row["height"], row["count"]) for row in recorded.table("shapes.csv")]
    assert sorted(rows) == [("Linear", "", "1"), ("Small", "24", "1"), ("Small", "8", "4")]
    (plan,) = job(*network("Small"), f"shape_grid.file={recorded.result['shape_file']}").plans()
    assert plan.calls == {(1, 8, 8): 4, (1, 24, 8): 1}


def test_a_model_names_the_axes_and_a_failed_program_keeps_its_record(shell):
    done = shell.run(*RECORD, network("Small", shape="[lines, 3, rows, 8]")[1], "--", "1", "fail", code=1)
    assert done.table("shapes.csv")[0] == {"network": "main", "lines": "1", "rows": "8", "count": "2"}
    assert "exit code 1" in done.err and "1 call of Linear fit no network" in done.out
    assert shell.run("resume", "latest", code=1).table("shapes.csv")[0]["count"] == "4"


def test_a_program_that_calls_no_network_fails(shell):
    assert (
        "no call reached" in shell.run("job=record_shapes", f"warm.script={shell.write('idle.py', 'pass')}", code=1).err
    )


@pytest.mark.slow
def test_a_budget_stops_in_time_and_a_later_run_goes_on(shell):
    """The stand-in takes 0.4 s for each new shape."""
    shell.write("shapes.csv", "height,width,count\n" + "".join(f"8,{8 + 2 * n},{n}\n" for n in range(1, 9)))
    first = shell.run(*network("Small"), *ROCM, "shape_grid.file=shapes.csv", "warm.budget_s=1.5")
    rows = first.table("shapes.csv")
    assert 1 <= len(rows) <= 3 and [int(row["width"]) for row in rows] == [24, 22, 20][: len(rows)]
    assert first.result["calls_covered_pct"] == pytest.approx(100 * sum([8, 7, 6][: len(rows)]) / 36)
    second = shell.run("resume", "latest").result
    assert second["shapes_cached"] == len(rows) < second["shapes_warmed"]


def test_a_budget_too_small_for_a_build_does_not_promise_progress(shell):
    done = shell.run(*network("Small"), "device=cpu", "warm.mode=aot", "warm.budget_s=1")
    assert (done.result["shapes_warmed"], done.result["budget_used_up"]) == (0, True)
    assert "cannot be done in parts" in done.out and "raise warm.budget_s" in done.out


@pytest.mark.slow
def test_the_shards_bundles_give_the_coverage_of_an_unsharded_run(shell):
    words = [*network("Small"), *ROCM, "shape_grid.max_side=24"]
    swept = shell.run("-m", *words, "warm.shards=2", "warm.shard=0,1", "warm.cache_dir=shards/${warm.shard}")
    assert sorted(row["shapes_warmed"] for row in swept.table("summary.csv")) == ["4", "5"]
    shell.run("-m", "job=bundle_cache", "embed.inputs=shards/0,shards/1", "embed.output=${embed.inputs}.tar.gz")
    shell.run("job=restore_cache", *ROCM, "embed.inputs=shards/*.tar.gz")
    assert shell.run(*words, "warm.check=true").result["coverage_pct"] == {"main": 100}


def test_warm_up_runs_on_the_callers_thread_and_changes_nothing(shell):
    module, seen = nets.Small().train(), []
    module.register_forward_pre_hook(lambda _, inputs: seen.append((threading.get_ident(), tuple(inputs[0].shape))))
    before, state = module.norm.running_mean.clone(), torch.get_rng_state()
    assert runner.warm_up(module, [(2, 3, 8, 8)]) == 1
    assert runner.warm_up(module, shell.write("shapes.csv", "height,width,count\n8,12,1\n16,8,5\n")) == 2
    runner.warm_up(
        module, shell.write("lines.csv", "lines,line_width\n2,20\n"), input_shape=("lines", 3, 4, "line_width")
    )
    shapes = [(2, 3, 8, 8), (1, 3, 16, 8), (1, 3, 8, 12), (2, 3, 4, 20)]
    assert seen == [(threading.get_ident(), shape) for shape in shapes]
    assert (
        module.training and torch.equal(module.norm.running_mean, before) and torch.equal(torch.get_rng_state(), state)
    )
    with pytest.raises(ValueError, match="no header line"):
        runner.warm_up(module, shell.folder / "lines.csv")


def compiled_files(shell):
    return {path for path in (shell.folder / "cache").rglob("*") if path.suffix in (".so", ".cpp")}


@pytest.mark.slow
def test_a_compile_cache_serves_a_program_whatever_shape_comes_first(shell):
    words = [*network("Small"), "device=cpu", "warm.mode=compile", "warm.cache_dir=cache"]
    result = shell.run(*words).result
    assert result["persistent"] and result["shapes_warmed"] == 4 and 2 <= result["networks"]["main"]["graphs"] <= 4
    before = compiled_files(shell)
    program = """
        import nets, torch
        module = torch.compile(nets.Small().eval(), dynamic=True)
        with torch.no_grad():
            for shape in [(1, 3, 16, 8), (1, 3, 16, 16), (1, 3, 8, 8)]:
                module(torch.zeros(shape))
    """
    shell.python(program, env=result["cache_variables"])
    assert compiled_files(shell) == before
    assert shell.run(*words, "warm.check=true").result["persistent"]
    other = ["model.networks.main.build.width=5", "shape_grid.max_side=8"]
    assert "had to compile" in shell.run(*words, "warm.check=true", *other, code=1).err
    assert compiled_files(shell) == before


@pytest.mark.slow
@pytest.mark.parametrize("specialize_float", [False, True])
def test_tracing_twice_over_floats_is_pointed_out(shell, specialize_float):
    """A norm's epsilon is such a float."""
    words = ["warm.mode=compile", "warm.compile.backend=aot_eager", f"warm.compile.{specialize_float=}"]
    notes = shell.run(*network("Small"), "shape_grid.max_side=8", "device=cpu", *words).result["notes"]
    assert any("traced twice" in note for note in notes) != specialize_float


def test_more_graphs_than_dynamos_limit_is_a_failure(shell):
    options = ["warm.compile.backend=eager", "warm.compile.dynamic=false", "warm.compile.recompile_limit=3"]
    done = shell.run(*network("Small"), "device=cpu", "warm.mode=compile", *options, code=1)
    assert "more than Dynamo's 3 graphs" in done.err
    assert (done.result["shapes_failed"], done.result["networks"]["main"]["graphs"], done.result["persistent"]) == (
        1,
        3,
        False,
    )


@pytest.mark.slow
def test_a_recorded_pipeline_runs_on_a_package_afterwards(shell):
    script = PROGRAMS / "classify.py"
    recorded = shell.run("job=record_shapes", f"warm.script={script}", "--", "eager")
    assert recorded.result["calls_recorded"] == 9
    words = [
        "model=hf",
        "model.id=distilbert/distilbert-base-uncased",
        f"shape_grid.file={recorded.result['shape_file']}",
    ]
    forced = ["warm.engines=[onnxruntime]", "warm.min_speedup=0"]
    warmed = shell.run("stage=warm", *words, *forced, "device=cpu", "warm.cache_dir=cache")
    assert (warmed.result["shapes_warmed"], warmed.result["calls_covered_pct"], warmed.result["persistent"]) == (
        7,
        100,
        True,
    )
    assert len(warmed.record["provenance"]["hub_revisions"]["distilbert/distilbert-base-uncased"]) == 40
    answers = subprocess.check_output([sys.executable, script, "package"], cwd=shell.folder, env=shell.env, text=True)
    assert answers.strip() in (recorded.directory / "run.log").read_text()


@pytest.mark.slow
def test_resnet50_with_its_real_weights(shell):
    result = shell.run("job=compile_resnet50", "device=cpu").result
    assert (result["mode"], result["shapes_warmed"], result["persistent"]) == ("aot", 3, True)


def test_a_failed_build_is_a_failure_with_its_cause(shell):
    shell.write(
        "broken.py",
        "import torch\nclass Net(torch.nn.ReLU):\n    def forward(self, x):\n        return x if x.sum() > 0 else -x\n",
    )
    words = [word.replace("nets.Small", "broken.Net") for word in network("Small")]
    assert (
        "its Python code decides by the values in a tensor"
        in shell.run(*words, "device=cpu", "warm.mode=aot", code=1).err
    )
