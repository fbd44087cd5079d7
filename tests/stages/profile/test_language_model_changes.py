"""The changes that leave out work of a language model, on tiny real models. The right result is the plain run's.

The changes patch torch, so the cases run in a child process: this file as a script. One process saves the imports.
"""

import functools
import json
import os
import subprocess
import sys
import traceback
import types
from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("language models")
NAMES = ("padding", "no_checkpointing", "sdpa", "labelled_logits")
SMALL = {"vocab_size": 48, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ENCODER = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GPT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
MODELS = {
    "LlamaForCausalLM": {"num_key_value_heads": 1},
    "MistralForCausalLM": {"num_key_value_heads": 1, "sliding_window": 4},
    "MixtralForCausalLM": {"num_key_value_heads": 1, "num_local_experts": 2, "output_router_logits": True},
    "Gemma2ForCausalLM": {"num_key_value_heads": 1, "head_dim": 8},
    "GPT2LMHeadModel": GPT,
    "GPTJForCausalLM": {**GPT, "rotary_dim": 4},
    "BartForCausalLM": {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "dropout": 0.0},
    "BertForMaskedLM": ENCODER,
    "BertForSequenceClassification": ENCODER,
    "MobileBertForMaskedLM": {**ENCODER, "embedding_size": 8, "intra_bottleneck_size": 8},
    "ModernBertForMaskedLM": {"sparse_prediction": True},
}
CASES = {}


def case(function, *args, **kwargs):
    name = "-".join(map(str, [function.__name__, *args, *kwargs]))
    CASES[name] = functools.partial(function, *args, **kwargs)
    return function


def build(kind="LlamaForCausalLM", **options):
    torch.manual_seed(0)
    kind_of_model = getattr(transformers, kind)
    options = {**SMALL, "pad_token_id": 0, "initializer_range": 0.2, "use_cache": False, **MODELS[kind], **options}
    return kind_of_model(kind_of_model.config_class(**options, attn_implementation="eager")).train()


def batch(seed=0, *, is_left=False):
    """Rows of 7 and 9 tokens in 12 columns. The first three tokens of each have no label."""
    mask = (torch.arange(12) < torch.tensor([[7], [9]])).long()
    mask = mask.flip(1) if is_left else mask
    tokens = torch.randint(1, 48, (2, 12), generator=torch.Generator().manual_seed(seed)) * mask
    labels = tokens.masked_fill((mask == 0) | (mask.cumsum(1) <= 3), -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def loss_of(model, **inputs):
    return model(**{**batch(), **inputs}).loss


def switch_on(*names):
    change.switched_off.clear()
    change.switched_off.update(set(NAMES) - set(names))
    change.reached.clear()


def compare(name, model, step=loss_of, *, is_used, tolerance=1e-4):
    """The step runs with the change first, since the plain one could leave hooks that turn the change away."""
    results = []
    for names in ([name], []):
        switch_on(*names)
        model.zero_grad()
        loss = step(model)
        loss.backward()
        assert not names or (name in change.reached) == is_used
        gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
        results.append((loss.detach(), torch.cat(gradients)))
    for changed, plain in zip(*results, strict=True):
        assert (changed - plain).norm() <= tolerance * plain.norm()


def checkpointed(model, is_reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    return model


def family(kind, name, is_used):
    labels = {"labels": torch.tensor([0, 1])} if "Classification" in kind else {}
    compare(name, build(kind), functools.partial(loss_of, **labels), is_used=is_used)


for kind, declined in {
    "LlamaForCausalLM": (),
    "GPT2LMHeadModel": (),
    "BertForMaskedLM": (),
    # The last padding is outside the window of every token.
    "MistralForCausalLM": ("sdpa",),
    # Its router's logits are collected with hooks.
    "MixtralForCausalLM": ("sdpa",),
    # It caps its attention's scores.
    "Gemma2ForCausalLM": ("sdpa",),
    "BertForSequenceClassification": ("labelled_logits",),
}.items():
    for name in ("padding", "sdpa", "labelled_logits"):
        case(family, kind, name, name not in declined)
for kind in ("BartForCausalLM", "MobileBertForMaskedLM", "ModernBertForMaskedLM"):
    case(family, kind, "labelled_logits", False)


def lora_with_checkpointing(name, is_reentrant):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    compare(name, peft.get_peft_model(checkpointed(build(), is_reentrant), config), is_used=True)


def left_padding(name, is_used):
    compare(name, build(), lambda model: loss_of(model, **batch(is_left=True)), is_used=is_used)


def train(name):
    switch_on(name)
    model = checkpointed(build(num_hidden_layers=1, initializer_range=0.02))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(200):
        outputs = model(**batch(step % 8))
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs.loss.item()


def two_hundred_steps_end_at_the_plain_loss(name):
    plain = plain_loss()
    assert train(name) == pytest.approx(plain, rel=1e-3)
    assert name in change.reached
    # An untrained model has 3.9.
    assert plain < 2


plain_loss = functools.cache(lambda: train(None))
for name in NAMES:
    case(two_hundred_steps_end_at_the_plain_loss, name)
    case(lora_with_checkpointing, name, False)
    case(lora_with_checkpointing, name, True)
case(left_padding, "padding", True)
case(left_padding, "sdpa", False)
case(left_padding, "labelled_logits", True)


@case
def each_change_leaves_out_its_work():
    model = checkpointed(build())

    def work(*names):
        switch_on(*names)
        with torch.profiler.profile(with_flops=True) as profile:
            loss_of(model).backward()
        events = profile.key_averages()
        return sum(event.flops for event in events), any("scaled_dot_product" in event.key for event in events)

    plain_flops, has_sdpa = work()
    assert not has_sdpa
    assert work("sdpa")[1]
    assert all(work(name)[0] < plain_flops for name in ("padding", "no_checkpointing", "labelled_logits"))


@case
def a_scripted_module_still_runs():
    switch_on(*NAMES)
    torch.jit.script(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
    assert not change.reached


def a_checkpoint_around_the_whole_model(name):
    def step(model):
        return torch.utils.checkpoint.checkpoint(loss_of, model, use_reentrant=False)

    compare(name, build(), step, is_used=name == "sdpa")


for name in ("padding", "sdpa", "labelled_logits"):
    case(a_checkpoint_around_the_whole_model, name)


@case
def padding_gives_the_script_logits_of_the_usual_shape():
    def step(model):
        inputs = batch()
        return model(**inputs).logits[inputs["attention_mask"].bool()].square().mean()

    compare("padding", build(), step, is_used=True)


@case
def padding_stays_if_it_has_labels():
    compare("padding", build(), lambda model: loss_of(model, labels=batch()["input_ids"]), is_used=False)


@case
def padding_stays_if_the_rows_share_their_positions():
    compare("padding", build(), lambda model: loss_of(model, position_ids=torch.arange(12)[None]), is_used=False)


@case
def a_reentrant_checkpoint_that_freezes_its_layer_stays():
    def step(model):
        return model[1](torch.utils.checkpoint.checkpoint(model[0], torch.ones(2), use_reentrant=True)).sum()

    compare("no_checkpointing", torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), step, is_used=False)


def attention_weights_are_asked_for_late(kind):
    def step(model):
        return sum(weights.square().sum() for weights in model(**batch(), output_attentions=True).attentions)

    model = build(kind)
    compare("sdpa", model, is_used=True)
    compare("sdpa", model, step, is_used=False)


case(attention_weights_are_asked_for_late, "LlamaForCausalLM")
case(attention_weights_are_asked_for_late, "GPTJForCausalLM")


@case
def a_hook_above_the_attention_reads_its_weights():
    def step(model):
        seen = []
        with model.bert.encoder.layer[0].attention.register_forward_hook(lambda *call: seen.append(call[2][1])):
            return loss_of(model) + seen[0].square().sum()

    compare("sdpa", build("BertForMaskedLM", num_hidden_layers=1), step, is_used=False)


@case
def the_script_calls_the_attention_itself():
    def step(model):
        return model.bert.encoder.layer[0].attention(torch.arange(48.0).view(1, 3, 16).sin())[1].square().sum()

    compare("sdpa", build("BertForMaskedLM"), step, is_used=False)


def hooks_come_between_a_checkpointed_call_and_its_backward_pass(is_reentrant):
    def step(model):
        return loss_of(model) + loss_of(model, output_hidden_states=True)

    compare("sdpa", checkpointed(build(), is_reentrant), step, is_used=True)


def a_gradient_penalty(kind, **options):
    def step(model):
        with torch.autocast("cpu", torch.bfloat16, enabled="in_bfloat16" in options):
            loss = loss_of(model)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return sum(gradient.square().sum() for gradient in gradients)

    model = checkpointed(build(kind)) if "checkpointed" in options else build(kind)
    compare("sdpa", model, step, is_used=True, tolerance=0.2 if "in_bfloat16" in options else 1e-4)


case(hooks_come_between_a_checkpointed_call_and_its_backward_pass, False)
case(hooks_come_between_a_checkpointed_call_and_its_backward_pass, True)
case(a_gradient_penalty, "BertForMaskedLM")
case(a_gradient_penalty, "LlamaForCausalLM", checkpointed=True)
case(a_gradient_penalty, "LlamaForCausalLM", in_bfloat16=True)


@case
def a_mask_of_another_type_keeps_eager_attention():
    mask = torch.full((2, 1, 12, 12), -1e4, dtype=torch.float16).triu(1)
    compare("sdpa", build(), lambda model: loss_of(model, attention_mask=mask), is_used=False)


@case
def attention_dropout_that_the_trial_has_not_seen_keeps_its_masks():
    def step(model):
        torch.manual_seed(0)
        return loss_of(model)

    compare("sdpa", build(attention_dropout=0.5), step, is_used=False)
    assert "attention_dropout" in change.reached


@case
def logits_that_a_branch_may_read_are_all_computed():
    def step(model, is_late=False):
        outputs = model(**batch())
        return outputs.logits.mean() if is_late else outputs.loss

    compare("labelled_logits", build(), step, is_used=False)


@case
def logits_that_a_notebook_may_read_are_all_computed():
    def step(model):
        variables = {"model": model, "batch": batch}
        exec("outputs = model(**batch())", variables)
        return eval("outputs.logits.mean()", variables)

    compare("labelled_logits", build(), step, is_used=False)


def a_late_hook_reads_the_logits(owner):
    def step(model):
        seen = []
        hooked = model if owner == "wrapper" else model.module.cls
        with hooked.register_forward_hook(lambda *call: seen.append(call[2])):
            return loss_of(model) + getattr(seen[0], "logits", seen[0]).square().mean()

    # Without devices, it only passes the call on.
    model = torch.nn.DataParallel(build("BertForMaskedLM"))
    compare("labelled_logits", model, is_used=True)
    compare("labelled_logits", model, step, is_used=False)


case(a_late_hook_reads_the_logits, "head")
case(a_late_hook_reads_the_logits, "wrapper")


@case
def a_late_wrapper_of_forward_reads_the_logits():
    model = build()
    original = type(model).forward

    @functools.wraps(original)
    def forward(self, **inputs):
        outputs = original(self, **inputs)
        outputs.loss = outputs.loss + outputs.logits.square().mean()
        return outputs

    compare("labelled_logits", model, is_used=True)
    model.forward = types.MethodType(forward, model)
    compare("labelled_logits", model, is_used=False)


@case
def a_loss_of_the_scripts_own_reads_the_logits():
    from transformers.loss.loss_utils import LOSS_MAPPING

    with pytest.MonkeyPatch.context() as patches:
        patches.setitem(LOSS_MAPPING, "ForCausalLM", lambda logits, **_: logits.square().mean())
        compare("labelled_logits", build(), is_used=False)


def the_trainer(name, is_used, **options):
    class WithLogits(transformers.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
            return loss + outputs.logits.square().mean()

    kind = WithLogits if options.pop("with_logits", False) else transformers.Trainer
    rows = [{key: values[row] for key, values in batch(seed).items()} for seed in range(4) for row in range(2)]
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3, **options}
    arguments.update(use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True, learning_rate=0.1, optim="sgd")
    losses = []
    for names in ([], [name]):
        switch_on(*names)
        trainer = kind(checkpointed(build()), transformers.TrainingArguments(**arguments), train_dataset=rows)
        losses.append(trainer.train().training_loss)
    assert (name in change.reached) == is_used
    assert losses[1] == pytest.approx(losses[0], rel=1e-2 if "bf16" in options else 1e-5)


for name in NAMES:
    case(the_trainer, name, True)
case(the_trainer, "labelled_logits", False, with_logits=True)
case(the_trainer, "labelled_logits", False, label_smoothing_factor=0.1)
# These come last, since accelerate keeps its precision for the process.
case(the_trainer, "labelled_logits", True, bf16=True)
case(the_trainer, "sdpa", True, bf16=True)


@case
def a_trial_lets_the_script_compile_and_trace_dropout():
    """It is the very last, since the observer stays."""
    from runner.inject.profiling.observer import Observer

    Observer(torch, {"step": 0, "updates": 0}, [[]])
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4)
    torch.optim.SGD(layer.parameters())
    torch.jit.script(layer)(torch.ones(3, 1, 4))
    torch.fx.symbolic_trace(torch.nn.Dropout())


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language_models")
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, __file__], cwd=folder, env=variables, check=True, timeout=600)
    return json.loads((folder / "failures.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_change_is_used_or_declined_as_expected_and_trains_as_the_plain_run(failures, name):
    assert name not in failures, failures[name]


if __name__ == "__main__":
    import torch

    from runner.inject.training_changes import change, registry

    registry.install({**dict.fromkeys(NAMES, True), "sdpa": "without_dropout"})

    import peft
    import transformers

    found = {}
    for name, run in CASES.items():
        try:
            run()
        except Exception:  # noqa: BLE001
            found[name] = traceback.format_exc(limit=-4)
    Path("failures.json").write_text(json.dumps(found))
