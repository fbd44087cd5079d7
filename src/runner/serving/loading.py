"""`runner.load`: a module's own weights on the kernels of a built package. This runs inside users' servers."""

import inspect
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.errors import CacheMismatch, one_line, suggest
from runner.formats.files import absolute
from runner.serving import outputs, packages, parity, weights
from runner.serving.engines.registry import DEFAULT_ENGINE
from runner.serving.packages import Manifest

_log = logging.getLogger("runner")
_DIFFERENCES_SHOWN = 3


def load(cache_dir: str | os.PathLike[str], module: nn.Module, network: str | None = None) -> "PackagedModule":
    """Return a drop-in for `module` that runs on a package from `cache_dir`, or raise `CacheMismatch`.

    `network` is the name that the job gave it, and is needed only to choose between packages of one class.
    """
    root = absolute(cache_dir)
    found: list[tuple[Path, Manifest]] = []
    # Each refusal is ranked by how near its package came, so that the message is about the likeliest one.
    refusals: list[tuple[int, str]] = []
    for path in sorted((root / packages.FOLDER).glob(f"[!.]*/{packages.MANIFEST}")):
        try:
            found.append((path.parent, Manifest.read(path.parent)))
        except CacheMismatch as error:
            refusals.append((1, str(error)))
    for folder, manifest in sorted(found, key=lambda entry: -entry[1].warmed_at):
        if network not in (None, manifest.network):
            continue
        rank = int(manifest.class_name == packages.class_name(module))
        differences = manifest.model_differences(module)
        if not differences:
            rank, differences = 2, manifest.machine_differences(_device_of(module, manifest))
        if not differences:
            try:
                manifest.verify_files(folder)
                return PackagedModule(module, folder, manifest)
            except CacheMismatch as error:
                rank, differences = 3, [str(error)]
        more = f"; and {len(differences) - _DIFFERENCES_SHOWN} more" if len(differences) > _DIFFERENCES_SHOWN else ""
        refusals.append(
            (rank, f"the package {folder} does not fit: {'; '.join(differences[:_DIFFERENCES_SHOWN])}{more}")
        )
    if refusals:
        raise CacheMismatch(max(refusals, key=lambda refusal: refusal[0])[1])
    if found and network:
        names = {manifest.network for _, manifest in found}
        raise CacheMismatch(f"{root} holds no package for network '{network}'{suggest(network, names)}")
    raise CacheMismatch(f"{root} holds no package; build one with warm.mode=aot")


class Kernels:
    """A package's code, reading a module's tensors where they lie. It takes and gives flat lists and checks nothing."""

    def __init__(self, module: nn.Module, folder: Path, manifest: Manifest) -> None:
        self.device = _device_of(module, manifest)
        self._code = DEFAULT_ENGINE.load(folder / packages.CODE, self.device.index)
        self._module = module
        self._manifest = manifest
        self._own: dict[str, torch.Tensor] = {}
        if packages.CONSTANTS in manifest.checksums:
            stored = torch.load(folder / packages.CONSTANTS, map_location="cpu", weights_only=True)
            self._own = {name: value.to(self.device) if gpu else value for name, (value, gpu) in stored.items()}
        self.bind()

    def bind(self) -> None:
        slots = weights.tensor_slots(self._module)
        bound = dict(self._own)
        for constant, (name, description) in self._manifest.bindings.items():
            holder, key = slots.get(name, ({}, name))
            now = weights.describe(holder[key]) if key in holder else "absent"
            if now != description:
                raise CacheMismatch(f"{name} was {description} and is {now} here")
            bound[constant] = holder[key].detach()
        self._code.bind(bound)
        self._watched = [(holder, key, holder[key].data_ptr()) for holder, key in slots.values()]
        self._children = [(part._modules, dict(part._modules)) for part in self._module.modules()]

    def is_stale(self) -> bool:
        """True once a tensor or layer was replaced. Writing into one, as `load_state_dict` does, is seen anyway."""
        moved = (holder.get(key) is None or holder[key].data_ptr() != at for holder, key, at in self._watched)
        return any(moved) or self.layers_changed()

    def layers_changed(self) -> bool:
        return any(now != then for now, then in self._children)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return self._code.run(tensors)


class PackagedModule(nn.Module):
    """Runs the package where that gives what `module` would, and `module` itself otherwise."""

    def __init__(self, module: nn.Module, folder: Path, manifest: Manifest) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self.package_calls = 0
        self.eager_calls = 0
        self._manifest = manifest
        self._parts = list(module.modules())
        self._reported: set[str] = set()
        parameters = inspect.signature(module.forward).parameters.values()
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._none_by_default = {p.name for p in parameters if p.default is None}
        positions = iter(range(len(manifest.inputs.tensors)))
        self._slots = [spec.name or self._slot(next(positions)) for spec in manifest.inputs.tensors]
        try:
            self._kernels = Kernels(module, folder, manifest)
            self._example = self._compare_with_eager()
        except (RuntimeError, TypeError) as error:
            raise CacheMismatch(f"the comparison with eager could not run: {one_line(error)}") from error

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given: dict[str | int, Any] = {self._slot(position): value for position, value in enumerate(args)}
        read = {name: value for name, value in kwargs.items() if not self._changes_nothing(name, value)}
        given.update(read.items())
        same_arguments = len(args) + len(read) == len(self._slots) and given.keys() == set(self._slots)
        tensors = [given.get(slot) for slot in self._slots]
        reason = self._reason_for_eager(tensors) if same_arguments else "other arguments"
        if reason is None:
            self.package_calls += 1
            return outputs.unflatten(self._example, self._kernels([given[slot] for slot in self._slots]))
        self.eager_calls += 1
        if reason not in self._reported:
            self._reported.add(reason)
            _log.warning("runner.load: %s runs eagerly for calls with %s", self._manifest.network, reason)
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    def _changes_nothing(self, name: str, value: Any) -> bool:
        return name in self._manifest.inputs.ignored or (value is None and name in self._none_by_default)

    def _slot(self, position: int) -> str | int:
        return self._positional[position] if position < len(self._positional) else position

    def _reason_for_eager(self, tensors: list[Any]) -> str | None:
        device = self._kernels.device
        sizes = self._manifest.inputs.sizes_of(tensors, device)
        if isinstance(sizes, str):
            return sizes
        if not self._manifest.domain.serves(sizes):
            return "a shape outside the package"
        if any(part.training for part in self._parts):
            return "training mode on (call eval())"
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, *self.parameters())):
            return "gradients on (use torch.inference_mode())"
        if torch.is_autocast_enabled(device.type):
            return "autocast on"
        if self._kernels.is_stale():
            changed = self._kernels.layers_changed() or self._manifest.model_differences(self.module)
            if changed or _device_of(self.module, self._manifest) != device:
                return "a module that has changed since"
            try:
                self._kernels.bind()
            except CacheMismatch as error:
                return f"a module that has changed since ({error})"
        return None

    def _compare_with_eager(self) -> Any:
        """Returns eager's output, which later outputs take their structure from."""
        device = self._kernels.device
        inputs = self._manifest.inputs
        with torch.no_grad(), torch.autocast(device.type, enabled=False), weights.evaluating(self.module):
            expected = inputs.call(self.module, inputs.random(self._manifest.probe, device, seed=0))
            actual = self._kernels(inputs.random(self._manifest.probe, device, seed=0))
        problem = parity.compare(outputs.flatten(expected), actual, weights.float_types(self.module)).problem
        if problem:
            raise CacheMismatch(f"the comparison with eager failed: {problem}")
        return expected


def _device_of(module: nn.Module, manifest: Manifest) -> torch.device:
    for tensor in (*module.parameters(), *module.buffers()):
        return tensor.device
    return torch.empty(0, device=manifest.fingerprint["device"]).device
