"""Serving a call that has gradients on. Few such programs ever call `backward`, and then the call is made again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

# Gives the flat outputs of an eager call on these inputs.
Recompute = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def can_attach(weights: Sequence[torch.Tensor]) -> bool:
    """Checkpointing sets hooks on saved tensors, and needs each repetition of a call to save the same ones."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    return not has_hooks and all(tensor.is_leaf for tensor in weights)


def attach(
    results: Sequence[torch.Tensor],
    positions: Sequence[int],
    inputs: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    recompute: Recompute,
) -> list[torch.Tensor]:
    """The results, of which those at `positions` lead `backward` to the inputs and the weights."""

    def recompute_chosen(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs = recompute(tensors)
        return [outputs[position] for position in positions]

    attached = list(results)
    chosen = [results[position] for position in positions]
    connected = PackageCall.apply(chosen, recompute_chosen, len(inputs), *inputs, *weights)  # type: ignore[no-untyped-call]
    for position, tensor in zip(positions, connected, strict=True):
        attached[position] = tensor
    return attached


class PackageCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: Any, recompute: Recompute, input_count: int, *sources: torch.Tensor) -> Any:
        context.recompute, context.input_count = recompute, input_count
        # As in eager, `backward` raises if one of these is written before it.
        context.save_for_backward(*sources)
        context.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(context: Any, *output_gradients: torch.Tensor | None) -> Any:
        if all(gradient is None for gradient in output_gradients):
            return (None,) * len(context.needs_input_grad)
        sources, is_wanted = list(context.saved_tensors), context.needs_input_grad[3:]
        creates_graph, count = torch.is_grad_enabled(), context.input_count
        with torch.enable_grad():
            sources[:count] = (_own_start(tensor, creates_graph) for tensor in sources[:count])
            outputs = context.recompute(sources[:count])
        used = [pair for pair in zip(outputs, output_gradients, strict=True) if pair[1] is not None]
        wanted = [source for source, chosen in zip(sources, is_wanted, strict=True) if chosen]
        with _only_this_call(wanted):
            found = torch.autograd.grad(
                [output for output, _ in used],
                wanted,
                [gradient for _, gradient in used],
                create_graph=creates_graph,
                allow_unused=True,
            )
        gradients = iter(found)
        return None, None, None, *(next(gradients) if chosen else None for chosen in is_wanted)


def _own_start(tensor: torch.Tensor, stays_connected: bool) -> torch.Tensor:
    """A gradient of a gradient needs the connection to the input."""
    if stays_connected:
        return tensor.view_as(tensor)
    return tensor.detach().requires_grad_(tensor.requires_grad)


@contextmanager
def _only_this_call(sources: Sequence[Any]) -> Iterator[None]:
    """The outer backward pass runs the weights' hooks, and follows an input to the weights that it came from."""
    hooks = [(source._backward_hooks, dict(source._backward_hooks)) for source in sources if source._backward_hooks]
    for registered, _ in hooks:
        registered.clear()
    stops = [
        source.grad_fn.register_hook(lambda gradients, _: tuple(None if one is None else one * 0 for one in gradients))
        for source in sources
        if source.grad_fn
    ]
    try:
        yield
    finally:
        for registered, functions in hooks:
            registered.update(functions)
        for stop in stops:
            stop.remove()
