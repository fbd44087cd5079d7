"""A plan is only as sure of itself as the measured runs allow, and its remedies and warnings are of use."""

import json

import pytest
from support import plan

from runner.errors import Failed

QWEN = {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
QWEN |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
EXPERTS = {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32}
EXPERTS |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def words_for(folder, **config):
    (folder / "config.json").write_text(json.dumps(QWEN | config))
    return ["job=auto_settings", "model=hf", f"model.id={folder / 'config.json'}"]


def test_runs_of_dense_models_do_not_calibrate_one_with_experts(tmp_path):
    words = ["device=a100_80gb", "auto_settings={devices: 16, global_batch: 16, seq_len: 8192}"]
    pins = "auto_settings.pin={tp: 2, ep: 8, expert_tp: 2, recompute: full}"
    result = plan(tmp_path, *words_for(tmp_path, **EXPERTS), *words, pins)
    assert not result.calibrated and "no measured runs of a model with many experts" in result.notes[0]
    # Published for this layout on A800s.
    assert result.best.step_low_s < 9.6 < result.best.step_high_s
    assert plan(tmp_path, "job=auto_settings", *words).calibrated


def test_the_ranges_hold_for_a_family_that_was_not_measured(tmp_path):
    """Qwen3-32B in pytorch/torchtitan#1690. All of torchtitan's measured runs are Llamas."""
    sizes = "64,5120,25600,64,8,128,151936,4096,1,1,3,full"
    runs = ["8,1,2,true,81.85", "4,8,16,false,43.45", "4,8,32,false,70.79", "8,8,32,false,63.27"]
    titles = "layers,hidden,ffn,heads,kv_heads,head_dim,vocab,seq,pp,microbatches,zero,recompute"
    lines = [f"{titles},dp,tp,mbs,compile,reserved_gib", *(f"{sizes},{run}" for run in runs)]
    (tmp_path / "runs.csv").write_text("\n".join(lines))
    words = ["job=score_layouts", "memory=torchtitan", "device=h100_96gb_hbm2e_500w"]
    result = plan(tmp_path, *words, f"auto_settings.runs={tmp_path / 'runs.csv'}")
    assert result.errors.columns["reserved_gib"]["in_range_pct"] == 100 and "family" in result.notes[0]


@pytest.mark.parametrize("pins", ["{}", "{zero: 3, tp: 1, cp: 1, recompute: full}"])
def test_no_plan_needs_more_arithmetic_than_an_h100_sustains(tmp_path, pins):
    words = ["job=auto_settings", "model=llama3_70b", "auto_settings={devices: 64, global_batch: 512, seq_len: 8192}"]
    best = plan(tmp_path, *words, f"auto_settings.pin={pins}").best
    assert 45 < best.mfu_pct * (1 + sum(best.recompute_layers) / 80 / 3) <= 61


def test_where_no_layout_is_sure_to_fit_the_safest_comes_with_the_warning_first(shell):
    words = ["memory=fsdp", "memory.optimizer_step_bytes=0", "memory.loss=chunked"]
    done = shell.run(*words_for(shell.folder), *words)
    assert done.result["safe"]["reserved_gib"] < done.result["best"]["reserved_gib"] and "settings_safe:" in done.out
    assert done.out.index("It may not fit") < done.out.index("The recommended layout")


def test_remedies_look_at_other_frameworks_and_methods_and_each_works(tmp_path):
    words = ["job=auto_settings", "device=rtx_4090", "auto_settings.devices=2"]
    with pytest.raises(Failed) as failure:
        plan(tmp_path, *words)
    remedies = [remedy for remedy in failure.value.result.remedies if remedy.startswith("memory=")]
    assert "memory=deepspeed" in remedies and any("method=lora" in remedy for remedy in remedies)
    for remedy in remedies:
        assert plan(tmp_path, *words, *remedy.split()).best.fits


@pytest.mark.parametrize(("stored_as", "method"), [("awq", "lora"), ("fp8", "qlora")])
def test_a_checkpoint_that_the_plan_cannot_train_gets_a_warning(tmp_path, stored_as, method):
    words = words_for(tmp_path, quantization_config={"quant_method": stored_as})
    result = plan(tmp_path, *words, f"auto_settings.method={method}")
    assert any(note.startswith(f"Warning: the checkpoint is in {stored_as}") for note in result.notes)
