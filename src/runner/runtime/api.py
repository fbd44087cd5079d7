"""The calls for programs that can be edited: `runner.load` and `runner.warm_up`. They run in users' servers."""

import inspect
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..backends.cache_folder import mark_in_use
from ..errors import CacheMismatch, Refused, one_line, suggest
from ..formats.files import absolute
from ..formats.tables import read_shape_file
from ..packages.call import Call, FallBack
from ..packages.guards.reads import matches
from ..packages.guards.tracing.read_log import ReadLog
from ..packages.guards.tracing.tracer import Tracer
from ..packages.inputs import Inputs, TensorSpec, type_name
from ..packages.manifest import Manifest, class_name, read_all
from ..packages.weights import evaluating
from .binding import MAX_REASONS
from .dispatch import dispatch
from .package import FIRST_CALL, Package
from .threads import INTERRUPTED, forks

_log = logging.getLogger("runner")
_DIFFERENCES_SHOWN = 3
# These change only what a model of transformers returns, which the comparison at loading shows.
_SETTLED_BY_COMPARING = ("use_cache", "return_dict")
_USUAL_AXES = ("batch", "channels", "depth", "height", "width", "sequence", "axis1", "axis2")


def load(cache_dir: str | os.PathLike[str], module: nn.Module, network: str | None = None) -> "PackagedModule":
    """Return a drop-in for `module` that runs on a package from `cache_dir`, or raise `CacheMismatch`.

    `network` is the name that the job gave it, and is needed only to choose between packages of one class.
    """
    root = absolute(cache_dir)
    mark_in_use(root)
    found, unreadable = read_all(root)
    # Each refusal is ranked by how near its package came, so that the message is about the likeliest one.
    refusals = [(1, cause) for cause in unreadable]
    for folder, manifest in found:
        if manifest.origin != "job" or network not in (None, manifest.network):
            continue
        rank = int(manifest.class_name == class_name(module))
        differences = manifest.model_differences(module)
        if not differences:
            rank = 2
            differences = manifest.machine_differences(manifest.device_of(module))
        if not differences:
            try:
                manifest.verify_files(folder)
                return PackagedModule(module, folder, manifest)
            except CacheMismatch as error:
                rank = 3
                differences = [str(error)]
        more = f"; and {len(differences) - _DIFFERENCES_SHOWN} more" if len(differences) > _DIFFERENCES_SHOWN else ""
        shown = "; ".join(differences[:_DIFFERENCES_SHOWN])
        refusals.append((rank, f"the package {folder} does not fit: {shown}{more}"))
    if refusals:
        raise CacheMismatch(max(refusals, key=lambda refusal: refusal[0])[1])
    names = {manifest.network for _, manifest in found if manifest.origin == "job"}
    if found and not names:
        raise CacheMismatch(f"{root} holds only packages of warm_program; start the program with exec to use them")
    if names and network:
        raise CacheMismatch(f"{root} holds no package for network '{network}'{suggest(network, names)}")
    raise CacheMismatch(f"{root} holds no package; build one with warm.mode=aot")


class PackagedModule(nn.Module):
    """Runs the package where that gives what `module` would, and `module` itself otherwise.

    It shares the module's layers and tensors under their own names, and passes all other attributes on to it.
    """

    module: nn.Module
    package_calls: int
    eager_calls: int

    def __init__(self, module: nn.Module, folder: Path, manifest: Manifest) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        # Written past `__setattr__`, which would make the module a child.
        vars(self).update({name: vars(module)[name] for name in shared})
        vars(self).update(module=module, package_calls=0, eager_calls=0, _folder=folder, _manifest=manifest)
        vars(self).update(_reported=set(), _patched_forward=vars(module).get("forward"), _package=None)
        del vars(self)["training"]
        if manifest.engine:
            try:
                _validate_on_probe(self._bound_package(), module)
            except CacheMismatch as error:
                raise CacheMismatch(f"the comparison with eager failed: the package {error}") from error
            except Exception as error:
                raise CacheMismatch(f"the comparison with eager could not run: {one_line(error)}") from error

    def _bound_package(self) -> Package:
        package: Package | None = vars(self)["_package"]
        if package is None:
            package = vars(self)["_package"] = Package(self.module, vars(self)["_folder"], vars(self)["_manifest"])
            package.guard.accept(self.module, _SETTLED_BY_COMPARING)
        return package

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._eager()(*args, **kwargs)
        state = vars(self)
        package = self._bound_package()
        reason = INTERRUPTED if forks.was_interrupted else self._why_around_forward_needs_eager(package.manifest)
        state["eager_calls"] += 1
        if reason:
            output = self._eager()(*args, **kwargs)
        else:
            with forks:
                output, reason, *_ = dispatch([package], self.module, self._eager(), args, kwargs)
        if not reason:
            state["eager_calls"] -= 1
            state["package_calls"] += 1
        elif reason not in state["_reported"] and reason != FIRST_CALL and len(state["_reported"]) < MAX_REASONS:
            state["_reported"].add(reason)
            _log.warning("runner.load: %s runs eagerly for calls with %s", package.manifest.network, reason)
        return output

    def _why_around_forward_needs_eager(self, manifest: Manifest) -> str | None:
        """A package usually stands for the class's `forward`, and a call of the module may run more than that."""
        if manifest.entry == "__call__":
            return "hooks that the module has run already" if self._is_installed() else None
        if self._is_installed():
            return "a forward method of its own" if vars(self)["_patched_forward"] else None
        return "a hook or a forward method of its own" if runs_more_than_forward(self.module) else None

    def _is_installed(self) -> bool:
        """After `module.forward = fast.forward`, calling the module would come back here."""
        return getattr(vars(self.module).get("forward"), "__self__", None) is self

    def _eager(self) -> Callable[..., Any]:
        if not self._is_installed():
            return self.module
        forward: Callable[..., Any] = vars(self)["_patched_forward"] or type(self.module).forward.__get__(self.module)
        return forward

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "forward" or name in vars(self) or "module" not in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.module, name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Loaded code cannot be copied. A copy loads the package at its first call, and compares on that call."""
        return {**vars(self), "_package": None}

    def _apply(self, *args: Any, **kwargs: Any) -> "PackagedModule":
        self.module._apply(*args, **kwargs)
        return self

    def train(self, mode: bool = True) -> "PackagedModule":
        self.module.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)


def runs_more_than_forward(module: nn.Module) -> bool:
    has_own_call = type(module).__call__ is not nn.Module.__call__
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module) or has_own_call)


def _validate_on_probe(package: Package, module: nn.Module) -> None:
    """Compares on a small random input. The module and the random generators are left as they were."""
    manifest = package.manifest
    device = package.device
    probe = manifest.inputs.random(manifest.probe, device, seed=0)
    entry = module if manifest.entry == "__call__" else type(module).forward.__get__(module)
    probing = Call(*manifest.inputs.arguments(probe), probe)
    # Random values may be ones that the package leaves to eager. Its first real call is compared instead.
    with torch.no_grad(), torch.autocast(device.type, enabled=False), evaluating(module), suppress(FallBack):
        if not package.difference(module):
            package.validate(module, probing, entry)
            return
        # What the changed module does is not known, so its call is a trial. That may also fill a table that it lacks.
        log = ReadLog(module, manifest.entry)
        with Tracer(log, device) as call:
            call(manifest.inputs.call, entry, [tensor.clone() for tensor in probe])
            values = [package.guard.value_at(module, position) for position in range(len(manifest.reads))]
            if all(matches(manifest.reads[at], values[at], values) for at in manifest.bindings.values()):
                package.validate(module, probing, entry, values=values)


def warm_up(
    module: nn.Module,
    shapes: str | os.PathLike[str] | Iterable[Sequence[int]],
    network: str | None = None,
    input_shape: Sequence[int | str] | None = None,
) -> int:
    """Call `module` once on each shape, in eval mode and without gradients, and return the number of calls.

    `shapes` holds shapes of the module's input, or names a shape file. `network` picks among a file's networks.
    `input_shape`, such as `("lines", 3, 48, "line_width")`, is for a file whose axes have other names than those that
    `record_shapes` gives. A file that cannot be used raises ValueError.
    """
    if isinstance(shapes, str | os.PathLike):
        try:
            shapes = _from_file(module, shapes, network, input_shape)
        except Refused as refusal:
            raise ValueError(str(refusal)) from None
    device = next(module.parameters(), torch.empty(0)).device
    calls = 0
    with torch.no_grad(), evaluating(module):
        for shape in shapes:
            inputs = _inputs(module, list(shape))
            inputs.call(module, inputs.random({}, device, seed=0))
            calls += 1
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).synchronize()
    return calls


def _first_layer(module: nn.Module) -> Any:
    kinds = (nn.Embedding, nn.Linear, nn.modules.conv._ConvNd)
    return next((part for part in module.modules() if isinstance(part, kinds)), None)


def _inputs(module: nn.Module, shape: list[Any]) -> Inputs:
    if isinstance(_first_layer(module), nn.Embedding) and len(shape) <= 2:
        specs = [TensorSpec(shape, "int64")]
        if "attention_mask" in inspect.signature(module.forward).parameters:
            specs.append(TensorSpec(shape, "int64", "attention_mask"))
        return Inputs(specs)
    dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)
    return Inputs([TensorSpec(shape, type_name(dtype))])


def _from_file(
    module: nn.Module, file: Any, network: str | None, template: Sequence[int | str] | None
) -> list[Sequence[int]]:
    path = absolute(file)
    axes = tuple(size for size in template if isinstance(size, str)) if template else _USUAL_AXES
    rows = [row for row in read_shape_file(path, axes) if row.sizes and network in (None, row.network)]
    names = sorted({row.network for row in rows})
    if len(names) > 1 and type(module).__name__ in names:
        rows = [row for row in rows if row.network == type(module).__name__]
    elif len(names) != 1:
        raise Refused(f"{path} has shapes of {', '.join(names) or 'no such network'}: pick one with network=")
    calls: Counter[tuple[int, ...]] = Counter()
    for row in rows:
        sizes = {"batch": 1, **row.sizes}
        if "sequence" not in sizes and hasattr(_first_layer(module), "in_channels"):
            sizes.setdefault("channels", _first_layer(module).in_channels)
        wanted = template or [axis for axis in _USUAL_AXES if axis in sizes]
        if absent := [size for size in wanted if isinstance(size, str) and size not in sizes]:
            raise Refused(f"{path} has a row with no {absent[0]}")
        calls[tuple(sizes[size] if isinstance(size, str) else size for size in wanted)] += row.calls
    return [shape for shape, _ in calls.most_common()]
