import pytest
import torch
from support import PROGRAMS, job, network

from runner.stages.warm.miopen.listing import list_problems, trace_problems
from runner.workload.networks import build_network


def built(composed, name, backend="rocm"):
    plan = next(plan for plan in composed.plans() if plan.network == name)
    return build_network(name, composed.model.networks[name], backend, torch.device("cpu"), seed=0), plan


@pytest.mark.parametrize("name", ["detector", "recognizer"])
def test_minerus_problems_equal_the_reference(reference_data, name, tmp_path, monkeypatch):
    # A folder of the user's that happens to have this name is not MinerU.
    (tmp_path / "mineru").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    built_network, plan = built(job("job=warm_mineru", "shape_grid=mineru_full"), name)
    expected = {}
    for path in (reference_data / "mineru").glob(f"{name}_*.txt"):
        batch, _, height, width = map(int, path.stem.partition("_")[2].split("x"))
        expected[(batch, height, width) if name == "detector" else (batch, width)] = set(path.read_text().split())
    listing = list_problems(built_network, plan, [*expected, *plan.sample(10, seed=0)])
    assert len(expected) == 2
    assert {shape: set(listing.problems[shape]) for shape in expected} == expected


def test_the_stand_in_model_on_the_square_grid(shell):
    done = shell.run("job=warm_mineru", "model=mock_ocr", "shape_grid=square", "warm.mode=coverage")
    assert (done.result["shapes_planned"], done.result["conv_problems"]) == (841, 7569)
    assert len(set((done.directory / "conv_problems.txt").read_text().split())) == 7569


def test_formulas_are_not_used_past_a_branch(monkeypatch):
    monkeypatch.syspath_prepend(PROGRAMS)
    built_network, plan = built(job(*network("Branching"), "shape_grid.max_side=48", "shape_grid.batch=[1,3]"), "main")
    listing = list_problems(built_network, plan, list(plan))
    assert listing.problems == {shape: trace_problems(built_network, plan.named(shape)) for shape in plan}
    assert listing.problems[1, 32, 8] == ("3-32-8-2x2-2-64-16-1-0x0-2x2-1x1-0-NCHW-FP32-B",)


@pytest.mark.parametrize(("switch", "layouts"), [("1", ["NCHW", "NHWC", "NHWC"]), ("0", ["NCHW"] * 3)])
def test_channels_last_is_decided_for_each_convolution(monkeypatch, switch, layouts):
    monkeypatch.syspath_prepend(PROGRAMS)
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", switch)
    built_network, plan = built(job(*network("MixedLayouts"), "shape_grid.max_side=32"), "main")
    listing = list_problems(built_network, plan, list(plan))
    assert [[key.split("-")[-3] for key in keys] for keys in listing.problems.values()] == [layouts] * 16


def test_minerus_grids():
    assert [len(plan) for plan in job("job=warm_mineru", "shape_grid=mineru_ladder").plans()] == [225, 44]
    assert [len(plan) for plan in job("job=warm_mineru").plans()] == [900, 426]
    full = job("job=warm_mineru", "shape_grid=mineru_full").plans()
    assert [len(plan) for plan in full] == [len(plan.possible_shapes()) for plan in full] == [14400, 13446]
