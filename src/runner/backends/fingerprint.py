"""The facts about a machine that decide whether compiled code can run on it."""

import functools
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Instruction sets that a compiler may use under -march=native. Other flags change with the kernel and the microcode.
_INSTRUCTION_SET = re.compile(
    r"avx.*|amx.*|ss+e.*|fma.*|f16c|bmi.*|popcnt|movbe|gfni|asimd.*|sve.*|sme.*|bf16|i8mm|fphp|atomics"
)

# The vendors' kernels run on the device, whatever host sends them there.
HOST_FIELDS = ("machine", "processor", "processor_features", "python")


@functools.cache
def _cpu_info() -> dict[str, str]:
    first_processor = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    pairs = (line.partition(":") for line in first_processor.splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def processor_name() -> str:
    info = _cpu_info()
    return info.get("model name") or f"{platform.machine()} {info.get('CPU implementer')}/{info.get('CPU part')}"


def processor_fingerprint() -> dict[str, str]:
    flags = (_cpu_info().get("flags") or _cpu_info().get("Features", "")).split()
    return {
        "machine": platform.machine(),
        "processor": processor_name(),
        "processor_features": " ".join(sorted(filter(_INSTRUCTION_SET.fullmatch, flags))),
    }


def fingerprint(torch: Any, device: Any) -> dict[str, str]:
    """What a package depends on. torch is handed in so that this module stays cheap to import."""
    # A GPU package holds host code too, which is compiled for this processor.
    facts = {"torch": str(torch.__version__), "device": device.type, **processor_fingerprint()}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts["gpu"] = gpu.name
        facts["gpu_arch"] = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    elif device.type != "cpu":
        facts["gpu"] = torch.get_device_module(device).get_device_name(device.index)
    return facts


def portable(facts: Mapping[str, str]) -> dict[str, str]:
    """For a package without machine code, which its engine compiles where it runs."""
    return {name: facts[name] for name in ("device", "python") if name in facts}


def package_differences(built: Mapping[str, str], here: Mapping[str, str]) -> list[str]:
    """A package lists only what it depends on."""
    return differences(built, {name: here[name] for name in built if name in here})


def differences(built: Mapping[str, str], here: Mapping[str, str]) -> list[str]:
    found = []
    for field in {**built, **here}:
        then, now = built.get(field, "none"), here.get(field, "none")
        if then != now and field == "processor_features":
            found.append(f"{field} differ in {', '.join(sorted(set(then.split()) ^ set(now.split())))}")
        elif then != now:
            found.append(f"{field} was {then} and is {now} here")
    return found


def host_facts() -> dict[str, str]:
    """What a measured step time depends on, as far as that is known without torch."""
    models = Path("/proc/driver/nvidia/gpus").glob("*/information")
    gpus = {" ".join(path.read_text().partition("\n")[0].split()[1:]) for path in models}
    return {
        **processor_fingerprint(),
        "cores": str(len(os.sched_getaffinity(0))),
        "gpu": ", ".join(sorted(gpus)) or "none",
    }
