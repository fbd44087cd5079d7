"""Each stage once on a real device, and `exec`. `make test-device` runs these on the accelerator, and CI on the CPU."""

import json
import os
import sys

import pytest
from support import PROGRAMS, network

from runner.backends.registry import BACKENDS
from runner.errors import Refused
from runner.workload.device_settings import DeviceSettings
from runner.workload.hardware import open_device

pytestmark = pytest.mark.slow

CONVOLVE = """
    import json, sys, torch
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    layer = torch.nn.Conv2d(3, 4, 3, padding=1).to(sys.argv[1])
    source = torch.randn(3, 3, 13, 15, device=sys.argv[1]).to(memory_format=torch.channels_last).requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        output = layer(source)
    output.square().sum().backward()
    sizes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_convolution"]
    values = [*output.flatten().tolist(), *source.grad.flatten().tolist()]
    print(json.dumps({"sizes": sizes, "strides": output.stride(), "values": values}))
"""


@pytest.fixture(scope="module")
def backend():
    wanted = os.environ.get("RUNNER_TEST_DEVICE", "cpu")
    try:
        found = open_device(DeviceSettings(backend=wanted), "DEVICE=cpu").backend
    except Refused as refusal:
        pytest.exit(str(refusal), returncode=2)
    if wanted == "auto" and not found.is_accelerator:
        pytest.exit("torch finds no accelerator here. `make test-device DEVICE=cpu` runs these tests on the CPU.", 2)
    assert wanted == "auto" or found is BACKENDS[wanted]
    return found


def test_warm_bundle_and_restore(shell, backend):
    words = [*network("Small"), f"device={backend.name}"]
    warmed = shell.run(*words, "warm.cache_dir=cache").result
    assert (warmed["backend"], warmed["shapes_warmed"], warmed["shapes_failed"]) == (backend.name, 4, 0)
    assert warmed["cache_dir"], f"nothing was stored: {warmed['notes']}"
    if backend.keeps_find_db:
        assert warmed["exec_covered_pct"] == 100 and warmed["exec_route"]

    shell.run("job=bundle_cache", "embed.inputs=cache", "embed.output=bundle.tar.gz")
    shell.run("job=restore_cache", f"device={backend.name}", "embed.inputs=bundle.tar.gz", "embed.output=restored")
    assert shell.run(*words, "warm.cache_dir=restored").result["shapes_cached"] == 4


def test_profile(shell, backend):
    result = shell.run("job=profile_model", "profiler=quick", f"device={backend.name}").result
    assert result["on_device"] == backend.is_accelerator
    assert result["ranks"][0]["steps"] > 0 and result["ranks"][0]["compute_us"] > 0


def test_auto_settings_recommends_a_step_that_then_runs(shell, backend):
    limits = ["memory.cap_gib=2", "auto_settings.devices=1", "auto_settings.global_batch=4", "auto_settings.seq_len=64"]
    best = shell.run("job=auto_settings", "model=tiny_llama", "memory=torch", "device=cpu", *limits).result["best"]
    step = [
        f"profile.mbs={best['mbs']}",
        "profile.seq_len=64",
        f"profile.recompute_layers={best['recompute_layers'][0]}",
    ]
    result = shell.run("job=profile_model", "profiler=quick", f"device={backend.name}", *step).result
    assert result["ranks"][0]["steps"] > 0
    if backend.is_accelerator:
        assert 0 < result["peak_memory_gib"] < 2


def test_a_measured_device_is_one_that_plans_can_use(shell, backend):
    measured = shell.run("job=measure_device", f"device={backend.name}").result
    assert measured["errors"]["runs"] == 12
    words = ["job=auto_settings", "model=tiny_llama", "memory=fsdp", "device=auto", "auto_settings.devices=1"]
    planned = shell.run(*words, "auto_settings.seq_len=256", f"memory.calibration={measured['calibration']}").result
    assert planned["calibrated"] and planned["best"]["step_s"] > 0


def test_exec_adapts_and_changes_no_result(shell, backend):
    layouts = ("NCHW", "NHWC-NHWC-NHWC")
    shell.write("warmed.txt", "".join(f"3-16-16-3x3-4-16-16-2-1x1-1x1-1x1-0-{layout}-FP32-F\n" for layout in layouts))
    program = [sys.executable, shell.write("convolve.py", CONVOLVE), backend.device.type]
    plain, adapted = (
        json.loads(shell.run("exec", "--cache-dir", "cache", "--find-db", "warmed.txt", "--", *prefix, *program).out)
        for prefix in (["env", "-u", "ACCEL_RUNNER_EXEC"], [])
    )
    assert (plain["sizes"], adapted["sizes"]) == ([[3, 3, 13, 15]], [[2, 3, 16, 16]] * 2)
    assert adapted["strides"] == plain["strides"]
    assert adapted["values"] == pytest.approx(plain["values"], abs=1e-4)


def test_warm_program_and_exec(shell, backend):
    shell.env["ANSWERS_DEVICE"] = backend.device.type
    script = PROGRAMS / "answers.py"
    warmed = shell.run(
        "job=warm_program", f"warm.script={script}", "warm.min_speedup=0", "warm.cache_dir=cache", "--", "4", "9"
    )
    assert warmed.result["backend"] == backend.name and warmed.result["networks"]["Encoder"]["engine"], warmed.out
    plain, served = (
        shell.run("exec", "--cache-dir", cache, "--", sys.executable, script, "3", "70") for cache in ("none", "cache")
    )
    assert served.err == ""
    assert list(map(float, served.out.split()[:2])) == pytest.approx(list(map(float, plain.out.split()[:2])), abs=0.02)
