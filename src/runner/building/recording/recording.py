"""What is recorded of a program's module calls: their kinds, their times, and a few real calls of each kind."""

import gc
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ...packages import kv_cache, weights
from ...packages.guards.reads import digest

DELETED = "the program deleted it, and its weights were not kept"
# For the weights of deleted models, while the program makes new ones.
_MAX_DELETED_BYTES = 2**30
# Calls whose sizes are within this ratio share a stratum, and each stratum keeps a few calls.
_SIZE_RATIO = 1.5
_SWITCHES = (bool, str, type(None))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")

# Each tensor's shape, in the order of its kind's tensors.
Shapes = tuple[tuple[int, ...], ...]


class KeptModule:
    """A module that the recording refers to. The program may have let go of it by the time its package is built.

    It is freed when the program deletes it. Of an outermost one the attributes are kept, from which it can be made
    again. That is limited, since a program may delete a model to make room for the next.
    """

    def __init__(self, module: nn.Module) -> None:
        # Gives the program's own object.
        self.live = weakref.ref(module)
        self._class = type(module)
        self._dtype: Any = None
        self._signature_hash = ""
        self._pinned: nn.Module | None = None
        # Only for an outermost module. Its parts are among them.
        self.attributes: dict[str, Any] | None = None
        self.size_bytes = 0
        self.lacks_weights = False

    @property
    def is_gone(self) -> bool:
        return self.live() is None and self.attributes is None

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
        """For building. From now on it stays."""
        if self._pinned is None:
            self._pinned = self.live()
        if self._pinned is None:
            self._pinned = object.__new__(self._class)
            vars(self._pinned).update(self.attributes or {})
        return self._pinned

    def release(self) -> None:
        if self._pinned is not None and self._pinned is not self.live():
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
        self._has_been_called = False

    def of(self, module: nn.Module) -> KeptModule:
        self._has_been_called = True
        kept = self._known.get(id(module))
        if kept is None or kept.live() is not module:
            kept = self._known[id(module)] = KeptModule(module)
        return kept

    def keep_outermost(self, kept: KeptModule, module: nn.Module) -> None:
        """It takes the place of any deleted module that is alike."""
        alike = [other for other in self._outermost if other.identity == kept.identity]
        _drop_deleted(alike, collects=sum(other.live() is not None for other in alike) >= self._collects_from)
        self._collects_from = max(2, 1 << sum(other.live() is not None for other in alike).bit_length())
        kept.attributes = vars(module)
        kept.size_bytes = sum(weight.numel() * weight.element_size() for weight in module.parameters())
        self._outermost = [*(other for other in self._outermost if not other.is_gone), kept]

    def make_room(self, *_: Any) -> None:
        """Called when the program makes a weight."""
        alive = [kept for kept in self._outermost if kept.live() is not None]
        if self._has_been_called and sum(kept.size_bytes for kept in alive) > _MAX_DELETED_BYTES:
            _drop_deleted(alive, collects=True)
        self._has_been_called = False
        deleted_bytes = 0
        for kept in reversed(self._outermost):
            if kept.live() is None and kept.attributes is not None:
                if deleted_bytes + kept.size_bytes > _MAX_DELETED_BYTES:
                    kept.attributes = None
                else:
                    deleted_bytes += kept.size_bytes

    def release(self) -> None:
        for kept in self._outermost:
            kept.release()
        self._outermost = []


def _drop_deleted(modules: list[KeptModule], *, collects: bool) -> None:
    """A deleted module lives on until a garbage collection if one of its parts refers back to it."""
    for kept in modules:
        kept.attributes = None
    if collects:
        gc.collect()
    for kept in modules:
        if (survivor := kept.live()) is not None:
            kept.attributes = vars(survivor)


class Settings:
    """A module's switches, configs and hooks at the time of a call. It keeps nothing of the program's alive.

    They may have changed by the time its package is built. `generate` chooses other kernels for its decode steps and
    then sets them back, and a program may end in training mode.
    """

    def __init__(self, module: nn.Module) -> None:
        self._switches = {name: _switches_in(holder) for name, holder in _holders(module).items()}
        self._hooks = {name: set(hooks) for name, hooks in _hooks(module).items() if hooks}

    @staticmethod
    def digest(module: nn.Module) -> str:
        """Calls for which it differs get packages of their own. It is quick, and looks into no part."""
        configs = _with_inner_configs("", vars(module).get("config"))
        return digest(repr([module.training, *map(_switches_in, configs.values())]))

    def about_lost_hook(self, module: nn.Module) -> str | None:
        now = _hooks(module)
        for (name, kind), keys in self._hooks.items():
            if keys - set(now.get((name, kind), ())):
                return f"the program called it with a hook on {name or 'it'}, and has removed that hook since"
        return None

    @contextmanager
    def applied(self, module: nn.Module) -> Iterator[None]:
        with ExitStack() as undo:
            for name, holder in _holders(module).items():
                for key, value in self._switches.get(name, {}).items():
                    if type(holder.get(key, ...)) in _SWITCHES and holder[key] != value:
                        undo.callback(holder.update, {key: holder[key]})
                        holder[key] = value
            yield


def _switches_in(holder: dict[str, Any]) -> dict[str, Any]:
    # A later value may fill in what was None, and then the program's next call would get it too.
    return {key: value for key, value in holder.items() if type(value) in (bool, str)}


def _holders(module: nn.Module) -> dict[str, dict[str, Any]]:
    holders = {}
    for name, part in module.named_modules():
        holders[name] = vars(part)
        holders.update(_with_inner_configs(f"{name}/config", vars(part).get("config")))
    return holders


def _with_inner_configs(name: str, config: Any) -> dict[str, dict[str, Any]]:
    if not hasattr(type(config), "sub_configs"):
        return {}
    found = {name: vars(config)}
    for key in type(config).sub_configs:
        found.update(_with_inner_configs(f"{name}.{key}", vars(config).get(key)))
    return found


def _hooks(module: nn.Module) -> dict[tuple[str, str], Any]:
    return {(name, kind): vars(part).get(kind, ()) for name, part in module.named_modules() for kind in _HOOKS}


class Kind(NamedTuple):
    """Modules with the same class and weight shapes, called with one signature. One package can serve them."""

    module_class: type
    signature_hash: str
    call_digest: str
    # Path, type and number of dimensions, sorted by path.
    tensors: tuple[tuple[str, str, int], ...]
    # An argument that no package takes.
    opaque: str | None
    # What kept the call from any package, such as a tracer.
    context: str | None
    cache_variant: str = ""
    autocast: str | None = None
    gradients: bool = False
    # The `Settings.digest` of the module.
    settings: str = ""

    @property
    def paths(self) -> list[str]:
        return [path for path, _, _ in self.tensors]

    @property
    def types(self) -> list[str]:
        return [dtype for _, dtype, _ in self.tensors]

    def has_empty_input(self, shapes: Shapes) -> bool:
        """An empty cache does not count."""
        named = zip(self.paths, shapes, strict=True)
        return any(0 in shape and not kv_cache.is_cache_tensor(path) for path, shape in named)


# The caller's kind, which is None for an outermost call, and the call's own kind and shapes.
Site = tuple[Kind | None, Kind, Shapes]


@dataclass
class Sample:
    kept: KeptModule
    args: Any
    kwargs: dict[str, Any]
    shapes: Shapes
    size_bytes: int
    is_outermost: bool
    settings: Settings
    autocast: str | None
    threads: int = field(default_factory=torch.get_num_threads)
    is_inference_mode: bool = field(default_factory=torch.is_inference_mode_enabled)
    is_grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    # The sum of each output's magnitudes. A replay that gives others shows that the module has changed.
    output_sizes: list[float] = field(default_factory=list)

    @property
    def module(self) -> nn.Module:
        return self.kept.module()

    def has_output(self, output: Any) -> bool:
        now = magnitudes(output)
        pairs = zip(now, self.output_sizes, strict=False)
        return len(now) == len(self.output_sizes) and all(math.isclose(*pair, rel_tol=0.02) for pair in pairs)


@dataclass
class Times:
    calls: int = 0
    total_s: float = 0.0

    def add(self, calls: int, seconds: float) -> None:
        self.calls += calls
        self.total_s += seconds


@dataclass
class Recording:
    times: defaultdict[Site, Times] = field(default_factory=lambda: defaultdict(Times))
    samples: dict[Kind, dict[int, list[Sample]]] = field(default_factory=dict)
    # Their sizes, by whether the calls are outermost.
    sample_bytes: Counter[bool] = field(default_factory=Counter)
    # In the order of their first calls.
    modules: dict[Kind, dict[KeptModule, None]] = field(default_factory=dict)
    # How often an outermost call was made of these calls. The last is the outermost call itself.
    nestings: Counter[tuple[tuple[Kind, Shapes], ...]] = field(default_factory=Counter)
    # The first outermost call of each kind, which also pays for setting things up.
    first_calls: dict[Kind, list[tuple[Site, float]]] = field(default_factory=dict)
    # For the first requests to each class of decoder: the tokens of each call.
    texts: dict[type, list[list[list[int]]]] = field(default_factory=dict)
    has_parallel_calls: bool = False
    uses_accelerator: bool = False
    # What `exec` saves the process before its first call.
    saved_in_imports_s: float = 0.0
    # The `KeptModule.identity` of each module that a backward pass went through.
    trained: set[tuple[str, str]] = field(default_factory=set)

    def is_training(self, kind: Kind) -> bool:
        return kind.gradients and (kind.module_class.__qualname__, kind.signature_hash) in self.trained

    def drop_deleted(self) -> None:
        """Drops the modules that are gone and the calls of them, and what is kept of training."""
        self.sample_bytes.clear()
        for kind, alike in self.modules.items():
            self.modules[kind] = {kept: None for kept in alike if not kept.is_gone and not self.is_training(kind)}
            for stratum, samples in self.samples.pop(kind, {}).items():
                for sample in samples:
                    if sample.kept in self.modules[kind]:
                        self.samples.setdefault(kind, {}).setdefault(stratum, []).append(sample)
                        self.sample_bytes[sample.is_outermost] += sample.size_bytes


def stratum_of(shapes: Shapes) -> int:
    return int(math.log(1 + sum(map(math.prod, shapes)), _SIZE_RATIO))


def magnitudes(output: Any) -> list[float]:
    """Masked values are left out, since they would hide all others."""
    sizes = []
    for leaf in pytree.tree_leaves(output):
        if type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested and not leaf.is_meta:
            values = (leaf.detach().abs() if leaf.is_complex() else leaf.detach().float()).abs()
            sizes.append(float(values.where(values < 1e4, 0).sum()))
    return sizes
