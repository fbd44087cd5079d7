"""Whether a package gave what eager gives, up to rounding.

Every element is compared. An element's error counts relative to its own size plus the size of a typical element, so
neither a masked value of -1e9 nor a value near zero distorts it. A difference of a few rounding steps passes at once.
A larger one passes only if eager itself is that far from a float64 reference.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .call import FallBack
from .forwards import OperatorMode

KEEP = "keep"
# From the highest. Allowing one allows those before it.
_PRECISIONS = (KEEP, "fp16", "bf16", "int8")
# The length of the difference between two outputs, as a share of the length of eager's.
_MAX_ERROR = 0.3
# One number near zero can be off by any share of its size.
FEW_VALUES = 8
_MASKED = 1e8


@dataclass(frozen=True)
class _Limits:
    # An error up to this needs no reference.
    always_passes: float
    # How many times eager's own error a package may have.
    times_eager: float
    # A root mean square error above this fails, unless the package is as exact as eager. In a deep model with
    # 16-bit numbers, eager's own error is above it.
    never_passes: float
    # The relative change to inputs and weights that stands for another order of rounding.
    jitter: float
    # How many times as far from the reference as eager a package may be, and still count as no less exact.
    as_exact: float = 1.0


_LIMITS = {
    torch.float64: _Limits(1e-9, 8, 1e-6, 1e-15),
    torch.float32: _Limits(1e-4, 8, 3e-3, 5e-7),
    torch.float16: _Limits(2e-3, 3, 2e-2, 5e-4, 1.5),
    torch.bfloat16: _Limits(1.6e-2, 3, 4e-2, 4e-3, 1.5),
}
# A GPU's float32 convolutions keep ten bits by default. Only where eager's own error shows that, this allows more.
_TF32 = _Limits(1e-4, 8, 2e-2, 5e-7, 1.5)
# One reference says little about an output of one element, or about a near tie in an argmax.
_JITTERED_REFERENCES = 6
_TYPICAL_SAMPLE = 4096
# A vocabulary's matrix can be a quarter of a model. Its float64 copy is made in parts of this many values.
_LARGE_WEIGHT = 2**20
_MAX_SCORES = 2**24


@dataclass(frozen=True)
class Comparison:
    # The largest relative error.
    difference: float
    problem: str | None = None


def compare_outputs(
    expected: Sequence[torch.Tensor],
    actual: Sequence[torch.Tensor],
    run_eager: Callable[[], Sequence[torch.Tensor]],
    weight_types: set[torch.dtype],
) -> Comparison:
    """`run_eager` gives `expected` again. `weight_types` count because a float32 output may come from float16."""
    if problem := why_other_types(expected, actual):
        return Comparison(math.inf, problem)
    types = weight_types | {tensor.dtype for tensor in expected if tensor.dim()}
    known = [_LIMITS[dtype] for dtype in types if dtype in _LIMITS]
    limits = max(known, key=lambda limits: limits.always_passes, default=_LIMITS[torch.float32])
    if limits is _LIMITS[torch.float32] and any(tensor.is_cuda for tensor in expected):
        limits = _TF32
    errors = [_Error(wanted, got, limits) for wanted, got in zip(expected, actual, strict=True)]
    references = _references(run_eager, limits.jitter)
    while any(error.may_be_rounding() for error in errors) and (reference := next(references, None)):
        for error, tensor in zip(errors, reference, strict=False):
            error.add_reference(tensor)
    largest = max((error.largest for error in errors), default=0.0)
    for index, error in enumerate(errors):
        if problem := error.problem():
            return Comparison(largest, f"output {index} {problem}")
    return Comparison(largest)


def why_other_types(expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]) -> str | None:
    if len(expected) != len(actual):
        return f"it gives {len(actual)} outputs where eager gives {len(expected)}"
    for index, pair in enumerate(zip(expected, actual, strict=True)):
        wanted, got = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in pair)
        if wanted != got:
            return f"output {index} is {got} where eager gives {wanted}"
    return None


class _Error:
    """The difference in one output, and the share of it that rounding explains."""

    def __init__(self, expected: torch.Tensor, actual: torch.Tensor, limits: _Limits) -> None:
        self._limits = limits
        self._shape = expected.shape
        self._is_exact = not (expected.is_floating_point() or expected.is_complex())
        expected, actual = _numbers(expected), _numbers(actual.to(expected.device))
        self._differs = (expected != actual) & ~(expected.isnan() & actual.isnan())
        self._expected = expected[self._differs]
        self.largest = self._mean = self._eager_largest = self._eager_mean = 0.0
        # Whether the package is as near to the first reference as eager is.
        self._is_as_exact: bool | None = None
        if self._is_exact:
            self._is_near_tie = torch.zeros_like(self._expected, dtype=torch.bool)
        elif len(self._expected):
            self._scale = self._expected.abs() + _typical_size(self._expected, expected)
            self._actual = actual[self._differs]
            self.largest, self._mean = self._measure(self._actual)

    def _measure(self, values: torch.Tensor) -> tuple[float, float]:
        relative = ((values - self._expected).abs() / self._scale).nan_to_num(math.inf, math.inf)
        return float(relative.max()), float(relative.square().mean().sqrt())

    def may_be_rounding(self) -> bool:
        return self.problem() is not None and (self._is_as_exact is None or self._mean <= self._limits.never_passes)

    def add_reference(self, reference: torch.Tensor) -> None:
        is_first = self._is_as_exact is None
        self._is_as_exact = bool(self._is_as_exact)
        if reference.shape != self._shape or not len(self._expected):
            return
        values = _numbers(reference)[self._differs]
        if self._is_exact:
            self._is_near_tie |= values != self._expected
            return
        largest, mean = self._measure(values)
        if math.isfinite(largest):
            if is_first:
                own_mean = self._measure(self._expected + self._actual - values)[1]
                self._is_as_exact = own_mean <= self._limits.as_exact * mean
            self._eager_largest, self._eager_mean = max(self._eager_largest, largest), max(self._eager_mean, mean)

    def problem(self) -> str | None:
        if self._is_exact:
            wrong = int((~self._is_near_tie).sum())
            return f"differs from eager in {wrong:,} of its whole numbers" if wrong else None
        limits = self._limits
        allowed = limits.always_passes + limits.times_eager * self._eager_largest
        allowed_mean = min(limits.always_passes + limits.times_eager * self._eager_mean, limits.never_passes)
        if self.largest <= allowed and (self._mean <= allowed_mean or self._is_as_exact):
            return None
        return f"differs from eager by up to {self.largest:.2g} of its size, which rounding does not explain"


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return (tensor.float() if is_half else tensor).detach().flatten()


def _typical_size(differing: torch.Tensor, everything: torch.Tensor) -> float:
    """A median. Masked values can be most of an output, but they are equal in both results, and so not in the first."""
    for values in (differing, everything):
        sizes = values[:: len(values) // _TYPICAL_SAMPLE | 1].abs()
        sizes = sizes[(sizes > 0) & sizes.isfinite()]
        if len(sizes):
            # Eager may give an exact zero where a package gives nearly zero. Then the smallest value sets the scale.
            return float(sizes.median() if values is differing else sizes.min())
    return torch.finfo(torch.float32).eps


def _references(run_eager: Callable[[], Sequence[torch.Tensor]], jitter: float) -> Iterator[Sequence[torch.Tensor]]:
    for seed in range(1 + _JITTERED_REFERENCES):
        try:
            with _InFloat64(jitter if seed else 0.0, seed) as mode, _NoMixedTypes(mode.widen):
                reference = run_eager()
        except torch.OutOfMemoryError as error:
            # That says nothing of the package, and a smaller call may still validate it.
            raise FallBack("too little memory for its comparison with eager") from error
        except (RuntimeError, TypeError, AssertionError):
            # Some operators have no float64 kernel. Without a reference only the smallest errors pass.
            return
        yield reference


class _InFloat64(OperatorMode):
    """Converts each operator's arguments as it runs, so the module is neither changed nor copied."""

    def __init__(self, jitter: float, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._jitter = jitter
        self._generator_on = functools.cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not operator.is_view and operator is not torch.ops.aten.embedding.default:
            args, kwargs = pytree.tree_map(self.widen, (args, kwargs))
        result = operator(*args, **(kwargs or {}))
        # A tensor that the module makes itself, and may write into later.
        return result if operator.is_view else pytree.tree_map(self.widen, result)

    def widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dtype == torch.float64:
            return value
        wide = value.double()
        if not self._jitter:
            return wide
        noise = torch.randn(wide.shape, device=wide.device, generator=self._generator_on(wide.device))
        # Whole numbers may be masks or positions, which are exact.
        return wide.add_(torch.where(wide == wide.round(), 0.0, wide * noise * self._jitter))


class _NoMixedTypes(TorchFunctionMode):
    """Some functions, such as `conv1d`, refuse a float32 weight beside a float64 input before any operator runs."""

    def __init__(self, widen: Callable[[Any], Any]) -> None:
        super().__init__()
        self._widen = widen

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is getattr(torch, "_grouped_mm", None) and args[1].dim() == 3 and args[0].dim() == 2:
            # A mixture of experts. It has no float64 kernel, and only the experts that have rows are converted.
            ends = [0, *(args[2] if len(args) > 2 else kwargs["offs"]).tolist()]
            groups = zip(itertools.pairwise(ends), args[1], strict=True)
            return torch.cat([args[0][start:end] @ matrix for (start, end), matrix in groups if start < end])
        if not args or not isinstance(args[0], torch.Tensor) or args[0].dtype != torch.float64:
            return function(*args, **(kwargs or {}))
        if function is torch.nn.functional.linear and not kwargs and args[1].numel() > _LARGE_WEIGHT:
            rows = max(_LARGE_WEIGHT // args[1].shape[-1], 1)
            # Results that stayed between the freed parts would keep malloc from using their memory again.
            product = args[0].new_empty(*args[0].shape[:-1], len(args[1]))
            for part, target in zip(args[1].split(rows), product.split(rows, -1), strict=True):
                target.copy_(function(args[0], self._widen(part)))
            return product if len(args) < 3 or args[2] is None else product + self._widen(args[2])
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._widen, (args, kwargs))
        if function is torch.nn.functional.scaled_dot_product_attention:
            function = _attention_in_slices
        return function(*args, **(kwargs or {}))


def _attention_in_slices(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False, **rest: Any
) -> torch.Tensor:
    """On a GPU, attention in float64 holds the scores of all its queries at once."""
    attend = torch.nn.functional.scaled_dot_product_attention
    keys = key.shape[-2]
    rows = _MAX_SCORES // max(query.shape[:-2].numel() * keys, 1) + 1
    if rows >= query.shape[-2] or (is_causal and attn_mask is not None):
        return attend(query, key, value, attn_mask, dropout_p, is_causal, **rest)
    if is_causal:
        attn_mask = torch.ones(query.shape[-2], keys, dtype=torch.bool, device=query.device).tril()
    parts = []
    for start in range(0, query.shape[-2], rows):
        part = (..., slice(start, start + rows), slice(None))
        mask = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], keys)[part]
        parts.append(attend(query[part], key, value, mask, dropout_p, **rest))
    return torch.cat(parts, -2)


# The precisions that a package may compute in, and a check that a lower one is not simply broken.
#
# Whether it is good enough is decided over many calls, when it is built: see `measure_agreement`.


def allowed_by(names: Collection[str]) -> tuple[str, ...]:
    """The precisions that these names of `--allow` or `warm.precision` accept, from the highest."""
    lowest = max((_PRECISIONS.index(name) for name in names if name in _PRECISIONS), default=0)
    return _PRECISIONS[: lowest + 1]


def compare_loosely(expected: Sequence[torch.Tensor], actual: Sequence[torch.Tensor]) -> Comparison:
    if problem := why_other_types(expected, actual):
        return Comparison(math.inf, problem)
    errors = []
    for pair in zip(expected, actual, strict=True):
        if pair[0].is_floating_point():
            wanted, got = without_masked_values(*pair)
            error = float((got - wanted).norm() / wanted.norm().clamp(min=1e-30))
            if not math.isfinite(error):
                return Comparison(math.inf, "an output is not finite where eager's is")
            errors.append(error if wanted.numel() >= FEW_VALUES else 0.0)
    # A language model's scores after its very first token can be far off, while its cache and later scores are right.
    typical = statistics.median_high(errors or [0.0])
    if typical > _MAX_ERROR:
        return Comparison(typical, f"its outputs differ from eager's by {typical:.0%} of their size")
    return Comparison(max(errors, default=0.0))


def without_masked_values(expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With zeros where both have a mask's huge value, which would hide every other difference."""
    expected = expected.detach().float()
    actual = actual.detach().float()
    is_masked = (expected.abs() > _MASKED) & (actual * expected.sign() > _MASKED)
    return expected.masked_fill(is_masked, 0), actual.masked_fill(is_masked, 0)
