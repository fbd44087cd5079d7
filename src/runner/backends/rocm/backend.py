"""The ROCm back end and MIOpen's cache: as warm and `exec` use them, and where a bundle and a restore put its files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.backends.backend import Backend, TorchDevice
from runner.backends.kernel_cache import KernelCache, OwnFolders, ProgramSetup, Store
from runner.backends.rocm import find_db, folders
from runner.backends.rocm.exec_files import MISSES_FILE, ROUTE_SUFFIX
from runner.backends.rocm.find_db import KERNELS_VARIABLE, USER_DB_VARIABLE, adds_version_folder, version_of
from runner.backends.rocm.folders import CACHE_PART, RESULTS_PART
from runner.backends.rocm.switches import defeating_flags, defeating_variables

_RESULT_SUFFIXES = (".ufdb.txt", ".udb.txt", ".udb", ".warmed.txt", ROUTE_SUFFIX)


def is_local(name: str) -> bool:
    path = Path(name)
    return "miopen-lockfiles" in path.parts or name.endswith(".txt.time") or path.name == MISSES_FILE


def name_in_cache(path: Path, sources: Sequence[Path]) -> str | None:
    if path.name.endswith(_RESULT_SUFFIXES):
        return f"{RESULTS_PART}/{path.name}"
    if path.suffix != ".ukdb":
        return None
    # A folder that an older MIOpen was given has no release in its name, but its find-db has.
    releases = [path.parent.name, *(release for source in sources for release in folders.releases_in(source))]
    release = next((name for name in releases if version_of(name)), "")
    if adds_version_folder(release):
        return f"{CACHE_PART}/{version_of(release)}/{release}/{path.name}"
    return f"{CACHE_PART}/{version_of(release) or 'kernels'}/{path.name}"


def restore_path(name: str, names: Sequence[str], root: Path | None) -> tuple[Path, Path]:
    if name.startswith(f"{RESULTS_PART}/"):
        if root:
            return root, root / name
        return folders.user_db_folder(), folders.user_db_folder() / name.removeprefix(f"{RESULTS_PART}/")
    # Kernels lie in `<version>/`, or in `<version>/<release>/` where MIOpen adds that folder itself.
    folder, _, file = name.removeprefix(f"{CACHE_PART}/").rpartition("/")
    version, _, nested_release = folder.partition("/")
    # A release is the version and a build tag, as in the find-db's name.
    releases = (release for release in map(find_db.release_of, names) if release and version_of(release) == version)
    release = nested_release or next(releases, version)
    if root is None:
        kernels = folders.kernels_folder()
        # An older release uses a folder that it is given as it is.
        if os.environ.get(KERNELS_VARIABLE) and not adds_version_folder(release) and not nested_release:
            return kernels, kernels / file
        return kernels, kernels / release / file
    if adds_version_folder(release) and not nested_release:
        # Bundles of our first release have no such folder.
        return root, root / CACHE_PART / version / release / file
    return root, root / name


def finish_restore(root: Path, paths: Sequence[Path]) -> dict[str, str]:
    """MIOpen's own folders need no variable."""
    variables = {}
    for path in paths:
        find_db.remove_time_stamps(path.parent)
        if not path.is_relative_to(root):
            continue
        if path.name.endswith("fdb.txt"):
            variables[USER_DB_VARIABLE] = str(path.parent)
        elif path.suffix == ".ukdb":
            # Only as far as `miopen/<version>`: MIOpen adds the release's folder itself.
            variables[KERNELS_VARIABLE] = str(root.joinpath(*path.parent.relative_to(root).parts[:2]))
    return variables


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
    kernels = chosen / CACHE_PART / find_db.miopen_version_text(torch)
    inside = {USER_DB_VARIABLE: chosen / RESULTS_PART, KERNELS_VARIABLE: kernels}
    return Store(chosen, inside, {name: str(folder) for name, folder in inside.items()})


def _defeated_by(torch: Any) -> list[str]:
    causes = defeating_variables(os.environ)
    if causes:
        causes[-1] += " (unset it for this run, and for your program)"
    return causes + defeating_flags(torch) + folders.unusable_default_folders()


def _prepare_program(chosen: Path | None, setup: ProgramSetup) -> None:
    results = _use_cache_dir(chosen, setup) if chosen else _use_own_folders(setup)
    if os.access(results, os.W_OK):
        find_db.remove_time_stamps(results)
    setup.find_db_folder = setup.folders[CACHE_PART] = results
    setup.holds_kernels = setup.holds_kernels or any(path.stat().st_size for path in results.glob("*.ufdb.txt"))
    setup.warnings += [f"{cause}, which defeats the cache" for cause in defeating_variables(os.environ)]


def _use_cache_dir(chosen: Path, setup: ProgramSetup) -> Path:
    """Returns the folder of results."""
    if any(chosen.glob("*.ufdb.txt")) and not (chosen / CACHE_PART).exists():
        # `warm.mode=coverage` also takes MIOpen's own results folder as its `warm.cache_dir`.
        results = setup.writable(chosen)
    else:
        setup.kernels_root = setup.writable(chosen / CACHE_PART)
        results = setup.kernels_root / Path(RESULTS_PART).name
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
    return {key for path in results.glob("*.ufdb.txt") for key in find_db.read_keys(path)}


_MIOPEN = KernelCache(
    part=CACHE_PART,
    store=_store,
    prepare_program=_prepare_program,
    finish_restore=finish_restore,
    defeated_by=_defeated_by,
    list_compiled=_searched_problems,
    has_find_db=True,
    own_folders=OwnFolders(_default_folders, name_in_cache, restore_path, is_local),
)
ROCM = Backend(
    "rocm",
    # ROCm's torch calls its devices "cuda".
    TorchDevice("cuda", version_fields={"hip": True}),
    library_versions=_library_versions,
    caches=(_MIOPEN,),
    has_convolution_library=True,
)
