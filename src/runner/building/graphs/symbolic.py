"""torch's symbolic sizes and guards as plain Python expressions over a network's axes."""

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from ...packages.inputs import Domain, Inputs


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
        nodes = [size.node for _, size in sizes if isinstance(size, torch.SymInt)]
        self._env: Any = nodes[0].shape_env if nodes else None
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
        unknown = expression.free_symbols - self._to_axes.keys()
        if unknown:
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
