import json
import math
import shlex

import pytest
import yaml
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils.launch import prepare_multi_gpu_env
from support import plan, read_table

from runner.errors import Failed, Refused

LLAMA = ["job=auto_settings", "model=llama3_70b", "auto_settings.devices=32"]


def test_a_config_json_is_planned_without_torch(shell):
    config = {"model_type": "llama", "num_hidden_layers": 30, "hidden_size": 4096, "intermediate_size": 11008}
    shell.write(
        "my model/config.json",
        b"\xef\xbb\xbf" + json.dumps({**config, "num_attention_heads": 32, "vocab_size": 32000}).encode(),
    )
    shell.write("poison/torch.py", "raise SystemExit(99)")
    words = ["job=auto_settings", "model=hf", "model.id=my model", "device=b200", "auto_settings.pin={pp: 4, vpp: 1}"]
    done = shell.run(*words, env={"PYTHONPATH": str(shell.folder / "poison")})
    best = done.result["best"]
    assert done.result["calibrated"] and sum(best["stage_layers"]) == 30
    assert f"--decoder-last-pipeline-num-layers {best['stage_layers'][-1]}" in done.out
    assert (done.directory / "report.html").read_text().count("<img") == 2


@pytest.mark.parametrize("model", ["llama3_70b", "mixtral_8x7b"])
def test_every_layout_is_valid_and_the_best_is_the_fastest_that_fits(tmp_path, model):
    result = plan(tmp_path, *LLAMA, f"model={model}", "device=h200")
    rows = read_table(tmp_path / "layouts.csv")
    assert not result.calibrated and len(rows) > 500
    for row in rows:
        dp, tp, pp, cp, ep, vpp, mbs, microbatches = (
            int(row[name]) for name in ("dp", "tp", "pp", "cp", "ep", "vpp", "mbs", "microbatches")
        )
        layers, recomputed = (
            [int(count) for count in row[name].split()] for name in ("stage_layers", "recompute_layers")
        )
        assert (dp * tp * pp * cp, dp * mbs * microbatches, len(layers)) == (32, 256, pp)
        assert dp * cp * tp % (ep * int(row["expert_tp"])) == 0
        assert recomputed == [min(max(recomputed), count) for count in layers]
        assert max(recomputed) % vpp == 0 or recomputed == layers
        assert (row["fits"] == "true") == (float(row["reserved_gib"]) <= result.limit_gib)
    assert result.best.step_s == min(float(row["step_s"]) for row in rows if row["fits"] == "true")
    assert sum(result.time.values()) == pytest.approx(result.best.step_s)
    assert max(stage["allocated_gib"] for stage in result.stages) == pytest.approx(result.best.allocated_gib)


def test_pins_reach_megatrons_flags(tmp_path):
    pins = {"tp": 4, "pp": 4, "vpp": 2, "cp": 2, "mbs": 1, "recompute_layers": 16, "zero": 1}
    result = plan(tmp_path, *LLAMA, *(f"auto_settings.pin.{name}={value}" for name, value in pins.items()))
    flags = " ".join(shlex.split(result.framework_settings.replace("\\\n", "")))
    assert result.best.recompute_layers == [16] * 4
    for flag in (
        "virtual-pipeline-stage 10",
        "--recompute-method block --recompute-num-layers 8",
        "--cp-comm-type a2a",
    ):
        assert flag in flags


def test_the_bubble_is_the_textbooks(tmp_path):
    words = [
        "model=tiny_llama",
        "model.config.num_hidden_layers=16",
        "model.config.vocab_size=1",
        "auto_settings.devices=4",
    ]
    result = plan(tmp_path, "job=auto_settings", *words, "auto_settings.pin={pp: 4, vpp: 2, mbs: 32}")
    pipeline = result.best.step_s - result.time["dp_s"] - result.time["optimizer_s"]
    assert result.time["bubble_s"] / pipeline == pytest.approx(3 / (8 * 2 + 3), rel=1e-3)


def test_accelerates_own_parser_takes_the_fsdp_config(tmp_path):
    result = plan(tmp_path, *LLAMA, "memory=fsdp")
    (tmp_path / "fsdp.yaml").write_text(result.framework_settings)
    words = ["--config_file", str(tmp_path / "fsdp.yaml"), "--machine_rank", "1", "train.py"]
    variables = prepare_multi_gpu_env(_validate_launch_command(launch_command_parser().parse_args(words))[0])
    assert (result.best.zero, result.best.recompute) == (3, "full")
    names = ("VERSION", "RESHARD_AFTER_FORWARD", "ACTIVATION_CHECKPOINTING")
    assert [variables[f"FSDP_{name}"] for name in names] == ["2", "true", "true"]


@pytest.mark.parametrize(("recompute", "key"), [("none", {}), ("full", {"recompute_layer": True})])
def test_nanotron_gets_its_recompute_key_only_where_it_is_needed(tmp_path, recompute, key):
    words = ["job=auto_settings", "model=tiny_llama", "memory=nanotron", "auto_settings.pin={dp: 4, tp: 2, sp: true}"]
    settings = yaml.safe_load(plan(tmp_path, *words, f"auto_settings.pin.recompute={recompute}").framework_settings)
    assert settings["parallelism"] == {
        "dp": 4,
        "tp": 2,
        "pp": 1,
        "pp_engine": "1f1b",
        "tp_mode": "REDUCE_SCATTER",
        **key,
    }


def test_when_nothing_fits_each_remedy_works(tmp_path):
    words = [*LLAMA, "auto_settings.pin.tp=1", "auto_settings.pin.pp=2"]
    with pytest.raises(Failed, match="nothing fits") as failure:
        plan(tmp_path, *words)
    result = failure.value.result
    assert result.best is None and result.nearest_miss.reserved_gib > result.limit_gib and len(result.remedies) >= 3
    for remedy in result.remedies:
        assert math.isfinite(plan(tmp_path, *words, *remedy.split()).best.step_s)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("device=cuda", "no hardware specifications; choose one of a100_40gb, (?s:.*)\ndevice:\n  name: my_gpu"),
        ("auto_settings.pin.zero=2", "megatron offers only 1, 0, 3"),
        ("memory=fsdp auto_settings.pin.tp=2", "fsdp offers only 1"),
        ("auto_settings.pin.tp=3", "no layout with tp=3: .* 8 key and value heads"),
        ("memory=fsdp auto_settings.devices=6", "try auto_settings.global_batch=258"),
        ("auto_settings.pin.sp=true auto_settings.pin.tp=1", "sp needs tp above 1"),
        ("auto_settings.pin.stage_layers=[40,39]", "adds up to 79"),
        ("model=mineru", "needs a transformer"),
        ("memory.margin=5", "a share of the cap"),
        ("device=a100_80gb auto_settings.precision=fp8", "a100_80gb has no fp8"),
        ("auto_settings.precision=nvfp4", "h100_80gb has no nvfp4, only bf16, fp16, fp8"),
        ("memory=nanotron auto_settings.precision=fp8", "nanotron is priced in bf16, fp16"),
        ("auto_settings.method=lora memory=megatron", "priced for memory=fsdp and deepspeed"),
        ("memory=fsdp auto_settings.method=lora auto_settings.lora_targets=qproj", "did you mean 'q_proj'"),
        ("auto_settings.price_per_device_hour=2", "only together with auto_settings.tokens"),
        ("memory.savers=[swap-attention]", "MindSpeed's"),
    ],
)
def test_refusals(tmp_path, words, message):
    with pytest.raises(Refused, match=message):
        plan(tmp_path, *LLAMA, *words.split())


@pytest.mark.slow
def test_a_plan_for_plain_torch_comes_true(shell):
    done = shell.run("recipe=fit_and_profile")
    best, measured = done.json("plan/result.json")["best"], done.json("profile/result.json")["peak_memory_gib"]
    assert best["recompute"] == "partial" and best["allocated_gib"] == pytest.approx(measured, rel=0.05)
    assert "predicted" in done.out
