"""The modules that a recording refers to. They are tuned when the program ends, and by then it may have let go of them.

A program's modules are freed when it deletes them. Of an outermost one the attributes are kept, from which it can be
made again. That is limited, since a program may delete a model to make room for the next.
"""

import gc
import weakref
from typing import Any

from torch import nn

from ...serving import weights

DELETED = "the program deleted it, and its weights were not kept"
# For the weights of deleted models, while the program makes new ones.
_MAX_DELETED_BYTES = 2**30


class KeptModule:
    def __init__(self, module: nn.Module) -> None:
        self._weak = weakref.ref(module)
        self._class = type(module)
        self._dtype: Any = None
        self._signature_hash = ""
        self._pinned: nn.Module | None = None
        # Only for an outermost module. Its parts are among them.
        self.attributes: dict[str, Any] | None = None
        self.size_bytes = 0
        self.lacks_weights = False

    @property
    def live(self) -> nn.Module | None:
        """The program's own object."""
        return self._weak()

    @property
    def is_gone(self) -> bool:
        return self.live is None and self.attributes is None

    @property
    def identity(self) -> tuple[str, str]:
        """Equal for modules that are alike. It does not keep their class alive."""
        return self._class.__qualname__, self._signature_hash

    def signature_hash(self, module: nn.Module) -> str:
        """It is slow to compute, and changes when the program casts the module or fills in its weights."""
        first = next(module.parameters(), None)
        dtype = getattr(first, "dtype", None)
        if not self._signature_hash or dtype != self._dtype or self.lacks_weights:
            self.lacks_weights = weights.are_missing(module)
            self._signature_hash = weights.signature_hash(module)
            self._dtype = dtype
        return self._signature_hash

    def module(self) -> nn.Module:
        """For tuning. From now on it stays."""
        if self._pinned is None:
            self._pinned = self.live
        if self._pinned is None:
            self._pinned = object.__new__(self._class)
            vars(self._pinned).update(self.attributes or {})
        return self._pinned

    def release(self) -> None:
        if self._pinned is not None and self._pinned is not self.live:
            # The program's own object has run its class's `__del__` already.
            object.__setattr__(self._pinned, "__class__", nn.Module)
        self._pinned = None
        self.attributes = None


class KeptModules:
    def __init__(self) -> None:
        # By the module's id. The recording holds those that it needs.
        self._known = weakref.WeakValueDictionary[int, KeptModule]()
        # The oldest first.
        self._outermost: list[KeptModule] = []
        self._collects_from = 2

    def of(self, module: nn.Module) -> KeptModule:
        kept = self._known.get(id(module))
        if kept is None or kept.live is not module:
            kept = self._known[id(module)] = KeptModule(module)
        return kept

    def keep_outermost(self, kept: KeptModule, module: nn.Module) -> None:
        """It takes the place of any deleted module that is alike."""
        alike = [other for other in self._outermost if other.identity == kept.identity]
        for other in alike:
            other.attributes = None
        if sum(other.live is not None for other in alike) >= self._collects_from:
            # A deleted module lives on if a part refers back to it.
            gc.collect()
            self._collects_from = max(2, 2 * sum(other.live is not None for other in alike))
        for other in alike:
            if (survivor := other.live) is not None:
                other.attributes = vars(survivor)
        kept.attributes = vars(module)
        kept.size_bytes = sum(weight.numel() * weight.element_size() for weight in module.parameters())
        self._outermost = [*(other for other in self._outermost if not other.is_gone), kept]

    def make_room(self, *_: Any) -> None:
        """Called when the program makes a weight."""
        deleted_bytes = 0
        for kept in reversed(self._outermost):
            if kept.live is None and kept.attributes is not None:
                if deleted_bytes + kept.size_bytes > _MAX_DELETED_BYTES:
                    kept.attributes = None
                else:
                    deleted_bytes += kept.size_bytes

    def release(self) -> None:
        for kept in self._outermost:
            kept.release()
        self._outermost = []
