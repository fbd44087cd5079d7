"""Operators whose usual translation to ONNX differs from eager, written with others that do not."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

# Below this, a short series is closer than float32's `log(1 + x)` or `exp(x) - 1`.
_SMALL = 0.03


def why_untested(name: str, arguments: dict[str, Any]) -> str | None:
    """The options of a tested operator on which ONNX has other rules than torch."""
    if name.startswith("adaptive_avg_pool"):
        wanted = arguments["output_size"]
        sizes = arguments["self"].meta["val"].shape[-len(wanted) :]
        divides = (
            type(size) is type(part) is int and size % part == 0 for size, part in zip(sizes, wanted, strict=True)
        )
        return None if all(part == 1 for part in wanted) or all(divides) else "windows of several sizes"
    if "_pool" in name and arguments["ceil_mode"]:
        strides = arguments["stride"] or arguments["kernel_size"]
        has_no_gaps = max(strides) <= min(arguments["kernel_size"]) and not _as_list(arguments["padding"])[0]
        if max(strides) > 1 and not (name.startswith("max") and has_no_gaps):
            return "ceil_mode"
    if arguments.get("divisor_override") or arguments.get("accumulate") or arguments.get("reduce"):
        return "a reduction of its own"
    if name == "pad" and arguments["mode"] == "circular":
        return "circular padding"
    if name in ("upsample_bilinear2d", "upsample_linear1d") and not arguments["align_corners"]:
        factors = arguments.get("scale_factors") or ()
        return None if all(factor == int(factor) for factor in factors) else "a fractional scale"
    if name in ("dropout", "batch_norm") and (arguments.get("train") or arguments.get("training")):
        return None if arguments.get("p") == 0 else "training on"
    return None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list | tuple) else [value]  # type: ignore[return-value]


def is_needed(name: str, arguments: dict[str, Any], node: fx.Node) -> bool:
    if name.startswith("upsample_nearest"):
        return not all(factor in (1, 2, 4, 8) for factor in arguments.get("scale_factors") or [None])
    if name == "sigmoid":
        # In a gate, an error of 1e-7 in a tiny value does no harm, and the engine fuses it with its neighbours.
        return not all(user.target is torch.ops.aten.mul.Tensor for user in node.users)
    if name in ("div", "floor_divide", "remainder", "fmod"):
        return not node.meta["val"].is_floating_point() and name in ("div", "floor_divide")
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
}
