"""Work that a language model can leave out: padding, attention weights, and logits that have no label."""

import dis
import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

from ..intercept import after_import, patch
from .change import Change, Proposal, Seen, is_on
from .models import around_training_calls

_NO_LABEL = -100
# With more labels than this share of the positions, choosing them costs what it saves.
_MAX_LABELLED_SHARE = 0.9
_OUR_FOLDER = str(Path(__file__).parent)
_Arguments = dict[str, Any]


def _propose_less_padding(seen: Seen) -> Proposal | str:
    if "padding" not in seen.reached:
        return "no attention_mask has a column of nothing but padding"
    return Proposal(0.25 * seen.shares["compute"], True, 'tokenizer(..., padding="longest")  # for each batch')


def _install_less_padding(torch: Any, _: Any) -> None:
    def has_mask(module: Any, args: tuple[Any, ...], kwargs: _Arguments) -> bool:
        mask = _mask_of(module, args, kwargs)
        return type(mask) is torch.Tensor and mask.dim() == 2

    def without_padding(call: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: _Arguments) -> Any:
        mask = _mask_of(module, args, kwargs)
        rows, length = mask.shape
        start, end = _needed_columns(torch, mask, kwargs.get("labels"))
        # A decoder's labels and logits may have the encoder's length by chance.
        has_decoder = getattr(getattr(module, "config", None), "is_encoder_decoder", False)
        if end - start == length or has_decoder or kwargs.get("output_attentions") or not is_on("padding"):
            return call(module, *args, **kwargs)

        def trimmed(tensor: Any) -> Any:
            return tensor[:, start:end].contiguous() if tensor.shape[:2] == mask.shape else tensor

        def padded(tensor: Any) -> Any:
            if tensor.dim() != 3 or tensor.shape[:2] != (rows, end - start):
                return tensor
            return torch.nn.functional.pad(tensor, (0, 0, start, length - end))

        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, trimmed, (args, kwargs))
        output = call(module, *args, **kwargs)
        if _caller_reads_only_the_loss(torch):
            return output
        return torch.utils._pytree.tree_map_only(torch.Tensor, padded, output)

    around_training_calls(torch, without_padding, has_mask)


def _mask_of(module: Any, args: tuple[Any, ...], kwargs: _Arguments) -> Any:
    names = getattr(getattr(inspect.unwrap(type(module).forward), "__code__", None), "co_varnames", ())
    return {**dict(zip(names[1:], args, strict=False)), **kwargs}.get("attention_mask")


def _needed_columns(torch: Any, mask: Any, labels: Any) -> tuple[int, int]:
    is_needed = mask != 0
    if isinstance(labels, torch.Tensor) and labels.shape == mask.shape:
        has_label = (labels != _NO_LABEL).to(mask.device)
        is_needed |= has_label
        # A causal model predicts each label from the column before it.
        is_needed[:, :-1] |= has_label[:, 1:]
    columns = is_needed.any(0).nonzero().flatten().tolist()
    return (columns[0], columns[-1] + 1) if columns else (0, mask.shape[1])


def _propose_sdpa(seen: Seen) -> Proposal | str:
    if "sdpa" not in seen.reached:
        return "no model of transformers uses eager attention that SDPA can replace"
    return Proposal(0.1 * seen.shares["compute"], True, 'from_pretrained(..., attn_implementation="sdpa")')


def _install_sdpa(torch: Any, _: Any) -> None:
    """For each call of a layer, so that one which checkpointing repeats gets the same kernel again."""

    def attend(eager: Any, sdpa: Any, module: Any, *tensors: Any, **options: Any) -> Any:
        mask = tensors[3] if len(tensors) > 3 else options.get("attention_mask")
        # transformers collects attention weights with hooks, and so do scripts.
        needs_eager = _has_hooks(torch, module) or options.get("output_attentions") or not module.training
        needs_eager = needs_eager or any(options.get(name) is not None for name in ("softcap", "head_mask"))
        if mask is None:
            needs_eager = needs_eager or options.get("is_causal") or getattr(module, "is_causal", True)
        else:
            # The two differ for a query that may attend to nothing, as with padding on the left.
            needs_eager = needs_eager or not mask.is_floating_point() or bool(mask.amax(-1).any())
        attention = eager if needs_eager or not is_on("sdpa") else sdpa
        return attention(module, *tensors, **options)

    def replace_eager() -> None:
        interface = getattr(sys.modules["transformers.modeling_utils"], "AttentionInterface", None)
        if not hasattr(interface, "get_interface"):
            return

        @patch(interface, "get_interface")
        def choose(functions: Any, name: str, default: Any, *, original: Any) -> Any:
            chosen = original(functions, name, default)
            if chosen is not default or torch.compiler.is_compiling() or not _supports_sdpa(default.__module__):
                return chosen
            return functools.partial(attend, default, functions["sdpa"])

    after_import("transformers.modeling_utils", replace_eager)


@functools.cache
def _supports_sdpa(source: str) -> bool:
    """Whether transformers says so of the models in this Python module."""
    models: list[Any] = [kind for kind in vars(sys.modules[source]).values() if isinstance(kind, type)]
    models = [kind for kind in models if kind.__module__ == source and hasattr(kind, "_supports_sdpa")]
    return source.startswith("transformers.models.") and bool(models) and all(kind._supports_sdpa for kind in models)


def _has_hooks(torch: Any, *modules: Any) -> bool:
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    return any(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks for module in modules)


def _propose_fewer_logits(seen: Seen) -> Proposal | str:
    if "labelled_logits" not in seen.reached or seen.is_compiled:
        return "no model of transformers gives only its loss, with many positions that have no label"
    source = "logits = model.lm_head(hidden[has_label])  # and the loss from these"
    return Proposal(0.15 * seen.shares["compute"], True, source)


def _install_fewer_logits(torch: Any, _: Any) -> None:
    def takes_labels(module: Any, args: tuple[Any, ...], kwargs: _Arguments) -> bool:
        return type(kwargs.get("labels")) is torch.Tensor and _output_layer(torch, module) is not None

    def with_fewer_logits(call: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: _Arguments) -> Any:
        labels = kwargs["labels"]
        if labels.dim() != 2 or {"shift_labels", "logits_to_keep", "ignore_index"} & set(kwargs):
            return call(module, *args, **kwargs)
        is_causal = module.loss_type != "ForMaskedLM"
        targets = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=_NO_LABEL) if is_causal else labels
        rows, columns = (targets != _NO_LABEL).nonzero(as_tuple=True)
        can_gain = 0 < len(rows) <= _MAX_LABELLED_SHARE * labels.numel()
        if not can_gain or not _caller_reads_only_the_loss(torch) or not is_on("labelled_logits"):
            return call(module, *args, **kwargs)

        def choose_positions(_: Any, inputs: tuple[Any, ...]) -> Any:
            hidden = inputs[0]
            return hidden[rows.to(hidden.device), columns.to(hidden.device)][None]

        chosen = {"shift_labels" if is_causal else "labels": targets[rows, columns][None]}
        with _output_layer(torch, module).register_forward_pre_hook(choose_positions):
            output = call(module, *args, **{**kwargs, **chosen})
        return output[:1] if isinstance(output, tuple) else type(output)(loss=output.loss)

    around_training_calls(torch, with_fewer_logits, takes_labels)


def _output_layer(torch: Any, module: Any) -> Any:
    """None unless nothing but transformers' own loss reads its logits."""
    is_peft = type(module).__module__ == "peft.peft_model" and not module.active_peft_config.is_prompt_learning
    model = module.get_base_model() if is_peft else module
    if not type(model).forward.__module__.startswith("transformers.models.") or "_loss_function" in vars(model):
        return None
    if getattr(model, "loss_type", "") not in (None, "ForCausalLM", "ForMaskedLM") or model.config.is_encoder_decoder:
        return None
    layer = model.get_output_embeddings()
    has_z_loss = any("z_loss" in name and value for name, value in vars(model.config).items())
    if type(layer) is not torch.nn.Linear or has_z_loss or _has_hooks(torch, module, layer):
        return None
    return layer


def _caller_reads_only_the_loss(torch: Any) -> bool:
    """Whether the code that has called the model does nothing with the output but take its `loss`."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((_OUR_FOLDER + os.sep, torch.__path__[0] + os.sep)):
        frame = frame.f_back
    if frame.f_globals.get("__name__") == "transformers.trainer" and frame.f_code.co_name == "compute_loss":
        trainer = frame.f_locals["self"]
        has_own_loss = trainer.label_smoother or getattr(trainer, "compute_loss_func", None)
        return not frame.f_locals["return_outputs"] and not has_own_loss
    return _only_the_loss_follows(frame.f_code, frame.f_lasti)


@functools.cache
def _only_the_loss_follows(code: CodeType, call_offset: int) -> bool:
    following = next(instruction for instruction in _instructions(code) if instruction.offset > call_offset)
    if following.opname in ("STORE_FAST", "STORE_NAME"):
        return _is_read_only_for_its_loss(code, following.argval)
    return (following.opname, following.argval) == ("LOAD_ATTR", "loss")


def _is_read_only_for_its_loss(code: CodeType, variable: str) -> bool:
    for this, following in itertools.pairwise(_instructions(code)):
        if isinstance(this.argval, CodeType) and not _is_read_only_for_its_loss(this.argval, variable):
            return False
        # Python 3.13 joins some instructions, which then have two names.
        names = this.argval if isinstance(this.argval, tuple) else (this.argval,)
        is_read = "LOAD" in this.opname and any(name in (variable, "locals", "globals") for name in names)
        if is_read and (this.argval, following.opname, following.argval) != (variable, "LOAD_ATTR", "loss"):
            return False
    return True


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]


_MODEL = r"Model\w*\.from_pretrained\(|For\w+(\.from_pretrained)?\("
PADDING = Change(
    "padding", _propose_less_padding, _install_less_padding, (r"padding\s*=", "max_length"), is_switchable=True
)
SDPA = Change("sdpa", _propose_sdpa, _install_sdpa, ("attn_implementation", _MODEL), is_switchable=True)
LABELLED_LOGITS = Change(
    "labelled_logits", _propose_fewer_logits, _install_fewer_logits, (r"\.loss\b", r"Trainer\("), is_switchable=True
)
