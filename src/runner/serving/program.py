"""Serves a program's modules: binds each to the packages that fit it, at its first call."""

import functools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from . import packages, precision, weights
from .dispatch import dispatch
from .forwards import Forward
from .loaded_package import EXPECTED, GRADIENTS, OTHER_ARGUMENTS, OTHER_AUTOCAST, Outcome, Package
from .packages import Manifest


class Server:
    """`warn` gets a module and what is wrong. `count` gets a module and why its call ran eagerly, or None."""

    def __init__(
        self,
        available: Sequence[tuple[Path, Manifest]],
        warn: Callable[[nn.Module, str], None],
        count: Callable[[nn.Module, str | None], None],
    ) -> None:
        self._available, self._warn, self._count = available, warn, count
        # By the module's id: its packages, or why none fits. That is None if none was meant for it.
        self._bound: dict[int, list[Package] | str | None] = {}

    def call(self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Outcome:
        if id(module) not in self._bound:
            self._bound[id(module)] = None
            forget: Callable[..., Any] = self._bound.pop
            weakref.finalize(module, forget, id(module), None).atexit = False
            self._bound[id(module)] = self._bind(module)
        bound = self._bound[id(module)]
        if not isinstance(bound, list):
            if bound:
                self._count(module, bound)
            return Outcome(forward(module, *args, **kwargs), bound or OTHER_ARGUMENTS)
        # If the input is at fault, the call ends with eager's error.
        reason: str | None = "inputs on which eager raises"
        try:
            outcome = dispatch(bound, module, functools.partial(forward, module), args, kwargs)
            reason = outcome.reason
        finally:
            self._count(module, reason)
        # The warm run has explained the other calls that it saw, such as those of training.
        is_other = reason in (OTHER_ARGUMENTS, OTHER_AUTOCAST, GRADIENTS)
        is_known = is_other and any(package.manifest.has_other_calls for package in bound)
        if reason and reason not in EXPECTED and not is_known:
            self._warn(module, f"got a call with {reason}")
        return outcome

    def forget_modules(self) -> None:
        self._bound.clear()

    def _bind(self, module: nn.Module) -> list[Package] | str | None:
        bound, misfits, stays_eager = [], [], False
        allowed_precisions = None
        for folder, manifest in self._available:
            if manifest.class_name != packages.class_name(module) or manifest.entry != "forward":
                continue
            differences = manifest.model_differences(module)
            if differences and _is_another_module(module, manifest):
                continue
            differences = differences or manifest.machine_differences(manifest.device_of(module))
            if not differences and allowed_precisions is None:
                # The last warm run for this module decides, so a package from an earlier request does not linger.
                has_asked = manifest.allowed_for == precision.program_name()
                allowed_precisions = precision.ALLOWED[manifest.allowed_precision if has_asked else precision.KEEP]
            if not manifest.engine:
                stays_eager = stays_eager or not differences
            elif differences:
                misfits.append(f"a package that does not fit ({folder}: {differences[0]})")
            elif manifest.precision in (allowed_precisions or ()):
                bound.append(Package(module, folder, manifest))
        if bound:
            # The package that was built for exactly this module comes first.
            return sorted(bound, key=lambda package: package.difference(module) is not None)
        # If it is known to stay eager, another package's misfit is no news.
        if misfits and not stays_eager:
            self._warn(module, f"has {misfits[0]}")
            return misfits[0]
        return None


def _is_another_module(module: nn.Module, manifest: Manifest) -> bool:
    """Whether the package was never meant for it. Any program has many different modules of torch's own classes."""
    if weights.signature_hash(module) in manifest.other_modules:
        return True
    return (
        type(module).__module__.startswith("torch.") and manifest.signature.keys() != weights.signature(module).keys()
    )
