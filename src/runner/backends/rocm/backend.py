"""The ROCm back end and MIOpen's cache: where its search results and compiled kernels lie, and AMD's shipped results;
how warm and `exec` use them; and where a bundle and a restore put its files.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.backends.backend import Backend, TorchDevice
from runner.backends.kernel_cache import KernelCache, ProgramSetup, Store
from runner.backends.rocm import find_db
from runner.backends.rocm.exec_files import MISSES_FILE, ROUTE_SUFFIX
from runner.backends.rocm.find_db import KERNELS_VARIABLE, USER_DB_VARIABLE, adds_version_folder, version_of
from runner.formats.files import absolute

SYSTEM_DB_VARIABLE = "MIOPEN_SYSTEM_DB_PATH"
# In a `warm.cache_dir`: the search results, and beside them one folder of kernels for each version of MIOpen.
CACHE_PART = "miopen"
RESULTS_PART = "miopen/db"
_SHIPPED_FOLDER = "share/miopen/db"
# The types that MIOpen itself takes for a network file system. GPFS is not one of them.
_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "ceph", "lustre", "afs", "ocfs2", "gfs2"}
_RESULT_SUFFIXES = (".ufdb.txt", ".udb.txt", ".udb", ".warmed.txt", ROUTE_SUFFIX)


def user_db_folder() -> Path:
    return absolute(os.environ.get(USER_DB_VARIABLE) or "~/.config/miopen")


def kernels_folder() -> Path:
    return absolute(os.environ.get(KERNELS_VARIABLE) or "~/.cache/miopen")


def own_folders() -> dict[str, Path]:
    return {USER_DB_VARIABLE: user_db_folder(), KERNELS_VARIABLE: kernels_folder()}


def variable_for_copied_kernels(copy: Path) -> Path:
    """What `MIOPEN_CUSTOM_CACHE_DIR` must be, so that MIOpen finds its kernels in a copy of `kernels_folder()`."""
    releases = releases_in(user_db_folder())
    if releases and not os.environ.get(KERNELS_VARIABLE) and not adds_version_folder(releases[0]):
        return copy / releases[0]
    return copy


def releases_in(folder: Path) -> list[str]:
    """The one used last comes first."""
    newest_first = sorted(folder.rglob("*.ufdb.txt"), key=lambda path: -path.stat().st_mtime)
    return [release for path in newest_first if (release := find_db.release_of(path.name))]


def shipped_folders(torch_folder: Path, memory_map: str) -> list[Path]:
    """`memory_map` is the text of /proc/self/maps. Some wheels keep libMIOpen outside torch's folder."""
    if os.environ.get(SYSTEM_DB_VARIABLE):
        return [absolute(os.environ[SYSTEM_DB_VARIABLE])]
    for line in memory_map.splitlines():
        library = Path(line.split(maxsplit=5)[-1])
        if library.name.startswith("libMIOpen.so"):
            return [library.parents[1] / _SHIPPED_FOLDER]
    return [torch_folder / _SHIPPED_FOLDER, Path(os.environ.get("ROCM_PATH", "/opt/rocm"), _SHIPPED_FOLDER)]


def shipped_find_db(gpu: str, folders: list[Path]) -> Path | None:
    """Like MIOpen: this GPU's own file, or else the file of its architecture with the nearest compute units."""
    wanted = find_db.parse_gpu_name(gpu)
    if wanted is None:
        return None
    for folder in folders:
        if (exact := folder / f"{gpu}.HIP.fdb.txt").is_file():
            return exact
        distances = {}
        for path in sorted(folder.glob("*.HIP.fdb.txt")):
            found = find_db.parse_gpu_name(path.name)
            if found and found[0] == wanted[0]:
                distances[path] = abs(found[1] - wanted[1])
        if distances:
            return min(distances, key=distances.__getitem__)
    return None


def network_file_system(folder: Path, mounts: str) -> str | None:
    """The type of the folder's file system if it is a networked one. `mounts` is the text of /proc/mounts."""
    types = {Path(line.split()[1].replace("\\040", " ")): line.split()[2] for line in mounts.splitlines()}
    real = folder.resolve()
    kind = next((types[place] for place in (real, *real.parents) if place in types), None)
    return kind if kind in _NETWORK_FILE_SYSTEMS else None


def unusable_default_folders() -> list[str]:
    """A sentence for each default folder that MIOpen will not use."""
    mounts = Path("/proc/mounts").read_text(errors="replace")
    found = []
    for variable, folder in own_folders().items():
        if not os.environ.get(variable) and (kind := network_file_system(folder, mounts)):
            found.append(f"{folder} is on {kind}, so MIOpen would use the temp folder instead (set warm.cache_dir)")
    return found


def is_local(name: str) -> bool:
    """Whether the file describes only this machine's use, so that a bundle leaves it out."""
    path = Path(name)
    return "miopen-lockfiles" in path.parts or name.endswith(".txt.time") or path.name == MISSES_FILE


def name_in_cache(path: Path, sources: Sequence[Path]) -> str | None:
    """A file's path in a cache folder, or None if it is not MIOpen's. `sources` are the bundle's inputs."""
    if path.name.endswith(_RESULT_SUFFIXES):
        return f"{RESULTS_PART}/{path.name}"
    if path.suffix != ".ukdb":
        return None
    # A folder that an older MIOpen was given has no release in its name, but its find-db has.
    releases = [path.parent.name, *(release for source in sources for release in releases_in(source))]
    release = next((name for name in releases if version_of(name)), "")
    if adds_version_folder(release):
        return f"{CACHE_PART}/{version_of(release)}/{release}/{path.name}"
    return f"{CACHE_PART}/{version_of(release) or 'kernels'}/{path.name}"


def restore_path(name: str, names: Sequence[str], root: Path | None) -> tuple[Path, Path]:
    """The folder that a restored file must stay inside, and its path. Without `root`, it is one of MIOpen's own."""
    if name.startswith(f"{RESULTS_PART}/"):
        if root:
            return root, root / name
        return user_db_folder(), user_db_folder() / name.removeprefix(f"{RESULTS_PART}/")
    # Kernels lie in `<version>/`, or in `<version>/<release>/` where MIOpen adds that folder itself.
    folder, _, file = name.removeprefix(f"{CACHE_PART}/").rpartition("/")
    version, _, nested_release = folder.partition("/")
    # A release is the version and a build tag, as in the find-db's name.
    releases = (release for release in map(find_db.release_of, names) if release and version_of(release) == version)
    release = nested_release or next(releases, version)
    if root is None:
        kernels = kernels_folder()
        # An older release uses a folder that it is given as it is.
        if os.environ.get(KERNELS_VARIABLE) and not adds_version_folder(release) and not nested_release:
            return kernels, kernels / file
        return kernels, kernels / release / file
    if adds_version_folder(release) and not nested_release:
        # Bundles of our first release have no such folder.
        return root, root / CACHE_PART / version / release / file
    return root, root / name


class _MiopenCache(KernelCache):
    """It has two folders. Without a `warm.cache_dir` they are MIOpen's own."""

    def store(self, chosen: Path | None, torch: Any) -> Store:
        if chosen is None:
            variables = {name: str(folder) for name, folder in own_folders().items() if os.environ.get(name)}
            return Store(user_db_folder(), own_folders(), variables)
        # Older releases add no version to a folder that they are given, and must not load another release's kernels.
        kernels = chosen / CACHE_PART / find_db.miopen_version_text(torch)
        inside = {USER_DB_VARIABLE: chosen / RESULTS_PART, KERNELS_VARIABLE: kernels}
        return Store(chosen, inside, {name: str(folder) for name, folder in inside.items()})

    def prepare_program(self, chosen: Path | None, setup: ProgramSetup) -> None:
        results = _use_cache_dir(chosen, setup) if chosen else _use_own_folders(setup)
        if os.access(results, os.W_OK):
            find_db.remove_time_stamps(results)
        setup.find_db_folder = setup.folders[CACHE_PART] = results
        setup.holds_kernels = setup.holds_kernels or any(path.stat().st_size for path in results.glob("*.ufdb.txt"))
        setup.warnings += [f"{cause}, which defeats the cache" for cause in find_db.defeating_variables(os.environ)]

    def finish_restore(self, root: Path, paths: Sequence[Path]) -> dict[str, str]:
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

    def defeated_by(self, torch: Any) -> list[str]:
        if causes := find_db.defeating_variables(os.environ):
            causes[-1] += " (unset it for this run, and for your program)"
        return causes + find_db.defeating_flags(torch) + unusable_default_folders()

    def list_compiled(self, folder: Path) -> set[str]:
        return {key for path in folder.glob("*.ufdb.txt") for key in find_db.read_keys(path)}


def _use_cache_dir(chosen: Path, setup: ProgramSetup) -> Path:
    """Returns the folder of results."""
    if any(chosen.glob("*.ufdb.txt")) and not (chosen / CACHE_PART).exists():
        # `warm.mode=coverage` also takes MIOpen's own results folder as its `warm.cache_dir`.
        results = setup.writable(chosen)
    else:
        setup.kernels_root = setup.writable(chosen / CACHE_PART)
        results = setup.kernels_root / Path(RESULTS_PART).name
        versions = [version_of(release) for release in releases_in(results)]
        # The code inside the program corrects the version, once torch has told it.
        setup.variables[KERNELS_VARIABLE] = str(setup.kernels_root / (versions[0] if versions else "kernels"))
    setup.variables[USER_DB_VARIABLE] = str(results)
    return results


def _use_own_folders(setup: ProgramSetup) -> Path:
    """Returns the folder of results. No variable is needed, unless a folder is read-only."""
    own_results, own_kernels = own_folders().values()
    if not own_results.is_dir():
        return own_results
    results, kernels = setup.writable(own_results), setup.writable(own_kernels)
    if results != own_results:
        setup.variables[USER_DB_VARIABLE] = str(results)
    if kernels != own_kernels:
        setup.variables[KERNELS_VARIABLE] = str(variable_for_copied_kernels(kernels))
    if releases_in(results):
        setup.warnings += unusable_default_folders()
    return results


ROCM = Backend(
    "rocm",
    # ROCm's torch calls its devices "cuda".
    TorchDevice("cuda", version_fields={"hip": True}),
    library_versions=lambda torch: {"runtime": str(torch.version.hip), "miopen": str(torch.backends.cudnn.version())},
    cache=_MiopenCache(CACHE_PART, variable="", has_find_db=True),
    has_convolution_library=True,
)
