"""A module's tensors: naming them, describing them without their values, and giving them other values."""

import ctypes
import hashlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .guards.watch import address_of, memory_of
from .inputs import type_name


def tensor_slots(module: nn.Module) -> dict[str, tuple[dict[str, Any], str]]:
    """For each parameter, buffer and plain tensor attribute: the dictionary that holds it, and its key there."""
    return {
        f"{prefix}.{key}".lstrip("."): (holder, key)
        for prefix, part in module.named_modules(remove_duplicate=False)
        for holder in (part._parameters, part._buffers, vars(part))
        for key, value in holder.items()
        if isinstance(value, torch.Tensor)
    }


def signature(module: nn.Module) -> dict[str, str]:
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    return {name: describe(tensor) for name, tensor in tensors}


def are_missing(module: nn.Module) -> bool:
    """Whether it has a lazy layer that was not called yet, or is on the `meta` device."""
    return any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in module.parameters())


def signature_hash(module: nn.Module) -> str:
    return f"{zlib.crc32(repr(signature(module)).encode()):08x}"


def describe(tensor: torch.Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return "lazy"
    if tensor.layout != torch.strided or tensor.is_nested:
        return f"{type_name(tensor.dtype)} {tensor.layout}"
    strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
    return f"{type_name(tensor.dtype)} {list(tensor.shape)}{strides}"


def checksum(tensor: torch.Tensor) -> int:
    values = tensor.detach().cpu().contiguous()
    return zlib.crc32(memory_of(values)) if values.numel() else 0


def digest(tensors: Iterable[torch.Tensor]) -> str:
    """Of their values, in any order."""
    return hashlib.sha256(repr(sorted(map(checksum, tensors))).encode()).hexdigest()[:16]


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """In torch's own memory. On the CPU `clone` would start OpenMP's threads, which slows a decode step."""
    if not tensor.is_cpu or not tensor.is_contiguous():
        return tensor.clone()
    result = torch.empty_like(tensor)
    ctypes.memmove(address_of(result), address_of(tensor), tensor.nbytes)
    return result


def give_back_free_memory() -> None:
    """glibc keeps what was freed, such as the float64 copies of a comparison, for later."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def float_types(module: nn.Module) -> set[torch.dtype]:
    return {tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()}


@torch.no_grad()
def scramble(module: nn.Module, seed: int) -> None:
    """Change every weight in place. Signs are kept, since a module may take the root or the logarithm of one."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in module.state_dict(keep_vars=True).values():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            noise = torch.rand(tensor.shape, generator=generator).to(tensor)
            tensor.copy_(tensor * (0.75 + noise / 2) if tensor.any() else noise / 10)


@contextmanager
def calibrating_norms(module: nn.Module) -> Iterator[None]:
    """Calls in this block set each batch norm's statistics from its input, so values neither vanish nor explode."""

    def calibrate(norm: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if norm.running_mean is not None and inputs:
            channels = inputs[0].float().transpose(0, 1).flatten(1)
            norm.running_mean.copy_(channels.mean(1))
            # The floor keeps a channel that happens to be flat from amplifying rounding errors.
            norm.running_var.copy_(channels.var(1, correction=0) + channels.square().mean() / 10)

    norms = [part for part in module.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]
    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(calibrate))
        yield


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each part gets its own mode back, which `train()` would not do."""
    with ExitStack() as undo:
        for part in module.modules():
            undo.callback(setattr, part, "training", part.training)
            part.training = False
        yield
