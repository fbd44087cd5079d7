"""Changes to an exported graph that make its CPU code faster.

Inductor does such things itself only when it may freeze the weights into the package. Here the weights stay the
caller's, so whatever is derived from them is computed in the graph, on each call.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.conv1d.default, _aten.conv2d.default, _aten.conv3d.default)
# Bias, stride, padding, dilation and groups, which export leaves out where they have these values.
_CONV_DEFAULTS: tuple[Any, ...] = (None, [1, 1], [0, 0], [1, 1], 1)
_ACTIVATIONS = {_aten.gelu.default: ("gelu", "none"), _aten.relu.default: ("relu", "")}


def speed_up_for_cpu(program: torch.export.ExportedProgram) -> None:
    has_images = any(node.target is _aten.conv2d.default for node in program.graph.nodes)
    for node in list(program.graph.nodes):
        if node.target is _aten.batch_norm.default:
            _fold_batch_norm(node)
        elif node.target is _aten.cat.default and has_images:
            _join_channels_last(node)
        elif node.target in _ACTIVATIONS and torch.backends.mkldnn.is_available():
            _fuse_activation(node)
        elif node.target is _aten.max_pool2d.default and node.args[0].target is _aten.pad.default:
            _pool_late(node)
    program.graph_module.recompile()


def _fold_batch_norm(norm: Any) -> None:
    """Scale the convolution's weights once, where Inductor would take a square root for every pixel."""
    conv, weight_scale, shift, mean, variance, training, _, epsilon = norm.args[:8]
    foldable = conv.target in _CONVOLUTIONS and len(conv.users) == 1 and not conv.kwargs and not training
    if not foldable or conv.meta["val"].dtype != torch.float32:
        return
    if not all(
        isinstance(part, fx.Node) and part.op == "placeholder" for part in (weight_scale, shift, mean, variance)
    ):
        return
    source, weight, bias, *rest = (*conv.args, None) if len(conv.args) == 2 else conv.args
    call = norm.graph.call_function
    with norm.graph.inserting_before(conv):
        scale = call(
            _aten.mul.Tensor, (weight_scale, call(_aten.rsqrt.default, (call(_aten.add.Tensor, (variance, epsilon)),)))
        )
        column = call(_aten.view.default, (scale, [-1] + [1] * (conv.meta["val"].dim() - 1)))
        centred = call(_aten.neg.default, (mean,)) if bias is None else call(_aten.sub.Tensor, (bias, mean))
        new_bias = call(_aten.add.Tensor, (call(_aten.mul.Tensor, (centred, scale)), shift))
        conv.args = (source, call(_aten.mul.Tensor, (weight, column)), new_bias, *rest)
    norm.replace_all_uses_with(conv)
    norm.graph.erase_node(norm)


def _join_channels_last(join: Any) -> None:
    """Inductor runs convolutions channels-last, but would transpose there and back again around a `cat`."""
    parts = join.args[0]
    if join.kwargs or any(part.meta["val"].dim() != 4 for part in parts) or not _is_plain(join.meta["val"]):
        return
    call = join.graph.call_function
    with join.graph.inserting_before(join):
        turned = [call(_aten.contiguous.default, (part,), {"memory_format": torch.channels_last}) for part in parts]
        joined = call(_aten.cat.default, (turned, *join.args[1:]))
    join.target, join.args = _aten.contiguous.default, (joined,)


def _fuse_activation(activation: Any) -> None:
    """Have oneDNN apply the activation while the convolution's output is still in the cache."""
    conv = activation.args[0]
    if conv.target is not _aten.conv2d.default or len(conv.users) > 1 or conv.kwargs or activation.kwargs:
        return
    if conv.meta["val"].dtype != torch.float32 or not _is_plain(conv.meta["val"]):
        return
    given: list[Any] = [*conv.args, *_CONV_DEFAULTS[len(conv.args) - 2 :]]
    source, weight, bias, *geometry, groups = given
    stride, padding, dilation = (list(pair) * (2 // len(pair)) for pair in geometry)
    name, algorithm = _ACTIVATIONS[activation.target]
    arguments: tuple[Any, ...] = (source, weight, bias, padding, stride, dilation, groups, name, [], algorithm)
    with activation.graph.inserting_before(conv):
        fused = activation.graph.call_function(torch.ops.mkldnn._convolution_pointwise.default, arguments)
    # The fused operator's output is channels-last, which a later `view` must not see.
    activation.target, activation.args = _aten.contiguous.default, (fused,)
    activation.graph.erase_node(conv)


def _pool_late(pool: Any) -> None:
    """By then a convolution has had the padded input written out. Any earlier, each pooled value pads for itself."""
    between = list(itertools.takewhile(lambda node: node not in pool.users, _nodes_after(pool)))
    if between and not any(node.is_impure() for node in between):
        between[-1].append(pool)


def _nodes_after(node: fx.Node) -> Iterator[fx.Node]:
    while node.op != "output":
        node = node.next
        yield node


def _is_plain(tensor: torch.Tensor) -> bool:
    """Contiguous, judged without adding a guard on a symbolic size."""
    return isinstance(tensor.stride(-1), int) and tensor.stride(-1) == 1
