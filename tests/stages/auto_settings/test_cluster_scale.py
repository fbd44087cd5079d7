"""Low precision, experts, uneven chunks, topology, and what is said of a plan's certainty and cost."""

import itertools
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from support import plan, read_table

from runner.display.run_files import read_run
from runner.report import sweep
from runner.stages.auto_settings.layouts import chunk_sizes, with_short_chunks
from runner.workload.model.architecture import Architecture

LLAMA = ["job=auto_settings", "model=llama3_70b", "auto_settings.devices=64"]
PINNED = [*LLAMA, "device=b200", "auto_settings.pin={tp: 4, pp: 4, vpp: 1, cp: 1, mbs: 2, zero: 1, sp: true}"]
LLAMA_405B = ["model=llama3_70b", "auto_settings.seq_len=8192", "model.config.num_hidden_layers=126"]
LLAMA_405B += ["model.config={hidden_size: 16384, intermediate_size: 53248, num_attention_heads: 128}"]


@given(st.integers(2, 200), st.integers(2, 16), st.integers(2, 12))
def test_short_chunks_keep_every_layer_and_differ_by_one_at_most(layers, pp, vpp):
    split = with_short_chunks(max(layers, pp * vpp), pp, vpp)
    sizes = chunk_sizes(split, vpp)
    assert (sum(sizes), len(sizes)) == (max(layers, pp * vpp), pp * vpp) and max(sizes) - min(sizes) <= 1
    assert tuple(sum(sizes[stage::pp]) for stage in range(pp)) == split and sizes[-1] == min(sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "batch", "pins"),
    [
        # Megatron-Bridge's recipe has 16-bit gradients. With float32 ones, this layout must recompute half its layers.
        ([*LLAMA_405B, "memory.gradient_bytes=2"], 1536, "{tp: 8, pp: 8, vpp: 8, cp: 2, mbs: 1}"),
        (["model=deepseek_v3"], 8192, "{tp: 2, pp: 8, vpp: 4, cp: 1, ep: 64, expert_tp: 1, mbs: 1}"),
    ],
    ids=["llama 405b", "deepseek-v3"],
)
def test_nvidias_layout_on_h100_is_near_our_best(tmp_path, model, batch, pins):
    words = ["job=auto_settings", *model, "auto_settings={devices: 1024, precision: fp8}"]
    words.append(f"auto_settings.global_batch={batch}")
    best = plan(tmp_path, *words).best
    assert best.step_s <= plan(tmp_path, *words, f"auto_settings.pin={pins}").best.step_s <= 1.15 * best.step_s


@pytest.mark.parametrize("nodes", [1, 2, 4, 8, 32])
@pytest.mark.parametrize(("groups", "chosen"), [(1, 1), (8, 4), (8, 3)])
def test_the_nodes_that_a_token_needs_agree_with_a_simulated_router(nodes, groups, chosen):
    experts, topk, tokens, draw = 1024, 8, 2000, random.Random(0)
    size, needed = experts // groups, 0
    for _ in range(tokens):
        allowed = draw.sample(range(groups), chosen)
        picked = [allowed[place // size] * size + place % size for place in draw.sample(range(chosen * size), topk)]
        needed += len({expert * nodes // experts for expert in picked})
    routing = {"experts": experts, "topk": topk, "expert_groups": groups, "topk_groups": chosen}
    model = Architecture(2, 8, 8, 1, 1, 8, 10, expert_ffn=8, **routing)
    assert model.chance_to_need_node(nodes) == pytest.approx(needed / tokens / nodes, rel=0.02)


def test_a_plan_says_so_if_no_measured_run_was_as_fast(tmp_path):
    sizes = {"hidden_size": 4096, "num_hidden_layers": 94, "vocab_size": 151936, "intermediate_size": 12288}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
    config = tmp_path / "qwen3_235b.json"
    config.write_text(json.dumps({"model_type": "qwen3_moe", **sizes, **heads, **experts}))
    words = ["job=auto_settings", "model=hf", f"model.id={config}", "device=h100_80gb"]
    words.append("auto_settings={devices: 256, precision: fp8, global_batch: 8192, seq_len: 4096}")

    published = plan(tmp_path, *words, "auto_settings.pin={tp: 2, pp: 8, vpp: 4, cp: 1, ep: 32, mbs: 1}")
    # NVIDIA measured 77 to 81 s.
    assert published.best.step_s == pytest.approx(79, rel=0.1)
    assert not any("extrapolation" in note for note in published.notes)
    ours = plan(tmp_path, *words, "auto_settings.pin={tp: 1, pp: 1, cp: 1, ep: 16, mbs: 8, zero: 3}")
    assert any("extrapolation" in note and "many experts in fp8" in note for note in ours.notes)


def test_matrices_that_tensor_parallelism_splits_are_computed_less_efficiently(tmp_path):
    def compute_s(tp):
        pins = f"auto_settings.pin={{tp: {tp}, pp: 4, vpp: 1, cp: 1, mbs: {tp}, zero: 1, sp: true}}"
        return plan(tmp_path, *LLAMA, "device=b200", pins).time["compute_s"]

    assert 1.05 < compute_s(8) / compute_s(2) < 1.3


def test_each_lower_precision_is_faster_and_keeps_fewer_activations(tmp_path):
    results = [plan(tmp_path, *PINNED, f"auto_settings.precision={name}") for name in ("bf16", "fp8", "nvfp4")]
    for wider, narrower in itertools.pairwise(results):
        assert wider.best.step_s / 2 < narrower.best.step_s < wider.best.step_s
        assert narrower.stages[0]["activations_gib"] < wider.stages[0]["activations_gib"]


def test_overlap_hides_traffic_and_is_in_the_flags_only_where_it_was_priced(tmp_path):
    hidden, exposed = plan(tmp_path, *PINNED), plan(tmp_path, *PINNED, "memory.overlap=[]")
    assert all(hidden.time[part] < exposed.time[part] for part in ("tp_s", "dp_s"))
    for flag in ("--overlap-grad-reduce", "--overlap-param-gather", "--tp-comm-overlap"):
        assert flag in hidden.framework_settings and flag not in exposed.framework_settings
    assert (tmp_path / "settings" / "env.sh").read_text() == "export CUDA_DEVICE_MAX_CONNECTIONS=1\n"


def test_the_experts_exchange_stays_on_nvlink_across_a_rack(tmp_path):
    words = ["job=auto_settings", "model=deepseek_v3", "device=gb300", "auto_settings.devices=256"]
    words.append("auto_settings.pin={tp: 1, pp: 4, vpp: 1, cp: 1, ep: 64, mbs: 1, recompute: full}")
    in_rack, in_nodes = plan(tmp_path, *words), plan(tmp_path, *words, "device.linked_devices=8")
    assert in_nodes.time["ep_s"] > 2 * in_rack.time["ep_s"]


def test_a_pair_of_mi300x_has_one_of_the_seven_links(tmp_path):
    words = ["job=auto_settings", "device=mi300x", "auto_settings.pin={tp: 2, pp: 1, cp: 1, mbs: 1, sp: true}"]
    direct, switched = plan(tmp_path, *words), plan(tmp_path, *words, "device.direct_links=null")
    assert direct.time["tp_s"] == pytest.approx(7 * switched.time["tp_s"])


def test_days_cost_and_the_rate_of_each_device(tmp_path):
    best = plan(tmp_path, *PINNED, "auto_settings={tokens: 1e12, price_per_device_hour: 3}").best
    assert best.days == pytest.approx(1e12 / (256 * 4096) * best.step_s / 86400)
    assert best.cost == pytest.approx(best.days * 24 * 64 * 3)
    assert best.device_tokens_per_s == pytest.approx(256 * 4096 / best.step_s / 64)


@pytest.mark.slow
def test_a_sweep_over_device_counts_plots_days_and_cost(shell):
    done = shell.run(
        "-m",
        "job=auto_settings",
        "auto_settings.devices=8,16",
        "auto_settings.tokens=1e11",
        "auto_settings.price_per_device_hour=2",
    )
    few, many = done.table("summary.csv")
    assert float(few["best.days"]) > 1.5 * float(many["best.days"]) and float(many["best.cost"]) > 0
    canvas = Figure()
    plot = next(sweep.plots(read_run(done.directory)))
    plot.draw(*canvas.subplots(plot.panels))
    drawn = {axes.get_ylabel(): list(axes.lines[0].get_ydata()) for axes in canvas.axes}
    for name, label in (("days", "training (days)"), ("cost", "cost")):
        assert drawn[label] == pytest.approx([float(row[f"best.{name}"]) for row in (few, many)], rel=1e-4)


def test_ranges_are_wider_where_nothing_is_calibrated(tmp_path):
    measured, other = plan(tmp_path, *LLAMA, "device=b200"), plan(tmp_path, *LLAMA, "device=h200")
    assert measured.calibrated and not other.calibrated
    for name, unit in (("step", "s"), ("reserved", "gib"), ("allocated", "gib")):
        widths = []
        for best in (measured.best, other.best):
            low, value, high = (getattr(best, f"{name}{bound}_{unit}") for bound in ("_low", "", "_high"))
            assert low < value < high
            widths.append(high / low)
        assert widths[0] < widths[1]
    tied = [row for row in read_table(tmp_path / "layouts.csv") if row["fits"] == "true"][: other.layouts_tied + 1]
    assert float(tied[-2]["step_s"]) <= other.best.step_high_s < float(tied[-1]["step_s"])


def test_where_the_fastest_may_not_fit_all_that_is_printed_is_the_safe_layouts(shell):
    # With the split pinned too, only recomputing can save memory.
    words = [*PINNED, "auto_settings.pin.stage_layers=[19,21,21,19]"]
    roomy = plan(shell.folder, *words)
    assert roomy.safe is None
    cap = 1.01 * roomy.best.reserved_gib
    done = shell.run(*words, f"memory.cap_gib={cap}", "memory.margin=0")
    best, safe = done.result["best"], done.result["safe"]
    assert safe["reserved_high_gib"] <= cap < best["reserved_high_gib"] and safe["step_s"] > best["step_s"]
    assert "--recompute" in done.out and "settings_safe:" in done.out and "settings:" not in done.out
    assert max(stage["reserved_gib"] for stage in done.result["safe_stages"]) == pytest.approx(safe["reserved_gib"])
    flags = [(done.directory / folder / "flags.txt").read_text() for folder in ("settings", "settings_safe")]
    assert ["--recompute" in text for text in flags] == [False, True]
