"""What a package is asked for: by a job that describes a network, or by `warm_program` for a recorded module."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from ..packages import outputs
from ..packages.accuracy import KEEP
from ..packages.call import Arguments, autocast
from ..packages.engines.engine import Engine
from ..packages.forwards import OperatorMode
from ..packages.inputs import Inputs, work_of
from ..packages.kv_cache import PAST

T = TypeVar("T")
# One size for each of the inputs' axes.
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Origin:
    """All that differs between a network that a job describes and a module that a program has called."""

    # As the manifest has it. `runner.load` takes only a job's packages.
    name: str
    # Whether a call may update the module's buffers, or write into its only input.
    may_change_tensors: bool
    # Whether the range reaches beyond the known shapes, and perhaps beyond what the module takes.
    range_is_guessed: bool
    # Whether it is no failure if the module, or its large calls, get no package.
    can_stay_eager: bool
    # Whether the thread count is the one that the package will run with. The fastest engine depends on that.
    has_own_threads: bool


JOB = Origin("job", may_change_tensors=True, range_is_guessed=False, can_stay_eager=False, has_own_threads=False)
PROGRAM = Origin("program", may_change_tensors=False, range_is_guessed=True, can_stay_eager=True, has_own_threads=True)


@dataclass(frozen=True)
class TimedCall:
    tensors: list[torch.Tensor]
    # The share of eager's time that it stands for.
    weight: float


@dataclass(frozen=True)
class Target:
    name: str
    module: nn.Module
    inputs: Inputs
    device: torch.device
    # For each axis: the lowest size, the highest, and the number that every size is a multiple of.
    ranges: dict[str, list[int]]
    typical_shape: Shape
    # The shapes that are known to come, and those of them that must be compared with eager.
    shapes: list[Shape]
    shapes_to_validate: list[Shape]
    timed_calls: list[TimedCall]
    # The arguments of a call with these tensors.
    arguments: Callable[[Sequence[torch.Tensor]], Arguments]
    # Those that can build here, in the order in which they do, and all that were asked for.
    engines: Sequence[Engine] = ()
    engine_names: Sequence[str] = ()
    min_speedup: float = 0
    seed: int = 0
    # The inputs of real calls. They may be private, so nothing stores them.
    real_inputs: list[list[torch.Tensor]] = field(default_factory=list)
    # More of them, on which the error of a lower precision is measured.
    sampled: list[list[torch.Tensor]] = field(default_factory=list)
    # Other calls that the package should take: with an empty key-value cache, or without a cache or a mask.
    variants: list[Arguments] = field(default_factory=list)
    # For speculative decoding: the tokens of each call of some recorded requests. None if it is turned off.
    texts: list[list[list[int]]] | None = None
    origin: Origin = JOB
    autocast: str | None = None
    gradients: bool = False
    allowed_precision: str = KEEP
    shares_weights: bool = False
    # The manifest's fields that only the caller knows.
    manifest_fields: dict[str, Any] = field(default_factory=dict)
    # Runs before the full validation of a build.
    before_validating: Callable[[], None] = lambda: None

    @property
    def entry(self) -> str:
        return str(self.manifest_fields.get("entry", "forward"))

    @property
    def eager(self) -> Callable[..., Any]:
        return functools.partial(getattr(type(self.module), self.entry), self.module)

    def autocasting(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.autocast) if self.autocast else nullcontext()

    def call(self, tensors: Sequence[torch.Tensor]) -> outputs.Result:
        with self.autocasting():
            return outputs.result_of(self.eager, *self.arguments(tensors))

    def named(self, shape: Shape) -> dict[str, int]:
        return dict(zip(self.ranges, shape, strict=True))

    def input_elements(self, shape: Shape) -> int:
        """A better measure of a call's work than the product of its axes, of which one may be only a mask's."""
        return sum(math.prod(spec.shape_for(self.named(shape))) for spec in self.inputs.tensors)

    def work(self, shape: Shape) -> int:
        return work_of(self.named(shape))

    def shape_of(self, tensors: Sequence[torch.Tensor]) -> Shape:
        sizes = self.inputs.sizes_of(tensors, self.device)
        assert not isinstance(sizes, str), sizes
        return tuple(sizes[axis] for axis in self.ranges)

    def example(self, shape: Shape) -> list[torch.Tensor]:
        """New inputs of this shape: a recorded call's values, cut or repeated, or else random ones."""
        if not self.real_inputs:
            return self.inputs.random(self.named(shape), self.device, self.seed)
        # A prompt has no values for the cache.
        complete = [tensors for tensors in self.real_inputs if all(tensor.numel() for tensor in tensors)]
        nearest = min(complete, key=lambda tensors: abs(math.prod(self.shape_of(tensors)) - math.prod(shape)))
        wanted = self.inputs.empty(self.named(shape), torch.device("meta"))
        return [_resized(tensor, empty.shape) for tensor, empty in zip(nearest, wanted, strict=True)]

    def traced_shape(self) -> Shape:
        """A typical one. Tracing would fix a size of 1, so such an axis gets its next size."""
        sizes = zip(self.typical_shape, self.ranges.values(), strict=True)
        return tuple(min(max(size, 2 * step), highest) for size, (_, highest, step) in sizes)

    def shape_beside(self, shape: Shape) -> Shape:
        """One step away on each axis that has more than one size. A larger size may be more than the module takes."""
        sizes = zip(shape, self.ranges.values(), strict=True)
        return tuple(size - step if size > low else min(size + step, high) for size, (low, high, step) in sizes)

    def checking_indices(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.device.type == "cpu" else CheckedIndices()  # type: ignore[no-untyped-call]

    def expected_build_s(self, engine: Engine) -> float:
        # With a cache, each layer has more operators, and their sizes are sums.
        tensors = len(self.module.state_dict()) * (3 if PAST in self.ranges else 1)
        return engine.build_s + engine.build_per_tensor_s * tensors


class CheckedIndices(OperatorMode):
    """Raises for an index out of range, as the CPU does. On a GPU, the kernel would end the program's CUDA context."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__.strip("_")
        indexed = []
        if name == "embedding":
            indexed = [(args[1], 0, len(args[0]))]
        elif name in ("index", "index_put", "index_put_impl"):
            dimension = 0
            for index in args[1]:
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                if index is not None and not is_mask:
                    indexed.append((index, -args[0].shape[dimension], args[0].shape[dimension]))
                dimension += index.dim() if is_mask else 1
        elif name.startswith(("gather", "index_", "scatter")) and args[0].dim():
            indexed = [(args[2], 0, args[0].shape[args[1]])]
        for index, lowest, end in indexed:
            if index.numel() and not lowest <= int(index.min()) <= int(index.max()) < end:
                raise IndexError(f"index out of range in {name}")
        return operator(*args, **(kwargs or {}))


def _resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    for dimension, size in enumerate(shape):
        tensor = tensor.index_select(dimension, torch.arange(size, device=tensor.device) % tensor.shape[dimension])
    return tensor.clone()


def timed(device: torch.device, call: Callable[[], T]) -> tuple[T, float]:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    value = call()
    synchronize(device)
    return value, time.perf_counter() - start


class Budget:
    """`warm.budget_s`: the time that the warming itself may take."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._started = self._asked = 0.0
        self.used_up = False

    def allows(self, expected_s: float) -> bool:
        """Whether a piece of work would end in time. The clock starts at the first call, after the set-up."""
        fits = self.has_room_for(expected_s)
        self.used_up |= not fits
        return fits

    def has_room_for(self, expected_s: float) -> bool:
        """The same for work that is optional, so that a run without it is still complete."""
        self._asked = time.monotonic()
        self._started = self._started or self._asked
        return self._seconds is None or time.monotonic() - self._started + expected_s <= self._seconds

    def refund(self) -> None:
        """Give back the time since the last `allows`. That work was cached, and must not use up the budget."""
        self._started += time.monotonic() - self._asked
