"""The vendors' caches that an eager pass fills, and the checks that filling them can gain anything."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from runner.backends.cache_folder import SWITCHES, VARIABLES, default_cache_dir
from runner.backends.rocm import folders as miopen
from runner.backends.rocm.find_db import KERNELS_VARIABLE, USER_DB_VARIABLE
from runner.backends.rocm.names import miopen_version_text
from runner.backends.rocm.switches import defeating_flags, defeating_variables
from runner.errors import Refused
from runner.formats.files import absolute, ensure_writable


@dataclass(frozen=True)
class Store:
    root: Path
    # Each variable that can point the vendor's library at a folder, and the folder in use.
    folders: dict[str, Path]
    # Those variables that another process has to set.
    variables: dict[str, str]


def prepare_driver_stores(wanted_backend: str, chosen: Path | None) -> dict[str, Store]:
    """Sets the variables of Ascend and XPU, if the job may run there. A driver can read them when a device opens."""
    installed = {"npu": find_spec("torch_npu") is not None, "xpu": torch.xpu._is_compiled()}
    stores = {}
    for backend in SWITCHES:
        if wanted_backend == backend or (wanted_backend == "auto" and installed[backend]):
            variable = VARIABLES[backend]
            if chosen is None and os.environ.get(variable):
                root = folder = absolute(os.environ[variable])
            else:
                root = chosen or default_cache_dir()
                folder = root / backend
            stores[backend] = Store(root, {variable: folder}, {variable: str(folder), **SWITCHES[backend]})
            os.environ.update(stores[backend].variables)
            if installed[backend]:
                ensure_store_writable(stores[backend])
    return stores


def miopen_store(chosen: Path | None) -> Store:
    if chosen is None:
        folders = {USER_DB_VARIABLE: miopen.user_db_folder(), KERNELS_VARIABLE: miopen.kernels_folder()}
        variables = {name: str(folder) for name, folder in folders.items() if os.environ.get(name)}
        return Store(miopen.user_db_folder(), folders, variables)
    # Older releases add no version to a folder that they are given, and must not load another release's kernels.
    version = miopen_version_text(torch)
    folders = {USER_DB_VARIABLE: chosen / miopen.RESULTS_PART, KERNELS_VARIABLE: chosen / miopen.CACHE_PART / version}
    return Store(chosen, folders, {name: str(folder) for name, folder in folders.items()})


def refuse_if_warming_is_defeated() -> None:
    """Call this once the networks are built: importing a model can change torch's flags."""
    causes = defeating_variables(os.environ)
    if causes:
        causes[-1] += " (unset it for this run, and for the program that is to gain)"
    causes += defeating_flags(torch) + miopen.unusable_default_folders()
    if causes:
        raise Refused(f"warming would gain nothing: {'; '.join(causes)}")


def ensure_store_writable(store: Store) -> None:
    for folder in store.folders.values():
        ensure_writable(folder, "the kernel cache; warm.cache_dir chooses another")
        for database in (*folder.rglob("*.ukdb"), *folder.glob("*.ufdb.txt")):
            if not os.access(database, os.W_OK):
                raise Refused(f"cannot write to {database}, which another user may own; warm.cache_dir chooses another")
