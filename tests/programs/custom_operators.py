"""Compiles a function for each way to put code behind one name in Dynamo's graph. It prints those that go wrong.

All that code reads `factors.py`. The arithmetic is left to `lab::scale`, so that no graph needs a C++ compiler.
"""

import functools

import factors
import torch
from torch.utils.checkpoint import checkpoint

library = torch.library.Library("lab", "FRAGMENT")


@torch.library.custom_op("lab::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


def remember_factor(ctx, inputs, output):
    ctx.factor = inputs[1]


scale.register_fake(lambda x, factor: torch.empty_like(x))
scale.register_autograd(lambda ctx, grad: (scale(grad, ctx.factor), None), setup_context=remember_factor)


def copying(name, backward, setup_context=None):
    torch.library.define(f"lab::{name}", "(Tensor x) -> Tensor", lib=library)
    torch.library.impl(f"lab::{name}", "CPU", torch.clone, lib=library)
    torch.library.register_fake(f"lab::{name}", lambda x: torch.empty_like(x), lib=library)
    torch.library.register_autograd(f"lab::{name}", backward, setup_context=setup_context, lib=library)
    return getattr(torch.ops.lab, name)


def remember_setting(ctx, inputs, output):
    ctx.factor = factors.settings.factor


backward = copying("backward", lambda ctx, grad: scale(grad, factors.from_a_file()))
context = copying("context", lambda ctx, grad: scale(grad, ctx.factor), remember_setting)
library.define("composite(Tensor x) -> Tensor")
library.impl("composite", lambda x, factor=factors.FACTOR: scale(x, factor), "CompositeImplicitAutograd")


@torch.library.triton_op("lab::decomposed", mutates_args=())
def decomposed(x: torch.Tensor) -> torch.Tensor:
    return scale(x, factors.FACTOR)


@torch.library.custom_op("lab::repeated", mutates_args=())
def repeated(x: torch.Tensor) -> torch.Tensor:
    return x.repeat(int(factors.FACTOR))


repeated.register_fake(lambda x: x.new_empty(len(x) * int(factors.FACTOR)))


@torch.compiler.allow_in_graph
def allowed(x):
    return scale(x, factors.FACTOR)


@torch.compiler.allow_in_graph
@functools.wraps(torch.nn.functional.softsign)
def disguised(x):
    return scale(x, factors.FACTOR + 10)


torch.nn.functional.softsign = disguised


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return scale(x, 20.0)

    @staticmethod
    def backward(ctx, grad):
        return allowed(grad)


TRAINED = {
    "backward": lambda x: backward(x),
    "setup_context": lambda x: context(x),
    "composite": lambda x: torch.ops.lab.composite(x),
    "disguised": lambda x: disguised(x),
    "checkpoint": lambda x: checkpoint(allowed, x, use_reentrant=False),
    "Function": lambda x: Function.apply(x),
}
NOT_TRAINED = {
    "triton_op": lambda x: decomposed(x),
    "fake": lambda x: repeated(x),
    "no operator": lambda x: x.view(2, 2) @ x.view(2, 2),
}


def results(function, trains):
    x = torch.ones(4, requires_grad=trains)
    output = function(x)
    if trains:
        output.backward(torch.ones(4))
    return output.tolist(), trains and x.grad.tolist()


def is_right(function, trains):
    try:
        return results(torch.compile(function, fullgraph=True), trains) == results(function, trains)
    except AssertionError:
        # Inductor's check of an operator's result.
        return False


wrong = [name for name, function in (TRAINED | NOT_TRAINED).items() if not is_right(function, name in TRAINED)]
print("wrong:", wrong, "not traced again:", torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
