"""Where MIOpen keeps its search results and compiled kernels, and where AMD's shipped results lie."""

import os
from pathlib import Path

from runner.backends.rocm import find_db
from runner.backends.rocm.find_db import KERNELS_VARIABLE, USER_DB_VARIABLE
from runner.formats.files import absolute

SYSTEM_DB_VARIABLE = "MIOPEN_SYSTEM_DB_PATH"
# In a `warm.cache_dir`: the search results, and beside them one folder of kernels for each version of MIOpen.
CACHE_PART = "miopen"
RESULTS_PART = "miopen/db"
_SHIPPED_FOLDER = "share/miopen/db"
# The types that MIOpen itself takes for a network file system. GPFS is not one of them.
_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "ceph", "lustre", "afs", "ocfs2", "gfs2"}


def user_db_folder() -> Path:
    return absolute(os.environ.get(USER_DB_VARIABLE) or "~/.config/miopen")


def kernels_folder() -> Path:
    return absolute(os.environ.get(KERNELS_VARIABLE) or "~/.cache/miopen")


def variable_for_copied_kernels(copy: Path) -> Path:
    """What `MIOPEN_CUSTOM_CACHE_DIR` must be, so that MIOpen finds its kernels in a copy of `kernels_folder()`."""
    releases = releases_in(user_db_folder())
    if releases and not os.environ.get(KERNELS_VARIABLE) and not find_db.adds_version_folder(releases[0]):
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
    for variable, folder in ((USER_DB_VARIABLE, user_db_folder()), (KERNELS_VARIABLE, kernels_folder())):
        if not os.environ.get(variable) and (kind := network_file_system(folder, mounts)):
            found.append(f"{folder} is on {kind}, so MIOpen would use the temp folder instead (set warm.cache_dir)")
    return found
