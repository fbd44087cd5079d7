"""The ROCm back end and MIOpen's cache, as warm and `exec` use them."""

import os
from pathlib import Path
from typing import Any

from runner.backends.backend import Backend, TorchDevice
from runner.backends.kernel_cache import KernelCache, OwnFolders, ProgramSetup, Store
from runner.backends.rocm import bundles, folders
from runner.backends.rocm.find_db import KERNELS_VARIABLE, USER_DB_VARIABLE, read_keys, remove_time_stamps
from runner.backends.rocm.names import miopen_version_text, version_of
from runner.backends.rocm.switches import defeating_flags, defeating_variables


def _library_versions(torch: Any) -> dict[str, str]:
    return {"runtime": str(torch.version.hip), "miopen": str(torch.backends.cudnn.version())}


def _default_folders() -> list[Path]:
    return [folders.user_db_folder(), folders.kernels_folder()]


def _store(chosen: Path | None, torch: Any) -> Store:
    if chosen is None:
        by_variable = {USER_DB_VARIABLE: folders.user_db_folder(), KERNELS_VARIABLE: folders.kernels_folder()}
        variables = {name: str(folder) for name, folder in by_variable.items() if os.environ.get(name)}
        return Store(folders.user_db_folder(), by_variable, variables)
    # Older releases add no version to a folder that they are given, and must not load another release's kernels.
    kernels = chosen / folders.CACHE_PART / miopen_version_text(torch)
    inside = {USER_DB_VARIABLE: chosen / folders.RESULTS_PART, KERNELS_VARIABLE: kernels}
    return Store(chosen, inside, {name: str(folder) for name, folder in inside.items()})


def _defeated_by(torch: Any) -> list[str]:
    causes = defeating_variables(os.environ)
    if causes:
        causes[-1] += " (unset it for this run, and for your program)"
    return causes + defeating_flags(torch) + folders.unusable_default_folders()


def _prepare_program(chosen: Path | None, setup: ProgramSetup) -> None:
    results = _use_cache_dir(chosen, setup) if chosen else _use_own_folders(setup)
    if os.access(results, os.W_OK):
        remove_time_stamps(results)
    setup.find_db_folder = setup.folders[folders.CACHE_PART] = results
    setup.holds_kernels = setup.holds_kernels or any(path.stat().st_size for path in results.glob("*.ufdb.txt"))
    setup.warnings += [f"{cause}, which defeats the cache" for cause in defeating_variables(os.environ)]


def _use_cache_dir(chosen: Path, setup: ProgramSetup) -> Path:
    """Returns the folder of results."""
    if any(chosen.glob("*.ufdb.txt")) and not (chosen / folders.CACHE_PART).exists():
        # `warm.mode=coverage` also takes MIOpen's own results folder as its `warm.cache_dir`.
        results = setup.writable(chosen)
    else:
        setup.kernels_root = setup.writable(chosen / folders.CACHE_PART)
        results = setup.kernels_root / Path(folders.RESULTS_PART).name
        versions = [version_of(release) for release in folders.releases_in(results)]
        # The code inside the program corrects the version, once torch has told it.
        setup.variables[KERNELS_VARIABLE] = str(setup.kernels_root / (versions[0] if versions else "kernels"))
    setup.variables[USER_DB_VARIABLE] = str(results)
    return results


def _use_own_folders(setup: ProgramSetup) -> Path:
    """Returns the folder of results. No variable is needed, unless a folder is read-only."""
    own_results, own_kernels = _default_folders()
    if not own_results.is_dir():
        return own_results
    results, kernels = setup.writable(own_results), setup.writable(own_kernels)
    if results != own_results:
        setup.variables[USER_DB_VARIABLE] = str(results)
    if kernels != own_kernels:
        setup.variables[KERNELS_VARIABLE] = str(folders.variable_for_copied_kernels(kernels))
    if folders.releases_in(results):
        setup.warnings += folders.unusable_default_folders()
    return results


def _searched_problems(results: Path) -> set[str]:
    return {key for path in results.glob("*.ufdb.txt") for key in read_keys(path)}


_MIOPEN = KernelCache(
    part=folders.CACHE_PART,
    store=_store,
    prepare_program=_prepare_program,
    finish_restore=bundles.finish_restore,
    defeated_by=_defeated_by,
    list_compiled=_searched_problems,
    has_find_db=True,
    own_folders=OwnFolders(_default_folders, bundles.name_in_cache, bundles.restore_path, bundles.is_local),
)
ROCM = Backend(
    "rocm",
    # ROCm's torch calls its devices "cuda".
    TorchDevice("cuda", version_fields={"hip": True}),
    library_versions=_library_versions,
    caches=(_MIOPEN,),
    has_convolution_library=True,
)
