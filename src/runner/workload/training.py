"""The parts of a plain training step, which the built-in loop runs and `memory=torch` predicts."""

import functools
from typing import Any

import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from runner.backends.registry import BACKENDS
from runner.errors import Refused, refusing


class LanguageModel(nn.Module):
    """A causal language model with random weights, from tokens to their loss."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        with refusing("transformers cannot build this language model", ValueError, TypeError, KeyError, AssertionError):
            built = transformers.AutoConfig.for_model(**{**config, "use_cache": False})
            self.model = transformers.AutoModelForCausalLM.from_config(built, **in_type(built, torch.float32))

    def batch(self, sequences: int, seq_len: int) -> torch.Tensor:
        positions = getattr(self.model.config, "n_positions", seq_len)
        if seq_len > positions:
            raise Refused(f"the model takes at most {positions} tokens in a sequence, not {seq_len}")
        return torch.randint(self.model.config.get_text_config().vocab_size, (sequences, seq_len))

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.model(input_ids=tokens, labels=tokens).loss


def is_causal(config: dict[str, Any]) -> bool:
    """A config that names no class is taken for a language model's."""
    return all(name.endswith(("CausalLM", "LMHeadModel")) for name in config.get("architectures") or ())


def in_type(config: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The keyword for `from_config`, which transformers 4.56 renamed together with the config's attribute."""
    return {"dtype" if hasattr(config, "dtype") else "torch_dtype": dtype}


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The stack of layers that holds the most weights."""
    stacks = [part for part in model.modules() if isinstance(part, nn.ModuleList | nn.Sequential)]
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=[]))


def recompute_first_layers(model: nn.Module, count: int | str) -> None:
    layers = layers_of(model)
    number = count if isinstance(count, int) else len(layers)
    if number > len(layers) or (count == "all" and not layers):
        raise Refused(f"profile.recompute_layers is {count}, but the model has a stack of {len(layers)} layers")
    for layer in layers[:number]:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def make_optimizer(model: nn.Module, device: torch.device) -> torch.optim.Optimizer:
    # Fused, it needs no memory beyond its state. Ascend's torch has no fused AdamW in every release.
    fused = all(backend.has_fused_optimizer for backend in BACKENDS.values() if backend.device.type == device.type)
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=fused or None)
