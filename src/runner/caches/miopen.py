"""Where MIOpen keeps its search results and compiled kernels, and what stops it from keeping them."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from runner.errors import Refused
from runner.files import absolute

USER_DB_VARIABLE = "MIOPEN_USER_DB_PATH"
KERNELS_VARIABLE = "MIOPEN_CUSTOM_CACHE_DIR"
SYSTEM_DB_VARIABLE = "MIOPEN_SYSTEM_DB_PATH"

_OFF = {"", "0", "off", "no", "false", "disable", "disabled"}
_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "ceph", "lustre", "gpfs", "afs", "ocfs2", "gfs2"}


@dataclass(frozen=True)
class MiopenTarget:
    """MIOpen uses only results that were found for the same GPU by the same release."""

    arch: str
    compute_units: int
    version: tuple[int, ...]

    @property
    def gpu(self) -> str:
        units = self.compute_units
        return f"{self.arch}_{units}" if units <= 64 else f"{self.arch}{units:x}"

    def user_dbs(self, folder: Path) -> list[Path]:
        start = f"{self.gpu}.HIP.{'_'.join(map(str, self.version))}"
        return sorted([*folder.glob(f"{start}.ufdb.txt"), *folder.glob(f"{start}[_-]*.ufdb.txt")])


def user_db_folder() -> Path:
    return absolute(os.environ.get(USER_DB_VARIABLE) or "~/.config/miopen")


def kernels_folder() -> Path:
    return absolute(os.environ.get(KERNELS_VARIABLE) or "~/.cache/miopen")


def kernels_folder_for(release: str) -> Path:
    return kernels_folder() if os.environ.get(KERNELS_VARIABLE) else kernels_folder() / release


def release_of(find_db_name: str) -> str:
    """`3.5.0.abc` for `gfx1100_48.HIP.3_5_0_abc.ufdb.txt`; empty for another kind of name."""
    found = re.search(r"\.HIP\.(\d+_\d+_\d+[^/]*)\.ufdb\.txt$", find_db_name)
    return found[1].replace("_", ".", 3) if found else ""


def releases_in(folder: Path) -> list[str]:
    """The one used last comes first."""
    return [
        release_of(path.name) for path in sorted(folder.rglob("*.ufdb.txt"), key=lambda path: -path.stat().st_mtime)
    ]


def system_db_folders(torch_folder: Path) -> list[Path]:
    if os.environ.get(SYSTEM_DB_VARIABLE):
        return [absolute(os.environ[SYSTEM_DB_VARIABLE])]
    return [prefix / "share/miopen/db" for prefix in (torch_folder, Path(os.environ.get("ROCM_PATH", "/opt/rocm")))]


def system_dbs(gpu: str, folders: Iterable[Path]) -> list[Path]:
    """The first that there is, if any."""
    return [path for folder in folders if (path := folder / f"{gpu}.HIP.fdb.txt").is_file()][:1]


def read_find_db(path: Path) -> dict[str, str]:
    """Each problem's key and its value, which has several forms and is not looked into."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise Refused(f"cannot read the find-db {path}: {error.strerror}") from error
    entries = (line.strip().partition("=") for line in text.splitlines())
    return {key: value for key, _, value in entries if value}


def keys_in(paths: Iterable[Path]) -> set[str]:
    return {key for path in paths for key in read_find_db(path)}


def defeating_variables(environ: Mapping[str, str]) -> list[str]:
    """A sentence for each variable under which warming would gain nothing."""
    found = []
    mode = environ.get("MIOPEN_FIND_MODE", "")
    if mode.upper() in ("FAST", "2"):
        found.append(f"MIOPEN_FIND_MODE={mode} writes no search results")
    if mode.upper() in ("NORMAL", "1"):
        found.append(f"MIOPEN_FIND_MODE={mode} searches again in every process")
    for name, effect in (
        ("MIOPEN_DISABLE_CACHE", "keeps no compiled kernels"),
        ("MIOPEN_DEBUG_DISABLE_FIND_DB", "neither reads nor writes search results"),
    ):
        if environ.get(name, "").lower() not in _OFF:
            found.append(f"{name}={environ[name]} {effect}")
    return found


def network_file_system(folder: Path, mounts: str) -> str | None:
    """The type of the folder's file system if it is a networked one. `mounts` is the text of /proc/mounts."""
    types = {Path(line.split()[1].replace("\\040", " ")): line.split()[2] for line in mounts.splitlines()}
    real = folder.resolve()
    kind = next((types[place] for place in (real, *real.parents) if place in types), None)
    return kind if kind in _NETWORK_FILE_SYSTEMS else None
