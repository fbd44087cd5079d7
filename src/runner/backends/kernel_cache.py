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
    root: Path
    # Each variable that can point the library at a folder, and the folder in use.
    folders: dict[str, Path]
    # Those variables that another process has to set.
    variables: dict[str, str]

    @property
    def first_folder(self) -> Path:
        return next(iter(self.folders.values()))


@dataclass
class ProgramSetup:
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
class KernelCache:
    """The usual kind of cache: one folder, which one variable names. Other kinds replace some of the methods."""

    # Its subfolder in a `warm.cache_dir`.
    part: str
    variable: str
    # Variables that turn it on. Their values may name `{folder}`.
    switches: Mapping[str, str] = field(default_factory=dict)
    defeating_values: Mapping[str, str] = field(default_factory=dict)
    # A driver may read the variables as early as when the device is opened.
    is_drivers: bool = False
    # A warm job that runs no program fills `warm.cache_dir` whatever the variable says. For the libraries of such jobs,
    # this makes `--cache-dir` do the same.
    cache_dir_comes_first: bool = False
    is_default_folder: Callable[[Path], bool] = lambda _: False
    # Whether it lists convolution problems in a find-db, which warm can count and `exec` can adapt to.
    has_find_db: bool = False
    compiled_pattern: str = r"(?!.*(lock|\.log|\.tmp)$).*"
    # Matches the start of a file's path. Files with the same match are one entry, which `cache clean` may remove.
    entry_pattern: str | None = None
    # Globs, one of which matches in a folder that the library has filled.
    marks: tuple[str, ...] = ()
    # Whether each entry's key names the hardware, so that a restore need not compare the machines.
    names_its_hardware: bool = False

    def store(self, chosen: Path | None, torch: Any) -> Store:
        """`chosen` is the `warm.cache_dir`. Without one, a driver's cache stays where the user's variable puts it."""
        users = self._users_folder() if self.is_drivers and chosen is None else None
        root = users or chosen or default_cache_dir()
        folder = users or root / self.part
        return Store(root, {self.variable: folder}, self._variables(folder))

    def prepare_program(self, chosen: Path | None, setup: ProgramSetup) -> None:
        folder, users = self.store(chosen, None).folders[self.variable], self._users_folder()
        comes_first = self.cache_dir_comes_first or self.is_drivers
        is_overridden = comes_first and chosen and folder.is_dir() and setup.purpose != "warm"
        if users and users != folder and not is_overridden and setup.purpose != "check":
            setup.folders[self.part], setup.users_variables[self.part] = users, self.variable
            if folder.is_dir():
                setup.warnings.append(f"{self.variable}={users} hides the warmed {folder}; unset it to use that")
        elif folder.is_dir() or (setup.purpose != "exec" and not self.is_drivers):
            setup.folders[self.part] = setup.writable(folder)
            setup.variables[self.variable] = str(setup.folders[self.part])
            entries = (path for path in folder.glob("*") if not path.name.startswith((".accel-runner", ".compiled")))
            setup.holds_kernels = setup.holds_kernels or any(entries)
        else:
            return
        wanted = self._switched_on(setup.folders[self.part])
        setup.variables.update({name: value for name, value in wanted.items() if name not in os.environ})
        setup.warnings += self.defeated_by(None)

    def finish_restore(self, root: Path, paths: Sequence[Path]) -> dict[str, str]:
        """Gets the cache folder and the restored files. Returns the variables that a program then needs."""
        return self._variables(root / self.part)

    def defeated_by(self, torch: Any) -> list[str]:
        """A sentence for each setting under which warming would not help."""
        found = [f"{name}={value}" for name, value in self.defeating_values.items() if os.environ.get(name) == value]
        return [f"{setting} defeats the {self.part} cache" for setting in found]

    def list_compiled(self, folder: Path) -> set[str]:
        """The names of the things in a folder that had to be compiled or searched for."""
        return {name for name in files_in(folder) if re.fullmatch(self.compiled_pattern, name)}

    def _variables(self, folder: Path) -> dict[str, str]:
        return {self.variable: str(folder), **self._switched_on(folder)}

    def _switched_on(self, folder: Path) -> dict[str, str]:
        return {name: value.format(folder=folder) for name, value in self.switches.items()}

    def _users_folder(self) -> Path | None:
        folder = absolute(os.environ[self.variable]) if os.environ.get(self.variable) else None
        return None if folder is None or self.is_default_folder(folder) else folder


def files_in(folder: Path) -> list[str]:
    """Relative paths. Links to folders are not followed."""
    start = len(str(folder)) + 1
    return [f"{parent}/{name}"[start:] for parent, _, names in os.walk(folder) for name in names]
