"""Work that a language model can leave out: padding, attention weights, and logits that have no label."""

import dis
import functools
import inspect
import itertools
import re
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from ..intercept import after_import, patch
from .change import Change, Proposal, Seen, is_on, reached
from .models import around_training_calls, callers, is_transformed

_NO_LABEL = -100
# With more labels than this share of the positions, choosing them costs what it saves.
_MAX_LABELLED_SHARE = 0.9
_OURS_AND_TORCH = (__name__.partition("training_changes")[0], "torch.")
_LIBRARIES = (*_OURS_AND_TORCH, "transformers.", "kernels.", "peft.", "accelerate.")
_MODULE_CALL = ("torch.nn.modules.module", "_call_impl")
_WITHOUT_DROPOUT = "without_dropout"
# How a `forward` of transformers reads, if it gives its loss all logits and the labels as they came.
_SHARED_LOSS = r"self\.loss_function\(\s*(logits=)?(lm_)?logits,\s*(labels=)?labels,[^)]*\*\*kwargs"
_MASKED_LOSS = r"loss_fct\(\s*prediction_\w+\.view\(-1, .*\), labels\.view\(-1\)"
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
        shapes = [leaf.shape for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        # Such as `position_ids` that all rows share.
        has_other_columns = any(length in shape[1:] and shape[:2] != mask.shape for shape in shapes)
        needs_all = has_decoder or has_other_columns or kwargs.get("past_key_values") is not None
        if end - start == length or needs_all or kwargs.get("output_attentions") or not is_on("padding"):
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
    names = getattr(getattr(inspect.unwrap(module.forward), "__code__", None), "co_varnames", ())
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
    # Dropout that starts only later would draw other masks, to which the user has not consented.
    value = "attention_dropout" in seen.reached or _WITHOUT_DROPOUT
    return Proposal(0.1 * seen.shares["compute"], value, 'from_pretrained(..., attn_implementation="sdpa")')


def _install_sdpa(torch: Any, value: Any) -> None:
    watched_since: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    class WithSecondDerivative(torch.autograd.Function):  # type: ignore[misc]
        """SDPA's kernels have none, so a backward pass with `create_graph` goes through eager attention."""

        @staticmethod
        def forward(context: Any, eager: Any, output: Any, *tensors: Any) -> Any:
            context.eager = eager
            context.save_for_backward(*tensors)
            return output.clone()

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            if not torch.is_grad_enabled():
                return None, gradient, None, None, None, None
            *inputs, mask = (None if tensor is None else tensor.to(gradient.dtype) for tensor in context.saved_tensors)
            _, pull_back = torch.func.vjp(lambda *tensors: context.eager(*tensors, mask)[0], *inputs)
            return None, None, *pull_back(gradient), None

    def is_watched(module: Any) -> bool:
        """A call that checkpointing repeats must get the same answer again, though hooks have come or gone."""
        node = torch._C._current_autograd_node()
        now = node._sequence_nr() if node else torch.autograd._get_sequence_nr() - 1
        if not node and _may_read_attention_weights(torch):
            watched_since.setdefault(module, now)
        return module in watched_since and now >= watched_since[module]

    def attend(eager: Any, sdpa: Any, module: Any, *tensors: Any, **options: Any) -> Any:
        mask = tensors[3] if len(tensors) > 3 else options.get("attention_mask")
        needs_eager = not module.training or len(tensors) not in (3, 4) or is_transformed(torch) or is_watched(module)
        needs_eager |= any(options.get(name) is not None for name in ("softcap", "head_mask", "position_bias", "s_aux"))
        if options.get("dropout") and not needs_eager:
            reached.add("attention_dropout")
            needs_eager = value == _WITHOUT_DROPOUT
        if needs_eager or not _means_the_same_to_sdpa(torch, module, tensors[0], mask, options) or not is_on("sdpa"):
            return eager(module, *tensors, **options)
        output = sdpa(module, *tensors, **options)[0]
        if not options.get("dropout"):
            again = functools.partial(eager, module, scaling=options.get("scaling"))
            output = WithSecondDerivative.apply(again, output, *tensors[:3], mask)
        return output, None

    def replace_eager() -> None:
        interface = getattr(sys.modules["transformers.modeling_utils"], "AttentionInterface", None)
        if not hasattr(interface, "get_interface"):
            return

        @patch(interface, "get_interface")
        def choose(functions: Any, attn_implementation: str, default: Any, *, original: Any) -> Any:
            chosen = original(functions, attn_implementation, default)
            if chosen is not default or torch.compiler.is_compiling():
                return chosen
            is_known = _is_stock(default) and _is_stock(functions["sdpa"]) and _supports_sdpa(default.__module__)
            return functools.partial(attend, default, functions["sdpa"]) if is_known else chosen

    after_import("transformers.modeling_utils", replace_eager)


def _means_the_same_to_sdpa(torch: Any, module: Any, query: Any, mask: Any, options: _Arguments) -> bool:
    if mask is None:
        return not options.get("is_causal") and not getattr(module, "is_causal", True)
    is_cast = mask.dtype == torch.float32 and torch.is_autocast_enabled(query.device.type)
    # The two differ for a query that may attend to nothing, as with padding on the left.
    return (mask.dtype == query.dtype or is_cast) and not mask.requires_grad and not mask.amax(-1).any()


def _may_read_attention_weights(torch: Any) -> bool:
    """On their way up to the model. transformers collects them with hooks, and so do scripts."""
    for source, frame in callers():
        if not source.startswith(_LIBRARIES):
            break
        if (source, frame.f_code.co_name) == _MODULE_CALL:
            module = frame.f_locals["self"]
            if isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel):
                return bool(frame.f_locals["kwargs"].get("output_attentions") or module.config.output_attentions)
            if _has_hooks(torch, module):
                break
    return True


def _is_stock(function: Any) -> bool:
    """Whether it and all that it wraps are a library's. A script's wrapper may have copied `__module__`."""
    inner = function.func if isinstance(function, functools.partial) else function
    source = getattr(inner, "__globals__", {}).get("__name__", type(inner).__module__)
    return source.startswith(_LIBRARIES) and (not hasattr(function, "__wrapped__") or _is_stock(function.__wrapped__))


@functools.cache
def _supports_sdpa(source: str) -> bool:
    models: list[Any] = [kind for kind in vars(sys.modules[source]).values() if isinstance(kind, type)]
    models = [kind for kind in models if kind.__module__ == source and hasattr(kind, "_supports_sdpa")]
    return bool(models) and all(kind._supports_sdpa for kind in models)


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
    if not _passes_labels_on(model.__class__, getattr(model, "loss_type", "")) or model.config.is_encoder_decoder:
        return None
    has_z_loss = any("z_loss" in name and value for name, value in vars(model.config).items())
    # MobileBERT uses the layer's weight without calling the layer, and ModernBERT may choose positions itself.
    if has_z_loss or model.config.model_type == "mobilebert" or getattr(model, "sparse_prediction", False):
        return None
    heads = [part for child in model.children() if child is not model.base_model for part in child.modules()]
    # Under PEFT, the logits also pass the tuner.
    passed = [module, *module.children(), model, *heads] if is_peft else [model, *heads]
    if _has_hooks(torch, *passed) or not all(_is_stock(part.forward) for part in passed):
        return None
    layer = model.get_output_embeddings()
    has_stock_loss = _is_stock(model.loss_function) and "_loss_function" not in vars(model)
    return layer if has_stock_loss and type(layer) is torch.nn.Linear else None


@functools.cache
def _passes_labels_on(kind: Any, loss_type: str | None) -> bool:
    pattern = {None: _SHARED_LOSS, "ForCausalLM": _SHARED_LOSS, "ForMaskedLM": f"{_SHARED_LOSS}|{_MASKED_LOSS}"}
    if loss_type not in pattern or not kind.forward.__module__.startswith("transformers.models."):
        return False
    return bool(re.search(pattern[loss_type], inspect.getsource(kind.forward)))


def _caller_reads_only_the_loss(torch: Any) -> bool:
    """Whether the code that has called the model does nothing with the output but take its `loss`."""
    for source, frame in callers():
        # A wrapper such as DistributedDataParallel shows the output to its own hooks.
        if (source, frame.f_code.co_name) == _MODULE_CALL and _has_hooks(torch, frame.f_locals["self"]):
            return False
        if not source.startswith(_OURS_AND_TORCH):
            break
    if source == "transformers.trainer" and frame.f_code.co_name == "compute_loss":
        trainer = frame.f_locals["self"]
        has_own_loss = trainer.label_smoother or getattr(trainer, "compute_loss_func", None)
        return not frame.f_locals["return_outputs"] and not has_own_loss
    # A notebook's later cells see its variables too.
    if frame.f_code.co_name == "<module>" and frame.f_code.co_filename != frame.f_globals.get("__file__"):
        return False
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
