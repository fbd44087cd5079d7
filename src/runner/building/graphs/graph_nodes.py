"""Questions about an exported graph: its nodes, and its symbolic sizes and guards. Nothing here changes it."""

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from ...packages.engines import operators
from ...packages.inputs import Domain, Inputs

_aten = torch.ops.aten
_ASSERTIONS = frozenset({"_assert_tensor_metadata", "_assert_scalar", "_assert_async"})
# They only describe the graph, or are checked by the package's domain.
BOOKKEEPING = _ASSERTIONS | {"sym_size", "sym_numel", "sym_constrain_range_for_size"}
_TAKING_ONLY_A_SHAPE = frozenset({"full_like", "ones_like", "zeros_like"})


def inputs_of(program: torch.export.ExportedProgram) -> list[fx.Node]:
    """Without the weights and constants."""
    nodes = {node.name: node for node in program.graph.nodes}
    return [nodes[str(name)] for name in program.graph_signature.user_inputs]


def name_of(node: fx.Node) -> str | None:
    """None for a node that is no operator on tensors."""
    target: Any = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        return str(target.name())
    return operator_name(target) if isinstance(target, torch._ops.OpOverload) else None


def operator_name(target: Any) -> str:
    name = str(target.overloadpacket.__name__)
    if target.namespace != "aten":
        return f"{target.namespace}.{name}"
    return name if name.endswith("__") else name.removesuffix("_")


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """By their names in the operator's schema, with the defaults."""
    schema = node.target._schema  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False))
    return {argument.name: argument.default_value for argument in schema.arguments} | given | dict(node.kwargs)


def values_of(node: fx.Node) -> list[torch.Tensor]:
    return [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def memory_ids(node: fx.Node) -> set[int]:
    """Views share it, so a write through one reaches the others."""
    return {value.untyped_storage()._cdata for value in values_of(node) if value.is_floating_point()}


def is_integer(node: Any) -> bool:
    return isinstance(node, fx.Node) and any(value.dtype in (torch.int32, torch.int64) for value in values_of(node)[:1])


def writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _have_one_shape(first: fx.Node, second: fx.Node) -> bool:
    return bool(statically_known_true(sym_eq(values_of(first)[0].shape, values_of(second)[0].shape)))


def where_that_selects(start: fx.Node) -> tuple[Any, bool] | None:
    """If the values go one by one into a `where` and nowhere else: its condition, and the value that selects them."""
    node = start
    while _is_elementwise(node):
        users = [user for user in node.users if name_of(user) not in BOOKKEEPING | _TAKING_ONLY_A_SHAPE]
        if len(users) != 1 or not values_of(users[0]) or not _have_one_shape(users[0], start):
            return None
        (user,) = users
        if name_of(user) == "where" and len(user.args) == 3:
            condition: Any = user.args[0]
            is_written_between = any(writes(other) for other in start.graph.nodes if start < other < user)
            if user.args[1] is user.args[2] or not condition < start or is_written_between:
                return None
            return condition, user.args[1] is node
        node = user
    return None


def _is_elementwise(node: Any) -> bool:
    # A division of whole numbers may raise for a value that is left out later.
    if name_of(node) is None or writes(node) or (name_of(node) in operators.DIVIDING and is_integer(node)):
        return False
    is_of_two = node.target in (_aten.min.other, _aten.max.other)
    return is_of_two or name_of(node) in ("to", "_to_copy") or torch.Tag.pointwise in node.target.tags


def before_repeating(node: Any) -> fx.Node | None:
    """For [batch, heads, tokens, size] with a third dimension put in, expanded, and then joined with the second."""
    if name_of(node) not in ("reshape", "view", "_unsafe_view"):
        return None
    # In a graph of simpler operators, `reshape` is a copy and a view.
    expanded = node.args[0].args[0] if name_of(node.args[0]) == "clone" else node.args[0]
    if name_of(expanded) != "expand":
        return None
    unsqueezed = expanded.args[0]
    # The trace makes a slice of each `:` in an index.
    while name_of(unsqueezed) in ("slice", "alias") and _have_one_shape(unsqueezed, unsqueezed.args[0]):
        unsqueezed = unsqueezed.args[0]
    if name_of(unsqueezed) != "unsqueeze" or unsqueezed.args[1] != 2:
        return None
    source: fx.Node = unsqueezed.args[0]
    before, between, after = (step.meta["val"].shape for step in (source, expanded, node))
    if len(before) != 4 or len(between) != 5 or len(after) != 4 or any(map(writes, (*node.users, *source.users))):
        return None
    batch, heads, repeats, tokens, size = between
    expected = (batch, heads, tokens, size, batch, heads * repeats, tokens, size)
    return source if statically_known_true(sym_eq((*before, *after), expected)) else None


def groups_rows_for_experts(sort: fx.Node) -> bool:
    """Its values are counted for a grouped product, and its indices also put the rows back. So their order is free."""
    users = {part.args[1]: list(part.users) for part in sort.users if name_of(part) is None}
    counted = [user for cast in users.get(0, ()) for user in cast.users if name_of(user) == "histc"]
    uses = {name_of(user) for user in users.get(1, ())} - BOOKKEEPING
    return bool(counted) and is_integer(sort) and "index_put" in uses and uses <= {"index_put", "div", "floor_divide"}


def is_harmless(node: Any) -> bool:
    """A division by a number, a square or a cube, or the root in an RMS norm."""
    if name_of(node) == "rsqrt":
        return _is_positive(node.args[0])
    other: Any = node.args[1] if len(node.args) > 1 else None
    if type(other) not in (int, float):
        return False
    return (name_of(node) == "div" and abs(other) > 1e-6) or (name_of(node) == "pow" and other in (2, 3))


def _is_positive(node: Any) -> bool:
    """A mean of squares, plus a small number."""
    if node.target is not _aten.add.Tensor or node.kwargs or type(node.args[1]) is not float or node.args[1] < 1e-20:
        return False
    mean = node.args[0]
    if name_of(mean) != "mean" or name_of(squares := mean.args[0]) != "pow" or squares.args[1] != 2:
        return False
    is_written = any(writes(user) for step in (squares, mean, node) for user in step.users)
    return not is_written and values_of(node)[0].dtype == torch.float32


class Symbols:
    """Reads the sizes of the fake tensors that a network was traced with."""

    def __init__(self, inputs: Inputs, fakes: Sequence[torch.Tensor]) -> None:
        names = {axis: f"a{position}" for position, axis in enumerate(inputs.axes)}
        # A length may be a formula of the axes.
        sizes: list[tuple[str, Any]] = [
            (names.get(axis) or f"({_renamed(axis, names)})", size)
            for spec, fake in zip(inputs.of_code, fakes, strict=False)
            for axis, size in zip(spec.shape, fake.shape, strict=True)
            if isinstance(axis, str)
        ]
        self._env: Any = next((size.node.shape_env for _, size in sizes if isinstance(size, torch.SymInt)), None)
        self._to_axes: dict[Any, str] = {}
        self._ties = []
        for axis, size in sizes:
            expression = _expression(size)
            factor, symbol = expression.as_coeff_Mul()
            if symbol.is_Symbol and symbol not in self._to_axes:
                self._to_axes[symbol] = axis if factor == 1 else f"({axis} // {factor})"
            else:
                self._ties.append((axis, expression))

    def python(self, size: Any) -> str:
        expression = _expression(size)
        if self._env is not None:
            expression = self._env.replace(expression)
        if expression.free_symbols - self._to_axes.keys():
            raise ValueError(f"{expression} depends on more than the input's shape")
        # The names go in as text: substituting would let sympy simplify under assumptions that 1 breaks.
        names = {symbol.name: axis for symbol, axis in self._to_axes.items()}
        return _renamed(PythonPrinter().doprint(expression), names)

    def domain(self, ranges: dict[str, list[int]]) -> Domain:
        """What the trace holds for. Ask after all tracing and compiling, since both add guards."""
        # An axis that the trace fixed, or tied to another one.
        required = [f"{axis} == {self.python(expression)}" for axis, expression in self._ties]
        assumed: list[str] = []
        for guard in self._guards():
            (required if isinstance(guard, sympy.Eq) else assumed).append(self.python(guard))
        return Domain(ranges, list(dict.fromkeys(required)), list(dict.fromkeys(assumed)))

    def _guards(self) -> list[Any]:
        if self._env is None:
            return []
        guards = [guard.expr for guard in self._env.guards]
        guards += [check.expr for checks in self._env.deferred_runtime_asserts.values() for check in checks]
        for symbol in self._to_axes:
            known = self._env.var_to_range[symbol]
            if known.lower.is_Integer:
                guards.append(sympy.Ge(symbol, known.lower, evaluate=False))
            if known.upper.is_Integer:
                guards.append(sympy.Le(symbol, known.upper, evaluate=False))
        guards = [self._env.replace(guard) for guard in guards]
        # A guard on a value in the data is checked by the compiled code itself.
        return [guard for guard in guards if guard.free_symbols and guard.free_symbols <= self._to_axes.keys()]


def _renamed(formula: str, names: dict[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), formula)


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)
