"""The effect of each setting that no test of a larger subject uses."""

import json
import struct

import pytest
import torch
from programs import nets
from support import ONE_SHAPE, PROGRAMS, job, network, plan

import runner
from runner.stages.embed.header import megengine
from runner.stages.embed.header.encoding import content_of, find_declarations
from runner.workload.hub_networks import described

GIB = 2**30
LLAMA_8B = ["job=auto_settings", "model=llama3_8b", "device=h200", "auto_settings.global_batch=16"]
TINY_LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def pinned(**more):
    layout = {"tp": 1, "pp": 1, "cp": 1, "mbs": 1, "zero": 1, "recompute": "full", **more}
    return [f"auto_settings.pin.{name}={value}" for name, value in layout.items()]


@pytest.mark.parametrize(
    ("setting", "part", "ranks_that_share_it"),
    [("memory.weight_bytes=4", "weights", 1), ("memory.optimizer_bytes=14", "optimizer", 8)],
)
def test_two_more_bytes_for_each_parameter_are_counted(tmp_path, setting, part, ranks_that_share_it):
    usual = plan(tmp_path, *LLAMA_8B, *pinned())
    wider = plan(tmp_path, *LLAMA_8B, *pinned(), setting)
    added_gib = wider.stages[0][f"{part}_gib"] - usual.stages[0][f"{part}_gib"]
    assert added_gib == pytest.approx(2 * usual.parameters / ranks_that_share_it / GIB, rel=0.01)


def test_the_runtimes_memory_is_taken_off_the_cap(tmp_path):
    words = ["device.memory_gib=120", "memory.runtime_gib=7"]
    assert plan(tmp_path, *LLAMA_8B, *pinned(), *words).cap_gib == 113


def test_tensor_parallelism_is_slower_across_small_nodes(tmp_path):
    one_node = plan(tmp_path, *LLAMA_8B, *pinned(tp=8))
    two_nodes = plan(tmp_path, *LLAMA_8B, *pinned(tp=8), "auto_settings.devices_per_node=4")
    assert two_nodes.time["tp_s"] > 2 * one_node.time["tp_s"]


def test_the_lora_rank_sets_the_adapters_memory_and_pefts_config(tmp_path):
    words = [*LLAMA_8B, "memory=fsdp", "auto_settings.devices=1", "auto_settings.method=lora"]
    words += ["auto_settings.pin={mbs: 1, recompute: full}"]
    usual = plan(tmp_path, *words)
    larger = plan(tmp_path, *words, "auto_settings.lora_rank=64")
    assert larger.stages[0]["optimizer_gib"] == pytest.approx(4 * usual.stages[0]["optimizer_gib"], rel=0.01)
    assert json.loads((tmp_path / "settings/lora_config.json").read_text())["r"] == 64


def test_pinned_modules_are_recomputed(tmp_path):
    words = [*LLAMA_8B, *pinned(recompute="selective")]
    norms = plan(tmp_path, *words, "auto_settings.pin.recomputed_modules=[layernorm]")
    mlps = plan(tmp_path, *words, "auto_settings.pin.recomputed_modules=[mlp]")
    assert (norms.best.recomputed_modules, mlps.best.recomputed_modules) == (["layernorm"], ["mlp"])
    assert mlps.best.allocated_gib < norms.best.allocated_gib and "--recompute-modules mlp" in mlps.framework_settings


def test_the_revision_chooses_the_models_config(shell):
    """From the hub's cache, as its client lays that out."""
    commits = {"main": "a" * 40, "deeper": "b" * 40}
    for (branch, commit), layers in zip(commits.items(), (2, 5), strict=True):
        config = {**TINY_LLAMA, "vocab_size": 128, "num_hidden_layers": layers}
        shell.write(f"hub/models--own--tiny/refs/{branch}", commit)
        shell.write(f"hub/models--own--tiny/snapshots/{commit}/config.json", json.dumps(config))
    offline = {"HF_HUB_CACHE": str(shell.folder / "hub"), "HF_HUB_OFFLINE": "1"}
    done = shell.run("job=auto_settings", "model=hf", "model.id=own/tiny", "model.revision=deeper", env=offline)
    assert sum(done.result["best"]["stage_layers"]) == 5
    assert done.record["provenance"]["hub_revisions"] == {"own/tiny": commits["deeper"]}


def test_the_auto_class_replaces_the_class_that_the_config_names(shell):
    config = shell.write("config.json", json.dumps({**TINY_LLAMA, "architectures": ["LlamaForCausalLM"]}))

    def classes(*words):
        warm = job("stage=warm", "model=hf", f"model.id={config}", *words)
        model, _ = described(warm.model, warm.shape_grid)
        return model.networks["main"].classes

    assert (classes(), classes("model.auto_class=AutoModel")) == (["LlamaForCausalLM"], ["LlamaModel"])


@pytest.mark.slow
@torch.no_grad()
def test_a_package_serves_calls_with_a_keyword_that_the_network_ignores(shell):
    forced = ["device=cpu", "warm.engines=[onnxruntime]", "warm.min_speedup=0", "warm.cache_dir=cache"]
    shell.run(*network("Tolerant", shape="[1, 4]")[:2], *forced, "model.networks.main.ignores=[request_id]")
    module = nets.Tolerant().eval()
    fast = runner.load(shell.folder / "cache", module)
    rows = torch.randn(1, 4)
    torch.testing.assert_close(fast(rows, request_id=7), module(rows))
    assert (fast.package_calls, fast.eager_calls) == (1, 0)
    fast(rows, other=7)
    assert (fast.package_calls, fast.eager_calls) == (1, 1)


@pytest.mark.slow
def test_a_network_is_compiled_under_the_programs_grad_mode(shell):
    words = [word.replace("nets.Small", "nets.TellsItsMode") for word in ONE_SHAPE]
    words += ["device=cpu", "warm.mode=compile", "warm.compile.backend=eager"]
    shell.run(*words, "warm.compile.grad_mode=inference_mode")
    assert set((shell.folder / "modes.txt").read_text().split()) == {"inference_mode"}


@pytest.mark.parametrize(("strips", "kept"), [(True, b""), (False, b";dev=A;cap=7.5")])
def test_a_dumps_device_is_stripped_unless_the_user_keeps_it(shell, strips, kept):
    category = b"layout_transform_profile:plat=cuda"
    entries = [(b"key", struct.pack("<f", 1))]
    dump = shell.write("one.cache", megengine.serialise([megengine.Category(category + b";dev=A;cap=7.5", entries)]))
    shell.run("stage=embed", f"embed.inputs={dump}", "embed.output=out.h", f"embed.strip_platform={strips}")
    header = shell.folder / "out.h"
    (array,) = find_declarations(header.read_bytes(), header)
    embedded = content_of(header.read_bytes(), array, header)
    assert embedded == megengine.serialise([megengine.Category(category + kept, entries)])


@pytest.mark.slow
def test_the_launch_settings_reach_the_script(shell):
    config = shell.write("accelerate.yaml", "distributed_type: MULTI_GPU\nmixed_precision: bf16\n")
    words = ["job=profile_script", f"profile.script={PROGRAMS / 'train.py'}", "profiler=quick", "device=cpu"]
    words += ["profile.nproc=2", f"profile.accelerate_config={config}"]
    words += ["profile.ddp.find_unused_parameters=true", "profile.variable_prefix=OWN", "profiler.active=2"]
    done = shell.run(*words)
    seen = done.json("script_files/seen1.json")
    variables = seen["environment"]
    assert seen["find_unused_parameters"] is True
    assert variables["ACCELERATE_MIXED_PRECISION"] == "bf16"
    assert variables["OWN_ACTIVE"] == "2" and "PROFILER_ACTIVE" not in variables
