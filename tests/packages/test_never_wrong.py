"""A package gives eager's result or falls back to eager, with every engine."""

import copy
import inspect
import itertools
import json
import pickle
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from changes_to_try import ATTRIBUTE_CHANGES, WEIGHT_CHANGES
from programs import changing_nets

import runner
from runner.packages.inputs import Domain

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("never wrong"), pytest.mark.usefixtures("without_gradients")]
IDS = torch.tensor([1, 8, 3])


def job_for(target, inputs="{shape: [batch, 4]}"):
    model = f"model.networks.main={{build: {{_target_: changing_nets.{target}}}, inputs: [{inputs}]}}"
    return ["stage=warm", "warm.mode=aot", "device=cpu", "shape_grid.batch=[2,3,8]", model]


OPTIONS = job_for("Options", "{shape: [batch], dtype: int64}")


@pytest.fixture(scope="module", params=["inductor", "onnxruntime", "openvino"])
def cache(request, module_shell):
    engines = [f"warm.engines=[{request.param}]", "warm.min_speedup=0"]
    result = module_shell.run(*OPTIONS, *engines, f"warm.cache_dir={request.param}").result
    assert result["networks"]["main"]["engine"] == request.param
    return module_shell.folder / request.param


@pytest.fixture
def module():
    return changing_nets.Options().eval()


def assert_like_eager(fast, module):
    actual, expected = fast(IDS), module(IDS)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_stride=True)


@pytest.mark.parametrize("change", ATTRIBUTE_CHANGES)
def test_after_a_change_it_falls_back(cache, module, change):
    fast = runner.load(cache, module)
    assert_like_eager(fast, module)
    ATTRIBUTE_CHANGES[change](module)
    assert_like_eager(fast, module)
    assert (fast.package_calls, fast.eager_calls) == (1, 1)


@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_it_follows_the_weights(cache, module, change):
    fast = runner.load(cache, module)
    before = fast(IDS)
    WEIGHT_CHANGES[change](module)
    assert_like_eager(fast, module)
    assert not torch.allclose(before, module(IDS)) and fast.eager_calls == 0


def test_an_option_that_the_probe_cannot_show_keeps_it_out_until_it_is_set_back(cache, module, caplog):
    module.limit = 50.0
    fast = runner.load(cache, module)
    fast(IDS)
    fast.limit = 1e6
    fast(IDS)
    assert (module.limit, fast.package_calls, fast.eager_calls) == (1e6, 1, 1)
    assert "limit is different" in caplog.text


def test_code_that_was_edited_after_the_build_is_not_served(cache, module, monkeypatch, caplog):
    source = textwrap.dedent(inspect.getsource(changing_nets.Options.forward))
    edited = {}
    exec(source.replace("clamp(max=self.limit)", "clamp(min=-1e5, max=self.limit)"), vars(changing_nets), edited)
    monkeypatch.setattr(changing_nets.Options, "forward", edited["forward"])
    fast = runner.load(cache, module)
    fast(IDS)
    assert fast.package_calls == 0 and "the code of forward is different" in caplog.text


def test_the_loaded_module_can_stand_in_for_the_module(cache, module):
    state = torch.get_rng_state()
    fast = runner.load(cache, module)
    assert torch.equal(torch.get_rng_state(), state)
    assert list(fast.state_dict()) == list(module.state_dict()) and fast.module is module
    assert [name for name, _ in fast.named_parameters()] == [name for name, _ in module.named_parameters()]
    fast.load_state_dict(module.state_dict())
    fast(IDS)
    for duplicate in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        for _ in range(2):
            assert_like_eager(duplicate, module)
        assert duplicate.module is not module and duplicate.package_calls == 2
    expected = module(IDS), module(IDS[:1])
    module.forward = fast.forward
    torch.testing.assert_close((module(IDS), module(IDS[:1])), expected, atol=1e-4, rtol=1e-4)
    assert (fast.package_calls, fast.eager_calls) == (2, 1)


def test_threads_get_their_own_results(cache, module):
    fast, inputs = runner.load(cache, module), [torch.randint(9, (size,)) for size in (2, 5, 8, 3) * 25]
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(torch.no_grad()(fast), inputs))
    torch.testing.assert_close(outputs, list(map(module, inputs)), atol=1e-4, rtol=1e-4)
    assert fast.eager_calls == 0


def test_a_bad_index_a_fork_and_no_telemetry(cache, module_shell):
    program = f"""
        import os, sys, torch, runner, changing_nets
        torch.set_grad_enabled(False)
        module = changing_nets.Options().eval()
        fast, ids = runner.load({str(cache)!r}, module), torch.tensor([1, 2])
        if not os.fork():
            sys.exit(0 if torch.allclose(fast(ids), module(ids), atol=1e-4) else 1)
        print(os.wait()[1], "openvino_telemetry" in sys.modules)
        print("onnxruntime" not in sys.modules or os.environ["ORT_DISABLE_TELEMETRY"] == "1")
        try:
            fast(torch.tensor([1, 9]))
        except IndexError as error:
            print(error)
    """
    assert module_shell.python(program) == "0 False\nTrue\nindex out of range in self\n"


def test_only_machine_code_is_tied_to_the_processor(cache):
    (manifest,) = cache.glob("packages/*/manifest.json")
    assert ("processor" in json.loads(manifest.read_text())["fingerprint"]) == (cache.name == "inductor")


def test_an_unreadable_package_is_a_mismatch(cache, module, tmp_path):
    (code,) = shutil.copytree(cache, tmp_path / "copy").glob("packages/*/model.*")
    code.unlink()
    # Not even root can read this file.
    code.symlink_to("/proc/self/mem")
    with pytest.raises(runner.CacheMismatch, match="cannot read"):
        runner.load(tmp_path / "copy", module)


def test_a_module_with_state_and_a_dictionary_input(shell):
    shell.run(*job_for("Stateful", "{shape: [batch, 4], name: state}"), "warm.cache_dir=cache")
    module = changing_nets.Stateful().eval()
    eager = copy.deepcopy(module)
    fast = runner.load(shell.folder / "cache", module)
    assert not module.ready and module.calls == 0
    for rows in (8, 2, 5):
        batch = {"state": torch.randn(rows, 4)}
        torch.testing.assert_close((fast(batch), module.state_dict()), (eager(batch), eager.state_dict()))
    assert fast.package_calls == 3


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("KeepsSize", "it changes its own state: each call sets rows"),
        ("DecidesByValue", "decides by the values in a tensor (in forward, changing_nets.py line"),
    ],
)
def test_what_no_package_can_do_is_said_plainly(shell, target, cause):
    error = shell.run(*job_for(target), "warm.cache_dir=cache", code=1).err
    assert cause in error and "Try warm.mode=compile" in error and not list(shell.folder.glob("cache/packages/m*"))


def test_eager_stays_if_no_engine_is_faster_and_a_run_bundles_only_its_own_packages(shell):
    linear = "model.networks.main={build: {_target_: torch.nn.ReLU}, inputs: [{shape: [batch, 4]}]}"
    words = [*job_for("KeepsSize")[:-1], linear, "warm.engines=[onnxruntime]", "warm.min_speedup=50"]
    first = shell.run(*words)
    assert first.result["networks"]["main"]["engine"] is None and "and warm.min_speedup asks for 50×" in first.out
    fast = runner.load(first.result["cache_dir"], torch.nn.ReLU().eval())
    assert fast(-torch.ones(2, 4)).sum() == 0 and fast.eager_calls == 1

    other = shell.run(*OPTIONS, "warm.engines=[onnxruntime]", "warm.min_speedup=0")
    items = shell.run("job=bundle_cache", f"embed.inputs={other.directory}").result["items"]
    assert [item["name"] for item in items] == [f"packages/{name}" for name in other.result["packages"]]


def test_two_corners_give_a_package_for_all_between_them(shell):
    shell.write("corners.csv", "batch,height,width\n1,8,8\n4,32,32\n")
    small = "model.networks.main={build: {_target_: nets.Small}, inputs: [{shape: [batch, 3, height, width]}]}"
    shell.run("stage=warm", "device=cpu", small, "shape_grid.file=corners.csv", "warm.cache_dir=cache")
    (path,) = shell.folder.glob("cache/packages/*/manifest.json")
    domain = Domain(**json.loads(path.read_text())["domain"])
    sizes = itertools.product(range(1, 5), range(8, 33), range(8, 33))
    assert all(domain.serves(dict(zip(domain.ranges, shape, strict=True))) for shape in sizes)
