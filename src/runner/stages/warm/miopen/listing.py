"""The convolution problems of every shape in a plan, from one symbolic trace instead of one trace a shape."""

import functools
import logging
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from runner.backends.rocm.keys import ConvProblem
from runner.backends.rocm.problems import ConvCall, keeps_channels_last, memory_format_of, problem_of
from runner.building.graphs.graph_nodes import Symbols
from runner.errors import Failed, one_line
from runner.formats.files import write_text
from runner.packages.inputs import compile_expressions
from runner.packages.weights import tensor_slots
from runner.process import events
from runner.stages.warm.networks.context import Context
from runner.stages.warm.networks.shapes import Plan, Shape
from runner.stages.warm.result import PROBLEMS_FILE
from runner.workload.networks import Network

_log = logging.getLogger(__name__)
# Up to here, tracing each shape is quicker than one symbolic trace.
_FEW_SHAPES = 8
_CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten._convolution.default)


@dataclass
class Listing:
    # A problem is repeated as often as one call of the network has it.
    problems: dict[Shape, tuple[str, ...]] = field(default_factory=dict)
    # Shapes that could not be traced, with the error.
    errors: dict[Shape, str] = field(default_factory=dict)

    def trace(self, network: Network, plan: Plan, shape: Shape) -> tuple[str, ...] | None:
        try:
            self.problems[shape] = trace_problems(network, plan.named(shape))
        except Exception as error:  # noqa: BLE001 - the user's module may raise anything; the caller reports it
            self.errors[shape] = one_line(error)
        return self.problems.get(shape)

    def distinct(self, shapes: Iterable[Shape]) -> set[str]:
        return {key for shape in shapes for key in self.problems.get(shape, ())}


def list_problems(network: Network, plan: Plan, shapes: Sequence[Shape]) -> Listing:
    """The formulas of one trace are used wherever its guards hold, and elsewhere only after a check by tracing."""
    listing = Listing()
    unlisted = list(shapes)
    formulas = None
    if len(shapes) > _FEW_SHAPES and network.inputs.has_formulas:
        try:
            formulas = _Formulas(network, plan)
        except Exception as error:  # noqa: BLE001 - said to the user, and the slow way gives the same lists
            _log.warning("no symbolic trace of %s", network.name, exc_info=True)
            cause = one_line(error)
            events.say(f"{network.name} cannot be traced with symbolic sizes ({cause}), so each shape is traced")
    if formulas:
        unlisted = []
        alike: dict[tuple[int, ...], list[Shape]] = defaultdict(list)
        for shape in shapes:
            broken = formulas.domain.broken(plan.named(shape))
            (unlisted if broken is None else alike[tuple(broken)]).append(shape)
        for broken_guards, members in alike.items():
            witnesses = {members[0], members[-1]} if broken_guards else set()
            if all(Listing().trace(network, plan, shape) == formulas.keys(shape) for shape in witnesses):
                listing.problems.update((shape, formulas.keys(shape)) for shape in members)
            else:
                unlisted += members
    task = events.Task(f"{network.name}: tracing", len(unlisted)) if len(unlisted) > _FEW_SHAPES else None
    for shape in unlisted:
        listing.trace(network, plan, shape)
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
        self._sizes = compile_expressions(tuple(expressions), network.inputs.axes)
        self.domain = symbols.domain({axis: [1, 2**63, 1] for axis in plan.axes})

    def keys(self, shape: Shape) -> tuple[str, ...]:
        return tuple(map(sys.intern, self._template.format(*self._sizes(*shape)).splitlines()))


def trace_problems(network: Network, sizes: Mapping[str, int]) -> tuple[str, ...]:
    """One shape's keys, from a forward pass on the meta device, which computes nothing."""
    with _attributes_restored(network.module), torch.device("meta") as meta:
        for holder, key in tensor_slots(network.module).values():
            holder[key] = holder[key].to(meta)
        return tuple(problem.key() for problem in _record(network, network.inputs.empty(sizes, meta)))


def _record(network: Network, fakes: Sequence[torch.Tensor]) -> list[Any]:
    with torch.no_grad(), _attributes_restored(network.module), ConvRecorder() as recorder:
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


class ConvRecorder(TorchDispatchMode):
    """Collects `problems`, whose sizes are symbolic if the tensors' are. Under `inference_mode` it would see none."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.problems: list[ConvProblem] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _CONVOLUTIONS and (problem := problem_of(ConvCall(*args[:9]))):
            self.problems.append(problem)
            output = _with_miopens_strides(output, problem)
        elif func is torch.ops.aten.convolution_backward.default:
            _, source, weight, _, *geometry, (wants_input, wants_weight, _) = args
            forward = problem_of(ConvCall(source, weight, None, *geometry))
            if forward and wants_input:
                self.problems.append(forward.in_direction("B" if forward.direction == "F" else "F"))
            if forward and wants_weight:
                self.problems.append(forward.in_direction("W"))
        return output


def _with_miopens_strides(output: torch.Tensor, problem: ConvProblem) -> torch.Tensor:
    """The next convolution's layout follows from these strides, and a traced output has the CPU's."""
    if not keeps_channels_last(torch):
        return output
    if output.dim() == 3:
        return torch.empty_like(output.unsqueeze(2), memory_format=memory_format_of(problem)).squeeze(2)
    return torch.empty_like(output, memory_format=memory_format_of(problem))


def list_all(context: Context, *, beyond_plan: bool) -> tuple[dict[str, Listing], set[str]]:
    """Each network's listing, and the distinct problems of the plans.

    `beyond_plan` also lists all else that the networks can be sent, since earlier runs may have covered some of it.
    """
    listings = {}
    planned = set[str]()
    for network, plan in context.work:
        others = [*plan.calls, *plan.possible_shapes()] if beyond_plan else []
        shapes = list(dict.fromkeys([*plan, *others]))
        listing = listings[network.name] = list_problems(network, plan, shapes)
        planned |= listing.distinct(plan)
        if errors := [listing.errors[shape] for shape in plan if shape in listing.errors]:
            unlisted = f"the problems of {len(errors):,} of {len(plan):,} shapes are not listed"
            context.result.notes.append(f"{network.name}: {unlisted}, because tracing raised {errors[0]}")
    write_text(context.run_dir / PROBLEMS_FILE, "".join(f"{key}\n" for key in sorted(planned)))
    context.result.conv_problems = len(planned) if any(listing.problems for listing in listings.values()) else None
    return listings, planned


def start_listing(context: Context) -> Callable[[], None]:
    """Lists the plans' problems on another core, while this process exports. Returns a function that waits for it."""
    if context.device.backend.is_accelerator:
        # A fork cannot use the accelerator that its parent has opened.
        list_all(context, beyond_plan=False)
        return lambda: None
    forking = multiprocessing.get_context("fork")
    receiving, sending = forking.Pipe(duplex=False)

    def list_in_fork() -> None:
        # The parent's OpenMP threads are not here.
        torch.set_num_threads(1)
        context.result.notes.clear()
        list_all(context, beyond_plan=False)
        sending.send((context.result.conv_problems, context.result.notes))

    process = forking.Process(target=list_in_fork)
    process.start()
    sending.close()

    @functools.cache
    def wait() -> None:
        try:
            context.result.conv_problems, notes = receiving.recv()
        except EOFError:
            raise Failed("listing the convolution problems failed; run.log has the error") from None
        finally:
            process.join()
        context.result.notes += notes

    return wait
