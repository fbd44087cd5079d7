"""`runner.warm_up`: an eager pass in the caller's own process and thread. This runs inside users' servers."""

import inspect
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from runner.errors import Refused
from runner.formats.files import absolute
from runner.formats.shape_files import read_shape_file
from runner.serving.inputs import Inputs, TensorSpec, type_name
from runner.serving.weights import evaluating

_USUAL_AXES = ("batch", "channels", "depth", "height", "width", "sequence", "axis1", "axis2")


def warm_up(
    module: nn.Module,
    shapes: str | os.PathLike[str] | Iterable[Sequence[int]],
    network: str | None = None,
    input_shape: Sequence[int | str] | None = None,
) -> int:
    """Call `module` once on each shape, in eval mode and without gradients, and return the number of calls.

    `shapes` holds shapes of the module's input, or names a shape file. `network` picks among a file's networks.
    `input_shape`, such as `("lines", 3, 48, "line_width")`, is for a file whose axes have other names than those that
    `record_shapes` gives. A file that cannot be used raises ValueError.
    """
    if isinstance(shapes, str | os.PathLike):
        try:
            shapes = _from_file(module, shapes, network, input_shape)
        except Refused as refusal:
            raise ValueError(str(refusal)) from None
    device = next(module.parameters(), torch.empty(0)).device
    calls = 0
    with torch.no_grad(), evaluating(module):
        for shape in shapes:
            inputs = _inputs(module, list(shape))
            inputs.call(module, inputs.random({}, device, seed=0))
            calls += 1
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).synchronize()
    return calls


def _first_layer(module: nn.Module) -> Any:
    return next(
        (part for part in module.modules() if isinstance(part, nn.Embedding | nn.Linear | nn.modules.conv._ConvNd)),
        None,
    )


def _inputs(module: nn.Module, shape: list[Any]) -> Inputs:
    if isinstance(_first_layer(module), nn.Embedding) and len(shape) <= 2:
        specs = [TensorSpec(shape, "int64")]
        if "attention_mask" in inspect.signature(module.forward).parameters:
            specs.append(TensorSpec(shape, "int64", "attention_mask"))
        return Inputs(specs)
    dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
    return Inputs([TensorSpec(shape, type_name(dtype))])


def _from_file(
    module: nn.Module, file: Any, network: str | None, template: Sequence[int | str] | None
) -> list[Sequence[int]]:
    path = absolute(file)
    axes = tuple(size for size in template if isinstance(size, str)) if template else _USUAL_AXES
    rows = [row for row in read_shape_file(path, axes) if row.sizes and network in (None, row.network)]
    names = sorted({row.network for row in rows})
    if len(names) > 1 and type(module).__name__ in names:
        rows = [row for row in rows if row.network == type(module).__name__]
    elif len(names) != 1:
        raise Refused(f"{path} has shapes of {', '.join(names) or 'no such network'}: pick one with network=")
    calls: Counter[tuple[int, ...]] = Counter()
    for row in rows:
        sizes = {"batch": 1, **row.sizes}
        if "sequence" not in sizes and hasattr(_first_layer(module), "in_channels"):
            sizes.setdefault("channels", _first_layer(module).in_channels)
        wanted = template or [axis for axis in _USUAL_AXES if axis in sizes]
        if absent := [size for size in wanted if isinstance(size, str) and size not in sizes]:
            raise Refused(f"{path} has a row with no {absent[0]}")
        calls[tuple(sizes[size] if isinstance(size, str) else size for size in wanted)] += row.calls
    return [shape for shape, _ in calls.most_common()]
