"""The convolution problems of every shape in a plan, from one symbolic trace instead of one trace a shape."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils import _pytree as pytree

from runner.errors import one_line
from runner.process import events
from runner.serving.domain import compile_expressions
from runner.serving.weights import tensor_slots
from runner.stages.warm.convolutions.recorder import ConvRecorder
from runner.stages.warm.shapes.plan import Plan, Shape
from runner.tuning.graphs.symbolic import Symbols
from runner.workload.networks import Network

_log = logging.getLogger(__name__)
# Up to here, tracing each shape is quicker than one symbolic trace.
_FEW_SHAPES = 8


@dataclass
class Listing:
    # A problem is repeated as often as one call of the network has it.
    problems: dict[Shape, tuple[str, ...]] = field(default_factory=dict)
    # Shapes that could not be traced, with the error.
    errors: dict[Shape, str] = field(default_factory=dict)


def list_problems(network: Network, plan: Plan, shapes: Sequence[Shape]) -> Listing:
    """The formulas of one trace are used wherever its guards hold, and elsewhere only after a check by tracing."""
    listing = Listing()
    unlisted = list(shapes)
    formulas = _formulas(network, plan) if len(shapes) > _FEW_SHAPES and network.inputs.has_formulas else None
    if formulas:
        unlisted = []
        alike: dict[tuple[int, ...], list[Shape]] = defaultdict(list)
        for shape in shapes:
            broken = formulas.domain.broken(plan.named(shape))
            (unlisted if broken is None else alike[tuple(broken)]).append(shape)
        for broken_guards, members in alike.items():
            witnesses = {members[0], members[-1]} if broken_guards else set()
            if all(_try_trace(network, plan, shape) == formulas.keys(shape) for shape in witnesses):
                listing.problems.update((shape, formulas.keys(shape)) for shape in members)
            else:
                unlisted += members
    task = events.Task(f"{network.name}: tracing", len(unlisted)) if len(unlisted) > _FEW_SHAPES else None
    for shape in unlisted:
        traced = _try_trace(network, plan, shape)
        if isinstance(traced, str):
            listing.errors[shape] = traced
        else:
            listing.problems[shape] = traced
        if task:
            task.advance()
    return listing


class _Formulas:
    """Each problem's key as a template, with one compiled function for all the sizes that go into them."""

    def __init__(self, network: Network, plan: Plan) -> None:
        mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        examples = network.inputs.empty(plan.named(plan.widest_typical()), network.device)
        fakes = []
        for spec, example in zip(network.inputs.tensors, examples, strict=True):
            dynamic = [DimDynamic.DYNAMIC if isinstance(size, str) else DimDynamic.STATIC for size in spec.shape]
            fakes.append(mode.from_tensor(example, symbolic_context=StatelessSymbolicContext(dynamic)))
        # Without the Python dispatcher, composite operators fix every size that they read.
        with mode, enable_python_dispatcher():
            problems = _record(network, fakes)
        symbols = Symbols(network.inputs, fakes)
        expressions: dict[str, int] = {}

        def placeholder(size: Any) -> Any:
            if not isinstance(size, torch.SymInt):
                return size
            return f"{{{expressions.setdefault(symbols.python(size), len(expressions))}}}"

        self._template = "\n".join(pytree.tree_map(placeholder, problem).key() for problem in problems)
        self._sizes = compile_expressions(list(expressions), network.inputs.axes)
        self._interned: dict[str, str] = {}
        self.domain = symbols.domain({axis: [1, 2**63, 1] for axis in plan.axes})

    def keys(self, shape: Shape) -> tuple[str, ...]:
        keys = self._template.format(*self._sizes(*shape)).splitlines()
        return tuple(map(self._interned.setdefault, keys, keys))


def _formulas(network: Network, plan: Plan) -> _Formulas | None:
    try:
        return _Formulas(network, plan)
    except Exception as error:  # noqa: BLE001 - said to the user, and the slow way gives the same lists
        _log.warning("no symbolic trace of %s", network.name, exc_info=True)
        events.say(f"{network.name} cannot be traced with symbolic sizes ({one_line(error)}), so each shape is traced")
        return None


def _try_trace(network: Network, plan: Plan, shape: Shape) -> tuple[str, ...] | str:
    """The shape's keys, or the error that the network raised."""
    try:
        return trace_problems(network, plan.named(shape))
    except Exception as error:  # noqa: BLE001 - the user's module may raise anything; the caller reports it
        return one_line(error)


def trace_problems(network: Network, sizes: Mapping[str, int]) -> tuple[str, ...]:
    """One shape's keys, from a forward pass on the meta device, which computes nothing."""
    with _attributes_restored(network.module), torch.device("meta") as meta:
        for holder, key in tensor_slots(network.module).values():
            holder[key] = holder[key].to(meta)
        return tuple(problem.key() for problem in _record(network, network.inputs.empty(sizes, meta)))


def _record(network: Network, fakes: Sequence[torch.Tensor]) -> list[Any]:
    with (
        torch.no_grad(),
        _attributes_restored(network.module),
        ConvRecorder() as recorder,
    ):
        network.inputs.call(network.module, fakes)
    return list(recorder.problems)


@contextmanager
def _attributes_restored(module: torch.nn.Module) -> Iterator[None]:
    """A module that caches a tensor between calls must not keep one from a trace."""
    holders = [vars(part) for part in module.modules()]
    # These hold the parameters and the buffers, and any cache by size.
    holders += [value for holder in holders for value in holder.values() if isinstance(value, dict)]
    saved = [(holder, dict(holder)) for holder in holders]
    try:
        yield
    finally:
        for holder, before in saved:
            holder.clear()
            holder.update(before)
