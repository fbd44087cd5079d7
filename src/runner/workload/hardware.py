"""Finding the device that a job asks for. Runs in the child, since it needs torch."""

import importlib
import importlib.util
import json
import sys
import sysconfig
from dataclasses import dataclass

import torch

from runner.backends.fingerprint import fingerprint, processor_name
from runner.errors import Refused, one_line
from runner.workload.device_settings import DeviceSettings


@dataclass(frozen=True)
class Device:
    backend: str
    name: str
    handle: torch.device

    def facts(self) -> dict[str, str]:
        """What provenance keeps of it."""
        runtime = (torch.version.hip or torch.version.cuda) if self.handle.type == "cuda" else None
        return {"backend": self.backend, "name": self.name, **({"runtime": runtime} if runtime else {})}

    def fingerprint(self) -> dict[str, str]:
        """What a whole cache depends on: more than a package does, since it may hold the vendors' kernels too."""
        facts = {**fingerprint(torch, self.handle), "backend": self.backend, "python": sysconfig.get_python_version()}
        if self.handle.type == "cuda":
            library = "miopen" if self.backend == "rocm" else "cudnn"
            facts.update({"runtime": self.facts()["runtime"], library: str(torch.backends.cudnn.version())})
        elif self.backend == "npu":
            facts["torch_npu"] = str(importlib.import_module("torch_npu").__version__)
        return facts

    def synchronize(self) -> None:
        if self.handle.type != "cpu":
            torch.get_device_module(self.handle).synchronize(self.handle)

    def release_memory(self) -> None:
        if self.handle.type != "cpu":
            torch.get_device_module(self.handle).empty_cache()


def open_device(settings: DeviceSettings, alternatives: str = "device=cpu") -> Device:
    """The device asked for, or a refusal that says what is here and names the `alternatives`."""
    counts = {} if settings.backend == "cpu" else _accelerator_counts()
    backend = next(iter(counts), "cpu") if settings.backend == "auto" else settings.backend
    if backend == "cpu":
        return Device("cpu", processor_name(), torch.device("cpu"))
    if backend not in counts:
        found = ", ".join(f"{number} {name} device(s)" for name, number in counts.items()) or "only the CPU"
        raise Refused(f"device={backend} is not here: torch {torch.__version__} finds {found}. Use {alternatives}.")
    if settings.index >= counts[backend]:
        raise Refused(f"device.index={settings.index} is not here: torch finds {counts[backend]} {backend} device(s)")
    # ROCm's torch calls its devices "cuda".
    handle = torch.device("cuda" if backend == "rocm" else backend, settings.index)
    module = torch.get_device_module(handle)
    module.set_device(handle)
    return Device(backend, module.get_device_name(settings.index), handle)


def _accelerator_counts() -> dict[str, int]:
    if importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:
            raise Refused(f"torch_npu is installed but does not load ({one_line(error)}); or use device=cpu") from error
    modules = {"rocm" if torch.version.hip else "cuda": "cuda", "npu": "npu", "xpu": "xpu"}
    return {
        backend: getattr(torch, name).device_count()
        for backend, name in modules.items()
        if hasattr(torch, name) and getattr(torch, name).is_available()
    }


def main() -> None:
    """Print the facts of the device that the settings in the first argument mean here, or null if it is absent."""
    try:
        facts = open_device(DeviceSettings(**json.loads(sys.argv[1]))).facts()
    except Refused:
        facts = None
    print(json.dumps(facts))
