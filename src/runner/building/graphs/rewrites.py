"""Rewriting an exported graph: operators where ONNX differs from eager, and what a GPU and its CUDA graphs need."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from ...packages.engines.cuda_graphs import MAX_GRAPHS, captured_sizes
from ...packages.engines.engine import Profile
from ...packages.engines.onnx_graph import GROUPED_PRODUCT
from ...packages.inputs import KEPT, Domain
from ...packages.kv_cache import PAST
from ..target import Target
from .graph_nodes import arguments_of, is_integer, name_of, values_of

# Below this, a short series is closer than float32's `log(1 + x)` or `exp(x) - 1`.
_SMALL = 0.03
# With more, eager's float32 may put a whole number into the next bin.
_MAX_BINS = 2048
_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.conv1d.default, _aten.conv2d.default, _aten.conv3d.default)
_ACTIVATIONS = {_aten.gelu.default: ("gelu", "none"), _aten.relu.default: ("relu", "")}
_SAME_VALUES = ("alias", "clone", "detach", "lift_fresh_copy")
_COPIES = ("to", "_to_copy")
# A profile reaches this many times beyond the sizes seen. TensorRT sets memory aside for its largest call.
_PROFILE_REACH = 4
_PROFILE_MIN_CONTEXT = 1024


def why_untested(name: str, arguments: dict[str, Any]) -> str | None:
    """The options of a tested operator on which ONNX has other rules than torch."""
    if name.startswith("adaptive_avg_pool"):
        wanted = arguments["output_size"]
        sizes = arguments["self"].meta["val"].shape[-len(wanted) :]
        pairs = zip(sizes, wanted, strict=True)
        divides = (type(size) is type(part) is int and size % part == 0 for size, part in pairs)
        return None if all(part == 1 for part in wanted) or all(divides) else "windows of several sizes"
    if "_pool" in name and arguments["ceil_mode"]:
        strides = arguments["stride"] or arguments["kernel_size"]
        has_no_gaps = max(strides) <= min(arguments["kernel_size"]) and not pytree.tree_leaves(arguments["padding"])[0]
        if max(strides) > 1 and not (name.startswith("max") and has_no_gaps):
            return "ceil_mode"
    if arguments.get("divisor_override") or arguments.get("accumulate") or arguments.get("reduce"):
        return "a reduction of its own"
    if name == "histc":
        source = arguments["self"]
        is_whole = name_of(source) in ("to", "_to_copy") and is_integer(source.args[0])
        has_a_bin_for_each = 1 < arguments["bins"] == arguments["max"] - arguments["min"] + 1 <= _MAX_BINS
        return None if is_whole and has_a_bin_for_each else "bins that are not whole numbers"
    if "grouped_mm" in name:
        rows, weights, offsets, *options = arguments.values()
        is_by_rows = offsets is not None and (rows.meta["val"].dim(), weights.meta["val"].dim()) == (2, 3)
        return None if is_by_rows and not any(options) else "anything but groups of rows"
    if name == "pad" and arguments["mode"] == "circular":
        return "circular padding"
    if name in ("upsample_bilinear2d", "upsample_linear1d") and not arguments["align_corners"]:
        factors = arguments.get("scale_factors") or ()
        return None if all(factor == int(factor) for factor in factors) else "a fractional scale"
    if name in ("dropout", "batch_norm") and (arguments.get("train") or arguments.get("training")):
        return None if arguments.get("p") == 0 else "training on"
    return None


def is_needed(name: str, arguments: dict[str, Any], node: fx.Node) -> bool:
    if name.startswith("upsample_nearest"):
        return not all(factor in (1, 2, 4, 8) for factor in arguments.get("scale_factors") or [None])
    if name == "sigmoid":
        # In a gate, an error of 1e-7 in a tiny value does no harm, and the engine fuses it with its neighbours.
        return not all(user.target is torch.ops.aten.mul.Tensor for user in node.users)
    if name == "div":
        return not node.meta["val"].is_floating_point()
    return True


def _log1p(value: Tensor) -> Tensor:
    series = value * (1 - value * (1 / 2 - value * (1 / 3 - value / 4)))
    return torch.where(value.abs() < _SMALL, series, (1 + value).log())


def _expm1(value: Tensor) -> Tensor:
    series = value * (1 + value * (1 / 2 + value * (1 / 6 + value / 24)))
    return torch.where(value.abs() < _SMALL, series, value.exp() - 1)


def _log_sigmoid(value: Tensor) -> Tensor:
    return value.clamp(max=0) - _log1p((-value.abs()).exp())


def _softplus(value: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(value * beta > threshold, value, -_log_sigmoid(-value * beta) / beta)


def _sigmoid(value: Tensor) -> Tensor:
    """ONNX Runtime's own gives 0 for anything below -18."""
    small = (-value.abs()).exp()
    return torch.where(value >= 0, 1.0, small) / (1 + small)


def _nearest(source: Tensor, sizes: Any, *scales: Any) -> Tensor:
    """Picks each pixel by eager's own formula, in float32. Engines round another way at some sizes."""
    factors: Any = scales[0] if isinstance(scales[0], list | tuple) else [*scales, None][: source.dim() - 2]
    for at, factor in enumerate(factors):
        before = source.shape[2 + at]
        after = sizes[at] if sizes else torch.sym_int(before * factor)
        positions = torch.arange(after, dtype=torch.float32, device=source.device)
        step = 1 / factor if factor else torch.full_like(positions, before) / torch.full_like(positions, after)
        source = source.index_select(2 + at, (positions * step).floor().long().clamp(max=before - 1))
    return source


def _whole_quotient(dividend: Tensor, divisor: Any, rounding_mode: str = "floor") -> Tensor:
    """The exporter divides whole numbers in float32 for `div`."""
    if rounding_mode == "trunc":
        dividend = dividend - dividend.fmod(divisor)
    return torch.ops.aten.floor_divide(dividend, divisor)  # type: ignore[no-any-return]


def _counts(values: Tensor, bins: int, lowest: int, highest: int) -> Tensor:
    numbers = torch.arange(lowest, highest + 1, dtype=values.dtype, device=values.device)
    return (values.reshape(-1, 1) == numbers).to(values.dtype).sum(0)


def _grouped_product(rows: Tensor, weights: Tensor, ends: Tensor, *_: None) -> Tensor:
    """A node that `Editor.split_experts` replaces."""
    sizes = ends.long() - torch.nn.functional.pad(ends.long()[:-1], (1, 0))
    shape = (rows.shape[0], weights.shape[2])
    return torch.onnx.ops.symbolic(f"::{GROUPED_PRODUCT}", (rows, weights, sizes), dtype=rows.dtype, shape=shape)


def attention_bias(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What to add to the scores, and which rows have a key. Eager gives zeros for a row without any."""
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)
    has_key = (mask > -math.inf).any(-1, keepdim=True)
    return torch.where(has_key, mask, 0.0).to(dtype), has_key


def attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Any, _: float, is_causal: bool, scale: Any, shares_heads: bool
) -> tuple[Tensor, Tensor]:
    """The result, and the scores before any mask."""
    query = query * (query.shape[-1] ** -0.5 if scale is None else scale)
    scores = masked = _by_groups(query, key.transpose(-2, -1), shares_heads)
    if is_causal:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        masked = scores.masked_fill(rows[:, None] < columns, -math.inf)
    if bias is None:
        return _by_groups(masked.softmax(-1), value, shares_heads), scores
    return torch.where(bias[1], _by_groups((masked + bias[0]).softmax(-1), value, shares_heads), 0.0), scores


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float, _: bool, scale: Any, __: bool
) -> Tensor:
    batch, heads, tokens, width = query.shape
    groups = key.shape[1]
    rows = query.reshape(batch, groups, heads // groups * tokens, width)
    # One mask usually serves all heads, and then all groups.
    masks = 1 if mask.dim() < 3 or mask.shape[-3] == 1 else groups
    mask = mask.expand(batch, masks * heads // groups, tokens, key.shape[2])
    mask = mask.reshape(batch, masks, heads // groups * tokens, key.shape[2])
    result = torch.nn.functional.scaled_dot_product_attention(rows, key, value, mask, dropout, scale=scale)
    return result.reshape(batch, heads, tokens, value.shape[-1])


def _by_groups(rows: Tensor, matrices: Tensor, shares_heads: bool) -> Tensor:
    """The heads that share a matrix become more rows, so that no key or value is repeated."""
    if not shares_heads:
        return rows @ matrices
    *batch, heads, tokens, width = rows.shape
    grouped = rows.reshape(*batch, matrices.shape[-3], heads // matrices.shape[-3] * tokens, width)
    return (grouped @ matrices).reshape(*batch, heads, tokens, matrices.shape[-1])


def has_no_tie(source: Tensor, chosen: Tensor, dimension: int) -> Tensor:
    """Among the chosen values, and between the last of them and those left out."""
    ordered = chosen.sort(dimension).values
    differ = ordered != ordered.roll(1, dimension)
    differ = differ.narrow(dimension, 1, ordered.shape[dimension] - 1)
    ends = (ordered.narrow(dimension, at, 1) for at in (0, ordered.shape[dimension] - 1))
    counts = [(source == end).float().sum(dimension) for end in ends]
    return differ.all() & (counts[0] + counts[1] == 2).all()


REWRITES: dict[str, Callable[..., Any]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "log_sigmoid": _log_sigmoid,
    "softplus": _softplus,
    "sigmoid": _sigmoid,
    "upsample_nearest1d": _nearest,
    "upsample_nearest2d": _nearest,
    "div": _whole_quotient,
    "histc": _counts,
    "_grouped_mm": _grouped_product,
    "transformers.grouped_mm_fallback": _grouped_product,
}


# Changes to an exported graph that make its CPU code faster.
#
# Inductor does such things itself only when it may freeze the weights into the package. Here the weights stay the
# caller's, so whatever is derived from them is computed in the graph, on each call.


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
    tensors = (weight_scale, shift, mean, variance)
    if not all(isinstance(part, fx.Node) and part.op == "placeholder" for part in tensors):
        return
    source, weight, bias, *rest = (*conv.args, None) if len(conv.args) == 2 else conv.args
    call = norm.graph.call_function
    with norm.graph.inserting_before(conv):
        inverse_root = call(_aten.rsqrt.default, (call(_aten.add.Tensor, (variance, epsilon)),))
        scale = call(_aten.mul.Tensor, (weight_scale, inverse_root))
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
    join.target = _aten.contiguous.default
    join.args = (joined,)


def _fuse_activation(activation: Any) -> None:
    """Have oneDNN apply the activation while the convolution's output is still in the cache."""
    conv = activation.args[0]
    if conv.target is not _aten.conv2d.default or len(conv.users) > 1 or conv.kwargs or activation.kwargs:
        return
    if conv.meta["val"].dtype != torch.float32 or not _is_plain(conv.meta["val"]):
        return
    source, weight, bias, *geometry, groups = arguments_of(conv).values()
    stride, padding, dilation = (list(pair) * (2 // len(pair)) for pair in geometry)
    name, algorithm = _ACTIVATIONS[activation.target]
    arguments: tuple[Any, ...] = (source, weight, bias, padding, stride, dilation, groups, name, [], algorithm)
    with activation.graph.inserting_before(conv):
        fused = activation.graph.call_function(torch.ops.mkldnn._convolution_pointwise.default, arguments)
    # The fused operator's output is channels-last, which a later `view` must not see.
    activation.target = _aten.contiguous.default
    activation.args = (fused,)
    activation.graph.erase_node(conv)


def _pool_late(pool: Any) -> None:
    """By then a convolution has had the padded input written out. Any earlier, each pooled value pads for itself."""
    last = pool
    while last.next not in pool.users:
        last = last.next
        if last.is_impure():
            return
    last.append(pool)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Contiguous, judged without adding a guard on a symbolic size."""
    return isinstance(tensor.stride(-1), int) and tensor.stride(-1) == 1


def move_constants(program: torch.export.ExportedProgram, device: torch.device) -> dict[str, torch.Tensor]:
    """Puts the host's constants on the device if the graph only copies them there, and returns the originals.

    Inductor would make a constant of its own from each, which no server could bind. A capture allows no such copy.
    """
    nodes = {node.name: node for node in program.graph.nodes}
    originals = {}
    for spec in program.graph_signature.input_specs:
        node: Any = nodes[spec.arg.name]
        if not spec.target or not node.users or not values_of(node) or node.meta["val"].device == device:
            continue
        on_host = _before_the_copy(node, device)
        if not on_host:
            continue
        for step in on_host:
            with step.meta["val"].fake_mode:
                step.meta["val"] = step.meta["val"].to(device)
            for user in [user for user in step.users if name_of(user) == "_assert_tensor_metadata"]:
                program.graph.erase_node(user)
        # `to` no longer makes a copy, and the module may write into what it gets.
        for user in list(node.users):
            with program.graph.inserting_before(user):
                copy = program.graph.call_function(torch.ops.aten.clone.default, (node,))
            with node.meta["val"].fake_mode:
                copy.meta["val"] = node.meta["val"].clone()
            user.replace_input_with(node, copy)
        holder: Any = program.state_dict if spec.target in program.state_dict else program.constants
        originals[spec.target] = holder[spec.target]
        holder[spec.target] = holder[spec.target].to(device)
    program.graph_module.recompile()
    return originals


def _before_the_copy(node: fx.Node, device: torch.device) -> list[Any]:
    """This node and those that only pass its values on. Empty if anything but a copy to the device uses them."""
    found = [node]
    for user in node.users:
        if name_of(user) in (*_SAME_VALUES, *_COPIES) and user.args[0] is node:
            is_copy = values_of(user)[0].device == device
            later = [] if is_copy or name_of(user) in _COPIES else _before_the_copy(user, device)
            if not is_copy and not later:
                return []
            found += later
        elif name_of(user) != "_assert_tensor_metadata":
            return []
    return found


def why_not_capturable(program: torch.export.ExportedProgram, target: Target) -> str | None:
    """A capture records the GPU's work. What the host computes from anything but sizes would be frozen in it."""
    for node in program.graph.nodes:
        if name_of(node) in ("item", "_local_scalar_dense") or any(map(free_unbacked_symbols, values_of(node))):
            return f"it waits for values from the GPU, in {name_of(node)}"
        devices = {value.device for value in values_of(node)}
        if node.op == "placeholder" and node.users and devices - {target.device}:
            return "it computes with a tensor that is not on the GPU"
        given = [value for source in node.all_input_nodes for value in values_of(source)]
        # A number from the host is passed to a kernel by value.
        sources = {value.device for value in given if value.dim() or name_of(node) in (*_COPIES, "copy")}
        if name_of(node) and devices and len(devices | sources) > 1:
            return f"it moves values between the host and the GPU, in {name_of(node)}"
    return why_sizes_cannot_be_captured(target)


def why_sizes_cannot_be_captured(target: Target) -> str | None:
    if PAST in target.ranges and not target.inputs.takes_padding:
        return "its cache cannot be padded, because its calls have no position_ids or no attention_mask"
    graphs = {tuple(sizes.values()) for shape in target.shapes if (sizes := captured_sizes(target.named(shape)))}
    if target.origin.can_stay_eager and len(graphs) > MAX_GRAPHS:
        return f"its calls have {len(graphs):,} sizes, and a package keeps {MAX_GRAPHS} graphs"
    return None


def profile_of(target: Target, domain: Domain, *, has_range: bool) -> tuple[Profile, list[str]]:
    """With its limits, as conditions for the package's domain. Each of its calls is one that the graph can take."""
    typical = target.named(target.typical_shape)
    smallest = dict(typical)
    largest = dict(typical)
    for axis, (lowest, highest, step) in target.ranges.items() if has_range else ():
        seen = [target.named(shape)[axis] for shape in target.shapes]
        reach = min(max(_PROFILE_REACH * max(seen), _PROFILE_MIN_CONTEXT * (axis == PAST)), highest)
        powers = [size for size in (2**power for power in range(reach.bit_length())) if size > max(seen)]
        larger = [reach // step * step, *reversed(powers), max(seen)]
        for end, sizes in ((smallest, [lowest, min(seen)]), (largest, larger)):
            end[axis] = next((size for size in sizes if domain.broken({**end, axis: size}) is not None), end[axis])
    ends = (smallest, typical, largest)
    profile = Profile(*([spec.shape_for({**sizes, KEPT: 1}) for spec in target.inputs.of_code] for sizes in ends))
    return profile, [f"{smallest[axis]} <= a{at} <= {largest[axis]}" for at, axis in enumerate(target.ranges)]
