"""The environment that brings our code into every Python process of a program."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..backends.cache_folder import BYTECODE
from ..backends.kernel_cache import ProgramSetup
from ..backends.rocm.exec_files import Route
from .variables import BYTECODE_VARIABLE, EXEC_VARIABLE

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class ExecSettings:
    # The folder with MIOpen's find-db. Without it, no convolution is adapted.
    results_folder: str | None
    logs_misses: bool = True
    # The folder that holds one folder of kernels for each version of MIOpen, unless MIOpen's own folders are used.
    kernels_root: str | None = None
    # `--find-db`: the warmed problems, on any device.
    find_db: str | None = None
    # Replaces the stored route.
    route: Route | None = None
    packages_folder: str | None = None
    # `--allow`: names of `formats/consent.py`.
    allowed: list[str] = field(default_factory=list)
    # Where each process counts its calls and its caches' hits and misses: see `process/counts.py`.
    report_folder: str | None = None
    # For `warm.compare`: the calls of these classes are timed.
    timed_classes: list[str] = field(default_factory=list)
    # `--tuning`: each change's value, and the version of torch that they were measured with.
    changes: dict[str, Any] = field(default_factory=dict)
    tuned_with_torch: str | None = None
    cache_root: str | None = None
    # By each compile cache's name. `users_caches` are those whose folder the user's own variable names.
    cache_folders: dict[str, str] = field(default_factory=dict)
    users_caches: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, setup: ProgramSetup, root: Path, **fields: Any) -> "ExecSettings":
        return cls(
            results_folder=str(setup.find_db_folder),
            kernels_root=str(setup.kernels_root) if setup.kernels_root else None,
            cache_root=str(root),
            cache_folders={name: str(folder) for name, folder in setup.folders.items()},
            users_caches=list(setup.users_variables),
            **fields,
        )

    def variables(self) -> dict[str, str]:
        variables = {EXEC_VARIABLE: json.dumps(asdict(self))}
        if self.cache_root:
            variables[BYTECODE_VARIABLE] = str(Path(self.cache_root, BYTECODE))
        return variables


def with_injection(environment: Mapping[str, str], features: Mapping[str, str]) -> dict[str, str]:
    """`features` are variables of `variables.py`."""
    search_path = environment.get("PYTHONPATH")
    entries = search_path.split(os.pathsep) if search_path else []
    others = [entry for entry in entries if entry != _STARTUP_FOLDER]
    return {**environment, **features, "PYTHONPATH": os.pathsep.join([_STARTUP_FOLDER, *others])}
