"""Under `--allow no_grad`, a package serves calls that have gradients on. A backward pass through one raises.

The autograd graph is in C++, where the garbage collector cannot see it. If it referred to the program's objects, they
would never be freed, and its open files never flushed. So it holds only a name.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.utils.hooks import unserializable_hook


def refuse_backward(
    results: Sequence[torch.Tensor], positions: Sequence[int], sources: Sequence[torch.Tensor], name: str
) -> list[torch.Tensor]:
    """The results. Those at `positions` require gradients as eager's do, and raise if they get any.

    `sources` are the inputs and weights. Without a link to them, `autograd.grad` would skip the call in silence.
    """
    chosen = [results[position] for position in positions]
    linked = ServedCall.apply(chosen, name, *sources)  # type: ignore[no-untyped-call]
    outputs = list(results)
    for position, tensor in zip(positions, linked, strict=True):
        outputs[position] = tensor
        if len(positions) > 1:
            # The gradient of one output by another would end before it reaches `backward`.
            tensor.register_hook(unserializable_hook(functools.partial(_refuse, name)))
    return outputs


class ServedCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], name: str, *sources: torch.Tensor) -> Any:
        context.module_name = name
        context.set_materialize_grads(False)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> NoReturn:
        _refuse(context.module_name)


def _refuse(name: str, *_: Any) -> NoReturn:
    raise RuntimeError(
        f"accel-runner: a backward pass goes through a call of {name} that a package has served, and a package gives "
        "no gradients. Run the program without --allow no_grad"
    )
