"""Exporting a module for its whole range, and building that with an engine into a package that holds no tensors."""

import dataclasses
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from ...errors import CannotPackage, Failed, one_line
from ...formats.files import hash_path
from ...packages import kv_cache, outputs, weights
from ...packages.accuracy import KEEP
from ...packages.cache_storage import Appending
from ...packages.engines import operators
from ...packages.engines.engine import BuildOptions, Engine
from ...packages.engines.registry import ENGINE_NAMES, engine_named
from ...packages.guards.tracing.frames import origin_of
from ...packages.guards.watch import address_of
from ...packages.inputs import Domain
from ...packages.manifest import CAPTURED, PLAIN, Manifest, machine_fingerprint
from ...packages.remembered import AnyOtherSize
from ...runtime.code import literal_digest
from .. import decoders
from ..target import Target
from ..trial_calls import Behaviour
from . import rewrites, safe_graph
from .graph_nodes import Symbols, inputs_of

_aten = torch.ops.aten
# The engines share a graph, so it checks for the lowest limit.
_INTEGER_LIMIT = min(filter(None, (engine_named(name).integer_limit for name in ENGINE_NAMES)))
_OTHER_BRANCH = "the call takes another branch than the package"


class CannotExport(CannotPackage):
    """Its own call may still be captured."""


class Branches(TorchFunctionMode):
    """A library's `if` on the value of a tensor, as in dynamic RoPE: the graph has one branch, and checks for it.

    First it watches real calls. In a trace, it then answers each `if` that has always gone the same way.
    """

    def __init__(self) -> None:
        super().__init__()
        self._outcomes: dict[Any, set[bool]] = defaultdict(set)
        self.checks = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__bool__:
            return function(*args, **(kwargs or {}))
        frame: Any = sys._getframe()
        while frame.f_code.co_name == "__torch_function__":
            frame = frame.f_back
        outcomes = self._outcomes[frame.f_code, frame.f_lasti]
        (condition,) = args
        if not is_fake(condition):
            outcomes.add(bool(condition))
        # A user's own branch is more likely to go both ways, and each call on the other would be computed twice.
        elif len(outcomes) == 1 and origin_of(frame.f_code, frame.f_globals) != "user":
            (outcome,) = outcomes
            # Without a message, export would remove it as dead code.
            torch._assert_async(condition.bool() == outcome, _OTHER_BRANCH)
            self.checks += 1
            return outcome
        return bool(condition)


class _Flat(torch.nn.Module):
    """The module as a function that changes nothing. `Manifest` describes its inputs and outputs."""

    def __init__(self, module: torch.nn.Module, run: Callable[[Any], list[torch.Tensor]]) -> None:
        super().__init__()
        self.network = module
        # A function, because export would look for tensors in any other attribute.
        self._run = run

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self._run(tensors)


def _call(target: Target, behaviour: Behaviour, passed_through: dict[int, int], tensors: Any) -> list[torch.Tensor]:
    """It fills in `passed_through`. An engine would copy those outputs, such as an encoder's keys in each step."""
    inputs = list(tensors[: len(target.inputs.of_code)])
    state = tensors[len(inputs) :]
    if behaviour.writes_input:
        inputs = [inputs[0].clone()]
    decoders.tie_sizes(target, inputs)
    slots = behaviour.state_slots()
    with ExitStack() as undo:
        for (holder, key), tensor in zip(slots, state, strict=True):
            undo.callback(holder.update, {key: holder[key]})
            holder[key] = tensor.clone()
        # Sizes and values are symbols here, so this shows an assignment that changes something only for other inputs.
        with behaviour.log.expecting_no_change() as changed, behaviour.forgetting():
            stand_ins = [(one, behaviour.log.values[one.owner], AnyOtherSize()) for one in behaviour.remembered]
            for remembered, owner, size in stand_ins:
                setattr(owner, remembered.key, size)
            if target.inputs.appends_in_place:
                with target.autocasting():
                    _, results, grown = Appending(target.inputs, inputs).call(target.eager, target.arguments)
                passed_through.update(grown)
            else:
                results = outputs.flatten(target.call(inputs))
            for remembered, owner, size in stand_ins:
                size.check(getattr(owner, remembered.key), remembered.key)
                results += remembered.values(owner)
        if changed:
            raise CannotPackage(f"it changes its own state: each call sets {changed[0]} from its inputs")
        results += [holder[key] for holder, key in slots]
    if behaviour.writes_input:
        results.append(inputs[0])
    else:
        positions = {id(tensor): position for position, tensor in enumerate(inputs)}
        returned = enumerate(results[: behaviour.output_count])
        passed_through.update({at: positions[id(tensor)] for at, tensor in returned if id(tensor) in positions})
        results = [tensor for position, tensor in enumerate(results) if position not in passed_through]
    # `building/graphs/safe_graph.py` puts the flags of its checks here.
    return [*results, torch.ones(1, device=target.device)]


@dataclasses.dataclass
class _Graph:
    program: ExportedProgram
    checks: list[str]
    used_directly: list[int]
    seconds: float


class Export:
    """Raises `CannotPackage` if no engine could build the module."""

    def __init__(self, target: Target, behaviour: Behaviour) -> None:
        if behaviour.foreign:
            raise CannotExport(behaviour.foreign)
        self._target = target
        self._behaviour = behaviour
        # The ONNX engines share a graph, and the others have their own. Each is changed in place.
        self._graphs: dict[str, _Graph | Exception] = {}
        self._passed_through: dict[int, int] = {}
        self._moved: dict[str, torch.Tensor] = {}
        started = time.perf_counter()
        self._branches = Branches()
        # In any other graph for a GPU, a failed check would end the program's CUDA context.
        if behaviour.reads_values and (target.device.type == "cpu" or target.inputs.takes_padding):
            with self._branches:
                for tensors in target.real_inputs:
                    target.call(tensors)
        self._unchanged: ExportedProgram | None = self._export()
        self._export_s = time.perf_counter() - started
        self.can_speculate = decoders.treats_tokens_alike(self._unchanged, target)
        self.why_not_capturable = rewrites.why_not_capturable(self._unchanged, target)

    def build(self, engine: Engine, folder: Path, precision: str = KEEP) -> Manifest:
        """Writes the code into `folder`. The manifest is for the caller to write, once the code is validated."""
        if engine.captured == "always" and self.why_not_capturable:
            raise Failed(self.why_not_capturable)
        target = self._target
        graph = self._graph_for(engine)
        program = graph.program
        earlier_s = graph.seconds + engine.reused_s(graph.program)
        started = time.perf_counter()
        profile = None
        limits: list[str] = []
        if engine.sizes != "any":
            profile, limits = rewrites.profile_of(target, self._domain(program), has_range=engine.sizes == "range")
        written = tuple(decoders.appends_in(program, target.inputs.stored))
        options = BuildOptions(precision, target.device, profile, written)
        constants = engine.build(program, folder / engine.code_file, options)
        bindings, literals = self._sources(program, constants)
        bound = [self._behaviour.log.values[position] for position in bindings.values()]
        ignored = () if engine.integer_limit else (operators.LARGE_INTEGER,)
        # After the build, in which Inductor makes more assumptions.
        domain = self._domain(program)
        domain.required += limits
        if engine.holds_all_scores:
            domain.required += decoders.limit_on_scores(target)
        return dataclasses.replace(
            self._behaviour.manifest(),
            engine=engine.name,
            strategy=CAPTURED if engine.captured == "always" else PLAIN,
            precision=precision,
            weights_digest=None if precision == KEEP else weights.digest(bound),
            fingerprint=machine_fingerprint(target.device, engine.name),
            domain=domain,
            bindings=bindings,
            literals=literals,
            moved=[name for name in constants if name in self._moved],
            infinite=[name for name in constants if _is_unbounded(_constant(program, name))],
            checks=[None if reason in ignored else reason for reason in graph.checks],
            passed_through=sorted(self._passed_through.items()),
            used_directly=graph.used_directly,
            output_orders=self._orders,
            checksums={path.name: hash_path(path) for path in sorted(folder.iterdir())},
            build_s=earlier_s + time.perf_counter() - started,
        )

    def _domain(self, program: ExportedProgram) -> Domain:
        fakes = [node.meta["val"] for node in inputs_of(program)]
        return Symbols(self._target.inputs, fakes[: len(self._target.inputs.tensors)]).domain(self._target.ranges)

    def _graph_for(self, engine: Engine) -> _Graph:
        if engine.graph not in self._graphs:
            program = self._unchanged or self._export()
            self._unchanged = None
            started = time.perf_counter()
            try:
                changes = self._make_safe(program, engine)
                self._graphs[engine.graph] = _Graph(program, *changes, self._export_s + time.perf_counter() - started)
            except Failed as error:
                self._graphs[engine.graph] = error
        graph = self._graphs[engine.graph]
        if isinstance(graph, Exception):
            raise graph
        return graph

    def _make_safe(self, program: ExportedProgram, engine: Engine) -> tuple[list[str], list[int]]:
        """Returns the checks that it has added, and the manifest's `used_directly`."""
        inputs = self._target.inputs
        appends = decoders.appends_in(program, inputs.stored)
        # These rows are ours, and their indices need no check.
        for node in appends.values():
            node.meta[safe_graph.TRUSTED] = True
        graph = safe_graph.SafeGraph(program)
        if engine.graph == "onnx":
            safe_graph.make_safe_for_onnx(graph, self._maybe_infinite(program), _INTEGER_LIMIT)
            return graph.finish(), []
        is_on_cpu = self._target.device.type == "cpu"
        graph.share_heads()
        used_directly = decoders.read_in_storage_order(graph, inputs, appends) if inputs.takes_padding else []
        if not is_on_cpu or inputs.takes_padding:
            graph.pack_heads()
            graph.allow_other_strides()
        if engine.graph == "compiled":
            safe_graph.make_safe_for_inductor(graph, self._maybe_infinite(program), is_on_cpu=is_on_cpu)
        # On a GPU a bad index ends eager's context too, and a check makes each call wait. But a decode step waits
        # anyway, and may be started with guessed tokens, or before its guards are checked.
        if inputs.takes_padding or (engine.graph == "compiled" and is_on_cpu):
            for node in list(program.graph.nodes):
                graph.check_arguments(node)
        checks = graph.finish()
        if engine.graph == "compiled" and is_on_cpu:
            rewrites.speed_up_for_cpu(program)
        for node in appends.values():
            node.target = _aten.index_put_.default
        program.graph_module.recompile()
        return checks, used_directly

    def _maybe_infinite(self, program: ExportedProgram) -> set[str]:
        signature = program.graph_signature
        constants = {spec.arg.name: _constant(program, spec.target) for spec in signature.input_specs if spec.target}
        infinite = {name for name, tensor in constants.items() if _is_unbounded(tensor)}
        for tensors in self._target.real_inputs:
            given = zip(signature.user_inputs, tensors, strict=False)
            infinite.update(str(name) for name, tensor in given if _is_unbounded(tensor))
        # To check a cache's values would double the memory that a step reads. What is made of them is checked instead.
        inputs = zip(signature.user_inputs, self._target.inputs.tensors, strict=False)
        infinite.update(str(name) for name, spec in inputs if kv_cache.is_cache_tensor(spec.name))
        if not self._target.real_inputs:
            # Nothing shows what the inputs hold, and any but the first may be a mask.
            infinite.update(map(str, signature.user_inputs[1:]))
        return infinite

    def _export(self) -> ExportedProgram:
        target = self._target
        behaviour = self._behaviour
        dims = {axis: _dim(axis, *limits) for axis, limits in target.ranges.items()}
        dynamic: list[Any] = [
            [dims.get(size, Dim.AUTO) if isinstance(size, str) else Dim.STATIC for size in spec.shape]
            for spec in target.inputs.of_code
        ]
        state = [holder[key].detach().clone() for holder, key in behaviour.state_slots()]
        examples = (*decoders.example_for_code(target), *state)

        def run(tensors: Any) -> list[torch.Tensor]:
            self._branches.checks = 0
            with self._branches:
                return _call(target, behaviour, self._passed_through, tensors)

        shapes = ((*dynamic, *[None] * len(state)),)
        before = [(part, dict(vars(part))) for part in target.module.modules()]
        try:
            program = torch.export.export(_Flat(target.module, run), examples, dynamic_shapes=shapes, strict=False)
            program = safe_graph.with_tested_operators(program)
        except CannotPackage:
            raise
        except GuardOnDataDependentSymNode as error:
            where = ""
            for frame, line in traceback.walk_tb(error.__traceback__):
                if origin_of(frame.f_code, frame.f_globals) not in ("torch", "standard", "not followed"):
                    where = f" (in {frame.f_code.co_name}, {Path(frame.f_code.co_filename).name} line {line})"
            raise CannotPackage(f"its Python code decides by the values in a tensor{where}") from error
        except Exception as error:
            raise CannotExport(f"torch cannot export it ({one_line(error)})") from error
        finally:
            # Export replaces each list and dictionary with a copy, and then layers would no longer share one.
            for part, attributes in before:
                vars(part).update(attributes)
        if sum(_OTHER_BRANCH in node.args for node in program.graph.nodes) != self._branches.checks:
            raise CannotPackage("its Python code decides by the values in a tensor")
        computed: Any = iter(program.graph.output_node().args[0])
        self._orders = [
            None if position in self._passed_through else _memory_order(next(computed).meta["val"])
            for position in range(behaviour.output_count)
        ]
        self._prepare_constants(program)
        self._moved = rewrites.move_constants(program, target.device)
        return program

    def _prepare_constants(self, program: ExportedProgram) -> None:
        nodes = {node.name: node for node in program.graph.nodes}
        for spec in program.graph_signature.input_specs:
            if spec.kind is not InputKind.CONSTANT_TENSOR:
                continue
            # Inductor numbers the tensors that are neither parameters nor buffers, and then they could not be bound.
            spec.kind = InputKind.BUFFER
            spec.persistent = False
            node = nodes[spec.arg.name]
            value = _constant(program, str(spec.target))
            # `torch.tensor(0.5)` is a number in the code like any other. Libraries make some only while exporting.
            if not value.dim() and self._position_of(value) is None and node.users:
                first_operator = next(other for other in nodes.values() if other.op != "placeholder")
                with program.graph.inserting_before(first_operator):
                    options = {"dtype": value.dtype, "device": value.device}
                    number = program.graph.call_function(_aten.full.default, ([], value.item()), options)
                number.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(number)
        for node in nodes.values():
            if node.target is _aten.lift_fresh_copy.default:
                node.target = _aten.clone.default
        program.graph_module.recompile()

    def _position_of(self, tensor: torch.Tensor) -> int | None:
        """Among the reads. Export may give us another tensor on the same memory."""
        log = self._behaviour.log
        if log.knows(tensor):
            return log.position_of(tensor)
        for position, value in enumerate(log.values):
            if isinstance(value, torch.Tensor) and value.layout == torch.strided and _place(value) == _place(tensor):
                return position
        return None

    def _sources(self, program: ExportedProgram, constants: list[str]) -> tuple[dict[str, int], dict[str, str]]:
        """Where a server finds each constant: among the reads, or among the tensors that an eager call makes."""
        bindings = {}
        literals = {}
        for name in constants:
            tensor = self._moved[name] if name in self._moved else _constant(program, name)
            if (position := self._position_of(tensor)) is not None:
                bindings[name] = position
            elif (digest := literal_digest(tensor)) in self._behaviour.literals:
                literals[name] = digest
            else:
                raise Failed(f"the graph uses a tensor that an eager call does not ({name.removeprefix('network.')})")
        return bindings, literals


@dataclasses.dataclass(frozen=True)
class OwnCall:
    """For a module that cannot be exported. Its package has no code: CUDA graphs capture the module's own call."""

    target: Target
    behaviour: Behaviour
    why_not_exported: str
    can_speculate = False
    why_not_capturable = None

    def build(self, engine: Engine, folder: Path, precision: str = KEEP) -> Manifest:
        target = self.target
        if engine.captured != "always":
            raise Failed(self.why_not_exported)
        if problem := rewrites.why_sizes_cannot_be_captured(target):
            raise Failed(f"{self.why_not_exported}, and {problem}")
        grown: dict[int, int] = {}
        if target.inputs.appends_in_place:
            with target.autocasting(), target.checking_indices():
                appending = Appending(target.inputs, decoders.example_for_code(target))
                *_, grown = appending.call(target.eager, target.arguments)
        reads = enumerate(self.behaviour.log.values)
        return dataclasses.replace(
            self.behaviour.manifest(),
            engine=engine.name,
            strategy=CAPTURED,
            captures_module=True,
            bindings={str(position): position for position, value in reads if isinstance(value, torch.Tensor)},
            passed_through=sorted(grown.items()),
        )


def _constant(program: ExportedProgram, name: str) -> Any:
    return program.state_dict[name] if name in program.state_dict else program.constants[name]


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    return address_of(tensor), tensor.dtype, tensor.shape, tensor.stride()


def _is_unbounded(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or not tensor.numel():
        return False
    return not all(abs(float(end)) < safe_graph.HUGE for end in tensor.detach().aminmax())


def _memory_order(tensor: torch.Tensor) -> list[int] | None:
    """Its dimensions from the outermost in memory, or None for the usual order."""
    # The traced sizes are read without `int`, which would tie the graph to them.
    strides: list[Any] = [step.node.hint if isinstance(step, torch.SymInt) else step for step in tensor.stride()]
    if not all(strides):
        return None
    order = sorted(range(len(strides)), key=lambda dimension: -strides[dimension])
    return None if order == sorted(order) else order


def _dim(axis: str, lowest: int, highest: int, multiple: int) -> Any:
    if lowest == highest:
        return Dim.STATIC
    # An explicit range makes export fail on any guard that it cannot prove. With AUTO the guards go into the domain.
    return Dim.AUTO if multiple == 1 else multiple * Dim(axis, min=lowest // multiple, max=highest // multiple)
