"""Turns a warm cache into the variables that a program needs in order to use it."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from runner.backends.cache_folder import SWITCHES, VARIABLES, default_cache_dir
from runner.backends.read_only import is_read_only, writable_copy
from runner.backends.rocm import folders as miopen
from runner.backends.rocm.find_db import KERNELS_VARIABLE, USER_DB_VARIABLE, remove_time_stamps
from runner.backends.rocm.misses import MISSES_FILE
from runner.backends.rocm.names import version_of
from runner.backends.rocm.switches import defeating_variables
from runner.errors import Refused
from runner.inject.environment import ExecSettings

# Switches of the other libraries under which their caches are not used, and the values that do so.
_DEFEATING_VALUES = {
    "inductor": {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1", "TORCHINDUCTOR_FX_GRAPH_CACHE": "0"},
    "triton": {"TRITON_ALWAYS_COMPILE": "1"},
    "xpu": {"NEO_CACHE_PERSISTENT": "0"},
}


@dataclass
class PreparedCache:
    variables: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    holds_kernels: bool = False

    def writable(self, folder: Path) -> Path:
        """The libraries write to their caches even when they only read from them, and fail if they cannot."""
        if not is_read_only(folder):
            return folder
        try:
            copy = writable_copy(folder)
        except OSError as error:
            self.warnings.append(f"{folder} is read-only, and no copy could be made in the temp folder: {error}")
            return folder
        self.warnings.append(f"{folder} is read-only, so new results and misses go to a copy in {copy}")
        return copy


def prepare_cache(chosen: Path | None, find_db: Path | None) -> PreparedCache:
    if chosen and chosen.exists() and not chosen.is_dir():
        raise Refused(f"--cache-dir: {chosen} is not a folder; --find-db takes a file")
    cache = PreparedCache()
    results, kernels_root = _miopen_in(chosen, cache) if chosen else (_miopens_own_folders(cache), None)
    if os.access(results, os.W_OK):
        remove_time_stamps(results)
    cache.holds_kernels = any(path.stat().st_size for path in results.glob("*.ufdb.txt"))
    cache.warnings += [f"{cause}, which defeats the cache" for cause in defeating_variables(os.environ)]
    _add_other_libraries(chosen, cache)

    if find_db and not find_db.stat().st_size:
        cache.warnings.append(f"the find-db {find_db} is empty, so nothing is warmed")
    if not find_db and not cache.holds_kernels:
        places = chosen or f"{miopen.user_db_folder()} and {default_cache_dir()}"
        state = "does not exist" if chosen and not chosen.exists() else "is empty"
        cache.warnings.append(f"the cache in {places} {state}, so no kernel is warmed; run a warm job first")
    settings = ExecSettings(
        results_folder=str(results),
        miss_log=str(results / MISSES_FILE),
        kernels_root=str(kernels_root) if kernels_root else None,
        find_db=str(find_db) if find_db else None,
    )
    cache.variables.update(settings.variables())
    return cache


def _miopen_in(chosen: Path, cache: PreparedCache) -> tuple[Path, Path | None]:
    """The folder of results, and the folder that holds the kernels of each version."""
    if any(chosen.glob("*.ufdb.txt")) and not (chosen / miopen.CACHE_PART).exists():
        # `warm.mode=coverage` also takes MIOpen's own results folder as its `warm.cache_dir`.
        results = cache.writable(chosen)
        cache.variables[USER_DB_VARIABLE] = str(results)
        return results, None
    root = cache.writable(chosen / miopen.CACHE_PART)
    results = root / Path(miopen.RESULTS_PART).name
    versions = [version_of(release) for release in miopen.releases_in(results)]
    # The code inside the program corrects the version, once torch has told it.
    cache.variables[KERNELS_VARIABLE] = str(root / (versions[0] if versions else "kernels"))
    cache.variables[USER_DB_VARIABLE] = str(results)
    return results, root


def _miopens_own_folders(cache: PreparedCache) -> Path:
    """The folder of results. No variable is needed, unless a folder is read-only."""
    results, kernels = miopen.user_db_folder(), miopen.kernels_folder()
    if not results.is_dir():
        return results
    results, kernels = cache.writable(results), cache.writable(kernels)
    if results != miopen.user_db_folder():
        cache.variables[USER_DB_VARIABLE] = str(results)
    if kernels != miopen.kernels_folder():
        cache.variables[KERNELS_VARIABLE] = str(miopen.variable_for_copied_kernels(kernels))
    if miopen.releases_in(results):
        cache.warnings += miopen.unusable_default_folders()
    return results


def _add_other_libraries(chosen: Path | None, cache: PreparedCache) -> None:
    """A library whose part is absent keeps its own folder, which may hold more than ours."""
    for part, variable in VARIABLES.items():
        own, users = (chosen or default_cache_dir()) / part, os.environ.get(variable)
        if own.is_dir() and (chosen or not users):
            cache.variables[variable] = str(cache.writable(own))
            folder = own
        elif users and not chosen and part in SWITCHES:
            # Without a `warm.cache_dir`, an eager pass fills the folder that the user's variable names.
            folder = Path(users)
        else:
            if own.is_dir():
                cache.warnings.append(f"{variable}={users} hides the warmed {own}; unset it, or give --cache-dir")
            continue
        cache.variables.update(SWITCHES.get(part, {}))
        cache.holds_kernels = cache.holds_kernels or any(folder.glob("[!.]*"))
        for name, value in _DEFEATING_VALUES.get(part, {}).items():
            if os.environ.get(name) == value:
                cache.warnings.append(f"{name}={value} defeats the cache in {folder}")
