"""Changes an exported graph so that an engine gives eager's result on every input, or says that it cannot.

The graph's last output holds a flag for each check in `operators.CHECKS`. Where one fails, the call runs eagerly.
"""

import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from ...errors import Failed
from ...packages.engines import operators
from ...packages.engines.operators import BAD_INDEX, LARGE_INTEGER, NOT_FINITE, TIE
from . import graph_nodes, rewrites
from .graph_nodes import arguments_of, is_harmless, is_integer, memory_ids, name_of, operator_name, values_of, writes

_aten = torch.ops.aten
# Inductor has no trouble with sizes that depend on values, and raises if an assumption about one is wrong.
_INDUCTOR_ONLY = frozenset({"item", "_local_scalar_dense"})
# No product of two inputs below this overflows float32.
HUGE = 1e9
# Marks a node whose indices are known to be in range.
TRUSTED = "accel_runner_trusted"
_CASTS = ("to", "_to_copy", "type_as")
ATTENTION = _aten.scaled_dot_product_attention.default
_ATTENTION_OPTIONS = ("attn_mask", "dropout_p", "is_causal")


def _untested(program: torch.export.ExportedProgram) -> list[fx.Node]:
    known = operators.TESTED | graph_nodes.BOOKKEEPING | _INDUCTOR_ONLY | {None}
    return [node for node in program.graph.nodes if name_of(node) not in known]


def with_tested_operators(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """torch can express most other operators by simpler ones. That also unfolds `no_grad` blocks."""
    if not _untested(program):
        return program
    table = torch.export.default_decompositions().materialize()
    simpler: torch.export.ExportedProgram = program.run_decompositions(
        {target: function for target, function in table.items() if operator_name(target) not in operators.TESTED}
    )
    # torch has also replaced each batch norm, by an operator that returns its statistics too.
    for norm in simpler.graph.find_nodes(op="call_function", target=_aten._native_batch_norm_legit_no_training.default):
        if [user.args[1:] for user in norm.users] == [(0,)]:
            (output,) = norm.users
            output.target = _aten.batch_norm.default
            output.args = (*norm.args[:5], False, *norm.args[5:], False)
            simpler.graph.erase_node(norm)
    simpler.graph_module.recompile()
    return simpler


def make_safe_for_inductor(graph: "SafeGraph", infinite: Collection[str], *, is_on_cpu: bool) -> None:
    from torch._inductor import decomposition, lowering

    rewritten = decomposition.select_decomp_table()
    for node in _untested(graph.program):
        # For an operator that it cannot compile, Inductor calls eager's own kernel.
        is_eagers = node.target in lowering.fallbacks or node.target not in lowering.lowerings
        if not is_eagers or node.target in rewritten or not isinstance(node.target, torch._ops.OpOverload):
            raise Failed(f"it is not tested on the operator {name_of(node)}")
    nodes = list(graph.program.graph.nodes)
    if is_on_cpu:
        graph.check_finite_numbers(nodes, infinite, operators.INDUCTOR_NEEDS_FINITE)
    for node in nodes:
        if name_of(node) in operators.REWRITTEN_FOR_INDUCTOR:
            graph.rewrite(node)


def make_safe_for_onnx(graph: "SafeGraph", infinite: Collection[str], integer_limit: int) -> None:
    """`infinite` names the graph's inputs and constants that are expected to hold infinities or huge numbers."""
    untested = set(_untested(graph.program))
    for node in graph.program.graph.nodes:
        name = name_of(node)
        if name in _INDUCTOR_ONLY or (node in untested and name not in operators.REWRITTEN_FOR_ONNX):
            raise Failed(f"it is not tested on the operator {name}")
        if name and (problem := rewrites.why_untested(name, arguments_of(node))):
            raise Failed(f"it is not tested on {name} with {problem}")
        if any(free_unbacked_symbols(value) for value in values_of(node)):
            raise Failed(f"it is not tested on sizes that depend on values, as after {name}")
    graph.share_heads()
    graph.avoid_discarded_nans()
    nodes = list(graph.program.graph.nodes)
    graph.check_finite_numbers(nodes, infinite, operators.LOSING_NAN)
    for node in nodes:
        graph.check_arguments(node)
        graph.check_integers(node, integer_limit)
        graph.check_ties(node)
        if node.target is ATTENTION:
            graph.rewrite_attention(node)
        graph.rewrite(node)
    graph.allow_other_strides()


class SafeGraph:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self.program = program
        self._graph = program.graph
        self._flags: dict[str, list[fx.Node]] = {reason: [] for reason in operators.CHECKS}
        self._fake_mode: Any = next(value for node in self._graph.nodes for value in values_of(node)).fake_mode  # type: ignore[attr-defined]
        self._masks: dict[Any, Any] = {}
        # Those whose keys or values may not be finite. A decoder's are a whole cache, and far larger than its scores.
        self._attention_to_check: set[fx.Node] = set()

    def inline(self, before: fx.Node, function: Callable[..., Any], *args: Any) -> Any:
        """Adds the operators that `function` runs. Nodes among the arguments reach it as tensors and sizes."""
        nodes = list(dict.fromkeys(leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, fx.Node)))

        def on_values(*values: Any) -> Any:
            by_node = dict(zip(nodes, values, strict=True))
            return function(*pytree.tree_map_only(fx.Node, by_node.__getitem__, args))

        values = [node.meta["val"] for node in nodes]
        with torch.no_grad(), self._fake_mode:
            # Two nodes can stand for one tensor, which the trace would take for one input.
            values = [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
            traced = make_fx(on_values, pre_dispatch=True)(*values)
        with self._graph.inserting_before(before):
            placeholders = traced.graph.find_nodes(op="placeholder")
            return self._graph.graph_copy(traced.graph, dict(zip(placeholders, nodes, strict=True)))

    def _check(self, reason: str, before: fx.Node, function: Callable[..., Any], *args: Any) -> None:
        self._flags[reason].append(self.inline(before, function, *args))

    def _safe(self, node: fx.Node, old: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
        """`function` gives a harmless value in place of a bad one, so that the engine runs to its end."""
        safe: fx.Node = self.inline(node, function, old, *args)
        self._check(BAD_INDEX, node, lambda safe, old: (safe == old).all(), safe, old)
        return safe

    def check_arguments(self, node: Any) -> None:
        name = name_of(node)
        if name == "_assert_async":
            self._check(BAD_INDEX, node, lambda condition: (condition != 0).all(), node.args[0])
            self._graph.erase_node(node)
        elif name in operators.DIVIDING and is_integer(node) and is_integer(node.args[1]):
            node.update_arg(1, self._safe(node, node.args[1], lambda divisor: divisor.masked_fill(divisor == 0, 1)))
        elif node.meta.get(TRUSTED):
            return
        elif name in ("index", "index_put"):
            indices = []
            dimension = 0
            for index in node.args[1]:
                is_number = is_integer(index)
                indices.append(self._safe(node, index, _clamp, node.args[0], dimension, True) if is_number else index)
                dimension += 1 if is_number or index is None else index.meta["val"].dim()
            node.update_arg(1, indices)
        elif name in operators.INDEXING:
            position, dimension = (1, 0) if name == "embedding" else (2, node.args[1])
            node.update_arg(position, self._safe(node, node.args[position], _clamp, node.args[0], dimension))

    def avoid_discarded_nans(self) -> None:
        """Code such as `where(n > 0, log(n), 0)` makes an infinity in each call, and would always fail the check."""
        for node in list(self._graph.nodes):
            if name_of(node) not in operators.MAY_GIVE_NAN or is_harmless(node) or not memory_ids(node):
                continue
            if found := graph_nodes.where_that_selects(node):
                for position, argument in enumerate(node.args):
                    if isinstance(argument, fx.Node) and any(value.dim() for value in values_of(argument)):
                        node.update_arg(position, self.inline(node, _ones_where_unused, argument, *found))

    def check_finite_numbers(self, nodes: list[fx.Node], infinite: Collection[str], sensitive: Collection[str]) -> None:
        """Most layers keep numbers finite. So a check goes only where a NaN can enter, and reach a `sensitive` one."""

        def is_sensitive(node: fx.Node) -> bool:
            is_cast_to_float = name_of(node) in _CASTS and bool(memory_ids(node))
            return name_of(node) in sensitive and not is_cast_to_float

        matters: set[int] = set()
        for node in reversed(nodes):
            if is_sensitive(node) or memory_ids(node) & matters:
                matters.update(*map(memory_ids, node.all_input_nodes))
        unsure: set[int] = set()
        inputs = set(self.program.graph_signature.user_inputs) - set(infinite)
        first_operator = next(node for node in nodes if node.op != "placeholder")
        for node in nodes:
            name = name_of(node)
            memory = memory_ids(node)
            sources = [source for source in node.all_input_nodes if memory_ids(source) & unsure]
            if node.name in inputs and memory & matters:
                self._check(NOT_FINITE, first_operator, lambda value: value.float().square().sum() < HUGE**2, node)
            if is_sensitive(node):
                for source in sources:
                    if node.target is ATTENTION and source in node.args[1:3]:
                        self._attention_to_check.add(node)
                    else:
                        self._check(NOT_FINITE, node, _finite_check(name, node, source), source)
                # A logarithm keeps the infinities of a mask.
                sources = sources if name == "log_softmax" else []
            # A clamp's infinite bound stays out of its result.
            has_infinity = not is_sensitive(node) and _has_infinite_argument(node)
            if sources or has_infinity or node.name in infinite:
                unsure |= memory
            elif name in operators.MAY_GIVE_NAN and memory & matters and not is_harmless(node):
                self._check(NOT_FINITE, node.next, _is_finite, node)

    def check_integers(self, node: Any, limit: int) -> None:
        """The engine has looked at the inputs. This repeats in floats each operator that could leave its range."""
        name = name_of(node)
        if not name or not any(map(is_integer, (node, *node.all_input_nodes))):
            return

        def stays_in_range(*args: Any) -> Any:
            args = pytree.tree_map_only(torch.Tensor, lambda value: value.to(torch.float32, copy=True), args)
            kwargs = {key: value for key, value in node.kwargs.items() if key != "dtype"}
            return (node.target(*args, **kwargs).abs() < limit).all()

        # A slice's end is often the largest int64, and is no value in a tensor.
        numbers = [] if name.startswith("slice") else pytree.tree_leaves(node.args)
        if any(type(number) is int and abs(number) >= limit for number in numbers):
            self._check(LARGE_INTEGER, node, lambda: torch.zeros((), dtype=torch.bool))
        elif name in _CASTS and is_integer(node) and memory_ids(node.args[0]):
            self._check(LARGE_INTEGER, node, lambda value: (value.abs() < limit).all(), node.args[0])
        elif name in operators.GROWING and is_integer(node):
            self._check(LARGE_INTEGER, node, stays_in_range, *node.args)

    def check_ties(self, node: fx.Node) -> None:
        """Equal values have no defined order, and an engine's is not eager's."""
        if name_of(node) not in ("sort", "topk") or graph_nodes.groups_rows_for_experts(node):
            return
        if not any(user.target is operator.getitem and user.args[1] == 1 and user.users for user in node.users):
            return
        arguments = arguments_of(node)
        with self._graph.inserting_after(node):
            chosen = self._graph.call_function(operator.getitem, (node, 0))
        chosen.meta["val"] = node.meta["val"][0]
        self._check(TIE, chosen.next, rewrites.has_no_tie, arguments["self"], chosen, arguments["dim"])

    def rewrite(self, node: fx.Node) -> None:
        name = str(name_of(node))
        if name not in rewrites.REWRITES or node._erased:
            return
        arguments = arguments_of(node)
        if not rewrites.is_needed(name, arguments, node):
            return
        result = self.inline(node, rewrites.REWRITES[name], *arguments.values())
        if writes(node):
            result = self.inline(node, lambda target, value: target.copy_(value), node.args[0], result)
        self._redefine(node, result)

    def share_heads(self) -> None:
        """transformers repeats keys and values for each head that shares them, which copies the cache in each step."""
        for node in self._graph.find_nodes(op="call_function", target=ATTENTION):
            arguments = arguments_of(node)
            sources = [graph_nodes.before_repeating(arguments[name]) for name in ("key", "value")]
            if all(sources) and not arguments["enable_gqa"]:
                node.args = (arguments["query"], *sources, *(arguments[name] for name in _ATTENTION_OPTIONS))
                node.kwargs = {"scale": arguments["scale"], "enable_gqa": True}

    def pack_heads(self) -> None:
        """On a GPU, shared heads together with a mask lead to the slowest kernel. So those heads become more rows."""
        for node in self._graph.find_nodes(op="call_function", target=ATTENTION):
            arguments = arguments_of(node)
            if arguments["enable_gqa"] and arguments["attn_mask"] is not None and not arguments["is_causal"]:
                self._redefine(node, self.inline(node, rewrites.packed_attention, *arguments.values()))

    def rewrite_attention(self, node: fx.Node) -> None:
        arguments = arguments_of(node)
        if (mask := arguments["attn_mask"]) is not None:
            # All layers of a model have the same mask, unless one writes into it.
            if mask not in self._masks or any(map(writes, mask.users)):
                self._masks[mask] = self.inline(node, rewrites.attention_bias, mask, values_of(node)[0].dtype)
            arguments["attn_mask"] = self._masks[mask]
        result, scores = self.inline(node, rewrites.attention, *arguments.values())
        if node in self._attention_to_check:
            self._check(NOT_FINITE, node, _attention_is_finite, result, scores)
        self._redefine(node, result)

    def allow_other_strides(self) -> None:
        """A rewritten attention's result has other strides than eager's, and a `view` of it would fail."""
        writers = filter(writes, self._graph.nodes)
        written = {value.untyped_storage()._cdata for node in writers for value in values_of(node)}
        for node in self._graph.find_nodes(op="call_function", target=_aten.view.default):
            if values_of(node)[0].untyped_storage()._cdata not in written:
                node.target = _aten.reshape.default

    @staticmethod
    def _redefine(node: fx.Node, value: fx.Node) -> None:
        """The node stays, because the program's signature may name it."""
        node.target = _aten.alias.default
        node.args = (value,)
        node.kwargs = {}

    def finish(self) -> list[str]:
        output: Any = self._graph.output_node()
        placeholder = output.args[0][-1]
        used = [reason for reason, flags in self._flags.items() if flags]
        if used:
            device = placeholder.meta["val"].device

            def combine(groups: list[list[torch.Tensor]]) -> torch.Tensor:
                passed = [torch.stack([flag.to(device) for flag in group]).float().prod() for group in groups]
                return torch.stack(passed)

            flags = self.inline(output, combine, [self._flags[reason] for reason in used])
            output.prepend(placeholder)
            self._redefine(placeholder, flags)
            placeholder.meta["val"] = flags.meta["val"]
        self.program.graph_module.recompile()
        return used


def _ones_where_unused(values: torch.Tensor, condition: torch.Tensor, is_used_if: bool) -> torch.Tensor:
    return torch.where(condition if is_used_if else ~condition, values, torch.ones_like(values))


def _clamp(index: torch.Tensor, source: torch.Tensor, dimension: int, counts_back: bool = False) -> torch.Tensor:
    size = source.shape[dimension] if source.dim() else 1
    return index.clamp(-size if counts_back else 0, size - 1)


def _has_infinite_argument(node: fx.Node) -> bool:
    arguments = pytree.tree_leaves((node.args, node.kwargs))
    return any(type(value) is float and not math.isfinite(value) for value in arguments)


def _is_finite(value: torch.Tensor) -> torch.Tensor:
    return value.float().sum().abs() < 3e38


def _attention_is_finite(result: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Each key is in the scores, and each value in the result, even if its weight is zero."""
    return scores.float().sum().abs() + result.float().square().sum() < HUGE**2


def _finite_check(name: str | None, node: fx.Node, source: fx.Node) -> Callable[[torch.Tensor], torch.Tensor]:
    """A mask's -inf is fine in attention, and in a softmax whose row also has a finite value."""
    arguments = arguments_of(node)
    if name == "scaled_dot_product_attention" and source is arguments["attn_mask"]:
        return lambda mask: (mask < math.inf).all()
    if name in ("softmax", "log_softmax"):
        return lambda value: (value < math.inf).all() & (value > -math.inf).any(arguments["dim"]).all()
    if node.target is _aten.max.dim:
        # Some attention subtracts each row's largest score itself.
        return lambda value: (value < HUGE).all() & (value > -HUGE).any(arguments["dim"]).all()
    return lambda value: (value.abs() < HUGE).all()
