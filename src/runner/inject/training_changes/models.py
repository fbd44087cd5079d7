"""Changes to how the script's model runs. They wrap classes of torch, so the model can still be copied and saved."""

import atexit
import functools
import importlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..intercept import patch
from .change import Change, Proposal, Seen, is_on

_MIN_COMMUNICATION_SHARE = 0.05
# Gets torch's own `Module.__call__`, the module, and the call's arguments.
_Handler = Callable[[Callable[..., Any], Any, tuple[Any, ...], dict[str, Any]], Any]


def around_training_calls(torch: Any, handler: _Handler, takes: Callable[..., bool]) -> None:
    """The handler gets the outermost of the calls that `takes` accepts, by their module, `args` and `kwargs`."""
    call = torch.nn.Module.__call__
    thread = threading.local()

    def call_through_handler(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_outside = not torch.compiler.is_compiling() and not getattr(thread, "is_inside", False)
        if not is_outside or not takes(self, args, kwargs) or not _is_training_call(torch, self):
            return call(self, *args, **kwargs)
        thread.is_inside = True
        try:
            return handler(call, self, args, kwargs)
        finally:
            thread.is_inside = False

    torch.nn.Module.__call__ = call_through_handler


def callers() -> Iterator[tuple[str, FrameType]]:
    """The innermost first, each with the name of its Python module."""
    return ((frame.f_globals.get("__name__", ""), frame) for frame, _ in traceback.walk_stack(sys._getframe(1)))


def is_transformed(torch: Any) -> bool:
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return bool(has_tangents or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())


def _is_training_call(torch: Any, module: Any) -> bool:
    if not torch.is_grad_enabled() or is_transformed(torch) or torch._C._current_graph_task_id() != -1:
        return False
    # Checkpointing makes a call again during the backward pass, and both must be alike.
    is_repeated = any(source == "torch.utils.checkpoint" for source, _ in callers())
    return not is_repeated and any(weight.requires_grad for weight in module.parameters())


def _propose_channels_last(seen: Seen) -> Proposal | str:
    if not seen.has_convolutions:
        return "there are no 2-D convolutions"
    return Proposal(0.15 * seen.shares["compute"], True, "images = images.to(memory_format=torch.channels_last)")


def _install_channels_last(torch: Any, _: Any) -> None:
    """Only the inputs are converted. Converted weights would change the checkpoints, and safetensors refuses them."""

    # Not `forward`, whose source TorchScript compiles.
    def call_channels_last(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # No trial has run the script's evaluation, in which a `view` may need the usual order.
        if self.training and args and type(args[0]) is torch.Tensor and args[0].dim() == 4 and is_on("channels_last"):
            # Not `contiguous`, which leaves an image with one channel as it is.
            args = (args[0].to(memory_format=torch.channels_last), *args[1:])
        return super(torch.nn.Conv2d, self).__call__(*args, **kwargs)

    torch.nn.Conv2d.__call__ = call_channels_last


def _propose_compiling(seen: Seen) -> Proposal | str:
    if seen.is_compiled:
        return "the script compiles its model itself"
    # On a CPU the time is in matrix products and convolutions, which stay as they are.
    saving = 0.3 * seen.shares["host_wait"] + seen.shares["kernel_wait"]
    saving += (0.03 if seen.device == "cpu" else 0.2) * seen.shares["compute"]
    return Proposal(saving, True, "torch._inductor.config.fallback_random = True\nmodel.compile()")


def _install_compiling(torch: Any, _: Any) -> None:
    around_training_calls(torch, _call_compiled, lambda *_: is_on("compile"))


def _call_compiled(call: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if module._compiled_call_impl is not None or not module._modules:
        return call(module, *args, **kwargs)
    compiled = _compiled_call()
    import torch._dynamo
    import torch._functorch.config

    # By default, torch misses a hook that is added later, and raises if a later call cannot be compiled or is traced.
    dynamo = {"skip_nnmodule_hook_guards": False, "suppress_errors": True, "error_on_nested_fx_trace": False}
    # With donated buffers, a later `retain_graph=True` is an error.
    with torch._dynamo.config.patch(dynamo), torch._functorch.config.patch(donated_buffer=False):
        return compiled(module, *args, **kwargs)


@functools.cache
def _compiled_call() -> Callable[..., Any]:
    """One function for all modules. `module.compile()` would make a cycle, which delays the freeing of the module."""
    import torch

    # Compiled code keeps the script's variables alive, and with them any open file, whose buffer would be lost.
    atexit.register(torch.compiler.reset)
    # Without this option, dropout draws other numbers.
    return torch.compile(torch.nn.Module._call_impl, options={"fallback_random": True})


def _propose_bf16(seen: Seen) -> Proposal | str:
    if seen.is_16_bit or not seen.has_fast_bfloat16:
        return "the script computes in 16 bits" if seen.is_16_bit else "the device has no fast bfloat16"
    source = f"with torch.autocast({seen.device!r}, torch.bfloat16):\n    output = model(...)"
    return Proposal(0.4 * max(seen.shares["compute"] - seen.shares["optimizer"], 0), seen.device, source)


def _install_bf16(torch: Any, device: str) -> None:
    """The model's weights and its outputs stay in float32."""

    def widened(tensor: Any) -> Any:
        return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

    def under_autocast(call: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.autocast(device, torch.bfloat16):
            output = call(module, *args, **kwargs)
        return torch.utils._pytree.tree_map_only(torch.Tensor, widened, output)

    around_training_calls(torch, under_autocast, lambda *_: is_on("bf16"))


def _propose_keeping_activations(seen: Seen) -> Proposal | str:
    if "no_checkpointing" not in seen.reached:
        return "the script does not use torch's checkpointing"
    # It is guessed above `padding`, so that its memory is measured on whole batches.
    return Proposal(0.3 * seen.shares["compute"], True, "gradient_checkpointing=False  # or no call of checkpoint")


def _install_keeping_activations(torch: Any, _: Any) -> None:
    module = importlib.import_module("torch.utils.checkpoint")
    its_options = {"preserve_rng_state", *inspect.signature(module.checkpoint).parameters} - {"args", "kwargs"}

    @patch(module, "checkpoint")
    def call_once(function: Any, *args: Any, original: Any, **kwargs: Any) -> Any:
        # The reentrant kind gives the function's weights no gradients unless an argument needs one.
        is_frozen = kwargs.get("use_reentrant") is not False and not any(getattr(a, "requires_grad", 0) for a in args)
        # A context of the script's own may change what the function computes.
        if torch.compiler.is_compiling() or is_frozen or "context_fn" in kwargs or not is_on("no_checkpointing"):
            return original(function, *args, **kwargs)
        return function(*args, **{name: value for name, value in kwargs.items() if name not in its_options})


def _propose_buckets(seen: Seen) -> Proposal | str:
    if seen.world_size == 1 or not seen.has_ddp or seen.shares["exposed_comm"] < _MIN_COMMUNICATION_SHARE:
        return "the script hardly waits for DistributedDataParallel"
    source = "DistributedDataParallel(model, gradient_as_bucket_view=True, bucket_cap_mb=100)"
    return Proposal(0.25 * seen.shares["exposed_comm"], {"gradient_as_bucket_view": True, "bucket_cap_mb": 100}, source)


def _install_buckets(torch: Any, options: dict[str, Any]) -> None:
    @patch(torch.nn.parallel.DistributedDataParallel, "__init__")
    def start_with_options(*args: Any, original: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs)
        given.arguments.update(options)
        original(*given.args, **given.kwargs)


_MODEL_CALL = (r"\b(model|net)\((?!\))", r"Trainer\(", r"\.backward\(")
CHANNELS_LAST = Change("channels_last", _propose_channels_last, _install_channels_last, _MODEL_CALL, is_switchable=True)
COMPILE = Change("compile", _propose_compiling, _install_compiling, _MODEL_CALL, is_switchable=True, start_up_s=45.0)
BF16 = Change("bf16", _propose_bf16, _install_bf16, _MODEL_CALL, is_switchable=True, lowers_precision=True)
DDP_BUCKETS = Change("ddp_buckets", _propose_buckets, _install_buckets, (r"(DistributedDataParallel|DDP)\(",))
_CHECKPOINTING = (r"checkpointing\w*\s*[=(]", r"\bcheckpoint(_sequential|_wrapper)?\(")
NO_CHECKPOINTING = Change(
    "no_checkpointing", _propose_keeping_activations, _install_keeping_activations, _CHECKPOINTING, is_switchable=True
)
