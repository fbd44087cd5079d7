import copy
import json
import shutil

import pytest
import torch
from programs import nets
from support import network

import runner

pytestmark = pytest.mark.xdist_group("aot")
JOB = [*network("Small"), "shape_grid.max_side=32", "shape_grid.batch=[1,3]", "device=cpu", "warm.cache_dir=cache"]


@pytest.fixture(scope="module")
def built(module_shell):
    return module_shell.run(*JOB)


@pytest.fixture
def cache(built):
    return built.result["cache_dir"]


def test_auto_builds_a_package_that_makes_a_fresh_process_faster(built):
    result = built.result
    assert (result["mode"], result["persistent"], result["shapes_warmed"]) == ("aot", True, 32)
    assert "runner.load(" in built.out and "serves only code that builds the same module" in built.out
    assert sum(row["outcome"] == "ok" for row in built.table("shapes.csv")) >= 8


@pytest.mark.parametrize("shape", [(1, 3, 8, 8), (2, 3, 13, 31), (3, 3, 32, 32)])
@torch.inference_mode()
def test_the_callers_weights_run_on_the_package(cache, shape):
    module, image = nets.Small().eval(), torch.randn(shape)
    fast = runner.load(cache, module)
    torch.testing.assert_close(fast(image), module(image), atol=1e-4, rtol=1e-4)
    assert fast(image=image)["extra"][1] is True
    assert (fast.package_calls, fast.eager_calls) == (2, 0)


def test_what_the_package_does_not_serve_goes_to_eager(cache):
    module, image = nets.Small().eval(), torch.randn(1, 3, 16, 16)
    fast = runner.load(cache, module)
    with torch.no_grad():
        for other in (torch.randn(1, 3, 100, 100), torch.randn(4, 3, 8, 8), image.transpose(2, 3)):
            assert torch.equal(fast(other)["maps"], module(other)["maps"])
        with pytest.raises(RuntimeError, match="type"):
            fast(image.double())
    assert fast(image)["maps"].requires_grad
    with torch.no_grad():
        fast.train()(image)
    assert (fast.package_calls, fast.eager_calls) == (0, 6)


@torch.no_grad()
def test_weights_that_change_after_loading_are_followed(cache):
    module, image = nets.Small().eval(), torch.randn(1, 3, 16, 16)
    fast = runner.load(cache, module)
    for assign in (False, True):
        module.load_state_dict(nets.Small().state_dict(), assign=assign)
        torch.testing.assert_close(fast(image), module(image), atol=1e-4, rtol=1e-4)
    assert fast.eager_calls == 0


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nets.Small(width=5), r"conv.weight was float32 \[4, 3, 3, 3\]"),
        (nets.Small().double(), "float64"),
        (nets.Picky(), "built for class Small"),
        (nets.Small(factor=2.0), "comparison with eager failed"),
    ],
)
def test_another_model_is_a_mismatch(cache, module, message):
    with pytest.raises(runner.CacheMismatch, match=message):
        runner.load(cache, copy.deepcopy(module).eval())


@pytest.mark.parametrize("field", ["torch", "processor"])
def test_another_machine_is_a_mismatch(cache, tmp_path, field):
    (path,) = shutil.copytree(cache, tmp_path / "copy").glob("packages/*/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["fingerprint"][field] = "another"
    path.write_text(json.dumps(manifest))
    with pytest.raises(runner.CacheMismatch, match=f"{field} was another"):
        runner.load(tmp_path / "copy", nets.Small())


def test_a_damaged_package_is_a_mismatch(cache, tmp_path):
    (path,) = shutil.copytree(cache, tmp_path / "copy").glob("packages/*/model.pt2")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(runner.CacheMismatch, match="damaged"):
        runner.load(tmp_path / "copy", nets.Small())


def test_load_imports_nothing_of_the_runner(module_shell, cache):
    code = f"import sys, nets, runner; runner.load({cache!r}, nets.Small()); print(*sys.modules)"
    assert not {"hydra", "omegaconf", "rich", "runner.stages"} & set(module_shell.python(code).split())


def test_a_second_run_builds_nothing(module_shell, built):
    again = module_shell.run(*JOB, "seed=5", "shape_grid.step=4", "warm.mode=aot")
    assert "nothing is built" in again.out and again.result["shapes_cached"] == 98


def test_a_changed_model_never_gets_the_old_package(module_shell, built):
    changed = module_shell.run(*JOB, "model.networks.main.build.factor=2", "warm.check=true", code=1)
    assert "has no package for this network" in changed.err


@pytest.mark.slow
def test_minerus_networks_at_full_size(shell):
    # A thread that spins while it waits would take the core of the other test.
    done = shell.run("job=warm_mineru", "device=cpu", env={"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"})
    assert (done.result["shapes_warmed"], done.result["persistent"]) == (1326, True)
    assert done.result["coverage_pct"] == {"detector": 6.25, "recognizer": 100}
    assert "Unchanged MinerU does not use it" in done.out and "shape_grid=mineru_full" in done.out
