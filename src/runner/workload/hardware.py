"""Finding the device that a job asks for. Runs in the child, since it needs torch."""

import importlib
import importlib.util
import json
import sys
import sysconfig
from dataclasses import dataclass

import psutil
import torch

from runner.backends.backend import Backend, TorchDevice
from runner.backends.fingerprint import fingerprint, processor_name
from runner.backends.registry import BACKENDS, CPU
from runner.errors import Refused, one_line
from runner.workload.settings import DeviceSettings


@dataclass(frozen=True)
class Device:
    backend: Backend
    name: str
    handle: torch.device

    def facts(self) -> dict[str, str]:
        facts = {"backend": self.backend.name, "name": self.name}
        if runtime := self.backend.library_versions(torch).get("runtime"):
            facts["runtime"] = runtime
        return facts

    def fingerprint(self) -> dict[str, str]:
        """What a whole cache depends on: more than a package does, since it may hold the vendors' kernels too."""
        basic = {"backend": self.backend.name, "python": sysconfig.get_python_version()}
        return {**fingerprint(torch, self.handle), **basic, **self.backend.library_versions(torch)}

    def memory_gib(self, ranks: int = 1) -> float:
        """On the CPU, the `ranks` share the host's memory."""
        if self.backend.is_accelerator:
            return float(torch.get_device_module(self.handle).get_device_properties(self.handle).total_memory / 2**30)
        return psutil.virtual_memory().total / ranks / 2**30

    def release_memory(self) -> None:
        if self.handle.type != "cpu":
            torch.get_device_module(self.handle).empty_cache()


def open_device(settings: DeviceSettings, alternatives: str = "device=cpu") -> Device:
    """The device asked for, or a refusal that says what is here and names the `alternatives`."""
    wanted = BACKENDS.get(settings.backend)
    counts = {} if wanted is CPU else _accelerator_counts()
    backend = wanted or BACKENDS[next(iter(counts), CPU.name)]
    if backend is CPU:
        return Device(CPU, processor_name(), torch.device("cpu"))
    name = backend.name
    if name not in counts:
        found = ", ".join(f"{number} {other} device(s)" for other, number in counts.items()) or "only the CPU"
        raise Refused(f"device={name} is not here: torch {torch.__version__} finds {found}. Use {alternatives}.")
    if settings.index >= counts[name]:
        raise Refused(f"device.index={settings.index} is not here: torch finds {counts[name]} {name} device(s)")
    handle = torch.device(backend.device.type, settings.index)
    module = torch.get_device_module(handle)
    module.set_device(handle)
    return Device(backend, module.get_device_name(settings.index), handle)


def is_installed(backend: Backend) -> bool:
    """Whether this environment has the back end's software. It does not start the device."""
    device = backend.device
    if device.plugin:
        return importlib.util.find_spec(device.plugin) is not None
    # torch has modules for devices that it was not built for.
    is_compiled = getattr(getattr(torch, device.type), "_is_compiled", None)
    return is_compiled is None or bool(is_compiled())


def _accelerator_counts() -> dict[str, int]:
    counts = {}
    for backend in BACKENDS.values():
        if backend.is_accelerator and _load(backend.device):
            module = getattr(torch, backend.device.type, None)
            if module and module.is_available():
                counts[backend.name] = module.device_count()
    return counts


def _load(device: TorchDevice) -> bool:
    """Imports the device's plugin. False if that is not installed, or if torch is another vendor's build."""
    if device.plugin:
        if not importlib.util.find_spec(device.plugin):
            return False
        try:
            importlib.import_module(device.plugin)
        except (ImportError, OSError, RuntimeError) as error:
            cause = one_line(error)
            raise Refused(f"{device.plugin} is installed but does not load ({cause}); or use device=cpu") from error
    return all(bool(getattr(torch.version, name)) == is_set for name, is_set in device.version_fields.items())


def main() -> None:
    """Print the facts of the device that the settings in the first argument mean here, or null if it is absent."""
    try:
        facts = open_device(DeviceSettings(**json.loads(sys.argv[1]))).facts()
    except Refused:
        facts = None
    print(json.dumps(facts))
