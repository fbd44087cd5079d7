"""Learns which files MIOpen uses on this GPU, by running one convolution in a fresh process with empty folders.

The names changed between releases, so seeing them is safer than predicting them.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from runner.backends.rocm.find_db import KERNELS_VARIABLE, USER_DB_VARIABLE, MiopenTarget
from runner.errors import Failed
from runner.process.interpreter import python_command


@dataclass(frozen=True)
class MiopenFiles:
    """A name is None if the probe left no such file. Every known name is then accepted."""

    target: MiopenTarget
    find_db_name: str | None
    kernel_db_name: str | None

    def find_db(self, folder: Path) -> Path | None:
        if self.find_db_name is None:
            return self.target.newest_find_db(folder)
        path = folder / self.find_db_name
        return path if path.is_file() else None

    def kernel_dbs(self, folder: Path) -> list[Path]:
        names = [self.kernel_db_name] if self.kernel_db_name else [f"{gpu}.ukdb" for gpu in self.target.gpu_names]
        return sorted(path for name in names for path in folder.rglob(name))

    @property
    def gpu(self) -> str:
        return self.find_db_name.partition(".")[0] if self.find_db_name else self.target.gpu


def probe_files(device: torch.device, index: int) -> MiopenFiles:
    with tempfile.TemporaryDirectory() as scratch:
        empty = {name: tempfile.mkdtemp(dir=scratch) for name in (USER_DB_VARIABLE, KERNELS_VARIABLE)}
        environment = {**os.environ, **empty}
        command = python_command(__name__, str(index))
        process = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace")
        sys.stderr.write(process.stderr)
        if process.returncode:
            cause = (process.stderr.strip().splitlines() or [f"exit code {process.returncode}"])[-1]
            raise Failed(f"MIOpen could not run one small convolution: {cause}")
        find_db = next((path.name for path in Path(scratch).rglob("*.ufdb.txt")), None)
        kernel_db = next((path.name for path in Path(scratch).rglob("*.ukdb")), None)
    return MiopenFiles(MiopenTarget.of(torch, device), find_db, kernel_db)


def main() -> None:
    device = torch.device("cuda", int(sys.argv[1]))
    # Unusual sizes, so that no shipped find-db has this problem and MIOpen has to store a result.
    source, weight = torch.ones(1, 7, 13, 19, device=device), torch.ones(11, 7, 3, 3, device=device)
    torch.nn.functional.conv2d(source, weight).sum().item()
