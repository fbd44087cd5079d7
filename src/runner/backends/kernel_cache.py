"""A library's cache of kernels: where it lies, what defeats it, and how it reaches a program or another machine."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..formats.files import absolute
from ..formats.read_only import is_read_only, writable_copy
from .cache_folder import default_cache_dir


@dataclass(frozen=True)
class Store:
    """The folders that one warm run fills."""

    root: Path
    # Each variable that can point the library at a folder, and the folder in use.
    folders: dict[str, Path]
    # Those variables that another process has to set.
    variables: dict[str, str]


@dataclass
class ProgramSetup:
    """What is gathered from the caches before a program starts."""

    # A plain `exec` leaves a library its own folder unless the cache has files of it. A hit there would prove nothing,
    # so the others do not. A `check` also ignores the user's variables.
    purpose: Literal["exec", "report", "warm", "check"] = "exec"
    variables: dict[str, str] = field(default_factory=dict)
    # By the cache's name: the folder that the program will use, and the user's variable if that chose it.
    folders: dict[str, Path] = field(default_factory=dict)
    users_variables: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    holds_kernels: bool = False
    # For the convolution adapter: the folder with the find-db, and the one with each library version's kernels.
    find_db_folder: Path | None = None
    kernels_root: Path | None = None

    def writable(self, folder: Path) -> Path:
        """The libraries write to their caches even when they only read from them, and fail if they cannot."""
        if not is_read_only(folder):
            return folder
        try:
            copy = writable_copy(folder)
        except OSError as error:
            self.warnings.append(f"{folder} is read-only, and no copy could be made in the temp folder: {error}")
            return folder
        if folder.exists():
            self.warnings.append(f"{folder} is read-only, so new results and misses go to a copy in {copy}")
        return copy


@dataclass(frozen=True)
class OwnFolders:
    """For a library whose files are warmed in its own default folders, outside any `warm.cache_dir`."""

    # The first is the one that a warm run reports, and it brings the others along into a bundle.
    folders: Callable[[], list[Path]]
    # A file's path in a cache folder, or None if the file is not this library's. It also gets the bundle's inputs.
    name_in_cache: Callable[[Path, Sequence[Path]], str | None]
    # Where a file is restored, given all names in the bundles and the cache folder, or None for the default folders.
    # It returns the folder that the file must stay inside, and the file's path.
    restore_path: Callable[[str, Sequence[str], Path | None], tuple[Path, Path]]
    # Whether the file with this path describes only this machine's use, so that a bundle leaves it out.
    is_local: Callable[[str], bool]


@dataclass(frozen=True)
class KernelCache:
    # Its subfolder in a `warm.cache_dir`.
    part: str
    # Both get the `warm.cache_dir`, or None for the default. The first also gets torch.
    store: Callable[[Path | None, Any], Store]
    prepare_program: Callable[[Path | None, ProgramSetup], None]
    # Gets the cache folder and the paths of the restored files. Returns the variables that a program then needs.
    finish_restore: Callable[[Path, Sequence[Path]], dict[str, str]]
    # A sentence for each setting under which warming would not help. It gets torch.
    defeated_by: Callable[[Any], list[str]]
    # The names of the things in a folder that had to be compiled or searched for.
    list_compiled: Callable[[Path], set[str]]
    # Whether a driver may read the variables as early as when the device is opened.
    is_read_at_device_start: bool = False
    # Whether it lists convolution problems in a find-db, which warm can count and `exec` can adapt to.
    has_find_db: bool = False
    own_folders: OwnFolders | None = None
    variable: str | None = None
    # Matches the start of a file's path. Files with the same match are one entry, which `cache clean` may remove.
    entry_pattern: str | None = None
    # Globs, one of which matches in a folder that the library has filled.
    marks: tuple[str, ...] = ()
    # Whether each entry's key names the hardware, so that a restore need not compare the machines.
    names_its_hardware: bool = False


def files_in(folder: Path) -> list[str]:
    """Relative paths. Links to folders are not followed."""
    start = len(str(folder)) + 1
    return [f"{parent}/{name}"[start:] for parent, _, names in os.walk(folder) for name in names]


def folder_cache(
    part: str,
    variable: str,
    *,
    is_drivers: bool = False,
    switches: Mapping[str, str] | None = None,
    defeating_values: Mapping[str, str] | None = None,
    compiled_pattern: str = r"(?!.*(lock|\.log|\.tmp)$).*",
    cache_dir_comes_first: bool = False,
    is_default_folder: Callable[[Path], bool] = lambda _: False,
    **fields: Any,
) -> KernelCache:
    """The usual kind of cache: one folder, which one variable names. `switches` turn it on, and may name `{folder}`.

    A warm job that runs no program fills `warm.cache_dir` whatever the variable says. For the libraries of such jobs,
    `cache_dir_comes_first` makes `--cache-dir` do the same.
    """

    def switched_on(folder: Path) -> dict[str, str]:
        return {name: value.format(folder=folder) for name, value in (switches or {}).items()}

    def users_folder() -> Path | None:
        folder = absolute(os.environ[variable]) if os.environ.get(variable) else None
        return None if folder is None or is_default_folder(folder) else folder

    def defeated_by(_torch: Any = None) -> list[str]:
        values = (defeating_values or {}).items()
        return [f"{name}={value} defeats the {part} cache" for name, value in values if os.environ.get(name) == value]

    def store(chosen: Path | None, _torch: Any) -> Store:
        # Without a `warm.cache_dir`, a driver's cache stays where the user's own variable puts it.
        users = users_folder() if is_drivers and chosen is None else None
        root = users or chosen or default_cache_dir()
        folder = users or root / part
        return Store(root, {variable: folder}, {variable: str(folder), **switched_on(folder)})

    def prepare_program(chosen: Path | None, setup: ProgramSetup) -> None:
        folder, users = store(chosen, None).folders[variable], users_folder()
        is_overridden = (cache_dir_comes_first or is_drivers) and chosen and folder.is_dir() and setup.purpose != "warm"
        if users and users != folder and not is_overridden and setup.purpose != "check":
            setup.folders[part], setup.users_variables[part] = users, variable
            if folder.is_dir():
                setup.warnings.append(f"{variable}={users} hides the warmed {folder}; unset it to use that")
        elif folder.is_dir() or (setup.purpose != "exec" and not is_drivers):
            setup.folders[part] = setup.writable(folder)
            setup.variables[variable] = str(setup.folders[part])
            setup.holds_kernels = setup.holds_kernels or any(
                not path.name.startswith((".accel-runner", ".compiled")) for path in folder.glob("*")
            )
        else:
            return
        wanted = switched_on(setup.folders[part])
        setup.variables.update({name: value for name, value in wanted.items() if name not in os.environ})
        setup.warnings += defeated_by()

    def finish_restore(root: Path, _paths: Sequence[Path]) -> dict[str, str]:
        return {variable: str(root / part), **switched_on(root / part)}

    def list_compiled(folder: Path) -> set[str]:
        return {name for name in files_in(folder) if re.fullmatch(compiled_pattern, name)}

    functions = (store, prepare_program, finish_restore, defeated_by, list_compiled)
    return KernelCache(part, *functions, is_read_at_device_start=is_drivers, variable=variable, **fields)
