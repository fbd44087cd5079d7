"""Which shapes a package serves. Compiled code checks nothing itself: outside its range it returns wrong results."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


def compile_expressions(expressions: Sequence[str], axes: Sequence[str]) -> Callable[..., tuple[Any, ...]]:
    """One function of the axis sizes, in order, for Python expressions that call them a0, a1 and so on."""
    parameters = ", ".join(f"a{index}" for index in range(len(axes)))
    source = f"lambda {parameters}: ({''.join(f'({expression}), ' for expression in expressions)})"
    function: Callable[..., tuple[Any, ...]] = eval(source, {"math": math})
    return function


@dataclass
class Domain:
    # For each axis: the lowest size, the highest, and the number that every size is a multiple of.
    ranges: dict[str, list[int]]
    # Equalities that the compiler relied on.
    required: list[str] = field(default_factory=list)
    # Inequalities that it assumed. Most say only that a size is not 1, and the code is right without them.
    assumed: list[str] = field(default_factory=list)
    # Each entry is a set of broken assumptions under which the package was validated against eager. Stored manifests
    # fix this name.
    proven: list[list[int]] = field(default_factory=lambda: [[]])

    def broken(self, sizes: Mapping[str, int]) -> list[int] | None:
        """The assumptions that these sizes break, or None where the package must not even be tried."""
        for axis, (lowest, highest, multiple) in self.ranges.items():
            if not lowest <= sizes[axis] <= highest or sizes[axis] % multiple:
                return None
        try:
            holds = self._guards(*(sizes[axis] for axis in self.ranges))
        except ZeroDivisionError:
            return None
        if not all(holds[: len(self.required)]):
            return None
        return [index for index, held in enumerate(holds[len(self.required) :]) if not held]

    def serves(self, sizes: Mapping[str, int]) -> bool:
        return self.broken(sizes) in self.proven

    def in_words(self) -> str:
        """Each axis with its range, or with the size at which the trace has fixed it."""
        fixed = dict(re.findall(r"^a(\d+) == (\d+)$", "\n".join(self.required), re.MULTILINE))
        parts = [
            f"{axis} {fixed.get(str(at)) or f'{lowest:,} to {highest:,}'}"
            for at, (axis, (lowest, highest, _)) in enumerate(self.ranges.items())
        ]
        return ", ".join(parts) or "only the recorded shapes"

    def __getstate__(self) -> dict[str, Any]:
        """The compiled guards cannot be pickled, and are made again."""
        return {name: value for name, value in vars(self).items() if name != "_guards"}

    @functools.cached_property
    def _guards(self) -> Callable[..., tuple[Any, ...]]:
        return compile_expressions(self.required + self.assumed, list(self.ranges))
