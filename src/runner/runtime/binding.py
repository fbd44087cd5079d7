"""Serves a program's modules: binds each to the packages that fit it, at its first call."""

import functools
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..errors import one_line
from ..formats.consent import ASSUMPTIONS
from ..packages import accuracy, weights
from ..packages.forwards import Forward, unwrapped
from ..packages.guards.reads import describe
from ..packages.inputs import OTHER_SHAPE
from ..packages.manifest import Manifest, class_name, program_digest
from .dispatch import EXPECTED, dispatch
from .package import GRADIENTS, NEEDS_NO_GRAD, OTHER_ARGUMENTS, OTHER_AUTOCAST, CallOutcome, Package

# For each class. A reason may name a size, and then there is no end to them.
MAX_REASONS = 32
_RARELY_USED_HOOKS = ("_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_state_dict_hooks")


@dataclass
class _Binding:
    module: "weakref.ref[nn.Module]"
    packages: list[Package] = field(default_factory=list)
    # Why none fits, if one was meant for this module.
    reason: str | None = None


class _HooksWithBinding(OrderedDict[int, Any]):
    """One of a module's dictionaries of hooks, through which the module owns its packages.

    A package refers to the module's parts, and those may refer back to the module. If we owned the packages, such a
    module would never be freed. A copy or a pickle of the module gets a plain dictionary.
    """

    binding: _Binding

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())


# A guard describes an object by the name of its class.
_HooksWithBinding.__name__ = OrderedDict.__name__


@dataclass
class Server:
    available: Sequence[tuple[Path, Manifest]]
    # The names of `--allow`.
    allowed: Collection[str]
    warn: Callable[[str], None]
    # Gets why a call ran eagerly, or None.
    count: Callable[[nn.Module, str | None], None]

    def __post_init__(self) -> None:
        self._precisions = accuracy.allowed_by(self.allowed)
        # By the module's id.
        self._bindings = weakref.WeakValueDictionary[int, _Binding]()
        self._reasons = defaultdict[str, set[str]](set)
        self._left_out: set[str] = set()

    def call(self, module: nn.Module, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallOutcome:
        binding = self._binding_of(module)
        if not binding.packages:
            if binding.reason:
                self.count(module, binding.reason)
            return CallOutcome(forward(module, *args, **kwargs), binding.reason or OTHER_ARGUMENTS)
        try:
            outcome = dispatch(binding.packages, module, functools.partial(forward, module), args, kwargs)
        except BaseException:
            self.count(module, "inputs on which eager raises")
            raise
        if outcome.reason:
            self._explain(module, binding, outcome.reason, [*args, *kwargs.values()])
        else:
            self.count(module, None)
        return outcome

    def forget_modules(self) -> None:
        for binding in list(self._bindings.values()):
            binding.packages = []

    def _explain(self, module: nn.Module, binding: _Binding, reason: str, arguments: list[Any]) -> None:
        name = class_name(module)
        known = self._reasons[name]
        if reason not in known and len(known) >= MAX_REASONS:
            reason = "further reasons"
        self.count(module, reason)
        if reason in known:
            return
        known.add(reason)
        # The warm run has explained the other calls that it saw, such as those of training.
        is_other = reason in (OTHER_ARGUMENTS, OTHER_AUTOCAST, GRADIENTS) or module.training
        was_explained = is_other and any(package.manifest.has_other_calls for package in binding.packages)
        if reason == NEEDS_NO_GRAD:
            self._say_left_out("no_grad", f"{name} is called with gradients on, so it runs eagerly")
        elif reason == OTHER_SHAPE:
            shapes = ", ".join(str(list(value.shape)) for value in arguments if isinstance(value, Tensor))
            ranges = binding.packages[0].manifest.domain.in_words()
            self.warn(f"{name} got a call with {reason}, so it runs eagerly there: {shapes}, where it takes {ranges}")
        elif reason not in EXPECTED and not was_explained:
            self.warn(f"{name} got a call with {reason}, so it runs eagerly there")

    def _say_left_out(self, consent: str, what: str) -> None:
        if consent not in self._left_out:
            self._left_out.add(consent)
            self.warn(f"{what}. exec --allow {consent} would use its package, and assumes that {ASSUMPTIONS[consent]}")

    def _binding_of(self, module: nn.Module) -> _Binding:
        binding = self._bindings.get(id(module))
        if binding and binding.module() is module:
            return binding
        binding = _Binding(weakref.ref(module))
        try:
            # Such a module gets its weights later, and is bound then.
            if weights.are_missing(module):
                return binding
            self._bind(module, binding)
        except Exception as error:  # noqa: BLE001 - a module of any kind may have the name of a packaged class
            binding.packages = []
            binding.reason = f"a module that cannot be compared with its package ({one_line(error)})"
            self.warn(f"{class_name(module)} is {binding.reason}, so it runs eagerly")
        _give_to_module(binding, module)
        self._bindings[id(module)] = binding
        return binding

    def _bind(self, module: nn.Module, binding: _Binding) -> None:
        name = class_name(module)
        misfits = []
        left_out = []
        stays_eager = False
        for folder, manifest in self.available:
            if manifest.class_name != name or manifest.entry != "forward":
                continue
            differences = manifest.model_differences(module)
            if _is_for_another_module(manifest, module, has_other_weights=bool(differences)):
                continue
            differences = differences or manifest.machine_differences(manifest.device_of(module))
            if not manifest.engine:
                stays_eager = stays_eager or not differences
            elif differences:
                misfits.append(f"a package that does not fit ({folder}: {differences[0]})")
            elif manifest.precision in self._precisions:
                binding.packages.append(Package(module, folder, manifest, allows_gradients="no_grad" in self.allowed))
            else:
                left_out.append(manifest.precision)
        if left_out:
            self._say_left_out(left_out[0], f"{name} runs in its own precision")
        if binding.packages:
            # First those that were built for exactly this module, and of those the lowest precision.
            binding.packages.sort(key=lambda package: -self._precisions.index(package.manifest.precision))
            binding.packages.sort(key=lambda package: package.difference(module) is not None)
        elif left_out:
            binding.reason = f"a package that needs --allow {left_out[0]}"
        elif misfits and not stays_eager:
            # If it is known to stay eager, another package's misfit is no news.
            binding.reason = misfits[0]
            self.warn(f"{name} has {misfits[0]}, so it runs eagerly there")


def _give_to_module(binding: _Binding, module: nn.Module) -> None:
    for name in _RARELY_USED_HOOKS:
        # A hook's handle refers to the dictionary that holds it, so only an empty one can be replaced.
        if name in vars(module) and not vars(module)[name]:
            hooks = _HooksWithBinding()
            hooks.binding = binding
            vars(module)[name] = hooks
            return
    weakref.finalize(module, id, binding).atexit = False


def _is_for_another_module(manifest: Manifest, module: nn.Module, *, has_other_weights: bool) -> bool:
    """Many classes are called `Net`, and any program has many different modules of torch's own classes."""
    if has_other_weights and weights.signature_hash(module) in manifest.other_modules:
        return True
    has_other_layers = manifest.signature.keys() != weights.signature(module).keys()
    if has_other_layers and type(module).__module__.startswith("torch."):
        return True
    if manifest.program == program_digest():
        return False
    return has_other_layers or manifest.code_of_entry() not in (None, describe(unwrapped(type(module).forward)))
