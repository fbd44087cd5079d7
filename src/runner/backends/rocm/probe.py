"""Learns which files MIOpen uses on this GPU, by running one convolution in a fresh process with empty folders.

The names changed between releases, so seeing them is safer than predicting them.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from runner.backends.rocm.find_db import KERNELS_VARIABLE, USER_DB_VARIABLE, MiopenTarget
from runner.errors import Failed
from runner.process.interpreter import python_command


def probe_files(device: torch.device, index: int) -> MiopenTarget:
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
    return replace(MiopenTarget.of(torch, device), find_db_name=find_db, kernel_db_name=kernel_db)


def main() -> None:
    device = torch.device("cuda", int(sys.argv[1]))
    # Unusual sizes, so that no shipped find-db has this problem and MIOpen has to store a result.
    source, weight = torch.ones(1, 7, 13, 19, device=device), torch.ones(11, 7, 3, 3, device=device)
    torch.nn.functional.conv2d(source, weight).sum().item()
