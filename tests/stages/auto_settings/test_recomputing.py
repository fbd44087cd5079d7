"""The recompute rule: against a replay of the pipeline's schedule, and against each fault of MindSpeed's rule."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import job

from runner.stages.auto_settings.cost.coefficients import assumed
from runner.stages.auto_settings.cost.memory_model import GIB, Footprint, fused_memory
from runner.stages.auto_settings.cost.pricing import Prices
from runner.stages.auto_settings.layouts import FEWEST, Candidate, default_split
from runner.workload.model.architecture import Architecture

MODEL = Architecture(layers=32, hidden=4096, ffn=14336, heads=32, kv_heads=8, head_dim=128, vocab=32000)
JOB = job("job=auto_settings", "memory.margin=0", "memory.recompute_count=per_stage")


def candidate(split=(8, 8, 8, 8), **changes):
    return Candidate(4096, split, mbs=1, microbatches=16, recomputed=FEWEST)._replace(**changes)


def priced(one, cap_gib, model=MODEL, **memory):
    changed = JOB.changed("memory", cap_gib=cap_gib, **memory)
    return Prices(Footprint(changed, model, [one]), assumed(changed)).layouts()[0]


def memory_of(one):
    return fused_memory(Footprint(JOB, MODEL, [one]), assumed(JOB))


def passes(stage, pp, vpp, microbatches):
    """Megatron's order on one stage: True for a chunk's forward pass, False for a backward one."""
    total = microbatches * vpp
    warm_up = min(pp - stage - 1 if vpp == 1 else 2 * (pp - stage - 1) + (vpp - 1) * pp, total)
    return [True] * warm_up + [True, False] * (total - warm_up) + [False] * warm_up


def replayed_peak(order, layers, recomputed, saved, kept_input, working, logits, optimizer_step):
    """Layer by layer, with every allocation and release."""
    held, peak = 0, optimizer_step
    for forward in order:
        for layer in range(layers) if forward else reversed(range(layers)):
            own = kept_input if layer < recomputed else saved
            peak = max(peak, held + saved if forward else held - own + saved + working)
            held += own if forward else -own
        peak = max(peak, held + logits * forward)
    assert held == 0
    return peak


@given(*(st.integers(1, most) for most in (5, 3, 6, 7, 9)), *[st.integers(0, 30)] * 4, st.integers(0, 600))
def test_the_rule_agrees_with_a_replay_of_the_schedule(
    pp, vpp, chunk, rounds, kept_input, more, working, logits, step, limit
):
    vpp = vpp if pp > 1 else 1
    microbatches = rounds * (pp if vpp > 1 else 1)
    model = dataclasses.replace(MODEL, layers=chunk * vpp * pp)
    one = candidate((chunk * vpp,) * pp, vpp=vpp, microbatches=microbatches)
    ones, last = np.ones(pp), np.arange(pp) == pp - 1
    sizes = {"dense_saved": kept_input + more, "input_saved": kept_input, "working": working, "optimizer_step": step}
    sizes.update(dict.fromkeys(("weights", "gradients", "optimizer", "buffers", "transient_slack", "fixed_slack"), 0))
    memory = fused_memory(Footprint(JOB, model, [one]), {**assumed(JOB), "first_step_share": 0})
    memory = dataclasses.replace(memory, **{name: size * ones for name, size in sizes.items()}, logits=logits * last)
    fewest = memory.fewest_that_fit(limit)
    for stage in range(pp):
        order = passes(stage, pp, vpp, microbatches)
        peaks = [
            replayed_peak(order, chunk, count, kept_input + more, kept_input, working, logits * last[stage], step)
            for count in range(chunk + 1)
        ]
        assert [memory.allocated(count * ones)[stage] for count in range(chunk + 1)] == pytest.approx(peaks)
        assert fewest[stage] == next((count for count, peak in enumerate(peaks) if peak <= limit), chunk)


def test_negative_headroom_recomputes_all_layers_and_does_not_fit():
    layout = priced(candidate(), cap_gib=1)
    assert (layout.recompute_layers, layout.fits) == ([8, 8, 8, 8], False)


def test_virtual_stages_with_room_to_spare_recompute_none_and_else_count_by_chunk():
    assert priced(candidate(vpp=2), cap_gib=500).recompute_layers == [0, 0, 0, 0]
    tight = priced(candidate(vpp=2), cap_gib=50).recompute_layers
    assert 0 < tight[0] < 8 and all(count % 2 == 0 for count in tight)


def test_counts_are_whole_and_the_fewest():
    layout = priced(candidate(), cap_gib=48.3)
    assert all(type(count) is int for count in layout.recompute_layers) and layout.fits
    assert not priced(candidate(recomputed=layout.recompute_layers[0] - 1), cap_gib=48.3).fits


def test_a_layer_that_saves_nothing_divides_nothing():
    memory = memory_of(candidate())
    memory = dataclasses.replace(memory, dense_saved=memory.input_saved)
    with np.errstate(all="raise"):
        assert (list(memory.fewest_that_fit(500 * GIB)), list(memory.fewest_that_fit(GIB))) == ([0] * 4, [8] * 4)


def test_what_is_in_flight_counts_and_not_the_number_of_stages():
    assert list(memory_of(candidate(microbatches=2)).chunks_in_flight) == [2, 2, 2, 1]
    assert priced(candidate(microbatches=1), 48).recompute_layers[0] == 0 < priced(candidate(), 48).recompute_layers[0]


def test_a_layers_memory_grows_with_the_micro_batch():
    assert list(memory_of(candidate(mbs=2)).dense_saved) == list(2 * memory_of(candidate()).dense_saved)


def test_the_optimizers_peak_decides_too():
    assert priced(candidate(), 60).fits and not priced(candidate(), 60, optimizer_step_bytes=16).fits


def test_thirty_layers_on_four_stages_are_thirty():
    model = dataclasses.replace(MODEL, layers=30)
    assert [sum(default_split(model, 4, 1, rule)) for rule in ("ends", "cost")] == [30, 30]


def test_each_stage_gets_its_own_count_unless_the_framework_takes_one():
    own = priced(candidate(), 48).recompute_layers
    assert own[0] > own[-1] == 0
    assert priced(candidate(), 48, recompute_count="shared").recompute_layers == [own[0]] * 4
    assert priced(candidate(), 48, recompute=["none", "full"]).recompute_layers == [8] * 4


def test_what_awaits_collectives_needs_tensor_parallelism_and_ends_with_the_launch_queue():
    def slack(layers, tp):
        model = dataclasses.replace(MODEL, layers=layers)
        return fused_memory(Footprint(JOB, model, [candidate((layers,), tp=tp)]), assumed(JOB)).fixed_slack[0]

    assert slack(8, 1) == slack(64, 1) < slack(8, 4) < slack(64, 4) == slack(128, 4)


def test_the_margin_is_kept_free():
    assert priced(candidate(), 48).reserved_gib > 48 * 0.9 >= priced(candidate(), 48, margin=0.1).reserved_gib
