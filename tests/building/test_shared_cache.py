"""Programs share a cache, and what one of them measures never costs another its package."""

import pytest
import torch

from runner.building.select import OverBudget
from runner.building.store import PackageStore, for_inference
from runner.building.target import Budget, Target, TimedCall
from runner.building.trial_calls import Behaviour
from runner.packages.engines.registry import engine_named
from runner.packages.inputs import Inputs, TensorSpec
from runner.packages.manifest import Manifest

pytestmark = pytest.mark.slow


def provide(folder, program, engines=("onnxruntime",), budget_s=None):
    inputs = Inputs([TensorSpec([2, 4], "float32")])
    target = Target(
        name="Linear",
        module=torch.nn.Linear(4, 4),
        inputs=inputs,
        device=torch.device("cpu"),
        ranges={},
        typical_shape=(),
        shapes=[()],
        shapes_to_validate=[()],
        timed_calls=[TimedCall([torch.ones(2, 4)], 1.0)],
        arguments=inputs.arguments,
        engines=[engine_named(name) for name in engines],
        engine_names=["onnxruntime", "openvino"],
        min_speedup=0,
        manifest_fields={"program": program},
    )
    cache = PackageStore(folder, Budget(budget_s), only_check=False)
    with for_inference():
        return cache, cache.provide(target, Behaviour(target))


def test_a_package_outlives_other_runs_verdicts_and_failures(tmp_path):
    cache, first = provide(tmp_path, "first")
    _, second = provide(tmp_path, "second")
    assert first.is_new and not second.is_new
    cache.withdraw(first, "no speed-up")
    with pytest.raises(OverBudget):
        provide(tmp_path, "third", engines=["onnxruntime", "openvino"], budget_s=1e-9)
    stored = Manifest.read(first.folder)
    stored.verify_files(first.folder)
    assert stored.engine == "onnxruntime"


def test_a_verdict_holds_only_for_the_program_that_measured_it(tmp_path):
    cache, first = provide(tmp_path, "first")
    cache.withdraw(first, "no speed-up")
    assert provide(tmp_path, "first")[1].why_eager() == "no speed-up"
    assert provide(tmp_path, "second")[1].manifest.engine == "onnxruntime"
