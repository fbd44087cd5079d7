"""Plans for transformers' Trainer: adapters, losses, sharding and offloading."""

import json

import pytest
import yaml
from real_peaks import Setup, error_pct
from support import job, plan, read_table

from runner.errors import Failed, Refused

ONE_CARD = ["job=auto_settings", "memory=fsdp", "device=rtx_4090", "auto_settings.devices=1"]
ONE_CARD += ["auto_settings.seq_len=2048", "auto_settings.global_batch=16"]
NODE = ["job=auto_settings", "auto_settings.seq_len=2048", "auto_settings.global_batch=16"]
LLAMA_8B = 8_030_261_248
GIB = 2**30


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup",
    [
        Setup("llama", "full", checkpointing=False, master_weights=True, mbs=8),
        Setup("llama", "full", checkpointing=True, master_weights=False, mbs=4, microbatches=2),
        Setup("qwen3, tied", "full", checkpointing=False, master_weights=False, mbs=1),
        Setup("llama", "lora", checkpointing=True, master_weights=False, mbs=8),
        Setup("gemma3", "lora", checkpointing=True, master_weights=True, mbs=8),
        Setup("qwen3, tied", "lora", checkpointing=False, master_weights=True, mbs=4),
    ],
    ids=str,
)
def test_the_real_peak_under_transformers_and_peft(tmp_path, setup):
    assert abs(error_pct(setup, tmp_path)) < 5


@pytest.mark.parametrize(("method", "reported_gib"), [("lora", 16.2), ("qlora", 7.4)])
def test_what_torchtune_ran_on_one_card_fits(tmp_path, method, reported_gib):
    words = ["memory.loss=chunked", "memory.fused_kernels=true", "auto_settings.pin={mbs: 2, recompute: full}"]
    best = plan(tmp_path, *ONE_CARD, *words, f"auto_settings.method={method}").best
    assert best.zero == 0 and best.allocated_gib == pytest.approx(reported_gib, rel=0.15)


def test_llama_70b_with_lora_does_not_fit_one_card(tmp_path):
    with pytest.raises(Failed, match="nothing fits") as failure:
        plan(tmp_path, *ONE_CARD, "model=llama3_70b", "auto_settings.method=lora")
    assert failure.value.result.nearest_miss.allocated_gib > 2 * 70e9 / GIB


def test_the_remedies_include_adapters_and_a_chunked_loss_and_each_fits(tmp_path):
    words = [*ONE_CARD, "auto_settings.seq_len=8192"]
    with pytest.raises(Failed) as failure:
        plan(tmp_path, *words)
    remedies = failure.value.result.remedies
    assert "auto_settings.method=lora memory.loss=chunked" in remedies and "auto_settings.method=qlora" in remedies
    for remedy in remedies:
        assert plan(tmp_path, *words, *remedy.split()).best.fits


def test_training_purely_in_16_bits_peaks_at_ten_bytes_a_parameter(tmp_path):
    words = ["device=b200", "memory.master_weights=false", "auto_settings.seq_len=128", "auto_settings.global_batch=1"]
    assert plan(tmp_path, *ONE_CARD, *words).best.allocated_gib == pytest.approx(10 * LLAMA_8B / GIB, rel=0.01)


def test_each_kind_of_loss_keeps_less_than_the_one_before(tmp_path):
    words = [*ONE_CARD, "auto_settings.method=qlora", "auto_settings.pin={mbs: 2, recompute: full}"]
    plain, fused, chunked = (
        plan(tmp_path, *words, f"memory.loss={loss}").best.allocated_gib for loss in ("plain", "fused", "chunked")
    )
    assert plain - 3 > fused > chunked


@pytest.mark.parametrize(("framework", "bytes_each"), [("fsdp", 4), ("deepspeed", 2)])
def test_sharded_weights_are_shown_as_weights(tmp_path, framework, bytes_each):
    result = plan(tmp_path, *NODE, f"memory={framework}", "auto_settings.pin.zero=3")
    assert result.stages[0]["weights_gib"] == pytest.approx(bytes_each * LLAMA_8B / 8 / GIB, rel=0.01)


def test_deepspeed_offloads_only_where_nothing_else_fits(tmp_path):
    roomy = plan(tmp_path, *NODE, "memory=deepspeed")
    rows = read_table(tmp_path / "layouts.csv")
    assert {(row["zero"], row["offload"]) for row in rows} == {(zero, "none") for zero in "123"}
    assert not roomy.calibrated and "offload" not in roomy.framework_settings

    tight = plan(tmp_path, *NODE, "memory=deepspeed", "device=rtx_4090", "auto_settings.devices=2")
    assert tight.best.offload != "none" and tight.best.host_gib >= 16 * LLAMA_8B / GIB - 0.1
    assert "Its time is uncalibrated" in tight.notes[-1] and tight.best.step_high_s >= 2 * tight.best.step_s
    assert json.loads(tight.framework_settings)["zero_optimization"]["offload_optimizer"]["device"] == "cpu"


@pytest.mark.parametrize(
    ("words", "framework", "batch"),
    [
        ("auto_settings.devices=1", "fsdp", 16),
        ("auto_settings.method=qlora auto_settings.devices=6", "fsdp", 18),
        ("auto_settings.method=lora memory=deepspeed auto_settings.pin.mbs=4", "deepspeed", 32),
        ("auto_settings.method=lora auto_settings.global_batch=256", "fsdp", 256),
        ("auto_settings.devices=1 memory=megatron", "megatron", 256),
        ("+count=1 auto_settings.devices=${count}", "fsdp", 16),
        ("memory=fsdp", "fsdp", 256),
        ("", "megatron", 256),
    ],
)
def test_the_framework_and_the_batch_follow_from_the_request_unless_given(words, framework, batch):
    composed = job("job=auto_settings", *words.split())
    assert (composed.memory.framework, composed.auto_settings.global_batch) == (framework, batch)


def test_an_implied_framework_keeps_a_job_files_memory_settings(shell):
    text = "job: auto_settings\nauto_settings: {devices: 1}\nmemory: {cap_gib: 20%s}\n"
    memory = job(f"job={shell.write('mine.yaml', text % '')}").memory
    assert (memory.framework, memory.cap_gib, memory.zero) == ("fsdp", 20, [3, 2, 0])
    assert job(f"job={shell.write('named.yaml', text % ', framework: megatron')}").memory.framework == "megatron"


def test_one_card_is_named_in_the_config_and_large_logits_get_a_hint(tmp_path):
    result = plan(tmp_path, *ONE_CARD, "auto_settings.method=qlora")
    assert yaml.safe_load(result.framework_settings)["gpu_ids"] == "0"
    assert any("memory.loss=chunked" in note for note in result.notes)


def test_a_layout_that_may_not_fit_comes_with_steps_that_make_it_sure_to(tmp_path):
    words = [*ONE_CARD, "auto_settings.method=lora", "auto_settings.pin={mbs: 1, recompute: full}", "memory.margin=0"]
    words.append(f"memory.cap_gib={1.001 * plan(tmp_path, *words).best.reserved_gib}")
    result = plan(tmp_path, *words)
    assert result.safe is None and "auto_settings.method=qlora" in result.remedies
    for remedy in result.remedies:
        better = plan(tmp_path, *words, *remedy.split())
        assert (better.safe or better.best).reserved_high_gib <= better.cap_gib


def test_8_bit_moments_take_what_bitsandbytes_keeps(tmp_path):
    import bitsandbytes
    import torch

    weight = torch.nn.Parameter(torch.ones(256, 256))
    optimizer, weight.grad = bitsandbytes.optim.AdamW8bit([weight]), torch.ones(256, 256)
    optimizer.step()
    state = optimizer.state[weight]
    bytes_each = sum(state[name].nbytes for name in ("state1", "state2", "absmax1", "absmax2")) / weight.numel()
    result, embedding = plan(tmp_path, *ONE_CARD, "device=b200", "memory.optimizer=paged_adamw_8bit"), 128256 * 4096
    expected = bytes_each * (LLAMA_8B - embedding) + 8 * embedding
    assert result.stages[0]["optimizer_gib"] == pytest.approx(expected / GIB, rel=0.001)
    assert json.loads((tmp_path / "settings/training_arguments.json").read_text())["optim"] == "paged_adamw_8bit"
    with pytest.raises(Refused, match="cannot be sharded"):
        plan(tmp_path, *NODE, "memory=deepspeed", "memory.optimizer=adamw_8bit")


def test_qwen_7b_fits_two_a100s_under_zero_3_as_its_makers_measured(tmp_path):
    sizes = "model_type: qwen2, intermediate_size: 11008, num_key_value_heads: 32, vocab_size: 151936"
    words = ["memory=deepspeed", "device=a100_80gb", "auto_settings.devices=2", "auto_settings.seq_len=256"]
    best = plan(tmp_path, *NODE, f"model.config={{{sizes}}}", *words, "auto_settings.pin.mbs=1").best
    assert (best.zero, best.offload) == (3, "none") and best.reserved_gib == pytest.approx(69.6, rel=0.1)
