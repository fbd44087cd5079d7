"""The variables and torch flags that decide whether MIOpen keeps its results, and which layout it is given."""

import os
import re
from collections.abc import Mapping
from typing import Any

from .find_db import FIND_MODE_VARIABLE

NHWC_VARIABLE = "PYTORCH_MIOPEN_SUGGEST_NHWC"

_OFF = {"", "0", "off", "no", "false", "disable", "disabled"}
_DEFEATING_SWITCHES = {
    "MIOPEN_DISABLE_CACHE": "keeps no compiled kernels",
    "MIOPEN_DEBUG_DISABLE_FIND_DB": "neither reads nor writes search results",
    "MIOPEN_DEBUG_DISABLE_USER_DB": "neither reads nor writes the user's databases",
    "MIOPEN_DEBUG_FORCE_IMMED_MODE_FALLBACK": "ignores search results",
}


def defeating_variables(environ: Mapping[str, str]) -> list[str]:
    """A sentence for each variable under which warming would not help."""
    found = []
    mode = environ.get(FIND_MODE_VARIABLE, "")
    if mode.upper() in ("FAST", "2"):
        found.append(f"{FIND_MODE_VARIABLE}={mode} writes no search results")
    if mode.upper() in ("NORMAL", "1"):
        found.append(f"{FIND_MODE_VARIABLE}={mode} searches again in every process")
    enforce = environ.get("MIOPEN_FIND_ENFORCE", "")
    if enforce.upper() not in ("", "0", "1", "NONE"):
        found.append(f"MIOPEN_FIND_ENFORCE={enforce} overrides the stored search results")
    for name, effect in _DEFEATING_SWITCHES.items():
        if environ.get(name, "").lower() not in _OFF:
            found.append(f"{name}={environ[name]} {effect}")
    return found


def defeating_flags(torch: Any) -> list[str]:
    """The same for torch's flags. What they mean for MIOpen changed in torch 2.7 and again in 2.9."""
    cudnn, version = torch.backends.cudnn, _major_minor(torch.__version__)
    found = []
    if not cudnn.enabled:
        found.append("torch.backends.cudnn.enabled is off, so MIOpen is not used")
    if version < (2, 7):
        if not cudnn.benchmark:
            found.append("torch.backends.cudnn.benchmark is off, so torch 2.6 keeps no search results")
        return found
    if cudnn.benchmark:
        found.append("torch.backends.cudnn.benchmark searches again in every process")
    if version < (2, 9):
        if cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
            found.append("torch.backends.cudnn.deterministic keeps no search results in torch 2.7 and 2.8")
    elif torch.backends.miopen.immediate:
        found.append("torch.backends.miopen.immediate writes no search results")
    return found


def keeps_channels_last(torch: Any) -> bool:
    """Whether torch gives channels-last tensors to MIOpen as they are. If not, it makes them contiguous first."""
    chosen = os.environ.get(NHWC_VARIABLE)
    if chosen in ("0", "1"):
        return chosen == "1"
    on_rocm_7 = _major_minor(torch.version.hip or "0.0") >= (7, 0)
    return on_rocm_7 and _major_minor(torch.__version__) in ((2, 9), (2, 10))


def _major_minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])
