"""Key-value caches as flat tensors, and the axes and completed shapes of a decoder's calls."""

import pytest
import torch
import transformers as hf

from runner.building.recording.recorded_target import infer_axes
from runner.packages import kv_cache, outputs
from runner.packages.cache_storage import capacity_for
from runner.packages.call import Parameters
from runner.packages.inputs import Inputs, TensorSpec

PARAMETERS = Parameters(lambda ids, cache=None, attention_mask=None: None)
IDS = torch.ones(1, 1, dtype=torch.int64)
KEYS = "cache[self].0.keys"


def filled(*lengths, **options):
    cache = hf.DynamicCache(**options)
    for layer, length in enumerate(lengths):
        cache.update(torch.rand(1, 2, length, 4), torch.rand(1, 2, length, 4), layer)
    return cache


def sliding(length):
    config = hf.Gemma3TextConfig(
        num_hidden_layers=2, sliding_window=4, layer_types=["sliding_attention", "full_attention"]
    )
    return filled(length, length, config=config)


def changed(cache, change):
    change(cache)
    return cache


def test_a_call_has_the_same_digest_with_a_filled_cache_an_empty_one_or_none():
    calls = [PARAMETERS.flatten([IDS, cache], {}) for cache in (filled(3, 3), filled(), None)]
    assert len({call.digest for call in calls}) == 1 and len({call.cache_variant for call in calls}) == 3
    assert [len(call.tensors) for call in calls] == [5, 1, 1]
    marked = changed(filled(3, 3), lambda cache: setattr(cache, "offset", 2))
    assert PARAMETERS.flatten([IDS, marked], {}).digest != calls[0].digest


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: filled(3, 4), "filled only in part"),
        (lambda: filled(3, config=hf.LlamaConfig(num_hidden_layers=2)), "filled only in part"),
        (lambda: hf.StaticCache(hf.LlamaConfig(), 8), "of the kind StaticCache"),
        (lambda: type("Mine", (hf.DynamicCache,), {})(), "of the kind Mine"),
        (lambda: changed(sliding(3), lambda cache: cache.activate_past_recording()), "records its past"),
        (lambda: hf.DynamicCache(config=hf.Lfm2Config(full_attn_idxs=[1])), "recurrent layers that are still empty"),
        (lambda: changed(filled(3), lambda cache: setattr(cache, "offloading", True)), "offloaded"),
        (lambda: changed(filled(3), lambda cache: setattr(cache, "update", print)), "builtin_function"),
        (lambda: changed(filled(3), lambda cache: setattr(cache.layers[0], "update", print)), "program's own"),
        (lambda: changed(hf.EncoderDecoderCache(filled(3), filled(5)), lambda cache: cache.is_updated.clear()), "part"),
        (lambda: [filled(3)], "of the kind DynamicCache"),
    ],
)
def test_other_caches_are_named(make, cause):
    assert cause in PARAMETERS.flatten([IDS, make()], {}).opaque


def test_a_template_fills_the_programs_own_cache_or_a_new_one():
    after = hf.EncoderDecoderCache(filled(3, 3), filled(5, 5))
    template = outputs.Template(outputs.Result({"logits": torch.zeros(2), "cache": after}, after), [], ())
    tensors = [torch.rand(2), *(torch.rand(1, 2, 7, 4) for _ in range(8))]
    own = hf.EncoderDecoderCache(filled(), filled())
    for given in (own, None, None):
        output = template.fill(tensors, given)
        assert (output["cache"] is own) == (given is own) and output["cache"].is_updated == {0: True, 1: True}
        assert all(got is wanted for got, wanted in zip(outputs.flatten(output), tensors, strict=True))
    assert (
        after.get_seq_length() == 3 and kv_cache.copy_with(own, {}).self_attention_cache is not own.self_attention_cache
    )


def test_a_decoders_mask_is_as_long_as_its_context_even_after_a_single_step():
    names, types = ["attention_mask", KEYS, "input_ids"], ["int64", "float32", "int64"]
    axes = infer_axes(types, [((1, 6), (1, 1, 5, 4), (1, 1))], guess=True, names=names)
    assert axes.template == [["batch", "past+sequence"], ["batch", 1, "past", 4], ["batch", "sequence"]]
    inputs = Inputs(list(map(TensorSpec, axes.template, types, names)))
    assert inputs.complete_shapes([None, None, (2, 9)]) == [(2, 9), (2, 1, 0, 4), (2, 9)]
    assert inputs.complete_shapes([None, (2, 1, 7, 4), (2, 3)])[0] == (2, 10)
    assert inputs.complete_shapes([(2, 9), None, None]) is None
    tensors = inputs.complete([torch.ones(2, 8, dtype=torch.int64), None, IDS.repeat(2, 9)], IDS.device)
    assert inputs.sizes_of(tensors, IDS.device) == "a mask or a window that is not as long as the context"


def test_an_encoders_length_is_an_axis_even_if_it_never_varied():
    names = ["cache[cross].0.keys", KEYS, "decoder_input_ids", "encoder_outputs.last_hidden_state"]
    shapes = [((3, 2, 9, 4), (3, 2, past, 4), (3, 1), (3, 9, 8)) for past in (1, 2)]
    axes = infer_axes(["float32", "float32", "int64", "float32"], shapes, guess=True, names=names)
    assert axes.template[0::3] == [["batch", 2, "source", 4], ["batch", "source", 8]]
    assert axes.template[1:3] == [["batch", 2, "past", 4], ["batch", "sequence"]]


def test_a_windows_length_follows_from_the_past_even_if_no_call_has_filled_it():
    def flat(length):
        return dict(sorted(PARAMETERS.flatten([IDS, sliding(length)], {}).tensors.items()))

    names, types = list(flat(2)), [str(tensor.dtype).removeprefix("torch.") for tensor in flat(2).values()]
    axes = infer_axes(types, [tuple(tensor.shape for tensor in flat(2).values())], guess=True, names=names)
    assert [shape[2] for shape in axes.template[:4]] == ["min(past,3)"] * 2 + ["past"] * 2
    inputs = Inputs(list(map(TensorSpec, axes.template, types, names)))
    tensors = [tensor.contiguous() for tensor in flat(9).values()]
    assert inputs.sizes_of(tensors, IDS.device) == {"batch": 1, "past": 9, "sequence": 1}
    assert "not as long as" in inputs.sizes_of([*tensors[2:4], *tensors[2:]], IDS.device)


def test_a_cache_knows_whether_the_program_keeps_one_of_its_tensors():
    cache = filled(3, 3)
    assert not kv_cache.contents(cache).is_shared
    kept = cache.layers[1].values
    assert kv_cache.contents(cache).is_shared and kept is not None


def test_a_storage_always_has_room_and_wastes_little():
    capacities = {tokens: capacity_for(tokens) for tokens in range(1, 20_000)}
    assert all(tokens + 16 <= room <= max(tokens + 80, 1.32 * tokens) for tokens, room in capacities.items())
    assert len(set(capacities.values())) < 32
