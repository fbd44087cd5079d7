"""Programs that generate with a key-value cache give the same tokens under `exec`, from packages."""

import json
import sys
import textwrap

import pytest
from support import PROGRAMS

from runner.runtime.package import FIRST_CALL

pytestmark = pytest.mark.slow
SCRIPT = PROGRAMS / "generating.py"
DECODERS = pytest.mark.xdist_group("decoders")
CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen": "Qwen3ForCausalLM",
    "sliding": "MistralForCausalLM",
    "gemma": "Gemma3ForCausalLM",
    "shared": "Gemma4ForCausalLM",
    "sinks": "GptOssForCausalLM",
    "experts": "Qwen3MoeForCausalLM",
    "convolution": "Lfm2ForCausalLM",
    "linear": "Qwen3_5ForCausalLM",
    "state_space": "FalconH1ForCausalLM",
    "longrope": "Phi3ForCausalLM",
    "vision": "Qwen2_5_VLForConditionalGeneration",
    "lora": "LlamaForCausalLM",
    "t5": "T5ForConditionalGeneration",
    "bart": "BartForConditionalGeneration",
    "whisper": "WhisperForConditionalGeneration",
}


def warm(shell, engine, *models, script=SCRIPT, settings=()):
    forced = [f"warm.engines=[{engine}]", "warm.min_speedup=0", "warm.cache_dir=cache", *settings]
    return shell.run("job=warm_program", f"warm.script={script}", *forced, "--", "short", *models)


def both_ways(shell, *command, allow=()):
    """What the program prints without packages and with them, and the report on the second run."""
    plain = shell.run("exec", "--cache-dir", "none", "--", sys.executable, *command)
    options = ["--cache-dir", "cache", "--report", "report.json", *(f"--allow={name}" for name in allow)]
    served = shell.run("exec", *options, "--", sys.executable, *command)
    return plain, served, json.loads((shell.folder / "report.json").read_text())["modules"]


def assert_same_tokens_from_packages(shell, *models):
    plain, served, modules = both_ways(shell, SCRIPT, "all", *models)
    assert served.out == plain.out and served.err == ""
    for model in set(models) & CLASSES.keys():
        calls = modules[CLASSES[model]]
        assert calls["reasons"].keys() == {FIRST_CALL} and calls["package_calls"] > 100, model


def manifests(shell, model):
    found = [json.loads(path.read_text()) for path in (shell.folder / "cache/packages").glob("*/manifest.json")]
    return [manifest for manifest in found if manifest["class_name"] == CLASSES[model]]


@pytest.fixture(scope="module")
def decoders(module_shell):
    return warm(module_shell, "onnxruntime", "gpt2", "llama", "qwen", "sliding", "convolution")


def program_with_models(shell, code):
    start = f"import sys\nsys.path.insert(0, {str(PROGRAMS)!r})\nfrom generating import *\n"
    return shell.write("changed.py", start + textwrap.dedent(code))


@DECODERS
def test_each_way_to_generate_gives_the_same_tokens_on_unseen_lengths(module_shell, decoders):
    assert_same_tokens_from_packages(module_shell, "gpt2", "llama", "qwen", "sliding")


@DECODERS
def test_prompts_and_steps_share_one_package(module_shell, decoders):
    (llama,) = manifests(module_shell, "llama")
    assert llama["domain"]["ranges"]["past"][0] == 0 and len(llama["variants"]) == 4
    # The hand-written loop has other arguments than `generate`, and its package has no second copy of the weights.
    assert sorted(manifest["shares_weights"] for manifest in manifests(module_shell, "gpt2")) == [False, True]
    assert "recurrent layers that are still empty. Only its decode steps" in " ".join(decoders.out.split())


def assert_random_operations_match_eager(shell, *models):
    command = ["--report", "report.json", "--", sys.executable, PROGRAMS / "cache_operations.py", "450", *models]
    assert shell.run("exec", "--cache-dir", "cache", *command).out.count("is the same") == len(models)
    modules = json.loads((shell.folder / "report.json").read_text())["modules"]
    for model in models:
        calls = modules[CLASSES[model]]
        assert calls["package_calls"] > 280 and (calls["speculated_calls"] > 50) == (model != "convolution"), model


@DECODERS
def test_random_steps_crops_copies_and_reorders_give_eagers_cache(module_shell, decoders):
    assert_random_operations_match_eager(module_shell, "llama", "sliding", "convolution")


@DECODERS
def test_a_decode_step_leaves_the_cache_where_it_is(module_shell, decoders):
    code = """
        for name in ("llama", "sliding"):
            model, addresses = build(name), []
            def note(_, args, kwargs, output):
                addresses.append(output.past_key_values.layers[1].keys.untyped_storage().data_ptr())
            generate(model, prompts(model, 3), 3)
            model.register_forward_hook(note, with_kwargs=True)
            generate(model, prompts(model, 100), 400)
            print(sum(before != after for before, after in zip(addresses, addresses[1:])), file=sys.stderr)
    """
    plain, served, _ = both_ways(module_shell, program_with_models(module_shell, code))
    assert plain.err.split()[-2:] == ["399", "399"] and all(int(moves) < 10 for moves in served.err.split()[-2:])


@DECODERS
def test_guesses_are_counted_and_give_the_same_bits_in_each_run(module_shell, decoders):
    code = """
        model = build("llama")
        repeated = iter(4 * [5, 6, 7, 8, 9, 10, 11, 12, 13, 14])
        def favour(ids, scores):
            return scores.index_fill(1, torch.tensor([next(repeated)]), scores.max() + 6)
        torch.manual_seed(1)
        options = {"do_sample": True, "logits_processor": [favour], "output_logits": True}
        output = generate(model, prompts(model, 9), 40, return_dict_in_generate=True, **options)
        print(output.sequences.tolist(), torch.rand(1))
        print(torch.cat(output.logits).sum(1).tolist(), file=sys.stderr)
    """
    script = program_with_models(module_shell, code)
    plain, served, modules = both_ways(module_shell, script)
    assert served.out == plain.out and 10 < modules["LlamaForCausalLM"]["speculated_calls"] < 30
    assert json.loads((module_shell.folder / "report.json").read_text())["speculated_calls"] > 10
    assert module_shell.run("exec", "--cache-dir", "cache", "--", sys.executable, script).err == served.err
    assert "onnxruntime + speculative decoding" in decoders.result["networks"]["LlamaForCausalLM"]["engines"]


@pytest.mark.parametrize(
    "models", [("gemma", "shared", "sinks", "experts"), ("linear", "state_space", "longrope", "vision", "lora")]
)
def test_each_kind_of_layer_is_served_after_a_recording_of_one_short_prompt(shell, models):
    warm(shell, "onnxruntime", *models)
    plain, served, modules = both_ways(shell, SCRIPT, "all", *models)
    assert served.out == plain.out
    for model in {"gemma", "experts"} & set(models):
        assert_no_head_is_repeated(shell, model)
    for model in models:
        calls = modules[CLASSES[model]]
        # Of 110. The others are first calls, and prefills with images or recurrent layers.
        assert calls["package_calls"] >= 98, (model, calls)
        assert (calls["speculated_calls"] > 0) == (model in ("gemma", "shared", "sinks", "experts", "lora")), model


def test_dynamic_rope_runs_eagerly_beyond_its_switch_and_is_served_again_below_it(shell):
    warm(shell, "onnxruntime", "dynamic_rope", settings=["warm.speculate=false"])
    plain, served, modules = both_ways(shell, SCRIPT, "all", "dynamic_rope")
    calls = modules["LlamaForCausalLM"]
    assert served.out == plain.out and calls["package_calls"] == 45 and calls["eager_calls"] == 65


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("hidden + hidden.mean(1, keepdim=True)", None),
        ("hidden + hidden.flip(1)", "a pass over several tokens does not give eager's steps"),
    ],
)
def test_a_model_whose_tokens_see_later_ones_does_not_speculate(shell, change, cause):
    code = f"""
        model = build("one_layer")
        model.model.norm.register_forward_hook(lambda _, args, hidden: {change})
        print(generate(model, prompts(model, 5), 40).tolist())
    """
    script = program_with_models(shell, code)
    engines = warm(shell, "onnxruntime", script=script).result["networks"]["LlamaForCausalLM"]["engines"]
    outcome = engines.get("onnxruntime + speculative decoding")
    assert cause in outcome if cause else outcome is None
    assert [manifest["pass_costs"] for manifest in manifests(shell, "llama")] == [[]]


def assert_no_head_is_repeated(shell, model):
    import onnx

    (code,) = (shell.folder / "cache/packages").glob(f"{CLASSES[model]}*/model.onnx")
    graph = onnx.shape_inference.infer_shapes(onnx.load(code, load_external_data=False)).graph
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    assert max(ranks[node.output[0]] for node in graph.node if node.op_type == "Expand") == 4


@DECODERS
def test_no_key_or_value_is_repeated_for_the_heads_that_share_it(module_shell, decoders):
    assert_no_head_is_repeated(module_shell, "llama")


@DECODERS
def test_a_call_that_falls_back_finds_its_cache_as_it_was(module_shell, decoders):
    code = """
        model = build("gpt2")
        with torch.no_grad():
            ids = prompts(model, POSITIONS - 3)["input_ids"]
            cache = model(ids).past_key_values
            for token in (5, 6, 500, 7, 8):
                try:
                    print(model(torch.tensor([[token]]), past_key_values=cache).logits.argmax().item())
                except IndexError as error:
                    print(error)
                print(cache.get_seq_length(), cache.get_seq_length(1))
            for part in ("keys", "values"):
                cache = model(ids[:, :9]).past_key_values
                getattr(cache.layers[1], part)[0, 0, 3, 0] = torch.nan
                print(model(ids[:, :1], past_key_values=cache).logits.isnan().all())
            cache = model(ids[:, :9]).past_key_values
            update = hf.cache_utils.DynamicLayer.update
            hf.cache_utils.DynamicLayer.update = lambda layer, keys, values, *_, **__: update(layer, keys, values * 9)
            print(f"{model(ids[:, :1], past_key_values=cache).logits.sum():.2f}")
    """
    plain, served, modules = both_ways(module_shell, program_with_models(module_shell, code))
    assert served.out == plain.out and plain.out.count("index out of range") == 2 and plain.out.count("True") == 2
    calls = modules["GPT2LMHeadModel"]
    assert calls["package_calls"] == 5 and "DynamicLayer.update is different" in str(calls["reasons"])


@pytest.mark.xdist_group("encoder-decoders")
def test_encoder_decoder_models(shell):
    warm(shell, "onnxruntime", "t5", "bart", "whisper")
    assert_same_tokens_from_packages(shell, "t5", "bart", "whisper")
    for model in ("t5", "bart", "whisper"):
        assert sorted(manifest["shares_weights"] for manifest in manifests(shell, model)) == [False, True]
        # A step hands the encoder's output, keys and values on without copying them, and appends to its own four.
        assert max(len(manifest["passed_through"]) for manifest in manifests(shell, model)) == 5 + 4


@pytest.mark.parametrize(("engine", "models"), [("openvino", ["gemma", "bart"]), ("inductor", ["gemma"])])
def test_the_other_engines(shell, engine, models):
    shell.env["WHOLE_EXIT"] = "1"
    warm(shell, engine, *models)
    assert_same_tokens_from_packages(shell, *models)
    if engine == "openvino":
        assert_random_operations_match_eager(shell, "gemma")


def test_a_hand_written_loop_with_gradients_on_is_served_with_consent(shell):
    code = """
        model = build("one_layer")
        for length in (3, 5):
            output = model(prompts(model, length)["input_ids"])
            for token in (5, 6, 7):
                output = model(torch.tensor([[token]]), past_key_values=output.past_key_values)
        print(output.logits.argmax().item(), output.logits.requires_grad)
        if sys.argv[1] == "backward":
            try:
                output.past_key_values.layers[0].keys.sum().backward()
            except RuntimeError as error:
                print(error)
    """
    script = program_with_models(shell, code)
    warm(shell, "onnxruntime", script=script)
    plain, served, modules = both_ways(shell, script, "backward", allow=["no_grad"])
    assert served.out.startswith(plain.out) and "a backward pass goes through" in served.out
    assert modules["LlamaForCausalLM"]["package_calls"] == 6


def test_a_module_that_makes_its_own_mask_gets_no_mask_of_ones(shell):
    code = """
        class Wrapper(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.model = build("gpt2")
            def forward(self, input_ids, cache, **given):
                own = torch.nn.functional.pad((input_ids != 0).long(), (cache.get_seq_length(), 0), value=1)
                return self.model(input_ids, past_key_values=cache, attention_mask=given.get("attention_mask", own))[0]
        wrapper = Wrapper().eval().requires_grad_(False)
        for first in (5, 6, 0):
            cache = hf.DynamicCache()
            for ids in ([first, 7, 8], [9]):
                mask = {"attention_mask": torch.ones(1, cache.get_seq_length() + len(ids), dtype=torch.int64)}
                scores = wrapper(torch.tensor([ids]), cache, **(mask if sys.argv[1] == "short" else {}))
                print(f"{scores.sum():.1f}", cache.get_seq_length())
    """
    script = program_with_models(shell, code)
    warm(shell, "onnxruntime", script=script)
    for use, served_calls in (("short", 4), ("without a mask", 0)):
        plain, served, modules = both_ways(shell, script, use)
        assert served.out == plain.out and modules["Wrapper"]["package_calls"] == served_calls


SCORES = """
    model = build(sys.argv[3] if sys.argv[3:] else "one_layer").to(getattr(torch, sys.argv[2]))
    with torch.no_grad():
        for length in (30, 40, 50):
            output = model(prompts(model, length)["input_ids"])
            output = model(torch.tensor([[5]]), past_key_values=output.past_key_values)
    print(output.logits.dtype, output.past_key_values.layers[0].keys.dtype)
    print(output.logits.flatten().tolist())
"""


def relative_error(plain, served):
    import torch

    (types, expected), (served_types, actual) = plain.out.splitlines(), served.out.splitlines()
    assert types == served_types
    expected, actual = torch.tensor(json.loads(expected)), torch.tensor(json.loads(actual))
    return float((expected - actual).norm() / expected.norm())


@pytest.mark.parametrize(("engine", "dtype"), [("onnxruntime", "bfloat16"), ("openvino", "float32")])
def test_a_lower_precision_is_used_only_with_consent(shell, engine, dtype):
    script = program_with_models(shell, SCORES)
    done = warm(shell, engine, dtype, script=script, settings=["warm.precision=int8"])
    network = done.result["networks"]["LlamaForCausalLM"]
    agreement = network["agreement"][f"{engine} int8"]
    assert (network["engine"], network["precision"]) == (engine, "int8") and agreement["answers"] == 123
    assert 0.99 < agreement["cosine"] < 1 and "of 123 top-1 answers are the same as eager's" in done.out
    assert done.result["allow"] == ["int8"] and "--allow int8 -- python" in done.out
    plain, served, modules = both_ways(shell, script, "short", dtype, allow=["int8"])
    assert 1e-3 < relative_error(plain, served) < 0.2 and modules["LlamaForCausalLM"]["package_calls"] == 4
    if engine == "onnxruntime":
        served = shell.run("exec", "--cache-dir", "cache", "--allow=bf16", "--", sys.executable, script, "short", dtype)
        assert served.out == plain.out and served.err.count("exec --allow int8 would") == 1
    else:
        assert network["agreement"].keys() == {"openvino fp16", "openvino bf16", "openvino int8"}


def test_a_bfloat16_model_keeps_its_types(shell):
    script = program_with_models(shell, SCORES)
    done = warm(shell, "openvino", "bfloat16", "experts", script=script)
    assert "where rounding can change a generated text; on 6 recorded calls: " in " ".join(done.out.split())
    # Without bfloat16 units, the weights are widened as they are read.
    for instructions in ("ALL", "AVX2"):
        shell.env["ONEDNN_MAX_CPU_ISA"] = instructions
        plain, served, modules = both_ways(shell, script, "short", "bfloat16", "experts")
        assert relative_error(plain, served) < 0.1 and modules["Qwen3MoeForCausalLM"]["package_calls"] == 4


def test_a_precisions_agreement_belongs_to_its_weights(shell):
    program = """
        import sys, torch
        torch.manual_seed(0)
        layer = torch.nn.Linear(64, 16, bias=False).requires_grad_(False)
        for call in range(6):
            # The one large weight of a row sets its scale, and the weights that count are rounded to zero.
            if sys.argv[-1] == f"outlier_from_{call}":
                layer.weight[:, 0] = 1000
            print(layer(torch.randn(3, 64) * (torch.arange(64) > 0)).sum().item())
    """
    script = shell.write("outlier.py", program)
    first = warm(shell, "onnxruntime", script=script, settings=["warm.precision=int8"])
    assert first.result["networks"]["Linear"]["precision"] == "int8"
    for call, served_calls in ((0, 0), (3, 2)):
        plain, served, modules = both_ways(shell, script, f"outlier_from_{call}", allow=["int8"])
        assert served.out.split()[call:] == plain.out.split()[call:] and "other weights than those" in served.err
        assert modules["Linear"]["package_calls"] == served_calls

    done = warm(shell, "onnxruntime", "outlier_from_0", script=script, settings=["warm.precision=int8"])
    network = done.result["networks"]["Linear"]
    assert (network["engine"], network["precision"], done.result["allow"]) == ("onnxruntime", "keep", [])
    assert "differ from eager's" in network["engines"]["onnxruntime int8"]
    assert (shell.folder / "cache/packages" / first.result["packages"][0] / "model.onnx").exists()
