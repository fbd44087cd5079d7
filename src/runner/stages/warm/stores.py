"""The vendors' caches that an eager pass fills, and the checks that filling them can gain anything."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.caches import miopen
from runner.caches.folders import MIOPEN_RESULTS, VARIABLES, default_cache_dir
from runner.errors import Refused
from runner.files import absolute, ensure_writable
from runner.workload.hardware import Device


@dataclass(frozen=True)
class Store:
    root: Path
    # Each variable that can point the vendor's library at a folder, and the folder in use.
    folders: dict[str, Path]
    # Those variables that another process has to set.
    variables: dict[str, str]


def store_for(device: Device, chosen: Path | None) -> Store | None:
    """None for back ends on which nothing outlives an eager pass."""
    if device.backend == "rocm" and chosen is None:
        folders = {miopen.USER_DB_VARIABLE: miopen.user_db_folder(), miopen.KERNELS_VARIABLE: miopen.kernels_folder()}
        variables = {name: str(folder) for name, folder in folders.items() if os.environ.get(name)}
        return Store(miopen.user_db_folder(), folders, variables)
    root = chosen or default_cache_dir()
    if device.backend == "rocm":
        # MIOpen adds no version to a folder that it is given, and must not load another release's kernels.
        version = ".".join(map(str, miopen_target(device).version))
        folders = {miopen.USER_DB_VARIABLE: root / MIOPEN_RESULTS, miopen.KERNELS_VARIABLE: root / "miopen" / version}
    elif device.backend in VARIABLES:
        name = VARIABLES[device.backend]
        if chosen is None and os.environ.get(name):
            root = absolute(os.environ[name])
            folders = {name: root}
        else:
            folders = {name: root / device.backend}
    else:
        return None
    variables = {name: str(folder) for name, folder in folders.items()}
    if device.backend == "npu":
        variables["ACL_OP_COMPILER_CACHE_MODE"] = "enable"
    return Store(root, folders, variables)


def miopen_target(device: Device) -> miopen.MiopenTarget:
    gpu = torch.cuda.get_device_properties(device.handle)
    # On ROCm this is MIOpen's version, three digits a part.
    number = torch.backends.cudnn.version() or 0
    version = (number // 10**6, number // 1000 % 1000, number % 1000)
    return miopen.MiopenTarget(gpu.gcnArchName.partition(":")[0], gpu.multi_processor_count, version)


def refuse_if_warming_is_defeated(store: Store) -> None:
    """Call this once the networks are built: importing a model can change torch's flags."""
    causes = miopen.defeating_variables(os.environ)
    if causes:
        causes[-1] += " (unset it for this run, and for the program that is to gain)"
    if torch.backends.cudnn.benchmark:
        causes.append("torch.backends.cudnn.benchmark searches again in every process")
    if not torch.backends.cudnn.enabled:
        causes.append("torch.backends.cudnn.enabled is off, so MIOpen is not used")
    if getattr(getattr(torch.backends, "miopen", None), "immediate", False):
        causes.append("torch.backends.miopen.immediate writes no search results")
    mounts = Path("/proc/mounts").read_text(errors="replace")
    for name, folder in store.folders.items():
        if name not in store.variables and (kind := miopen.network_file_system(folder, mounts)):
            causes.append(f"{folder} is on {kind}, so MIOpen would use the temp folder instead (set warm.cache_dir)")
    if causes:
        raise Refused(f"warming would gain nothing: {'; '.join(causes)}")


def ensure_store_writable(store: Store) -> None:
    for folder in store.folders.values():
        ensure_writable(folder, "the kernel cache; warm.cache_dir chooses another")
        for database in (*folder.rglob("*.ukdb"), *folder.glob("*.ufdb.txt")):
            if not os.access(database, os.W_OK):
                raise Refused(f"cannot write to {database}, which another user may own; warm.cache_dir chooses another")
