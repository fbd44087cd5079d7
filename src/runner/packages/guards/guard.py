"""Checks before each call that all which the forward pass read is still what it was."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .reads import Read, describe, explain, follow, is_second_way, matches
from .watch import Watch


class Guard:
    def __init__(self, reads: Sequence[Read]) -> None:
        self.reads = list(reads)
        # The value of each read, with None for the module. It is a new list whenever any of them was replaced.
        self.values: list[Any] = []
        self.has_other_weights = False
        self._watch: Watch | None = None
        self._different: int | None = None

    def difference(self, module: nn.Module) -> str | None:
        if self._watch is not None and self._watch.is_current():
            return None
        # A module that is different usually stays so, and one read is quicker to follow than all.
        if self._different is not None and not is_second_way(self.reads[self._different]):
            value = self._value_at(module, self._different)
            if not matches(self.reads[self._different], value, ()):
                return explain(self.reads, self._different, value)
        watch = Watch(module)
        values = [module]
        for position, read in enumerate(self.reads[1:], start=1):
            values.append(follow(values[read.owner], read.step, read.key, watch))
            if not matches(read, values[-1], values):
                self._different = position
                before = self.values[position] if self.values else None
                self.has_other_weights = any(isinstance(one, torch.Tensor | nn.Module) for one in (before, values[-1]))
                # The old watch stays for an option that is set back, but it must not keep old tensors alive.
                if self.has_other_weights:
                    self.values = []
                    self._watch = None
                return explain(self.reads, position, values[-1])
        self.values = [None if value is module else value for value in values]
        self._watch = watch
        self._different = None
        self.has_other_weights = False
        return None

    def reads_tensor(self, tensor: torch.Tensor) -> bool:
        """`forward` may ask whether an input is that very tensor."""
        return self._watch is not None and self._watch.has_tensor(tensor)

    def accept(self, module: nn.Module, names: Sequence[str]) -> None:
        """From now on, attributes of these names are expected to stay as they are now."""
        for position, read in enumerate(self.reads):
            if read.step == "attribute" and read.key in names:
                self.reads[position] = read._replace(digest=describe(self._value_at(module, position)))

    def values_unchecked(self, module: nn.Module) -> list[Any]:
        watch = Watch(module)
        values = [module]
        for read in self.reads[1:]:
            values.append(follow(values[read.owner], read.step, read.key, watch))
        return values

    def _value_at(self, module: nn.Module, position: int) -> Any:
        if position == 0:
            return module
        read = self.reads[position]
        return follow(self._value_at(module, read.owner), read.step, read.key, Watch(module))
