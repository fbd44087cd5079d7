"""Marks the tensors whose raw address the program has taken. A write through such an address leaves no other trace."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

_MARK = "accel_runner_address_taken"
# These compare addresses to find tied weights, or use one only until their call returns.
_KEEP_NO_ADDRESS = frozenset(
    {"torch", "accelerate", "diffusers", "huggingface_hub", "peft", "safetensors", "transformers", "triton"}
)


def was_taken(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _MARK)


def watch_addresses() -> None:
    """Call it before the program makes its weights."""
    if hasattr(torch.Tensor.data_ptr, _MARK):
        return
    places: list[tuple[Any, str]] = [
        (torch.Tensor, "data_ptr"),
        (torch.Tensor, "__dlpack__"),
        (torch.UntypedStorage, "data_ptr"),
        (torch.TypedStorage, "data_ptr"),
        (torch.utils.dlpack, "to_dlpack"),
        (torch, "to_dlpack"),
    ]
    for owner, name in places:
        setattr(owner, name, _marking(getattr(owner, name)))


def hide_from_dynamo() -> None:
    from torch._dynamo import eval_frame

    eval_frame.skip_code(_marking(print).__code__)
    eval_frame.skip_code(_mark.__code__)


def _marking(take: Callable[..., Any]) -> Any:
    is_dlpack = take.__name__ == "__dlpack__"

    @functools.wraps(take)
    def accel_runner_take_address(source: Any, /, *args: Any, **kwargs: Any) -> Any:
        address = take(source, *args, **kwargs)
        caller = sys._getframe().f_back
        package = str(caller.f_globals.get("__name__")).partition(".")[0] if caller else ""
        if is_dlpack or package not in _KEEP_NO_ADDRESS:
            _mark(source)
        return address

    setattr(accel_runner_take_address, _MARK, True)
    return accel_runner_take_address


def _mark(source: Any) -> None:
    if isinstance(source, torch.TypedStorage):
        source = source._untyped_storage
    elif type(source) in (torch.Tensor, torch.nn.Parameter) and source.layout == torch.strided:
        source = source.untyped_storage()
    if isinstance(source, torch.UntypedStorage):
        setattr(source, _MARK, True)
