"""Which shipped `device` option an accelerator is, by the name that its driver reports."""

import functools
import math
import re

import yaml

from runner.formats import typed
from runner.formats.files import shipped
from runner.workload.settings import DeviceSettings

# The options describe whole SXM modules. A card has other peaks, and a slice or a virtual GPU is only a part.
_ANOTHER_PART = re.compile(r"PCIe|NVL\b|MIG|GRID|-\d+[ABCQ]$|9[46] ?GB", re.IGNORECASE)
_OPTIONS = {
    r"A100.*80GB": "a100_80gb",
    r"A100.*40GB": "a100_40gb",
    r"\bH100": "h100_80gb",
    r"\bH200": "h200",
    r"\bB200": "b200",
    r"\bB300": "b300",
    r"GB200": "gb200",
    r"GB300": "gb300",
    r"\bL40S": "l40s",
    # The Ti, D and laptop cards are other chips.
    r"RTX 3090$": "rtx_3090",
    r"RTX 4090$": "rtx_4090",
    r"RTX 5090$": "rtx_5090",
    r"RX 7900 XTX": "rx_7900_xtx",
    r"MI300X": "mi300x",
    r"MI325X": "mi325x",
    r"MI355X": "mi355x",
    # The other bins have other peaks, and some 32 GB.
    r"Ascend ?910B3?$": "ascend_910b",
}


@functools.cache
def shipped_devices() -> dict[str, DeviceSettings]:
    files = sorted((shipped("conf") / "device").glob("*.yaml"))
    devices = {path.stem: typed.build(DeviceSettings, yaml.safe_load(path.read_text())) for path in files}
    return {option: device for option, device in devices.items() if device.peak_tflops}


def recognise(reported_name: str | None, memory_gib: float | None = None) -> DeviceSettings | None:
    """A partition of an AMD GPU has the whole one's name, so only its memory gives it away."""
    if not reported_name or _ANOTHER_PART.search(reported_name):
        return None
    for pattern, option in _OPTIONS.items():
        if re.search(pattern, reported_name):
            known = shipped_devices()[option]
            is_whole = not memory_gib or math.isclose(memory_gib, known.memory_gib or 0, rel_tol=0.1)
            return known if is_whole else None
    return None


def has_tensor_cores(reported_name: str | None, capability: int | None) -> bool:
    """AMD's GPUs report a capability too, which says nothing of their matrix cores."""
    if re.search("AMD|Radeon", reported_name or ""):
        return bool(re.search(r"MI[1-9]\d\d|RX [79]\d\d\d", reported_name or ""))
    is_known = re.search(r"\b(V100|A100|A10G?|H100|H800|L4|L40S?|T4)\b|RTX", reported_name or "")
    return (capability or 0) >= 7 or bool(is_known)
